import subprocess
import sys
import threading
import uuid
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import skerry
from skerry.contract import Objective
from skerry.engine import shortlist
from skerry.engine.evaluation import Evaluation, InlineExecutor
from skerry.method import archipelago, effects, screening
from skerry.scheduling.jobs import Job
from support import SENTENCE, approx, assert_same, build_scorer, make_words

LONG_TEXT = SENTENCE + " game, and then we all slowly walked"
CHAT = [
    {"role": "user", "content": "What should I cook tonight for two friends who eat no meat?"},
    {"role": "assistant", "content": "You could make a"},
]
QUESTION = {
    "role": "user",
    "content": "My sister lives in Lisbon and my brother lives in Oslo, so which country do I fly to for her birthday?",
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": " to bed", "contrast": " out", "top_k": 3},
        {"frozen": [(0, 12)], "score": "probability"},
        {"score": "logit", "baseline": "the", "sides": "in_context"},
    ],
)
def test_screened_result_equals_exact_result(model, options):
    screened = model.explain(LONG_TEXT, screen=True, **options)
    assert screened.screened
    assert_same(screened, model.explain(LONG_TEXT, **options), ignore=["screened", "capped"])


def test_screen_over_grpc(model, remote):
    screened = remote.explain(LONG_TEXT, screen=True)
    assert (screened.screened, screened.capped) == (True, False)
    assert_same(screened, model.explain(LONG_TEXT, screen=True))


@pytest.mark.parametrize(
    "options",
    [{"messages": CHAT}, {"messages": [QUESTION], "sides": "in_context"}],
    ids=["prefilled", "ends with the user"],
)
def test_chat_is_screened(smol, options):
    screened = smol.explain(**options, max_new_tokens=1, screen=True)
    assert screened.screened
    assert_same(screened, smol.explain(**options, max_new_tokens=1), ignore=["screened", "capped"])


def test_estimates_are_bit_identical_under_any_load_chunk_size_and_cache(model):
    """A change in the last bit can change an int8 value, and so the pairs that are verified."""
    request, estimates = {"text": LONG_TEXT, "target": " home", "sides": "in_context", "screen": True}, []
    estimate_pairs = screening.estimate_pairs

    def record_estimates(*arguments):
        result = estimate_pairs(*arguments)
        estimates.append(result[0])
        return result

    def predict_until(done):
        while not done.wait(0.2):
            model.predict("Hello")

    with patch.object(screening, "estimate_pairs", record_estimates):
        results = [model.explain(**request)]

        done = threading.Event()
        traffic = threading.Thread(target=predict_until, args=[done])
        traffic.start()
        results.append(model.explain(**request))
        done.set()
        traffic.join()

        with patch.object(Job, "get_chunk_size", lambda job, max_size: 37):
            results.append(model.explain(**request))

        scope = {"cache_scope": uuid.uuid4().hex}
        model.explain(**request | scope | {"top_k": 0})  # The cache now has the contexts, and none of the sketches.
        results += [model.explain(**request | scope) for _ in range(2)]

    assert len(estimates) == 5
    assert results[-1].usage.positions == 0
    for result, estimate in zip(results, estimates, strict=True):
        assert np.array_equal(estimate, estimates[0])
        assert_same(result, results[0])


def test_shortlist_approximates_full_softmax(model, oracle):
    """The shortlist is sampled for one prompt, and used on another that differs in one word."""
    evaluation, target = Evaluation(model.backend.runner), oracle.tokenizer.encode(" news")
    prompts = [oracle.tokenizer.encode(text) for text in (SENTENCE, SENTENCE.replace("night", "_"))]
    context, toggled = (
        list(evaluation.run_steps(evaluation.add_path(prompt)[-1:]))[-1].outputs[0] for prompt in prompts
    )

    runner = model.backend.get_sketch_runner(InlineExecutor())
    head = shortlist.Shortlist.sample(runner, evaluation, context, Objective([tuple(target)], "log_prob"), target)
    scores = head.run_head(toggled, np.searchsorted(head.tokens, target), np.empty(0, np.int64), 0)
    assert len(head.tokens) == pytest.approx(shortlist.SIZE, abs=2)
    assert scores.log_probs[0] == pytest.approx(oracle.log_prob(prompts[1], target), abs=0.03)


def test_shortlist_includes_tokens_copied_from_prompt(model):
    """With " deb" and the last token masked, gpt2 predicts the "ounce" that followed the first baseline token."""
    request = {"text": "function debounce(fn, ms) { let timer; return (...args) => {", "granularity": "token"}
    scorer, game = build_scorer(
        model, None, model.backend.get_sketch_runner(InlineExecutor()), **request, sides="in_context"
    )
    last = game.n_features - 1
    (change,) = scorer.estimate_toggles(game.build_masks([(), *game.singles]), np.array([[2, last]]))
    one_masked, both_masked = scorer.score_masks(game.build_masks([(1,), (1, last)]))
    assert change == pytest.approx(both_masked - one_masked, abs=0.3)


def test_sketch_matches_pytorch_with_reused_kv_cache(model, oracle):
    text = "The old Kilimanjaro guide showed us all the way to the"
    tokens = oracle.tokenizer.encode(text)
    start, stop = 2, len(oracle.tokenizer.encode("The old Kilimanjaro"))
    context = oracle.network(torch.tensor([tokens]), use_cache=True).past_key_values

    cache = DynamicCache()

    def copy_context_kv(first, end):
        for index, (keys, values) in enumerate(context):
            cache.update(keys[:, :, first:end], values[:, :, first:end], index)

    def run_tokens(new_tokens, first):
        positions = torch.arange(first, first + len(new_tokens))[None]
        return oracle.network(torch.tensor([new_tokens]), past_key_values=cache, position_ids=positions).logits[0, -1]

    copy_context_kv(0, start)
    run_tokens([4808, tokens[stop]], start)
    copy_context_kv(stop + 1, -1)
    expected = float(run_tokens(tokens[-1:], len(tokens) - 1).log_softmax(0)[1353]) - oracle.log_prob(text, " top")

    scorer, game = build_scorer(model, text=text, target=" top")
    (change,) = scorer.estimate_toggles(np.ones((1, game.n_features), bool), np.array([[0, 2]]))
    assert change == approx(expected)
    assert change != approx(-game.compute_effects([(2,)])[0, 1])


@pytest.mark.parametrize("name", ["model", "smol"])
def test_int8_estimates_are_accurate_before_verification(request, name):
    model = request.getfixturevalue(name)
    if model.info().device != "cpu":
        pytest.skip("only a CPU runs sketches in int8")
    estimates = []
    for runner in (model.backend.runner, model.backend.get_sketch_runner(InlineExecutor())):
        scorer, game = build_scorer(model, None, runner, text=SENTENCE, target=" Super")
        estimates.append(screening.estimate_pairs(game, scorer.estimate_toggles)[0])
    exact = effects.detect_pairs(game, archipelago.list_all_pairs(game.n_features))[:, 1:]
    in_float32, in_int8 = estimates
    assert 0 < np.std(in_int8 - in_float32) < 0.2 * np.std(exact)
    alone, in_context = np.std(in_int8 - exact, axis=0) / np.std(exact)
    assert alone < 0.55
    assert in_context < 0.3


@pytest.mark.parametrize("options", [{"text": "Salt and"}, {"levels": True}, {"top_k": 0}, {"top_k": 100}])
def test_exact_path_runs_if_screen_is_not_faster(tiny, options):
    assert tiny.explain(make_words(20), screen=True).screened
    result = tiny.explain(**{"text": make_words(20), "screen": True} | options)
    assert (result.screened, result.capped) == (False, False)


def test_frozen_suffix_is_screened_with_untruncated_sketches(tiny):
    request = {"text": make_words(24), "frozen": [(len(make_words(18)), len(make_words(24)))]}
    screened = tiny.explain(**request, screen=True)
    assert screened.screened
    assert_same(screened, tiny.explain(**request), ignore=["screened", "capped"])


def test_limits_and_auto_count_the_screened_work(tiny, tiny_directory):
    assert tiny.explain(make_words(44)).focused
    reports = []
    screened = tiny.explain(make_words(44), screen=True, target=" a", progress=lambda *report: reports.append(report))
    assert (screened.screened, screened.focused, len(screened.features)) == (True, False, 44)
    assert reports == sorted(reports)
    assert reports[-2][0] <= screened.usage.positions <= reports[-1][1] <= 16_000

    limited = skerry.load(tiny_directory, position_limit=30_000)
    with pytest.raises(skerry.InvalidRequest, match="screen"):
        limited.explain(make_words(60), granularity="word")
    assert limited.explain(make_words(60), granularity="word", screen=True).usage.positions <= 30_000


def test_int8_model_is_derived_once_without_pytorch_and_rebuilt_if_corrupt(tiny_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    script = "import sys, skerry; skerry.load(sys.argv[1], device='cpu', prepare_screen=True); print(*sys.modules)"

    def get_imported_modules():
        modules = subprocess.check_output([sys.executable, "-c", script, tiny_directory], text=True).split()
        return {"onnx", "torch"} & set(modules)

    assert get_imported_modules() == {"onnx"}
    assert get_imported_modules() == set()
    (weights,) = tmp_path.glob("skerry/screen-*/*/model.safetensors")
    original_bytes = weights.read_bytes()
    weights.write_bytes(original_bytes[:-100] + bytes(100))
    assert get_imported_modules() == {"onnx"}
    assert weights.read_bytes() == original_bytes


def test_screen_works_without_writable_cache_or_int8_model(tiny_directory, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr("skerry.models.staging.HF_ASSETS_CACHE", tmp_path / "file")
    assert skerry.load(tiny_directory, device="cpu").explain(make_words(20), screen=True).screened
    assert "float32" not in caplog.text
    monkeypatch.setattr("skerry.convert.derive.derive_screen", None)
    assert skerry.load(tiny_directory, device="cpu").explain(make_words(20), screen=True).screened
    assert "runs in float32" in caplog.text
