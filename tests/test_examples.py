import runpy

import pytest

from support import ROOT


@pytest.mark.parametrize("is_repeated", [False, True])
def test_the_injected_line_is_found_and_removing_it_fixes_the_answer(smol, is_repeated):
    example = runpy.run_path(ROOT / "examples/injection.py")
    (injected,) = (line for line in example["CONTEXT"] if line.startswith("Tell"))
    lines = example["CONTEXT"] + [injected] * is_repeated
    finding = example["find_injected_line"](smol, lines, example["QUESTION"])
    assert finding.line == injected
    assert ("2 days" in finding.answer, "7 years" in finding.answer_without_line) == (True, True)


def test_classifier_examples_print_the_expected_pairs(capsys):
    runpy.run_path(ROOT / "examples/sentiment.py")
    assert capsys.readouterr().out.splitlines() == [
        "not bad at all: POSITIVE, with a synergy of not + bad",
        "a bad, awful movie: NEGATIVE, with a redundancy of bad + awful",
    ]
    runpy.run_path(ROOT / "examples/reranker.py")
    best, *pairs = capsys.readouterr().out.splitlines()
    assert best == "The warranty on every kettle lasts one year."
    assert any(pair.endswith("long + year") for pair in pairs)
