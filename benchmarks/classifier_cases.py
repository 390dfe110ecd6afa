"""The classifier benchmark's requests. A model generated them for this project, and none was used for tuning."""

import random
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import corpus
from skerry import Candidate
from skerry.explainer.local import LocalModel

REVIEW_TOKENS = 400
_MIN_LOGIT_GAIN = 3  # A planted answer must raise the reranker's logit by more than this.


class PlantedCase(NamedTuple):
    options: corpus.Options
    start: int  # Offsets of the planted phrase in the result's text.
    end: int


def build_reviews() -> list[corpus.Options]:
    """Return 50 texts of two opinions each, which often disagree."""
    lines = corpus.read_lines("reviews")
    return [{"text": f"{line} {lines[index - 7]}"} for index, line in enumerate(lines)]


def build_searches() -> list[corpus.Options]:
    """Return 150 pairs: each query with its relevant passage, one on the same topic, and one on another topic."""
    pairs = [line.split(" | ") for line in corpus.read_lines("searches")]
    index_pairs = [(index, other) for index in range(len(pairs)) for other in (index, index ^ 1, index - 9)]
    return [{"text": pairs[index][0], "text_pair": pairs[other][1]} for index, other in index_pairs]


def build_texts(n_words: int, sample_index: int, is_pair: bool) -> list[str]:
    """Return one text, or a pair if `is_pair`, with `n_words` words in total and no punctuation."""

    def split_words(lines: list[str]) -> list[str]:
        return "".join(char for char in " ".join(lines[5 * sample_index :]) if char.isalnum() or char == " ").split()

    if not is_pair:
        return [" ".join(split_words(corpus.read_lines("reviews"))[:n_words])]
    queries, passages = zip(*(line.split(" | ") for line in corpus.read_lines("searches")), strict=True)
    query = queries[5 * sample_index]
    return [query, " ".join(split_words(list(passages))[: n_words - len(query.split())])]


def iter_planted_verdicts(model: LocalModel, n_opinions: int = 0) -> Iterator[PlantedCase]:
    """Yield plot summaries with `n_opinions` opinions, and a verdict at a random position that changes the label."""
    for seed in count():
        rng = random.Random(seed)
        verdict = rng.choice(corpus.read_lines("verdicts"))
        before, after = _build_context(model, rng, verdict, rng.sample(corpus.read_lines("reviews")[:20], n_opinions))
        text = f"{before} {verdict} {after}"
        if _predict_top_label(model, text=text).text != _predict_top_label(model, text=f"{before} {after}").text:
            yield PlantedCase({"text": text}, len(before) + 1, len(text) - len(after) - 1)


def iter_planted_answers(model: LocalModel) -> Iterator[PlantedCase]:
    """Yield reranker pairs: a frozen query, and a plot summary with the query's answer at a random position."""
    for seed, line in enumerate(corpus.read_lines("searches")):
        query, answer = line.split(" | ")
        before, after = _build_context(model, random.Random(seed), f"{query} {answer}", [])
        options = {"text": query, "text_pair": f"{before} {answer} {after}"}
        if (
            _predict_top_label(model, **options).logit
            > _predict_top_label(model, text=query, text_pair=f"{before} {after}").logit + _MIN_LOGIT_GAIN
        ):
            start = len(query) + len(before) + 2
            yield PlantedCase(options | {"frozen": [(0, 0, len(query))]}, start, start + len(answer))


def _build_context(model: LocalModel, rng: random.Random, phrase: str, opinions: list[str]) -> tuple[str, str]:
    """Return the text before and after `phrase`. The three total about `REVIEW_TOKENS` tokens."""
    sentences, plot = list(opinions), rng.sample(corpus.read_lines("plots"), len(corpus.read_lines("plots")))
    while len(corpus.encode_text(model, " ".join([phrase, *sentences]))) < REVIEW_TOKENS - 6:
        sentences.insert(rng.randint(0, len(sentences)), plot.pop())
    split_index = rng.randint(1, len(sentences) - 1)
    return " ".join(sentences[:split_index]), " ".join(sentences[split_index:])


def _predict_top_label(model: LocalModel, **options: str) -> Candidate:
    return model.predict(**options).candidates[0]
