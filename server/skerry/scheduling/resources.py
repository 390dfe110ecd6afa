"""What a call is admitted with, and its cost: the number of positions that would take the same time."""

from math import ceil
from typing import NamedTuple

SHORT_COST = 256  # Calls up to this cost have their own queue limits.

# In positions, as measured for gpt2 on a CPU and rounded up.
PASS_COST = 48  # Every forward pass reads all weights.
_REPLY_ITEM_COST = 0.125
_POSITION_DOUBLING_LENGTH = 2048  # At this input length, attention doubles the time of a position.
_PASS_DOUBLING_LENGTH = 512  # At this input length, copying the KV cache doubles the time of a small pass.


class ResourceRequest(NamedTuple):
    positions: int  # An upper bound, which the job enforces.
    input_length: int = 0  # Of the longest input, in tokens.
    small_passes: int = 0  # Forward passes too small to fill a chunk: decode steps, and those of each resample.
    reply_items: int = 0  # Predict's candidates and targets.
    kv_bytes: int = 0  # Memory held between passes.
    optional_bytes: int = 0  # Further memory. The call waits for it, but is not rejected for it.

    @property
    def cost(self) -> int:
        positions = self.positions * (1 + self.input_length / _POSITION_DOUBLING_LENGTH)
        passes = self.small_passes * PASS_COST * (1 + self.input_length / _PASS_DOUBLING_LENGTH)
        return ceil(positions + passes + self.reply_items * _REPLY_ITEM_COST)

    @property
    def is_short(self) -> bool:
        return self.cost <= SHORT_COST
