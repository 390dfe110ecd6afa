"""Part of `make bench-retrieval`: accuracy in finding the sentence and words of a human-annotated answer."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

import corpus
import skerry
import xquad
from measure import format_mean_ci, print_table
from reference import Case, Input, Reference
from torch_attribution import TorchAttributor, fit_lasso, sample_ablations

REMOVED_SENTENCE_COUNTS = (1, 3)

Rankings = dict[str, list[list[int]]]  # For each method and question, units in descending order of effect.


class QuestionCase:
    """A question, split into sentences or words."""

    def __init__(self, reference: Reference, question: xquad.Question, granularity: str) -> None:
        self.request = question.build_request(granularity)
        self.masked_case, self.deleted_case = (
            Case(reference.model, self.request | {"delete": delete}) for delete in (False, True)
        )
        start = self.masked_case.prompt.text.index(question.passages) + question.start
        end = start + len(question.answer)
        in_answer = [
            index for index, unit in enumerate(self.masked_case.units) if unit.start < end and start < unit.end
        ]
        self.gold_units = in_answer[:1] if granularity == "sentence" else in_answer


class Outcome(NamedTuple):
    n_paragraphs: int
    is_short: bool
    is_hit: bool
    drops: Sequence[float]


def sum_log_probs(reference: Reference, groups: Sequence[Sequence[Input]]) -> list[np.ndarray]:
    """Return the answers' total log-probabilities for each group of inputs, computed in one prefix tree."""
    sums = np.array([log_probs.sum() for log_probs in reference.compute_log_probs(list(chain(*groups)))])
    return np.split(sums, np.cumsum([len(group) for group in groups[:-1]]))


def rank_descending(effects: Sequence[float]) -> list[int]:
    return np.argsort(-np.asarray(effects), kind="stable").tolist()


def rank_by_ablation(reference: Reference, questions: list[QuestionCase]) -> Rankings:
    leave_one_out_scores = sum_log_probs(
        reference, [question.masked_case.build_leave_one_out_inputs() for question in questions]
    )
    ablated = sum_log_probs(reference, [sample_ablations(question.deleted_case) for question in questions])
    fits = map(fit_lasso, [question.deleted_case for question in questions], ablated, strict=True)
    return {
        "leave-one-out": [rank_descending(scores[0] - scores[1:]) for scores in leave_one_out_scores],
        "ContextCite's method": list(map(rank_descending, fits)),
    }


def rank_by_single_pass(reference: Reference, attributor: TorchAttributor, questions: list[QuestionCase]) -> Rankings:
    def rank_units(method: Callable[[Input], np.ndarray], case: Case) -> list[int]:
        by_token = reference.get_or_compute(
            [method.__name__, case.build_input()], lambda: method(case.build_input()).tolist()
        )
        return rank_descending([sum(by_token[unit.token_start : unit.token_end]) for unit in case.units])

    methods = {
        "gradient × input": attributor.compute_gradient_times_input,
        "attention alone": attributor.compute_attention,
    }
    return {
        name: [rank_units(method, question.masked_case) for question in questions] for name, method in methods.items()
    }


def rank_by_trace(model: skerry.Model, questions: list[QuestionCase]) -> Rankings:
    def rank_units(question: QuestionCase) -> list[int]:
        result = model.explain(**question.request, quick=True)
        assert (result.text, result.target_token_ids) == (question.masked_case.prompt.text, question.masked_case.answer)
        return [question.masked_case.find_unit(source.start) for source in result.sources()]

    return {"Skerry, `quick`": list(map(rank_units, questions))}


def compute_score_drops(
    reference: Reference, questions: list[QuestionCase], rankings: list[list[int]]
) -> list[np.ndarray]:
    """Return the drop in each answer's log-probability when the top-ranked sentences are removed."""
    groups = [
        [question.deleted_case.build_input(ranking[:count]) for count in (0, *REMOVED_SENTENCE_COUNTS)]
        for question, ranking in zip(questions, rankings, strict=True)
    ]
    return [scores[0] - scores[1:] for scores in sum_log_probs(reference, groups)]


def format_hit_count(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(outcome.is_hit for outcome in outcomes)} of {len(outcomes)}" if outcomes else ""


def print_report(by_sentence: dict[str, list[Outcome]], by_word: dict[str, list[Outcome]]) -> None:
    sizes, rows = sorted({outcome.n_paragraphs for outcome in by_sentence["leave-one-out"]}), []
    for name, outcomes in by_sentence.items():
        by_size = [
            format_hit_count([outcome for outcome in outcomes if outcome.n_paragraphs == size]) for size in sizes
        ]
        by_top = np.transpose([outcome.drops for outcome in outcomes])
        rows.append([name, format_hit_count(outcomes), *by_size, *map(format_mean_ci, by_top)])
    header = ["by sentence", "top-1 is the gold sentence", *(f"{size} paragraphs" for size in sizes)]
    print_table([*header, *(f"drop without the top {count}" for count in REMOVED_SENTENCE_COUNTS)], rows)

    rows = [
        [
            name,
            format_hit_count([outcome for outcome in word_outcomes if outcome.is_short]),
            format_hit_count(word_outcomes),
        ]
        for name, word_outcomes in by_word.items()
    ]
    print_table(["by word", "top-1 is in the answer, short prompts", "all prompts evaluated"], rows)


def run_benchmark(arguments: argparse.Namespace) -> None:
    if not arguments.xquad:
        print("\nXQuAD is skipped: set XQUAD= to its directory.")
        return
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    reference = Reference(skerry.load(corpus.SMOL, threads=arguments.threads), arguments.cache)
    attributor = TorchAttributor(corpus.SMOL)
    outcomes = {"sentence": defaultdict(list), "word": defaultdict(list)}
    for index, context in enumerate(xquad.load_contexts(arguments.xquad)):
        is_short = index < xquad.SHORT_CONTEXTS
        for granularity, by_method in outcomes.items():
            questions = list(map(partial(QuestionCase, reference, granularity=granularity), context.questions))
            rankings = {} if arguments.references else rank_by_trace(reference.model, questions)
            if granularity == "sentence" or is_short:
                rankings |= rank_by_ablation(reference, questions)
            rankings |= rank_by_single_pass(reference, attributor, questions)
            for name, method_rankings in rankings.items():
                drops = [()] * len(method_rankings)
                if granularity == "sentence":
                    drops = compute_score_drops(reference, questions, method_rankings)
                for question, ranking, drop in zip(questions, method_rankings, drops, strict=True):
                    is_hit = bool(ranking) and ranking[0] in question.gold_units
                    by_method[name].append(Outcome(context.n_paragraphs, is_short, is_hit, drop))
        print(
            f"{context.n_paragraphs} paragraphs, {len(questions[0].masked_case.prompt.tokens)} tokens: done", flush=True
        )
    print_report(outcomes["sentence"], outcomes["word"])
