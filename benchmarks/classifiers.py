"""`make bench-classifiers`: a sentiment model and a reranker, against transformers, SHAP and Captum."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import shap
import torch
from transformers import pipeline

import classifier_cases as cases
import corpus
import skerry
from classifier_support import HEADS, RERANKER, SENTIMENT, LabelOracle, make_log_odds, save_tiny_classifier
from measure import print_environment, print_table, time_call
from peers import run_captum_ablation
from reference import Reference

MODELS = {"DistilBERT": SENTIMENT, "MiniLM": RERANKER}
PLANTED_CASE_COUNT = 20
PLAIN_SUITES = [
    ("DistilBERT, a plot and a verdict", SENTIMENT, cases.iter_planted_verdicts),
    ("MiniLM, a plot and an answer", RERANKER, cases.iter_planted_answers),
]
CONTESTED_SUITES = [
    ("DistilBERT, with two other opinions", SENTIMENT, partial(cases.iter_planted_verdicts, n_opinions=2))
]

load_model = cache(partial(skerry.load, device="cpu"))


def build_options(texts: list[str]) -> corpus.Options:
    return dict(zip(["text", "text_pair"], texts, strict=False))


def benchmark_parity(arguments: argparse.Namespace) -> None:
    """Compare logits with transformers', and islands with those of `explain_function` on the transformers model."""

    def build_row(name: str, checkpoint: str | Path, requests: list[list[str]]) -> list[object]:
        model, oracle = load_model(checkpoint), LabelOracle(checkpoint)
        logit_errors, attribution_errors, n_matching = [], [], 0
        for texts in requests:
            logits = oracle.logits(*texts)
            labels = model.predict(**build_options(texts)).candidates
            logit_errors += [abs(label.logit - logits[label.token_ids[0]]) for label in labels]
            result, top_label = model.explain(**build_options(texts)), int(logits.argmax())
            objective = (
                make_log_odds(top_label) if result.head == "single_label" else partial(np.take, indices=top_label)
            )
            expected = skerry.explain_function(oracle.make_mask_function(texts, objective), len(result.features))
            n_matching += [a.features for a in result.islands] == [b.features for b in expected.islands]
            attribution_errors += [
                abs(a.attribution - b.attribution) for a, b in zip(result.islands, expected.islands, strict=False)
            ]
        return [
            name,
            model.info().head,
            f"{max(logit_errors):.0e}",
            f"{n_matching} of {len(requests)}",
            f"{max(attribution_errors):.0e}",
        ]

    requests = [cases.build_texts(8, index, is_pair=index % 2 == 1) for index in range(4)]
    rows = [build_row(name, checkpoint, requests) for name, checkpoint in MODELS.items()]
    with tempfile.TemporaryDirectory() as directory:
        for family, config in HEADS.items():
            rows.append(
                build_row(f"random {family}", save_tiny_classifier(Path(directory, family), family, **config), requests)
            )
    print_table(["model", "head", "max logit error", "same islands", "max attribution error"], rows)


def create_explainers(checkpoint: str) -> dict[str, Callable[[list[str]], object]]:
    """Return functions that explain a text or a pair. SHAP takes no pair, so it gets both joined by a separator."""
    model = skerry.load(checkpoint, device="cpu", prepare_screen=True)
    classify = pipeline("text-classification", checkpoint, top_k=None, device="cpu")
    tokenizer = classify.tokenizer

    @torch.inference_mode()
    def predict_batch(*texts: list[str]) -> np.ndarray:
        return classify.model(**tokenizer(*map(list, texts), padding=True, return_tensors="pt")).logits[:, -1].numpy()

    def ablate(texts: list[str]) -> object:
        words, n_first = np.array(" ".join(texts).split(), object), len(texts[0].split())

        def score_masks(masks: np.ndarray) -> np.ndarray:
            halves = np.split(np.where(masks, words, "_"), [n_first], axis=1)[: len(texts)]
            return predict_batch(*([" ".join(row) for row in half] for half in halves))

        return run_captum_ablation(score_masks, len(words))

    def wrap_shap(explainer: shap.Explainer) -> Callable[[list[str]], object]:
        return lambda texts: explainer([f" {tokenizer.sep_token} ".join(texts)], silent=True)

    def wrap_skerry(**options: object) -> Callable[[list[str]], object]:
        return lambda texts: model.explain(**build_options(texts), granularity="word", **options)

    # SHAP imports all of transformers 4's models, and one of them uses a decorator that PyTorch no longer has.
    with patch("torch.jit.script", lambda function: function, create=True):
        default_explainer = shap.Explainer(classify)
    return {
        "SHAP, defaults": wrap_shap(default_explainer),
        "SHAP, batched": wrap_shap(shap.Explainer(predict_batch, shap.maskers.Text(tokenizer))),
        "Captum's ablation, batched": ablate,
        "Skerry, single words": wrap_skerry(top_k=0),
        "Skerry, single words, one side": wrap_skerry(top_k=0, sides="in_context"),
        "Skerry, pairs, one side, screen": wrap_skerry(sides="in_context", screen=True),
    }


def benchmark_speed(arguments: argparse.Namespace) -> None:
    """Print each explainer's median time over `arguments.texts` texts, with the calls interleaved."""
    for name, checkpoint in MODELS.items():
        explainers, is_pair = create_explainers(checkpoint), checkpoint == RERANKER
        for explain in explainers.values():  # SHAP compiles its code on the first call.
            explain(["so good"])
        for n_words in (12, 30):
            requests = [cases.build_texts(n_words, index, is_pair) for index in range(arguments.texts)]
            rounds = [[time_call(partial(explain, texts)) for explain in explainers.values()] for texts in requests]
            times = dict(zip(explainers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
            peer_times = list(times.values())[:3]
            rows = [
                [label, f"{seconds:.3g}", *(f"{peer / seconds:.1f}x" for peer in peer_times)]
                for label, seconds in times.items()
            ]
            print_table([f"{name}, {n_words} words", "seconds", "speedup over SHAP", "batched SHAP", "Captum"], rows)


def get_exact_pairs(reference: Reference, options: corpus.Options) -> list[list[int]]:
    """Return the exact path's pairs. They take most of the benchmark's time, so they are cached."""
    explain = partial(reference.model.explain, **options)
    return reference.get_or_compute(["pairs", options], lambda: [pair.features for pair in explain().pairs])


def benchmark_screen(arguments: argparse.Namespace) -> None:
    """Count how often the screen selects the exact pairs. Texts too short to screen are counted separately."""
    rows = []
    for (name, checkpoint), requests in zip(
        MODELS.items(), (cases.build_reviews(), cases.build_searches()), strict=True
    ):
        model, sizes, n_same, n_capped = load_model(checkpoint), [], 0, 0
        reference = Reference(model, arguments.cache)
        for request in requests:
            options = request | {"granularity": "word", "sides": "in_context"}
            if (result := model.explain(**options, screen=True)).screened:
                n_same += [list(pair.features) for pair in result.pairs] == get_exact_pairs(reference, options)
                n_capped += result.capped
                sizes.append(len(result.features))
        rows.append([name, f"{min(sizes)} to {max(sizes)}", f"{len(sizes)} of {len(requests)}", n_same, n_capped])
    print_table(["model", "features", "screened", "the exact pairs", "capped"], rows)


def benchmark_long_texts(suites: list[tuple[str, str, Callable]], arguments: argparse.Namespace) -> None:
    """Count how often a planted phrase contains a word that default options explain, and the strongest such word."""
    rows = []
    for name, checkpoint, iter_cases in suites:
        model, lengths, passes, n_found, n_first = load_model(checkpoint), [], [], 0, 0
        for options, start, end in islice(iter_cases(model), PLANTED_CASE_COUNT):
            result = model.explain(**options)
            ranked = sorted(result.features, key=lambda feature: -feature.in_context)
            n_found += any(start <= feature.start < end for feature in ranked)
            n_first += start <= ranked[0].start < end
            lengths.append(model.predict(options["text"], text_pair=options.get("text_pair")).usage.positions)
            passes.append(result.usage.positions / lengths[-1])
        counts = len(passes), f"{min(lengths)} to {max(lengths)}", n_found, n_first
        rows.append([name, *counts, f"{statistics.mean(passes):.1f}", f"{max(passes):.1f}"])
    print_table(["texts", "cases", "tokens", "has an explained word", "has the strongest", "passes, mean", "max"], rows)


def main() -> None:
    sections = {"parity": benchmark_parity, "speed": benchmark_speed, "screen": benchmark_screen}
    sections |= {
        "long": partial(benchmark_long_texts, PLAIN_SUITES),
        "contested": partial(benchmark_long_texts, CONTESTED_SUITES),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--texts", type=int, default=3, help="number of texts to time at each length")
    parser.add_argument("--cache", type=Path, default=Path("build/references"), help="directory for exact pairs")
    arguments = parser.parse_args()
    print_environment("skerry", "onnxruntime-gpu", "torch", "transformers", "shap", "captum")
    for name in arguments.sections:
        sections[name](arguments)


if __name__ == "__main__":
    main()
