"""Reads a checkpoint's chat template and end tokens as transformers does, but without it."""

import re
from typing import Any

import msgspec

from skerry.errors import ModelError
from skerry.models.checkpoint import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    TOOL_USE_TEMPLATE,
    Checkpoint,
)
from skerry.models.manifest import Generation, read_json
from skerry.models.source import ModelSource

_GPT2_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")  # Its tokenizer's defaults.
_TEMPLATE_FILES = {"default": CHAT_TEMPLATE, "tool_use": TOOL_USE_TEMPLATE}  # transformers selects no other by itself.
_NO_DEFAULT_TEMPLATE = "{{ raise_exception('the checkpoint has only a tool_use template, so tools is required') }}"


def read_generation(source: ModelSource) -> Generation:
    """Read the chat template and the special tokens. An adapter's files override its base's."""
    checkpoints = [checkpoint for checkpoint in (source.adapter, source.base) if checkpoint and not checkpoint.is_alias]
    end_tokens = _read_first_json(checkpoints, GENERATION_CONFIG).get("eos_token_id", source.config.get("eos_token_id"))
    settings = _read_first_json(checkpoints, TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in settings:  # Only then does transformers read the older file.
        settings |= _read_first_json(checkpoints, SPECIAL_TOKENS)
    defaults = _GPT2_TOKENS if source.config["model_type"] == "gpt2" else {}
    cross_encoder = source.cross_encoder
    try:
        templates: dict[str, str] = next(filter(None, map(_read_templates, checkpoints)), {})
        if cross_encoder:
            templates = {name: cross_encoder.bind_template(template) for name, template in templates.items()}
        fields = {
            "end_tokens": [end_tokens] if isinstance(end_tokens, int) else end_tokens or [],
            "chat_template": _merge_templates(templates),
            "named_tokens": defaults | _get_named_tokens(settings),
        }
        return msgspec.convert(fields, Generation)
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ModelError(f"the chat template or the end tokens of {source.name} cannot be read: {error}") from error


def _read_first_json(checkpoints: list[Checkpoint], file: str) -> dict[str, Any]:
    paths = (checkpoint.fetch_optional(file) for checkpoint in checkpoints)
    return next((read_json(path, dict[str, Any]) for path in paths if path), {})


def _read_templates(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the chat templates by name. Any template file overrides all templates in the tokenizer's config."""
    paths = {name: path for name, file in _TEMPLATE_FILES.items() if (path := checkpoint.fetch_optional(file))}
    if paths:
        return {name: path.read_text("utf-8") for name, path in paths.items()}
    template = _read_first_json([checkpoint], TOKENIZER_CONFIG).get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return {"default": template} if template else {}


def _merge_templates(templates: dict[str, str]) -> str:
    """Return one template that renders `tool_use` if `tools` is given, and otherwise `default`."""
    if "tool_use" not in templates:
        return templates.get("default", "")
    # Each branch must render as it does alone. Jinja drops a template's final newline, `trim_blocks` drops the
    # newline after each opening tag, and "{%+" keeps the whitespace before a closing tag.
    branches = templates["tool_use"], templates.get("default", _NO_DEFAULT_TEMPLATE)
    tool_use, default = (re.sub(r"(\r\n?|\n)\Z", "", branch) for branch in branches)
    return f"{{% if tools is not none %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


def _get_named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return the `*_token` settings. Each is stored as a string, or as an object with `content`."""
    values = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: value for name, value in values.items() if name.endswith("_token") and isinstance(value, str)}
