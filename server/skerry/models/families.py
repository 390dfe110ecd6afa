"""The supported decoder families. Each class overrides what differs from Llama."""

from collections.abc import Sequence
from typing import Any

from skerry.errors import ModelError
from skerry.models.decoder import Decoder, Module, Tensor
from skerry.models.rope import LAYER_TYPES, THETA, Config, normalize_rope


class Gpt2(Decoder):
    architecture = "GPT2LMHeadModel"
    has_grouped_heads = False

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        aliases = {
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        }
        aliased = {aliases[key]: value for key, value in config.items() if key in aliases}
        return {key: value for key, value in config.items() if key not in aliases} | aliased

    def get_blocks(self) -> Sequence[Module]:
        return list(self.base.h)

    def get_rotary(self, index: int) -> None:
        return None

    def get_attention_scale(self, index: int) -> float:
        scale = super().get_attention_scale(index) if self.config.scale_attn_weights else 1.0
        return scale / (index + 1) if self.config.scale_attn_by_inverse_layer_idx else scale

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return super().embed(tokens, positions) + self.layers.embed(self.base.wpe, positions)

    def compute_qkv(self, block: Module, x: Tensor) -> Sequence[Tensor]:
        qkv = self.layers.linear(block.attn.c_attn, self.apply_norm(block.ln_1, x))
        return list(qkv.split([self.config.hidden_size] * 3, dim=2))

    def finish_block(self, block: Module, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.layers.linear(block.attn.c_proj, attended)
        hidden = self.layers.linear(block.mlp.c_fc, self.apply_norm(block.ln_2, x))
        return x + self.layers.linear(block.mlp.c_proj, self.layers.activate(self.config.activation_function, hidden))

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.apply_norm(self.base.ln_f, x)


class GptNeoX(Decoder):
    architecture = "GPTNeoXForCausalLM"
    has_grouped_heads = False

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        theta, rotary_fraction = config.get("rotary_emb_base", THETA), config.get("rotary_pct", 0.25)
        config = normalize_rope(
            config | {"rope_theta": theta, "partial_rotary_factor": rotary_fraction}, is_partial_allowed=True
        )
        return config | {"rotary_emb_base": config["rope_theta"], "rotary_pct": config["partial_rotary_factor"]}

    @classmethod
    def reduce_rounding_error(cls, model: Module) -> None:
        """Zero the bias of the non-rotary key channels, which adds one constant to all of a query's scores.

        In Pythia that constant reaches 100,000, and the float32 error is then 0.07 in log-probability.
        """
        for block in model.gpt_neox.layers:
            attention = block.attention
            if (bias := attention.query_key_value.bias) is not None:
                bias.data.view(-1, 3, attention.head_size)[:, 1, attention.rotary_ndims :] = 0

    def compute_qkv(self, block: Module, x: Tensor) -> Sequence[Tensor]:
        def deinterleave(outputs: Tensor) -> Tensor:
            """Group the outputs as queries, keys, values. The checkpoint interleaves them by head."""
            return outputs.unflatten(0, (self.head_count, 3, -1)).transpose(0, 1).flatten(0, 2)

        qkv = self.layers.linear(
            block.attention.query_key_value, self.apply_norm(block.input_layernorm, x), deinterleave
        )
        return list(qkv.split([self.config.hidden_size] * 3, dim=2))

    def finish_block(self, block: Module, x: Tensor, attended: Tensor) -> Tensor:
        after_attention = x + self.layers.linear(block.attention.dense, attended)
        normed = self.apply_norm(
            block.post_attention_layernorm, x if self.config.use_parallel_residual else after_attention
        )
        hidden = self.activate(self.layers.linear(block.mlp.dense_h_to_4h, normed))
        return after_attention + self.layers.linear(block.mlp.dense_4h_to_h, hidden)

    def apply_final_norm(self, x: Tensor) -> Tensor:
        return self.apply_norm(self.base.final_layer_norm, x)


class Llama(Decoder):
    architecture = "LlamaForCausalLM"


class _GlobalSlidingWindow(Decoder):
    def get_window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window


class _PerLayerSlidingWindow(Decoder):
    def get_window(self, index: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[index] == "sliding_attention" else None


class _QkNorm(Decoder):
    """Normalizes queries and keys per head."""

    def project_qkv(self, attention: Module, x: Tensor) -> Sequence[Tensor]:
        def normalize_heads(layer: Module, rows: Tensor, head_count: int) -> Tensor:
            return self.apply_norm(layer, rows.reshape(1, -1, self.head_size)).reshape(
                1, -1, head_count * self.head_size
            )

        query, key, value = super().project_qkv(attention, x)
        return (
            normalize_heads(attention.q_norm, query, self.head_count),
            normalize_heads(attention.k_norm, key, self.kv_head_count),
            value,
        )


class Mistral(_GlobalSlidingWindow):
    architecture = "MistralForCausalLM"
    is_prefix_space_ignored = True

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        """transformers reads a Mistral that has `layer_types` as a Ministral."""
        return Ministral.normalize_config(config) if "layer_types" in config else super().normalize_config(config)


class Ministral(_PerLayerSlidingWindow):
    architecture = "MinistralForCausalLM"
    is_prefix_space_ignored = True

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        head_size = config.get("head_dim") or config.get("hidden_size", 4096) // config.get("num_attention_heads", 32)
        return super().normalize_config(config) | {"model_type": "ministral", "head_dim": head_size}


class Qwen2(_PerLayerSlidingWindow):
    architecture = "Qwen2ForCausalLM"


class Qwen3(_PerLayerSlidingWindow, _QkNorm):
    architecture = "Qwen3ForCausalLM"


class SmolLm3(_PerLayerSlidingWindow):
    architecture = "SmolLM3ForCausalLM"
    is_prefix_space_ignored = True

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        return normalize_rope(config, theta=2e6)

    def get_rotary(self, index: int) -> Module | None:
        return super().get_rotary(index) if self.config.no_rope_layers[index] else None  # Despite its name, 1 is RoPE.


class Olmo2(Decoder):
    architecture = "Olmo2ForCausalLM"
    is_prefix_space_ignored = True

    def compute_qkv(self, block: Module, x: Tensor) -> Sequence[Tensor]:
        query, key, value = self.project_qkv(block.self_attn, x)
        return self.apply_norm(block.self_attn.q_norm, query), self.apply_norm(block.self_attn.k_norm, key), value

    def finish_block(self, block: Module, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.apply_norm(block.post_attention_layernorm, self.layers.linear(block.self_attn.o_proj, attended))
        return x + self.apply_norm(block.post_feedforward_layernorm, self.apply_mlp(block.mlp, x))


class Phi3(_GlobalSlidingWindow):
    architecture = "Phi3ForCausalLM"
    is_prefix_space_ignored = True
    custom_class = "modeling_phi3.Phi3ForCausalLM"

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        """Early checkpoints call longrope "su" or "yarn"."""
        config = normalize_rope(config, rope_types=("default", "longrope", "su", "yarn"), is_partial_allowed=True)
        if scaling := config["rope_scaling"]:
            max_length, original = (config.get(f"{key}max_position_embeddings", 4096) for key in ("", "original_"))
            if scaling.get("attention_factor") or scaling.get("factor") not in (None, max_length / original):
                raise ModelError("longrope with a custom factor or attention_factor is not supported")
            config["rope_scaling"] = {"type": "longrope"} | {k: scaling.get(k) for k in ("short_factor", "long_factor")}
        return config

    @classmethod
    def get_context_length(cls, config: Any) -> int:
        """Return the original context length under longrope, which rescales all positions of a longer input."""
        max_length = super().get_context_length(config)
        return min(max_length, int(config.original_max_position_embeddings)) if config.rope_scaling else max_length

    def project_qkv(self, attention: Module, x: Tensor) -> Sequence[Tensor]:
        widths = [
            head_count * self.head_size for head_count in (self.head_count, self.kv_head_count, self.kv_head_count)
        ]
        return list(self.layers.linear(attention.qkv_proj, x).split(widths, dim=2))

    def project_gate_up(self, mlp: Module, x: Tensor) -> Sequence[Tensor]:
        return list(self.layers.linear(mlp.gate_up_proj, x).split([self.config.intermediate_size] * 2, dim=2))


class _Gemma(_PerLayerSlidingWindow):
    def get_attention_scale(self, index: int) -> float:
        return float(self.config.query_pre_attn_scalar**-0.5)

    def get_logit_cap(self) -> float | None:
        cap: float | None = self.config.final_logit_softcapping
        return cap

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return super().embed(tokens, positions) * self.config.hidden_size**0.5

    def finish_block(self, block: Module, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.apply_norm(block.post_attention_layernorm, self.layers.linear(block.self_attn.o_proj, attended))
        hidden = self.apply_mlp(block.mlp, self.apply_norm(block.pre_feedforward_layernorm, x))
        return x + self.apply_norm(block.post_feedforward_layernorm, hidden)

    def activate(self, x: Tensor) -> Tensor:
        return self.layers.activate(self.config.hidden_activation, x)

    def apply_norm(self, layer: Module, x: Tensor) -> Tensor:
        return self.layers.norm(layer, x, offset=1.0)


class Gemma2(_Gemma):
    architecture = "Gemma2ForCausalLM"

    def get_attention_cap(self) -> float | None:
        cap: float | None = self.config.attn_logit_softcapping
        return cap


class Gemma3(_Gemma, _QkNorm):
    architecture = "Gemma3ForCausalLM"

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        """Normalize `config`. Sliding-window layers have a separate rotary base, and no scaling."""
        by_type = config.get("rope_parameters") or {}
        if not by_type.keys() <= set(LAYER_TYPES):
            raise ModelError("rope_parameters for all layers at once are not supported: give them for each layer type")
        local_theta = config.get("rope_local_base_freq", THETA)
        local = normalize_rope({"rope_parameters": by_type.get("sliding_attention")}, local_theta, ["default"])
        full = normalize_rope(config | {"rope_parameters": by_type.get("full_attention")}, theta=1e6)
        return full | {"rope_local_base_freq": local["rope_theta"]}

    def get_rotary(self, index: int) -> Module | None:
        return self.base.rotary_emb_local if self.get_window(index) else self.base.rotary_emb


FAMILIES: dict[str, type[Decoder]] = {  # By the config's `model_type`.
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_neox": GptNeoX,
    "llama": Llama,
    "ministral": Ministral,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "smollm3": SmolLm3,
}
