"""Loads the body graph with its attention output, which is derived from the stored graph and cached on disk."""

import hashlib
from contextlib import suppress

from skerry.models.manifest import BODY, ModelFiles, compute_sha256
from skerry.models.staging import get_cache_path, lock_destination

_CACHE_VERSION = 3  # Increment it when `add_attention_output` changes, to invalidate the cache.
_DIGEST_BYTES = 32


def load_runtime_body(files: ModelFiles) -> bytes:
    """Return the serialized graph. It is cached, after its digest, because importing onnx is slow."""
    path = get_cache_path(f"attention-{_CACHE_VERSION}", compute_sha256(files.paths[BODY]))
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]

    from skerry.convert.attention import add_attention_output

    graph = add_attention_output(files.paths[BODY].read_bytes())
    with suppress(OSError), lock_destination(path):  # If the cache is not writable, each start derives it.
        path.write_bytes(hashlib.sha256(graph).digest() + graph)
    return graph
