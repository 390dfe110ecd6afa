"""Timing, memory measurement and table output, shared by all benchmarks."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def time_call(function: Callable[[], object]) -> float:
    """Return the wall-clock time of `function()` in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_medians(repeats: int, *functions: Callable[[], object]) -> list[float]:
    """Return each function's median time in seconds. Calls are interleaved, so that noise affects all equally."""
    rounds = [[time_call(function) for function in functions] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_peak_mb(script: str, *arguments: object) -> float:
    """Run `script` in a new Python process, and return its peak resident memory in MB (Linux only)."""
    command = [sys.executable, "-c", f"{script}\nprint(open('/proc/self/status').read())", *map(str, arguments)]
    return int(re.search(r"VmHWM:\s+(\d+)", subprocess.check_output(command, text=True))[1]) * 1024 / 1e6


def format_mean_ci(values: Sequence[float], sign: str = "") -> str:
    """Format the mean of `values` with its 95% confidence interval."""
    numbers = list(map(float, values))
    return f"{statistics.mean(numbers):{sign}.2f} ± {1.96 * statistics.stdev(numbers) / len(numbers) ** 0.5:.2f}"


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def print_environment(*packages: str) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{psutil.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}; {versions}", flush=True)
