"""The pictures of a prompt and a short target. Those of an answer are in test_view_answers.py."""

import os
import re
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import pytest

import skerry
from skerry.view import marks, page, svg, terminal, wording
from skerry.view.text import format_number, format_ordinal, format_percentage, get_display_width
from support import ROOT, SENTENCE, make_words, run_cli
from view_support import browser, get_pair_words, get_rgb, get_svg_text, get_touched_words, open_html

__all__ = ["browser", "open_html"]

MARKUP_TEXT = 'a <!-- <b>"x" & y </script><img src=x onerror=alert(1)> \x1b[31m\x07\u202e\r'
ESCAPED_TEXT = 'a <!-- <b>"x" & y </script><img src=x onerror=alert(1)> \\x1b[31m\\x07\\u202e\\r'
PROMPTS = [
    make_words(150),
    "We 👩‍👩‍👧 love 😀 cats",
    "我喜欢吃苹果和香蕉,但是",
    "בכל בוקר אני שותה קפה",
    "x" * 300,
    "if x:\n\ty = 1\n",
]


@pytest.fixture(scope="module")
def leveled_result(model):
    return model.explain(SENTENCE, target=" Super", top_k=6, levels=True, all_pairs=True)


@pytest.fixture(scope="module")
def markup_result(tiny):
    return tiny.explain(MARKUP_TEXT, target="</title><i>\x1b", contrast='"><u>', granularity="word", top_k=1)


@pytest.fixture(scope="module")
def focused_result(model):
    fact, filler = "The password of the vault is", "Lunch is served in the old library, which looks out over the river."
    return model.explain(f"{fact} Zebra. {filler}\n{filler} {fact}", max_positions=1500)


@pytest.fixture(scope="module")
def contrast_result(model):
    return model.explain("The doctor said that", target=" she", contrast=" he")


def test_terminal_links_selected_pairs_without_color(leveled_result):
    lines = terminal.render_explanation(leveled_result).splitlines()
    assert lines[:3] == [SENTENCE, " " * 29 + "└" + "─" * 27 + "┘ 1", " " * 29 + "└" + "─" * 20 + "┘ 2"]
    rendered = "\n".join(lines)
    assert re.search(r"\n1 +7.88 +-3.30 +\+2.21 +mixed: stayed \+ the\n", rendered)
    assert re.search(r"\nA +\+7.02 +\+5.31 +\+8.73 +together:\n +\+0.59 +\+0.23 +\+0.96 +· I\n", rendered)
    colored_lines = re.sub("\x1b.*?m", "", terminal.render_explanation(leveled_result, use_color=True)).splitlines()
    assert [line for line in colored_lines if line not in lines] == ["-3.51 lowers, +3.51 raises"]


def test_the_terminal_numbers_both_ends_of_a_link_across_lines(focused_result):
    rendered = terminal.render_explanation(focused_result, columns=60)
    assert sorted(re.findall(r"└↓ (\d+)", rendered)) == sorted(re.findall(r"└↑ (\d+)", rendered)) != []


def test_every_renderer_states_the_target(model, contrast_result, open_html):
    result = contrast_result
    first, second = model.predict(result.text, targets=[" she", " he"]).targets
    assert second.probability > first.probability
    expected = [
        'Which words favour " she", and which " he"?',
        f'gives " she" a probability of {format_percentage(first.probability)}.',
        f'It gives " he" {format_percentage(second.probability)}, so it prefers " he".',
        f'Its own first choice is "{result.likeliest.text}"',
        *(f"{term}: {meaning}" for term, meaning in wording.build_glossary(marks.Marks(result), '"{}"'.format)),
    ]
    svg_text = get_svg_text(result)
    for rendered in (
        terminal.render_explanation(result, 120),
        svg_text,
        open_html(page.to_html(result)).text_content("body"),
    ):
        assert [sentence for sentence in expected if sentence not in " ".join(rendered.split())] == []


def test_partial_character_token_is_described(model):
    result = model.explain("I ate", target_token_ids=[165])
    assert "raise or lower part of a character (token 165)?" in terminal.render_explanation(result)
    assert "\ufffd" not in page.to_html(result) + svg.to_svg(result)


@pytest.mark.parametrize(("probability", "expected"), [(0.9999, "over 99%"), (0.5, "50%"), (0.00912, "0.91%")])
def test_percentages(probability, expected):
    assert format_percentage(probability) == expected


def test_pair_kinds():
    kinds = [skerry.Pair((0, 1), 1, *values).kind for values in [(1, 2), (1, 0), (-1, -2), (1, -2)]]
    assert kinds == ["synergy", "synergy", "redundancy", "mixed"]


def test_function_and_stored_results_render(open_html):
    function = skerry.explain_function(lambda m: 1.0 * (m[:, 0] | m[:, 2]), 3, labels=["bad", "<b>", "awful"])
    stored, _ = skerry.read_results(ROOT / "tests/stored/results-1.jsonl")
    grouped = skerry.Explanation.from_json(replace(stored, levels=(), granularity="grouped").to_json())
    for result in (function, stored, grouped):
        assert result.text in terminal.render_explanation(result)
        assert svg.to_svg(result).count('class="pair"') == len(result.pairs) == 1
        tab = open_html(page.to_html(result))
        assert tab.text_content(".text") == result.text
        assert get_touched_words(tab) == get_pair_words(result, result.pairs)
    assert "redundancy: bad + awful" in terminal.render_explanation(function)


@pytest.mark.parametrize("text", PROMPTS)
def test_terminal_wrapping_preserves_text(tiny, text):
    explanation = tiny.explain(text, max_positions=2000, offset_unit="utf16")
    prompt = terminal.render_explanation(explanation, columns=60).split("\n\n")[0].splitlines()
    assert max(map(get_display_width, prompt)) <= 60
    unwrapped = "".join(line for line in prompt if not re.fullmatch(r"[ ─└┘↓↑]+\d+", line))
    assert unwrapped == text.replace("\n", "\\n").replace("\t", "\\t")


def test_markup_and_control_codes_are_escaped(markup_result, tiny, open_html):
    rendered = terminal.render_explanation(markup_result, columns=200) + terminal.render_prediction(
        tiny.predict(MARKUP_TEXT, targets=[MARKUP_TEXT])
    )
    assert rendered.count(ESCAPED_TEXT) == 3
    assert rendered.replace("\n", "").isprintable()

    picture = ElementTree.fromstring(svg.to_svg(markup_result))
    assert {node.tag.split("}")[1] for node in picture.iter()} <= {
        "svg",
        "title",
        "rect",
        "path",
        "text",
        "linearGradient",
        "stop",
        "circle",
    }

    tab = open_html(page.to_html(markup_result))
    assert tab.text_content(".text") == ESCAPED_TEXT
    assert tab.locator(":is(.heading, .facts, .figure, .panels, .terms) :is(b, i, u), img").count() == 0
    assert "</title><i>\\x1b" in tab.text_content("h1")


def test_word_color_uses_its_attribution_inside_a_strong_island(leveled_result, open_html):
    tab = open_html(page.to_html(leveled_result))
    the, up = tab.locator(".word").last, tab.locator(".word", has_text="up")
    assert get_rgb(the) == marks.POSITIVE_COLOR
    assert get_rgb(up) == pytest.approx(marks.NEUTRAL_COLOR, abs=3)
    up.hover()
    assert re.match(r"this word: -0.047.*island A: \+7.02", tab.text_content(".tip"), re.DOTALL)
    assert (tab.locator(".highlighted").count(), tab.locator(".related").count()) == (1, 5)
    tab.locator(".word", has_text="night").focus()
    assert "this word: -0.15" in tab.text_content(".tip")


def test_the_slider_changes_pairs_and_islands_and_nothing_else(leveled_result, open_html):
    tab = open_html(page.to_html(leveled_result))

    def get_layout():
        get_box_and_color = (
            "words => words.map((w) => [w.getBoundingClientRect().toJSON(), getComputedStyle(w).background])"
        )
        columns = tab.locator("th").evaluate_all("cells => cells.map((cell) => cell.offsetLeft)")
        return columns, tab.text_content(".scale"), tab.locator(".word").evaluate_all(get_box_and_color)

    before, letters = get_layout(), {}
    by_strength = sorted(leveled_result.all_pairs, key=lambda pair: -pair.strength)
    tab.focus(".level input")
    tab.keyboard.press("Home")
    for level in leveled_result.levels:
        if tab.text_content(".level output") != str(level.top_k):
            assert tab.text_content(".level output") == "6"  # The result's top_k.
            tab.keyboard.press("ArrowRight")
        assert get_layout() == before
        assert get_touched_words(tab) == get_pair_words(leveled_result, by_strength[: level.top_k])
        attributions = tab.locator(".islands tbody tr:not(.member) td:nth-child(2)").all_text_contents()
        assert sorted(attributions) == sorted(format_number(island.attribution) for island in level.islands)
        for row in tab.locator(".joined td:first-child").all_text_contents():
            letter, members = row.split(" ", 1)
            assert letters.setdefault(letter, set()) <= set(members.split(" + "))
            letters[letter] = set(members.split(" + "))
        tab.keyboard.press("ArrowRight")


def test_island_letters_are_stable_across_levels():
    def score_masks(masks):
        return 5.0 * masks[:, 3] * masks[:, 4] + 3 * masks[:, 0] * masks[:, 1] + masks[:, 1] * masks[:, 3]

    result = skerry.explain_function(score_masks, 5, top_k=1, levels=True)
    letters = [[marks.Marks(result).get_letter(island) for island in level.islands] for level in result.levels[1:]]
    assert letters == [["", "", "", "A"], ["B", "", "A"], ["A", ""]]


def test_letters_have_no_gap_after_islands_merge():
    def score_masks(masks):
        terms = [(9.0, 0, 1), (7.0, 2, 3), (5.0, 4, 5), (3.0, 1, 2)]
        return sum(weight * masks[:, first] * masks[:, second] for weight, first, second in terms)

    result = skerry.explain_function(score_masks, 6, top_k=4, levels=True)
    assert [marks.Marks(result).get_letter(island) for island in result.islands] == ["A", "B"]


def test_page_matches_slider_after_back_navigation(leveled_result, open_html, tmp_path):
    tab = open_html(page.to_html(leveled_result))
    tab.focus(".level input")
    tab.keyboard.press("Home")
    (tmp_path / "other.html").write_text("Elsewhere")
    tab.goto((tmp_path / "other.html").as_uri())
    tab.go_back()
    steps = sorted({6, *(level.top_k for level in leveled_result.levels)})
    top_k = steps[int(tab.input_value(".level input"))]
    assert (tab.text_content(".level output"), tab.locator(".links path").count()) == (str(top_k), top_k)


@pytest.mark.parametrize("width", [320, 700])
def test_links_across_lines_touch_only_their_own_words(focused_result, open_html, width):
    tab = open_html(page.to_html(focused_result), width)
    assert max(path.bounding_box()["height"] for path in tab.locator(".links path").all()) > 40
    assert get_touched_words(tab) == get_pair_words(focused_result, focused_result.pairs)


def test_tooltips_stay_on_screen(leveled_result, open_html):
    tab = open_html(page.to_html(leveled_result), width=320, height=240)
    for word in tab.locator(".word").all():
        word.focus()
        box = tab.locator(".tip").bounding_box()
        assert 0 <= box["x"] <= 320 - box["width"]
        assert 0 <= box["y"] <= 240 - box["height"]


@pytest.mark.parametrize(
    "media",
    [{"color_scheme": "dark"}, {"forced_colors": "active", "color_scheme": "dark"}, {"media": "print"}],
    ids=["dark", "forced colours", "print"],
)
def test_colors_keep_contrast_in_every_medium(leveled_result, open_html, media):
    tab = open_html(page.to_html(leveled_result), **media)
    the, up = tab.locator(".word").last, tab.locator(".word", has_text="up")
    assert get_rgb(the)[2] - get_rgb(the)[0] > 100 > abs(get_rgb(up)[2] - get_rgb(up)[0])
    for word in (the, up):
        assert abs(sum(get_rgb(word, "color")) - sum(get_rgb(word))) > 350
    assert abs(sum(get_rgb(tab.locator(".links path").first, "stroke")) - sum(get_rgb(tab.locator("body")))) > 350
    assert the.evaluate("word => getComputedStyle(word).printColorAdjust") == "exact"


def test_links_fit_the_printed_layout(focused_result, open_html):
    tab = open_html(page.to_html(focused_result), width=1400)
    tab.evaluate("dispatchEvent(new Event('beforeprint'))")
    links_html = tab.inner_html(".links")
    tab.set_viewport_size({"width": 700, "height": 700})
    assert (tab.inner_html(".links"), get_touched_words(tab)) == (
        links_html,
        get_pair_words(focused_result, focused_result.pairs),
    )


@pytest.mark.parametrize("text", PROMPTS)
def test_the_page_fits_a_narrow_window(tiny, open_html, text):
    tab = open_html(page.to_html(tiny.explain(text, max_positions=2000, offset_unit="utf8")), width=320)
    assert tab.text_content(".text") == text
    assert tab.is_hidden(".level input")
    for font in ("", "font-family: monospace", "font-family: monospace; letter-spacing: .3em"):
        tab.locator(".skerry").evaluate("(root, font) => root.style = font", font)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 320
        numbers = tab.locator("td:not(:first-child)")
        assert numbers.evaluate_all("""cells => cells.every((cell) => {
            const range = new Range();
            range.selectNode(cell.firstChild);
            return range.getClientRects().length === 1;
        })""")


def test_each_line_has_its_own_direction(tiny, open_html):
    explanation = tiny.explain("Say this\n" + PROMPTS[3])
    page_offsets = [word.bounding_box()["x"] for word in open_html(page.to_html(explanation)).locator(".word").all()]
    svg_offsets = [float(left) for left in re.findall(r'<rect x="([\d.]+)"[^>]*stroke', svg.to_svg(explanation))]
    for say, this, *hebrew in (page_offsets, svg_offsets):
        assert say < this
        assert len(hebrew) == 5
        assert hebrew == sorted(hebrew, reverse=True)


def test_a_notebook_shows_the_same_page(leveled_result, markup_result, open_html):
    tab = open_html("<meta charset=utf-8>" + leveled_result._repr_html_() + markup_result._repr_html_())
    assert tab.frames[1].locator(".links path").count() == 6
    assert tab.frames[2].text_content(".text") == ESCAPED_TEXT


def test_cli_writes_html_and_svg(server, tmp_path, open_html):
    result = run_cli(
        "explain", SENTENCE, "--html", "out.html", "--svg", "out.svg", "--server", server.address, cwd=tmp_path
    )
    assert "\x1b" not in result.stdout
    assert sorted(os.listdir(tmp_path)) == ["out.html", "out.svg"]
    assert open_html((tmp_path / "out.html").read_text("utf-8")).is_visible(".level input")
    assert "yesterday" in "".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())


def test_in_context_only_page_omits_alone(tiny, open_html):
    result = tiny.explain(make_words(6), sides="in_context", levels=True)
    tab = open_html(page.to_html(result))
    tab.hover(".word")
    assert tab.inner_text(".tip").splitlines()[1] == f"in context {format_number(result.features[0].in_context)}"
    assert tab.locator(".pairs tbody tr").first.locator("td").count() == tab.locator(".pairs th").count() == 3
    assert not {"alone", "mixed"} & set(re.findall(r"\w+", tab.inner_text("body")))
    assert "masked." not in page.to_html(skerry.explain_function(lambda m: m.sum(1), 3, sides="in_context"))


@pytest.mark.parametrize(
    ("value", "scale", "expected"),
    [(-0.004, 1, "-0.004"), (-3e-5, 1, "+0.000"), (-3e-5, 1e-4, "-3e-05"), (12.345, 1, "+12.35"), (2e7, 1, "+2e+07")],
)
def test_numbers_have_an_exponent_only_on_a_scale_that_needs_one(value, scale, expected):
    assert format_number(value, scale) == expected


def test_ordinals():
    assert " ".join(map(format_ordinal, [1, 2, 3, 4, 11, 12, 21, 113])) == "1st 2nd 3rd 4th 11th 12th 21st 113th"


def test_equal_words_get_ordinals_and_rows_highlight_their_words(open_html):
    labels = ["it", "was", "cold", "he", "was", "x" * 90 + "a", "x" * 90 + "b"]
    result = skerry.explain_function(lambda m: 2.0 * (m[:, 1] & m[:, 4]) + (m[:, 5] & m[:, 6]), 7, labels=labels)
    tab = open_html(page.to_html(result))
    for rendered in (terminal.render_explanation(result), get_svg_text(result), tab.inner_text(".pairs")):
        assert "was (1st) + was (2nd)" in rendered
        assert re.search(r"x… \(1st\) \+ x+… \(2nd\)", rendered)

    def get_highlighted_indices():
        return tab.locator(".word").evaluate_all("words => words.flatMap((w, i) => w.matches('.highlighted') ? i : [])")

    tab.hover(".pairs tbody tr")
    assert (get_highlighted_indices(), tab.locator(".links path:not(.dim)").count()) == ([1, 4], 1)
    tab.locator(".member", has_text="was (2nd)").focus()
    assert get_highlighted_indices() == [4]


def test_ordinals_count_non_feature_occurrences(tiny):
    result = tiny.explain("a cat, a dog, a bird", features=[(7, 8), (12, 13)], top_k=1)
    assert 'a (2nd) + "," (2nd)' in terminal.render_explanation(result)


def test_unmasked_last_word_of_a_focus_is_listed_with_a_note(focused_result, open_html):
    last = focused_result.scan[-1]
    assert (last.end, last.start in {feature.start for feature in focused_result.features}) == (
        len(focused_result.text),
        False,
    )
    tab = open_html(page.to_html(focused_result))
    for rendered in (
        terminal.render_explanation(focused_result),
        get_svg_text(focused_result),
        tab.inner_text(".others"),
    ):
        rendered = " ".join(rendered.split())
        assert ("is (4th)" in rendered, f"≈{format_number(last.in_context)}" in rendered) == (True, True)
        assert wording.LAST_WORD_NOTE in rendered
    intensity = min(last.in_context / marks.Marks(focused_result).abs_max, 1)
    assert get_rgb(tab.locator(".word").last) == pytest.approx(marks.interpolate_color(intensity), abs=1)


def test_estimates_are_marked_in_every_picture(focused_result, open_html):
    count = len(focused_result.scan) - len(focused_result.features)
    tab = open_html(page.to_html(focused_result))
    outlines = tab.locator(".word").evaluate_all("words => words.map((word) => getComputedStyle(word).outlineStyle)")
    assert (outlines.count("dashed"), outlines.count("solid")) == (count, len(focused_result.features))
    tab.locator(".word").last.hover()
    assert tab.text_content(".tip").startswith(
        f"in context, estimated: ≈{format_number(focused_result.scan[-1].in_context)}"
    )
    assert len(re.findall("<rect.*stroke-dasharray", svg.to_svg(focused_result))) == count > 0
    assert terminal.render_explanation(focused_result, use_color=True).count(";4m") == count


def test_the_keyboard_reaches_the_strongest_estimates(focused_result, open_html):
    tab = open_html(page.to_html(focused_result))
    feature_starts = {feature.start for feature in focused_result.features}
    strongest = max(
        (word for word in focused_result.scan[:-1] if word.start not in feature_starts),
        key=lambda word: abs(word.in_context),
    )
    tab.locator(".islands tr").last.focus()
    visited = []
    for _ in range(6):
        tab.keyboard.press("Tab")
        visited.append((tab.text_content(".highlighted"), tab.inner_text(":focus td:last-child")))
    assert (strongest.text, f"≈{format_number(strongest.in_context)}") in visited


def test_focus_outline_differs_from_island_outline_and_escape_closes_tooltip(leveled_result, open_html):
    tab = open_html(page.to_html(leveled_result))
    tab.locator(".word", has_text="stayed").focus()
    tab.keyboard.press("Tab")
    outline = "word => getComputedStyle(word).outline"
    assert tab.text_content(":focus") == "up"
    assert "solid 3px" in tab.locator(":focus").evaluate(outline)
    assert "dotted 2px" in tab.locator(".related").first.evaluate(outline)
    assert tab.is_visible(".tip")
    tab.keyboard.press("Escape")
    assert (tab.is_visible(".tip"), tab.locator(".related").count()) == (False, 0)


def test_a_tooltip_scrolls_away_with_its_word(leveled_result, open_html):
    tab = open_html(page.to_html(leveled_result), width=390, height=400)
    word = tab.locator(".word", has_text="buddies")
    word.tap()
    distance = tab.locator(".tip").bounding_box()["y"] - word.bounding_box()["y"]
    tab.evaluate("scrollBy(0, 350)")
    tip = tab.locator(".tip").bounding_box()
    assert tip is None or (tip["y"] - word.bounding_box()["y"] == distance and tip["y"] + tip["height"] < 0)


def test_a_contrast_is_framed_and_named_beside_the_target(contrast_result, open_html):
    tab = open_html(page.to_html(contrast_result))
    assert tab.locator(".frame bdi").all_text_contents() == ["she", "he"]
    assert get_rgb(tab.locator(".target"), "borderColor") == marks.POSITIVE_COLOR
    assert get_rgb(tab.locator(".contrast"), "borderColor") == marks.NEGATIVE_COLOR
    assert "[she] or [he]" in get_svg_text(contrast_result)
    for rendered in (
        tab.text_content("body"),
        get_svg_text(contrast_result),
        terminal.render_explanation(contrast_result, 200, True),
    ):
        assert re.search(r'favours " he".*favours " she"', rendered, re.DOTALL)
        assert not re.search("the first|the second", rendered)


def test_only_lines_with_links_reserve_space_on_a_phone(tiny, open_html):
    text = make_words(117)
    result = tiny.explain(text, target=" a rather long word to frame", features=[(0, 3), (len(text) - 3, len(text))])
    tab = open_html(page.to_html(replace(result, parts=result.parts[:1])), width=390)
    tops = tab.locator(".text").evaluate("text => [...new Set([...text.getClientRects()].map((line) => line.top))]")
    assert sorted(round(below - above) for above, below in pairwise(tops))[-2:] == [31, 49]
    assert tab.locator(".figure").bounding_box()["height"] < 700
    assert tab.locator(".frame").evaluate("frame => frame.getClientRects().length") == 1
    assert tab.locator("html").evaluate("root => getComputedStyle(root).scrollbarGutter") == "stable"


def test_svg_links_touch_only_their_words(focused_result, open_html):
    tab = open_html(svg.to_svg(focused_result))
    touched = tab.evaluate("""() => [...document.querySelectorAll(".pair")].map((path) => {
        const length = path.getTotalLength();
        const points = Array.from({ length: 401 }, (_, step) => path.getPointAtLength(length * step / 400));
        const isNear = ({ x, y, width, height }) => points.some((point) => x - 1 < point.x && point.x < x + width + 1
            && y - 1 < point.y && point.y < y + height + 1);
        const boxes = [...document.querySelectorAll("rect[rx='4']")].filter((box) => isNear(box.getBBox()));
        return boxes.map((box) => box.nextElementSibling.textContent);
    })""")
    assert touched == get_pair_words(focused_result, focused_result.pairs)
