"""The supported encoder families. Each class overrides what differs from BERT."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from skerry.errors import ModelError
from skerry.models.decoder import Family, Module, Tensor
from skerry.models.rope import Config


class Block(NamedTuple):
    """The layers of one block. Each norm follows its residual sum."""

    query: Module
    key: Module
    value: Module
    output: Module
    attention_norm: Module
    up: Module
    down: Module
    final_norm: Module


class Bert(Family):
    is_encoder = True

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        if (embedding_type := config.get("position_embedding_type") or "absolute") != "absolute":
            raise ModelError(f"position_embedding_type {embedding_type!r} is not supported: only 'absolute' is")
        if config.get("is_decoder"):
            raise ModelError("is_decoder is not supported: in an encoder, attention is bidirectional")
        return config | {"position_embedding_type": "absolute"}

    @classmethod
    def get_pad_token(cls, config: Any) -> int | None:
        return None

    def get_blocks(self) -> Sequence[Block]:
        def create_block(layer: Module) -> Block:
            attention, output = layer.attention.self, layer.attention.output
            mlp = layer.intermediate.dense, layer.output.dense, layer.output.LayerNorm
            return Block(attention.query, attention.key, attention.value, output.dense, output.LayerNorm, *mlp)

        return list(map(create_block, self.base.encoder.layer))

    def embed(self, tokens: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        tables, embed = self.base.embeddings, self.layers.embed
        x = embed(tables.word_embeddings, tokens)
        if hasattr(tables, "token_type_embeddings"):
            x = x + embed(tables.token_type_embeddings, types)
        return self.layers.norm(tables.LayerNorm, x + embed(tables.position_embeddings, positions))

    def finish_block(self, block: Block, x: Tensor, attended: Tensor) -> Tensor:
        """Compute a block's output from its input `x` and its attention output `attended`."""
        linear, norm = self.layers.linear, self.layers.norm
        x = norm(block.attention_norm, x + linear(block.output, attended))
        return norm(block.final_norm, x + linear(block.down, self.activate(linear(block.up, x))))

    def activate(self, x: Tensor) -> Tensor:
        return self.layers.activate(self.config.hidden_act, x)

    def classify(self, x: Tensor) -> Tensor:
        return self.layers.linear(self.model.classifier, self.layers.linear(self.base.pooler.dense, x).tanh())


class DistilBert(Bert):
    def get_blocks(self) -> Sequence[Block]:
        def create_block(layer: Module) -> Block:
            attention, mlp = layer.attention, (layer.ffn.lin1, layer.ffn.lin2, layer.output_layer_norm)
            return Block(
                attention.q_lin, attention.k_lin, attention.v_lin, attention.out_lin, layer.sa_layer_norm, *mlp
            )

        return list(map(create_block, self.base.transformer.layer))

    def activate(self, x: Tensor) -> Tensor:
        return self.layers.activate(self.config.activation, x)

    def classify(self, x: Tensor) -> Tensor:
        return self.layers.linear(self.model.classifier, self.layers.linear(self.model.pre_classifier, x).relu())


class Roberta(Bert):
    """Position ids start at `pad_token_id + 1`. A pad token has the position id `pad_token_id`."""

    @classmethod
    def normalize_config(cls, config: Config) -> Config:
        pad_token_id = config.get("pad_token_id", 1)
        if not isinstance(pad_token_id, int) or pad_token_id < 0:
            raise ModelError(f"pad_token_id {pad_token_id!r} is not supported: RoBERTa's positions start after that id")
        return super().normalize_config(config)

    @classmethod
    def get_context_length(cls, config: Any) -> int:
        return super().get_context_length(config) - int(config.pad_token_id) - 1

    @classmethod
    def get_pad_token(cls, config: Any) -> int | None:
        return int(config.pad_token_id)

    def embed(self, tokens: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        return super().embed(tokens, positions + (self.config.pad_token_id + 1), types)

    def classify(self, x: Tensor) -> Tensor:
        head = self.model.classifier
        return self.layers.linear(head.out_proj, self.layers.linear(head.dense, x).tanh())


ENCODERS: dict[str, type[Bert]] = {  # By the config's `model_type`.
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
