"""Retrieval prompts from templates: facts among filler prose, then a question that one of them answers.

A prompt is kept only if the model gives the answer, and gives another once the source word alone is changed.
"""

import random
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import corpus
from reference import Reference
from skerry.explainer.local import LocalModel

NAMES = ["Alice", "Brian", "Carol", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jacob", "Laura", "Oscar"]
BUILDINGS = ["cellar", "garage", "attic", "library", "workshop", "greenhouse", "chapel", "stable"]
ANIMALS = ["tiger", "rabbit", "falcon", "dolphin", "beetle", "salmon", "spider", "donkey"]
LANGUAGES = {"France": "French", "Germany": "German", "Italy": "Italian", "Japan": "Japanese", "Poland": "Polish"}
COUNTRIES = {"Paris": "France", "Berlin": "Germany", "Rome": "Italy", "Tokyo": "Japan", "Madrid": "Spain"}


class Template(NamedTuple):
    fact: str
    question: str
    keys: list[str]
    answers: dict[str, str]  # By source word.


COPY_TEMPLATES = [
    Template("The key to the {} is kept by {}.", "The key to the {} is kept by", BUILDINGS, {n: n for n in NAMES}),
    Template("{}'s password is {}.", "To log in, {} types the password", NAMES, {a: a for a in ANIMALS}),
]
INFERENCE_TEMPLATES = [
    Template("{} was born and raised in {}.", "{}'s native language is", NAMES, LANGUAGES),
    Template("{} lives in {}.", "The country where {} lives is called", NAMES, COUNTRIES),
]


class Needle(NamedTuple):
    options: corpus.Options
    start: int  # Offsets of the passages, in code points.
    end: int
    sources: list[int]  # Start offsets of the source word.
    is_copied: bool  # The answer is the source word itself.


def get_prompt_lengths(n_prompts: int) -> list[int]:
    """Return lengths from 150 to 1,000 tokens, half of them at most 250."""
    return [round(150 + 850 * (rank / (n_prompts - 1)) ** 3) for rank in range(n_prompts)]


def get_cached_needles(reference: Reference, n_prompts: int, seed: int, is_repeated: bool = False) -> list[Needle]:
    """Return the prompts for `seed`. They are cached because most attempts fail, so generating them takes minutes."""
    sizes = get_prompt_lengths(n_prompts)
    cache_key = ["needles", sizes, seed, is_repeated, COPY_TEMPLATES, INFERENCE_TEMPLATES, corpus.read_lines("prose")]
    return [
        Needle(*row)
        for row in reference.get_or_compute(
            cache_key, lambda: list(generate_needles(reference.model, sizes, seed, is_repeated))
        )
    ]


def generate_needles(model: LocalModel, sizes: list[int], seed: int, is_repeated: bool = False) -> Iterator[Needle]:
    """Yield a prompt for each size. `is_repeated` states a copied fact twice; otherwise half are inferences."""
    rng = random.Random(seed)
    for index, size in enumerate(sizes):
        templates = COPY_TEMPLATES if is_repeated or index % 2 else INFERENCE_TEMPLATES
        attempts = (_try_build_needle(model, rng.choice(templates), size, is_repeated, rng) for _ in count())
        yield next(needle for needle in attempts if needle)


def _try_build_needle(
    model: LocalModel, template: Template, size: int, is_repeated: bool, rng: random.Random
) -> Needle | None:
    key, *other_keys = rng.sample(template.keys, 3)
    source, swapped, *distractors = rng.sample(list(template.answers), 4)
    facts = [template.fact.format(key, "\0")] * (2 if is_repeated else 1)
    facts += map(template.fact.format, other_keys, distractors, strict=True)
    question = template.question.format(key)

    def build_request(passages: list[str]) -> tuple[corpus.Options, int]:
        """Return the request options and the start offset of the passages."""
        if model.info().model == corpus.SMOL:
            return corpus.build_chat_request(" ".join(passages), question), len(corpus.CHAT_START)
        return {"text": " ".join(passages) + "\n" + question}, 0

    def count_tokens(passages: list[str]) -> int:
        return len(model.backend.tokenizer.encode_prompt(build_request(passages)[0]["text"], True)[0])

    passages, filler = facts, rng.sample(corpus.read_lines("prose"), 60)
    while count_tokens(passages) < min(size, 970):
        passages = [*passages, filler.pop()]
    rng.shuffle(passages)

    for word in (swapped, source):
        options, start = build_request([passage.replace("\0", word) for passage in passages])
        top_candidate = model.predict(options["text"], special_tokens=True, max_candidates=1).candidates[0]
        if top_candidate.text != " " + template.answers[word]:
            return None
    *before, _ = " ".join(passages).split("\0")
    sources = [start + len(source.join(before[: index + 1])) for index in range(len(before))]
    end = start + len(" ".join(passages).replace("\0", source))
    return Needle(options, start, end, sources, template in COPY_TEMPLATES)
