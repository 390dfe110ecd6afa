"""The options of `explain` and `predict`, under the names of `explainer.proto`."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from skerry.errors import check_limit, make_field_error
from skerry.messages import Message, Tool, read_messages, read_tools
from skerry.options import Count, Positive, option
from skerry.results import OffsetUnit, Score, Sides

Span = Annotated[tuple[Count, ...], msgspec.Meta(min_length=2, max_length=3)]  # In a chat, its message comes first.
NewTokens = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
MessageIndex = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Resamples = Annotated[int, msgspec.Meta(ge=1, le=256)]
Granularity = Literal["auto", "token", "word", "sentence", "line", "paragraph"]
TemplateValue = bool | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float | str

_MAX_VARIABLES = 64
_MAX_VARIABLES_BYTES = 64 << 10


def _read_variables(variables: Any) -> Any:
    """Check the size of `variables` and drop nulls, which Parquet writes for variables that only other rows have."""
    if not isinstance(variables, dict):
        return variables
    check_variable_count(variables)
    size = len(msgspec.msgpack.encode(variables))
    check_limit("chat_template_kwargs", "SIZE_LIMIT", size, _MAX_VARIABLES_BYTES, "bytes")
    return {name: value for name, value in variables.items() if value is not None} or None


def check_variable_count(variables: Sized) -> None:
    check_limit("chat_template_kwargs", "SIZE_LIMIT", len(variables), _MAX_VARIABLES, "variables")


@dataclass(frozen=True)
class Request:
    """A prompt, and how to read and mask it."""

    text: str = option("", "the prompt")
    text_pair: str = option("", "a classifier's second text, such as the passage after a reranker's query")
    token_ids: tuple[Count, ...] = option((), "the prompt as tokens; spans then count tokens")
    messages: tuple[Message, ...] = option((), "the prompt as a chat, in the model's template", read_messages)
    tools: tuple[Tool, ...] = option((), "a chat's tool definitions, as JSON in OpenAI's format", read_tools)
    target_message: MessageIndex | None = option(
        None, "the index of the assistant message that is the target; a negative one counts from the end"
    )
    chat_template_kwargs: dict[str, TemplateValue] | None = option(
        None, "booleans, numbers and strings for the chat's template, such as enable_thinking", _read_variables
    )
    max_new_tokens: NewTokens | None = option(None, "the maximum number of tokens to generate")
    stop: tuple[str, ...] = option((), "stop sequences for the generated answer")
    baseline: str | None = option(None, "the text that replaces a masked feature (default: _)")
    baseline_token_id: Count | None = option(None, "one token instead of the baseline")
    delete: bool = option(False, "remove a masked feature with its space or line break, instead of replacing it")
    literal: bool = option(False, "do not move or add a space, or parse a lone special token's text as that token")
    special_tokens: bool = option(False, "read special-token text, as in a chat template, as special tokens")
    offset_unit: OffsetUnit = option("code_point", "the unit of spans and offsets")

    def __post_init__(self) -> None:
        if self.baseline == "":
            raise make_field_error("baseline", "is empty; to remove masked features, set delete")
        if "" in self.stop:
            raise make_field_error("stop", "a stop sequence is empty, so every answer would be empty too")
        for name, other in _EXCLUSIVE:
            if getattr(self, name, None) and getattr(self, other) != getattr(type(self), other):
                raise make_field_error(other, f"give {name} or {other}, not both")
        if self.chat_template_kwargs and not self.messages:
            raise make_field_error("chat_template_kwargs", "only a chat has a template; give messages too")


_EXCLUSIVE = (
    ("text", "token_ids"),
    ("text", "messages"),
    ("token_ids", "messages"),
    ("token_ids", "text_pair"),
    ("messages", "text_pair"),
    ("baseline", "baseline_token_id"),
    ("resamples", "baseline"),
    ("resamples", "baseline_token_id"),
    ("delete", "baseline"),
    ("delete", "baseline_token_id"),
    ("resamples", "delete"),
    ("target", "stop"),
    ("target_token_ids", "stop"),
    ("target", "target_token_ids"),
    ("target", "max_new_tokens"),
    ("target_token_ids", "max_new_tokens"),
    ("target", "target_message"),
    ("target_token_ids", "target_message"),
    ("targets", "target_message"),
    ("stop", "target_message"),
    ("max_new_tokens", "target_message"),
    ("contrast", "contrast_token_ids"),
    ("features", "granularity"),
    ("quick", "levels"),
    ("quick", "all_pairs"),
    ("quick", "screen"),
)


@dataclass(frozen=True)
class ExplainRequest(Request):
    target: str = option("", "the continuation or label to explain (default: the model's greedy output)")
    target_token_ids: tuple[Count, ...] = option((), "the target as tokens")
    contrast: str = option("", "explain the target rather than this")
    contrast_token_ids: tuple[Count, ...] = option((), "the contrast as tokens")
    top_k: Count | None = option(None, "pairs to merge; 0 gives single features (default: min(6, features / 2))")
    granularity: Granularity = option("auto", "how to split the prompt into features")
    features: tuple[Span, ...] = option((), "explain exactly these spans")
    frozen: tuple[Span, ...] = option((), "never mask these spans")
    score: Score | None = option(None, "what to measure of the target (default: log_prob, or a label's log_odds)")
    sides: Sides = option("both", "in_context omits alone, which halves the work")
    quick: bool = option(False, "only estimate the sources of each part of the target, in a few passes")
    levels: bool = option(False, "also give the islands for every top_k at which they change")
    screen: bool = option(False, "choose the pairs from estimates, which is faster; the numbers stay exact")
    all_pairs: bool = option(False, "also give every pair, without merging more of them")
    resamples: Resamples | None = option(None, "instead of a baseline, average over this many samples of random words")
    seed: Count = option(0, "the random seed for resamples")
    max_positions: Positive | None = option(None, "the position budget of auto granularity or quick")
    cache_scope: str = option("", "reuse work between requests with the same scope")

    @property
    def resolved_granularity(self) -> Literal["custom", "token", "word", "sentence", "line", "paragraph"]:
        if self.features:
            return "custom"
        return "word" if self.granularity == "auto" else self.granularity


@dataclass(frozen=True)
class PredictRequest(Request):
    max_candidates: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = option(20, "how many next tokens or labels to list")
    targets: tuple[str, ...] = option((), "continuations or labels to score")
    masked: tuple[Span, ...] = option((), "mask these spans as explain would")


def merge_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides`, merged with the `defaults` that they neither replace nor exclude."""
    excluded = {name for pair in _EXCLUSIVE if not overrides.keys().isdisjoint(pair) for name in pair}
    return {name: value for name, value in defaults.items() if name not in excluded} | dict(overrides)
