"""An encoder's forward pass, run over a chunk of whole inputs so that optimum can trace it.

The inputs' tokens are the rows of one sequence, with no padding. Only attention gathers them into a padded batch.
"""

import torch
from torch import Tensor, nn

from skerry.convert.operators import trace_operator
from skerry.models.encoders import Bert


class EncoderBody(nn.Module):
    """Token ids to what the last block needs for each input's first token, which is all that a classifier reads."""

    def __init__(self, encoder: Bert) -> None:
        super().__init__()
        self.config, self._encoder = encoder.config, encoder

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        types: Tensor,
        nodes: Tensor,
        slots: Tensor,
        places: Tensor,
        mask: Tensor,
        firsts: Tensor,
        first_mask: Tensor,
    ) -> Tensor:
        """Return each input's first row before the last block, concatenated with its attention output there.

        `nodes` index the distinct (token, position, type) rows, which are all that matters up to the first attention.
        `slots` (inputs, longest) has each input's rows, and `places` has each row's flat index in it. `mask` hides the
        slots past an input's end. `firsts` and `first_mask` are those of each input's first token.
        """
        encoder, layers, width = self._encoder, self._encoder.layers, self.config.hidden_size
        *blocks, last = encoder.get_blocks()
        x = encoder.embed(tokens[None], positions[None], types[None])
        for index, block in enumerate(blocks):
            projected = layers.fused_linear("qkv", [block.query, block.key, block.value], x)
            if index == 0:
                x, *projected = (rows.index_select(1, nodes) for rows in (x, *projected))
            query, key, value = (self._gather_batch(rows, slots) for rows in projected)
            attended = self._attend(query, key, value, mask)
            x = encoder.finish_block(block, x, attended.reshape(1, -1, width).index_select(1, places))
        if not blocks:
            x = x.index_select(1, nodes)
        key, value = (self._gather_batch(rows, slots) for rows in layers.fused_linear("kv", [last.key, last.value], x))
        x = x.index_select(1, firsts)
        attended = self._attend(layers.linear(last.query, x).reshape(-1, 1, width), key, value, first_mask)
        return torch.cat([x.reshape(-1, width), attended.reshape(-1, width)], dim=1)

    def _gather_batch(self, rows: Tensor, slots: Tensor) -> Tensor:
        batch = torch.empty(int(slots.shape[0]), int(slots.shape[1]), self.config.hidden_size)
        return trace_operator("Gather", rows.reshape(-1, self.config.hidden_size), slots, like=[batch])[0]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        head_count = self.config.num_attention_heads
        scale = float((self.config.hidden_size // head_count) ** -0.5)
        attributes = {"q_num_heads_i": head_count, "kv_num_heads_i": head_count, "scale_f": scale}
        return trace_operator("Attention", query, key, value, mask, like=[query], **attributes)[0]


class EncoderHead(nn.Module):
    """The body's rows to logits. It finishes the last block, whose weights are therefore read once for many chunks."""

    def __init__(self, encoder: Bert) -> None:
        super().__init__()
        self.config, self._encoder = encoder.config, encoder

    def forward(self, hidden: Tensor) -> Tensor:
        encoder, width = self._encoder, self.config.hidden_size
        x, attended = hidden[None].split([width, width], dim=2)
        logits: Tensor = encoder.classify(encoder.finish_block(encoder.get_blocks()[-1], x, attended))
        return logits.reshape(-1, self.config.num_labels)
