"""Baseline implementations that score the same masks, and the FLOP lower bound. None uses Skerry's engine."""

import tempfile
import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from transformers import AutoModelForCausalLM, AutoTokenizer

from measure import time_call, time_medians
from skerry.engine.runtime import onnxruntime

GPT2 = "openai-community/gpt2"
BASELINE_TOKEN, SPACED_BASELINE_TOKEN = 62, 4808  # "_" and " _"
_SAMPLE_TOKENS = 5_000  # A baseline with more work than this is timed on a sample of its batches.

Target = int | list[int]  # A list gives one column per token.
Forward = Callable[[torch.Tensor], torch.Tensor]  # Token ids (batch, length) to the last position's logits.


class LastLogitsModel(torch.nn.Module):
    def __init__(self, dtype: torch.dtype, name: str = GPT2) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.eval().requires_grad_(False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # Not `logits_to_keep`: with frozen weights, its strided slice makes PyTorch copy the head for each row.
        return self.model.lm_head(self.model.transformer(tokens, use_cache=False).last_hidden_state[:, -1]).float()


class Baselines:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(GPT2)
        self.float32 = LastLogitsModel(torch.float32)

    def forward_all_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.float32.model(tokens).logits[:, -1]

    @staticmethod
    def load_bfloat16() -> Forward:
        return LastLogitsModel(torch.bfloat16)

    def export_onnx_forward(self) -> Forward:
        """Return transformers' forward pass exported to ONNX, run with onnxruntime's default options."""
        from optimum.exporters.onnx.model_configs import GPT2OnnxConfig

        class Config(GPT2OnnxConfig):
            # It is a partial, which Python 3.14 would bind like a method.
            NORMALIZED_CONFIG_CLASS = staticmethod(GPT2OnnxConfig.NORMALIZED_CONFIG_CLASS)

        model, example = self.float32.model, (torch.ones(2, 5, dtype=torch.long),)
        axes = {"input_names": ["tokens"], "dynamic_axes": {"tokens": [0, 1]}, "opset_version": 18, "dynamo": False}
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            with Config(model.config).patch_model_for_export(model):
                torch.onnx.export(self.float32, example, Path(directory, "plain.onnx"), **axes)
            session = onnxruntime.InferenceSession(Path(directory, "plain.onnx"), providers=["CPUExecutionProvider"])
        return lambda tokens: torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0])

    def score_texts(self, texts: Sequence[str], target: Target) -> np.ndarray:
        return self.score_sequences([self.tokenizer.encode(text or "<|endoftext|>") for text in texts], target)

    def score_sequences(self, encoded: Sequence[Sequence[int]], target: Target) -> np.ndarray:
        """Return the log-probability of `target` after each sequence, in float32, batched by length."""
        scores = np.empty((len(encoded), *np.shape(target)))
        for length in {len(tokens) for tokens in encoded}:
            rows = [row for row, tokens in enumerate(encoded) if len(tokens) == length]
            batch_size = min(64, max(2048 // length, 1))
            scores[rows] = compute_log_probs(
                self.float32, torch.tensor([encoded[row] for row in rows]), target, batch_size
            )
        return scores


class WordGame:
    """The target's log-probability when each masked word of a text becomes `_`, as Skerry masks it."""

    def __init__(self, baselines: Baselines, text: str, spans: Sequence[tuple[int, int]], target: int) -> None:
        self._baselines, self._target = baselines, target
        encoding = baselines.tokenizer(text, return_offsets_mapping=True)
        self._tokens, ends = encoding.input_ids, [end for _, end in encoding.offset_mapping]
        self._token_spans = [(bisect_right(ends, start), bisect_right(ends, end)) for start, end in spans]
        self._baseline_tokens = [
            SPACED_BASELINE_TOKEN if text[:start].endswith(" ") else BASELINE_TOKEN for start, _ in spans
        ]

    def __call__(self, masks: np.ndarray) -> np.ndarray:
        return self._baselines.score_sequences([self._apply_mask(mask) for mask in masks], self._target)

    def leave_one_out(self) -> np.ndarray:
        """Return each word's effect, running only the tokens after it and reusing the KV cache of those before it."""
        model = self._baselines.float32.model
        output = model.transformer(torch.tensor([self._tokens]), use_cache=True)
        cache, states = output.past_key_values, [output.last_hidden_state[0, -1]]
        for (start, end), baseline in zip(self._token_spans[::-1], self._baseline_tokens[::-1], strict=True):
            cache.crop(start)
            suffix = torch.tensor([[baseline, *self._tokens[end:]]])
            states.append(model.transformer(suffix, past_key_values=cache).last_hidden_state[0, -1].clone())
        full, *ablated = model.lm_head(torch.stack(states)).log_softmax(1)[:, self._target].tolist()
        return full - np.array(ablated[::-1])

    def _apply_mask(self, mask: np.ndarray) -> list[int]:
        tokens = list(self._tokens)
        for word in np.flatnonzero(~mask)[::-1]:
            tokens[slice(*self._token_spans[word])] = [self._baseline_tokens[word]]
        return tokens


def compute_log_probs(forward: Forward, sequences: torch.Tensor, target: Target, batch_size: int) -> np.ndarray:
    return torch.cat([forward(batch).log_softmax(1)[:, target] for batch in sequences.split(batch_size)]).numpy()


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. PyTorch's emulation is slower than float32."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def apply_masks(tokens: Sequence[int], masks: Any) -> torch.Tensor:
    """Replace masked tokens by the baseline token. `masks` has one column for each of the last tokens."""
    padded = np.pad(np.asarray(masks, bool), [(0, 0), (len(tokens) - masks.shape[1], 0)], constant_values=True)
    return torch.from_numpy(np.where(padded, tokens, [BASELINE_TOKEN] + [SPACED_BASELINE_TOKEN] * (len(tokens) - 1)))


def estimate_detection_seconds(forward: Forward, tokens: Sequence[int], n_features: int, batch_size: int = 20) -> float:
    """Estimate the time to score detection's p² + p + 2 masks from the median time of a sample of batches."""
    n_masks = n_features**2 + n_features + 2
    batch = apply_masks(tokens, np.random.default_rng(0).random((min(batch_size, n_masks), n_features)) < 0.5)
    (batch_s,) = time_medians(
        max(_SAMPLE_TOKENS // batch.numel(), 3), lambda: compute_log_probs(forward, batch, 0, batch_size)
    )
    return batch_s * n_masks / len(batch)


def count_matmul_flop(n_features: int, width: int = 768, layers: int = 12, vocabulary: int = 50257) -> float:
    """Count the FLOP of the linear layers and head on detection's tree. The last layer completes only scored rows."""
    positions = sum(min(2**i, i * i + i + 2) for i in range(1, n_features + 1))
    scored = n_features**2 + n_features + 2
    return 2 * width * (positions * (12 * layers - 10) * width + scored * (10 * width + vocabulary))


def create_flop_rate_meter() -> Callable[[], float]:
    """Return a function that measures onnxruntime's peak float32 FLOP/s: 256 rows through one cache-resident MLP."""
    rng, repeats = np.random.default_rng(0), 100
    weights = [rng.normal(size=shape).astype(np.float32) / shape[0] ** 0.5 for shape in [(768, 3072), (3072, 768)]]
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "up"], ["inner"]), helper.make_node("MatMul", ["inner", "down"], ["y"])],
        "rate",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [256, 768])],
        [helper.make_empty_tensor_value_info("y")],
        list(map(numpy_helper.from_array, weights, ["up", "down"], strict=True)),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    inputs = {"x": rng.normal(size=(256, 768)).astype(np.float32)}
    return lambda: (
        repeats * 4 * 256 * 768 * 3072 / time_call(lambda: [session.run(None, inputs) for _ in range(repeats)])
    )
