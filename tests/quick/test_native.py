"""The Cython core against reference implementations in NumPy and plain Python."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from skerry import _native

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=12)


def to_int32(values):
    return np.array(values, np.int32)


def build_tree(all_sequences):
    """Return a tree of `all_sequences`, and the sequence of each of its nodes."""
    tree, sequence_of = _native.Tree(), {}
    for sequence in all_sequences:
        for depth, node in enumerate(tree.extend(to_int32([0]), to_int32(sequence))[0].tolist()):
            assert sequence_of.setdefault(node, sequence[:depth]) == sequence[:depth]
    assert len(set(sequence_of.values())) == len(sequence_of)
    return tree, sequence_of


def get_prefixes(all_sequences):
    return {sequence[:end] for sequence in all_sequences for end in range(1, len(sequence) + 1)}


@given(st.lists(st.sets(st.integers(0, 5))))
def test_group_masks(groups):
    members, sizes = to_int32([i for group in groups for i in group]), to_int32([len(g) for g in groups])
    masks = _native.build_group_masks(6, members, sizes, 2)
    assert np.array_equal(_native.build_group_masks(6, members, sizes, 1), masks[1::2])
    kept = np.array([np.isin(np.arange(6), list(group)) for group in groups]).reshape(-1, 6)
    assert np.array_equal(masks[::2], kept)
    assert np.array_equal(masks[1::2], ~kept.astype(bool))


@given(
    arrays(bool, st.tuples(st.integers(0, 12), st.just(4))),
    st.lists(st.lists(st.integers(0, 2), max_size=3), min_size=8, max_size=8),
)
def test_splice_adds_sequence_of_each_mask(masks, pieces):
    tree, _ = build_tree([(9,)])
    bounds = to_int32(np.cumsum([0, *map(len, pieces)]))
    ends = tree.splice(1, masks.view(np.uint8), to_int32([token for piece in pieces for token in piece]), bounds)
    for mask, end in zip(masks, ends, strict=True):
        expected_tokens = [9, *(token for feature, kept in enumerate(mask) for token in pieces[2 * feature + kept])]
        assert tree.extend(to_int32([0]), to_int32(expected_tokens))[0, -1] == end


def test_tree_grows_past_initial_capacity():
    tree, sequence_of = build_tree([tuple(range(3000))])
    assert tree.get_traversal_order(to_int32([3000]), to_int32([])).tolist() == list(range(1, len(sequence_of)))


@given(sequences, st.data())
def test_walk_and_chunks(all_sequences, data):
    tree, sequence_of = build_tree(all_sequences)
    node_of = {sequence: node for node, sequence in sequence_of.items()}
    subsets = st.lists(st.sampled_from(sorted(get_prefixes(all_sequences))), unique=True)
    requested, cached = data.draw(subsets), get_prefixes(data.draw(subsets))
    order = tree.get_traversal_order(to_int32([node_of[s] for s in requested]), to_int32([node_of[s] for s in cached]))

    usable = [s for s in cached & get_prefixes(requested) if not get_prefixes([s]) & set(requested)]
    skipped = get_prefixes(requested) - {sequence_of[node] for node in order}
    assert len(order) == len(get_prefixes(requested)) - len(skipped)
    assert skipped <= set(usable)
    assert len(skipped) == max(map(len, usable), default=0)

    size, available = data.draw(st.integers(1, 9)), cached
    for first in range(0, len(order), size):
        chunk = order[first : first + size]
        past, tokens, positions, mask = tree.build_chunk(chunk)
        rows, columns = [sequence_of[node] for node in chunk], [sequence_of[node] for node in [*past, *chunk]]
        assert set(columns[: len(past)]) <= available
        assert list(zip(tokens, positions, strict=True)) == [(row[-1], len(row) - 1) for row in rows]
        assert np.array_equal(mask == 0, [[row[: len(column)] == column for column in columns] for row in rows])
        assert (mask == 0).sum(axis=1).tolist() == [len(row) for row in rows]
        available = set(columns)


@given(arrays(float, (5 + 10, 2), elements=st.floats(-100, 100)))
def test_compute_interactions(effects):
    i, j = np.triu_indices(5, 1)
    single, joint = effects[:5], effects[5:]
    alone, in_context = ((joint - single[i] - single[j]) * [1, -1]).T
    expected = np.column_stack([(alone**2 + in_context**2) / 2, alone, in_context])
    assert np.allclose(_native.compute_interactions(to_int32(np.column_stack([i, j])), single, joint), expected)
    one_side = _native.compute_interactions(
        to_int32(np.column_stack([i, j])), single[:, 1:].copy(), joint[:, 1:].copy()
    )
    assert np.allclose(one_side, np.column_stack([in_context**2, in_context]))


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0, 2.0, 3.0])), st.integers(0, 8))
def test_select_top_k_breaks_ties_by_index(strengths, top_k):
    strengths = np.array(strengths)
    order = np.argsort(-strengths, kind="stable")
    assert _native.select_top_k(strengths, top_k, 0.5).tolist() == order[strengths[order] > 0.5][:top_k].tolist()


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7))))
def test_merge(pairs):
    labels, joins = np.arange(8), []
    for pair in pairs:
        low, high = sorted(labels[list(pair)])
        joins.append(low != high)
        labels[labels == high] = low
    roots, joined = _native.merge_islands(8, to_int32(pairs).reshape(-1, 2))
    assert (roots.tolist(), joined.tolist()) == (labels.tolist(), joins)


@given(sequences)
def test_paths(all_sequences):
    tree, sequence_of = build_tree(all_sequences)
    ends = sorted(sequence_of)[1:]
    for end, nodes, tokens in zip(ends, *tree.get_paths(to_int32(ends)), strict=True):
        length = len(sequence_of[end])
        assert [sequence_of[node] for node in nodes[:length]] == sorted(get_prefixes([sequence_of[end]]))
        assert tuple(tokens[:length]) == sequence_of[end]
        assert set(nodes[length:]) <= {end}


def build_sketch(edits, rows, continuations=(), tail=0):
    """Return the tokens, positions, scored flags and mask of a sketch of 10..17, with new token 99 and window 1."""
    lists = (
        to_int32([[*edit, 1] for edit in edits]),
        to_int32([0, len(edits)]),
        to_int32(rows),
        to_int32([0, len(rows)]),
    )
    continuation_arrays = to_int32(continuations), to_int32([0, 0, len(continuations)])
    nodes = _native.SketchNodes(
        to_int32([0]), to_int32([range(10, 18)]), *lists, to_int32([99]), *continuation_arrays, to_int32([tail]), 7
    )
    size, columns = nodes.bounds[1], to_int32([range(8)])
    mask = nodes.build_mask(0, 0, size, columns, 8)
    assert np.array_equal(nodes.build_mask(0, size - 1, size, columns, 8), mask[-1:])
    mask_rows = ["".join(".x"[int(is_visible)] for is_visible in row) for row in mask == 0]
    return *(column[:size].tolist() for column in (nodes.tokens, nodes.positions, nodes.scored)), mask_rows


def test_sketch_with_tail_and_continuations():
    """Tokens 11 and 12 become 99. Two continuations follow, of which one has nodes."""
    tokens, positions, scored, mask_rows = build_sketch([[1, 3, 0, 1]], [7], continuations=[50, 51], tail=1)
    assert (tokens, positions, scored) == ([99, 13, 17, 50, 51], [1, 2, 7, 8, 9], [0, 0, 1, 1, 1])
    assert mask_rows == ["x.......x....", "x.......xx...", "x...xxx.xxx..", "x...xxx.xxxx.", "x...xxx.xxxxx"]


def test_sketch_of_two_edits_recomputes_only_scored_rows():
    """Token 10 becomes 99, and token 13 is deleted. Token 17 comes after the last row."""
    tokens, positions, scored, mask_rows = build_sketch([[0, 1, 0, 1], [3, 4, 0, 0]], [6])
    assert (tokens, positions, scored) == ([99, 11, 14, 16], [0, 1, 3, 6], [0, 0, 0, 1])
    assert mask_rows == ["........x...", "........xx..", "..x.....xxx.", "..x..x..xxxx"]


def test_deleted_row_moves_to_last_remaining_token():
    assert build_sketch([[6, 8, 0, 0]], [7])[:3] == ([15], [5], [1])
    assert build_sketch([[0, 8, 0, 0]], [7])[:3] == ([7], [0], [1])
