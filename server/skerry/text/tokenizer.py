"""Encodes text to tokens, and decodes tokens to text."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers

from skerry.models.manifest import make_corruption_error

Tokens = tuple[int, ...]
Offsets = list[tuple[int, int]]

TEMPLATE_TOKEN = "\ufdd0"  # In a chat, replaces the first character of markup that must be encoded as its token.
_BRACKETED = re.compile(r"[<\[].+[>\]]")


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            self._plain = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise make_corruption_error(path, error) from error
        self._plain.no_truncation()
        self._plain.no_padding()
        probe = self._plain.encode("a")
        self.start_tokens: Tokens = tuple(probe.ids[: probe.special_tokens_mask.index(0)])
        # For one text and for a pair, the tokens that a classifier's input has before each text, and after the last.
        self.frames = {1: _get_frame(probe, 1), 2: _get_frame(self._plain.encode("a", "a"), 2)}
        added = self._plain.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_tokens.values())
        # The tokens that a template may write as markup. Some turn markers are added tokens, but are not special.
        self.markup = {
            token.content for token in added.values() if token.special or _BRACKETED.fullmatch(token.content)
        }
        self._plain.post_processor = None  # It adds end tokens, and trims the offsets.
        self._plain.encode_special_tokens = True
        self.reads_line_break_as_space: bool = self._plain.encode("a\na").ids == self._plain.encode("a a").ids
        self._prefix_tokens = self._plain.encode("a").ids
        self._prefix_length = len(self._plain.decode(self._prefix_tokens))
        self.decode = lru_cache(maxsize=4096)(self._decode)

    @cached_property
    def pinned_ids(self) -> frozenset[int]:
        """The special tokens except the unknown token, which represents text and so can be masked."""
        return self.special_ids - set(self._plain.encode("\N{EGYPTIAN HIEROGLYPH A001}").ids)

    @cached_property
    def _special(self) -> Any:
        """A copy that parses special tokens. `encode_special_tokens` is per object, and threads share the object."""
        special = copy.deepcopy(self._plain)
        special.encode_special_tokens = False
        return special

    @cached_property
    def _chat_tokenizer_and_ids(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that parses only markup escaped with `TEMPLATE_TOKEN`, and the markup's real ids."""
        chat_tokenizer, real_ids = copy.deepcopy(self._plain), {}
        chat_tokenizer.add_special_tokens(sorted(self.markup - self.special_tokens.keys()))
        chat_tokenizer.encode_special_tokens = True  # Special tokens are then encoded as plain text.
        for real_id, token in self._plain.get_added_tokens_decoder().items():
            if token.content in self.markup:
                text = TEMPLATE_TOKEN + token.content[1:]
                options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
                chat_tokenizer.add_tokens([tokenizers.AddedToken(text, **options)])
                real_ids[chat_tokenizer.token_to_id(text)] = real_id
        return chat_tokenizer, real_ids

    def encode_chat(self, escaped_text: str) -> tuple[Tokens, Offsets]:
        """Encode a rendered chat. No start token is added, because the template writes it."""
        chat_tokenizer, real_ids = self._chat_tokenizer_and_ids
        encoding = chat_tokenizer.encode(escaped_text)
        return tuple(real_ids.get(token, token) for token in encoding.ids), encoding.offsets

    def encode_prompt(self, text: str, special_tokens: bool) -> tuple[Tokens, Offsets]:
        """Return the tokens of `text`, after the model's start tokens if any, and their code point offsets."""
        tokens, offsets = self.encode_text(text, special_tokens)
        start = () if tokens[: len(self.start_tokens)] == self.start_tokens else self.start_tokens
        return start + tokens, [(0, 0)] * len(start) + offsets

    def encode_text(self, text: str, special_tokens: bool) -> tuple[Tokens, Offsets]:
        """Return the tokens of `text`, with none added, and their code point offsets."""
        encoding = (self._special if special_tokens else self._plain).encode(text)
        return tuple(encoding.ids), encoding.offsets

    def encode_continuation(self, text: str, special_tokens: bool) -> Tokens:
        """Encode `text` as it is encoded after other text."""
        encode = (self._special if special_tokens else self._plain).encode
        tokens = tuple(encode(text).ids)
        if self._decode(tokens) == text:
            return tokens
        after_newline = tuple(encode("\n" + text).ids[len(encode("\n").ids) :])  # SentencePiece starts with a space.
        return after_newline if self._decode(after_newline) == text else tokens

    def decode_with_offsets(self, tokens: Sequence[int]) -> tuple[str, Offsets]:
        """Return the text of `tokens` and their offsets in it. Tokens that share a code point share their offsets."""
        text, first = "", 0
        offsets: Offsets = []
        for end in range(1, len(tokens) + 1):
            if not self._splits_character(tokens[max(first, end - 4) : end], tokens[end : end + 3]):
                piece = self._decode(tokens[first:end])
                offsets += [(len(text), len(text) + len(piece))] * (end - first)
                text, first = text + piece, end
        return text, offsets

    def decode_pieces(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """Return each token's text. A code point that spans several tokens is assigned to the first."""
        text, offsets = self.decode_with_offsets(tokens)
        boundaries = [0, *(end for _, end in offsets)]
        return tuple(text[start:end] for start, end in pairwise(boundaries))

    def starts_with_space(self, token: int) -> bool:
        return self.decode((token,)).startswith(" ")

    def _splits_character(self, before: Sequence[int], after: Sequence[int]) -> bool:
        """Return whether a character spans `before` and `after`. It has at most four bytes, so few tokens suffice."""
        left = self._decode(before)
        return left.endswith("\N{REPLACEMENT CHARACTER}") and any(
            left + self._decode(after[:count]) != self._decode([*before, *after[:count]]) for count in (1, 2, 3)
        )

    def _decode(self, tokens: Sequence[int]) -> str:
        """Decode `tokens` as they are decoded after other text. Part of a character becomes U+FFFD."""
        return str(
            self._plain.decode([*self._prefix_tokens, *tokens], skip_special_tokens=False)[self._prefix_length :]
        )


def _get_frame(encoding: Any, text_count: int) -> list[Tokens]:
    """Return the tokens added before each of the `text_count` equal texts in `encoding`, and after the last."""
    frame: list[Tokens] = [()] * (text_count + 1)
    total_text_tokens, seen_text_tokens = encoding.special_tokens_mask.count(0), 0
    for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
        frame[seen_text_tokens * text_count // total_text_tokens] += (token,) * is_added
        seen_text_tokens += not is_added
    return frame
