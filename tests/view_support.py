"""Helpers for the tests of pictures: a browser, and synthetic results whose correct picture is known."""

import re
from dataclasses import replace
from functools import cache
from xml.etree import ElementTree

import pytest

import skerry
from offline_browser import launch_offline_browser
from skerry.text.offsets import compute_offsets
from skerry.view import svg
from support import ROOT, find_program

EXACT_RESULT, _, QUICK_RESULT = skerry.read_results(ROOT / "tests/stored/results-1-with-parts.jsonl")


@pytest.fixture(scope="module")
def browser():
    with launch_offline_browser(find_program("chromium")) as chromium:
        yield chromium


@cache
def _get_shared_tab(browser):
    """Return the tab that a module's tests share, because each new tab starts a process, and its list of problems."""
    tab, problems = browser.new_page(has_touch=True), []
    tab.on("pageerror", problems.append)
    tab.on("console", problems.append)
    tab.on("request", lambda request: request.url.startswith("file:") or problems.append(request))
    return tab, problems


@pytest.fixture
def open_html(browser, tmp_path):
    """Return a function that opens HTML. The test fails if the page logs anything or requests a non-file URL."""
    tab, problems = _get_shared_tab(browser)
    problems.clear()

    def load_html(html, width=1280, height=680, **media):
        tab.mouse.move(0, 0)
        tab.emulate_media(**{"media": "screen", "color_scheme": "light", "forced_colors": "none"} | media)
        (tmp_path / "page.html").write_text(html, "utf-8")
        tab.set_viewport_size({"width": width, "height": height})
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    yield load_html
    assert problems == []


def get_rgb(element, style="backgroundColor"):
    """Return a computed color as RGB. A canvas converts it, because browsers report mixed colors in other notations."""
    script = """(element, style) => {
        const canvas = document.createElement("canvas").getContext("2d");
        canvas.fillStyle = getComputedStyle(element)[style];
        canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    }"""
    return tuple(element.evaluate(script, style))


def get_touched_words(tab):
    """Return, for each link, the text of the words within one pixel of it."""
    return tab.evaluate("""() => {
        const origin = document.querySelector(".links").getBoundingClientRect();
        const words = [...document.querySelectorAll(".word")];
        return [...document.querySelectorAll(".links path")].map((path) => {
            const length = path.getTotalLength();
            const points = Array.from({ length: 401 }, (_, step) => path.getPointAtLength(length * step / 400));
            const isNear = (box) => points.some(({ x, y }) =>
                box.left - 1 < x + origin.x && x + origin.x < box.right + 1
                && box.top - 1 < y + origin.y && y + origin.y < box.bottom + 1);
            return words.filter((word) => isNear(word.getBoundingClientRect())).map((word) => word.textContent);
        });
    }""")


def get_pair_words(result, pairs):
    return [[result.features[index].text for index in pair.features] for pair in pairs]


def get_svg_text(result):
    return re.sub("[\u2068\u2069]", "", "".join(ElementTree.fromstring(svg.to_svg(result)).itertext()))


def build_quick_result(text, *parts, turns=(), unit="code_point"):
    """Build a quick result. A part is its text, its sources as (text, occurrence, effect[, exact]), and its pairs."""
    offsets = compute_offsets(text, unit)
    spans = [(role, *re.search(re.escape(content), text).span()) for role, content in turns]

    def build_source(word, occurrence, effect, exact=False):
        start, end = list(re.finditer(re.escape(word), text))[occurrence].span()
        message = next((index for index, (_, low, high) in enumerate(spans) if low <= start < high), None)
        return skerry.Source(offsets[start], offsets[end], message, effect, exact)

    built_parts, offset = [], 0
    for word, source_specs, *pairs in parts:
        end = offset + compute_offsets(word, unit)[-1]
        sources = tuple(build_source(*spec) for spec in source_specs)
        built_parts.append(
            skerry.Part(word, offset, end, -1.0, sources, tuple(skerry.SourcePair(*pair, False) for pair in pairs))
        )
        offset = end
    totals = {}
    for source in (source for part in built_parts for source in part.sources):
        totals[source.start, source.end] = totals.get((source.start, source.end), 0) + source.in_context
    target = "".join(part.text for part in built_parts)
    return replace(
        QUICK_RESULT,
        text=text,
        target=target,
        target_tokens=tuple(part.text for part in built_parts),
        target_token_ids=tuple(range(len(built_parts))),
        likeliest=None,
        parts=tuple(built_parts),
        scan=tuple(skerry.ScannedWord("", *span, total) for span, total in totals.items()),
        turns=tuple(skerry.Turn(role, offsets[start], offsets[end]) for role, start, end in spans),
        offset_unit=unit,
    )
