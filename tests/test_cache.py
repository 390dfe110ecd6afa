import uuid

import pytest

import skerry
from support import SENTENCE, assert_same, make_words


@pytest.mark.parametrize("change", [{"target": " news"}, {"contrast": " game"}, {"score": "logit"}, {"top_k": 2}])
def test_cache_hit_runs_only_head_and_new_islands(any_model, change):
    first = {"text": SENTENCE, "target": " Super", "cache_scope": uuid.uuid4().hex}
    cold = any_model.explain(**first)
    warm = any_model.explain(**first | change)
    assert warm.usage.positions < cold.usage.positions / 8
    assert_same(warm, any_model.explain(**first | change | {"cache_scope": ""}))
    assert any_model.explain(**first).usage.positions == 0


@pytest.mark.parametrize(
    "change",
    [
        {"cache_scope": "other"},
        {"baseline": "the"},
        {"text": make_words(9)},
        {"frozen": [(0, 3)]},
        {"target": " New York"},
    ],
)
def test_nothing_is_shared_across_scopes_or_inputs(tiny_directory, tiny, change):
    model, first = skerry.load(tiny_directory), {"text": make_words(8), "target": " a", "cache_scope": "mine"}
    model.explain(**first)
    second, fresh = model.explain(**first | change), tiny.explain(**first | change | {"cache_scope": ""})
    assert second.usage.positions == fresh.usage.positions
    assert_same(second, fresh)


def test_nothing_is_cached_without_scope_or_capacity(tiny_directory):
    for settings, scope in [({}, ""), ({"cache_mb": 0}, "mine")]:
        model = skerry.load(tiny_directory, **settings)
        first, second = (model.explain(make_words(8), cache_scope=scope).usage.positions for _ in range(2))
        assert first == second


def test_partial_eviction_keeps_results_correct(tiny_directory):
    model, request = skerry.load(tiny_directory, cache_mb=1), {"target": " a", "cache_scope": "mine"}
    first = model.explain(make_words(30), **request)
    model.explain(make_words(31), **request)
    again = model.explain(make_words(30), **request)
    assert 0 < again.usage.positions < first.usage.positions
    assert_same(again, first)


def test_cached_estimates_are_not_used_for_exact_requests(model):
    request = {"text": make_words(18), "cache_scope": uuid.uuid4().hex}
    first, second = (model.explain(**request, screen=True, target=target) for target in (" fire", " old"))
    assert first.screened
    assert second.usage.positions < first.usage.positions / 3
    assert_same(model.explain(**request, levels=True), model.explain(make_words(18), levels=True))
