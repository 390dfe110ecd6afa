"""The interface between the explainer and a model: exact scores of masks, estimates, and the cost of both.

`engine/` implements this twice: with a prefix tree, and for encoders. A classifier's label is a continuation of one
token, its index. Work is counted in *positions*: one token, run through the model once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from skerry.call import Call
from skerry.results import Score, Sides

N_SIDES: dict[Sides, int] = {"both": 2, "in_context": 1}
ESCAPE_BIT = 1 << 30  # Set in the id of an encoder's separator token where that does not start the second text.

Tokens = tuple[int, ...]
Lengths = NDArray[np.int64]
Float64Array = NDArray[np.float64]
Masks = NDArray[np.bool_]  # (masks, features). True keeps a feature.
Toggles = NDArray[np.int64]  # (toggles, 2): the index of a context mask, and the feature to invert in it.


class Query(NamedTuple):
    """A request for the scores of `continuations` after `prompt`, and for the `top_count` most probable next tokens."""

    prompt: Tokens
    continuations: Sequence[Tokens] = ()
    top_count: int = 0


class ScoredTokens(NamedTuple):
    """A continuation and its scores."""

    tokens: Tokens
    log_prob: float
    logit: float


class QueryResult(NamedTuple):
    continuations: dict[Tokens, ScoredTokens]
    likeliest: list[ScoredTokens]


RunQueries = Callable[[Sequence[Query]], list[QueryResult]]


class MaskTemplate(NamedTuple):
    """A prompt's tokens under every mask: the prefix, and for each feature its masked or kept tokens and its gap."""

    prefix: Tokens
    masked: list[Tokens]
    kept: list[Tokens]
    gaps: list[Tokens]  # The fixed tokens between each feature and the next.
    fallback_tokens: Tokens = ()  # The input if masking leaves no token.
    pad_token: int | None = None  # Stripped from the end of an input, which always keeps its first token.

    def mask_all_features(self) -> Tokens:
        tokens = tuple(chain(self.prefix, *map(chain, self.masked, self.gaps, strict=True))) or self.fallback_tokens
        return strip_padding(tokens, self.pad_token) or tokens[:1]


def strip_padding(tokens: Tokens, pad_token: int | None) -> Tokens:
    """Return `tokens` without the `pad_token`s at their end."""
    length = len(tokens)
    while length and tokens[length - 1] == pad_token:
        length -= 1
    return tokens[:length]


@dataclass(frozen=True)
class Shape:
    """The lengths of a template and of its continuations, in tokens. A call's cost follows from them alone."""

    prefix_length: int
    masked: Lengths
    kept: Lengths
    gaps: Lengths
    continuations: tuple[int, ...]  # The target and any contrast.
    sample_count: int = 1  # Samples of baseline tokens. Each is scored separately.
    n_sides: int = 2  # With 1, only `in_context` is measured.
    continues_prompt: bool = True  # Whether continuations count against the context length. Labels do not.

    @property
    def n_features(self) -> int:
        return len(self.kept)

    @property
    def continuation_positions(self) -> int:
        """The positions that follow each input. A continuation's last token is scored, but not run."""
        return sum(length - 1 for length in self.continuations)

    @property
    def continuation_length(self) -> int:
        """The maximum number of tokens that follow an input."""
        return max(self.continuations) if self.continues_prompt else 0

    @property
    def prompt_length(self) -> int:
        return int(self.prefix_length + self.kept.sum() + self.gaps.sum())

    @property
    def max_growth(self) -> int:
        """The maximum number of tokens that masking one feature adds."""
        return max(int((self.masked - self.kept).max()), 0)

    @property
    def max_length(self) -> int:
        """The length of the longest masked input plus the longest continuation."""
        return int(self.prompt_length + np.maximum(self.masked - self.kept, 0).sum() + self.continuation_length)


class TraceCost(NamedTuple):
    """The positions of a trace, for one sample."""

    per_feature: Lengths  # For masking each feature. Each token that is then estimated adds one.
    per_ablation: int = 0  # For each ablation, whichever features it masks.
    reused_per_feature: int = 0  # Saved when a traced feature is later scored exactly.
    min_quick_budget: int = 0  # Lower bounds on the default budgets.
    min_focus_budget: int = 0


class CostEstimate(NamedTuple):
    """Upper bounds on the positions that the masks of one shape take, over all samples and sides."""

    shared: int  # Paid once by a call, whatever it scores. The next two include it.
    singles: int  # All masks that keep or mask at most one feature.
    pairs: int  # All masks that keep or mask at most two.
    group: int  # Any one group of features.
    per_toggle: Lengths  # (sides, features): one more mask that matches an earlier one up to its last toggle.
    trace: TraceCost
    pair_estimates: int  # The estimates of all pairs, without their context masks.
    estimate_time: float  # The time of an estimate's position, relative to an exact one.
    estimates_are_untruncated: bool  # Estimates skip no position, so their only error is quantization.
    keeps_contexts: bool  # The context masks' KV cache is retained for verification.


class Noise(NamedTuple):
    """The RMS error that a model's precision adds to an effect on one token's score. It is zero in float32."""

    log_prob: float
    logit: float


NO_NOISE = Noise(0, 0)


@dataclass(frozen=True)
class Objective:
    """What is measured after each input. Its methods take a column for each token of the continuations."""

    continuations: Sequence[Tokens]  # The target and any contrast.
    score: Score
    noise: Noise = NO_NOISE

    @property
    def is_additive(self) -> bool:
        """Whether an input's value is the sum of its target tokens' scores."""
        return len(self.continuations) == 1 and self.score != "probability"

    def select_scores(self, log_probs: Float64Array, logits: Float64Array) -> Float64Array:
        """Return the measured scores. Against a contrast, the log-odds are the difference of two logits."""
        if self.score == "log_odds" and len(self.continuations) == 1:
            odds: Float64Array = log_probs - np.log(np.maximum(-np.expm1(log_probs), np.finfo(float).tiny))
            return odds
        return logits if self.score in ("logit", "log_odds") else log_probs

    def sum_continuations(self, by_token: Float64Array) -> Float64Array:
        """Sum the columns of each continuation."""
        starts = accumulate(map(len, self.continuations[:-1]), initial=0)
        return np.add.reduceat(by_token, list(starts), axis=1)

    def compute_values(self, by_token: Float64Array) -> Float64Array:
        """Return each input's value: the target's score minus the contrast's."""
        totals = self.sum_continuations(by_token)
        totals = np.exp(totals) if self.score == "probability" else totals
        difference: Float64Array = totals[:, 0] - totals[:, 1:].sum(axis=1)
        return difference


class UnmaskedScores(NamedTuple):
    """The model's outputs for the unmasked prompt."""

    log_probs: Float64Array  # Of each token of the continuations.
    scores: Float64Array  # The same tokens' scores, as the objective selects them.
    likeliest: ScoredTokens


class Scorer(Protocol):
    """Scores the masks of one template."""

    estimates_tokens_exactly: ClassVar[bool]

    @property
    def unmasked(self) -> UnmaskedScores:
        """Available once the mask that keeps every feature has been scored."""

    def score_masks(self, masks: Masks) -> Float64Array:
        """Return each continuation token's score under each mask. Results are memoized."""

    def estimate_toggles(self, contexts: Masks, toggles: Toggles) -> Float64Array:
        """Estimate how much each toggle changes the value of its context mask."""

    def compute_attention(self) -> Float64Array:
        """Return the attention on each feature, with a row for each token of the continuations."""

    def estimate_tokens(self, groups: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> Float64Array:
        """Estimate the scores of the target's tokens at the indices `tokens[i]`, with `groups[i]` masked.

        With a contrast, `tokens` must cover both. Call it after `compute_attention` and before `score_masks`.
        """


class Session(Protocol):
    """One call's use of the model. Each step may reuse what earlier ones computed."""

    @property
    def noise(self) -> Noise: ...

    def run_queries(self, queries: Sequence[Query]) -> list[QueryResult]: ...

    def score_unmasked(self, prompt: Tokens, objective: Objective) -> UnmaskedScores: ...

    def create_scorer(self, template: MaskTemplate, objective: Objective) -> Scorer: ...


class BatchOutput[T](NamedTuple):
    """One batch's part of a forward pass. Work that merged batches share counts for the first of them."""

    value: T
    positions: int
    head_rows: int


class BatchExecutor(Protocol):
    """Runs a call's forward passes. Its methods block, and raise if the call is to stop."""

    call: Call

    def get_chunk_size(self, max_size: int) -> int:
        """Return the maximum positions for the next pass, where the device takes `max_size`."""

    def run[T](self, forward: Callable[[], T], positions: int = 0, head_rows: int = 0) -> T:
        """Run one forward pass, and count its work."""

    def run_merged[I, T](self, forward: Callable[[list[I]], Sequence[BatchOutput[T]]], input: I, positions: int) -> T:
        """Run `input` in one pass with those that other calls submit with an equal `forward`."""


class LanguageModel(Protocol):
    def estimate_costs(self, shape: Shape) -> CostEstimate: ...

    def estimate_kv_bytes(self, length: int) -> int:
        """Return the memory that a session holds between passes, for inputs of up to `length` tokens."""

    def estimate_screen_bytes(self, shape: Shape, positions: int) -> int:
        """Return the additional memory that a screen holds, in a call of at most `positions`."""

    def open_session(self, executor: BatchExecutor, keeps_states: bool = False, cache_scope: str = "") -> Session:
        """Start a session. With `keeps_states`, its scorers reuse the positions that its other methods ran."""

    def run_merged_queries(self, calls: Sequence[Sequence[Query]]) -> list[BatchOutput[list[QueryResult]]]:
        """Run the queries of several short calls in one forward pass."""
