"""Part of `make bench-retrieval`: accuracy and time in finding the source word of a long prompt's answer."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import corpus
import peers
import skerry
from baselines import Baselines, WordGame
from measure import print_table
from needles import Needle, get_cached_needles
from reference import Reference
from skerry.explainer.local import LocalModel

PROMPT_COUNT, REPEATED_PROMPT_COUNT = 30, 10  # Per model.
Word = skerry.Feature | skerry.ScannedWord


def is_source_found(needle: Needle, words: Sequence[Word], effects: Sequence[float]) -> bool:
    passages = range(needle.start, needle.end)
    candidates = [(effect, word.start) for word, effect in zip(words, effects, strict=True) if word.start in passages]
    return bool(candidates) and max(candidates)[1] in needle.sources


def has_redundancy(needle: Needle, result: skerry.Explanation) -> bool:
    redundancies = (pair for pair in result.pairs if pair.in_context < 0)
    return any([result.features[index].start for index in pair.features] == needle.sources for pair in redundancies)


def count_tokens(model: LocalModel, needle: Needle) -> int:
    return len(model.backend.tokenizer.encode_prompt(needle.options["text"], True)[0])


def benchmark_skerry(reference: Reference, seed: int) -> tuple[list[object], list[tuple[Needle, skerry.Explanation]]]:
    model = reference.model
    cases = [(needle, model.explain(**needle.options)) for needle in get_cached_needles(reference, PROMPT_COUNT, seed)]
    hits_by_is_copied, short_positions, positions_per_token = defaultdict(list), [], []
    for needle, result in cases:
        hits_by_is_copied[needle.is_copied].append(
            is_source_found(needle, result.features, [feature.in_context for feature in result.features])
        )
        if (length := count_tokens(model, needle)) <= 250:
            short_positions.append(result.usage.positions)
        else:
            positions_per_token.append(result.usage.positions / length)
    redundancy_hits = [
        has_redundancy(needle, model.explain(**needle.options))
        for needle in get_cached_needles(reference, REPEATED_PROMPT_COUNT, seed, is_repeated=True)
    ]
    hit_counts = [
        f"{sum(hits)} of {len(hits)}" for hits in (hits_by_is_copied[True], hits_by_is_copied[False], redundancy_hits)
    ]
    seconds = [result.usage.compute_ms / 1e3 for _, result in cases]
    time_summary = f"{statistics.median(seconds):.1f}, {max(seconds):.1f}"
    return [
        model.info().model,
        *hit_counts,
        max(short_positions),
        f"{max(positions_per_token):.1f}",
        time_summary,
    ], cases


def compare_with_peers(model: LocalModel, cases: list[tuple[Needle, skerry.Explanation]]) -> None:
    """Compare methods on the scan's words, with the same target and the same baseline token."""
    baselines, hits, times = Baselines(), defaultdict(list), defaultdict(list)
    for needle, result in cases:
        words = result.scan
        game = WordGame(baselines, result.text, [(word.start, word.end) for word in words], result.target_token_ids[0])

        def compute_skerry_effects(needle: Needle = needle, words: Sequence[Word] = words) -> list[float]:
            effect_by_start = {
                feature.start: feature.in_context for feature in model.explain(**needle.options).features
            }
            return [effect_by_start.get(word.start, -np.inf) for word in words]

        methods: dict[str, Callable[[], Sequence[float]]] = {
            "Skerry": compute_skerry_effects,
            "leave-one-out with a KV cache": game.leave_one_out,
            "Captum ablation": partial(peers.run_captum_ablation, game, len(words)),
            "shapiq ProxySPEX, 64 masks": partial(peers.run_proxy_spex, game, len(words), 64),
        }
        for name, method in methods.items():
            start = time.perf_counter()
            effects = method()
            times[name].append(time.perf_counter() - start)
            hits[name].append(is_source_found(needle, words, effects))
        print(
            count_tokens(model, needle),
            {name: (hits[name][-1], round(times[name][-1], 1)) for name in hits},
            flush=True,
        )

    rows = []
    for name in hits:
        ratio = statistics.median(
            peer_s / skerry_s for peer_s, skerry_s in zip(times[name], times["Skerry"], strict=True)
        )
        rows.append(
            [name, f"{sum(hits[name])} of {len(cases)}", f"{statistics.median(times[name]):.1f}", f"{ratio:.1f}"]
        )
    print_table(["method", "source found", "median seconds", "times Skerry's"], rows)


def run_benchmark(arguments: argparse.Namespace) -> None:
    gpt2, smol = (skerry.load(name, threads=arguments.threads) for name in ("gpt2", corpus.SMOL))
    references = (Reference(model, arguments.cache) for model in (gpt2, smol))
    (gpt2_row, cases), (smol_row, _) = (benchmark_skerry(reference, arguments.seed) for reference in references)
    header = ["model", "copied source", "inferred source", "redundancy", "max positions, up to 250 tokens"]
    print_table([*header, "max per token, above 250", "median and max seconds"], [gpt2_row, smol_row])
    compare_with_peers(gpt2, cases[slice(*arguments.peers)])
