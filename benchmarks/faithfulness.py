"""`make bench-faithfulness`: the faithfulness of Skerry's attributions, against other methods'."""

import argparse
from pathlib import Path

import cues
import deletion
import known_pairs
import peers
import sides
import skerry
from baselines import Baselines
from measure import print_environment

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cues", type=Path, help="directory of BLiMP's paradigms with their cue words")
    parser.add_argument("--only", choices=["cues", "pairs", "sides", "deletion"])
    arguments = parser.parse_args()
    print_environment("torch", "captum", "shap", "shapiq")
    model, baselines = skerry.load("gpt2"), Baselines()
    peers.run_shap_words(lambda texts: baselines.score_texts(texts, 0), "Warm up the compiler")
    if arguments.cues and arguments.only in (None, "cues"):
        cues.run_benchmark(model, baselines, arguments.cues)
    if arguments.only in (None, "pairs"):
        known_pairs.run_benchmark(model, baselines)
    if arguments.only in (None, "sides"):
        sides.run_benchmark(model, baselines, arguments.cues)
    if arguments.only in (None, "deletion"):
        deletion.run_benchmark(model, baselines)
