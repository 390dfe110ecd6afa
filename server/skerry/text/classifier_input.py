"""Builds a classifier's prompt from one or two texts and the special tokens that its tokenizer adds."""

from collections.abc import Sequence
from dataclasses import replace

from skerry.contract import ESCAPE_BIT, Tokens
from skerry.results import TEXT_PAIR_ROLES, OffsetUnit
from skerry.text.prompt import Content, Prompt
from skerry.text.tokenizer import Offsets, Tokenizer


def build_classifier_prompt(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    frame: Sequence[Tokens],
    special_tokens: bool,
    unit: OffsetUnit,
    prefix: str = "",
) -> tuple[Prompt, int]:
    """Return the prompt, and the number of its tokens up to the end of the first text.

    `frame` has the tokens before each text and after the last. The prompt's text starts with `prefix`, which is
    tokenized with the first text but is not part of it. A newline, which has no token, joins the `texts`.
    """
    leading_tokens, *trailing_tokens = frame
    tokens, contents, token_counts = leading_tokens, [], []
    offsets: Offsets = [(0, 0)] * len(leading_tokens)
    joined, encoded_start, start = prefix + "\n".join(texts), 0, len(prefix)
    for role, text, trailing in zip(TEXT_PAIR_ROLES, texts, trailing_tokens, strict=False):
        end = start + len(text)
        text_tokens, text_offsets = tokenizer.encode_text(joined[encoded_start:end], special_tokens)
        token_counts.append(len(tokens) + len(text_tokens))
        tokens += text_tokens + trailing
        offsets += [(encoded_start + first, encoded_start + last) for first, last in text_offsets]
        offsets += [(end, end)] * len(trailing)
        visible_offsets = [index for index, character in enumerate(text) if not character.isspace()]
        contents.append(
            Content(role, text, start, end, False, visible_offsets, [start + index for index in visible_offsets])
        )
        encoded_start = start = end + 1
    prompt_contents = tuple(contents) if len(texts) > 1 or prefix else ()
    return Prompt(joined, tokens, offsets, tokenizer.pinned_ids, texts[0], unit, prompt_contents), token_counts[0]


def escape_separators(prompt: Prompt, separator: int | None, token_count: int | None = None) -> Prompt:
    """Keep each `separator` among the first `token_count` tokens (by default, all) from starting the second text."""
    if separator is None:
        return prompt
    escaped = tuple(token | ESCAPE_BIT if token == separator else token for token in prompt.tokens[:token_count])
    tokens = escaped + prompt.tokens[len(escaped) :]
    return replace(prompt, tokens=tokens, special_ids=prompt.special_ids | {separator | ESCAPE_BIT})
