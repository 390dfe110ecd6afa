"""`make bench-load`: gRPC and HTTP overhead, latency during a long Explain, batched throughput, and a soak test.

The `overhead` and `latency` sections use only Skerry's public API, so they also run against an earlier release.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import corpus
import skerry
from http_client import EVENTS, HttpClient
from launch import Server
from measure import print_environment, print_table, time_call

PROMPTS = [" ".join(line.split()[:10]) for line in corpus.read_lines("prose")]

NEW_TOKENS = 16


def build_prose(model: skerry.Model, n_tokens: int) -> str:
    """Return `corpus.build_prose(model, n_tokens)` through the public API: encode as a target, decode as a prompt."""
    words = " ".join(corpus.read_lines("prose")).split(" ")[:n_tokens]
    (target,) = model.predict("\n", targets=[" ".join(words)]).targets
    return model.predict(token_ids=target.token_ids[:n_tokens]).text


def run_client(predict: Callable[[str], object], prompts: list[str], stop: threading.Event) -> list[float]:
    latencies = []
    while not stop.is_set():
        latencies.append(time_call(partial(predict, prompts[len(latencies) % len(prompts)])))
    return latencies


def run_closed_loop(
    predict: Callable[[str], object], client_count: int, during: Callable[[], object], prompts: list[str] = PROMPTS
) -> list[float]:
    """Return the `predict` latencies of `client_count` closed-loop clients, which run until `during()` returns."""
    stop = threading.Event()
    with ThreadPoolExecutor(client_count) as pool:
        futures = [pool.submit(run_client, predict, prompts[i::client_count], stop) for i in range(client_count)]
        try:
            during()
        finally:
            stop.set()
    return [latency for future in futures for latency in future.result()]


def run_until_timeout(call: Callable[..., object]) -> None:
    """Run `call` for 20 seconds. Beside closed-loop generation, a whole Explain would take minutes."""
    with suppress(TimeoutError):
        call(timeout=20)


def benchmark_latency(long_prompt: str) -> None:
    with Server() as server, skerry.connect(server.address) as remote:
        sleep, explain = partial(time.sleep, 8), partial(remote.explain, long_prompt, granularity="token")
        idle = statistics.median(run_closed_loop(remote.predict, 1, sleep))
        busy = np.percentile(run_closed_loop(remote.predict, 1, explain), 99)
        rows = [["Predict, idle median", f"{idle * 1e3:.1f} ms"]]
        rows.append(["Predict beside a 64-token Explain, p99", f"{busy * 1e3:.0f} ms, {busy / idle:.1f}x idle"])

        generate = partial(remote.predict, max_new_tokens=NEW_TOKENS)
        assert len(generate(PROMPTS[0]).continuation.token_ids) == NEW_TOKENS
        loads = sleep, partial(run_until_timeout, explain)
        idle, busy = (statistics.median(run_closed_loop(generate, 1, load, PROMPTS[:1])) for load in loads)
        summary = f"{idle * 1e3:.0f} ms idle, {busy * 1e3:.0f} ms beside a 64-token Explain: {busy / idle:.1f}x"
        rows.append([f"Generating {NEW_TOKENS} tokens, median", summary])

        for length in (2, 5, 10):
            prompts = [" ".join(prompt.split()[:length]) for prompt in PROMPTS]
            single, concurrent = (len(run_closed_loop(remote.predict, count, sleep, prompts)) / 8 for count in (1, 16))
            summary = f"{single:.0f} with 1 client, {concurrent:.0f} with 16: {concurrent / single:.1f}x"
            rows.append([f"Predicts per second, {length} words", summary])
    print_table(["measure", "result"], rows)


def benchmark_overhead() -> None:
    """Print each frontend's overhead: the median difference from the same call made in process just before."""
    local = skerry.load("gpt2")
    cached_options = {"text": build_prose(local, 24), "cache_scope": "overhead", "levels": True, "all_pairs": True}
    calls = {
        "Predict, 2 tokens": ("predict", {"text": "Salt and"}, 300),
        "Explain, 2 tokens": ("explain", {"text": "Salt and"}, 300),
        "Explain, 24 tokens from the cache, with all pairs and levels": ("explain", cached_options, 60),
    }
    rows = []
    with Server("--http-port", 0) as server, skerry.connect(server.address) as remote, HttpClient(server.url) as http:

        def post(method: str, options: dict[str, Any], headers: dict[str, str]) -> bytes:
            return http.open(f"/v1/{method}", options, headers).read()

        for name, (method, options, repeats) in calls.items():
            size = len(post(method, options, {}))
            local_call = partial(getattr(local, method), **options)
            remote_calls = [partial(getattr(remote, method), **options), partial(post, method, options, {})]
            remote_calls += [partial(post, method, options, EVENTS)] * (method == "explain")
            samples = [[(time_call(local_call), time_call(call)) for call in remote_calls] for _ in range(repeats)]
            times = np.array(samples) * 1e3
            overhead_ms = [f"{ms:+.2f}" for ms in np.median(times[..., 1] - times[..., 0], axis=0)]
            rows.append([name, f"{size / 1e3:.0f}", f"{np.median(times[..., 0]):.1f}", *overhead_ms])
    print_table(["call", "JSON, KB", "in process, ms", "gRPC", "HTTP", "HTTP with events"], rows)


def main() -> None:
    sections = ["overhead", "latency", "soak"]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to the soak test's server.")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--minutes", type=float, default=10, help="duration of the soak test")
    arguments, server_flags = parser.parse_known_args()
    print_environment("grpcio", "aiohttp")
    if "overhead" in arguments.sections:
        benchmark_overhead()
    if "latency" in arguments.sections:
        benchmark_latency(build_prose(skerry.load("gpt2"), 64))
    if "soak" in arguments.sections:
        from soak import run_soak  # Lazy: it imports internals that an earlier release may lack.

        run_soak(arguments.minutes, PROMPTS, *server_flags)


if __name__ == "__main__":
    main()
