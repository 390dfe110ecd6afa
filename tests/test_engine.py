from itertools import combinations

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import skerry
from skerry.engine.evaluation import Evaluation, InlineExecutor
from support import SENTENCE, Oracle, approx, build_context, make_words

sequences = st.lists(st.lists(st.sampled_from([11, 62, 262]), min_size=1, max_size=8), min_size=1, max_size=8)


@pytest.fixture(scope="module", params=["gpt2", "SmolLM2"])
def model_and_oracle(request, oracle):
    if request.param == "gpt2":
        return request.getfixturevalue("model"), oracle
    return request.getfixturevalue("smol"), Oracle("HuggingFaceTB/SmolLM2-135M-Instruct")


@settings(max_examples=20)
@given(batches=st.lists(sequences, min_size=1, max_size=2), max_chunk_size=st.integers(1, 12))
@example(batches=[[[11, 62], [11, 62, 262, 11]]], max_chunk_size=3)  # One sequence is a prefix of another.
@example(batches=[[[11] * 8]], max_chunk_size=2)  # Three chunks have nothing to score.
@example(batches=[[[11, 62, 62]], [[11, 62, 62], [11], [11, 62, 262]]], max_chunk_size=4)  # Cached nodes are requested.
def test_tree_scores_match_pytorch(model_and_oracle, batches, max_chunk_size):
    model, oracle = model_and_oracle
    evaluation = Evaluation(model.backend.runner, InlineExecutor(max_chunk_size))
    for batch in batches:
        ends = np.array([evaluation.add_path(sequence)[-1] for sequence in batch], np.int32)
        scores = evaluation.compute_scores(ends, [290] * len(batch), ends, 1)
        for row, sequence in enumerate(batch):
            logits = oracle.logits(sequence)[-1]
            assert scores.logits[row] == pytest.approx(float(logits[290]), abs=2e-3)
            assert scores.log_probs[row] == pytest.approx(float(logits.log_softmax(0)[290]), abs=5e-4)
            assert scores.top_logits[row, 0] == pytest.approx(float(logits.max()), abs=2e-3)


def test_full_context_matches_pytorch(model, oracle):
    text = make_words(1023)
    assert model.predict(text, targets=[" fox"]).targets[0].log_prob == approx(oracle.log_prob(text, " fox"))


def test_mask_and_position_counts(model):
    usage = model.explain(SENTENCE, target=" Super", granularity="token", top_k=1).usage
    assert (usage.masks, usage.positions) == (158, 734)
    assert model.explain(SENTENCE, target=" Super", granularity="token", top_k=0).usage.masks == 26


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([" cat", " Kilimanjaro", "\n", ","]), max_size=8),
    st.sampled_from([0, 1]),
    st.booleans(),
    st.sampled_from(["both", "in_context"]),
)
def test_cost_estimate_equals_tree_size(tiny, tiny_directory, parts, top_k, long_target, sides):
    request = {"text": "\nSo" + "".join(parts), "top_k": top_k, "granularity": "word", "sides": sides}
    request["target"] = " New York City" if long_target else " New"
    computed = tiny.explain(**request).usage.positions
    with pytest.raises(skerry.InvalidRequest) as error_info:
        skerry.load(tiny_directory, position_limit=1).explain(**request)
    assert error_info.value.amount == computed


def test_frozen_prefix_is_computed_once(model):
    prefix, request = make_words(300), {"top_k": 6, "granularity": "word"}
    result = model.explain(f"{prefix} {make_words(6)}", frozen=[(0, len(prefix))], **request)
    assert 300 < result.usage.positions < 300 + 150


PAD = 50256


@pytest.mark.parametrize("masking", [{"baseline_token_id": PAD}, {"delete": True}], ids=["pad baseline", "delete"])
@pytest.mark.parametrize("token_ids", [[11, 62, 262, 290], [11, 62], [11, PAD, 62, PAD, PAD, 262], [11, PAD, 62]])
def test_trace_estimates_skip_trailing_pad_tokens(tiny_classifier, masking, token_ids):
    """The prompts are short enough for the sketches to be exact."""
    model, _ = tiny_classifier("llama")
    context = build_context(model, token_ids=token_ids, granularity="token", target_token_ids=[0], **masking)
    (scorer,), features = context.create_scorers(context.units), range(len(context.units))
    groups = [*combinations(features, 1), *combinations(features, 2)]
    scorer.compute_attention()
    actual = scorer.estimate_tokens(groups, [[0]] * len(groups))
    expected = scorer.score_masks(np.array([~np.isin(features, group) for group in groups]))[:, 0]
    assert actual == pytest.approx(expected, abs=1e-4)
