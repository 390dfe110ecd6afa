"""Distinguishes the full install from the client-only one, which lacks only the compiled core."""

from importlib.util import find_spec

from skerry.errors import ModelError


def has_core() -> bool:
    return find_spec("skerry._native") is not None


def require_core(feature_name: str) -> None:
    if not has_core():
        raise ModelError(
            f"{feature_name} needs the full Skerry, and this is the client-only install: "
            "run `pip install .` in Skerry's source directory, or use `connect`"
        )
