"""A result as a static SVG image."""

import textwrap
import unicodedata
from collections import defaultdict
from html import escape
from itertools import accumulate, groupby

from skerry.results import Explanation, Interactions
from skerry.view import grid, links, sources, wording
from skerry.view.grid import Passage, Segment
from skerry.view.marks import Marks, format_hex_color
from skerry.view.text import escape_unprintable, get_display_width, isolate_direction, truncate_text

_COLUMNS, _COLUMN_WIDTH, _BOX_HEIGHT, _LINE_GAP, _MARGIN = 72, 10.8, 26, 6, 36
_LABEL_HEIGHT, _PADDING = 22, 10  # Of a message.
_SMALL_COLUMNS, _SMALL_LINE_HEIGHT = 98, 19
_WIDTH = round(2 * _MARGIN + _COLUMNS * _COLUMN_WIDTH)
_SMALL_FONT = 'font-size="13" fill="#333"'
_DASHES = {"synergy": "none", "redundancy": "7 4", "mixed": "2 4"}
_DIRECTIONS = {"L": "ltr", "R": "rtl", "AL": "rtl"}


def to_svg(explanation: Interactions) -> str:
    """Render the prompt with its colors and links, the sources of each sentence of the target, and the tables."""
    marks = Marks(explanation)
    heading = textwrap.wrap(wording.format_heading(marks, _quote_text), _COLUMNS)
    shapes = [_render_text(_MARGIN, 36 + 24 * row, line, 'font-weight="bold"') for row, line in enumerate(heading)]
    y = _draw_paragraph(shapes, 36 + 24 * len(heading), _wrap_sentences(wording.list_facts(marks, _quote_text)))
    y = _draw_passages(shapes, y, marks)
    if marks.words:
        y = _draw_legend(shapes, y, marks)
    y = _draw_paragraph(shapes, y, sources.render_sources(marks, _SMALL_COLUMNS, isolate_direction))
    y = _draw_paragraph(shapes, y, grid.render_tables(marks, _SMALL_COLUMNS, isolate_direction))
    terms = [f"{term}: {meaning}" for term, meaning in wording.build_glossary(marks, _quote_text)]
    height = _draw_paragraph(shapes, y, _wrap_sentences(terms))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        ' role="img" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="18">\n'
        f"<title>{escape(' '.join(heading))}</title>\n"
        '<rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *shapes, "</svg>\n"])


def _draw_passages(shapes: list[str], top: int, marks: Marks) -> int:
    """Append the passages to `shapes` from `top` down, and return the bottom, as do the other `_draw` functions."""
    result, passages = marks.result, grid.layout_passages(marks, _COLUMNS)
    if isinstance(result, Explanation) and not passages[-1].is_answer:
        _append_target(passages[-1].lines, result)
    bases = [base for passage in passages for base in _get_line_directions(passage.lines)]
    lines = list(map(_reorder_bidi, (line for passage in passages for line in passage.lines), bases, strict=True))
    anchors = grid.find_anchors(lines)
    endpoints = {
        feature: links.Endpoint(row, _MARGIN + (segment.column + segment.width / 2) * _COLUMN_WIDTH)
        for feature, (row, segment) in anchors.items()
    }
    routes = links.Routes(
        [(endpoints[pair.features[0]], endpoints[pair.features[1]]) for pair in result.pairs], _MARGIN - 2
    )

    tops: list[int] = []
    for passage in passages:
        top = _draw_passage_frame(shapes, top, passage, tops, routes)
    for pair, path in zip(result.pairs, routes.build_paths(tops, _BOX_HEIGHT), strict=True):
        stroke = f'stroke-width="{1 + 2 * marks.get_link_weight(pair):.1f}" stroke-dasharray="{_DASHES[pair.kind]}"'
        shapes.append(f'<path class="pair" d="{path}" fill="none" stroke="#444" {stroke}/>')
    for line, line_top, base in zip(lines, tops, bases, strict=True):
        for segment in line:
            shapes += _render_segment(segment, line_top, base, marks)
    for island in result.islands:
        for row, segment in (anchors[feature] for feature in island.features if marks.get_letter(island)):
            x, y = _MARGIN + segment.column * _COLUMN_WIDTH, tops[row] - 1
            shapes.append(f'<circle cx="{x:.1f}" cy="{y}" r="6.5" fill="#444"/>')
            shapes.append(
                _render_text(x, y + 3, marks.get_letter(island), 'font-size="9" fill="#fff" text-anchor="middle"')
            )
    return top + 8


def _draw_passage_frame(shapes: list[str], top: int, passage: Passage, tops: list[int], routes: links.Routes) -> int:
    """Draw the passage's label and frame, and append the y coordinate of each of its lines to `tops`."""
    frame_top = y = top + (_LABEL_HEIGHT if passage.label else 0)
    y += _PADDING - _LINE_GAP
    for _ in passage.lines:
        y += _LINE_GAP + routes.get_gap_height(len(tops))
        tops.append(y)
        y += _BOX_HEIGHT
    y += _PADDING
    if passage.label:
        colors = 'fill="#fff" stroke="#111"' if passage.is_answer else 'fill="none" stroke="#ccc"'
        size = f'width="{_WIDTH - 2 * _MARGIN + 44}" height="{y - frame_top}" rx="10"'
        shapes.append(f'<rect x="{_MARGIN - 30}" y="{frame_top}" {size} {colors}/>')
        shapes.append(_render_text(_MARGIN, frame_top - 6, passage.label, _SMALL_FONT))
    return y + 4


def _get_line_directions(lines: list[list[Segment]]) -> list[str]:
    """Return each line's base direction, which is that of its paragraph."""
    paragraphs: dict[int, str] = defaultdict(str)
    for line in lines:
        paragraphs[line[0].paragraph] += "".join(segment.text.removesuffix("\\n") for segment in line)
    directions = {paragraph: _detect_direction(text) or "ltr" for paragraph, text in paragraphs.items()}
    return [directions[line[0].paragraph] for line in lines]


def _append_target(lines: list[list[Segment]], result: Explanation) -> None:
    """Append the target and the contrast to `lines`, each in brackets."""
    names = wording.format_targets(result, escape_unprintable)
    text = " " + " or ".join(f"[{name.strip()}]" for name in names if name)
    text = truncate_text(text, _COLUMNS)
    last = lines[-1][-1] if lines else Segment("", None, _COLUMNS, 0, 0)
    column = last.column + last.width
    if column + get_display_width(text) > _COLUMNS:
        lines.append([])
        column = 0
    lines[-1].append(Segment(text, None, column, get_display_width(text), last.paragraph))


def _render_segment(segment: Segment, top: int, base: str, marks: Marks) -> list[str]:
    left, width, shapes = _MARGIN + segment.column * _COLUMN_WIDTH, segment.width * _COLUMN_WIDTH, []
    if segment.word is not None:
        outline = 'stroke="#999"' + ("" if segment.word.exact else ' stroke-dasharray="2 2"')
        size = f'width="{width + 2:.1f}" height="{_BOX_HEIGHT}" rx="4"'
        fill = format_hex_color(marks.get_intensity(segment.word))
        shapes.append(f'<rect x="{left - 1:.1f}" y="{top}" {size} fill="{fill}" {outline}/>')
    if segment.text.strip():
        fit_attributes = f'text-anchor="middle" textLength="{width:.1f}" lengthAdjust="spacingAndGlyphs"'
        direction = (_detect_direction(segment.text) if segment.word else "") or base
        shapes.append(
            _render_text(left + width / 2, top + 19, segment.text, f'direction="{direction}" {fit_attributes}')
        )
    return shapes


def _draw_legend(shapes: list[str], top: int, marks: Marks) -> int:
    stops = "".join(
        f'<stop offset="{(intensity + 1) / 2}" stop-color="{format_hex_color(intensity)}"/>' for intensity in (-1, 0, 1)
    )
    (low, high), (min_label, max_label) = wording.get_scale_labels(marks, _quote_text), marks.format_scale()
    right = round(_WIDTH - _MARGIN)
    shapes += [
        f'<linearGradient id="scale">{stops}</linearGradient>',
        f'<rect x="{_MARGIN}" y="{top}" width="{right - _MARGIN}" height="8" rx="2" fill="url(#scale)"/>',
        _render_text(_MARGIN, top + 24, f"{min_label} {low}", _SMALL_FONT),
        _render_text(right, top + 24, f"{high} {max_label}", f'{_SMALL_FONT} text-anchor="end"'),
    ]
    items: list[tuple[str, str]] = []
    for kind in dict.fromkeys(pair.kind for pair in marks.result.pairs):
        items.append((kind, f'v-7h26v7" stroke="#444" stroke-width="2" stroke-dasharray="{_DASHES[kind]}"'))
    if marks.has_estimates:
        items.append(("estimate", 'v-11h26v11z" stroke="#999" stroke-dasharray="2 2"'))
    for index, (name, shape) in enumerate(items):
        left = _MARGIN + 140 * index
        shapes.append(f'<path fill="none" d="M{left} {top + 48}{shape}/>')
        shapes.append(_render_text(left + 34, top + 48, name, _SMALL_FONT))
    return top + (82 if items else 58)


def _draw_paragraph(shapes: list[str], top: int, lines: list[str]) -> int:
    shapes += [
        _render_text(_MARGIN, top + _SMALL_LINE_HEIGHT * row, line, _SMALL_FONT)
        for row, line in enumerate(lines)
        if line
    ]
    return top + _SMALL_LINE_HEIGHT * len(lines)


def _wrap_sentences(sentences: list[str]) -> list[str]:
    return [line for sentence in sentences for line in textwrap.wrap(sentence, _SMALL_COLUMNS)]


def _render_text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes} xml:space="preserve">{escape(text)}</text>'


def _quote_text(text: str) -> str:
    return f'"{isolate_direction(truncate_text(escape_unprintable(text), 60))}"'


def _detect_direction(text: str) -> str:
    """Return the direction of the first strong character of `text`, or "" if it has none."""
    return next((_DIRECTIONS[kind] for kind in map(unicodedata.bidirectional, text) if kind in _DIRECTIONS), "")


def _reorder_bidi(line: list[Segment], base: str) -> list[Segment]:
    """Return the segments of `line` in visual order: each run opposite to the `base` direction is reversed."""

    def fill_direction(previous: str, current: str) -> str:
        return current or previous

    directions = [_detect_direction(segment.text) if segment.word else "" for segment in line]
    before, after = (
        accumulate(directions, fill_direction),
        reversed(list(accumulate(reversed(directions), fill_direction))),
    )
    opposite_flags = [a == b and a not in ("", base) for a, b in zip(before, after, strict=True)]
    ordered: list[Segment] = []
    for is_opposite, run in groupby(zip(opposite_flags, line, strict=True), lambda item: item[0]):
        ordered += [segment for _, segment in run][:: -1 if is_opposite else 1]
    starts = accumulate((segment.width for segment in ordered), initial=0)
    return [
        segment._replace(column=_COLUMNS - start - segment.width if base == "rtl" else start)
        for segment, start in zip(ordered, starts, strict=False)
    ]
