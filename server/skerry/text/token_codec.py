"""Formats each token as a text that parses back to that token only."""

import re

from skerry.contract import Tokens
from skerry.text.tokenizer import Tokenizer

_ID_SUFFIX = re.compile(r"<token (\d{1,9})>\Z")


class TokenCodec:
    """A token whose text does not round-trip, such as part of a character, gets an id suffix: `\ufffd<token 163>`."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._texts: dict[int, str] = {}

    def format_tokens(self, tokens: Tokens) -> str:
        """Return the text of a continuation. Only a single token gets an id suffix."""
        if len(tokens) != 1:
            return self._tokenizer.decode(tokens)
        (token,) = tokens
        if token not in self._texts:
            text = self._tokenizer.decode(tokens)
            is_special = token in self._tokenizer.special_ids
            does_round_trip = is_special or self._tokenizer.encode_continuation(text, special_tokens=False) == tokens
            self._texts[token] = text if does_round_trip else f"{text}<token {token}>"
        return self._texts[token]

    def parse_token(self, text: str) -> int | None:
        """Return the token that formats as `text`, if that is a special token or has an id suffix."""
        if (suffix := _ID_SUFFIX.search(text)) and (token := int(suffix[1])) < self._vocab_size:
            return token if self.format_tokens((token,)) == text else None
        return self._tokenizer.special_tokens.get(text)

    def ends_inside_character(self, tokens: Tokens) -> bool:
        """Return whether `tokens` end with an incomplete character."""
        if not _ID_SUFFIX.search(self.format_tokens(tokens[-1:])):
            return False  # Its text round-trips, even if that is U+FFFD.
        # A character has at most four bytes. With byte fallback, only the tokens from its first byte on decode to it.
        suffix_texts = (self._tokenizer.decode(tokens[-count:]) for count in (1, 2, 3, 4))
        return all(text.endswith("\N{REPLACEMENT CHARACTER}") for text in suffix_texts)
