"""Questions over several paragraphs of XQuAD (Artetxe, Ruder and Yogatama, 2019), with human-annotated answers.

The directory has `articles.jsonl`. Each line has an article's `paragraphs`, each with its `text` and `questions`, and a
question has `question`, `answer` and the answer's `start` in the paragraph. Paragraphs are chosen by length alone.
"""

import json
import random
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import corpus

INSTRUCTION = "Answer with a few words from the passages."
SHORT_CONTEXTS = 3  # Exact word-level leave-one-out runs only on this many first contexts.

Paragraph = dict[str, Any]


class Question(NamedTuple):
    passages: str
    text: str
    answer: str
    start: int  # Offset of the answer in `passages`.

    def build_request(self, granularity: str) -> corpus.Options:
        """Freeze all but the passages. The question comes last, so the questions of a context share a prefix."""
        content = f"{self.passages}\n\nQuestion: {self.text}"
        return {
            "messages": [
                {"role": "system", "content": INSTRUCTION, "frozen": True},
                {"role": "user", "content": content},
            ],
            "frozen": [(1, len(self.passages), len(content))],
            "target": self.answer,
            "granularity": granularity,
        }


class Context(NamedTuple):
    n_paragraphs: int
    questions: list[Question]


def load_contexts(directory: Path) -> list[Context]:
    """Load 100 distinct questions: 70 over 3 paragraphs of an article, 20 over 5, 5 over 10, 5 over 20."""
    lines = (directory / "articles.jsonl").read_text("utf-8").splitlines()
    articles = [json.loads(line)["paragraphs"] for line in lines]
    rng, used_questions = random.Random(0), set()

    def build_context(paragraphs: list[Paragraph], n_questions: int) -> Context:
        paragraphs = rng.sample(paragraphs, len(paragraphs))
        passages = "\n\n".join(paragraph["text"] for paragraph in paragraphs)
        starts = accumulate((len(paragraph["text"]) + 2 for paragraph in paragraphs), initial=0)
        questions = [
            Question(passages, entry["question"].strip(), entry["answer"], start + entry["start"])
            for paragraph, start in zip(paragraphs, starts, strict=False)
            for entry in paragraph["questions"]
        ]
        chosen = rng.sample([question for question in questions if question.text not in used_questions], n_questions)
        used_questions.update(question.text for question in chosen)
        return Context(len(paragraphs), chosen)

    by_three = sorted(articles, key=lambda article: _count_characters(_select_shortest(article, 3)))
    by_five = sorted(by_three[7:], key=_count_characters)
    all_paragraphs = [paragraph for article in articles for paragraph in article]
    return [
        *(build_context(_select_shortest(article, 3), 10) for article in by_three[:7]),
        *(build_context(article, 10) for article in by_five[:2]),
        *(build_context(_select_shortest(all_paragraphs, count), 5) for count in (10, 20)),
    ]


def _select_shortest(paragraphs: list[Paragraph], count: int) -> list[Paragraph]:
    return sorted(paragraphs, key=lambda paragraph: len(paragraph["text"]))[:count]


def _count_characters(paragraphs: list[Paragraph]) -> int:
    return sum(len(paragraph["text"]) for paragraph in paragraphs)
