"""Skerry's result types. `explainer.proto` documents each field under the same name.

A field whose default is `None` is `None` in a result that an earlier release stored.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, Self

import msgspec

from skerry.errors import make_field_error
from skerry.source_table import SourceTable

Score = Literal["log_prob", "logit", "probability", "log_odds"]
Task = Literal["generate", "classify"]
Head = Literal["single_label", "multi_label", "score"]  # What a classifier's outputs mean.
Precision = Literal["float32", "int8"]
Sides = Literal["both", "in_context"]
OffsetUnit = Literal["code_point", "utf8", "utf16"]
FinishReason = Literal["end", "stop", "length"]
ResolvedGranularity = Literal["token", "word", "sentence", "line", "paragraph", "grouped", "custom"]

TEXT_PAIR_ROLES = "text", "text_pair"  # Of the turns of a classifier's two texts.

# For each offset unit, a codec and the bytes that one unit takes in it.
CODECS: dict[OffsetUnit, tuple[str, int]] = {
    "code_point": ("utf-32-le", 4),
    "utf8": ("utf-8", 1),
    "utf16": ("utf-16-le", 2),
}


@dataclass(frozen=True, slots=True)
class Feature:
    """A span of the prompt that is kept or masked as a unit, and its effect. Equality ignores the effect."""

    text: str
    start: int
    end: int
    token_start: int
    token_end: int
    attribution: float | None = field(default=None, compare=False)
    alone: float | None = field(default=None, compare=False)
    in_context: float | None = field(default=None, compare=False)
    spread: float | None = field(default=None, compare=False)
    by_token: tuple[float, ...] | None = field(default=None, compare=False)
    message: int | None = None
    request_start: int | None = field(default=None, compare=False)
    request_end: int | None = field(default=None, compare=False)

    def with_effect(self, island: Island) -> Self:
        """Return a copy with the values of `island`, which contains only this feature."""
        field_names = ("attribution", "alone", "in_context", "spread", "by_token")
        return replace(self, **{name: getattr(island, name) for name in field_names})


@dataclass(frozen=True, slots=True)
class ScannedWord:
    """A unit of the prompt that the trace masked, with its estimates summed over the parts it was masked for."""

    text: str
    start: int
    end: int
    in_context: float
    request_start: int | None = None
    request_end: int | None = None


@dataclass(frozen=True, slots=True)
class Pair:
    """Two features whose joint effect is not the sum of their effects. Positive: synergy. Negative: redundancy."""

    features: tuple[int, ...]
    strength: float
    alone: float | None  # None with one side.
    in_context: float
    spread: float | None = None

    @property
    def kind(self) -> Literal["synergy", "redundancy", "mixed"]:
        sides = (self.alone or 0, self.in_context)
        if min(sides) >= 0:
            return "synergy"
        return "redundancy" if max(sides) <= 0 else "mixed"


@dataclass(frozen=True, slots=True)
class Island:
    """Features joined by selected pairs, or a single feature, with their effect on the score."""

    features: tuple[int, ...]
    attribution: float
    alone: float | None  # None with one side.
    in_context: float
    spread: float | None = None
    by_token: tuple[float, ...] | None = None


@dataclass(frozen=True, slots=True)
class Level:
    """The islands from this `top_k` up to the next level's."""

    top_k: int
    islands: tuple[Island, ...]


@dataclass(frozen=True)
class Source:
    """A span of the prompt, and the drop in a part's score when it is masked. Unless `exact`, that is an estimate."""

    start: int
    end: int
    message: int | None
    in_context: float
    exact: bool

    @property
    def text(self) -> str:
        """The span's text. JSON and gRPC do not repeat it for each part, so `Explanation` sets it."""
        return str(vars(self).get("_text", ""))

    @property
    def copies(self) -> tuple[tuple[int, int], ...]:
        """In `Explanation.sources()`, the spans of the equal units that `in_context` masks along with this one."""
        return tuple(vars(self).get("_copies", ()))

    def __repr__(self) -> str:
        values = {"text": self.text, **asdict(self)} | ({"copies": self.copies} if self.copies else {})
        fields = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"Source({fields})"


@dataclass(frozen=True, slots=True)
class SourcePair:
    """Two of a part's sources, by index, that act together. Positive: synergy. Negative: redundancy."""

    sources: tuple[int, ...]
    in_context: float
    exact: bool


@dataclass(frozen=True, slots=True)
class Part:
    """A word or punctuation of the target, with the white space before it, and its sources in the prompt."""

    text: str
    start: int
    end: int
    log_prob: float
    sources: tuple[Source, ...]
    pairs: tuple[SourcePair, ...]


@dataclass(frozen=True, slots=True)
class Turn:
    """The span of a message's content in the rendered chat, or of one text of a pair."""

    role: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Usage:
    """The model that served a call, and the cost of the call."""

    request_id: str
    model: str
    revision: str
    masks: int
    positions: int
    queue_ms: float
    compute_ms: float
    precision: Precision = "float32"


@dataclass(frozen=True, slots=True)
class Candidate:
    """A continuation of the prompt, scored whole, or a classifier's label, whose one token id is its index."""

    text: str
    token_ids: tuple[int, ...]
    log_prob: float
    probability: float
    logit: float


@dataclass(frozen=True)
class Interactions:
    """The method's result for any function of masks."""

    text: str
    features: tuple[Feature, ...]
    top_k: int
    pairs: tuple[Pair, ...]
    islands: tuple[Island, ...]
    levels: tuple[Level, ...]
    full_score: float
    baseline_score: float | None  # None with one side, and where there are no features.

    def to_json(self) -> str:
        """Return the JSON that `skerry explain --json` prints."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, data: str | bytes) -> Self:
        """Parse the output of `to_json`, or a line of `skerry batch` output, from this release or an earlier one."""
        try:
            return msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise make_field_error("data", f"is not the JSON of one {cls.__name__}: {error}") from None


@dataclass(frozen=True)
class Explanation(Interactions):
    """The method's result for a prompt and a target."""

    target: str
    target_token_ids: tuple[int, ...]
    contrast: str
    contrast_token_ids: tuple[int, ...]
    granularity: ResolvedGranularity
    score: Score
    offset_unit: OffsetUnit
    screened: bool
    usage: Usage
    capped: bool | None = None
    focused: bool | None = None
    scan: tuple[ScannedWord, ...] | None = None
    all_pairs: tuple[Pair, ...] | None = None
    baseline: str | None = None
    target_log_prob: float | None = None
    contrast_log_prob: float | None = None
    likeliest: Candidate | None = None
    target_tokens: tuple[str, ...] | None = None
    finish_reason: FinishReason | None = None
    delete: bool | None = None
    parts: tuple[Part, ...] | None = None
    turns: tuple[Turn, ...] | None = None
    head: Head | None = None  # None for a language model.

    def __post_init__(self) -> None:
        self._set_source_texts(source for part in self.parts or () for source in part.sources)

    def sources(self, start: int = 0, end: int | None = None) -> tuple[Source, ...]:
        """Return the sources of the target from `start` to `end`, summed over the parts there, strongest first.

        A sum is `exact` if the result holds all of its terms exactly. See `Source.copies` for repeated text.
        """
        parts, table = enumerate(self.parts or ()), SourceTable(self)
        indices = [index for index, part in parts if part.end > start and (end is None or part.start < end)]
        sums = []
        for unit, effect in table.sum_parts(indices).items():
            source = Source(unit.start, unit.end, table.get_message(unit), effect.value, effect.exact)
            vars(source)["_copies"] = [(copy.start, copy.end) for copy in table.copies.get(unit, ()) if copy != unit]
            sums.append(source)
        self._set_source_texts(sums)
        return tuple(sums)

    def get_request_span(self, item: Feature | Source) -> tuple[int, ...]:
        """Return the span of a feature or a source, as `masked`, `frozen` and `features` take it.

        It is (start, end) in the request's text or tokens. In a chat or with `text_pair`, the message comes first.
        """
        units: tuple[Feature | ScannedWord, ...] = (*self.features, *(self.scan or ()))
        unit = next((unit for unit in units if (unit.start, unit.end) == (item.start, item.end)), None)
        if unit is None:
            raise make_field_error("item", f"this result has no feature or source from {item.start} to {item.end}")
        if unit.request_start is None or unit.request_end is None:
            raise make_field_error(
                "item", "a result from before version 0.4 has no request spans; explain the prompt again"
            )
        span = unit.request_start, unit.request_end
        return span if item.message is None else (item.message, *span)

    def _set_source_texts(self, sources: Iterable[Source]) -> None:
        """Set the `text` of each source. Sources with equal spans share one string."""
        codec, width = CODECS[self.offset_unit]
        encoded, texts = self.text.encode(codec), dict[tuple[int, int], str]()
        for source in sources:
            if (span := (source.start, source.end)) not in texts:
                texts[span] = encoded[width * source.start : width * source.end].decode(codec, "replace")
            vars(source)["_text"] = texts[span]


@dataclass(frozen=True)
class Prediction:
    """The most probable next tokens or labels, and the scores of the requested targets."""

    text: str
    candidates: tuple[Candidate, ...]
    targets: tuple[Candidate, ...]
    usage: Usage
    continuation: Candidate | None = None
    finish_reason: FinishReason | None = None
    head: Head | None = None  # None for a language model.


@dataclass(frozen=True)
class Info:
    """A model's identity and limits."""

    model: str
    revision: str
    device: str
    version: str
    context_tokens: int
    default_max_positions: int
    position_limit: int
    precision: Precision = "float32"
    task: Task = "generate"
    labels: tuple[str, ...] = ()
    head: Head | None = None
    has_chat_template: bool | None = None
