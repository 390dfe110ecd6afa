"""Skerry: which words, taken together, made a language model predict its next word."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skerry.errors import (
    Cancelled,
    InvalidRequest,
    ModelError,
    Overloaded,
    SkerryError,
    Unauthenticated,
    Unavailable,
)
from skerry.install import has_core, require_core
from skerry.model import Model
from skerry.results import (
    Candidate,
    Explanation,
    Feature,
    Info,
    Interactions,
    Island,
    Level,
    Pair,
    Part,
    Prediction,
    ScannedWord,
    Source,
    SourcePair,
    Turn,
    Usage,
)

if TYPE_CHECKING:
    from skerry import aio as aio
    from skerry import view as view
    from skerry.batch.flat import feature_rows, pair_rows, source_rows
    from skerry.batch.output import RowError, RowResult, read_results
    from skerry.explainer.local import load
    from skerry.method.function import explain_function
    from skerry.rpc.client import connect

__all__ = [
    "Cancelled",
    "Candidate",
    "Explanation",
    "Feature",
    "Info",
    "Interactions",
    "InvalidRequest",
    "Island",
    "Level",
    "Model",
    "ModelError",
    "Overloaded",
    "Pair",
    "Part",
    "Prediction",
    "RowError",
    "RowResult",
    "ScannedWord",
    "SkerryError",
    "Source",
    "SourcePair",
    "Turn",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "connect",
    "explain_function",
    "feature_rows",
    "load",
    "pair_rows",
    "read_results",
    "source_rows",
]

# Imported on first use: a client needs no NumPy, and an embedded model no gRPC.
_LAZY_MODULES = {
    "connect": "rpc.client",
    "explain_function": "method.function",
    "load": "explainer.local",
    "read_results": "batch.output",
    "RowError": "batch.output",
    "RowResult": "batch.output",
    "feature_rows": "batch.flat",
    "pair_rows": "batch.flat",
    "source_rows": "batch.flat",
}


def _import_attribute(name: str) -> Any:
    if name in ("aio", "view"):
        return import_module(f"skerry.{name}")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'skerry' has no attribute {name!r}")
    if name in ("load", "explain_function") and not has_core():
        return lambda *arguments, **options: require_core(f"skerry.{name}")  # It can be imported, but not called.
    return getattr(import_module(f"skerry.{_LAZY_MODULES[name]}"), name)


def _render_notebook_html(result: Interactions) -> str:
    from skerry.view.page import render_notebook_frame

    return render_notebook_frame(result)


if not TYPE_CHECKING:  # A type checker that saw a module's `__getattr__` would accept any misspelt name.
    __getattr__ = _import_attribute
    Interactions._repr_html_ = _render_notebook_html  # Set here, so that `results` need not import `view`.
