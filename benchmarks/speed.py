"""`make bench`: Skerry against the baselines, the FLOP lower bound ("floor") and other libraries, on GPT-2 small."""

import argparse
import json
import statistics
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import chat
import corpus
import peers
import skerry
from baselines import (
    Baselines,
    apply_masks,
    compute_log_probs,
    count_matmul_flop,
    create_flop_rate_meter,
    estimate_detection_seconds,
    has_bfloat16,
)
from measure import measure_peak_mb, print_environment, print_table, time_call, time_medians
from skerry.engine.runtime import onnxruntime
from skerry.explainer.local import LocalModel

SECTIONS = ("exact", "screen", "chats", "features", "generation")
# The number of prompts of each length. The exact path's time does not depend on the text, so it needs fewer.
EXACT_PROMPTS = {12: 9, 32: 3, 64: 1, 128: 0}
SCREENED_PROMPTS = {32: 7, 64: 5}
SCREENED_CHATS = 7
BASELINE_NAMES = ("wrapper", "plain ORT", "bf16")
SAMPLE_POSITIONS = 20_000
FIRST_SENTENCE = 60  # Index of the corpus sentence at which the prompts start.
EXPLAIN_SCRIPT = "import json, sys, skerry; skerry.load('gpt2').explain(**json.loads(sys.argv[1]))"


def build_request(model: LocalModel, n_tokens: int, index: int = 0) -> dict[str, Any]:
    """Build Explain options for a prompt of `n_tokens`. Each `index` selects a different text."""
    skip = FIRST_SENTENCE + 7 * index
    tokens = corpus.encode_text(model, corpus.build_prose(model, n_tokens + 1, skip))
    return {"text": corpus.build_prose(model, n_tokens, skip), "target_token_ids": tokens[-1:], "granularity": "token"}


def estimate_exact_seconds(model: LocalModel, options: dict[str, Any]) -> float:
    """Extrapolate the exact path's time from its first `SAMPLE_POSITIONS` positions."""
    cancel, scale_factors = threading.Event(), []

    def on_progress(done: int, total: int) -> None:
        scale_factors.append(total / done)
        if done >= SAMPLE_POSITIONS:
            cancel.set()

    start = time.perf_counter()
    with suppress(skerry.Cancelled):
        model.explain(**options, progress=on_progress, cancel=cancel)
    return (time.perf_counter() - start) * scale_factors[-1]


@cache
def create_baseline_timer(baselines: Baselines) -> Callable[[Sequence[int]], dict[str, float]]:
    """Return a function that times each baseline on all masks of a prompt's tokens, without prefix sharing."""
    forwards = {"wrapper": (baselines.forward_all_logits, [20]), "plain ORT": (baselines.export_onnx_forward(), [20])}
    if has_bfloat16():
        forwards["bf16"] = baselines.load_bfloat16(), [20, 64]
    return lambda tokens: {
        name: min(estimate_detection_seconds(forward, tokens, len(tokens), size) for size in batch_sizes)
        for name, (forward, batch_sizes) in forwards.items()
    }


def print_times(by_size: dict[int, dict[str, float]], ratios: Sequence[tuple[str, str]]) -> None:
    header, columns = [f"{size} tokens" for size in by_size], list(by_size.values())
    rows = [[name, *(f"{times[name]:.3g}" if name in times else "" for times in columns)] for name in columns[0]]
    print_table(["seconds", *header], rows)
    ratios = [(a, b) for a, b in ratios if a in columns[0]]
    print_table(
        ["ratio", *header], [[f"{a} / {b}", *(f"{times[a] / times[b]:.2f}" for times in columns)] for a, b in ratios]
    )


def benchmark_exact(model: LocalModel, baselines: Baselines) -> None:
    time_baselines, measure_rate = create_baseline_timer(baselines), create_flop_rate_meter()
    by_size, rates = {}, []
    for size, n_prompts in EXACT_PROMPTS.items():
        options = build_request(model, size)
        tokens, (target,) = corpus.encode_text(model, options["text"]), options["target_token_ids"]
        flops, exact = [measure_rate()], []
        for index in range(n_prompts):  # Interleaved, so that noise affects both equally.
            exact.append(time_call(partial(model.explain, **build_request(model, size, index))))
            flops.append(measure_rate())
        rates.append(f"{statistics.median(flops) / 1e9:.0f}")
        by_size[size] = times = {
            "Skerry": statistics.median(exact) if exact else estimate_exact_seconds(model, options),
            "floor": count_matmul_flop(size) / statistics.median(flops),
            **time_baselines(tokens),
        }

        def score_masks(masks: Any, tokens: Any = tokens, target: int = target) -> Any:
            return compute_log_probs(baselines.float32, apply_masks(tokens, masks), target, 64)

        if size <= 32:
            times["Captum Shapley sampling"] = time_call(partial(peers.run_captum_shapley, score_masks, size))
            times["SHAP text explainer"] = time_call(partial(peers.run_shap_tokens, baselines, options["text"], target))
            times["shapiq pairs"] = time_call(partial(peers.run_shapiq_pairs, score_masks, size))
    print_times(by_size, [("Skerry", "floor"), *((name, "Skerry") for name in BASELINE_NAMES)])
    print(f"\nThe floor's rate: {', '.join(rates)} GFLOP/s. The baselines are timed on a sample of their batches.")


def benchmark_screen(model: LocalModel, baselines: Baselines) -> None:
    time_baselines, by_size = create_baseline_timer(baselines), {}
    for size, n_prompts in SCREENED_PROMPTS.items():
        skerry_times = defaultdict(list)
        for index in range(n_prompts):
            explain = partial(model.explain, **build_request(model, size, index))
            if index < EXACT_PROMPTS[size]:
                skerry_times["exact"].append(time_call(explain))
            skerry_times["screen"].append(time_call(partial(explain, screen=True)))
            skerry_times["screen, one side"].append(time_call(partial(explain, screen=True, sides="in_context")))
        print(size, "tokens:", {name: np.round(times, 2).tolist() for name, times in skerry_times.items()}, flush=True)
        baseline_times = time_baselines(corpus.encode_text(model, build_request(model, size)["text"]))
        by_size[size] = {name: statistics.median(times) for name, times in skerry_times.items()} | baseline_times
        # One side has half of the masks, and plain batches take the same time for each.
        by_size[size]["the fastest peer, one side"] = min(baseline_times.values()) / 2
    ratios = [(other, name) for name in ("screen", "screen, one side") for other in ("exact", *BASELINE_NAMES)]
    print_times(by_size, [*ratios, ("the fastest peer, one side", "screen, one side")])


def benchmark_screened_chats() -> None:
    """Print the ratio of screen time to exact time on the same sides, for `messages` on SmolLM2."""
    model, rows = skerry.load(corpus.SMOL, prepare_screen=True), []
    for ending, has_prefill in [("a prefill", True), ("the user", False)]:
        chats = list(corpus.iter_chat_cases("chats", has_prefill))[:SCREENED_CHATS]
        for sides in ("in_context", "both"):
            calls = [partial(model.explain, **options, sides=sides) for options in chats]
            ratios = sorted(time_call(partial(call, screen=True)) / time_call(call) for call in calls)
            rows.append(
                [ending, sides, *(f"{ratio:.2f}" for ratio in (statistics.median(ratios), ratios[0], ratios[-1]))]
            )
    print_table(["chats that end with", "sides", "screen / exact, median", "min", "max"], rows)


def measure_overhead_fraction(model: LocalModel, options: dict[str, Any]) -> float:
    """Return the fraction of Explain's time that is spent outside onnxruntime."""
    session_times = []

    def wrap_timed(method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments)
            session_times.append(time.perf_counter() - start)
            return result

        return call

    session = onnxruntime.InferenceSession
    with patch.multiple(
        session, run=wrap_timed(session.run), run_with_iobinding=wrap_timed(session.run_with_iobinding)
    ):
        total = time_call(lambda: [model.explain(**options) for _ in range(3)])
    return 1 - sum(session_times) / total


def benchmark_features(model: LocalModel, baselines: Baselines) -> None:
    short, medium, rows = build_request(model, 12), build_request(model, 32), []
    explain = model.explain
    rows.append(["time outside onnxruntime, 12 tokens", f"{measure_overhead_fraction(model, short):.1%}"])

    def predict_with_transformers() -> None:
        tokens = torch.tensor([baselines.tokenizer.encode(short["text"])])
        baselines.tokenizer.batch_decode(baselines.float32(tokens).log_softmax(1).topk(20).indices.T)

    skerry_s, baseline_s = (
        time_medians(100, call)[0] for call in (partial(model.predict, short["text"]), predict_with_transformers)
    )
    rows.append(["predict, 12 tokens", f"{skerry_s * 1e3:.1f} ms, {baseline_s / skerry_s:.2f}x transformers float32"])

    plain_s, contrast_s = time_medians(15, partial(explain, **short), partial(explain, **short, contrast=" banana"))
    rows.append(["a one-token contrast adds", f"{contrast_s / plain_s - 1:+.1%}"])
    rows.append(["masks with top_k=0, 12 tokens", explain(**short, top_k=0).usage.masks])

    prefix = corpus.build_prose(model, 500)
    prefixed_text = prefix + " and then the old man walked slowly back to the"
    (skerry_s,) = time_medians(3, partial(explain, prefixed_text, frozen=[(0, len(prefix))], target=" house"))
    baseline_s = estimate_detection_seconds(baselines.forward_all_logits, corpus.encode_text(model, prefixed_text), 10)
    rows.append(["10 words behind 500 frozen tokens", f"{skerry_s:.2f} s, {baseline_s / skerry_s:.0f}x the wrapper"])

    long_text = corpus.build_prose(model, 1000)
    skerry_s, medium_s = time_medians(2, partial(explain, long_text), partial(explain, **medium))
    rows.append(["1,000 tokens, default options", f"{skerry_s:.1f} s, {skerry_s / medium_s:.2f}x 32 tokens"])

    def expect_rejection(**options: Any) -> None:
        with suppress(skerry.InvalidRequest):
            explain(**options)
            raise AssertionError("expected InvalidRequest")

    for name, options in [
        ("1,000 token features", {"text": long_text, "granularity": "token"}),
        ("65 KB of text", {"text": (long_text * 20)[:65_000]}),
        ("4 MB of text", {"text": long_text * 850}),
    ]:
        rows.append([f"rejecting {name}", f"{time_medians(5, partial(expect_rejection, **options))[0] * 1e3:.1f} ms"])

    scoped = medium | {"cache_scope": uuid.uuid4().hex}
    cold_s = time_call(partial(explain, **scoped))
    cached_s = statistics.median(
        time_call(partial(explain, **scoped | {"target_token_ids": [t]})) for t in (262, 290, 3797)
    )
    rows.append(["a second target, 32 tokens", f"{cached_s:.2f} s, {cold_s / cached_s:.0f}x faster than the first"])

    for name, options in [
        ("12 tokens", short),
        ("1,000 tokens", {"text": long_text}),
        ("128 tokens with `screen`", build_request(model, 128) | {"screen": True}),
    ]:
        rows.append([f"peak memory, {name}", f"{measure_peak_mb(EXPLAIN_SCRIPT, json.dumps(options)):.0f} MB"])
    print_table(["measure", "result"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    sections, start_time = parser.parse_args().sections, time.perf_counter()
    print_environment("torch", "transformers", "captum", "shap", "shapiq")
    gpt2, gpt2_baselines = skerry.load("gpt2", prepare_screen=True, position_limit=10**6), Baselines()
    print(f"Skerry on {gpt2.info().device}, onnxruntime {onnxruntime.__version__}")
    gpt2.explain(**build_request(gpt2, 16), screen=True)
    peers.run_shap_tokens(gpt2_baselines, "Warm up the compiler", 0)
    if "exact" in sections:
        benchmark_exact(gpt2, gpt2_baselines)
    if "screen" in sections:
        benchmark_screen(gpt2, gpt2_baselines)
    if "chats" in sections:
        benchmark_screened_chats()
    if "features" in sections:
        benchmark_features(gpt2, gpt2_baselines)
    if "generation" in sections:
        chat.run_benchmark(gpt2, build_request(gpt2, 32))
    print(f"\nFinished in {time.perf_counter() - start_time:.0f} s.")
