"""A family's forward pass, run over a chunk of the prefix tree so that optimum can trace it.

Nodes are the rows of one sequence. After the last layer's keys and values, only the scored rows are computed.
"""

from typing import Any

import torch
from torch import Tensor, nn

from skerry.convert.operators import TracedLayers, trace_operator
from skerry.engine.runtime import MASKED_LOGIT
from skerry.models.config import get_family
from skerry.models.decoder import Decoder

_MAX_CONTEXT = 32_768  # A chunk's attention scores grow with it.
_MAX_ENCODER_CONTEXT = 2_048  # An input runs whole, so its attention scores grow with its square.


def get_max_context(config: Any) -> int:
    family = get_family(config.model_type)
    return min(family.get_context_length(config), _MAX_ENCODER_CONTEXT if family.is_encoder else _MAX_CONTEXT)


class DecoderBody(nn.Module):
    """Token ids to final hidden states."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.config, self._decoder = decoder.config, decoder
        indices, context = range(len(decoder.get_blocks())), get_max_context(decoder.config)
        self._rotaries = [decoder.get_rotary(index) for index in indices]
        self._windows = [window if window and window < context else None for window in map(decoder.get_window, indices)]
        self.cache_count = 2 * len(indices) + any(self._windows)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        nodes: Tensor,
        mask: Tensor,
        scored: Tensor,
        keep: Tensor,
        past: list[Tensor],
    ) -> tuple[Tensor, ...]:
        """Run one chunk. Return the hidden states of the `scored` rows, then the next chunk's `past`.

        `nodes` index the distinct (token, position) rows, which are all that matters up to the first attention.
        `past` is each layer's keys and values, then their positions if a layer has a window. `keep` selects this
        chunk's ancestors from it.
        """
        decoder, blocks = self._decoder, self._decoder.get_blocks()
        x = decoder.embed(tokens[None], positions[None])
        angles = {rotary: _compute_cos_sin(rotary, positions) for rotary in dict.fromkeys(filter(None, self._rotaries))}
        masks, cached_positions = self._build_masks(mask, positions, nodes, past[-1], keep)
        present: list[Tensor] = []
        for index, block in enumerate(blocks):
            query, key, value = decoder.compute_qkv(block, x)
            if rotary := self._rotaries[index]:
                query = self._apply_rotary(query, decoder.head_count, *angles[rotary])
                key = self._apply_rotary(key, decoder.kv_head_count, *angles[rotary])
            if index == 0:
                x, query, key, value = (rows.index_select(1, nodes) for rows in (x, query, key, value))
                angles = {rotary: [rows.index_select(1, nodes) for rows in pair] for rotary, pair in angles.items()}
            mask = masks[self._windows[index]]
            if index == len(blocks) - 1:
                x, query, mask = x.index_select(1, scored), query.index_select(1, scored), mask.index_select(0, scored)
            ancestors = [cached.index_select(2, keep) for cached in past[2 * index : 2 * index + 2]]
            attended, *cache = trace_operator(
                "Attention",
                query,
                key,
                value,
                mask,
                *ancestors,
                like=[query, *ancestors],
                **self._get_attention_attributes(index),
            )
            present += cache
            x = decoder.finish_block(block, x, attended)
        return decoder.apply_final_norm(x).reshape(-1, self.config.hidden_size), *present, *cached_positions

    def _build_masks(
        self, mask: Tensor, positions: Tensor, nodes: Tensor, past_positions: Tensor, keep: Tensor
    ) -> tuple[dict[int | None, Tensor], list[Tensor]]:
        """Return the mask for each window, and the keys' positions if there is a window.

        The positions have the shape of a layer's keys, so the engine handles them as part of the KV cache and
        needs no logic for windows.
        """
        masks: dict[int | None, Tensor] = {None: mask}
        if not any(self._windows):
            return masks, []
        query_positions = positions.float().index_select(0, nodes)
        new_positions = query_positions.reshape(1, 1, -1, 1) + torch.zeros(
            1, self._decoder.kv_head_count, 1, self._decoder.head_size
        )
        key_positions = torch.cat([past_positions.index_select(2, keep), new_positions], dim=2)
        distances = query_positions.reshape(-1, 1) - key_positions[:, :1, :, :1].reshape(1, -1)
        for window in dict.fromkeys(filter(None, self._windows)):
            masks[window] = torch.where(distances < float(window), mask, torch.tensor(float(MASKED_LOGIT)))
        return masks, [key_positions]

    def _apply_rotary(self, x: Tensor, head_count: int, cos: Tensor, sin: Tensor) -> Tensor:
        width = 2 * int(cos.shape[2])
        partial_attributes = {} if width == self._decoder.head_size else {"rotary_embedding_dim_i": width}
        return trace_operator("RotaryEmbedding", x, cos, sin, like=[x], num_heads_i=head_count, **partial_attributes)[0]

    def _get_attention_attributes(self, index: int) -> dict[str, Any]:
        """Return the attributes of block `index`'s `Attention`."""
        decoder, cap = self._decoder, self._decoder.get_attention_cap()
        attributes = {"q_num_heads_i": decoder.head_count, "kv_num_heads_i": decoder.kv_head_count}
        return attributes | {"scale_f": decoder.get_attention_scale(index)} | ({"softcap_f": float(cap)} if cap else {})


def _compute_cos_sin(rotary: Any, positions: Tensor) -> list[Tensor]:
    angles = positions.reshape(1, -1, 1).float() * rotary.inv_freq
    gain = float(rotary.attention_scaling)
    return [angles.cos() * gain, angles.sin() * gain]


class TokenHead(nn.Module):
    """Final hidden states to a few scores, so that no vocabulary-wide array leaves the device."""

    def __init__(self, decoder: Decoder, layers: TracedLayers) -> None:
        super().__init__()
        self.config, self._cap, self._layers = decoder.config, decoder.get_logit_cap(), layers

    def forward(self, hidden: Tensor, reads: Tensor, ranked: Tensor, count: Tensor) -> tuple[Tensor, ...]:
        """Return the scores at `reads`, and the `count` best tokens of each `ranked` row.

        `reads` index the flattened (rows, vocabulary) scores.
        """
        logits = self._layers.compute_logits(hidden)
        if self._cap:
            logits = (logits / float(self._cap)).tanh() * float(self._cap)
        log_probs = logits.log_softmax(1)
        rows = log_probs.index_select(0, ranked)
        top_log_probs, top_tokens = trace_operator("TopK", rows, count, like=[rows, rows.long()])
        (top_logits,) = trace_operator(
            "GatherElements", logits.index_select(0, ranked), top_tokens, like=[rows], axis_i=1
        )
        return log_probs.take(reads), logits.take(reads), top_tokens, top_log_probs, top_logits


class ScoreHead(nn.Module):
    """Final hidden states to a classifier's logits."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.config, self._decoder = decoder.config, decoder

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._decoder.classify(hidden[None])
        return logits.reshape(-1, self.config.num_labels)
