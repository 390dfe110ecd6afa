"""Finds a model's files by its name: an exported directory, a shipped graph with a checkpoint, or a cached export."""

from collections.abc import Callable
from os import PathLike, fspath
from pathlib import Path

from skerry.errors import ModelError
from skerry.models.checkpoint import find_local_directory
from skerry.models.manifest import MANIFEST, ModelFiles, open_model_directory
from skerry.models.shipped import find_shipped_graph
from skerry.models.source import ModelSource
from skerry.models.staging import get_cache_path, lock_destination

_EXPORT_CACHE = "exported-6"  # Increment it whenever a checkpoint would export differently, to invalidate the cache.


def locate_model(model: str | PathLike[str]) -> ModelFiles:
    """Return the files of `model`, downloading and exporting it only if necessary."""
    if not isinstance(model, str | PathLike):
        raise ModelError(
            f"pass a model as a name or a path, not as a {type(model).__name__}: call `save_pretrained(directory)` "
            "on the model and on its tokenizer and load that directory, or use `skerry.explain_function`"
        )
    directory = find_local_directory(fspath(model))
    if directory and (directory / MANIFEST).exists():
        return open_model_directory(directory)
    source = ModelSource.find(fspath(model))
    return find_shipped_graph(source) or _get_cached_export(source)


def export_model(model: str, directory: Path) -> None:
    """Export a checkpoint to `directory`, which must be new or empty."""
    directory = directory.resolve()
    with lock_destination(directory):
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise ModelError(
                f"{directory} already exists and is not an empty directory; choose another output directory"
            )
        source = ModelSource.find(model)
        export = _import_exporter("exporting a model")
        export(source, directory)


def _get_cached_export(source: ModelSource) -> ModelFiles:
    directory = get_cache_path(_EXPORT_CACHE, source.compute_fingerprint())
    if not directory.exists():
        export = _import_exporter(f"no shipped graph fits {source.name}, and exporting it")
        with lock_destination(directory):
            if not directory.exists():
                export(source, directory)
    return open_model_directory(directory)


def _import_exporter(purpose: str) -> Callable[[ModelSource, Path], None]:
    """Import the exporter, which imports PyTorch. If it is not installed, the error starts with `purpose`."""
    try:
        from skerry.convert.export import export_checkpoint
    except ImportError as error:
        raise ModelError(
            f"{purpose} needs the export extra ({error}): run `pip install '.[export]'` in Skerry's source directory"
        ) from error
    return export_checkpoint
