"""The page by keyboard: every measured word can take the focus, and the focused element is visible."""

from dataclasses import replace

import pytest

import skerry
from skerry.view import page
from view_support import browser, build_quick_result, open_html

__all__ = ["browser", "open_html"]

IS_FOCUS_VISIBLE = """() => {
    const { x, y, width, height } = document.activeElement.getClientRects()[0];
    return document.activeElement.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""
GET_FOCUS_STATE = f"""() =>
    [document.activeElement.textContent, document.querySelector(".tip").textContent, ({IS_FOCUS_VISIBLE})()]"""


def build_chat(word_count, feature_count=0):
    """Return a chat with an eight-line answer. Every word is measured, and `feature_count` of them are features."""
    words = [f"w{index:03}" for index in range(word_count)]
    turns = [("system", " ".join(words[:-8])), ("user", " ".join(words[-8:]))]
    parts = [(f"\nline{line}", [(word, 0, 1.0) for word in words[line::8]]) for line in range(8)]
    result = build_quick_result("\n".join(content for _, content in turns), *parts, turns=turns)
    scan = sorted(result.scan, key=lambda word: word.start)
    feature_words = scan[:: word_count // feature_count] if feature_count else []
    features = [skerry.Feature("", word.start, word.end, 0, 1, 1.0, None, 1.0) for word in feature_words]
    islands = [skerry.Island((index,), 1.0, None, 1.0) for index in range(len(features))]
    return replace(result, features=tuple(features), islands=tuple(islands))


def test_arrows_reach_every_estimate_and_keep_it_visible(open_html):
    tab = open_html(page.to_html(build_chat(120)), 375, 667)
    tab.keyboard.press("Tab")
    for index in range(120):
        assert tab.evaluate(GET_FOCUS_STATE) == [f"w{index:03}", "in context, estimated: ≈+1.00", True]
        tab.keyboard.press("ArrowRight")
    tab.keyboard.press("Home")
    assert (tab.text_content(":focus"), tab.evaluate(IS_FOCUS_VISIBLE)) == ("w000", True)
    tab.keyboard.press("Tab")
    assert tab.locator(".bubble > p:focus").count() == 1


@pytest.mark.parametrize(("width", "height", "word_count"), [(1366, 768, 160), (1366, 768, 640), (375, 667, 160)])
def test_tab_never_leaves_the_focus_behind_the_answer_or_off_screen(open_html, width, height, word_count):
    tab = open_html(page.to_html(build_chat(word_count, feature_count=40)), width, height)
    tab.click("text=Pairs and islands")  # The tables are taller than the viewport, and than the shorter prompt.
    tab.locator(".word").first.focus()
    for key in ["Tab"] * 39 + ["Shift+Tab"] * 39:
        tab.keyboard.press(key)
        text, _, is_visible = tab.evaluate(GET_FOCUS_STATE)
        assert (len(text), is_visible) == (len("w000"), True), text
    tab.locator(".islands tbody tr").last.focus()
    assert tab.evaluate(IS_FOCUS_VISIBLE)
