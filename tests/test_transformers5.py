"""Checkpoints that the newest transformers saved give its scores, although the export runs on transformers 4."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

import skerry
from classifier_support import LabelOracle, predict_logits
from skerry.convert.pretrained import load_config
from skerry.convert.tokenizer import load_tokenizer, returns_token_types
from skerry.models import families
from skerry.models.source import ModelSource
from support import approx, assert_same, build_scorer, get_feature_texts, patch_exact_sketches
from transformers5_cases import (
    BASELINE_TOKEN,
    CLASSIFIERS,
    FAMILIES,
    INPUTS,
    MASKS,
    PAIR,
    PROMPT,
    REJECTED,
    SAMPLES,
    TARGET,
    TEXT,
    TOKENIZER_CLASSES,
    TOKENIZERS,
    VARIANTS,
    read_reference,
)

REQUEST = {"token_ids": PROMPT, "target_token_ids": TARGET, "granularity": "token"}


def assert_predicts(model, expected):
    candidates = model.predict(TEXT, max_candidates=20).candidates
    assert [candidate.log_prob for candidate in candidates] == [
        approx(value) for value in sorted(expected, reverse=True)[:20]
    ]


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def family(transformers5_checkpoints, name):
    with skerry.load(transformers5_checkpoints / name) as model:
        yield model


def test_each_family_has_a_case():
    assert FAMILIES.keys() == families.FAMILIES.keys()


def test_predict_matches_transformers_5(transformers5_checkpoints, name, family):
    assert_predicts(family, read_reference(transformers5_checkpoints, name)["log_probs"])
    context = {"gpt2": 1024, "phi3": 64}.get(name, 128)  # Past 64 tokens, Phi-3's longrope would change all positions.
    assert family.info().context_tokens == context
    with pytest.raises(skerry.InvalidRequest, match=f"limit of {context}"):
        family.explain(token_ids=[BASELINE_TOKEN] * (context + 1))


@pytest.mark.parametrize("max_chunk_size", [None, 5])
def test_tree_scores_and_attention_match_transformers_5(transformers5_checkpoints, name, family, max_chunk_size):
    sampler, _ = build_scorer(family, max_chunk_size, **REQUEST, baseline_token_id=BASELINE_TOKEN)
    expected = read_reference(transformers5_checkpoints, name)
    assert sampler.score_masks(MASKS) == pytest.approx(expected["scores"], abs=2e-3)
    assert sampler.scorers[0].compute_attention() == pytest.approx(
        np.array(expected["attention"])[:, : len(PROMPT)], abs=1e-4
    )


@pytest.mark.parametrize("masking", [{"baseline_token_id": BASELINE_TOKEN}, {"baseline": "xq"}, {"delete": True}])
def test_sketch_with_full_recomputation_is_exact(family, masking):
    """The cases keep, increase and decrease the input's length."""
    sampler, _ = build_scorer(family, 16, **REQUEST, **masking)
    contexts = MASKS[:2]
    toggles = np.argwhere(np.ones_like(contexts))[::3]
    with patch_exact_sketches():
        changes = sampler.estimate_toggles(contexts, toggles)
    exact, _ = build_scorer(family, **REQUEST, **masking)
    toggled = contexts[toggles[:, 0]] ^ np.eye(len(PROMPT), dtype=bool)[toggles[:, 1]]
    assert changes == pytest.approx(exact.score_masks(toggled) - exact.score_masks(contexts)[toggles[:, 0]], abs=2e-3)


def test_sketch_without_changes_gives_full_score(transformers5_checkpoints, name, family):
    (scorer,) = build_scorer(family, **REQUEST, baseline_token_id=PROMPT[2])[0].scorers
    scorer.compute_attention()
    scores = scorer.estimate_tokens([[2]], [range(len(TARGET))])
    assert scores.sum() == approx(read_reference(transformers5_checkpoints, name)["scores"][0])


def test_trace_and_int8_screen_match_exact_search(family, caplog):
    request = {"token_ids": PROMPT[:14], "target_token_ids": TARGET[:1], "granularity": "token"}
    request |= {"baseline_token_id": BASELINE_TOKEN}
    traced, exact = (family.explain(**request, quick=quick).sources()[:3] for quick in (True, False))
    assert len(traced) == 3
    assert [(source.text, source.in_context) for source in traced] == [
        (source.text, approx(source.in_context)) for source in exact
    ]

    request |= {"token_ids": PROMPT, "top_k": 2}
    screened = family.explain(**request, screen=True)
    assert screened.screened
    assert not caplog.records  # A fallback to float32 would log a warning.
    # The parts are left out: outside the sliding windows all effects are zero, and rounding error orders them.
    assert_same(screened, family.explain(**request, screen=False), ignore=["screened", "capped", "parts"])


def test_family_runs_in_int8(transformers5_checkpoints, name):
    expected = read_reference(transformers5_checkpoints, name)["scores"]
    with skerry.load(transformers5_checkpoints / name, precision="int8") as model:
        sampler, _ = build_scorer(model, **REQUEST, baseline_token_id=BASELINE_TOKEN)
        assert 0 < np.std(sampler.score_masks(MASKS) - expected) < 0.25 * np.std(expected)
        assert model.explain(**REQUEST, quick=True).sources()


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variant_matches_transformers_5(transformers5_checkpoints, variant):
    assert_predicts(
        skerry.load(transformers5_checkpoints / variant),
        read_reference(transformers5_checkpoints, variant)["log_probs"],
    )


@pytest.mark.parametrize("variant", FAMILIES | VARIANTS | TOKENIZERS)
def test_tokenizer_matches_transformers_5(transformers5_checkpoints, variant):
    source = ModelSource.find(str(transformers5_checkpoints / variant))
    exported = Tokenizer.from_str(load_tokenizer(source, load_config(source)).to_str())
    encoded = [exported.encode(text).ids for text in SAMPLES]
    actual = [[tokens, exported.decode(tokens[1:], skip_special_tokens=False)] for tokens in encoded]
    assert actual == read_reference(transformers5_checkpoints, variant)["tokens"]


@pytest.mark.parametrize("case", CLASSIFIERS)
def test_classifier_logits_match_transformers_5(transformers5_checkpoints, case):
    model = skerry.load(transformers5_checkpoints / f"{case}-classifier")
    for input_name, expected in read_reference(transformers5_checkpoints, f"{case}-classifier").items():
        request = dict(zip(["text", "text_pair"], INPUTS[input_name], strict=False))
        assert predict_logits(model, **request, special_tokens=True) == list(map(approx, expected)), input_name


@pytest.mark.parametrize("delete", [False, True])
def test_separator_in_first_text_keeps_token_type_under_every_mask(transformers5_checkpoints, delete):
    model, oracle = (
        skerry.load(transformers5_checkpoints / "bert-classifier"),
        LabelOracle(transformers5_checkpoints / "bert-classifier"),
    )
    first, second = INPUTS["separator_in_first"]
    result = model.explain(first, text_pair=second, special_tokens=True, target="a", score="logit", delete=delete)
    assert get_feature_texts(result) == ["the", "quick", "fox", "my", "friend"]
    for feature in result.features:
        masked = [text.replace(feature.text, "" if delete else "_") for text in (first, second)]
        assert result.full_score - feature.in_context == approx(oracle.logits(*masked)[0])


def test_token_types_by_tokenizer_class_match_transformers_5(transformers5_checkpoints, tmp_path):
    directory = shutil.copytree(transformers5_checkpoints / "bert-classifier", tmp_path / "renamed")

    def has_token_types(class_name):
        (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
        source = ModelSource.find(str(directory))
        return returns_token_types(source, load_config(source))

    assert list(filter(has_token_types, TOKENIZER_CLASSES)) == read_reference(transformers5_checkpoints, "token-types")


def test_sentencepiece_model_is_rejected_and_advice_fixes_it(transformers5_checkpoints):
    with pytest.raises(skerry.ModelError, match=r"sentencepiece\.bpe\.model, but no tokenizer\.json.*save_pretrained"):
        skerry.load(transformers5_checkpoints / "sentencepiece")
    logits = predict_logits(skerry.load(transformers5_checkpoints / "converted"), PAIR[0], text_pair=PAIR[1])
    assert logits == list(map(approx, read_reference(transformers5_checkpoints, "converted")["pair"]))


@pytest.mark.parametrize("setting", REJECTED)
def test_load_rejects_unsupported_setting(transformers5_checkpoints, setting):
    with pytest.raises(skerry.ModelError, match=f"{setting}.* is not supported"):
        skerry.load(transformers5_checkpoints / setting)
