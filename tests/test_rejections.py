import pickle

import pytest

import skerry
from support import fetch_metric, make_words, record_chunks

REJECTIONS = [
    ({"text": ""}, "text", "BAD_FIELD", "empty"),
    ({"text": "   "}, "text", "BAD_FIELD", "empty"),
    ({"text": "\n\t"}, "text", "BAD_FIELD", "empty"),
    ({"text": "a\ud800"}, "text", "BAD_FIELD", "surrogate"),
    ({"text": b"bytes"}, "text", "BAD_FIELD", "bytes"),
    ({"token_ids": [1]}, "token_ids", "BAD_FIELD", "not both"),
    ({"text": "", "token_ids": [50257]}, "token_ids", "BAD_FIELD", "vocabulary"),
    ({"text": "", "token_ids": [-1]}, "token_ids", "BAD_FIELD", ">= 0"),
    ({"target_token_ids": [50257]}, "target_token_ids", "BAD_FIELD", "vocabulary"),
    ({"baseline_token_id": 50257}, "baseline_token_id", "BAD_FIELD", "vocabulary"),
    ({"baseline": ""}, "baseline", "BAD_FIELD", "empty"),
    ({"baseline": "x", "baseline_token_id": 0}, "baseline_token_id", "BAD_FIELD", "not both"),
    ({"target": " a", "contrast": " a"}, "contrast", "BAD_FIELD", "same"),
    ({"resamples": 2, "baseline": "auto"}, "baseline", "BAD_FIELD", "not both"),
    ({"resamples": 2, "baseline_token_id": 0}, "baseline_token_id", "BAD_FIELD", "not both"),
    ({"delete": True, "baseline": "x"}, "baseline", "BAD_FIELD", "not both"),
    ({"delete": True, "resamples": 2}, "delete", "BAD_FIELD", "not both"),
    ({"stop": ["."], "target": " a"}, "stop", "BAD_FIELD", "not both"),
    ({"stop": ["."] * 65}, "stop", "SIZE_LIMIT", "65 texts"),
    ({"stop": ["." * 1025]}, "stop", "SIZE_LIMIT", "1025 bytes"),
    ({"text": make_words(100), "top_k": 0, "levels": True}, "levels", "WORK_LIMIT", "levels=False"),
    ({"quick": True, "levels": True}, "levels", "BAD_FIELD", "not both"),
    ({"quick": True, "all_pairs": True}, "all_pairs", "BAD_FIELD", "not both"),
    ({"quick": True, "screen": True}, "screen", "BAD_FIELD", "not both"),
    ({"quick": True, "max_positions": 3}, "max_positions", "WORK_LIMIT", r"max_positions=\d+"),
    ({"resamples": 0}, "resamples", "BAD_FIELD", ">= 1"),
    ({"text": make_words(60), "granularity": "word", "resamples": 3}, "granularity", "WORK_LIMIT", "226.* positions"),
    ({"top_k": -1}, "top_k", "BAD_FIELD", ">= 0"),
    ({"top_k": 2**40}, "top_k", "BAD_FIELD", "<="),
    ({"topk": 1}, "topk", "BAD_FIELD", "top_k"),
    ({"granularity": "grouped"}, "granularity", "BAD_FIELD", "auto, line, paragraph, sentence, token, word"),
    ({"features": [(0, 4)], "granularity": "word"}, "granularity", "BAD_FIELD", "not both"),
    ({"features": [(0, 6), (5, 8)]}, "features", "BAD_FIELD", "overlaps"),
    ({"features": [(2, 2)]}, "features", "BAD_FIELD", "empty"),
    ({"features": [(5, 99)]}, "features", "BAD_FIELD", "outside"),
    ({"features": [(1, 2)]}, "features", "BAD_FIELD", "no token"),
    ({"features": [(0, 8)], "frozen": [(0, 4)]}, "features", "BAD_FIELD", "frozen"),
    ({"text": "😀 a", "frozen": [(0, 1)], "offset_unit": "utf16"}, "frozen", "BAD_FIELD", "splits a character"),
    ({"frozen": [(0, 8)]}, "frozen", "BAD_FIELD", "everything"),
    ({"frozen": [(0, 1)] * 2000}, "frozen", "SIZE_LIMIT", "2000 spans"),
    ({"text": "a " * 2_100_000}, "text", "SIZE_LIMIT", "4200000 bytes.*65536"),
    ({"target": "a" * 70_000}, "target", "SIZE_LIMIT", "70000 bytes"),
    ({"text": make_words(1024)}, "text", "CONTEXT_LIMIT", "1025 tokens.*1024"),
    ({"text": make_words(1022), "target": " New York City"}, "text", "CONTEXT_LIMIT", "1025 tokens.*1024"),
    ({"text": make_words(1021), "features": [(0, 3)], "baseline": "[PAD]"}, "baseline", "CONTEXT_LIMIT", "1025.*1024"),
    (
        {"text": make_words(1000), "granularity": "token"},
        "granularity",
        "WORK_LIMIT",
        r"\d{9} positions.*200000.*'auto'",
    ),
    ({"max_positions": 200_001}, "max_positions", "WORK_LIMIT", "200001"),
    ({"max_positions": 1}, "max_positions", "WORK_LIMIT", r"max_positions=\d+"),
    (
        {"text": make_words(1000), "max_positions": 2000},
        "max_positions",
        "WORK_LIMIT",
        r"2\d{3} positions to explain one feature",
    ),
    ({"text": make_words(1022), "baseline": "[PAD]"}, "baseline", "CONTEXT_LIMIT", "1026.*1024"),
    ({"text": make_words(300), "granularity": "word", "screen": True}, "granularity", "WORK_LIMIT", r"\d{6} positions"),
]


@pytest.fixture
def count_work(any_model, model, server, monkeypatch):
    """A function that counts the work of the process that serves `any_model`. It is checked to increase."""
    chunks = record_chunks(model, monkeypatch)

    def count():
        if any_model is model:
            return len(chunks)
        return fetch_metric(server, 'skerry_positions_total{method="Explain"}')

    any_model.explain("Hi")
    before = count()
    any_model.explain("Hi")
    assert count() > before
    return count


@pytest.mark.parametrize(("options", "field", "reason", "message"), REJECTIONS, ids=range(len(REJECTIONS)))
def test_explain_rejects_before_any_forward_pass(any_model, count_work, options, field, reason, message):
    before = count_work()
    with pytest.raises(skerry.InvalidRequest, match=message) as rejection:
        any_model.explain(**{"text": "Salt and"} | options)
    error = pickle.loads(pickle.dumps(rejection.value))
    assert (error.field, error.reason) == (field, reason)
    assert isinstance(error, ValueError)
    assert field in str(error)
    assert reason == "BAD_FIELD" or error.amount > error.limit
    assert count_work() == before


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"max_candidates": -1}, "max_candidates"),
        ({"targets": [""]}, "targets"),
        ({"targets": " pepper"}, "targets"),
        ({"targets": ["a"] * 10_001}, "targets"),
        ({"masked": [(0, 99)]}, "masked"),
        ({"text": make_words(1025)}, "text"),
    ],
)
def test_predict_rejects(any_model, options, field):
    with pytest.raises(skerry.InvalidRequest) as rejection:
        any_model.predict(**{"text": "Salt and"} | options)
    assert rejection.value.field == field


@pytest.mark.parametrize("settings", [{"device": "tpu"}, {"threads": 0}, {"thread": 1}])
def test_load_rejects(settings):
    with pytest.raises(skerry.InvalidRequest, match=next(iter(settings))):
        skerry.load("gpt2", **settings)
