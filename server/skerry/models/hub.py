"""Downloads files into the Hugging Face cache, and checks them against the digests that the cache records.

A file counts as absent only if the hub has answered 404 for it. Any other failure is an error, because a model that is
read without one of its files may be silently wrong.

A file of a snapshot is a link to `blobs/<digest>`: SHA-256 for a large file, git's SHA-1 for a small one. With Xet that
blob is a link too, into a shared store whose names are not those digests, so only the first link is read.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)

from skerry.errors import ModelError
from skerry.models.disk import report_full_disk
from skerry.models.manifest import compute_sha256, find_snapshot, make_corruption_error
from skerry.models.staging import get_cache_path


class NotInCacheError(ModelError):
    """A file is not in the cache, and `HF_HUB_OFFLINE` forbids downloading it."""


def fetch_file(name: str, revision: str, *filenames: str) -> Path | None:
    """Return the first of `filenames` that the repository has, downloading it if necessary, or None."""
    cache_misses = []
    for file in filenames:
        try:
            if path := _download_file(name, revision, file):
                return path
        except NotInCacheError as error:
            cache_misses.append(error)  # A later filename may be in the cache.
    if cache_misses:
        raise cache_misses[0]
    return None


def get_recorded_sha256(path: Path) -> str | None:
    """Return the SHA-256 that the cache records for a snapshot's file, if any."""
    blob = _get_blob_name(path)
    return blob if re.fullmatch("[0-9a-f]{64}", blob) else None


def verify_file(path: Path) -> None:
    """Raise `ModelError` if a snapshot's file changed after its download. A cache without links has no digests."""
    blob, snapshot = _get_blob_name(path), find_snapshot(path)
    if get_recorded_sha256(path):
        is_intact = compute_sha256(path) == blob
    elif re.fullmatch("[0-9a-f]{40}", blob):
        is_intact = _compute_git_sha1(path) == blob
    elif not blob and snapshot and any(map(Path.is_symlink, snapshot.iterdir())):  # An editor replaced the link.
        blobs = snapshot.parents[1] / "blobs"
        is_intact = (blobs / compute_sha256(path)).exists() or (blobs / _compute_git_sha1(path)).exists()
    else:
        return
    if not is_intact:
        raise make_corruption_error(path, "its checksum is wrong")


def _download_file(name: str, revision: str, file: str) -> Path | None:
    """Return a file from the cache or the hub, or None if the repository lacks it."""
    try:
        is_known_absent = _is_known_absent(name, revision, file)
        if is_known_absent and re.fullmatch("[0-9a-f]{40}", revision):  # A commit never gains a file, but a branch may.
            return None
        repository_directory = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        with report_full_disk(repository_directory, "Free disk space there, or set HF_HOME to another disk"):
            return Path(hf_hub_download(name, file, revision=revision))
    except LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
    except EntryNotFoundError:
        return None
    except (GatedRepoError, RepositoryNotFoundError) as error:
        raise ModelError(
            f"{file} of {name} could not be downloaded: {error}\n"
            "If the model is gated or private, set HF_TOKEN to a token of an account that may read it"
        ) from error
    except Exception as error:  # The hub's errors have other base classes in each major version.
        raise ModelError(f"{file} of {name} could not be downloaded: {error}") from error

    response = getattr(cause, "response", None)
    if response is not None and response.status_code == 404:
        _mark_absent(name, revision, file)
        return None
    if is_known_absent:  # While the hub is unreachable, its last response applies, as for a cached file.
        return None
    if isinstance(cause, OfflineModeIsEnabled):
        raise NotInCacheError(
            f"the download of {name} is incomplete: {file} is not in the cache, "
            "and could not be downloaded because HF_HUB_OFFLINE is set. Load the model again online"
        ) from cause
    raise ModelError(
        f"{file} of {name} could not be downloaded ({cause}): "
        "try again, or set HF_HUB_OFFLINE=1 if all of the model's files are in the cache"
    ) from cause


def _is_known_absent(name: str, revision: str, file: str) -> bool:
    """Return whether the hub has answered 404 for this file before."""
    cached = try_to_load_from_cache(name, file, revision=revision)
    return cached is _CACHED_NO_EXIST or (cached is None and _get_marker_path(name, revision, file).exists())


def _mark_absent(name: str, revision: str, file: str) -> None:
    """Cache a mirror's 404. huggingface_hub caches only those with the hub's `X-Error-Code`."""
    marker = _get_marker_path(name, revision, file)
    with suppress(OSError):  # With a read-only cache, the next load asks again.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _get_marker_path(name: str, revision: str, file: str) -> Path:
    """Return the path of the 404 marker. The key is the URL, because another endpoint may have the file."""
    return get_cache_path("absent", hashlib.sha256(hf_hub_url(name, file, revision=revision).encode()).hexdigest())


def _get_blob_name(path: Path) -> str:
    return path.readlink().name if path.is_symlink() else ""


def _compute_git_sha1(path: Path) -> str:
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
