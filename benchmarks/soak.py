"""A soak test at twice the server's capacity, over gRPC and HTTP. It checks every result and tracks memory growth."""

import json
import random
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np

import corpus
import skerry
from http_client import EVENTS, HttpClient
from launch import Server
from measure import print_table, time_call
from skerry.serving.status import STATUSES

CACHE_SCOPE_COUNT = 200  # Enough to fill the cache.
TRANSPORT_WEIGHTS = {"gRPC": 4, "gRPC stream": 4, "HTTP": 4, "HTTP stream": 4, "HTTP stream, disconnected": 1}

Result = skerry.Explanation | skerry.Prediction


class Case(NamedTuple):
    method: str
    options: dict[str, Any]
    expected: list[float]


def flatten_result(result: Result) -> list[float]:
    if isinstance(result, skerry.Prediction):
        return [candidate.log_prob for candidate in (*result.candidates, result.continuation) if candidate]
    islands = [(*island.features, island.alone, island.in_context, *island.by_token) for island in result.islands]
    parts = [(part.log_prob, *(source.in_context for source in part.sources)) for part in result.parts]
    return [value for values in islands + parts for value in values]


def build_cases(prompts: list[str]) -> list[Case]:
    """Build requests for a chat model, so that all options are covered. Expected results are computed in process."""
    with skerry.load(corpus.SMOL) as local:
        explains = [{"text": corpus.build_prose(local, size, size), "top_k": 2} for size in (4, 6, 8, 10, 12, 14)]
        explains += [{"text": corpus.build_prose(local, size, size), "screen": True} for size in (18, 22, 26)]
        explains += [{"text": prompts[0], "target": target} for target in (" sea", " the", " far away")]
        explains += [{"text": corpus.build_prose(local, 300), "max_positions": 2000}]
        explains += [{"text": corpus.build_prose(local, size), "quick": True} for size in (20, 80, 200)]
        explains += [{"text": prompts[1], "all_pairs": True, "levels": True}, {"text": prompts[2], "resamples": 3}]
        predicts: list[dict[str, Any]] = [{"text": prompt} for prompt in prompts[:60]]
        for prompt in prompts[3:5]:
            chat = {"messages": [{"role": "user", "content": prompt}], "max_new_tokens": 6}
            predicts.append(chat)
            explains += [chat | {"top_k": 0}, chat | {"quick": True}]
        request_mix = [("explain", options) for options in explains] + [("predict", options) for options in predicts]
        return [
            Case(method, options, flatten_result(getattr(local, method)(**options))) for method, options in request_mix
        ]


def call_grpc(remote: skerry.Model, method: str, options: dict[str, Any], is_streaming: bool) -> Result | str:
    """Return the result, or an error code."""
    partials: list[skerry.Explanation] = []
    callbacks = {"progress": max, "partial": partials.append} if is_streaming else {}
    try:
        result = getattr(remote, method)(**options, **callbacks)
    except skerry.SkerryError as error:
        return STATUSES[type(error)].code
    return result if len(partials) == 2 * is_streaming else "WRONG partial results"


def call_http(
    url: str, method: str, options: dict[str, Any], is_streaming: bool, should_disconnect: bool
) -> Result | str:
    """Return the result, an error code, or "disconnected"."""
    with HttpClient(url) as http:
        if should_disconnect:
            response = http.open(f"/v1/{method}", options, EVENTS)
            return "disconnected" if response.status == 200 else json.load(response)["error"]["code"]
        reply = http.call(f"/v1/{method}", options, EVENTS if is_streaming else {})
    *updates, (_, last) = reply.body if isinstance(reply.body, list) else [("result", reply.body)]
    if "error" in last:
        return last["error"]["code"]
    if [name for name, _ in updates].count("partial") != 2 * is_streaming:
        return "WRONG partial results"
    return msgspec.convert(last, skerry.Explanation if method == "explain" else skerry.Prediction)


def run_case(server: Server, remote: skerry.Model, case: Case, transport: str, scope: str) -> tuple[str, str, str]:
    """Make one call, and return its label, the transport used (Predict never streams) and the outcome."""
    options = case.options | ({"cache_scope": scope} if case.method == "explain" else {})
    transport = transport if case.method == "explain" else transport.split()[0]
    if transport.startswith("gRPC"):
        result = call_grpc(remote, case.method, options, "stream" in transport)
    else:
        result = call_http(server.url, case.method, options, "stream" in transport, "disconnected" in transport)
    if not isinstance(result, str):
        actual = flatten_result(result)
        is_correct = len(actual) == len(case.expected) and np.allclose(actual, case.expected, atol=2e-3)
        result = "correct" if is_correct else "WRONG"
    return ", ".join([case.method, *options.keys() & {"quick", "screen"}]), transport, result


def run_soak(minutes: float, prompts: list[str], *flags: object) -> None:
    """Run the soak test for `minutes` on a server started with `flags`, and print outcomes and memory."""
    request_mix, rng = build_cases(prompts), random.Random(0)
    flags = ("--model", corpus.SMOL, "--prepare-screen", "--http-port", 0, *flags)
    with Server(*flags) as server, skerry.connect(server.address) as remote:
        capacity = len(request_mix) / time_call(
            lambda: [run_case(server, remote, case, "gRPC", "") for case in request_mix]
        )
        rss_mb_by_minute, futures = defaultdict(list), []
        with ThreadPoolExecutor(200) as pool:
            start, arrival_s = time.monotonic(), 0.0
            while (arrival_s := arrival_s + rng.expovariate(2 * capacity)) < minutes * 60:
                time.sleep(max(start + arrival_s - time.monotonic(), 0))
                (transport,) = rng.choices(list(TRANSPORT_WEIGHTS), list(TRANSPORT_WEIGHTS.values()))
                scope = f"scope {rng.randrange(CACHE_SCOPE_COUNT)}"
                futures.append(pool.submit(run_case, server, remote, rng.choice(request_mix), transport, scope))
                rss_mb_by_minute[int(arrival_s // 60)].append(server.read_memory("VmRSS") / 1e6)
        drained_mb = f"{server.read_memory('VmRSS') / 1e6:.0f}"  # The longest calls finish only now.

    outcomes = Counter(future.result() for future in futures)
    print_table(["call", "transport", "outcome", "count"], [[*key, count] for key, count in sorted(outcomes.items())])
    rows = [
        [minute + 1, f"{statistics.median(sizes):.0f}", f"{max(sizes):.0f}"]
        for minute, sizes in rss_mb_by_minute.items()
    ]
    print_table(
        [f"minute, at {2 * capacity:.1f} calls per second", "median MB", "max MB"], [*rows, ["drained", drained_mb, ""]]
    )
