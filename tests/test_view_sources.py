"""The list of each sentence's sources, on synthetic results whose correct list is known."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from skerry.view import page, sources, svg, terminal
from skerry.view.marks import Marks
from skerry.view.text import get_display_width
from view_support import EXACT_RESULT, build_quick_result, get_svg_text


def get_source_lines(result, columns=100):
    return "\n".join(sources.render_sources(Marks(result), columns)).split("\n\n", 1)[1].splitlines()


@pytest.mark.parametrize("unit", ["code_point", "utf8", "utf16"])
def test_each_sentence_has_its_strongest_sources_with_their_messages(unit):
    turns = [("system", "😀 Tea costs 3 euros.\nWe open at nine."), ("user", "Is Tea dear?"), ("user", "And when?")]
    result = build_quick_result(
        "<s>" + "</s><s>".join(content for _, content in turns) + "</s>",
        ("Tea", [("Tea", 1, 2.0), ("Tea", 0, 1.0), ("dear", 0, 0.55)], ((0, 1), -3.0)),
        (" é", [("Tea", 0, 0.5)]),
        (" 3", [("3", 0, 6.0)]),
        (".", []),
        (" Nine", [("nine", 0, 4.0, True), ("when", 0, 0.7)], ((0, 1), 0.4)),
        ("\nBye", [("open", 0, 0.1), ("We", 0, -2.0)]),
        turns=turns,
        unit=unit,
    )
    assert get_source_lines(result) == [
        "Tea é 3.",
        "  1   ≈+6.50  system  😀 [Tea] costs 3 euros.",
        "  2   ≈+6.50  user 1  Is [Tea] dear?",
        "  3   ≈+6.00  system  😀 Tea costs [3] euros.",
        "  Repeated text (1, 2): each shows the effect of masking both.",
        '      ≈-3.00  redundancy of 1 and 2, for "Tea"',
        "",
        "Nine",
        "  1    +4.00  system  We open at [nine].",
        "  2   ≈+0.70  user 2  And [when]?",
        "",
        "Bye",
        "  Nothing in the prompt raises this much by itself.",
    ]
    assert "\n".join(filter(None, get_source_lines(result))) in get_svg_text(result)


def test_repeated_fact_is_listed_although_each_copy_has_a_small_effect():
    result = build_quick_result("It is 7.\nIt is 7.", (" 7", [("7", 1, 0.2), ("7", 0, 0.1)], ((0, 1), -5.0)))
    assert get_source_lines(result)[1:] == [
        "  1   ≈+5.30  It is [7]. (1 of 2)",
        "  2   ≈+5.30  It is [7]. (2 of 2)",
        "  Repeated text (1, 2): each shows the effect of masking both.",
        '      ≈-5.00  redundancy of 1 and 2, for "7"',
    ]
    assert "\nredundancy: " in terminal.render_explanation(result)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Vale paid 3.50, e.g. in coins.", " Why?", ' "Because!"', " (So.)", " End"],
        ["\n1. Boil it.", "\n2. Pour it", "\n\nDone.\n"],
        ["42", "\n7", "\nIt is 9.[1]", " Yes"],
        ["好。", "是的\uff01"],
    ],
)
def test_sentence_boundaries(sentences):
    parts = [(word, []) for word in re.findall(r"\s*(?:\w+|\S)|\s+", "".join(sentences))]
    assert get_source_lines(build_quick_result("a", *parts))[::3] == [sentence.strip() for sentence in sentences]


@pytest.mark.parametrize("columns", [40, 100])
def test_long_sources_are_truncated_and_distinguishable(columns):
    first, second = ("A long paragraph.\n" * 9 + end for end in ("One.", "Two."))
    source_specs = [(second, 0, 3.0), (first, 0, 2.0), ("word", 0, 1.0)]
    result = build_quick_result(
        f"{first}\n\n{second}\n\n{'宽' * 40}word{'宽' * 40}", ("long " * 30, source_specs, ((0, 1), 2.0))
    )
    lines = sources.render_sources(Marks(result), columns)
    assert max(map(get_display_width, lines)) <= columns
    assert len({line[14:] for line in lines if "[A long" in line and "…]" in line}) == 2
    assert "[word]" in lines[-3]


def test_a_quick_result_has_no_tables_and_only_its_own_terms():
    rendered = terminal.render_explanation(build_quick_result("a b", (" c", [("a", 0, 1.0)])), use_color=True)
    assert re.findall(r"^([\w ]+): ", rendered, re.MULTILINE) == ["in context", "colour", "score", "masked"]
    assert re.findall(r"(.)[-+]1\.00", rendered) == ["≈"] * 3  # The scale's ends, and the source.
    assert rendered.count("no proof") == 1
    assert not re.search("island|attribution|strength", rendered)


def test_a_result_with_features_lists_sources_only_for_several_words():
    (word,) = EXACT_RESULT.parts
    stop, repeated = replace(word, text=".", start=3, end=4), replace(word, start=3, end=6)
    without_sources = terminal.render_explanation(EXACT_RESULT)
    assert "source" not in without_sources
    for parts in (None, (), (word, stop)):
        assert terminal.render_explanation(replace(EXACT_RESULT, parts=parts)) == without_sources
    longer = terminal.render_explanation(replace(EXACT_RESULT, parts=(word, repeated)))
    assert ("the cat [sat]" in longer, "island" in longer, "≈" in longer) == (True, True, False)


def test_markup_and_control_codes_in_sources_are_escaped():
    text = "<i>\x1b[31m\u202e</pre>"
    result = build_quick_result(
        text, (text, [("\x1b[31m", 0, 2.0), ("</pre>", 0, 1.0)], ((0, 1), 2.0)), turns=[("<i>\x07", text)]
    )
    assert terminal.render_explanation(result).replace("\n", "").isprintable()
    assert not re.search("<i>|[\x07\x1b\u202e]", page.to_html(result))
    assert "<i>[\\x1b[31m]" in "".join(ElementTree.fromstring(svg.to_svg(result)).itertext())


def test_a_sum_is_exact_although_a_feature_is_not_among_a_parts_sources():
    (word,) = EXACT_RESULT.parts
    features = tuple(replace(feature, by_token=(0.25, 1.0), in_context=1.25) for feature in EXACT_RESULT.features)
    strong = replace(word.sources[0], in_context=1.0)
    parts = replace(word, sources=(), pairs=()), replace(word, start=3, end=6, sources=(strong,), pairs=())
    result = replace(EXACT_RESULT, features=features, target=" on on", target_tokens=(" on", " on"), parts=parts)
    assert [line.split()[1] for line in get_source_lines(result)[1:]] == ["+1.25"] * len(features)
