"""The sentence splitter, against ICU's implementation of the same rules."""

from itertools import accumulate

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from icu4py.breakers import SentenceBreaker

from skerry.text.sentences import find_sentence_ends
from support import ROOT

# Each Sentence_Break class occurs. No text has an opening bracket or initials, for which Skerry has rules of its own.
FRAGMENTS = [*'...?!。। \t\n\r\u2029a1鰻,:;-)"#\u0301\u200d\xad', "Ab", "xZ"]
LANGUAGES = (ROOT / "benchmarks/prompts/languages.txt").read_text("utf-8")


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
@example(LANGUAGES)
@example(LANGUAGES.replace("\n", " "))
def test_boundaries_match_icu(text):
    assert find_sentence_ends(text) == list(accumulate(map(len, SentenceBreaker(text, "und"))))


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Vale left. ", "Why?"],
        ["Go.[1] ", "(Now.)"],
        ["Trams run all night. [2] ", "Tickets cost extra. [3, 4] [^a]"],
        ["Trams run all night. [2](http://a.b/c?D) ", "下雨了。 【2】", "回家"],
        ["Trams run all night. \n", "  [2] Tickets cost extra."],
        ["Trams run all night. ", "[Tickets](http://a.b) cost extra. ", "(2) Dogs ride free."],
    ],
)
def test_abbreviations_and_markers_are_exceptions(sentences):
    assert find_sentence_ends("".join(sentences)) == list(accumulate(map(len, sentences)))
