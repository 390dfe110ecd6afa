"""Loads a checkpoint's config and weights with transformers 4, whichever version saved them."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    Olmo2PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from skerry.convert.progress import Progress
from skerry.errors import ModelError
from skerry.models.checkpoint import ADAPTER_WEIGHTS
from skerry.models.config import UNSUPPORTED_HEAD_ADVICE, drop_buffers, is_classifier
from skerry.models.source import ADAPTER_PREFIX, ModelSource
from skerry.models.weights import read_tensor_names

# Pretraining weights that a base model may have, and that a classifier does not use.
_POOLER_PREFIX = "roberta.pooler."
_PRETRAINING_HEADS = ("lm_head.", "embed_out.", "cls.", "vocab_")


class Olmo2ForSequenceClassification(GenericForSequenceClassification, Olmo2PreTrainedModel):
    """transformers has it only from version 5."""


def load_config(source: ModelSource) -> Any:
    try:
        return AutoConfig.for_model(**source.config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the config of {source.base.name} is not valid: {error}") from error


def create_empty_model(config: Any) -> Any:
    """Create the model with its weights on the meta device, so that they take no memory."""
    try:
        with init_empty_weights(include_buffers=False):
            model = _get_model_class(config)(copy.deepcopy(config))
    except Exception as error:  # transformers and PyTorch raise nothing narrower.
        raise ModelError(f"cannot create a model from the checkpoint's config: {error!r}") from error
    model.tie_weights()
    return model


def load_model(source: ModelSource, weight_files: list[Path], empty_model: Any, progress: Progress) -> Any:
    """Load float32 weights for the architecture of `empty_model`, and reject weights that do not match it.

    transformers gets the tensors and not the directory, where it would load an adapter automatically.
    """
    name = source.base.name
    tensors: dict[str, torch.Tensor] = {}
    for path in weight_files:
        read_tensor_names(path)  # Raises with the path if the file is corrupt.
        tensors |= load_file(path)  # Views of the file.
    if source.is_classifier:
        tensors = _select_classifier_tensors(source, tensors, empty_model)
    for key in progress.track_stage("reading the weights", list(tensors)):
        tensors[key] = tensors[key].float()

    config = copy.deepcopy(empty_model.config)
    keys = {module: f"{path}.weight" for path, module in empty_model.named_modules()}
    embedding = keys[empty_model.get_input_embeddings()].partition(".")[2]  # A checkpoint may omit the base prefix.
    if keys.get(empty_model.get_output_embeddings()) in tensors and any(key.endswith(embedding) for key in tensors):
        config.tie_word_embeddings = False  # As in transformers 5, a stored head overrides the config.
    try:
        model, report = _get_model_class(config).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",  # Fused attention ignores GPT-2's options for scaling.
            output_loading_info=True,
        )
    except Exception as error:  # transformers and PyTorch raise nothing narrower.
        raise ModelError(f"cannot load the weights of {name} with its config: {error!r}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
        raise ModelError(f"{name} lacks weights: {', '.join(missing[:5])}")
    if unused := drop_buffers(report["unexpected_keys"]):
        raise ModelError(
            f"{name} has weights that a {type(model).__name__} of its config would ignore "
            f"({', '.join(unused[:5])}), and {UNSUPPORTED_HEAD_ADVICE}"
        )
    return model.eval()


def tie_equal_head(model: Any) -> None:
    """Tie a head that equals the embedding to it, so that the export stores the weight once."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight


def _get_model_class(config: Any) -> Any:
    if not is_classifier(config.architectures):
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if config.model_type == "olmo2":
        return Olmo2ForSequenceClassification
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]


def _select_classifier_tensors(
    source: ModelSource, tensors: dict[str, torch.Tensor], empty_model: Any
) -> dict[str, torch.Tensor]:
    """Return the `tensors` that a classifier uses. An adapter's head replaces its base's."""
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(_POOLER_PREFIX)}
    if not source.adapter:
        return tensors
    prefix, model_keys = f"{empty_model.base_model_prefix}.", empty_model.state_dict().keys()
    tensors = {
        prefix + key if prefix + key in model_keys else key: tensor  # A checkpoint without a head omits the prefix.
        for key, tensor in tensors.items()
        if not key.startswith((*_PRETRAINING_HEADS, _POOLER_PREFIX.removeprefix(prefix)))
    }
    for key, tensor in load_file(source.adapter.fetch_required(ADAPTER_WEIGHTS)).items():
        if (name := key.removeprefix(ADAPTER_PREFIX)) in model_keys:
            tensors[name] = tensor
    return tensors
