"""Do the methods find a pair of words that is known to interact?

Prompts come from templates, and one is kept only if the model really shows the interaction: with other real words in
the pair's two slots, the second difference of the score is at least one nat. This filter uses no masking.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

import peers
import skerry
from baselines import Baselines
from measure import format_mean_ci, print_table, time_call
from needles import ANIMALS, BUILDINGS, NAMES
from word_methods import DEFAULT, Case

CASES_PER_TASK = 30
MIN_INTERACTION = 1.0
SETTINGS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "Skerry, `...`": {"baseline": "..."},
    "Skerry, end-of-text": {"baseline": "<|endoftext|>"},
    "Skerry, `resamples=3`": {"resamples": 3},
}
SUBJECTS = ["film", "food", "hotel", "book", "show", "game", "meal", "trip", "room", "play", "talk", "party", "coffee"]
ATHLETES = [
    ("Michael", "Jordan", "basketball"),
    ("Tiger", "Woods", "golf"),
    ("Tom", "Brady", "football"),
    ("Roger", "Federer", "tennis"),
    ("Babe", "Ruth", "baseball"),
    ("Wayne", "Gretzky", "hockey"),
    ("Larry", "Bird", "basketball"),
    ("Mike", "Trout", "baseball"),
    ("Andy", "Murray", "tennis"),
    ("Stephen", "Curry", "basketball"),
]


class PairTemplate(NamedTuple):
    template: str  # Has a {} slot for each word of the pair.
    pair: tuple[str, str]
    alternatives: tuple[str, str]  # Other real words for the two slots.
    target: str
    contrast: str


def sample_indirect_object(rng: random.Random) -> PairTemplate:
    receiver, giver, *alternatives = rng.sample(NAMES, 4)
    both = rng.choice([f"{receiver} and {{}}", f"{{}} and {receiver}"])
    template = f"{rng.choice(['When', 'After'])} {both} {rng.choice(['met,', 'arrived,', 'talked,'])} {{}} gave it to"
    return PairTemplate(template, (giver, giver), (alternatives[0], alternatives[1]), receiver, giver)


def sample_induction(rng: random.Random) -> PairTemplate:
    first, second, third, *alternatives = rng.sample(ANIMALS + BUILDINGS, 5)
    return PairTemplate(
        f"Repeat: {{}} {second} and {third} again. Repeat: {{}}", (first, first), (*alternatives,), second, third
    )


def sample_negation(rng: random.Random) -> PairTemplate:
    thing, adverb = rng.choice(SUBJECTS), rng.choice(["very", "really"])
    word, other = rng.choice(["bad", "terrible", "awful"]), rng.choice(["good", "great", "nice"])
    return PairTemplate(f"The {thing} was {{}} {{}} and I felt", ("not", word), (adverb, other), "good", "bad")


def sample_names(rng: random.Random) -> PairTemplate:
    first, last, sport = rng.choice(ATHLETES)
    opening = rng.choice(["Everyone knows that", "We heard that", "They say", "Of course", "I read that", "In fact"])
    alternatives = rng.choice(NAMES), rng.choice(["Smith", "Taylor", "Evans"])
    return PairTemplate(f"{opening} {{}} {{}} plays the sport of", (first, last), alternatives, sport, "chess")


def sample_binding(rng: random.Random) -> PairTemplate:
    (owner, distractor), (animal, distractor_animal, *alternatives) = rng.sample(NAMES, 2), rng.sample(ANIMALS, 4)
    facts = rng.sample(["The {} is " + owner + "'s.", f"The {distractor_animal} is {distractor}'s."], 2)
    return PairTemplate(" ".join(facts) + " The {} is", (animal, animal), (*alternatives,), owner, distractor)


TASKS = {
    "indirect object": sample_indirect_object,
    "induction": sample_induction,
    "negation": sample_negation,
    "names": sample_names,
    "binding": sample_binding,
}


def iter_cases(baselines: Baselines, task: str) -> Iterator[tuple[Case, tuple[int, ...]]]:
    rng, seen = random.Random(0), set()
    for sample in (TASKS[task](rng) for _ in range(40 * CASES_PER_TASK)):
        text = sample.template.format(*sample.pair)
        target, contrast = (baselines.tokenizer.encode(" " + word)[0] for word in (sample.target, sample.contrast))
        if text in seen or target == contrast:
            continue
        seen.add(text)
        case = Case(text.split(), target, contrast)
        first_words, second_words = zip(sample.pair, sample.alternatives, strict=True)
        scores = case.compute_scores(
            baselines, [sample.template.format(a, b) for a in first_words for b in second_words]
        )
        if scores @ [1, -1, -1, 1] >= MIN_INTERACTION:
            yield case, tuple(index for index, word in enumerate(sample.template.split()) if word == "{}")


def rank_pairs(model: skerry.Model, baselines: Baselines, case: Case) -> tuple[dict[str, list[tuple[int, ...]]], float]:
    """Return each method's three strongest pairs, and the ratio of shapiq's time to that of Skerry's defaults."""
    pairs_by_method, times = {}, {}
    for name, options in [*SETTINGS.items(), ("Skerry, last word frozen", {"features": case.spans[:-1]})]:
        result = case.explain(model, top_k=3, **options)
        pairs_by_method[name], times[name] = [pair.features for pair in result.pairs], result.usage.compute_ms / 1e3

    game, n_words = case.create_game(baselines), len(case.words)
    calibration_masks = np.random.default_rng(0).random((16, n_words)) < 0.5
    budget = round(len(calibration_masks) * times[DEFAULT] / time_call(lambda: game(calibration_masks)))
    start = time.perf_counter()
    pairs_by_method["shapiq, in the default's time"] = peers.rank_shapiq_pairs(game, n_words, budget)[:3]
    return pairs_by_method, (time.perf_counter() - start) / times[DEFAULT]


def run_benchmark(model: skerry.Model, baselines: Baselines) -> None:
    top_one, top_three, time_ratios = defaultdict(list), defaultdict(dict), []
    for task in TASKS:
        for case, pair in islice(iter_cases(baselines, task), CASES_PER_TASK):
            pairs_by_method, time_ratio = rank_pairs(model, baselines, case)
            time_ratios.append(time_ratio)
            for name, pairs in pairs_by_method.items():
                if name != "Skerry, last word frozen" or pair[1] < len(case.words) - 1:
                    top_one[name].append(pairs[:1] == [pair])
                    top_three[name].setdefault(task, []).append(pair in pairs)
    rows = []
    for name, by_task in top_three.items():
        task_means = [f"{np.mean(by_task[task]):.2f}" if task in by_task else "" for task in TASKS]
        top_three_ci = format_mean_ci(np.concatenate([*by_task.values()]))
        rows.append([name, len(top_one[name]), format_mean_ci(top_one[name]), top_three_ci, *task_means])
    print(f"\nshapiq took {statistics.median(time_ratios):.2f} of the default's time")
    print_table(["method", "prompts", "first", "in the top three", *TASKS], rows)
