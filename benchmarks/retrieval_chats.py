"""Part of `make bench-retrieval`: the trace of a generated answer, against exact leave-one-out effects."""

import argparse
import random
import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

import corpus
import skerry
from measure import format_mean_ci, print_table
from reference import Case, Reference

ANSWER_TOKENS = 32
MIN_EFFECT = 0.5  # A part is scored only if masking some word lowers its log-probability by more than this.
MAX_PAIRS = 300  # Computed exactly, per model.
_FACT = re.compile(r"\[(\w+)\]")


class TracedPart(NamedTuple):
    """A part of an answer, with its chat."""

    case: Case
    part: skerry.Part
    tokens: list[int]  # Indices into the answer's tokens.

    def find_units(self, pair: skerry.SourcePair) -> list[int]:
        return sorted(self.case.find_unit(self.part.sources[source].start) for source in pair.sources)


class TopSourceScore(NamedTuple):
    effect_ratio: float  # The top source's exact effect / the largest exact effect.
    relative_error: float  # Of the top source's estimated effect.


class Chat:
    """A chat, and the answer that the model generates for it."""

    def __init__(self, reference: Reference, line: str) -> None:
        self.reference, self.messages = reference, corpus.parse_messages(line)
        answer = reference.get_or_compute(["answer", self.messages, ANSWER_TOKENS], self._generate_answer)
        self.case = Case(reference.model, {"messages": self.messages, "target_token_ids": answer})

    def run_trace(self) -> tuple[list[TracedPart], int]:
        """Return the parts that `quick` finds, and the number of positions that it computes."""
        result = self.reference.model.explain(messages=self.messages, max_new_tokens=ANSWER_TOKENS, quick=True)
        assert (result.text, result.target_token_ids) == (self.case.prompt.text, self.case.answer)
        return get_traced_parts(self.case, result), result.usage.positions

    def _generate_answer(self) -> Sequence[int]:
        return self.reference.model.predict(messages=self.messages, max_new_tokens=ANSWER_TOKENS).continuation.token_ids


def get_traced_parts(case: Case, result: skerry.Explanation) -> list[TracedPart]:
    ends = list(accumulate(map(len, result.target_tokens)))
    return [
        TracedPart(case, part, [token for token, end in enumerate(ends) if part.start < end <= part.end])
        for part in result.parts
    ]


def get_position_bound(case: Case) -> int:
    """Return the maximum number of positions that `quick` may compute."""
    return len(case.prompt.tokens) + 40 * len(case.answer) + 200


def score_top_sources(parts: list[TracedPart], exact: np.ndarray) -> list[TopSourceScore]:
    """Score the top source of each part with an exact effect above `MIN_EFFECT`. A part with no source scores 0."""
    scores = []
    for case, part, tokens in parts:
        effects = exact[:, tokens].sum(axis=1)
        if effects.max() > MIN_EFFECT and not part.sources:
            scores.append(TopSourceScore(0, 1))
        elif effects.max() > MIN_EFFECT:
            effect = effects[case.find_unit(part.sources[0].start)]
            scores.append(TopSourceScore(effect / effects.max(), abs(part.sources[0].in_context / effect - 1)))
    return scores


def summarize_scores(scores: list[TopSourceScore]) -> list[object]:
    if len(scores) < 2:
        return [len(scores), "", ""]
    effect_ratios, errors = zip(*scores, strict=True)
    return [len(scores), f"{np.mean(effect_ratios):.3f}", f"{statistics.median(errors):.1%}"]


def compute_pair_values(reference: Reference, parts: list[TracedPart]) -> list[tuple[float, float]]:
    """Return (estimate, exact value) for a sample of the reported pairs."""
    pairs = [(traced, pair) for traced in parts for pair in traced.part.pairs]
    sample = random.Random(0).sample(pairs, min(MAX_PAIRS, len(pairs)))
    inputs = []
    for traced, pair in sample:
        first, second = traced.find_units(pair)
        inputs += map(traced.case.build_input, [[], [first], [second], [first, second]])
    scores, values = reference.compute_log_probs(inputs), []
    for index, (traced, pair) in enumerate(sample):
        unmasked, without_first, without_second, without_both = scores[4 * index : 4 * index + 4]
        interaction = unmasked - without_first - without_second + without_both
        values.append((pair.in_context, interaction[traced.tokens].sum()))
    return values


def compare_with_exact(chats: dict[str, list[Chat]], has_row_per_chat: bool) -> None:
    rows, all_scores, all_pairs, all_utilization = [], [], [], []

    def build_row(
        name: str, scores: list[TopSourceScore], pairs: list[tuple[float, float]], utilization: list[float]
    ) -> list[object]:
        correlation = f"{np.corrcoef(np.transpose(pairs))[0, 1]:.3f}" if len(pairs) > 2 else ""
        max_utilization = f"{max(utilization):.2f}"
        return [name, len(utilization), *summarize_scores(scores), len(pairs) or "", correlation, max_utilization]

    for name, model_chats in chats.items():
        scores, parts, utilization = [], [], []
        for chat in model_chats:
            chat_parts, positions = chat.run_trace()
            chat_scores = score_top_sources(chat_parts, chat.reference.compute_effects(chat.case))
            scores += chat_scores
            parts += chat_parts
            utilization.append(positions / get_position_bound(chat.case))
            if has_row_per_chat:
                rows.append(build_row(f"{len(chat.case.prompt.tokens)} tokens", chat_scores, [], utilization[-1:]))
        pairs = compute_pair_values(model_chats[0].reference, parts)
        lengths = [len(chat.case.prompt.tokens) for chat in model_chats]
        rows.append(build_row(f"{name}, {min(lengths)} to {max(lengths)} tokens", scores, pairs, utilization))
        all_scores += scores
        all_pairs += pairs
        all_utilization += utilization
    header = ["", "chats", "parts", "top source's effect / max", "median error", "pairs", "correlation"]
    print_table([*header, "max positions / bound"], [*rows, build_row("all", all_scores, all_pairs, all_utilization)])
    print(
        f"\nTop source's effect / max, with its 95% CI: {format_mean_ci([score.effect_ratio for score in all_scores])}"
    )


def iter_repeated_fact_chats(reference: Reference, name: str) -> Iterator[tuple[Chat, str]]:
    """Yield (chat, fact). In the file, brackets mark the fact, and `~` is replaced by two to five lines of prose."""
    for index, line in enumerate(corpus.read_lines(name)):
        prose = " ".join(corpus.read_lines("prose")[5 * index :][: 2 + index % 4])
        yield Chat(reference, _FACT.sub(r"\1", line).replace("~", prose)), _FACT.search(line)[1]


def has_redundancy(chat: Chat, fact: str) -> bool:
    """Return whether the first part that repeats `fact` pairs its two occurrences, with a negative `in_context`."""
    fact_units = [
        index for index, unit in enumerate(chat.case.units) if chat.case.prompt.text[unit.start : unit.end] == fact
    ]
    assert len(fact_units) == 2
    repeating = next(traced for traced in chat.run_trace()[0] if traced.part.text.strip() == fact)
    return any(pair.in_context < 0 and repeating.find_units(pair) == fact_units for pair in repeating.part.pairs)


def run_benchmark(arguments: argparse.Namespace) -> None:
    prefix = "tuning-" if arguments.tuning else ""
    files = {corpus.SMOL: prefix + "answers"} | ({} if arguments.tuning else {corpus.SMOL_360M: "answers-360m"})
    references = {name: Reference(skerry.load(name, threads=arguments.threads), arguments.cache) for name in files}
    chats = {
        name.split("/")[1]: [Chat(references[name], line) for line in corpus.read_lines(file)]
        for name, file in files.items()
    }
    repeated_fact_chats = list(iter_repeated_fact_chats(references[corpus.SMOL], prefix + "twice"))
    if arguments.references:
        for model_chats in chats.values():
            for chat in model_chats:
                chat.reference.compute_effects(chat.case)
                print(f"{len(chat.case.prompt.tokens)} tokens, {len(chat.case.units)} words: done", flush=True)
        return
    compare_with_exact(chats, has_row_per_chat=arguments.tuning)
    redundancy_count = sum(has_redundancy(chat, fact) for chat, fact in repeated_fact_chats)
    print(f"A fact that is stated twice is a redundancy in {redundancy_count} of {len(repeated_fact_chats)} chats.")
