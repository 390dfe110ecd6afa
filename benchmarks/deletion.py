"""The drop in the most probable token's log-probability when each method's top words are replaced by random words."""

import random
import time
from collections import defaultdict

import numpy as np

import corpus
import skerry
from baselines import Baselines
from measure import format_mean_ci, print_table
from word_methods import DEFAULT, Case, create_methods

REPLACED_WORD_COUNTS = (1, 2, 3)
SAMPLE_COUNT = 6  # Replacements come from the prompts' vocabulary, so are independent of `resamples`.
PROMPT_COUNT = 100


def compute_score_drops(
    baselines: Baselines, case: Case, replacements: np.ndarray, rankings: dict[str, np.ndarray]
) -> dict[str, list[float]]:
    top_sets = {
        name: [
            frozenset(np.argsort(-np.asarray(effects), kind="stable")[:count].tolist())
            for count in REPLACED_WORD_COUNTS
        ]
        for name, effects in rankings.items()
    }
    distinct = list({top for sets in top_sets.values() for top in sets})
    replaced = [
        np.where([index in top for index in range(len(case.words))], replacements, case.words) for top in distinct
    ]
    full, *scores = case.compute_scores(baselines, [case.text, *(" ".join(row) for rows in replaced for row in rows)])
    drop_by_set = dict(zip(distinct, full - np.reshape(scores, (-1, SAMPLE_COUNT)).mean(axis=1), strict=True))
    return {name: [drop_by_set[top] for top in sets] for name, sets in top_sets.items()}


def run_benchmark(model: skerry.Model, baselines: Baselines) -> None:
    rng, lines = random.Random(0), corpus.read_lines("prose")[:PROMPT_COUNT]
    vocabulary = [word for line in lines for word in line.split() if word.isalpha()]
    drops, times = defaultdict(list), defaultdict(list)
    for line in lines:
        words = line.split()[: rng.randint(7, 11)]
        case = Case(words, model.predict(" ".join(words)).candidates[0].token_ids[0])
        # Every method is scored with the same replacements.
        replacements = np.array([rng.choices(vocabulary, k=len(words)) for _ in range(SAMPLE_COUNT)])
        rankings = {}
        for name, method in create_methods(model, baselines, case).items():
            start = time.perf_counter()
            rankings |= method()
            times[name].append(time.perf_counter() - start)
        for name, values in compute_score_drops(baselines, case, replacements, rankings).items():
            drops[name].append(values)

    references, rows = (DEFAULT, "Captum ablation", "SHAP"), []
    for name, values in drops.items():
        differences = [format_mean_ci((np.array(values) - drops[other]).mean(axis=1), "+") for other in references]
        mean_s = f"{np.mean(times[name]):.2f}" if name in times else ""
        rows.append([name, format_mean_ci(np.mean(values, axis=1)), *differences, mean_s])
    print(f"\n{len(lines)} prompts")
    print_table(["ranking", "drop", *(f"against {other}" for other in references), "seconds"], rows)
