"""Part of `make bench-retrieval`: the time, positions and memory of `quick`, against peers and an earlier release."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache

import corpus
import skerry
import xquad
from measure import measure_peak_mb, print_table, time_call, time_medians
from reference import Case
from retrieval_chats import ANSWER_TOKENS, get_position_bound
from skerry.explainer.local import LocalModel
from torch_attribution import TorchAttributor, sample_ablations

CONTEXT_INDICES = (0, 3, 7, 9)  # XQuAD contexts of 3, 3, 5 and 10 paragraphs. The first question of each is used.
SAMPLE_SIZE = 6  # Number of ablations on which a slow method is timed.
LONG_TOKENS = 4000
QUICK = "Skerry, `quick`"

# Any release can run this. It prints the seconds and positions of each request.
_TIMING_SCRIPT = """
import json, sys, time, skerry
model = skerry.load(sys.argv[1], threads=json.loads(sys.argv[2]))
model.predict("Warm up. " * 100)
for request in json.loads(sys.argv[3]):
    start = time.perf_counter()
    usage = model.explain(**request).usage
    print(json.dumps([time.perf_counter() - start, usage.positions]))
"""
# Memory peaks while a model loads, which would hide a call's peak. Writing 5 to clear_refs resets the peak.
_MEMORY_SCRIPT = """
import json, pathlib, sys, skerry
model = skerry.load(sys.argv[1])
pathlib.Path("/proc/self/clear_refs").write_text("5")
getattr(model, sys.argv[2])(**json.loads(sys.argv[3]))
"""


def sample_indices(count: int) -> list[int]:
    """Return the midpoints of `SAMPLE_SIZE` equal spans of `range(count)`, or every index if `count` is smaller."""
    return sorted({int((index + 0.5) * count / SAMPLE_SIZE) for index in range(SAMPLE_SIZE)})


def estimate_leave_one_out_seconds(attributor: TorchAttributor, case: Case) -> float:
    cache, sample = DynamicCache(), sample_indices(len(case.units))
    unmasked_s = time_call(partial(attributor.compute_log_prob, case.build_input(), cache))
    sample_s = time_call(partial(attributor.score_leave_one_out, case, sample, cache))
    return unmasked_s + sample_s * len(case.units) / len(sample)


def estimate_ablation_seconds(attributor: TorchAttributor, case: Case) -> float:
    """Estimate ContextCite's time, at batch size 1, from a sample that spans the input lengths. The fit is excluded."""
    inputs = sorted(sample_ablations(case), key=lambda item: len(item.prompt))
    return len(inputs) * statistics.mean(
        time_call(partial(attributor.compute_log_prob, inputs[index])) for index in sample_indices(len(inputs))
    )


def create_timers(
    model: LocalModel, attributor: TorchAttributor, request: corpus.Options
) -> dict[str, Callable[[], float]]:
    case = Case(model, request)
    return {
        QUICK: partial(time_call, partial(model.explain, **request, quick=True)),
        "leave-one-out with a KV cache": partial(estimate_leave_one_out_seconds, attributor, case),
        "ContextCite's method": partial(estimate_ablation_seconds, attributor, Case(model, request | {"delete": True})),
        "gradient × input": partial(time_call, partial(attributor.compute_gradient_times_input, case.build_input())),
        "attention alone": partial(time_call, partial(attributor.compute_attention, case.build_input())),
    }


def compare_with_peers(model: LocalModel, attributor: TorchAttributor, directory: Path) -> None:
    contexts = xquad.load_contexts(directory)
    questions = [contexts[index].questions[0] for index in CONTEXT_INDICES]
    cases = [Case(model, question.build_request("word")) for question in questions]
    attributor.compute_gradient_times_input(cases[0].build_input())  # Warm-up.
    for granularity in ("sentence", "word"):
        times, position_counts = defaultdict(list), []
        for question, case in zip(questions, cases, strict=True):
            request = question.build_request(granularity)
            position_counts.append(
                f"{model.explain(**request, quick=True).usage.positions} of {get_position_bound(case)}"
            )
            for name, timer in create_timers(model, attributor, request).items():
                times[name].append(timer())
        rows = [
            [
                name,
                *(f"{seconds:.3g}" for seconds in method_times),
                f"{np.median(np.divide(method_times, times[QUICK])):.1f}",
            ]
            for name, method_times in times.items()
        ]
        header = [f"seconds, by {granularity}", *(f"{len(case.prompt.tokens)} tokens" for case in cases)]
        print_table(
            [*header, "median ratio to Skerry"], [*rows, ["`quick`'s positions, of the bound", *position_counts, ""]]
        )


def build_summary_chat(model: LocalModel, n_tokens: int) -> corpus.Options:
    """Build a chat of about `n_tokens` tokens, with a target of `ANSWER_TOKENS` tokens."""
    prose = corpus.encode_text(
        model, " ".join(corpus.read_lines("prose") + corpus.read_lines("tuning") + corpus.read_lines("terms"))
    )
    assert len(prose) > n_tokens
    passages = model.backend.tokenizer.decode(prose[: n_tokens - 20])
    messages = [{"role": "system", "content": passages}, {"role": "user", "content": "Quote a few lines of that."}]
    return {"messages": messages, "target_token_ids": prose[n_tokens // 2 :][:ANSWER_TOKENS]}


def benchmark_long_prompt(model: LocalModel) -> list[list[str]]:
    request = build_summary_chat(model, LONG_TOKENS)
    case, usage = Case(model, request), model.explain(**request, quick=True).usage
    length = len(case.prompt.tokens)
    quick_mb = measure_peak_mb(_MEMORY_SCRIPT, corpus.SMOL, "explain", json.dumps(request | {"quick": True}))
    predict_mb = measure_peak_mb(_MEMORY_SCRIPT, corpus.SMOL, "predict", json.dumps({"messages": request["messages"]}))
    work = f"{usage.positions} positions of {get_position_bound(case)}, {usage.positions / length:.2f} passes"
    return [
        [f"`quick` on {length} tokens, with a target of {ANSWER_TOKENS}", f"{work}, {usage.compute_ms / 1e3:.1f} s"],
        ["peak memory during that call, and during a Predict", f"{quick_mb:.0f} MB, {predict_mb:.0f} MB"],
    ]


def benchmark_generated_answer(model: LocalModel, attributor: TorchAttributor, line: str) -> list[str]:
    run_skerry = partial(model.explain, messages=corpus.parse_messages(line), quick=True)
    answer = run_skerry().target_token_ids
    prompt = torch.tensor(
        [Case(model, {"messages": corpus.parse_messages(line), "target_token_ids": answer}).prompt.tokens]
    )
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "max_new_tokens": len(answer)}
    run_transformers = partial(attributor.model.generate, prompt, **options)
    assert tuple(run_transformers()[0, prompt.shape[1] :].tolist()) == answer
    skerry_s, transformers_s = time_medians(3, run_skerry, run_transformers)
    label = (
        f"generating {len(answer)} tokens after {prompt.shape[1]}: all of `quick`, and transformers' `generate` alone"
    )
    return [label, f"{skerry_s:.2f} s, {transformers_s:.2f} s"]


def time_in_subprocess(
    requests: Sequence[corpus.Options], threads: int | None, release: Path | None = None
) -> np.ndarray:
    """Return (seconds, positions) for each request, run in a new process that imports `release` if given."""
    environment = os.environ | ({"PYTHONPATH": str(release)} if release else {})
    command = [sys.executable, "-c", _TIMING_SCRIPT, corpus.SMOL, json.dumps(threads), json.dumps(requests)]
    return np.array(list(map(json.loads, subprocess.check_output(command, env=environment).splitlines())))


def compare_with_release(model: LocalModel, lines: Sequence[str], arguments: argparse.Namespace) -> list[list[str]]:
    target_request = build_summary_chat(model, 250)
    requests = [target_request, *({"messages": corpus.parse_messages(line)} for line in lines)]
    old = time_in_subprocess(requests, arguments.threads, arguments.release)
    new = time_in_subprocess([*[target_request | {"quick": True}] * 3, *requests], arguments.threads)
    quick_s, length = np.median(new[:3, 0]), len(Case(model, target_request).prompt.tokens)
    label = f"{length} tokens, with a target of {ANSWER_TOKENS}: `quick`, and the release's default call"
    rows = [[label, f"{quick_s:.2f} s, {old[0, 0]:.2f} s, {old[0, 0] / quick_s:.1f}x"]]
    for request, new_cost, old_cost in zip(requests, new[3:], old, strict=True):
        length = len(Case(model, request | {"target_token_ids": [0]}).prompt.tokens)
        costs = (f"{positions:.0f} positions in {seconds:.1f} s" for seconds, positions in (new_cost, old_cost))
        rows.append([f"the default call on {length} tokens, and the release's", ", ".join(costs)])
    return rows


def run_benchmark(arguments: argparse.Namespace) -> None:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    model, attributor = skerry.load(corpus.SMOL, threads=arguments.threads), TorchAttributor(corpus.SMOL)
    if arguments.xquad:
        compare_with_peers(model, attributor, arguments.xquad)
    by_length = sorted(corpus.read_lines("tuning-answers" if arguments.tuning else "answers"), key=len)
    lines = [by_length[0], by_length[len(by_length) * 3 // 4], by_length[-1]]
    rows = [*benchmark_long_prompt(model), *(benchmark_generated_answer(model, attributor, line) for line in lines)]
    print_table(
        ["measure", "result"], rows + (compare_with_release(model, lines, arguments) if arguments.release else [])
    )
