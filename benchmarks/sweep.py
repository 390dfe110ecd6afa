"""`make bench-sweep`: each feature through each interface, on three models, to expose unexpected overhead."""

import argparse
import json
import subprocess
import sys
import uuid
from functools import partial
from typing import Any

import corpus
import skerry
from launch import Server
from measure import print_environment, print_table, time_call, time_medians

MODELS = ["gpt2", corpus.SMOL, "gpt2-large"]

Case = tuple[str, int, dict[str, Any]]  # The method, the prompt's tokens, and options.
CASES: list[Case] = [
    ("predict", 4, {}),
    ("predict", 1000, {}),
    ("predict", 100, {"max_new_tokens": 16}),
    ("explain", 4, {}),
    ("explain", 12, {"max_new_tokens": 8}),
    ("explain", 12, {"resamples": 4, "top_k": 0}),
    ("explain", 12, {"target": "far too late", "contrast": " early"}),
    ("explain", 12, {"levels": True}),
    ("explain", 12, {"cache_scope": uuid.uuid4().hex}),
    ("explain", 20, {"screen": True}),
    ("explain", 100, {"granularity": "sentence"}),
    ("explain", 1000, {"max_positions": 3000}),
    ("explain", 12, {"quick": True}),
    ("explain", 100, {"quick": True, "max_new_tokens": 16}),
    ("explain", 1000, {"quick": True, "max_new_tokens": 16}),
    ("explain", 1000, {"quick": True, "max_new_tokens": 16, "granularity": "sentence"}),
]


def run_cli(method: str, text: str, options: dict[str, Any], *model_flags: str) -> None:
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    json.loads(subprocess.check_output([sys.executable, "-m", "skerry", method, text, *flags, *model_flags, "--json"]))


def benchmark_model(name: str, cases: list[Case]) -> None:
    has_screen = any("screen" in options for _, _, options in cases)
    model, rows = skerry.load(name, prepare_screen=has_screen), []
    with (
        Server("--model", name, *["--prepare-screen"] * has_screen) as server,
        skerry.connect(server.address) as remote,
    ):
        for method, size, options in cases:
            text = corpus.build_prose(model, size, skip=30)
            call_local, call_remote = (partial(getattr(client, method), text, **options) for client in (model, remote))
            if "cache_scope" in options:
                call_local(), call_remote()
            usage = call_local().usage
            times = time_medians(5 if usage.compute_ms < 300 else 1, call_local, call_remote)
            times.append(time_call(partial(run_cli, method, text, options, "--server", server.address)))
            times.append(time_call(partial(run_cli, method, text, options, "--model", name)))
            rows.append(
                [
                    f"{method}, {size} tokens",
                    ", ".join(options),
                    usage.positions,
                    *(f"{seconds:.3g}" for seconds in times),
                ]
            )
    print_table([name, "options", "positions", "Python", "gRPC", "command, `--server`", "command, `--model`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", metavar="OPTION", help="time only the calls that set this option, such as quick")
    arguments = parser.parse_args()
    print_environment("skerry")
    cases = [(method, size, options) for method, size, options in CASES if arguments.only in (None, *options)]
    for name in arguments.models:
        benchmark_model(name, cases)


if __name__ == "__main__":
    main()
