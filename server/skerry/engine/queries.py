"""Scores the continuations of unmasked prompts, any number of them on one tree."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from skerry.contract import BatchOutput, Query, QueryResult, RunQueries, ScoredTokens
from skerry.engine.evaluation import Evaluation, Head, States, TokenScores
from skerry.engine.runtime import DecoderRunner
from skerry.engine.walk import NO_NODES, Nodes


def get_top_tokens(scores: TokenScores, row: int, count: int) -> list[ScoredTokens]:
    """Return the `count` most probable tokens after the ranked node at `row`."""
    columns = [column[row, :count].tolist() for column in (scores.top_tokens, scores.top_log_probs, scores.top_logits)]
    return [ScoredTokens((token,), log_prob, logit) for token, log_prob, logit in zip(*columns, strict=True)]


def run_queries(evaluation: Evaluation, queries: Sequence[Query], states: States | None = None) -> list[QueryResult]:
    """Run `queries` in one tree traversal. The final states that it computes are added to `states`."""
    ends, nodes = _add_to_tree(evaluation, queries)
    return answer_queries(
        queries, evaluation.runner, lambda tokens, count: evaluation.compute_scores(nodes, tokens, ends, count, states)
    )


def answer_queries(
    queries: Sequence[Query], head: Head, compute_scores: Callable[[list[int], int], TokenScores]
) -> list[QueryResult]:
    """Build the results of `queries` from `compute_scores(tokens, top_count)`.

    It must score the tokens of each query's distinct continuations, and rank `top_count` tokens after each prompt.
    """
    continuations_by_row = [
        (row, tokens) for row, query in enumerate(queries) for tokens in dict.fromkeys(query.continuations)
    ]
    max_top_count = min(max(1, *(query.top_count for query in queries)), head.vocab_size)
    scores = compute_scores([token for _, tokens in continuations_by_row for token in tokens], max_top_count)

    results = [QueryResult({}, get_top_tokens(scores, row, query.top_count)) for row, query in enumerate(queries)]
    start = 0
    for row, tokens in continuations_by_row:
        span = slice(start, start + len(tokens))
        scored = ScoredTokens(tokens, float(scores.log_probs[span].sum()), float(scores.logits[span].sum()))
        results[row].continuations[tokens] = scored
        start = span.stop
    return results


def run_merged_queries(runner: DecoderRunner, calls: Sequence[Sequence[Query]]) -> list[BatchOutput[list[QueryResult]]]:
    """Run several calls' queries on one tree, without preemption. A node counts for the first call that needs it."""
    evaluation, usages = Evaluation(runner), []
    scored: set[int] = set()
    for queries in calls:
        n_nodes, n_scored = len(evaluation.tree), len(scored)
        scored.update(np.concatenate(_add_to_tree(evaluation, queries)).tolist())
        usages.append((len(evaluation.tree) - n_nodes, len(scored) - n_scored))
    return split_merged_results(lambda queries: run_queries(evaluation, queries), calls, usages)


def split_merged_results(
    run: RunQueries, calls: Sequence[Sequence[Query]], usages: Sequence[tuple[int, int]]
) -> list[BatchOutput[list[QueryResult]]]:
    """Run all calls' queries together, and split the results. `usages` has each call's positions and head rows."""
    results = iter(run([query for queries in calls for query in queries]))
    return [
        BatchOutput(list(islice(results, len(queries))), *usage) for queries, usage in zip(calls, usages, strict=True)
    ]


def _add_to_tree(evaluation: Evaluation, queries: Sequence[Query]) -> tuple[Nodes, Nodes]:
    """Return each prompt's last node, and the node that each token of the distinct continuations is scored after."""
    ends = np.array([evaluation.add_path(query.prompt)[-1] for query in queries], np.int32)
    paths = [
        evaluation.add_continuations(ends[row : row + 1], list(dict.fromkeys(query.continuations)))[0]
        for row, query in enumerate(queries)
        if query.continuations
    ]
    return ends, np.concatenate([NO_NODES, *paths])
