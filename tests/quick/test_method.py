from itertools import combinations, product

import numpy as np
import pytest

import skerry


def compute_conjunction(x, features, signs=1):
    return np.where((x[:, features] == signs).all(axis=1), 1, -1)


def get_pairs_within(*groups):
    return {pair for group in groups for pair in combinations(group, 2)}


FIRST, MIDDLE = list(range(20)), list(range(10, 30))
SYNTHETIC = {
    "F1": (
        lambda x: x[:, :10].sum(1) ** 2 + x[:, 10:20].sum(1) * x[:, 20:30].sum(1),
        get_pairs_within(range(10)) | set(product(range(10, 20), range(20, 30))),
    ),
    "F2": (lambda x: compute_conjunction(x, FIRST) + compute_conjunction(x, MIDDLE), get_pairs_within(FIRST, MIDDLE)),
    "F3": (
        lambda x: compute_conjunction(x, FIRST, -1) + compute_conjunction(x, MIDDLE),
        get_pairs_within(FIRST, MIDDLE),
    ),
    "F4": (
        lambda x: compute_conjunction(x, [0, 1, 2], [1, 1, -1]) + compute_conjunction(x, MIDDLE),
        get_pairs_within([0, 1, 2], MIDDLE),
    ),
}


@pytest.mark.parametrize("name", SYNTHETIC)
def test_synthetic_functions_of_paper_give_auc_one(name):
    function, expected_pairs = SYNTHETIC[name]
    result = skerry.explain_function(lambda masks: function(2 * masks - 1) + (2 * masks - 1).sum(1), 40, top_k=780)
    strength = dict.fromkeys(get_pairs_within(range(40)), 0.0) | {pair.features: pair.strength for pair in result.pairs}
    assert min(strength[pair] for pair in expected_pairs) > max(
        strength[pair] for pair in strength.keys() - expected_pairs
    )


def test_additive_function_has_no_pairs():
    weights = np.random.default_rng(0).normal(size=40)
    result = skerry.explain_function(lambda masks: masks @ weights, 40, top_k=10)
    assert result.pairs == ()
    assert [island.attribution for island in result.islands] == pytest.approx(weights)


def test_synergy_is_positive_and_redundancy_negative():
    result = skerry.explain_function(lambda m: 3 * (m[:, 0] & m[:, 1]) + 2 * (m[:, 2] | m[:, 4]), 5)
    assert result.pairs == (skerry.Pair((0, 1), 9, 3, 3), skerry.Pair((2, 4), 4, -2, -2))
    assert [(i.features, i.attribution) for i in result.islands] == [((0, 1), 3), ((2, 4), 2), ((3,), 0)]
    assert (result.full_score, result.baseline_score) == (5, 0)


def test_one_side_masks_only_single_features_pairs_and_islands():
    masked_counts = []

    def v(m):
        masked_counts.extend((~m).sum(axis=1))
        return 3 * (m[:, 0] & m[:, 1]) + 2 * (m[:, 2] | m[:, 4]) + (m[:, 3] & ~m[:, [0, 1, 2, 4]].any(axis=1))

    result = skerry.explain_function(v, 5, top_k=10, sides="in_context")
    assert result.pairs == (skerry.Pair((0, 1), 9, None, 3), skerry.Pair((2, 4), 4, None, -2))
    assert [pair.kind for pair in result.pairs] == ["synergy", "redundancy"]
    assert [(i.attribution, i.alone) for i in result.islands] == [(3, None), (2, None), (0, None)]
    assert (result.baseline_score, sorted(masked_counts)) == (None, [0] + [1] * 5 + [2] * 10)


@pytest.mark.parametrize(("top_k", "n_masks"), [(0, 2 * 9 + 2), (1, 9 * 9 + 9 + 2), (2, 9 * 9 + 9 + 2 + 2)])
def test_mask_count_and_batch_size(top_k, n_masks):
    sizes = []

    def v(masks):
        assert masks.dtype == bool
        sizes.append(len(masks))
        return masks[:, :3].all(axis=1)

    skerry.explain_function(v, 9, top_k=top_k, batch_size=7)
    assert (sum(sizes), max(sizes)) == (n_masks, 7)


def test_levels_are_the_islands_of_each_top_k():
    weights = np.random.default_rng(1).normal(size=(7, 7))

    def v(masks):
        return np.tanh(masks @ weights).sum(axis=1)

    levels = skerry.explain_function(v, 7, top_k=0, levels=True).levels
    assert len(levels) == 7
    for top_k in range(22):
        level = [level for level in levels if level.top_k <= top_k][-1]
        direct = skerry.explain_function(v, 7, top_k=top_k).islands
        assert [i.features for i in level.islands] == [i.features for i in direct]
        assert [i.attribution for i in level.islands] == pytest.approx([i.attribution for i in direct])


@pytest.mark.parametrize(
    ("v", "cause"),
    [
        (lambda masks: np.full(len(masks), np.nan), "NaN"),
        (lambda masks: np.full(len(masks), np.inf), "infinite"),
        (lambda masks: 1e200 * masks.all(axis=1), "scale it down"),
        (lambda masks: masks, "shape"),
        (lambda masks: 1.0, "shape"),
        (lambda masks: ["high"] * len(masks), "numbers"),
    ],
)
def test_invalid_scores_error_names_cause(v, cause):
    with pytest.raises(skerry.InvalidRequest, match=cause):
        skerry.explain_function(v, 4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"n_features": 0},
        {"n_features": 10**6},
        {"top_k": -1},
        {"batch_size": 0},
        {"labels": ["a"]},
        {"labels": "abc"},
        {"sides": "alone"},
    ],
)
def test_invalid_argument_error_names_field(arguments):
    with pytest.raises(skerry.InvalidRequest, match=next(iter(arguments))):
        skerry.explain_function(lambda masks: masks.sum(1), **{"n_features": 3} | arguments)


def test_features_have_labels_and_effects():
    result = skerry.explain_function(lambda m: 3 * (m[:, 0] & m[:, 1]) - m[:, 0], 2, labels=["not so", "good"])
    assert [(result.text[f.start : f.end], f.alone, f.in_context, f.attribution) for f in result.features] == [
        ("not so", -1, 2, 0.5),
        ("good", 0, 3, 1.5),
    ]
    assert skerry.Interactions.from_json(result.to_json()) == result
    assert skerry.explain_function(lambda m: m.sum(1), 3).text == "0 1 2"
