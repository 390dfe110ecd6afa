"""Pictures of an explanation."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["page", "svg", "terminal"]

if TYPE_CHECKING:
    from skerry.view import page, svg, terminal
else:

    def __getattr__(name: str) -> object:
        """Import a submodule on first use."""
        if name not in __all__:
            raise AttributeError(f"module 'skerry.view' has no attribute {name!r}")
        return import_module(f"skerry.view.{name}")
