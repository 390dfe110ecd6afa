"""`make bench-batch`: `skerry batch` against a plain loop over `explain`, each in a new process."""

import random
import tempfile
import time
from pathlib import Path

import pandas

import corpus
from measure import measure_peak_mb, print_environment, print_table

LOOP_SCRIPT = """
import sys, skerry
model = skerry.load("gpt2")
for line in open(sys.argv[1]):
    model.explain(line.removesuffix("\\n"))
"""
BATCH_SCRIPT = """
import sys
from skerry.cli.main import main
assert main(["batch", sys.argv[1], "--output", sys.argv[1] + ".out", *sys.argv[2:]]) == 0
"""
TINY_MODEL = Path(__file__).parent.parent / "tests/stored/model-1"  # Too small to hide memory growth.


def benchmark_throughput(directory: Path) -> None:
    prompts = [
        " ".join(line.split()[offset : offset + 4]) for offset in range(9) for line in corpus.read_lines("prose")
    ]
    source, rows = directory / "prompts.txt", []
    source.write_text("\n".join(prompts[:500]) + "\n")
    for name, script in [("loop", LOOP_SCRIPT), ("skerry batch", BATCH_SCRIPT)]:
        start = time.perf_counter()
        peak_mb = measure_peak_mb(script, source)
        rows.append([name, f"{500 / (time.perf_counter() - start):.2f}", f"{peak_mb:.0f}"])
    print_table(["500 rows", "rows per second, start-up included", "peak MB"], rows)


def benchmark_memory(directory: Path) -> None:
    def measure_peak(suffix: str, row_count: int) -> str:
        notes = [random.Random(row).randbytes(250).hex() for row in range(row_count)]
        frame, path = pandas.DataFrame({"text": "the cat", "note": notes}), directory / f"{row_count}.{suffix}"
        if suffix == "txt":
            path.write_text("the cat\n" * row_count)
        elif "json" in suffix:
            frame.to_json(path, orient="records", lines=suffix != "json")
        else:
            {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}[suffix](path, index=False)
        return f"{measure_peak_mb(BATCH_SCRIPT, path, '--model', TINY_MODEL, '--top-k', 0, '--threads', 1):.0f}"

    suffixes = ["txt", "csv", "jsonl.gz", "parquet", "json", "xlsx"]
    print_table(
        ["peak MB", *suffixes],
        [[row_count, *(measure_peak(suffix, row_count) for suffix in suffixes)] for row_count in (2_000, 20_000)],
    )


if __name__ == "__main__":
    print_environment("skerry")
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmark_throughput(Path(temp_directory))
        benchmark_memory(Path(temp_directory))
