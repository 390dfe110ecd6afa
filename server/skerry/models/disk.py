"""Reports a full disk with the path and the sizes, whichever library was writing."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skerry.errors import ModelError, SkerryError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFullError(ModelError, OSError):
    """A write failed because the disk is full, or because of a quota or a file size limit."""


@contextmanager
def report_full_disk(path: Path, advice: str, partial_path: Path | None = None) -> Iterator[None]:
    """Raise `DiskFullError` if writing `path` runs out of space.

    Args:
        path: The file or directory that the message names.
        advice: The end of the message.
        partial_path: Where the data is written, if it is later renamed to `path`.
    """
    try:
        yield
    except SkerryError:
        raise
    except Exception as error:
        # safetensors and tokenizers raise their own exception types, which carry the errno only as text.
        cause = next((text for text in map(os.strerror, _DISK_FULL_ERRNOS) if text in str(error)), None)
        if cause is None:
            raise
        written_bytes = _count_bytes(partial_path or path)
        free_bytes = shutil.disk_usage(next(filter(Path.exists, path.absolute().parents))).free
        sizes = f"{format_size(written_bytes)} written, {format_size(free_bytes)} free"
        raise DiskFullError(f"cannot write {path}: {cause} ({sizes}). {advice}") from error


def format_size(byte_count: int) -> str:
    """Format a size in a unit in which it does not round to zero."""
    for unit, unit_bytes in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if 10 * byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.2f} {unit}"
    return f"{byte_count} B"


def _count_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
