"""Produces the model's own answer: greedy decoding, or the most probable label."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from skerry.contract import Query, RunQueries, ScoredTokens, Tokens
from skerry.errors import make_field_error
from skerry.results import FinishReason
from skerry.text.token_codec import TokenCodec
from skerry.text.tokenizer import Tokenizer

MAX_EXTRA_TOKENS = 3  # Past `max_new_tokens`, to complete a multi-byte character.


class Answer(NamedTuple):
    scored: ScoredTokens
    finish_reason: FinishReason | None  # A label has none.
    dropped_positions: int  # Run for tokens that the answer does not include.
    is_end_token: bool = False  # The answer consists of an end token.


class LabelSelector:
    """Uses a classifier's most probable label as its answer."""

    max_new_tokens, max_extra_tokens = 1, 0

    def generate(self, run_queries: RunQueries, prompt: Tokens, first: ScoredTokens) -> Answer:
        return Answer(first, None, dropped_positions=0)


@dataclass(frozen=True)
class GreedyDecoder:
    """Generates one request's answer."""

    tokenizer: Tokenizer
    codec: TokenCodec
    end_tokens: Container[int]
    context_tokens: int
    max_new_tokens: int
    stop: Sequence[str]
    max_extra_tokens: ClassVar[int] = MAX_EXTRA_TOKENS

    def generate(self, run_queries: RunQueries, prompt: Tokens, first: ScoredTokens) -> Answer:
        """Generate the answer that begins with `first`. It includes an end token only if that is its only token."""
        steps, tokens = [first], first.tokens
        if tokens[0] in self.end_tokens:
            return Answer(first, "end", dropped_positions=0, is_end_token=True)
        max_length = min(self.max_new_tokens + MAX_EXTRA_TOKENS, self.context_tokens - len(prompt))
        complete_length = 0  # The token count at the last complete character.
        while True:
            if not self.codec.ends_inside_character(tokens):
                complete_length = len(tokens)
                if stop_length := self._count_tokens_before_stop(tokens):
                    return _join_steps(steps, stop_length, "stop")
            if complete_length >= self.max_new_tokens or len(tokens) >= max_length:
                return _join_steps(steps, complete_length, "length")
            (result,) = run_queries([Query(prompt + tokens, top_count=1)])
            steps += result.likeliest
            if steps[-1].tokens[0] in self.end_tokens:
                return _join_steps(steps, complete_length, "end")
            tokens += steps[-1].tokens

    def _count_tokens_before_stop(self, tokens: Tokens) -> int:
        """Return the number of whole tokens before a stop text that has just appeared, or else 0."""
        recent = tokens[-MAX_EXTRA_TOKENS - max((len(text.encode()) for text in self.stop), default=0) :]
        if not any(text in self.tokenizer.decode_with_offsets(recent)[0] for text in self.stop):
            return 0
        answer, offsets = self.tokenizer.decode_with_offsets(tokens)
        stop_offset = min((answer.index(text) for text in self.stop if text in answer), default=None)
        if stop_offset is None:
            return 0
        _, first_end = offsets[0]  # The first token is always kept, with the rest of its character.
        return sum(end <= max(stop_offset, first_end) for _, end in offsets)


def _join_steps(steps: Sequence[ScoredTokens], count: int, finish_reason: FinishReason) -> Answer:
    """Return the answer made of the first `count` steps."""
    if not count:
        raise make_field_error("max_new_tokens", "the model's own answer has no whole character; give a target")
    kept_steps = steps[:count]
    tokens = tuple(step.tokens[0] for step in kept_steps)
    scored = ScoredTokens(tokens, sum(step.log_prob for step in kept_steps), sum(step.logit for step in kept_steps))
    return Answer(scored, finish_reason, dropped_positions=len(steps) - count)
