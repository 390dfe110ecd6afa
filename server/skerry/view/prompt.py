"""A result's prompt for display: its messages, the context of a span, and unambiguous names for spans."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import regex

from skerry.results import TEXT_PAIR_ROLES, Explanation, Interactions
from skerry.text.offsets import compute_offsets
from skerry.view.text import escape_unprintable, format_ordinal, truncate_text

_WORD_PATTERN = regex.compile(r"\w+(?:['’]\w+)*|\S")
_ROLE_COLUMNS = 12

Span = tuple[int, int]  # In code points.


class HasOffsets(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


class Message(NamedTuple):
    start: int
    end: int
    role: str
    speaker: str  # The label to display, which is escaped and distinct from those of other messages.


class Prompt:
    """The text of a result. A prompt that is not a chat is one message with no role."""

    def __init__(self, result: Interactions) -> None:
        self.text = result.text
        self._offsets = compute_offsets(
            self.text, result.offset_unit if isinstance(result, Explanation) else "code_point"
        )
        turns = (result.turns or ()) if isinstance(result, Explanation) else ()
        self.has_turns = bool(turns)
        speakers = _build_speakers(result) if isinstance(result, Explanation) else []
        messages = [Message(*self.get_span(turn), turn.role, name) for turn, name in zip(turns, speakers, strict=True)]
        self.messages = sorted(messages) or [Message(0, len(self.text), "", "")]  # A template may reorder them.

    def get_span(self, item: HasOffsets) -> Span:
        return bisect_left(self._offsets, item.start), bisect_left(self._offsets, item.end)

    def find_message(self, span: Span) -> Message:
        """Return the message of `span`, which may begin or end in the adjacent template text."""
        next_index = bisect_left(self.messages, span[1], key=lambda message: message.start)
        return self.messages[max(next_index - 1, 0)]

    def get_context(self, span: Span, max_chars: int) -> tuple[str, str]:
        """Return up to `max_chars` of text on each side of `span`, within its line and its message."""
        (start, end), message = span, self.find_message(span)
        if end - start > max_chars:
            return "", ""
        left = self.text[max(start - max_chars - 1, message.start) : start].rpartition("\n")[2]
        right = self.text[end : min(end + max_chars + 1, message.end)].partition("\n")[0]
        if len(left) > max_chars:
            left = "…" + left.split(" ", 1)[-1]
        if len(right) > max_chars:
            right = right.rsplit(" ", 1)[0] + "…"
        return left, right

    def build_names(self, spans: Iterable[Span], columns: int) -> dict[Span, tuple[str, str]]:
        """Return each span's truncated text, and a suffix such as " (2nd)" if that text occurs more than once."""
        names = {span: truncate_text(escape_unprintable(self.text[slice(*span)]), columns) for span in spans}
        starts = defaultdict(set)
        for message in self.messages:
            for word in _WORD_PATTERN.finditer(self.text, message.start, message.end):
                starts[word[0]].add(word.start())
        for (start, _), name in names.items():
            starts[name].add(start)
        suffixes = {
            (name, start): f" ({format_ordinal(position)})"
            for name, name_starts in starts.items()
            if len(name_starts) > 1
            for position, start in enumerate(sorted(name_starts), 1)
        }
        return {span: (_quote_punctuation(name), suffixes.get((name, span[0]), "")) for span, name in names.items()}


def _quote_punctuation(name: str) -> str:
    return f'"{name}"' if regex.fullmatch(r"[\p{P}+]+", name) else name


def _build_speakers(result: Explanation) -> list[str]:
    """Return the label of each of `result.turns`. A classifier's two texts have request field names as their roles."""
    roles = [turn.role for turn in result.turns or ()]
    if result.head and roles == list(TEXT_PAIR_ROLES):
        return ["query", "passage"] if result.head == "score" else ["first text", "second text"]
    return _number_roles([truncate_text(escape_unprintable(role), _ROLE_COLUMNS) for role in roles])


def _number_roles(roles: Sequence[str]) -> list[str]:
    totals, seen, names = Counter(roles), Counter[str](), []
    for role in roles:
        seen[role] += 1
        names.append(f"{role} {seen[role]}" if totals[role] > 1 else role)
    return names
