"""Resolves a model name to a checkpoint and an optional LoRA adapter."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from skerry.errors import ModelError
from skerry.models.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHT_INDEX,
    Checkpoint,
    find_local_directory,
)
from skerry.models.config import CLASSIFIER_SUFFIX, UNSUPPORTED_HEAD_ADVICE, is_classifier, normalize_config
from skerry.models.cross_encoder import CrossEncoderSettings, read_cross_encoder
from skerry.models.manifest import WEIGHTS
from skerry.models.weights import read_tensor_shapes

_UNSUPPORTED_OPTIONS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
_OUTPUT_LAYERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")  # One row per label.
ADAPTER_PREFIX = "base_model.model."  # The prefix of tensor names in an adapter's file.


@dataclass(frozen=True)
class ModelSource:
    base: Checkpoint
    config: dict[str, Any]  # The base's config, after `normalize_config`.
    adapter: Checkpoint | None = None

    @classmethod
    def find(cls, model: str) -> ModelSource:
        """Resolve `model`, and raise `ModelError` if its configs have an unsupported setting."""
        checkpoint = Checkpoint.find(model)
        adapter_config = checkpoint.read_adapter_config()
        if adapter_config is None:
            return cls(checkpoint, normalize_config(checkpoint.read_config()))
        _check_adapter(adapter_config)
        base = checkpoint if _has_base_weights(checkpoint) else _find_base(checkpoint, adapter_config)
        config, task = base.read_config(), adapter_config.get("task_type")
        if task == "SEQ_CLS":
            config = _apply_adapter_head(config, checkpoint)
        elif task and is_classifier(config.get("architectures")):
            raise ModelError(f"the adapter's task is {task}, but its base, {base.name}, is a classifier")
        return cls(base, normalize_config(config), checkpoint)

    @property
    def is_classifier(self) -> bool:
        return is_classifier(self.config.get("architectures"))

    @cached_property
    def cross_encoder(self) -> CrossEncoderSettings | None:
        """The settings that sentence-transformers saved with a classifier. An adapter does not inherit its base's."""
        return read_cross_encoder(self.adapter or self.base, self.config) if self.is_classifier else None

    @property
    def name(self) -> str:
        return (self.adapter or self.base).name

    @property
    def revision(self) -> str:
        """The hub's commit, if one commit determines all the weights."""
        return self.base.commit if self.adapter in (None, self.base) else ""

    def compute_fingerprint(self) -> str:
        """Return a digest of every file and setting that an export reads."""
        parts = sorted(checkpoint.compute_fingerprint() for checkpoint in {self.base, self.adapter} if checkpoint)
        if self.is_classifier:
            parts.append(repr(self.cross_encoder))
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _check_adapter(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ModelError(
            f"{config.get('peft_type')!r} adapters are not supported, only LoRA: "
            "if peft can merge this one, save the merged model and load that"
        )
    if config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS"):
        raise ModelError(f"the adapter's task is {config['task_type']}, and {UNSUPPORTED_HEAD_ADVICE}")
    for option in _UNSUPPORTED_OPTIONS:
        if config.get(option):
            raise ModelError(f"a LoRA adapter with {option} is not supported: it must merge into the plain layers")


def _apply_adapter_head(config: dict[str, Any], adapter: Checkpoint) -> dict[str, Any]:
    """Return the base's `config` as a classifier with the adapter's head. The base may have another head or none.

    The adapter's weights give the number of labels. Their names are in a config beside it, or else in the base's.
    """
    if adapter.fetch_optional(CONFIG):
        overrides = adapter.read_config()
        config = _remove_label_keys(config) | {
            key: overrides[key] for key in (*_LABEL_KEYS, "pad_token_id") if key in overrides
        }
    shapes = read_tensor_shapes(adapter.fetch_required(ADAPTER_WEIGHTS))
    label_count = next(
        (shapes[name][0] for layer in _OUTPUT_LAYERS if (name := ADAPTER_PREFIX + layer) in shapes), None
    )
    if label_count and label_count != (len(config.get("id2label") or ()) or config.get("num_labels", 2)):
        config = _remove_label_keys(config) | {"num_labels": label_count}
    return config | {"architectures": [f"AutoModel{CLASSIFIER_SUFFIX}"]}


def _remove_label_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _LABEL_KEYS}


def _has_base_weights(adapter: Checkpoint) -> bool:
    if adapter.fetch_optional(CONFIG) is None:
        return False
    has_pickle = any(adapter.directory.glob("pytorch_model*.bin"))  # Rejected later, and not replaced by other weights.
    return has_pickle or adapter.fetch_file(WEIGHTS, WEIGHT_INDEX) is not None


def _find_base(adapter: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"set base_model_name_or_path in {adapter.name}'s {ADAPTER_CONFIG}"
    if not name:
        raise ModelError(f"the adapter names no base model: {advice}")
    try:
        base = Checkpoint.find(f"{name}@{revision}" if revision and not find_local_directory(name) else name)
    except ModelError as error:
        raise ModelError(f"the adapter's base model was not found ({error}): {advice}") from error
    if base.read_adapter_config() is not None:
        raise ModelError(f"the adapter's base, {name}, has an adapter itself: merge that one first, or {advice}")
    return base
