"""The pictures of a classifier's results."""

import math
import re
from dataclasses import replace

import skerry
from skerry.view import page, terminal
from skerry.view.text import format_percentage
from support import make_words
from view_support import EXACT_RESULT, browser, build_quick_result, get_svg_text, open_html

__all__ = ["browser", "open_html"]


def as_classifier_result(result, label, probability, head="single_label", **fields):
    defaults = {"target": label, "target_tokens": (label,), "target_token_ids": (1,), "finish_reason": None}
    defaults |= {"target_log_prob": math.log(probability), "score": "log_odds", "head": head, "likeliest": None}
    return replace(result, **defaults | fields)


def get_rendered_texts(result, tab):
    return [
        " ".join(text.split())
        for text in (tab.inner_text("body"), get_svg_text(result), terminal.render_explanation(result))
    ]


def test_pictures_state_the_label_and_its_probability(open_html):
    best = skerry.Candidate("NEGATIVE", (0,), math.log(0.75), 0.75, 1.0)
    result = as_classifier_result(EXACT_RESULT, "POSITIVE", 0.25, likeliest=best)
    tab = open_html(page.to_html(result))
    assert (tab.inner_text(".answer .label"), tab.inner_text(".frame")) == ("the label", "POSITIVE 25%")
    for rendered in get_rendered_texts(result, tab):
        assert 'The model gives the label "POSITIVE" a probability of 25%.' in rendered
        assert 'Its likeliest label is "NEGATIVE", at 75%.' in rendered
        assert "log-odds" in rendered
        assert not re.search("After this prompt|answer", rendered)


def test_reranker_score_is_not_shown_as_probability_or_estimate(open_html):
    turns = [("text", "How long?"), ("text_pair", "A year.")]
    sources = [("long", 0, 2.0, True), ("year", 0, 3.0, True)]
    result = build_quick_result("How long?\nA year.", ("score", sources), turns=turns)
    result = as_classifier_result(result, "score", 0.5, "score", score="logit", full_score=7.25)
    tab = open_html(page.to_html(result))
    assert tab.locator(".label").all_text_contents() == ["query", "passage", "the score"]
    assert (tab.inner_text(".bubble"), tab.locator(".switch").count()) == ("7.25", 0)
    for rendered in get_rendered_texts(result, tab):
        assert "The model's score is 7.25." in rendered
        assert re.search(r"query.*How.*passage.*year", rendered)
        assert "text_pair" not in rendered
        assert not re.search("probability|%|≈|estimate|answer|sentence", rendered)


def test_prediction_lists_labels_or_a_raw_score():
    candidates = (skerry.Candidate("spam", (0,), math.log(0.5), 0.5, 7.25),)
    as_label, as_score = (
        terminal.render_prediction(skerry.Prediction("hi", candidates, (), EXACT_RESULT.usage, head=head)).split()[1:]
        for head in ("multi_label", "score")
    )
    assert as_label == ["probability", "log-prob", "label", "50.00%", "-0.693", '"spam"']
    assert as_score == ["value", "output", "7.250", '"spam"']


def test_partial_and_final_classifier_results_render(classifier, open_html):
    results = []
    results.append(classifier.explain(make_words(4), text_pair=make_words(3), partial=results.append))
    (label,) = classifier.predict(make_words(4), text_pair=make_words(3), max_candidates=1).candidates
    for result in (results[0], results[-1]):
        tab = open_html(page.to_html(result))
        assert tab.locator(".text").all_text_contents() == [make_words(4), make_words(3)]
        for rendered in get_rendered_texts(result, tab):
            assert ("first text" in rendered, "second text" in rendered, "text_pair" in rendered) == (True, True, False)
            assert f'the label "{label.text}" a probability of {format_percentage(label.probability)}' in rendered
