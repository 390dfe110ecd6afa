"""The pictures of a chat and its answer, and hovering over or selecting the answer's words."""

import re
from dataclasses import replace

import pytest

import skerry
from skerry.view import marks, page, terminal
from skerry.view.text import format_number
from support import STORED_MODEL
from view_support import browser, build_quick_result, get_rgb, get_svg_text, get_touched_words, open_html

__all__ = ["browser", "open_html"]

POLICY = "Tea costs 3 euros.\n\nWe open at nine.\n\nCake costs 4 euros."


def build_chat(policy=POLICY):
    turns = [("system", policy), ("user", "Is Tea dear?")]
    result = build_quick_result(
        "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns) + "<|im_start|>assistant\n",
        ("Tea", [("Tea", 1, 2.0), ("Tea", 0, 1.0), ("Cake", 0, -0.7)], ((0, 1), 3.0)),
        (" is", [("costs", 0, 0.004), ("dear", 0, -0.004)]),
        (" 3", [("3", 0, 4.0, True), ("Tea", 0, 0.75), ("4", 0, -1.0)], ((0, 1), 1.5)),
        (".", []),
        ("\n\nBye", [("nine", 0, 1.0)]),
        turns=turns,
    )
    return replace(result, finish_reason="length", target_log_prob=-40.0)


def locate_part(tab, text):
    return tab.locator(".part", has_text=text).first


def locate_word(tab, text):
    return tab.locator(".word", has_text=text).first


def get_source_rows(tab):
    """Return the rows of the source list: each source's text, or a pair's kind, with its effect."""
    return tab.locator(".list li").evaluate_all("""rows => rows.map((row) =>
        `${row.querySelector("mark")?.textContent ?? row.firstChild.classList[1]} ${row.lastChild.textContent}`)""")


def get_selected_text(tab):
    return "".join(tab.locator(".chosen").all_text_contents()).strip()


def is_on_screen(element):
    """Whether the center of `element` is in the viewport and not covered."""
    return element.evaluate("""(element) => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


@pytest.mark.parametrize(("reason", "is_cut"), [("length", True), ("end", False), ("stop", False)])
def test_a_chat_is_shown_as_labelled_turns_and_an_answer(open_html, reason, is_cut):
    result = replace(build_chat(), finish_reason=reason)
    tab = open_html(page.to_html(result))
    assert tab.locator(".label").all_text_contents() == ["system", "user", "the model answered"]
    assert tab.locator(".text").all_text_contents() == [POLICY, "Is Tea dear?"]
    assert tab.is_visible(".cut") == is_cut
    assert "user:\n  Is Tea dear?\n\nthe model answered:\n  Tea is 3.\n  \n  Bye\n" in terminal.render_explanation(
        result
    )
    for rendered in (tab.inner_text("body"), get_svg_text(result), terminal.render_explanation(result)):
        assert re.search("(?s)system.*user.*the model answered", rendered)
        assert not re.search(r"im_start|\\n|probability of", rendered)
        assert ("cut off" in rendered) == is_cut
    tab.check(".switch input")
    assert "".join(tab.locator(".template:visible, .text").all_text_contents()) == result.text


def test_long_explicit_target_shows_per_token_probability():
    result = replace(build_chat(), finish_reason=None, target_log_prob=5 * -0.693)
    rendered = terminal.render_explanation(result)
    assert ("the target:" in rendered, "answered" in rendered) == (True, False)
    assert "5 tokens a probability of 50% each" in rendered


def test_word_can_overlap_template_text(open_html):
    result = build_quick_result('tool: "ok"\nuser: ', (" a", [('"ok"', 0, 1.0)]), turns=[("tool", "ok"), ("user", "")])
    result = replace(result, turns=(result.turns[0], skerry.Turn("user", 17, 17)))
    assert open_html(page.to_html(result)).locator(".text").all_text_contents() == ['"ok"', ""]
    assert 'tool:\n  "ok"\n' in terminal.render_explanation(result)
    assert '["ok"]' in get_svg_text(result)


def test_hovering_an_answer_word_highlights_its_sources_and_pairs(open_html):
    tab = open_html(page.to_html(build_chat()))
    initial_rows = get_source_rows(tab)
    locate_part(tab, "3").hover()
    assert get_source_rows(tab) == ["3 +4.00", "Tea ≈+0.75", "4 ≈-1.00", "synergy ≈+1.50"]
    assert tab.locator(".word.source").all_text_contents() == ["Tea", "3", "4"]
    assert get_touched_words(tab) == [["Tea", "3"]]
    assert tab.text_content(".status span") == "3 · from 3 +4.00, 4 ≈-1.00, Tea (1st) ≈+0.75"
    assert [locate_word(tab, text).get_attribute("data-kind") for text in ("3", "4", "nine")] == [
        "exact",
        "estimate",
        "unmeasured",
    ]
    locate_part(tab, "Tea").hover()
    assert get_touched_words(tab) == [["Tea", "Tea"]]
    assert "Tea (1st) + Tea (2nd)" in tab.inner_text(".list")
    tab.hover("h1")
    assert get_source_rows(tab) == initial_rows


def test_answer_words_share_one_color_scale_and_noise_is_neutral(open_html):
    tab = open_html(page.to_html(build_chat()))
    scale = tab.inner_text(".scale")
    for text, source, intensity in [("3", "3", 1), ("Bye", "nine", 0.25), ("is", "costs", 0), ("is", "dear", 0)]:
        locate_part(tab, text).hover()
        assert get_rgb(locate_word(tab, source)) == pytest.approx(marks.interpolate_color(intensity), abs=1)
        assert tab.inner_text(".scale") == scale
    assert "No word matters here" in tab.inner_text(".list")
    assert "No word matters here" in tab.inner_text(".status")
    locate_part(tab, "is").click()
    locate_word(tab, "dear").hover()
    assert tab.text_content(".tip").endswith("≈-0.004")
    assert get_rgb(locate_word(tab, "nine"), "color") != get_rgb(
        locate_word(tab, "dear"), "color"
    )  # Unmeasured, and near zero.
    only_noise = build_quick_result("a b", (" c", [("a", 0, 0.004)]))
    assert get_rgb(locate_word(open_html(page.to_html(only_noise)), "a")) == pytest.approx(marks.NEUTRAL_COLOR, abs=1)


def test_selection_persists_until_cleared_and_scopes_all_effects(open_html):
    tab = open_html(page.to_html(build_chat()), height=400)
    initial_rows = get_source_rows(tab)
    for clear_selection in (
        locate_part(tab, "3").click,
        lambda: tab.keyboard.press("Escape"),
        tab.locator(".status button").click,
    ):
        locate_part(tab, "3").click()
        selected_state = get_source_rows(tab), get_rgb(locate_word(tab, "Tea"))
        locate_part(tab, "Bye").hover()
        locate_word(tab, "nine").hover()
        assert tab.text_content(".tip").endswith("not measured")
        locate_word(tab, "Tea").hover()
        assert tab.text_content(".tip") == "for 3\nin context, estimated: ≈+0.75"
        tab.hover("h1")
        tab.evaluate("scrollBy(0, 60)")
        assert (
            (get_source_rows(tab), get_rgb(locate_word(tab, "Tea")))
            == selected_state
            != (initial_rows, selected_state[1])
        )
        clear_selection()
        assert (get_source_rows(tab), get_selected_text(tab)) == (initial_rows, "")


def test_range_is_selectable_by_drag_click_or_keys(open_html):
    result = build_chat()
    sums = [
        f"{source.text} ≈{format_number(source.in_context)}"
        for source in result.sources(0, 8)
        if abs(source.in_context) > 0.5
    ]

    def select_by_drag(tab):
        first, last = locate_part(tab, "Tea").bounding_box(), locate_part(tab, "3").bounding_box()
        tab.mouse.move(last["x"] + last["width"] - 1, last["y"] + 8)
        tab.mouse.down()
        tab.mouse.move(first["x"] + 6, first["y"] + 8, steps=3)
        tab.mouse.up()

    def select_by_click(tab):
        locate_part(tab, "Tea").click()
        locate_part(tab, "3").click(modifiers=["Shift"])

    def select_by_keys(tab):
        tab.focus(".switch input")
        for key in ("Tab", "Tab", "Shift+ArrowRight", "Shift+ArrowRight"):
            tab.keyboard.press(key)

    for select_range in (select_by_drag, select_by_click, select_by_keys):
        tab = open_html(page.to_html(result))
        select_range(tab)
        tab.locator(".title", has_text="Tea is 3").wait_for()
        tab.hover("h1")
        assert (get_selected_text(tab), get_source_rows(tab)) == (
            "Tea is 3",
            [*sums, "synergy ≈+3.00", "synergy ≈+1.50"],
        )


def test_every_selection_has_the_sums_of_sources_and_repeated_text_is_marked(open_html):
    result = build_quick_result(
        "It is 7. Yes, it is 7 now.",
        ("So", [("Yes", 0, 2.0, True), ("7", 0, 0.5)]),
        (" 7", [("7", 1, 0.25), ("7", 0, 0.125), ("Yes", 0, 1.0, True)], ((0, 1), -5.0)),
        (" now", [("now", 0, 3.0), ("Yes", 0, -1.0)]),
    )
    tab = open_html(page.to_html(result))
    assert tab.locator(".word.repeated").all_text_contents() == ["7", "7"]
    assert tab.locator(".list .copies").all_text_contents() == ["repeated text: the effect of masking both"] * 2
    locate_word(tab, "7").hover()
    assert tab.locator(".word.related").all_text_contents() == ["7"]
    for first, last in [(0, 0), (1, 1), (2, 2), (0, 1), (1, 2), (0, 2)]:
        tab.keyboard.press("Escape")
        tab.locator(".part").nth(first).click()
        tab.locator(".part").nth(last).click(modifiers=["Shift"])
        sums = [
            source for source in result.sources(result.parts[first].start, result.parts[last].end) if source.in_context
        ]
        expected = [f"{source.text} {'' if source.exact else '≈'}{format_number(source.in_context)}" for source in sums]
        assert [row for row in get_source_rows(tab) if not row.startswith("redundancy")] == expected


def test_hovering_a_source_colors_the_answer_words_that_depend_on_it(open_html):
    tab = open_html(page.to_html(build_chat()))
    locate_word(tab, "3").hover()
    assert [get_rgb(part) == marks.POSITIVE_COLOR for part in tab.locator(".part > :last-child").all()] == [
        0,
        0,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(("width", "height"), [(1280, 680), (390, 700)], ids=["laptop", "phone"])
def test_a_source_and_the_answer_are_on_one_screen_however_long_the_passage(open_html, width, height):
    tab = open_html(page.to_html(build_chat("Filler. " * 600 + POLICY + " Filler." * 600)), width, height)
    assert (is_on_screen(locate_part(tab, "3")), is_on_screen(locate_word(tab, "3"))) == (True, False)
    size = tab.locator("html").bounding_box()["height"]
    locate_part(tab, "3").tap()
    assert is_on_screen(locate_part(tab, "3"))
    assert is_on_screen(locate_word(tab, "3"))
    assert is_on_screen(tab.locator(".list li").first if width > 1000 else tab.locator(".status .name").first)
    assert width < 1000 or tab.locator("html").bounding_box()["height"] == size


def test_the_page_shows_a_real_answers_exact_sources_and_then_its_tables(open_html, model):
    result = model.explain("Repeat: lion, 😀 and violin. Repeat:", target=" lion, 😀 and violin", offset_unit="utf16")
    tab = open_html(page.to_html(result))
    assert tab.locator(".part").all_text_contents() == ["lion", ",", " 😀", " and", " violin"]
    for index, source in [(0, "lion"), (2, "😀"), (4, "violin")]:
        tab.locator(".part").nth(index).hover()
        assert get_source_rows(tab)[0] == f"{source} {format_number(result.parts[index].sources[0].in_context)}"
    assert not tab.is_visible(".islands")
    tab.click("text=Pairs and islands")
    assert tab.locator(".pairs tbody tr:visible").count() == len(get_touched_words(tab)) == len(result.pairs) > 0
    locate_part(tab, "lion").hover()
    assert (tab.is_visible(".islands"), get_source_rows(tab)[0].split()[0]) == (False, "lion")


def test_quick_and_partial_results_are_drawn_with_estimates_and_no_tables(open_html):
    partials = []
    quick = skerry.load(STORED_MODEL).explain("the cat sat", target=" on a", quick=True, partial=partials.append)
    tab = open_html(page.to_html(quick), width=320)
    assert tab.locator("[data-kind=estimate]").count() == 3
    assert tab.evaluate("document.documentElement.scrollWidth") <= 320
    for rendered in (tab.inner_text("body"), get_svg_text(quick)):
        assert ("raises ≈+" in rendered, "no proof" in rendered) == (True, True)
        assert not re.search("island|attribution|mixed", rendered)

    framed = open_html("<meta charset=utf-8>" + partials[0]._repr_html_()).frames[1].inner_text("body")
    for rendered in (framed, get_svg_text(partials[0]), terminal.render_explanation(partials[0], use_color=True)):
        assert "Its sources are not known yet." in rendered
        assert not re.search("raises|in context|≈", rendered)


def test_fragments_render_under_a_strict_content_security_policy(open_html, tmp_path):
    (tmp_path / "skerry.js").write_text(page.script(), "utf-8")
    (tmp_path / "skerry.css").write_text(page.style(), "utf-8")
    tab = open_html("""<!doctype html><meta charset="utf-8">
        <meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src file:; style-src file:">
        <link rel="stylesheet" href="skerry.css"><script src="skerry.js"></script><main></main>""")

    def draw_result(result):
        fragment = result and page.to_fragment(result)
        tab.locator("main").evaluate("(main, fragment) => Skerry.draw(main, fragment)", fragment)
        return [turn.bounding_box() for turn in tab.locator(".prompt .turn").all()]

    result = build_chat()
    assert draw_result(replace(result, parts=(), scan=())) == draw_result(result)
    locate_part(tab, "3").click()
    draw_result(result)
    assert (get_selected_text(tab), get_rgb(locate_word(tab, "3"))) == ("3", marks.POSITIVE_COLOR)
    draw_result(build_quick_result("a b", (" c", []), (" d", []), (" e", [("a", 0, 1.0)])))
    assert get_selected_text(tab) == ""
    assert draw_result("") == []
    tab.keyboard.press("Escape")


def test_markup_in_a_chat_is_escaped(open_html):
    text = "<img src=x>'\"</div>&amp;"
    result = build_quick_result(text, (text, [(text, 0, 2.0)]), (" <u>b", []), turns=[("<u>'", text)])
    tab = open_html(page.to_html(result))
    locate_part(tab, "img").click()
    locate_word(tab, "img").hover()
    assert tab.locator("u, img").count() == 0
    assert [tab.text_content(selector) for selector in (".word", ".chosen", "mark", ".status .name bdi", ".tip q")] == [
        text
    ] * 5
