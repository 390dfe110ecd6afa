"""Reads a config's rotary embedding as transformers 5 does, and converts it for transformers 4."""

from collections.abc import Collection
from typing import Any

from skerry.errors import ModelError

Config = dict[str, Any]

LAYER_TYPES = ("full_attention", "sliding_attention")
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
THETA = 10_000.0


def normalize_rope(
    config: Config, theta: float = THETA, rope_types: Collection[str] = ROPE_TYPES, is_partial_allowed: bool = False
) -> Config:
    """Return `config` with `rope_theta`, `rope_scaling` and `partial_rotary_factor` replacing any equivalent keys.

    `theta` is the family's default, and `rope_types` are its supported types of scaling. With `is_partial_allowed`,
    the rotary embedding may cover only part of a head.
    """
    config = {"rope_theta": theta} | config
    variants = [_fill_defaults(config[key], config) for key in ("rope_scaling", "rope_parameters") if config.get(key)]
    if len(variants) == 2 and variants[0] != variants[1]:
        raise ModelError("the config's rope_scaling and rope_parameters disagree: remove one of them")
    rope = variants[0] if variants else _fill_defaults({}, config)
    if rope["rope_type"] not in rope_types:
        raise ModelError(
            f"rope scaling {rope['rope_type']!r} is not supported: this family supports {', '.join(rope_types)}"
        )
    if rope["partial_rotary_factor"] != 1 and not is_partial_allowed:
        raise ModelError("partial_rotary_factor is not supported: in this family, it must be 1")

    config.pop("rope_parameters", None)
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    return config | {"rope_scaling": None if rope["rope_type"] == "default" else rope}


def _fill_defaults(parameters: Config, config: Config) -> Config:
    """Fill in the rope parameters missing from `parameters`, using the config's top level or the defaults."""
    if any(layer_type in parameters for layer_type in LAYER_TYPES):
        raise ModelError("rope_parameters for each layer type are not supported: in this family, all layers share them")
    rope = dict(parameters)
    rope_type = rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", config["rope_theta"])
    rope["partial_rotary_factor"] = rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0

    if rope_type in ("yarn", "llama3"):
        max_length, key = config.get("max_position_embeddings"), "original_max_position_embeddings"
        rope[key] = config.get(key) or rope.get(key) or max_length  # The top-level key has precedence.
        if rope_type == "yarn" and rope.get("factor") is None and max_length:
            rope["factor"] = max_length / rope[key]
    return rope
