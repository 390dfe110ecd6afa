"""Time and memory of each stage of a script, sampled from outside its process (Linux only)."""

import json
import select
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_SAMPLE_INTERVAL_S = 0.02
_PRELUDE = """
import json, sys, time
start = time.perf_counter()
def end_stage(result=None):
    global start
    print(json.dumps([time.perf_counter() - start, result]), flush=True)
    input()
    start = time.perf_counter()
"""
_EXPORT_AND_LOAD = """
import pathlib, skerry
from skerry.convert.locate import export_model
export_model(sys.argv[1], pathlib.Path(sys.argv[2]))
end_stage()
model = skerry.load(sys.argv[2], device="cpu")
model.predict("Salt and")
end_stage()
"""


class Stage(NamedTuple):
    """Memory is in bytes. `peak` and `allocated` exclude memory-mapped files, whose pages the kernel can evict."""

    peak: int
    allocated: int  # At the stage's end.
    peak_with_files: int
    seconds: float
    result: Any


def profile_stages(script: str, *arguments: object) -> list[Stage]:
    """Run `script` in a new Python process. The script ends each stage by calling `end_stage(result=None)`."""
    command = [sys.executable, "-c", _PRELUDE + script, *map(str, arguments)]
    stages, peak, peak_with_files = [], 0, 0
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        while True:
            is_readable = select.select([child.stdout], [], [], _SAMPLE_INTERVAL_S)[0]
            memory = child.memory_info()
            allocated = memory.rss - memory.shared
            peak, peak_with_files = max(peak, allocated), max(peak_with_files, memory.rss)
            if not is_readable:
                continue
            if not (line := child.stdout.readline()):
                break
            stages.append(Stage(peak, allocated, peak_with_files, *json.loads(line)))
            peak = peak_with_files = 0
            print(file=child.stdin, flush=True)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, "the profiled script")
    return stages


def export_and_load(model: str, output_directory: Path) -> list[Stage]:
    """Export a model and load it in one process, as a first `skerry.load` does."""
    return profile_stages(_EXPORT_AND_LOAD, model, output_directory)
