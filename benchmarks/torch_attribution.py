"""Other methods that attribute an answer to its sources, in float32 PyTorch, for a Llama-style model."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, DynamicCache

from reference import Case, Input

ABLATION_COUNT = 64


def sample_ablations(case: Case) -> list[Input]:
    """Return ContextCite's ablated inputs (Cohen-Wang et al., 2024). `case` must set `delete`."""
    return [case.build_input(set(np.flatnonzero(~mask).tolist())) for mask in _sample_masks(case)]


def fit_lasso(case: Case, log_probs: Sequence[float]) -> np.ndarray:
    """Return ContextCite's default fit: a lasso from the ablation masks to the answer's log-odds per token."""
    log_odds = np.asarray(log_probs) - np.log(-np.expm1(log_probs))
    scaler = StandardScaler()
    lasso = Lasso(alpha=0.01).fit(scaler.fit_transform(_sample_masks(case).astype(float)), log_odds / len(case.answer))
    return lasso.coef_ / scaler.scale_


def _sample_masks(case: Case) -> np.ndarray:
    return np.random.default_rng(0).random((ABLATION_COUNT, len(case.units))) < 0.5


class TorchAttributor:
    """Each method runs the head only on the answer's rows, and computes no weight gradients."""

    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)

    def compute_log_prob(self, model_input: Input, cache: DynamicCache | None = None) -> float:
        """Return the answer's log-probability. Tokens that are already in `cache` are not recomputed."""
        tokens = _build_input_ids(model_input)[:, 0 if cache is None else cache.get_seq_length() :]
        output = self.model.model(tokens, past_key_values=cache, use_cache=cache is not None)
        return float(self._score_answer(output.last_hidden_state, model_input))

    def score_leave_one_out(self, case: Case, units: Sequence[int], cache: DynamicCache) -> list[float]:
        """Return the answer's log-probability without each of `units` (ascending). `cache` holds the unmasked input."""
        log_probs = []
        for unit in reversed(units):
            cache.crop(case.units[unit].token_start)
            log_probs.append(self.compute_log_prob(case.build_input([unit]), cache))
        return log_probs[::-1]

    def compute_gradient_times_input(self, model_input: Input) -> np.ndarray:
        """Return |embedding · gradient of the answer's log-probability| for each token.

        The signed value finds far fewer sources. The norm of the elementwise product finds about as many.
        """
        embeddings = self.model.model.embed_tokens(_build_input_ids(model_input)).requires_grad_()
        states = self.model.model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        self._score_answer(states, model_input).backward()
        return (embeddings.grad * embeddings.detach())[0].sum(1).abs().numpy()

    def compute_attention(self, model_input: Input) -> np.ndarray:
        """Return the answer's attention to each token times its value norm, normalised per head and averaged.

        Only the answer's rows need their weights, so the rest of the prompt runs with the fused kernel.
        """
        tokens, n_rows = _build_input_ids(model_input), len(model_input.answer)
        cache = self.model.model(tokens[:, :-n_rows], use_cache=True).past_key_values
        self.model.set_attn_implementation("eager")
        by_layer = self.model.model(tokens[:, -n_rows:], past_key_values=cache, output_attentions=True).attentions
        self.model.set_attn_implementation("sdpa")
        weights = torch.cat(by_layer)  # (layers, heads, rows, tokens)
        norms = torch.cat([layer.values.norm(dim=-1) for layer in cache.layers])
        weighted = weights * norms.repeat_interleave(weights.shape[1] // norms.shape[1], dim=1)[:, :, None]
        return (weighted / weighted.sum(-1, keepdim=True)).mean((0, 1, 2)).numpy()

    def _score_answer(self, states: torch.Tensor, model_input: Input) -> torch.Tensor:
        log_probs = self.model.lm_head(states[0, -len(model_input.answer) :]).log_softmax(1)
        return log_probs[range(len(model_input.answer)), model_input.answer].sum()


def _build_input_ids(model_input: Input) -> torch.Tensor:
    return torch.tensor([model_input.prompt + model_input.answer[:-1]])
