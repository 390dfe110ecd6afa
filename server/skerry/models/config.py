"""Validates a checkpoint's config: each key that affects the forward pass is applied, or rejected by name.

transformers 5 is the reference for what a key means, whichever version wrote it.
"""

from collections.abc import Iterable
from typing import Any

from skerry.errors import ModelError
from skerry.models.decoder import Family
from skerry.models.encoders import ENCODERS
from skerry.models.families import FAMILIES
from skerry.models.rope import LAYER_TYPES

CLASSIFIER_SUFFIX = "ForSequenceClassification"  # The suffix of a classifier's architecture name.
UNSUPPORTED_HEAD_ADVICE = (
    "Skerry loads only next-token models and sequence classifiers. Explain any other through `skerry.explain_function`"
)
_UNSUPPORTED_KEYS = {
    "quantization_config": "export the unquantized checkpoint",
    "per_layer_config": "all layers must have the same config",
    "pruned_heads": "all layers must have the same config",
    "transformers_weights": "the weights must be in model.safetensors or its shards",
    "use_bidirectional_attention": "in the prefix tree, attention must be causal",
}
_BUFFER_SUFFIXES = (
    ".attn.bias",
    ".attention.bias",
    ".crossattention.bias",
    ".masked_bias",
    ".inv_freq",
    ".position_ids",
)


def normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Validate `config`, and return it with the keys that transformers 4 reads."""
    _check_architecture(config)
    family = get_family(config["model_type"])
    if not family.is_encoder:
        _check_attention(config)
    return family.normalize_config(config)


def get_family(model_type: Any) -> type[Family]:
    if model_type not in (*FAMILIES, *ENCODERS):
        raise ModelError(
            f"the architecture {model_type!r} is not supported: Skerry runs the decoders {', '.join(FAMILIES)}, and "
            f"classifiers of those and of {', '.join(ENCODERS)}. Explain any other through `skerry.explain_function`"
        )
    return FAMILIES.get(model_type) or ENCODERS[model_type]


def is_classifier(architectures: Iterable[str] | None) -> bool:
    return any(name.endswith(CLASSIFIER_SUFFIX) for name in architectures or ())


def drop_buffers(names: Iterable[str]) -> list[str]:
    """Return the sorted tensor `names`, without the buffers that old versions of transformers saved."""
    return sorted(name for name in names if not name.endswith(_BUFFER_SUFFIXES))


def _check_architecture(config: dict[str, Any]) -> None:
    family, architectures = get_family(config.get("model_type")), config.get("architectures") or ()
    for head in ("ForCausalLM", CLASSIFIER_SUFFIX) if is_classifier(architectures) else ("ForCausalLM",):
        custom_class = (config.get("auto_map") or {}).get(f"AutoModel{head}")  # May have a "repository--" prefix.
        if custom_class and custom_class.rpartition("--")[2].replace(head, "ForCausalLM") != family.custom_class:
            raise ModelError("the checkpoint requires custom code (auto_map), which Skerry does not run")
    supported = [decoder.architecture.lower() for decoder in FAMILIES.values()]  # Early configs have "LLaMA".
    for architecture in architectures:
        if architecture.lower() not in supported and not is_classifier([architecture]):
            raise ModelError(f"the checkpoint is a {architecture}, and {UNSUPPORTED_HEAD_ADVICE}")
    if family.is_encoder and not is_classifier(architectures):
        raise ModelError(f"the checkpoint is an encoder whose config names no head, and {UNSUPPORTED_HEAD_ADVICE}")
    for key, advice in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise ModelError(f"{key} is not supported: {advice}")


def _check_attention(config: dict[str, Any]) -> None:
    if not config.get("is_causal", True):
        raise ModelError("is_causal: false is not supported: in the prefix tree, attention must be causal")
    for layer_type in config.get("layer_types") or ():
        if layer_type not in LAYER_TYPES:
            raise ModelError(f"layer_types {layer_type!r} is not supported: only {', '.join(LAYER_TYPES)} are")
