"""A tokenized prompt, as atoms: the smallest spans of whole tokens and whole code points.

A character that a template escapes, as JSON does a quote, counts as one code point.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from skerry.errors import make_field_error
from skerry.results import OffsetUnit
from skerry.text.offsets import compute_offsets
from skerry.text.tokenizer import Offsets, Tokens

Span = tuple[int, ...]  # (start, end). In a chat, a request's spans have their message first.

_SPACE = re.compile(r"\s")


class Content(NamedTuple):
    """A message's text, and its span in the rendered chat."""

    role: str
    request_text: str
    start: int
    end: int
    frozen: bool
    # For each visible character that was rendered, its offset in `request_text` and its offset in the chat.
    request_offsets: Sequence[int]
    prompt_offsets: Sequence[int]

    def get_prompt_offset(self, offset: int) -> int:
        """Return the chat offset of the first visible character at or after `offset` of `request_text`."""
        index = bisect_left(self.request_offsets, offset)
        return self.prompt_offsets[index] if index < len(self.prompt_offsets) else self.end

    def get_request_range(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of `request_text` whose visible characters lie between two chat offsets."""
        return self.request_offsets[bisect_left(self.prompt_offsets, start)], self.request_offsets[
            bisect_left(self.prompt_offsets, end) - 1
        ] + 1

    def list_escape_offsets(self) -> list[int]:
        """Return the offsets in the chat that lie inside the escape sequence of one character."""
        pairs = zip(self.prompt_offsets[1:], pairwise(self.request_offsets), strict=True)
        return [offset for offset, (previous, current) in pairs if previous == current]


class Atom(NamedTuple):
    token_start: int
    token_end: int
    start: int  # Its first code point that is not white space, if it has one.
    end: int
    is_blank: bool
    is_special: bool


@dataclass(frozen=True)
class Prompt:
    text: str  # As scored.
    tokens: Tokens
    offsets: Offsets
    special_ids: frozenset[int]
    request_text: str | None  # The request's `text`. Spans are relative to it, unless there are `contents`.
    offset_unit: OffsetUnit
    contents: tuple[Content, ...] = ()  # Of a chat's messages, or of a pair's texts.

    @property
    def field(self) -> str:
        if self.request_text is not None:
            return "text"
        return "messages" if self.contents else "token_ids"

    def append_space(self, token: int) -> Prompt:
        """Return the prompt with `token`, a single space, appended."""
        offsets = [*self.offsets, (len(self.text), len(self.text) + 1)]
        return replace(self, text=self.text + " ", tokens=(*self.tokens, token), offsets=offsets)

    @cached_property
    def atoms(self) -> list[Atom]:
        token_starts, max_end = [], 0
        inside_escapes = {offset for content in self.contents for offset in content.list_escape_offsets()}
        for index, (start, end) in enumerate(self.offsets):
            if start >= max_end and start not in inside_escapes:
                token_starts.append(index)
            max_end = max(max_end, end)
        # An atom includes following characters that the normalizer removed, but not spaces outside every token.
        starts = [0, *(self.offsets[token_start][0] for token_start in token_starts[1:]), len(self.text)]
        atoms = []
        for token_start, token_end, start, end in zip(
            token_starts, [*token_starts[1:], len(self.tokens)], starts, starts[1:], strict=False
        ):
            last_token_end = max(offset for _, offset in self.offsets[token_start:token_end])
            if last_token_end < end and (space := _SPACE.search(self.text, last_token_end, end)):
                end = space.start()
            visible_length = len(self.text[start:end].lstrip())
            is_special = self.tokens[token_start] in self.special_ids
            atoms.append(
                Atom(
                    token_start,
                    token_end,
                    end - visible_length if visible_length else start,
                    end,
                    not visible_length,
                    is_special,
                )
            )
        return atoms

    def find_atoms(self, spans: Sequence[Span], field: str) -> list[range]:
        """Return the indices of the atoms that start in each of a request's `spans`, in sorted order of the spans."""
        has_token_spans = self.request_text is None and not self.contents
        starts = [atom.token_start if has_token_spans else atom.start for atom in self.atoms]
        ranges = []
        for message_prefix, message_spans in groupby(sorted(spans), lambda span: span[:-2]):
            boundaries = self._get_boundaries(message_prefix, field)
            previous_end = 0
            for span in message_spans:
                start, end = _convert_to_code_points(span, boundaries, field)
                if start < previous_end:
                    raise make_field_error(field, f"the span {span} overlaps another")
                previous_end = end
                if message_prefix:
                    start, end = (
                        self._get_prompt_offset(message_prefix[0], start),
                        self._get_prompt_offset(message_prefix[0], end),
                    )
                ranges.append(range(bisect_left(starts, start), bisect_left(starts, end)))
        return ranges

    def get_request_offsets(self, start: int, end: int, token_range: tuple[int, int]) -> tuple[int, int]:
        """Invert `find_atoms`: return a request's offsets for the atoms between these code points and tokens."""
        if self.request_text is None and not self.contents:
            return token_range
        message_index = self.get_message_index(start)
        if message_index is not None:
            start, end = self.contents[message_index].get_request_range(start, end)
        boundaries = self._request_boundaries[message_index or 0]
        return boundaries[start], boundaries[end]

    @cached_property
    def _request_boundaries(self) -> list[Sequence[int]]:
        """The offsets, in `offset_unit`, of each content as it was sent, or else of the request's text."""
        texts = [content.request_text for content in self.contents] or [self.request_text or ""]
        return [compute_offsets(text, self.offset_unit) for text in texts]

    def get_message_index(self, offset: int) -> int | None:
        """Return the index of the message whose tokens contain the code point at `offset`."""
        starts, indices = self._messages_by_start
        index = bisect_right(starts, offset) - 1
        return indices[index] if index >= 0 and offset < self.contents[indices[index]].end else None

    @cached_property
    def _messages_by_start(self) -> tuple[list[int], list[int]]:
        return list(self._message_starts.values()), list(self._message_starts)

    @cached_property
    def _message_starts(self) -> dict[int, int]:
        """The offset of each message's first atom, in prompt order.

        A token may join the template's text to a content's, as `"{` does in a quoted one. It belongs to the message.
        """
        atom_starts = [0, *(atom.start for atom in self.atoms)]
        rendered = sorted(
            (content.prompt_offsets[0], content.prompt_offsets[-1], index)
            for index, content in enumerate(self.contents)
            if content.prompt_offsets
        )
        starts, previous_last = {}, -1
        for first, last, message_index in rendered:
            atom_start = atom_starts[bisect_right(atom_starts, first) - 1]
            starts[message_index] = atom_start if atom_start > previous_last else first
            previous_last = last
        return starts

    def _get_prompt_offset(self, message_index: int, offset: int) -> int:
        content = self.contents[message_index]
        if content.request_offsets and offset <= content.request_offsets[0]:
            return self._message_starts[message_index]
        return content.get_prompt_offset(offset)

    def _get_boundaries(self, message_prefix: Span, field: str) -> Sequence[int]:
        """Return the valid offsets of a span. `message_prefix` contains the span's message index, or is empty."""
        if not self.contents:
            if message_prefix:
                raise make_field_error(
                    field, "a span names a message, but the request has no messages and no text_pair"
                )
            if self.request_text is None:
                return range(len(self.tokens) + 1)
            return self._request_boundaries[0]
        if not message_prefix:
            raise make_field_error(
                field, "in a chat or with text_pair, a span must name its message: (message, start, end)"
            )
        if message_prefix[0] >= len(self.contents):
            raise make_field_error(
                field, f"a span names message {message_prefix[0]}, but the last is {len(self.contents) - 1}"
            )
        return self._request_boundaries[message_prefix[0]]


def _convert_to_code_points(span: Span, boundaries: Sequence[int], field: str) -> tuple[int, int]:
    first, last = span[-2:]
    start, end = bisect_left(boundaries, first), bisect_left(boundaries, last)
    if first >= last:
        raise make_field_error(field, f"the span {span} is empty")
    if end == len(boundaries):
        container = "its message" if len(span) > 2 else "the prompt"
        raise make_field_error(field, f"the span {span} lies outside {container}, which ends at {boundaries[-1]}")
    if (boundaries[start], boundaries[end]) != (first, last):
        raise make_field_error(field, f"the span {span} splits a character; check offset_unit")
    return start, end
