"""Results as text for a terminal or a pipe."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence

from skerry.results import Candidate, Explanation, Interactions, Prediction
from skerry.view import grid, sources, wording
from skerry.view.grid import Segment
from skerry.view.marks import Marks, interpolate_color
from skerry.view.text import escape_unprintable, get_display_width

_CANDIDATE_TITLES = {None: "next token", "single_label": "label", "multi_label": "label", "score": "output"}


def probe_stdout() -> tuple[int, bool]:
    """Return the width of stdout in columns, and whether it supports color."""
    use_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return max(shutil.get_terminal_size((100, 24)).columns, 40), use_color


def render_explanation(result: Interactions, columns: int = 100, use_color: bool = False) -> str:
    marks = Marks(result)
    lines = _render_prompt(marks, columns, use_color)
    for sentence in (wording.format_heading(marks, _quote_text), *wording.list_facts(marks, _quote_text)):
        lines += textwrap.wrap(sentence, columns)
    if use_color and marks.words:
        (low, high), (min_label, max_label) = wording.get_scale_labels(marks, _quote_text), marks.format_scale()
        legend = f"{_colorize_text(min_label, -1)} {low}, {_colorize_text(max_label, 1)} {high}"
        lines.append(legend + ("; underlined words have estimates" if marks.has_estimates else ""))
    lines += ["", *sources.render_sources(marks, columns), *grid.render_tables(marks, columns)]
    for term, meaning in wording.build_glossary(marks, _quote_text):
        lines += textwrap.wrap(f"{term}: {meaning}", columns, subsequent_indent="  ")
    return "\n".join(lines).rstrip("\n")


def render_answer(result: Explanation) -> str:
    """Render one line with the model's answer, to show while its explanation is computed."""
    return f"The model answers {wording.format_tokens(result.target, result.target_token_ids, _quote_text)}"


def render_prediction(result: Prediction) -> str:
    def render_table(title: str, candidates: Sequence[Candidate]) -> list[str]:
        header = f"{'value':>11}" if result.head == "score" else f"{'probability':>11}{'log-prob':>11}"
        rows = [
            f"{format_values(candidate)}  {wording.format_tokens(candidate.text, candidate.token_ids, _quote_text)}"
            for candidate in candidates
        ]
        return ["", f"{header}  {title}", *rows] if rows else []

    def format_values(candidate: Candidate) -> str:
        return (
            f"{candidate.logit:>11.3f}"
            if result.head == "score"
            else f"{candidate.probability:>11.2%}{candidate.log_prob:>11.3f}"
        )

    tables = render_table(_CANDIDATE_TITLES[result.head], result.candidates) + render_table("target", result.targets)
    continuation = render_table("continuation", [result.continuation]) if result.continuation else []
    return "\n".join([escape_unprintable(result.text), *tables, *continuation])


def _render_prompt(marks: Marks, columns: int, use_color: bool) -> list[str]:
    """Render each passage under its label, followed by a blank line."""
    passages = grid.layout_passages(marks, columns - 7)
    anchors = grid.find_anchors([line for passage in passages for line in passage.lines])

    def render_segment(segment: Segment) -> str:
        if segment.word is None or not use_color:
            return segment.text
        return _colorize_text(segment.text, marks.get_intensity(segment.word), is_estimate=not segment.word.exact)

    output, row = [], 0
    for label, lines, _ in passages:
        output += [f"{label}:"] if label else []
        indent = "  " if label else ""
        for line in lines:
            output.append(indent + "".join(map(render_segment, line)))
            for rank, pair in enumerate(marks.result.pairs[: grid.MAX_PAIRS], 1):
                if link := _render_link(row, *(anchors[feature] for feature in pair.features)):
                    output.append(f"{indent}{link} {rank}")
            row += 1
        output.append("")
    return output


def _colorize_text(text: str, intensity: float, is_estimate: bool = False) -> str:
    red, green, blue = (round(channel / 51) for channel in interpolate_color(intensity))
    underline = ";4" if is_estimate else ""
    return f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}{underline}m{text}\x1b[0m"


def _quote_text(text: str) -> str:
    return f'"{escape_unprintable(text)}"'


def _render_link(row: int, first: tuple[int, Segment], second: tuple[int, Segment]) -> str:
    """Render one pair's link under line `row`. If the other word is on another line, an arrow points to it."""
    (first_row, _), (second_row, _) = first, second
    left, right = (
        segment.column + max(get_display_width(segment.text.rstrip()) - 1, 0) // 2 for _, segment in (first, second)
    )
    if first_row == row == second_row:
        return " " * left + "└" + "─" * (right - left - 1) + "┘"
    if first_row == row:
        return " " * left + "└↓"
    return " " * right + "└↑" if second_row == row else ""
