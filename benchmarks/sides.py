"""Does one side find cue words and known pairs as well as both? Differences are paired by prompt."""

from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np

import cues
import known_pairs
import skerry
from baselines import Baselines
from measure import format_mean_ci, print_table

SIDES = ("both", "in_context")


def run_benchmark(model: skerry.Model, baselines: Baselines, cues_directory: Path | None) -> None:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for task in known_pairs.TASKS:
        for case, pair in islice(known_pairs.iter_cases(baselines, task), known_pairs.CASES_PER_TASK):
            for sides in SIDES:
                top_pairs = [top_pair.features for top_pair in case.explain(model, top_k=3, sides=sides).pairs]
                scores["the known pair is first"][sides].append(top_pairs[:1] == [pair])
                scores["it is in the top three"][sides].append(pair in top_pairs)
    for case, cue_index in cues.read_all_cases(cues_directory, baselines) if cues_directory else ():
        for sides in SIDES:
            effects = [feature.attribution for feature in case.explain(model, top_k=0, sides=sides).features]
            scores["the cue's reciprocal rank"][sides].append(cues.compute_reciprocal_rank(effects, cue_index))
            scores["the cue has the right sign"][sides].append(effects[cue_index] > 0)
    rows = []
    for name, by_sides in scores.items():
        both, one = (np.array(by_sides[sides], float) for sides in SIDES)
        rows.append([name, len(both), format_mean_ci(both), format_mean_ci(one), format_mean_ci(one - both, "+")])
    print_table(["measure", "prompts", "both sides", "one side", "difference"], rows)
