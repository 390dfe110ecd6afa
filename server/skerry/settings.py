"""How a loaded model runs. Each setting is a keyword of `load`, a flag of `skerry serve` and a SKERRY_* variable."""

from dataclasses import dataclass
from typing import Literal

from skerry.errors import make_field_error
from skerry.options import Count, Positive, option
from skerry.results import Precision

Device = Literal["auto", "cpu", "cuda"]

DEFAULT_MODEL = "gpt2"
DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"localhost:{DEFAULT_PORT}"
DEFAULT_MAX_POSITIONS = 16_000
QUEUED_POSITIONS_HELP = "queued positions above which a request is rejected as overload"
QUEUED_REQUESTS_HELP = "queued requests above which one is rejected as overload; long and short ones count separately"


@dataclass(frozen=True)
class Settings:
    device: Device = option("auto", "where the model runs")
    precision: Precision = option("float32", "int8 is smaller, faster and less exact, and runs only on a CPU")
    threads: Positive | None = option(None, "threads for the model (default: as CPU affinity and quota allow)")
    max_positions: Positive | None = option(
        None,
        "the position budget of auto granularity, per sample "
        f"(default: {DEFAULT_MAX_POSITIONS}, and more for a long prompt's focus)",
    )
    position_limit: Positive = option(200_000, "requests that need more positions are rejected")
    cache_mb: Count = option(256, "memory for hidden states kept under a cache_scope; 0 turns the cache off")
    kv_budget_mb: Positive | None = option(
        None, "memory for the KV cache of running requests (default: 1024, or one full context if that is more)"
    )
    max_queued_positions: Positive | None = option(None, QUEUED_POSITIONS_HELP)
    max_queued_requests: Positive | None = option(None, QUEUED_REQUESTS_HELP)
    prepare_screen: bool = option(False, "load the screen's int8 model at startup, not at the first screened request")

    def __post_init__(self) -> None:
        if self.precision == "int8" and self.device == "cuda":
            raise make_field_error("precision", "int8 runs only on a CPU; with device cuda, use float32")
