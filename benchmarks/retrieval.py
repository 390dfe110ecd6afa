"""`make bench-retrieval`: does Skerry find the words that an answer comes from, and in what time?"""

import argparse
from importlib import import_module
from pathlib import Path

from measure import print_environment

SECTIONS = ["needles", "chats", "xquad", "time"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--xquad", type=Path, help="directory with XQuAD's articles.jsonl; without it, XQuAD is skipped")
    add("--release", type=Path, help="directory with an earlier release's `skerry` package, to compare times with")
    add("--cache", type=Path, default=Path("build/references"), help="directory for exact scores and peers' rankings")
    add("--references", action="store_true", help="chats and xquad: fill the cache, and do not run the trace")
    add("--tuning", action="store_true", help="use the tuning chats, and print a row for each")
    add("--threads", type=int, help="threads per model (default: all cores)")
    add("--seed", type=int, default=0, help="seed of the needles; 99 was used for tuning")
    add("--peers", type=int, nargs=3, default=[2, 17, 3], metavar=("FIRST", "END", "STEP"), help="gpt2 needles")
    arguments = parser.parse_args()
    print_environment("torch", "transformers", "captum", "shapiq")
    for section in arguments.sections:
        import_module(f"retrieval_{section}").run_benchmark(arguments)  # Lazy: PyTorch and the peers import slowly.


if __name__ == "__main__":
    main()
