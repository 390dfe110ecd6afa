"""Reads the files of a transformers checkpoint or a peft adapter, from a directory or the hub.

It never downloads a pickle file or the checkpoint's custom code.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skerry.errors import ModelError
from skerry.models import hub
from skerry.models.manifest import MANIFEST, TOKENIZER, WEIGHTS, compute_sha256, read_json

CONFIG = "config.json"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
LLAMA_VOCABULARY = "tokenizer.model"
VOCABULARIES = (TOKENIZER, "vocab.json", LLAMA_VOCABULARY)  # A tokenizer has one of these, or WORD_PIECES.
WORD_PIECES = "vocab.txt"
SENTENCEPIECE_MODELS = ("sentencepiece.bpe.model", "spiece.model", "spm.model")  # They are not read.
ALIASES = {
    "distilgpt2": ("distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"),
    "gpt2": ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"),
    "gpt2-medium": ("openai-community/gpt2-medium", "6dcaa7a952f72f9298047fd5137cd6e4f05f41da"),
    "gpt2-large": ("openai-community/gpt2-large", "32b71b12589c2f8d625668d2335a01cac3249519"),
    "gpt2-xl": ("openai-community/gpt2-xl", "15ea56dee5df4983c59b2538573817e1667135e2"),
}
_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json")
_OPTIONAL_FILES = (*_TOKENIZER_FILES, CHAT_TEMPLATE, TOOL_USE_TEMPLATE, GENERATION_CONFIG)


def find_local_directory(model: str) -> Path | None:
    """Return the absolute path of `model` if it is a model directory. Other directories do not shadow an alias."""
    directory = Path(model).expanduser()
    has_model = any((directory / file).exists() for file in (MANIFEST, CONFIG, ADAPTER_CONFIG))
    return directory.resolve() if has_model else None


@dataclass(frozen=True)
class _WeightIndex:
    weight_map: dict[str, str]  # Tensor name to shard filename.


@dataclass(frozen=True)
class Checkpoint:
    """A local directory, or one commit of a repository in the hub's cache."""

    name: str
    directory: Path
    commit: str = ""  # Empty for a local directory.

    @classmethod
    def find(cls, model: str) -> Checkpoint:
        """Find a directory, an alias, or a hub id with an optional `@revision`. Only its config is downloaded."""
        if directory := find_local_directory(model):
            return cls(directory.name, directory)
        name, _, revision = model.partition("@")
        name, pinned_revision = ALIASES.get(name) or (name, dict(ALIASES.values()).get(name, "main"))
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).is_dir():
            raise ModelError(
                f"{model!r} is not a model directory, a hub id such as 'owner/name', or one of {', '.join(ALIASES)}"
            )
        try:
            config = hub.fetch_file(name, revision or pinned_revision, CONFIG, ADAPTER_CONFIG)
        except ModelError as error:
            raise ModelError(f"{name!r} is not a directory, and {error}") from error
        if config is None:
            raise ModelError(f"{model!r} is not a directory, and the hub has no {CONFIG} under that name")
        return cls(name, config.parent, config.parent.name)

    @property
    def is_alias(self) -> bool:
        """Whether this is an alias's pinned commit, which is known to have no adapter and no chat template."""
        return (self.name, self.commit) in ALIASES.values()

    def fetch_file(self, *filenames: str) -> Path | None:
        """Return the first of `filenames` that the checkpoint has, without verifying its checksum."""
        if self.commit:
            return hub.fetch_file(self.name, self.commit, *filenames)
        return next((self.directory / file for file in filenames if (self.directory / file).is_file()), None)

    def verify_file(self, path: Path) -> None:
        if self.commit:
            hub.verify_file(path)

    def fetch_required(self, file: str) -> Path:
        path = self.fetch_file(file)
        if path is None:
            raise ModelError(f"{self.name} has no {file}")
        self.verify_file(path)
        return path

    def fetch_optional(self, file: str) -> Path | None:
        """Return a verified file, or None if the checkpoint lacks it.

        With `HF_HUB_OFFLINE`, an uncached file counts as absent if the weights are cached.
        """
        try:
            path = self.fetch_file(file)
        except hub.NotInCacheError:
            if not any(self.directory.glob("*.safetensors")):
                raise
            return None
        if path:
            self.verify_file(path)
        return path

    def read_config(self) -> dict[str, Any]:
        return read_json(self.fetch_required(CONFIG), dict[str, Any])

    def read_adapter_config(self) -> dict[str, Any] | None:
        path = None if self.is_alias else self.fetch_optional(ADAPTER_CONFIG)
        return read_json(path, dict[str, Any]) if path else None

    def fetch_weight_files(self) -> list[Path]:
        path = self.fetch_file(WEIGHTS, WEIGHT_INDEX)
        if path is None:
            raise ModelError(f"{self.name} has no safetensors weights, and Skerry reads no other format")
        if path.name == WEIGHTS:
            return [self.fetch_required(WEIGHTS)]
        index = read_json(self.fetch_required(WEIGHT_INDEX), _WeightIndex)
        return [self.fetch_required(shard) for shard in sorted(set(index.weight_map.values()))]

    def fetch_tokenizer_files(self) -> set[str]:
        """Download the tokenizer's files, and return the names of those that the checkpoint has."""
        files = {file for file in _TOKENIZER_FILES if self.fetch_optional(file)}
        if files.isdisjoint(VOCABULARIES) and self.fetch_optional(WORD_PIECES):
            files.add(WORD_PIECES)
        return files

    def compute_fingerprint(self) -> str:
        """Return a string that changes whenever a file that an export reads changes.

        A commit is not enough: an export made offline may have lacked a file that a later download adds.
        """
        if self.commit:
            return " ".join([self.name, self.commit, *(file for file in _OPTIONAL_FILES if self.fetch_optional(file))])
        suffixes = (".json", ".safetensors", ".txt", ".model", ".jinja")
        paths = [*self.directory.iterdir(), self.directory / TOOL_USE_TEMPLATE]
        files = {path for path in paths if path.suffix in suffixes and path.is_file()}
        if self.fetch_file(WEIGHTS, WEIGHT_INDEX):
            files.update(self.fetch_weight_files())  # An index may name a shard with any path.
        return " ".join([self.name, *(f"{path.name} {compute_sha256(path)}" for path in sorted(files))])
