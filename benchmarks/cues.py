"""Do the methods find the word that decides between a grammatical and an ungrammatical next word?

The directory holds BLiMP's paradigms (Warstadt et al., 2020) with the cue word, as annotated by Ferrando et al.
(2023) in mt-upc/logit-explanations, under data/blimp_with_targets.
"""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

import skerry
from baselines import Baselines
from measure import format_mean_ci, print_table
from word_methods import Case, create_methods

ROWS_PER_PARADIGM = 100


def read_cases(path: Path, baselines: Baselines) -> Iterator[tuple[Case, int]]:
    """Yield (case, cue index). Both next words must be single tokens, because the peers score only one token."""
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            words = row["one_prefix_prefix"].split()
            good, bad = (baselines.tokenizer.encode(" " + row[f"one_prefix_word_{side}"]) for side in ("good", "bad"))
            if len(words) >= 3 and words.count(row["target"]) == 1 and len(good) == len(bad) == 1:
                yield Case(words, good[0], bad[0]), words.index(row["target"])


def read_all_cases(directory: Path, baselines: Baselines) -> Iterator[tuple[Case, int]]:
    for path in sorted(directory.glob("*.csv")):
        yield from islice(read_cases(path, baselines), ROWS_PER_PARADIGM)


def compute_reciprocal_rank(effects: Sequence[float], cue_index: int) -> float:
    return 1 / np.sum(np.asarray(effects) >= effects[cue_index])


def run_benchmark(model: skerry.Model, baselines: Baselines, directory: Path) -> None:
    ranks, signs, random_ranks = defaultdict(list), defaultdict(list), []
    for case, cue_index in read_all_cases(directory, baselines):
        random_ranks.append(np.mean(1 / np.arange(1, len(case.words) + 1)))
        for method in create_methods(model, baselines, case).values():
            for name, effects in method().items():
                ranks[name].append(compute_reciprocal_rank(effects, cue_index))
                signs[name].append(effects[cue_index] > 0)
    print(f"\n{len(random_ranks)} prompts; a random ranking has a mean reciprocal rank of {np.mean(random_ranks):.2f}")
    rows = [[name, format_mean_ci(ranks[name]), format_mean_ci(signs[name])] for name in ranks]
    print_table(["method", "cue's mean reciprocal rank", "cue has the right sign"], rows)
