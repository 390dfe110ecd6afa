"""Loads a checkpoint's tokenizer with transformers 4, whichever version saved it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from skerry.errors import ModelError
from skerry.models.checkpoint import (
    LLAMA_VOCABULARY,
    SENTENCEPIECE_MODELS,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    WORD_PIECES,
    Checkpoint,
)
from skerry.models.config import get_family
from skerry.models.manifest import TOKENIZER, read_json
from skerry.models.source import ModelSource

_SPACE = "▁"  # SentencePiece's space character.
# The classes whose `model_input_names` have `token_type_ids` in transformers 5, without the suffix "Tokenizer".
_CLASSES_WITH_TOKEN_TYPES = {
    *("Bert", "ConvBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"),
    *("DPRContextEncoder", "DPRQuestionEncoder"),
    *("Canine", "Deberta", "DebertaV2", "FNet", "LayoutLMv2", "MarkupLM", "Tapas"),
}


def load_tokenizer(source: ModelSource, config: Any) -> Any:
    """Return a `tokenizers.Tokenizer`: the adapter's if it has one, or else the base's."""
    tokenizer = _read_tokenizer(*_find_tokenizer(source), config)
    # tokenizer.json records the padding and truncation of the last call, which transformers resets for each call.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if source.cross_encoder and source.cross_encoder.lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def read_tokenizer_config(source: ModelSource) -> dict[str, Any]:
    _, _, settings = _find_tokenizer(source)
    return settings


def returns_token_types(source: ModelSource, config: Any) -> bool:
    """Return whether the tokenizer returns `token_type_ids` in transformers 5."""
    settings = read_tokenizer_config(source)
    if "model_input_names" in settings:
        return "token_type_ids" in settings["model_input_names"]
    return _get_class_name(settings, config).removesuffix("Tokenizer") in _CLASSES_WITH_TOKEN_TYPES


def _find_tokenizer(source: ModelSource) -> tuple[Checkpoint, set[str], dict[str, Any]]:
    """Return the checkpoint that has the tokenizer, the tokenizer's files, and its settings."""
    for checkpoint in filter(None, (source.adapter, source.base)):
        files = checkpoint.fetch_tokenizer_files()
        settings = (
            read_json(checkpoint.directory / TOKENIZER_CONFIG, dict[str, Any]) if TOKENIZER_CONFIG in files else {}
        )
        _check_class_is_fast(checkpoint, settings, source.config)
        if not files.isdisjoint({*VOCABULARIES, WORD_PIECES}):
            return checkpoint, files, settings
        if file := next(filter(checkpoint.fetch_optional, SENTENCEPIECE_MODELS), None):
            raise _make_sentencepiece_error(checkpoint, file)
    source.base.fetch_file(*VOCABULARIES)  # Offline, this raises if the download is incomplete.
    raise ModelError(
        f"{source.name} has no tokenizer: save one in its directory with `tokenizer.save_pretrained(directory)`"
    )


def _check_class_is_fast(checkpoint: Checkpoint, settings: dict[str, Any], config: dict[str, Any]) -> None:
    """Reject a tokenizer class that is implemented only in Python."""
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class")).removesuffix("Fast")
    if (
        settings.get("backend") != "tokenizers"
        and tokenizer_class_from_name(name)
        and not tokenizer_class_from_name(f"{name}Fast")
    ):
        raise ModelError(
            f"the tokenizer class {name} of {checkpoint.name} is not supported, because it has no fast version: save "
            f"an equivalent fast tokenizer (a {TOKENIZER}) with the model, or use `skerry.explain_function`"
        )


def _make_sentencepiece_error(checkpoint: Checkpoint, file: str) -> ModelError:
    return ModelError(
        f"{checkpoint.name} has the SentencePiece model {file}, but no {TOKENIZER}: run `pip install sentencepiece`, "
        "then `AutoTokenizer.from_pretrained(directory).save_pretrained(directory)` on a local copy, and load that"
    )


def _read_tokenizer(checkpoint: Checkpoint, files: set[str], settings: dict[str, Any], config: Any) -> Any:
    directory = checkpoint.directory
    if files.intersection(VOCABULARIES) == {LLAMA_VOCABULARY} and not find_spec("sentencepiece"):
        raise _make_sentencepiece_error(checkpoint, LLAMA_VOCABULARY)
    try:
        if TOKENIZER in files and settings.get("add_prefix_space") is not None and _is_llama(settings, config):
            return _read_llama_with_prefix_setting(directory, settings, config)
        return _read_backend(directory, settings, config)
    except Exception as error:  # Each file format has its own errors.
        raise ModelError(f"the tokenizer of {checkpoint.name} cannot be read: {error}") from error


def _read_backend(directory: Path, settings: dict[str, Any], config: Any, **overrides: Any) -> Any:
    if _is_from_transformers_5(settings):  # Its tokenizer.json is complete, and transformers 4 misreads the rest.
        return Tokenizer.from_file(str(directory / TOKENIZER))
    options = {"config": config, "local_files_only": True, "trust_remote_code": False}
    return AutoTokenizer.from_pretrained(directory, **options, **overrides).backend_tokenizer


def _read_llama_with_prefix_setting(directory: Path, settings: dict[str, Any], config: Any) -> Any:
    """Read a Llama tokenizer whose settings have `add_prefix_space`, as transformers 5 does.

    With that key, transformers 4 ignores tokenizer.json and needs SentencePiece, so the key is hidden from it.
    """
    stored = (directory / TOKENIZER).read_text("utf-8")
    tokenizer = _read_backend(directory, settings, config, add_prefix_space=None)
    tokenizer.post_processor = Tokenizer.from_str(stored).post_processor  # The file overrides `add_bos_token`.
    # transformers 5 ignores the key for some families, for byte-level tokenizers, and if no class is named.
    if (
        not get_family(config.model_type).is_prefix_space_ignored
        and '"ByteLevel"' not in stored
        and _get_configured_class(settings, config)
    ):
        _set_prefix_space(tokenizer, settings["add_prefix_space"], settings.get("legacy", False))
    return tokenizer


def _set_prefix_space(tokenizer: Any, has_prefix_space: bool, is_legacy: bool) -> None:
    """Set whether a text gains a space at its start. With `legacy`, it also gains one after each added token."""
    scheme = "never"
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix_space:
        scheme = "always" if is_legacy else "first"
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = None  # Older files add the space there.
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(decoding)


def _is_llama(settings: dict[str, Any], config: Any) -> bool:
    return _get_class_name(settings, config) == "LlamaTokenizer"


def _get_class_name(settings: dict[str, Any], config: Any) -> str:
    """Return the name of the tokenizer's class, or else of the family's default, without the suffix "Fast"."""
    _, default = TOKENIZER_MAPPING_NAMES.get(config.model_type, (None, None))
    return str(_get_configured_class(settings, config) or default).removesuffix("Fast")


def _get_configured_class(settings: dict[str, Any], config: Any) -> Any:
    return settings.get("tokenizer_class") or config.tokenizer_class


def _is_from_transformers_5(settings: dict[str, Any]) -> bool:
    return (
        "backend" in settings
        or settings.get("tokenizer_class") == "TokenizersBackend"
        or isinstance(settings.get("extra_special_tokens"), list)
    )
