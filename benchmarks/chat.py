"""Part of `make bench`: generation against transformers, a chat's default cost, and streaming overhead."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import corpus
import skerry
from baselines import GPT2
from launch import Server
from measure import print_table, time_medians
from skerry.explainer.local import LocalModel

NEW_TOKENS = 32


def benchmark_generation(model: LocalModel, name: str) -> list[list[str]]:
    hf_model, rows = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), []
    for size in (20, 200, 900):
        tokens = corpus.encode_text(model, corpus.build_prose(model, size, skip=11))
        run_skerry = partial(model.predict, token_ids=tokens, max_new_tokens=NEW_TOKENS, max_candidates=0)
        generated, prompt = list(run_skerry().continuation.token_ids), torch.tensor([tokens])
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
        run_transformers = partial(hf_model.generate, prompt, max_new_tokens=len(generated), **options)
        assert run_transformers()[0, size:].tolist() == generated
        skerry_s, transformers_s = time_medians(3, run_skerry, run_transformers)
        label = f"{len(generated)} new tokens after {size}, {name.split('/')[1]}"
        rows.append([label, f"{skerry_s:.2f} s, {transformers_s / skerry_s:.2f}x transformers float32"])
    return rows


def benchmark_chats(smol: LocalModel) -> list[str]:
    """Measure a chat's default cost. The answer is truncated at 12 tokens; the model would generate more."""
    usages = []
    for skip in (5, 35, 65):
        question = {"role": "user", "content": "Sum up what you know."}
        messages = [{"role": "system", "content": corpus.build_prose(smol, 180, skip)}, question]
        result = smol.explain(messages=messages, max_new_tokens=12)
        assert len(result.target_token_ids) == 12
        usages.append(result.usage)
    max_usage = max(usages, key=lambda usage: usage.positions)
    return [
        "a 200-token chat with a 12-token answer",
        f"{max_usage.positions} positions, {max_usage.compute_ms / 1e3:.1f} s",
    ]


def benchmark_streaming(options: dict[str, Any]) -> list[str]:
    with Server() as server, skerry.connect(server.address) as remote:
        unary_s, streaming_s = time_medians(
            5, partial(remote.explain, **options), partial(remote.explain, **options, progress=max)
        )
    return ["streaming adds, 32 tokens", f"{streaming_s / unary_s - 1:+.1%}"]


def run_benchmark(gpt2: LocalModel, options_32: dict[str, Any]) -> None:
    smol = skerry.load(corpus.SMOL)
    rows = [
        *benchmark_generation(gpt2, GPT2),
        *benchmark_generation(smol, corpus.SMOL),
        benchmark_chats(smol),
        benchmark_streaming(options_32),
    ]
    print_table(["measure", "result"], rows)
