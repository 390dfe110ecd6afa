"""The files of a model directory, and the manifest that describes them."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from skerry.errors import ModelError
from skerry.results import Head

FORMAT = 4  # The newest format. A model is written in the oldest one that describes it, which more releases read.
MANIFEST = "skerry.json"
BODY = "body.onnx"
HEAD = "head.onnx"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
_FILES = (BODY, HEAD, WEIGHTS, TOKENIZER)


@dataclass(frozen=True)
class Layout:
    """Metadata that the ONNX graphs do not hold."""

    vocab_size: int
    context_tokens: int
    weights: dict[str, list[str]]  # The tensors that each graph binds.


@dataclass(frozen=True)
class Generation:
    """The model's chat template and end-of-sequence tokens."""

    end_tokens: tuple[int, ...]
    chat_template: str  # Empty if it has none.
    named_tokens: dict[str, str]  # Such as `bos_token`, for the template.


@dataclass(frozen=True)
class Classifier:
    """A classifier's output type, labels and input format."""

    head: Head
    labels: tuple[str, ...]
    is_encoder: bool
    separator: int | None  # The tokens after its first occurrence have token type 1.
    pad_token: int | None  # An encoder gives it no position id, and a decoder pools the last non-pad token.
    text_prefix: str = ""  # Prepended to the first text. Since format 4.
    has_pair_template: bool = False  # Whether the chat template renders a pair of texts. Since format 4.


@dataclass(frozen=True)
class Manifest:
    """An exported directory's `skerry.json`."""

    format: int
    model: str
    revision: str
    layout: Layout
    sha256: dict[str, str]
    generation: Generation | None = None  # Format 1 has none.
    classifier: Classifier | None = None


@dataclass(frozen=True)
class ModelFiles:
    """Everything that loading a model reads."""

    name: str
    revision: str  # Empty if no single hub commit identifies the model.
    layout: Layout
    paths: dict[str, Path]
    sha256: dict[str, str]  # For the files with a recorded digest.
    generation: Generation | None
    classifier: Classifier | None = None

    def verify_digests(self) -> dict[str, str]:
        """Return each file's SHA-256, and raise `ModelError` if one differs from the recorded digest."""
        digests = {name: compute_sha256(path) for name, path in self.paths.items()}
        for name, digest in digests.items():
            if self.sha256.get(name, digest) != digest:
                raise make_corruption_error(self.paths[name], "its checksum is wrong")
        return digests


def find_snapshot(path: Path) -> Path | None:
    """Return the snapshot in the hub's cache that has the file `path`, directly or in a subdirectory, if any."""
    return next((directory for directory in path.parents[:2] if directory.parent.name == "snapshots"), None)


def make_corruption_error(path: Path, cause: object) -> ModelError:
    if path.name == MANIFEST or path.with_name(MANIFEST).exists():  # An export is only written as a whole.
        advice = f"delete the directory {path.parent}, then load or export the original model again"
    elif find_snapshot(path):  # The hub's cache would link to the same bytes again.
        advice = f"delete {path.resolve()}, then load the model again online"
    else:
        advice = "replace it with an intact copy"
    return ModelError(f"{path} is corrupt or incomplete ({cause}): {advice}")


def compute_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise make_corruption_error(path, error.strerror) from error


def read_json[T](path: Path, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=schema)
    except (OSError, msgspec.DecodeError) as error:
        raise make_corruption_error(path, error) from error


def write_json(path: Path, value: Any) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def write_manifest(
    directory: Path,
    model: str,
    revision: str,
    layout: Layout,
    generation: Generation | None = None,
    classifier: Classifier | None = None,
) -> None:
    """Write the manifest of `directory`, whose other files must exist."""
    digests, version = {name: compute_sha256(directory / name) for name in _FILES}, _select_format(classifier)
    write_json(directory / MANIFEST, Manifest(version, model, revision, layout, digests, generation, classifier))


def open_model_directory(directory: Path) -> ModelFiles:
    """Return the files of a directory that `skerry export` wrote."""
    version = read_json(directory / MANIFEST, dict).get("format")
    if version not in range(1, FORMAT + 1):
        raise ModelError(
            f"{directory} has model format {version!r}, and this Skerry reads up to {FORMAT}: upgrade Skerry"
        )
    manifest = read_json(directory / MANIFEST, Manifest)
    paths = {name: directory / name for name in _FILES}
    metadata = manifest.model, manifest.revision, manifest.layout
    classifier = manifest.classifier
    if classifier:
        classifier = replace(classifier, labels=disambiguate_labels(classifier.labels))
    return ModelFiles(*metadata, paths, manifest.sha256, manifest.generation, classifier)


def disambiguate_labels(names: tuple[str, ...]) -> tuple[str, ...]:
    """Append its index to each name that is empty or repeats an earlier one, as in `crane<label 517>`."""
    reserved, seen, unique = {"", *names}, {""}, []
    for index, name in enumerate(names):
        unique_name = name
        while name in seen and unique_name in reserved:
            unique_name += f"<label {index}>"
        seen.add(name)
        unique.append(unique_name)
    return tuple(unique)


def _select_format(classifier: Classifier | None) -> int:
    if classifier is None:
        return 2
    return 4 if classifier.text_prefix or classifier.has_pair_template else 3
