"""Digests that identify a model, for cache keys, batch jobs and `revision`."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec

from skerry.models.manifest import ModelFiles, compute_sha256

# These fields say where a model came from or is stored, and change no score. Every other field is hashed.
_PROVENANCE_FIELDS = ("name", "revision", "paths", "sha256")


def compute_file_digests(files: ModelFiles) -> dict[str, str]:
    """Return each file's SHA-256. A recorded digest is trusted here, because loading the model verifies it."""
    return {name: files.sha256.get(name) or compute_sha256(path) for name, path in files.paths.items()}


def compute_model_digest(files: ModelFiles, file_digests: Mapping[str, str]) -> str:
    """Return a SHA-256 of the graphs, the weights, the tokenizer and the manifest's metadata."""
    metadata = {name: value for name, value in _omit_defaults(files).items() if name not in _PROVENANCE_FIELDS}
    return hashlib.sha256(msgspec.json.encode([file_digests, metadata], order="sorted")).hexdigest()


def compute_revision(files: ModelFiles, file_digests: Mapping[str, str]) -> str:
    """Return the hub commit, or the model digest if no single commit determines the model."""
    return files.revision or f"sha256:{compute_model_digest(files, file_digests)}"


def _omit_defaults(value: Any) -> Any:
    """Convert nested dataclasses to dicts of non-default fields, so that a new optional field changes no digest."""
    if not is_dataclass(value):
        return value
    items = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _omit_defaults(item) for field, item in items if item != field.default}
