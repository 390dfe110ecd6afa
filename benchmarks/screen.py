"""`make bench-screen`: how often the screen chooses the exact path's pairs, on prompts that it was not tuned on."""

import argparse
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import corpus
import skerry
from measure import print_environment, print_table, time_medians
from reference import Reference
from skerry.explainer.local import LocalModel

SIDES = ("both", "in_context")
LONG_FEATURES = 48  # The exact path's time is cubic in the feature count, so most prompts are shorter.
TIMED_CASE_COUNT = 2  # Per `sides` value, the cases with the highest ratio of screened to exact positions are timed.
OTHER_OPTIONS: list[corpus.Options] = [
    {"resamples": 2},
    {"baseline": "the"},
    {"score": "probability"},
    {"contrast": " banana"},
    {"top_k": 12},
]


class Case(NamedTuple):
    kind: str
    model: LocalModel
    options: corpus.Options


class ExactResult(NamedTuple):
    strengths: dict[tuple[int, ...], float]  # Of all pairs, strongest first.
    positions: float


def get_short_lengths(count: int) -> list[int]:
    return [17 + round(15 * (rank / (count - 1)) ** 3) for rank in range(count)]


def iter_held_out_cases(gpt2: LocalModel, distilled: LocalModel, smol: LocalModel) -> Iterator[Case]:
    """Yield the held-out cases. Half of the token cases run on distilgpt2, which was not used for tuning."""
    kinds = [
        ("prose", ["prose"], [LONG_FEATURES] * 5 + get_short_lengths(34)),
        ("code", ["code"], [LONG_FEATURES] * 3 + get_short_lengths(14)),
        ("other languages", ["languages"], [LONG_FEATURES] * 2 + get_short_lengths(14)),
        ("mixed", ["code", "languages"], [LONG_FEATURES] * 3 + [64] * 2 + get_short_lengths(10)),
    ]
    for kind, names, lengths in kinds:
        for model_index, model in enumerate((gpt2, distilled)):
            cases = corpus.iter_token_cases(model, names, lengths, skip=model_index * len(lengths))
            yield from (Case(kind, model, options) for options in cases)
    long_prose = corpus.iter_token_cases(distilled, ["prose"], [LONG_FEATURES] * 9, skip=78)
    yield from (Case("long prose", distilled, options) for options in long_prose)
    varied = zip(
        corpus.iter_token_cases(gpt2, ["prose"], [20, 22, 24, 26] * 5, skip=90), cycle(OTHER_OPTIONS), strict=False
    )
    yield from (Case("other options", gpt2, options | other) for options, other in varied)
    yield from (Case("words", gpt2, options) for options in corpus.iter_word_cases("terms"))
    yield from (
        Case("chats with a prefill", smol, options) for options in list(corpus.iter_chat_cases("chats", True))[:6]
    )
    ending_with_user = list(corpus.iter_chat_cases("chats", False))[10:]
    yield from (Case("chats that end with the user", smol, options) for options in ending_with_user)


def iter_tuning_cases(gpt2: LocalModel, distilled: LocalModel, smol: LocalModel) -> Iterator[Case]:
    for name, lengths in [
        ("tuning", [64] * 3 + [LONG_FEATURES] * 2 + get_short_lengths(35)),
        ("tuning-mixed", [64, LONG_FEATURES, LONG_FEATURES, *get_short_lengths(9)]),
    ]:
        yield from (Case("tokens", gpt2, options) for options in corpus.iter_token_cases(gpt2, [name], lengths))
    yield from (Case("words", gpt2, options) for options in corpus.iter_word_cases("tuning-terms"))
    for has_prefill in (True, False):
        yield from (Case("chats", smol, options) for options in corpus.iter_chat_cases("tuning-chats", has_prefill))


def get_exact_result(reference: Reference, options: corpus.Options, run_sides: str, sides: str) -> ExactResult:
    """Return the exact path's result for `sides`. One run with `run_sides="both"` gives the pairs of either setting."""

    def compute() -> object:
        result = reference.model.explain(**options, all_pairs=True, sides=run_sides)
        return [[pair.features, pair.strength, pair.in_context] for pair in result.all_pairs], result.usage.positions

    pairs, positions = reference.get_or_compute(["all pairs", options, run_sides], compute)
    strengths = {tuple(pair): strength if sides == run_sides else in_context**2 for pair, strength, in_context in pairs}
    return ExactResult(
        dict(sorted(strengths.items(), key=lambda item: -item[1])), positions / (1 + (sides != run_sides))
    )


def has_exact_pairs(case: Case, sides: str, exact: ExactResult, screened: skerry.Explanation) -> bool:
    """Return whether the screen selected the exact path's pairs, in order, and print each miss."""
    expected, actual = list(exact.strengths)[: screened.top_k], [pair.features for pair in screened.pairs]
    for rank, pair in enumerate(expected, 1):
        if pair not in actual:
            strength_ratio = (screened.pairs[-1].strength / exact.strengths[pair]) ** 0.5
            words = [screened.features[index].text for index in pair]
            print(f"{sides}, {case.model.info().model}: missed pair {rank}, {words}, of {screened.text!r}.")
            print(f"  The last pair found has {strength_ratio:.1%} of its root strength; capped: {screened.capped}")
    return expected == actual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="use the prompts that the screen was tuned on")
    parser.add_argument("--only", nargs="+", metavar="KIND", help="prompt kinds, as named in the table")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), help="directory for exact results")
    arguments = parser.parse_args()
    print_environment("skerry")
    models = [skerry.load(name, prepare_screen=True) for name in ("gpt2", "distilgpt2", corpus.SMOL)]
    get_reference = cache(partial(Reference, directory=arguments.cache))

    counts: dict[tuple[str, str], Counter[str]] = {}
    position_ratios: dict[str, list[tuple[float, Case]]] = {sides: [] for sides in SIDES}
    for case in (iter_tuning_cases if arguments.tuning else iter_held_out_cases)(*models):
        if arguments.only and case.kind not in arguments.only:
            continue
        run_sides = ""
        for sides in SIDES:
            screened = case.model.explain(**case.options, sides=sides, screen=True)
            counter = counts.setdefault((sides, case.kind), Counter())
            counter["count"] += 1
            if screened.screened:
                run_sides = run_sides or sides
                exact = get_exact_result(get_reference(case.model), case.options, run_sides, sides)
                is_same = has_exact_pairs(case, sides, exact, screened)
                is_long = len(screened.features) >= LONG_FEATURES
                counter.update(screened=1, long=is_long, same=is_same, capped=screened.capped)
                position_ratios[sides].append((screened.usage.positions / exact.positions, case))
    columns = ["count", "screened", "long", "same", "capped"]
    rows = [[*key, *(counts[key][column] for column in columns)] for key in sorted(counts)]
    print_table(
        ["sides", "prompts", "count", "screened", f"with {LONG_FEATURES} features or more", "same pairs", "capped"],
        rows,
    )

    rows = []
    for sides in SIDES:
        for _, case in sorted(position_ratios[sides], key=lambda item: -item[0])[:TIMED_CASE_COUNT]:
            explain = partial(case.model.explain, **case.options, sides=sides)
            exact_s, screened_s = time_medians(2, explain, partial(explain, screen=True))
            rows.append([sides, case.kind, f"{exact_s:.3g}", f"{screened_s:.3g}", f"{screened_s / exact_s:.2f}"])
    print_table(["sides", "slowest screens", "exact, seconds", "screen", "screen / exact"], rows)


if __name__ == "__main__":
    main()
