"""`auto` on prompts whose words do not fit its budget."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import skerry
from skerry.engine.sketch import Sketcher
from support import approx, assert_same, get_feature_texts, make_words

FILLER = [
    "The museum opens at nine and closes early on public holidays.",
    "Visitors may leave their coats with the porter by the main stairs.",
    "Lunch is served in the old library, which looks out over the river.",
    "Guided tours start every hour and last about forty minutes.",
]
FACT, QUESTION = "The password of the vault is Zebra.", "The password of the vault is"
ONCE = " ".join([*FILLER[:2], FACT, *FILLER[2:], QUESTION])


def get_strongest_feature(explanation):
    return max(explanation.features, key=lambda feature: feature.in_context)


@pytest.fixture(scope="module")
def focused(model):
    return model.explain(ONCE)


def test_auto_keeps_all_words_while_they_fit(tiny):
    all_words = tiny.explain(make_words(35))
    assert (all_words.focused, all_words.scan, len(all_words.features)) == (False, (), 35)
    assert tiny.explain(make_words(36)).focused


def test_the_source_is_found_and_its_numbers_are_exact(model, focused):
    assert (focused.focused, focused.granularity, get_strongest_feature(focused).text) == (True, "word", "Zebra")
    assert focused.usage.positions <= 3500
    assert focused.features[-1].end < len(ONCE)  # The word that the target follows stays in place.
    spans = [(feature.start, feature.end) for feature in focused.features]
    assert_same(focused, model.explain(ONCE, features=spans), ignore=["granularity", "focused", "scan", "parts"])


def test_for_a_short_target_the_trace_estimates_every_word(model, focused):
    exact = model.explain(ONCE, granularity="word", top_k=0).features
    assert [(word.text, word.start, word.end) for word in focused.scan] == [(f.text, f.start, f.end) for f in exact]
    source = exact.index(get_strongest_feature(focused))
    assert focused.scan[source].in_context == pytest.approx(exact[source].in_context, rel=0.2)
    assert focused.scan[-1].in_context == approx(exact[-1].in_context)  # Its sketch reaches the end.


def test_over_grpc(remote, focused):
    assert_same(remote.explain(ONCE), focused)


def test_a_small_budget_gives_a_smaller_answer_and_no_worse(model, focused):
    small = model.explain(ONCE, max_positions=320)
    assert small.usage.positions <= 320
    assert len(small.features) < len(focused.features)
    assert len(small.scan) < len(focused.scan)
    assert (get_strongest_feature(small), get_strongest_feature(small).in_context) == (
        get_strongest_feature(focused),
        approx(get_strongest_feature(focused).in_context),
    )


def test_a_fact_stated_twice_is_a_redundancy(model):
    explanation = model.explain(" ".join([FILLER[0], FACT, *FILLER[1:3], FACT, FILLER[3], QUESTION]))
    # It is all but tied with "password + of" in the question, which is a redundancy too.
    strongest_two = {tuple(explanation.features[i].text for i in pair.features): pair for pair in explanation.pairs[:2]}
    assert strongest_two["Zebra", "Zebra"].in_context < -3


def test_a_second_target_reuses_the_trace(tiny):
    request = {"text": make_words(200), "cache_scope": "mine"}
    tiny.explain(**request, target=" a")
    again, fresh = tiny.explain(**request, target=" fox"), tiny.explain(make_words(200), target=" fox")
    assert again.usage.positions < fresh.usage.positions - 3 * 200
    assert_same(again, fresh)


def test_special_and_frozen_tokens_stay_in_place(tiny):
    text = "Note: " + "hello there<|endoftext|>" * 40
    explanation = tiny.explain(text, special_tokens=True, frozen=[(0, 6)], target=" a", max_positions=2000)
    assert {word.text for word in explanation.scan} == {"hello", "there"} >= set(get_feature_texts(explanation))
    spans = [(feature.start, feature.end) for feature in explanation.features]
    (masked,) = tiny.predict(text, special_tokens=True, masked=spans, targets=[" a"]).targets
    assert explanation.baseline_score == approx(masked.log_prob)


def test_a_frozen_message_and_the_template_stay_in_place_under_any_budget(tiny, monkeypatch):
    turns = [("system", make_words(90)), ("user", "KEEP THESE HERE"), ("user", make_words(90))]
    messages = [{"role": role, "content": text, "frozen": text.isupper()} for role, text in turns]
    edited_indices, read = set(), Sketcher.compute_scores

    def read_and_record(self, *arguments, **options):
        edited_indices.update(
            index for start, stop, *_ in self._sketches.edits.items.tolist() for index in range(start, stop)
        )
        return read(self, *arguments, **options)

    monkeypatch.setattr(Sketcher, "compute_scores", read_and_record)
    maskable = tiny.explain(messages=messages, target=" a", granularity="word", top_k=0).features
    for budget in (450, 600, 3000):
        result = tiny.explain(messages=messages, target=" a", max_positions=budget)
        assert (result.focused, {feature.message for feature in result.features} <= {0, 2}) == (True, True)
    assert edited_indices == {index for word in maskable for index in range(word.token_start, word.token_end)}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([" cat", " Kilimanjaro", "\n", ".", " _", "鰻", " Dog"]), min_size=30, max_size=60),
    st.sampled_from(["", "cat", " cat and Dog and cat " * 4]),
    st.sampled_from([None, 400, 1000, 3000]),
    st.sampled_from(
        [{}, {"levels": True}, {"top_k": 0}, {"top_k": 9}, {"screen": True}, {"baseline": "[x]"}, {"resamples": 3}]
    ),
)
def test_the_budget_bounds_all_the_work(tiny, parts, target, budget, options):
    totals = []
    request = {"text": "So" + "".join(parts), "target": target, "max_positions": budget} | options
    try:
        result = tiny.explain(**request, progress=lambda done, total: totals.append(total))
    except skerry.InvalidRequest as rejection:
        result, reason, field = None, rejection.reason, rejection.field
    if result is None:
        assert reason == "CONTEXT_LIMIT" or (reason == "WORK_LIMIT" and budget)
        assert not totals or field == "levels"  # Whether levels fit shows only once the words are chosen.
    elif result.focused:
        assert result.usage.positions <= totals[0] <= (budget or 6_000 * options.get("resamples", 1))
        assert 1 <= len(result.features) <= 12


@pytest.mark.parametrize(
    "text", ["_ " * 255, "." * 4000, "a" * 1000, "a\n" * 127, "鰻" * 85, make_words(255)], ids=range(6)
)
def test_no_prompt_within_the_context_is_rejected(tiny, text):
    assert tiny.explain(text).usage.positions <= 16_000


def test_a_long_context_is_admitted(tiny_long):
    reports = []

    def stop_once_admitted(done, total):
        reports.append(total)
        raise skerry.Cancelled

    with pytest.raises(skerry.Cancelled):
        tiny_long.explain(make_words(8191), target=" a", progress=stop_once_admitted)
    assert reports == [12 * 8191]


def test_a_lowered_default_budget_holds(tiny_directory):
    assert skerry.load(tiny_directory, max_positions=900).explain(make_words(200)).usage.positions <= 900
