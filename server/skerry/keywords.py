"""The keywords of `explain`, `predict` and `load`, for editors and type checkers. `None` gives the default.

These types are wider than those in `requests` and `settings`, which describe validated values.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypedDict

from skerry.requests import Granularity
from skerry.results import OffsetUnit, Precision, Score, Sides
from skerry.settings import Device


class Array(Protocol):
    """An array, such as NumPy's or PyTorch's."""

    def tolist(self) -> Any: ...


TokenIds = Sequence[int] | Array
Texts = list[str] | tuple[str, ...]  # A bare string is a sequence of strings too, but is rejected.
Spans = Sequence[Sequence[int]] | Array


class PromptOptions(TypedDict, total=False):
    text_pair: str | None
    token_ids: TokenIds | None
    messages: Sequence[Mapping[str, object]] | None
    tools: Sequence[Mapping[str, object]] | None
    target_message: int | None
    chat_template_kwargs: Mapping[str, bool | int | float | str | None] | None
    max_new_tokens: int | None
    stop: Texts | None
    baseline: str | None
    baseline_token_id: int | None
    delete: bool | None
    literal: bool | None
    special_tokens: bool | None
    offset_unit: OffsetUnit | None


class ExplainOptions(PromptOptions, total=False):
    target: str | None
    target_token_ids: TokenIds | None
    contrast: str | None
    contrast_token_ids: TokenIds | None
    top_k: int | None
    granularity: Granularity | None
    features: Spans | None
    frozen: Spans | None
    score: Score | None
    sides: Sides | None
    quick: bool | None
    levels: bool | None
    screen: bool | None
    all_pairs: bool | None
    resamples: int | None
    seed: int | None
    max_positions: int | None
    cache_scope: str | None


class PredictOptions(PromptOptions, total=False):
    max_candidates: int | None
    targets: Texts | None
    masked: Spans | None


class LoadOptions(TypedDict, total=False):
    device: Device | None
    precision: Precision | None
    threads: int | None
    max_positions: int | None
    position_limit: int | None
    cache_mb: int | None
    kv_budget_mb: int | None
    max_queued_positions: int | None
    max_queued_requests: int | None
    prepare_screen: bool | None
