"""Llama's forward pass, as hooks that other families override. `convert/tracing.py` traces it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from skerry.models.rope import Config, normalize_rope

# PyTorch's types. This package does not import it, because a config is checked without it.
Tensor = Any  # Of shape (1, rows, width).
Module = Any


class Layers(Protocol):
    """Applies a model's layers to traced tensors. The methods are named for their operators, as in PyTorch."""

    def embed(self, table: Module, indices: Tensor) -> Tensor: ...

    def linear(self, layer: Module, x: Tensor, reorder: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Apply `layer`. `reorder` permutes the outputs, along the first axis of the weight and the bias."""

    def fused_linear(self, name: str, layers: Sequence[Module], x: Tensor) -> Sequence[Tensor]:
        """Apply linear `layers` to `x` as one matmul, whose weight is named `name`."""

    def norm(self, layer: Module, x: Tensor, offset: float = 0.0) -> Tensor:
        """Apply a layer norm or an RMS norm, whose gain is its weight plus `offset`."""

    def activate(self, name: str, x: Tensor) -> Tensor: ...


def get_base_model(model: Module) -> Module:
    """Return `model` without its head. In transformers 4, Gemma 3's `base_model` is the whole model."""
    return next(model.children())


class Family:
    """One family's config and forward pass, over a transformers model."""

    is_encoder: ClassVar[bool] = False
    custom_class: ClassVar[str | None] = None  # An `auto_map` class that transformers also implements.
    is_prefix_space_ignored: ClassVar[bool] = False  # Whether transformers 5 ignores a Llama `add_prefix_space`.

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        """Return `config` with the keys that transformers 4 reads, or raise `ModelError`."""
        return normalize_rope(config)

    @classmethod
    def get_context_length(cls, config: Any) -> int:
        """Return the maximum input length. In a decoder, a position's state must depend only on earlier tokens."""
        return int(config.max_position_embeddings)

    @classmethod
    def reduce_rounding_error(cls, model: Module) -> None:
        """Modify the weights in place to reduce rounding error. The outputs stay mathematically equal."""

    @classmethod
    def get_pad_token(cls, config: Any) -> int | None:
        """Return the pad token that a classifier skips, if any. An id such as -1 matches no token."""
        token: int | None = config.pad_token_id
        return token if token in range(config.vocab_size) else None

    def __init__(self, model: Module, layers: Layers) -> None:
        self.model, self.config, self.base, self.layers = model, model.config, get_base_model(model), layers

    def classify(self, x: Tensor) -> Tensor:
        """Compute a classifier's logits from the final hidden state of the pooled token."""
        return self.layers.linear(self.model.score, x)


class Decoder(Family):
    """A family with causal attention."""

    architecture: ClassVar[str]  # The transformers class with the next-token head.
    has_grouped_heads: ClassVar[bool] = True  # Whether query heads may share keys and values.

    def __init__(self, model: Module, layers: Layers) -> None:
        super().__init__(model, layers)
        self.head_count: int = self.config.num_attention_heads
        self.kv_head_count: int = self.config.num_key_value_heads if self.has_grouped_heads else self.head_count
        self.head_size: int = getattr(self.config, "head_dim", None) or self.config.hidden_size // self.head_count

    def get_blocks(self) -> Sequence[Module]:
        return list(self.base.layers)

    def get_rotary(self, index: int) -> Module | None:
        """Return the rotary embedding of block `index`'s queries and keys."""
        return self.base.rotary_emb

    def get_window(self, index: int) -> int | None:
        """Return the sliding window of block `index`, including the query's position, or None for full attention."""
        return None

    def get_attention_scale(self, index: int) -> float:
        """Return the factor of block `index`'s attention scores."""
        return float(self.head_size**-0.5)

    def get_attention_cap(self) -> float | None:
        """Return the soft cap of the attention scores."""
        return None

    def get_logit_cap(self) -> float | None:
        """Return the soft cap of the logits."""
        return None

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.layers.embed(self.base.get_input_embeddings(), tokens)

    def compute_qkv(self, block: Module, x: Tensor) -> Sequence[Tensor]:
        """Compute a block's queries, keys and values, before the rotary embedding."""
        return self.project_qkv(block.self_attn, self.apply_norm(block.input_layernorm, x))

    def finish_block(self, block: Module, x: Tensor, attended: Tensor) -> Tensor:
        """Compute a block's output from its input `x` and its attention output `attended`."""
        x = x + self.layers.linear(block.self_attn.o_proj, attended)
        return x + self.apply_mlp(block.mlp, self.apply_norm(block.post_attention_layernorm, x))

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.apply_norm(self.base.norm, x)

    def project_qkv(self, attention: Module, x: Tensor) -> Sequence[Tensor]:
        return self.layers.fused_linear("qkv_proj", [attention.q_proj, attention.k_proj, attention.v_proj], x)

    def apply_mlp(self, mlp: Module, x: Tensor) -> Tensor:
        gate, up = self.project_gate_up(mlp, x)
        return self.layers.linear(mlp.down_proj, self.activate(gate) * up)

    def project_gate_up(self, mlp: Module, x: Tensor) -> Sequence[Tensor]:
        return self.layers.fused_linear("gate_up_proj", [mlp.gate_proj, mlp.up_proj], x)

    def activate(self, x: Tensor) -> Tensor:
        return self.layers.activate(self.config.hidden_act, x)

    def apply_norm(self, layer: Module, x: Tensor) -> Tensor:
        return self.layers.norm(layer, x)
