"""Samples random words as baselines for masked features."""

import random
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from skerry.errors import make_field_error
from skerry.text.tokenizer import Tokenizer, Tokens

_POOL_SIZE = 1_000


class BaselineTokens(NamedTuple):
    """The tokens that replace a masked feature, by whether it starts with a space."""

    without_space: Tokens
    with_space: Tokens


def find_common_words(tokenizer: Tokenizer, vocab_size: int) -> list[BaselineTokens]:
    """Return lower-case words that are one token with and without a space. Vocabularies list common tokens first."""

    def decode_word(token: int) -> BaselineTokens | None:
        text = tokenizer.decode((token,))
        if not re.fullmatch(" [a-z]{4,}", text):  # Shorter ones are mostly parts of words.
            return None
        without_space = tokenizer.encode_continuation(text[1:], special_tokens=False)
        return (
            BaselineTokens(without_space, (token,))
            if len(without_space) == 1 and without_space[0] < vocab_size
            else None
        )

    words = list(islice(filter(None, map(decode_word, range(vocab_size))), _POOL_SIZE))
    if len(words) < 2:
        raise make_field_error("resamples", "the model's vocabulary has no lower-case words to sample; give a baseline")
    return words


def sample_baselines(
    pool: Sequence[BaselineTokens], tokens: Tokens, seed: int, sample_index: int
) -> list[BaselineTokens]:
    """For each of `tokens`, sample a word from `pool` that differs from it. A pool of one always gives that word."""
    rng = random.Random(f"{seed} {sample_index}")
    words = []
    for token in tokens:
        index = int(rng.random() * len(pool))  # Only `random` gives the same numbers in every Python.
        words.append(pool[index - 1] if (token,) in pool[index] else pool[index])
    return words
