"""Maps each character of a rendered chat to its message, using sentinels that pass through the template.

A content is split into segments at the tags that its template may search for, such as `</think>`. A sentinel follows
each text segment, and the content. If a sentinel appears in the output, its segment must directly precede it,
verbatim or JSON-escaped. Only visible characters are compared and counted, because templates add and trim white space.

Sentinels are Unicode noncharacters, which are reserved for a program's internal use.
"""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from typing import NamedTuple, NoReturn

from skerry.errors import make_field_error

TOKEN = "\ufdd0"  # Precedes markup that must be encoded as its token.
PLAIN = "\ufdd1"  # Precedes markup that must be encoded as plain text.
END = "\ufdd2"  # Encloses the "message index:segment index" that follows a segment.
ESCAPED_PLAIN = r"\ufdd1"  # As `repr` and ASCII-only JSON write `PLAIN`.
RESERVED = re.compile(f"[{TOKEN}{PLAIN}{END}]")

_SENTINEL = re.compile(f"({TOKEN}|{END}\\d+:\\d+{END})")
_JSON = json.JSONEncoder(ensure_ascii=False)


class Segment(NamedTuple):
    start: int  # The offset in its content.
    text: str
    is_text: bool  # False for a tag or white space, where a sentinel would change the template's behaviour.


def build_alternation(texts: Iterable[str]) -> str:
    """Return a regex pattern that matches any of `texts`, longest first."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def remove_white_space(text: str) -> str:
    return "".join(text.split())


def split_content(content: str, tags: re.Pattern[str]) -> list[Segment]:
    """Split `content` into alternating text and tags. The first and last segments are text, and may be empty."""
    parts = tags.split(content)
    starts = accumulate(map(len, parts), initial=0)
    return [Segment(next(starts), part, index % 2 == 0 and bool(part.strip())) for index, part in enumerate(parts)]


def mark_content(message_index: int, segments: list[Segment]) -> str:
    """Join `segments`, with a sentinel after each text segment and after the last one."""
    return "".join(
        segment.text + (f"{END}{message_index}:{index}{END}" if segment.is_text or index == len(segments) - 1 else "")
        for index, segment in enumerate(segments)
    )


def reject_rewritten(subject: str) -> NoReturn:
    problem = f"the model's template rewrites {subject}, so its offsets are unknown"
    raise make_field_error("messages", f"{problem}; send the rendered chat as text")


class ContentMatch(NamedTuple):
    """The part of a content that the template rendered: one contiguous span of visible characters."""

    end: int
    request_offsets: array[int]  # For each of those characters, its offset in the content.


class MarkedOutput:
    """A chat rendered with sentinels. All positions count visible characters."""

    def __init__(self, rendered: str) -> None:
        parts = _SENTINEL.split(remove_white_space(rendered).replace(PLAIN, ""))
        self.text = "".join(parts[::2])
        self.token_positions: set[int] = set()  # Of the markup that must be encoded as tokens.
        self._segment_ends: dict[int, dict[int, int]] = defaultdict(dict)  # By message index and segment index.
        self._min_starts: dict[int, int] = {}  # By message index: the end of the preceding content.
        self.content_ends: dict[int, int] = {}  # By message index: the position of its last sentinel.
        previous_end = 0
        for position, sentinel in zip(accumulate(map(len, parts[::2])), parts[1::2], strict=False):
            if sentinel == TOKEN:
                self.token_positions.add(position)
                continue
            message_index, segment_index = map(int, sentinel.strip(END).split(":"))
            if segment_index in self._segment_ends[message_index]:
                problem = f"the model's template repeats message {message_index}"
                raise make_field_error("messages", f"{problem}; send the chat as text")
            self._segment_ends[message_index][segment_index] = self.content_ends[message_index] = position
            self._min_starts.setdefault(message_index, previous_end)
            previous_end = position

    def find_content(self, message_index: int, segments: list[Segment]) -> ContentMatch:
        if message_index not in self._segment_ends:
            raise make_field_error("messages", f"the model's template omits message {message_index}; check its role")
        matches = [
            (rendered, escape)
            for escape in (_escape_json, str)
            if (rendered := self._match_segments(message_index, segments, escape)) is not None
        ]
        if not matches:
            reject_rewritten(f"message {message_index}")
        rendered, escape = max(matches, key=lambda match: len(match[0]))  # JSON escaping wins a tie.
        get_width = cache(lambda character: len(remove_white_space(escape(character))))
        offsets = (
            offset
            for segment in rendered
            for offset, character in enumerate(segment.text, segment.start)
            for _ in range(get_width(character))
        )
        return ContentMatch(self.content_ends[message_index], array("i", offsets))

    def _match_segments(
        self, message_index: int, segments: list[Segment], escape: Callable[[str], str]
    ) -> list[Segment] | None:
        """Return the segments that precede the content's last sentinel, or `None` if one with a sentinel differs."""
        ends, min_start = self._segment_ends[message_index], self._min_starts[message_index]
        first, last = min(ends), max(ends)
        position, matched = ends[last], []
        for index in range(last, -1, -1):
            segment = segments[index]
            if segment.is_text and index not in ends:
                if index < first:
                    break
                continue
            expected = remove_white_space(escape(segment.text))
            is_match = self.text.endswith(expected, min_start, position)
            if segment.is_text and not (is_match and ends[index] == position):
                return None
            if is_match:
                matched.append(segment)
                position -= len(expected)
        return matched[::-1]


def _escape_json(text: str) -> str:
    return _JSON.encode(text)[1:-1]
