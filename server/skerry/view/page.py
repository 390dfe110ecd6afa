"""A result as an interactive page: one self-contained file, or a fragment for a page of your own."""

import base64
import hashlib
import json
import math
import re
from functools import cache
from html import escape
from importlib.resources import files

from skerry.results import Explanation, Interactions
from skerry.view import links, page_data, sources, wording
from skerry.view.marks import Block, Marks, Piece, format_hex_color, has_both_sides
from skerry.view.text import ESTIMATE_PREFIX, NUMBER_THRESHOLDS, escape_unprintable, format_percentage

_SCRIPTS = ("elements.js", "links.js", "tables.js", "sources.js", "answer.js", "page.js")  # In dependency order.
_SCRIPT_CONSTANTS = {
    "ESTIMATE_PREFIX": ESTIMATE_PREFIX,
    "NUMBER_THRESHOLDS": NUMBER_THRESHOLDS,
    "LANE_WIDTH": links.LANE_WIDTH,
    "MIN_SOURCE_RATIO": sources.MIN_SOURCE_RATIO,
    "MIN_PAIR_RATIO": sources.MIN_PAIR_RATIO,
}
_COLOR_INTENSITIES = {"positive": 1, "neutral": 0, "negative": -1}  # By CSS variable.
_SHORT_PROMPT_CHARS = 160  # A shorter prompt is set in a larger font.
_KEYBOARD_HELP = "The arrows move over its words, Shift takes several, Enter keeps a choice, and Escape undoes it."
_PAGE_STYLE = (
    "html { scrollbar-gutter: stable; }"
    "body { margin: 0 auto; padding: 1rem; max-width: 78rem; background: var(--skerry-paper); }"
)


def to_html(explanation: Interactions) -> str:
    """Render a self-contained page. Its slider needs `levels`, and links beyond `top_k` need `all_pairs`."""
    marks = Marks(explanation)
    code = f"{script()}Skerry.attach(document.body);"
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>{wording.format_heading(marks, lambda text: f'"{_escape_text(text)}"')}</title>
<style>{style()}{_PAGE_STYLE}</style>
{_render_fragment(marks, heading="h1")}
<script>{code}</script>
</html>
"""


def to_fragment(explanation: Interactions) -> str:
    """Render HTML for `Skerry.draw(container, fragment)`, in a page that loads `script()` and `style()`.

    It has no inline script or style, so that page can have a strict content security policy.
    """
    return _render_fragment(Marks(explanation), heading="h2")


@cache
def script() -> str:
    """Return the JavaScript that defines `Skerry`."""
    constants = [f"const {name} = {json.dumps(value)};" for name, value in _SCRIPT_CONSTANTS.items()]
    body = "\n".join([*constants, *map(_read_asset, _SCRIPTS)])
    return f'"use strict";\nconst Skerry = (() => {{\n{body}\nreturn {{ attach, draw }};\n}})();\n'


@cache
def style() -> str:
    colors = " ".join(f"--{name}: {format_hex_color(intensity)};" for name, intensity in _COLOR_INTENSITIES.items())
    return f".skerry {{ {colors} }}\n{_read_asset('page.css')}"


def render_notebook_frame(result: Interactions) -> str:
    """Render the page in an iframe, which isolates its script and style from the notebook."""
    line_count = len(result.text) // 70 + result.text.count("\n")
    height = min(480 + 36 * line_count + 28 * (len(result.features) + len(result.pairs)), 760)
    return (
        f'<iframe sandbox="allow-scripts" title="Skerry explanation" srcdoc="{escape(to_html(result))}"'
        f' style="width: 100%; height: {height}px; border: 0; resize: vertical"></iframe>'
    )


def _render_fragment(marks: Marks, heading: str) -> str:
    result = marks.result
    glossary = wording.build_glossary(marks, _quote_text)
    if marks.words:
        glossary.append(("keys", "in the prompt, the left and right arrows move over all measured words"))
    if isinstance(result, Explanation):
        glossary.append(("model", _escape_text(result.usage.model)))
    data = json.dumps(page_data.build_data(marks), ensure_ascii=False, separators=(",", ":"))
    return f"""<div class="skerry" data-result='{escape(data, quote=False).replace("'", "&#39;")}'>
<{heading} class="heading">{wording.format_heading(marks, _quote_text)}</{heading}>
<p class="facts">{" ".join(wording.list_facts(marks, _quote_text))}</p>
<div class="columns">
<div class="main">
{_render_figure(marks)}
<dl class="terms">{"".join(_render_term(*entry) for entry in glossary)}</dl>
</div>
<div class="side">{_render_sidebar(marks) if marks.words else ""}</div>
</div>
</div>"""


def _render_term(term: str, meaning: str) -> str:
    class_attribute = ' class="of-tables"' if term in wording.TABLE_TERMS else ""
    return f"<div{class_attribute}><dt>{term}:</dt> <dd>{meaning}</dd></div>"


def _render_figure(marks: Marks) -> str:
    """Render the prompt's blocks and the target."""
    blocks, label = marks.build_blocks(), wording.get_answer_label(marks)
    last_message = next(block for block in reversed(blocks) if block.role is not None)
    frames = _render_frames(marks.result) if isinstance(marks.result, Explanation) and not label else ""
    prompt_html = "".join(_render_block(block, frames if block is last_message else "") for block in blocks)
    switch = ""
    if any(block.role is None and "".join(text for text, _ in block.pieces).strip() for block in blocks):
        switch = '<label class="switch"><input type="checkbox" autocomplete="off"> show the template\'s text</label>'
    is_short = sum(message.end - message.start for message in marks.prompt.messages) < _SHORT_PROMPT_CHARS
    return f"""<div class="figure{" brief" if is_short else ""}">{switch}
<div class="prompt">{prompt_html}<svg class="links" aria-hidden="true"></svg></div>
{_render_answer(marks, label) if label else ""}
<div class="tip" role="status" hidden></div>
</div>"""


def _render_block(block: Block, frames: str) -> str:
    text = "".join(map(_render_piece, block.pieces))
    if block.role is None:
        return f'<p class="template">{text}</p>'
    paragraph = f'<p><span class="text">{text}</span>{frames}</p>'
    if not block.role:
        return paragraph
    role_class = " user" if block.role == "user" else ""
    return f'<section class="turn{role_class}"><div class="label">{escape(block.speaker)}</div>{paragraph}</section>'


def _render_piece(piece: Piece) -> str:
    text, word = piece
    if word is None:
        return _escape_multiline(text)
    return f"""<span class="word" tabindex="{-1 if word.feature is None else 0}">{_escape_multiline(text)}</span>"""


def _render_frames(result: Explanation) -> str:
    """Render a short target and its contrast in frames, with their probabilities unless the head is `score`."""
    frames = []
    log_probs = result.target_log_prob, result.contrast_log_prob
    for kind, name, log_prob in zip(
        ("target", "contrast"), wording.format_targets(result, _escape_text), log_probs, strict=True
    ):
        probability = ""
        if log_prob is not None and result.head != "score":
            probability = f" <small>{format_percentage(math.exp(log_prob))}</small>"
        frames += (
            [f'<span class="frame {kind}"><bdi>{name.strip(" ") or "␣"}</bdi>{probability}</span>'] if name else []
        )
    return f'<span class="frames">{" or ".join(frames)}</span>'


def _render_answer(marks: Marks, label: str) -> str:
    """Render a target that is shown separately. If it has several words, each is selectable."""
    result = marks.result
    assert isinstance(result, Explanation)
    attributes = status = ""
    if marks.is_by_part:
        text = "".join(map(_render_part, [marks.parts[0].text.lstrip(), *(part.text for part in marks.parts[1:])]))
        attributes = f' tabindex="0" role="group" aria-label="{label}. {_KEYBOARD_HELP}"'
        status = '<div class="status"><span aria-live="polite"></span><button type="button">Show all</button></div>'
    else:
        is_framed = result.contrast_token_ids or result.head in ("single_label", "multi_label")
        text = _render_frames(result) if is_framed else _escape_multiline(wording.format_answer(marks))
    cut_off_label = '<span class="cut">cut off</span>' if wording.is_cut_off(result) else ""
    return f"""<section class="turn answer"><div class="label">{label}</div>
<div class="bubble"><p{attributes}>{text}{cut_off_label}</p>{status}</div>
</section>"""


def _render_part(text: str) -> str:
    word = text.lstrip()
    space = text[: len(text) - len(word)]
    return f'<span class="part">{_escape_multiline(space)}<span>{_escape_multiline(word)}</span></span>'


def _render_sidebar(marks: Marks) -> str:
    """Render the legend, and the containers that the script fills: the source list and the tables."""
    (low, high), (min_label, max_label) = wording.get_scale_labels(marks, _quote_text), marks.format_scale()
    legend_items = (["exact", "estimate"] if marks.features else ["estimate"]) if marks.has_estimates else []
    if marks.has_pairs:
        legend_items += ["synergy", "redundancy", *(["mixed"] if has_both_sides(marks.result) else [])]
    legend = "".join(f'<span class="{kind}">{kind}</span>' for kind in legend_items)
    legend += '<span class="unmeasured">not measured</span>' if len(marks.words) > len(marks.features) else ""
    legend += '<span class="repeated">repeated text</span>' if marks.copies else ""
    tabs = listing = ""
    if marks.has_sources:
        listing = f'<div class="sources"><div class="list"></div><p class="note">{wording.get_caveat(marks)}</p></div>'
    if marks.has_sources and marks.features:
        buttons = "".join(f'<button type="button">{name}</button>' for name in ("Sources", "Pairs and islands"))
        tabs = f'<div class="tabs">{buttons}</div>'
    return f"""
<div class="scale"><div></div><span><b>{min_label}</b> {low}</span><span>{high} <b>{max_label}</b></span></div>
<div class="key">{legend}</div>
{tabs}<div class="panels">{listing}{_render_tables(marks) if marks.features else ""}</div>"""


def _render_tables(marks: Marks) -> str:
    steps = [level.top_k for level in page_data.list_levels(marks)]

    def render_table(kind: str, *columns: str) -> str:
        header = "".join(f"<th>{column}</th>" for column in columns)
        return f'<table class="{kind}"><thead><tr>{header}</tr></thead><tbody></tbody></table>'

    return f"""<div class="tables">
<label class="level"{" hidden" if len(steps) == 1 else ""}>pairs merged
<input type="range" autocomplete="off" min="0" max="{len(steps) - 1}" value="{steps.index(marks.result.top_k)}">
<output></output></label>
{render_table("pairs", "pair", "strength", *marks.side_names)}
<p class="note unlisted" hidden>This level's further pairs are listed only for a result made with all_pairs.</p>
{render_table("islands", "island or word", "attribution", *marks.side_names)}
{render_table("others", wording.get_other_words_title(marks), "in context")}
</div>"""


def _read_asset(name: str) -> str:
    return files("skerry.view").joinpath(name).read_text("utf-8")


def _escape_text(text: str) -> str:
    return escape(escape_unprintable(text))


def _quote_text(text: str) -> str:
    return f'<span class="quote">"<bdi>{_escape_text(text)}</bdi>"</span>'


def _escape_multiline(text: str) -> str:
    """Escape `text`, but keep tabs and newlines. Blank lines get a class that reduces their height."""
    safe = "".join(part if part in "\t\n" else _escape_text(part) for part in re.split("([\t\n])", text))
    return re.sub("(?<=\n)\n", '<span class="blank">\n</span>', safe)
