"""The outputs that a model scores: continuation texts, or a classifier's labels. The engine sees both as tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

from skerry.contract import Tokens
from skerry.errors import make_field_error
from skerry.results import Head, Score
from skerry.text.token_codec import TokenCodec
from skerry.text.tokenizer import Tokenizer

_MAX_LISTED_LABELS = 20


class Outputs(Protocol):
    continues_prompt: ClassVar[bool]  # If so, they count toward the context length.

    def resolve_score(self, requested: Score | None) -> Score:
        """Return `requested` or the default score. Reject a score that the model lacks."""

    def decode_pieces(self, tokens: Tokens) -> tuple[str, ...]:
        """Return each token's text."""

    def decode(self, tokens: Tokens) -> str: ...

    def format_tokens(self, tokens: Tokens) -> str:
        """Return a text that parses back to `tokens` when it is sent as a target."""


@dataclass(frozen=True)
class TextOutputs:
    tokenizer: Tokenizer
    codec: TokenCodec
    continues_prompt: ClassVar[bool] = True

    def resolve_score(self, requested: Score | None) -> Score:
        if requested == "log_odds":
            raise make_field_error(
                "score", "only a classifier has log_odds; for the odds of two texts, give a contrast"
            )
        return requested or "log_prob"

    def decode_pieces(self, tokens: Tokens) -> tuple[str, ...]:
        return self.tokenizer.decode_pieces(tokens)

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(tokens)

    def format_tokens(self, tokens: Tokens) -> str:
        return self.codec.format_tokens(tokens)


@dataclass(frozen=True)
class Labels:
    """Each label is one token: its index. The `names` are distinct."""

    names: Sequence[str]
    head: Head
    continues_prompt: ClassVar[bool] = False

    def resolve_score(self, requested: Score | None) -> Score:
        """Return `requested` or the default. For a score head, the log-odds equal the logit."""
        score = requested or "log_odds"
        return "logit" if (score, self.head) == ("log_odds", "score") else score

    def decode_pieces(self, tokens: Tokens) -> tuple[str, ...]:
        return tuple(self.names[token] for token in tokens)

    def decode(self, tokens: Tokens) -> str:
        return "".join(self.decode_pieces(tokens))

    def format_tokens(self, tokens: Tokens) -> str:
        return self.decode(tokens)

    def find_label(self, field: str, text: str) -> Tokens:
        """Find a label by name, case-insensitively if that is unambiguous, or by index if no name is a number."""
        if text in self._index_by_name:
            return (self._index_by_name[text],)
        matches = self._indices_by_alias.get(text.strip().casefold(), [])
        if len(matches) != 1:
            listed = ", ".join(map(repr, self.names[:_MAX_LISTED_LABELS])) + ", ..." * (
                len(self.names) > _MAX_LISTED_LABELS
            )
            raise make_field_error(field, f"is not one of the model's labels, which are {listed}")
        return (matches[0],)

    def check_index(self, field: str, tokens: Tokens) -> Tokens:
        if len(tokens) != 1 or tokens[0] >= len(self.names):
            raise make_field_error(field, f"must be one label's index, from 0 to {len(self.names) - 1}")
        return tokens

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _indices_by_alias(self) -> dict[str, list[int]]:
        """The labels with each case-folded name, and with each index as a decimal string unless a name is a number."""
        accepts_index = not any(map(_is_number, self.names))
        indices = defaultdict(list)
        for index, name in enumerate(self.names):
            indices[name.strip().casefold()].append(index)
            if accepts_index:
                indices[str(index)].append(index)
        return indices


def _is_number(name: str) -> bool:
    try:
        return math.isfinite(float(name))
    except ValueError:
        return False
