"""Writes a directory atomically, under a file lock."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub.constants import HF_ASSETS_CACHE

from skerry.models.disk import report_full_disk

_ADVICE = "Free disk space there, and try again"


def get_cache_path(kind: str, key: str) -> Path:
    """Return the cache path of a derived artifact, in the Hugging Face assets cache."""
    return Path(HF_ASSETS_CACHE, "skerry", kind, key)


@contextmanager
def lock_destination(destination: Path, timeout: float = -1) -> Iterator[None]:
    """Hold an inter-process lock on `destination`. The lock is released if its holder is killed."""
    lock = destination.with_name(f".{destination.name}.lock")
    with report_full_disk(destination, _ADVICE), FileLock(lock, timeout):  # FileLock creates the parents.
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()  # filelock detects that the file it waited for was unlinked, and retries.


@contextmanager
def stage_directory(destination: Path) -> Iterator[Path]:
    """Yield a staging directory that is renamed to `destination` on success.

    Use it inside `writing`, because it deletes any staging directory that a killed process left.
    """
    directory = destination.with_name(f".{destination.name}.partial")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    try:
        with report_full_disk(destination, _ADVICE, directory):
            yield directory
            directory.rename(destination)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
