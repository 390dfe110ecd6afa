"""The speed tables of `make test-gpu`: GPT-2 small on the GPU, against this machine's CPU and transformers."""

import argparse
import subprocess
from functools import partial

import numpy as np
import torch

import corpus
import skerry
from baselines import GPT2, LastLogitsModel, apply_masks
from measure import print_environment, print_table, time_medians
from skerry.explainer.local import LocalModel

REPEATS = 5
BY_TOKEN = {"granularity": "token", "target": " the"}
CALLS = [
    ("predict, 12 tokens", 12, {}),
    ("predict, 1,000 tokens", 1000, {}),
    ("predict, 100 tokens and 32 new ones", 100, {"max_new_tokens": 32}),
    ("explain, 12 tokens", 12, BY_TOKEN),
    ("explain, 32 tokens", 32, BY_TOKEN),
    ("explain, 32 tokens, `screen`", 32, BY_TOKEN | {"screen": True}),
    ("explain, 1,000 tokens", 1000, {}),
    ("explain, 900 tokens and 32 new ones, `quick`", 900, {"max_new_tokens": 32, "quick": True}),
]
PROMPT_LENGTHS = (12, 32, 64)
BATCH_SIZES = (256, 1024, 4096)


def compare_with_cpu(gpu_model: LocalModel, cpu_model: LocalModel) -> None:
    rows = []
    for label, size, options in CALLS:
        method, text = label.split(",")[0], corpus.build_prose(gpu_model, size)
        gpu_s, cpu_s = time_medians(
            REPEATS, *(partial(getattr(model, method), text, **options) for model in (gpu_model, cpu_model))
        )
        rows.append([label, f"{gpu_s:.3g}", f"{cpu_s:.3g}", f"{cpu_s / gpu_s:.1f}"])
    print_table(["seconds", "GPU", "CPU", "CPU / GPU"], rows)


def time_baseline(forward: LastLogitsModel, tokens: tuple[int, ...]) -> float:
    """Time scoring as many masks as both sides have, without prefix sharing, at the fastest batch size."""
    n_masks = len(tokens) ** 2 + len(tokens) + 2
    inputs = apply_masks(tokens, np.random.default_rng(0).random((n_masks, len(tokens))) < 0.5)

    def score_masks(batch_size: int) -> None:
        torch.cat([forward(batch).log_softmax(1)[:, 0] for batch in inputs.cuda().split(batch_size)]).cpu()

    return min(time_medians(REPEATS, *(partial(score_masks, batch_size) for batch_size in BATCH_SIZES)))


def compare_with_transformers(model: LocalModel, name: str) -> None:
    texts = [corpus.build_prose(model, size) for size in PROMPT_LENGTHS]
    rows = {}
    for label, options in [
        ("Skerry", {}),
        ("Skerry, screen", {"screen": True}),
        ("Skerry, screen, one side", {"screen": True, "sides": "in_context"}),
    ]:
        rows[label] = time_medians(REPEATS, *(partial(model.explain, text, **BY_TOKEN, **options) for text in texts))
    for label, dtype in [("float32", torch.float32), ("bfloat16", torch.bfloat16)]:
        forward = LastLogitsModel(dtype, name).cuda()
        rows[f"transformers, {label}"] = [time_baseline(forward, corpus.encode_text(model, text)) for text in texts]
    header = ["seconds on the GPU", *(f"{size} tokens" for size in PROMPT_LENGTHS)]
    print_table(header, [[label, *(f"{seconds:.3g}" for seconds in times)] for label, times in rows.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2, help="a checkpoint of GPT-2's family")
    name = parser.parse_args().model
    models = [skerry.load(name, device=device, prepare_screen=True) for device in ("cuda", "cpu")]
    print_environment("onnxruntime-gpu", "torch", "transformers")
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    compare_with_cpu(*models)
    compare_with_transformers(models[0], name)
