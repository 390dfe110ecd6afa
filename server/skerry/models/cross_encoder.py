"""Reads the settings that sentence-transformers' `CrossEncoder` saves with a classifier.

Each setting that changes the score of `CrossEncoder.predict` is applied, or rejected by name.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from skerry.errors import ModelError
from skerry.models.checkpoint import Checkpoint
from skerry.models.manifest import read_json
from skerry.results import Head

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
MODULE_CONFIG = "sentence_bert_config.json"

_ACTIVATION_HEADS: dict[str, Head | None] = {"Identity": None, "Sigmoid": "multi_label", "Softmax": "single_label"}
# `predict` applies none of these: they need a `task` argument, or change only the layout of a batch.
_IGNORED_MODULE_KEYS = {"query_length", "document_length", "query_expansion", "unpad_inputs"}
# Arguments of `apply_chat_template` that are not variables of the template.
_REJECTED_TEMPLATE_KEYS = {"chat_template", "continue_final_message", "sanitize_control_tokens", "tokenizer_kwargs"}
_DEFINED_NAMES = {"add_generation_prompt", "tools", "documents"}  # A template gets these even if a request has none.
_LENGTH_KEYS = {"max_length", "truncation", "restore_suffix", "padding", "pad_to_multiple_of"}
_MessageFormat = Literal["auto", "flat", "structured"]
_READS_PARTS = re.compile(r"""content\[0]|message\.content\[|"type"|'type'|\.type""")  # It decides the format "auto".
_STRUCTURED_MESSAGES = """\
{% set structured = namespace(messages=[]) %}
{% for message in messages %}
{% set content = [{'type': 'text', 'text': message.content}] %}
{% set structured.messages = structured.messages + [dict(message, content=content)] %}
{% endfor %}
{% set messages = structured.messages %}
"""


@dataclass(frozen=True)
class CrossEncoderSettings:
    head: Head | None  # The head that the activation function implies for two or more logits, if any.
    default_prompt: str = ""
    max_length: int | None = None  # Overrides the tokenizer's `model_max_length`.
    pads_input: bool = False  # Whether even a batch of one input is padded.
    lowercase: bool = False
    uses_template: bool = True  # Whether a pair is rendered by the chat template, if there is one.
    message_format: _MessageFormat = "auto"  # If "structured", the template takes each content as a list of parts.
    template_variables: dict[str, Any] = field(default_factory=dict)

    def bind_template(self, template: str) -> str:
        """Return the chat `template`, preceded by Jinja statements that apply these settings.

        A request's own variables override the saved ones.
        """
        if not (template and self.uses_template):
            return template
        statements = []
        for name, value in self.template_variables.items():
            condition = f"not {name}" if name in _DEFINED_NAMES else f"{name} is undefined"
            statements.append(f"{{% set {name} = {value!r} if {condition} else {name} %}}\n")
        if self.default_prompt:
            system = {"role": "system", "content": self.default_prompt}
            statements.append(f"{{% set messages = [{system!r}] + messages %}}\n")
        if self.message_format == "structured" or (self.message_format == "auto" and _READS_PARTS.search(template)):
            statements.append(_STRUCTURED_MESSAGES)
        return "".join([*statements, template])


@dataclass(frozen=True)
class _Module:
    type: str
    path: str


@dataclass(frozen=True)
class _ModelConfig:
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = field(default_factory=dict)
    default_prompt_name: str | None = None
    activation_fn: str | None = None


@dataclass(frozen=True)
class _Modality:
    method: str
    method_output_name: Any
    format: _MessageFormat = "auto"


@dataclass(frozen=True)
class _ModuleConfig:
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] = field(default_factory=dict)
    module_output_name: str = "scores"
    processing_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)
    max_seq_length: int | None = None
    do_lower_case: bool = False


def read_cross_encoder(checkpoint: Checkpoint, config: dict[str, Any]) -> CrossEncoderSettings | None:
    """Return the settings of a classifier with this `config`, or None if no `CrossEncoder` saved it."""
    modules_path = checkpoint.fetch_optional(MODULES)
    model_path = checkpoint.fetch_optional(MODEL_CONFIG) if modules_path else None
    model = read_json(model_path, _ModelConfig) if model_path else _ModelConfig()
    # Versions that wrote no modules.json saved only the activation function, in the config.
    legacy_activation = (config.get("sentence_transformers") or {}).get("activation_fn")
    legacy_activation = legacy_activation or config.get("sbert_ce_default_activation_function")
    if modules_path is None or model.model_type != "CrossEncoder":
        return CrossEncoderSettings(_select_head(legacy_activation)) if legacy_activation else None

    _check_modules(read_json(modules_path, list[_Module]))
    module = _read_module_config(checkpoint.fetch_required(MODULE_CONFIG))
    message = module.modality_config.get("message")
    length_options, variables = _split_processing_kwargs(module.processing_kwargs, uses_template=bool(message))
    return CrossEncoderSettings(
        head=_select_head(model.activation_fn, legacy_activation),
        default_prompt=model.prompts.get(model.default_prompt_name or "") or "",
        max_length=length_options.get("max_length") or module.max_seq_length,
        pads_input=length_options.get("padding") == "max_length" or bool(length_options.get("pad_to_multiple_of")),
        lowercase=module.do_lower_case,
        uses_template=bool(message),
        message_format=message.format if message else "auto",
        template_variables=variables,
    )


def _select_head(*activation_paths: str | None) -> Head | None:
    """Use the first of `activation_paths` that is in PyTorch. `CrossEncoder` skips the others too."""
    path = next((path for path in activation_paths if path and path.startswith("torch.")), "torch.nn.Identity")
    name = path.rpartition(".")[2]
    if name not in _ACTIVATION_HEADS:
        raise _make_setting_error(
            f"activation_fn {path!r}", f"save the model with one of {', '.join(_ACTIVATION_HEADS)}"
        )
    return _ACTIVATION_HEADS[name]


def _check_modules(modules: list[_Module]) -> None:
    for index, module in enumerate(modules):
        is_transformer = module.type.startswith("sentence_transformers.") and module.type.endswith(".Transformer")
        if index or module.path or not is_transformer:
            advice = f"{MODULES} must list one Transformer, with an empty path"
            raise _make_setting_error(f"the module {module.type} at {module.path!r}", advice)


def _read_module_config(path: Path) -> _ModuleConfig:
    known_keys = {*_ModuleConfig.__dataclass_fields__, *_IGNORED_MODULE_KEYS}
    for key, value in read_json(path, dict[str, Any]).items():
        if value and key not in known_keys:
            raise _make_setting_error(key, f"remove it from {MODULE_CONFIG}")
    module = read_json(path, _ModuleConfig)
    if module.transformer_task != "sequence-classification":
        raise _make_setting_error(
            f"transformer_task {module.transformer_task!r}", "it must be 'sequence-classification'"
        )
    if module.module_output_name != "scores":
        raise _make_setting_error(f"module_output_name {module.module_output_name!r}", "it must be 'scores'")
    for name, modality in module.modality_config.items():
        if (modality.method, modality.method_output_name) not in (("forward", "logits"), ("forward", ["logits"])):
            raise _make_setting_error(f"modality_config[{name!r}]", "it must take 'logits' from the method 'forward'")
    return module


def _split_processing_kwargs(
    groups: dict[str, dict[str, Any]], uses_template: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tokenizer's options for padding and truncation, and the variables of the template."""
    length_options, variables = {}, {}
    for group in ("common", "text", "chat_template") if uses_template else ("text", "common"):  # The last one wins.
        for key, value in groups.get(group, {}).items():
            if key in _LENGTH_KEYS and (key != "max_length" or isinstance(value, int | None)):
                length_options[key] = value
            elif group == "chat_template" and key.isidentifier() and key not in _REJECTED_TEMPLATE_KEYS:
                variables[key] = value
            else:
                raise _make_setting_error(f"processing_kwargs[{group!r}][{key!r}]", f"remove it from {MODULE_CONFIG}")
    return length_options, variables


def _make_setting_error(setting: str, advice: str) -> ModelError:
    return ModelError(f"in a CrossEncoder, {setting} is not supported: {advice}, or use `skerry.explain_function`")
