"""`make bench-limits`: a seeded search for the requests that take the most CPU and memory for their admitted cost."""

import argparse
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

import extremes
from http_client import EVENTS, HttpClient
from launch import Server
from measure import print_environment, print_table, time_call, time_medians
from skerry.scheduling.resources import PASS_COST
from skerry.v1 import explainer_pb2

POSITION_LIMIT = 12_500  # A sixteenth of the default, so that no request takes minutes.
MEMORY_HEADROOM_BYTES = 3 << 30
FLOOD_CLIENTS = 48
FLOOD_TIMEOUT_S = 10
FLOOD_INTERVALS = 4


class Trial(NamedTuple):
    config: extremes.RequestConfig
    request: tuple[str, bytes]
    code: str
    cost: int
    cpu_ms: float
    peak_mb: float

    @property
    def cpu_per_unit(self) -> float:
        """CPU ms per cost unit. `PASS_COST` is added because every call reads the weights once, which `cost` omits."""
        return self.cpu_ms / (self.cost + PASS_COST) if self.code == "OK" else 0


def measure_usage[T](server: Server, call: Callable[[], T]) -> tuple[T, tuple[float, float]]:
    """Return the result of `call()`, and the server's (CPU time in ms, peak RSS growth in MB) during it."""
    process = psutil.Process(server.process.pid)
    server.read_memory("VmHWM")
    initial_rss, initial_cpu_s = server.read_memory("VmRSS"), sum(process.cpu_times()[:2])
    result = call()
    cpu_ms = 1e3 * (sum(process.cpu_times()[:2]) - initial_cpu_s)
    return result, (cpu_ms, (server.read_memory("VmHWM") - initial_rss) / 1e6)


def run_trial(
    server: Server, channel: grpc.Channel, config: extremes.RequestConfig, request: tuple[str, bytes]
) -> Trial:
    outcome, usage = measure_usage(server, partial(extremes.send, server, channel, *request))
    return Trial(config, request, outcome.log_event["code"], outcome.log_event["cost"], *usage)


def search_requests(server: Server, channel: grpc.Channel, count: int, seed: int) -> list[Trial]:
    """Run `count` trials: the first half sampled at random, the second half mutations of the worst so far."""
    rng, trials = random.Random(seed), []
    for index in range(count):
        config = extremes.sample_config(rng)
        if index >= count // 2:
            key = rng.choice([lambda t: t.cpu_per_unit, lambda t: t.cpu_ms * (t.code != "OK"), lambda t: t.peak_mb])
            config = extremes.mutate_config(rng.choice(sorted(trials, key=key)[-3:]).config, rng)
        trials.append(run_trial(server, channel, config, extremes.build(config, server.serving["context_tokens"])))
    return trials


def format_config(config: extremes.RequestConfig) -> str:
    ignored = ["max_candidates", "targets"]
    if config["method"] == "Predict":
        ignored = ["contrast", "features", "top_k", "extra", "max_positions", "cache_scope"]
    return ", ".join(
        f"{name} {value}" for name, value in config.items() if name not in ignored and value not in (None, "")
    )


def format_trial(trial: Trial) -> list[object]:
    usage = f"{trial.cpu_ms:.0f}", f"{trial.cpu_per_unit:.2f}", f"{trial.peak_mb:.0f}"
    return [format_config(trial.config), trial.cost, *usage]


def benchmark_grpc_rejections(server: Server, channel: grpc.Channel) -> None:
    rows = []
    for name, (method, data) in extremes.oversized().items():
        trials = [run_trial(server, channel, {}, (method, data)) for _ in range(10)]
        with ThreadPoolExecutor(1) as pool:  # As in the server, outside the main thread.
            (parse_s,) = pool.submit(
                time_medians, 5, partial(getattr(explainer_pb2, f"{method}Request").FromString, data)
            ).result()
        malformed = [run_trial(server, channel, {}, (method, b"\xff" + data[1:])) for _ in range(10)]
        cpu_ms, receiving_ms = (sum(trial.cpu_ms for trial in group) / 10 for group in (trials, malformed))
        peak_mb = max(trial.peak_mb for trial in trials)
        rows.append([name, trials[0].code, *(f"{n:.0f}" for n in (cpu_ms, receiving_ms, parse_s * 1e3, peak_mb))])
    print_table(["8 MiB of", "code", "CPU, ms", "receiving only", "protobuf parsing only", "peak MB"], rows)


def benchmark_json_rejections(server: Server) -> None:
    rows = []
    with HttpClient(server.url) as http:
        for name, body in extremes.build_oversized_json().items():
            trials = [measure_usage(server, partial(http.call, "/v1/explain", body)) for _ in range(5)]
            cpu_ms, peak_mb = zip(*(usage for _, usage in trials), strict=True)
            rows.append([name, trials[0][0].status, f"{sum(cpu_ms) / 5:.0f}", f"{max(peak_mb):.0f}"])
    print_table(["JSON", "status", "CPU, ms", "peak MB"], rows)


def flood_grpc(server: Server, method: str, data: bytes, stop: threading.Event) -> None:
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = channel.unary_stream(f"/skerry.v1.Explainer/{method}")
        while not stop.is_set():
            with suppress(grpc.RpcError):
                list(call(data, timeout=FLOOD_TIMEOUT_S))


def flood_http(server: Server, method: str, body: bytes, stop: threading.Event) -> None:
    path = f"/v1/{method.removesuffix('Stream').lower()}?timeout={FLOOD_TIMEOUT_S}"
    with HttpClient(server.url) as http:
        while not stop.is_set():
            http.open(path, body, EVENTS if method == "ExplainStream" else {}).read()


def create_flood_clients(server: Server, requests: list[tuple[str, bytes]]) -> list[Callable[[threading.Event], None]]:
    """Return clients, half gRPC and half HTTP, that each repeat a request: unary, streaming or oversized."""
    partials = explainer_pb2.ExplainRequest(partials=True).SerializeToString()
    grpc_requests = [
        *requests,
        *(("ExplainStream", data + partials) for method, data in requests if method == "Explain"),
    ]
    http_requests = [(method, extremes.convert_to_json(method, data)) for method, data in requests]
    http_requests += [("ExplainStream", body) for method, body in http_requests if method == "Explain"]
    grpc_requests += extremes.oversized().values()
    http_requests += [("Explain", body) for body in extremes.build_oversized_json().values()]
    frontends = [(flood_grpc, grpc_requests), (flood_http, http_requests)]
    return [
        partial(run_client, server, *request)
        for run_client, request_mix in frontends
        for request in islice(cycle(request_mix), FLOOD_CLIENTS // 2)
    ]


def benchmark_flood(server: Server, requests: list[tuple[str, bytes]], duration_s: float) -> None:
    clients, stop = create_flood_clients(server, requests), threading.Event()
    event_count, initial_rss = len(server.events("request")), server.read_memory("VmRSS")
    server.read_memory("VmHWM")
    with (
        grpc.insecure_channel(server.address) as channel,
        HttpClient(server.url) as http,
        ThreadPoolExecutor(FLOOD_CLIENTS) as pool,
    ):
        checks = {
            "gRPC": partial(health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()),
            "HTTP": partial(http.call, "/health"),
        }
        futures = [pool.submit(client, stop) for client in clients]
        latencies, peaks = defaultdict(list), []
        for _ in range(FLOOD_INTERVALS):
            end = time.monotonic() + duration_s / FLOOD_INTERVALS
            while time.monotonic() < end:
                for name, check in checks.items():
                    latencies[name].append(time_call(check))
                time.sleep(0.05)
            peaks.append(f"{(server.read_memory('VmHWM') - initial_rss) / 1e6:.0f}")
        stop.set()
    for future in futures:
        future.result()
    codes = Counter(f"{event['protocol']} {event['code']}" for event in server.events("request")[event_count:])
    rows = [
        [f"slowest of {len(times)} {name} health checks", f"{max(times):.2f} s"] for name, times in latencies.items()
    ]
    rows += [*sorted(codes.items()), ["MB at the peak of each quarter, above the start", ", ".join(peaks)]]
    print_table([f"{FLOOD_CLIENTS} clients for {duration_s:.0f} s", "result"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_environment("grpcio", "protobuf")
    flags = "--model", arguments.model, "--prepare-screen", "--position-limit", POSITION_LIMIT, "--http-port", 0
    with Server(*flags) as server, grpc.insecure_channel(server.address) as channel:
        server.limit_memory(MEMORY_HEADROOM_BYTES)
        base_config = dict.fromkeys(extremes.CHOICES) | {
            "method": "Explain",
            "text": "prose",
            "form": "text",
            "context_fraction": 0.024,
        }
        baseline_trial = run_trial(server, channel, base_config, extremes.build(base_config, 1024))
        trials = search_requests(server, channel, arguments.requests, arguments.seed)
        print(dict(Counter(trial.code for trial in trials)))
        served, rejected = ([trial for trial in trials if (trial.code == "OK") == is_ok] for is_ok in (True, False))
        worst = {
            "typical request": [baseline_trial],
            "max CPU per cost unit": sorted(served, key=lambda trial: -trial.cpu_per_unit)[:3],
            "max memory per cost unit": sorted(served, key=lambda trial: -trial.peak_mb / (trial.cost + PASS_COST))[:2],
            "max memory": sorted(served, key=lambda trial: -trial.peak_mb)[:2],
            "rejected, max CPU": sorted(rejected, key=lambda trial: -trial.cpu_ms)[:2],
        }
        rows = [[label, *format_trial(trial)] for label, group in worst.items() for trial in group]
        print_table(["", "request", "cost", "CPU, ms", "CPU ms per cost unit", "peak MB"], rows)
        benchmark_grpc_rejections(server, channel)
        benchmark_json_rejections(server)
        quick = extremes.build(base_config | {"extra": "quick", "context_fraction": 0.1, "target": "generate 8"}, 1024)
        worst_requests = [trial.request for group in worst.values() for trial in group]
        benchmark_flood(server, list(dict.fromkeys([quick, *worst_requests])), 40)


if __name__ == "__main__":
    main()
