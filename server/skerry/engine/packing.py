"""Builds model inputs from masks, and packs an encoder's inputs into batches without padding."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from skerry.contract import ESCAPE_BIT, Masks, MaskTemplate
from skerry.engine.runtime import MASKED_LOGIT, Indices, Pack
from skerry.engine.walk import get_batch_size
from skerry.models.manifest import Classifier

Input = NDArray[np.int32]  # Token ids.


class InputBuilder:
    """Builds the inputs of one template."""

    def __init__(self, template: MaskTemplate) -> None:
        # Piece 0 is the prefix. Feature i has pieces 3i + 1 to 3i + 3: masked, kept, and its gap.
        by_feature = zip(template.masked, template.kept, template.gaps, strict=True)
        pieces = [template.prefix, *chain.from_iterable(by_feature)]
        self._tokens = np.fromiter(chain.from_iterable(pieces), np.int32)
        self._lengths = np.fromiter(map(len, pieces), np.int64)
        self._fallback_tokens = np.array(template.fallback_tokens, np.int32)

    def build_inputs(self, masks: Masks) -> list[Input]:
        is_used = np.ones((len(masks), len(self._lengths)), bool)
        is_used[:, 1::3], is_used[:, 2::3] = ~masks, masks
        inputs = (self._tokens[row] for row in np.repeat(is_used, self._lengths, axis=1))
        return [tokens if len(tokens) else self._fallback_tokens for tokens in inputs]


def split_batches(inputs: Sequence[Input], get_max_tokens: Callable[[], int]) -> Iterator[Indices]:
    """Yield the input indices of each batch, shortest inputs first.

    A batch has up to `get_max_tokens()` tokens, unless it is a single longer input.
    """
    lengths = np.fromiter(map(len, inputs), np.int64)
    order = np.argsort(lengths, kind="stable")
    while len(order):
        max_tokens = get_max_tokens()
        count = max(int(np.searchsorted(np.cumsum(lengths[order[:max_tokens]]), max_tokens, side="right")), 1)
        count = get_batch_size(len(order), count)
        yield order[:count]
        order = order[count:]


def pack_inputs(inputs: Sequence[Input], classifier: Classifier) -> Pack:
    lengths = np.fromiter(map(len, inputs), np.int64)
    starts, columns = np.cumsum(lengths) - lengths, np.arange(lengths.max())
    is_token = columns < lengths[:, None]
    slots = starts[:, None] + np.minimum(columns, lengths[:, None] - 1)  # Past its end, an input repeats its last row.
    tokens = np.concatenate(inputs).astype(np.int64)

    is_counted, is_separator = tokens[slots] != classifier.pad_token, tokens[slots] == classifier.separator
    positions = (np.cumsum(is_counted, axis=1) * is_counted - 1)[is_token]
    types = (np.cumsum(is_separator, axis=1) > is_separator)[is_token].astype(np.int64)
    tokens &= ~ESCAPE_BIT
    # Up to the first attention, rows with one token at one position are the same.
    _, distinct, nodes = np.unique(positions << 33 | types << 32 | tokens, return_index=True, return_inverse=True)
    first_mask = np.where(is_token, np.float32(0), MASKED_LOGIT)[:, None, None]
    mask = np.repeat(first_mask, len(columns), axis=2)
    rows = tokens[distinct], positions[distinct], types[distinct]
    return Pack(*rows, nodes, slots, np.flatnonzero(is_token), mask, starts, first_mask)
