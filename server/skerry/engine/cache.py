"""An LRU cache of final hidden states, shared by the requests of one cache scope."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from numpy.typing import NDArray

from skerry.engine.evaluation import States
from skerry.engine.runtime import Float32Array
from skerry.locks import Lock

_ENTRY_OVERHEAD_BYTES = 512  # The key, the array's header and the cache's own tables.


class StateCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = Lock()
        self._entries = self._create_entries()

    @contextmanager
    def open_states(self, namespace: object, state_ids: Sequence[int], rows: NDArray[Any]) -> Iterator[States]:
        """Yield the cached states of `rows`, indexed by `state_ids`. On exit, cache the states that the caller added.

        `namespace` holds the cache scope, and everything except its row that a state depends on.
        """
        digest = _compute_digest(namespace)
        keys = {state_id: digest + row.tobytes() for state_id, row in zip(state_ids, rows, strict=True)}
        states = self._run_locked(
            lambda entries: {state_id: entries[key] for state_id, key in keys.items() if key in entries}
        )
        missing_ids = keys.keys() - states.keys()
        yield states
        copies = {
            keys[state_id]: states[state_id].copy() for state_id in missing_ids
        }  # A view would retain its whole batch.
        self._run_locked(lambda entries: entries.update(copies))

    def get_or_compute(self, namespace: object, compute: Callable[[], Float32Array]) -> Float32Array:
        """Return the array that is cached under `namespace`. On a miss, cache and return the result of `compute`."""
        key = _compute_digest(namespace)
        states = self._run_locked(lambda entries: entries.get(key))
        if states is None:
            computed = states = compute()
            if computed.nbytes + _ENTRY_OVERHEAD_BYTES <= self._max_bytes:
                self._run_locked(lambda entries: entries.update({key: computed}))
        return states

    def _run_locked[T](self, operation: Callable[[LRUCache[bytes, Float32Array]], T]) -> T:
        """Apply `operation` under the lock. If it is interrupted, drop the entries, which may be inconsistent."""
        empty_entries = self._create_entries()
        with self._lock:
            entries, self._entries = self._entries, empty_entries
            result = operation(entries)
            self._entries = entries
        return result

    def _create_entries(self) -> LRUCache[bytes, Float32Array]:
        return LRUCache(self._max_bytes, lambda state: state.nbytes + _ENTRY_OVERHEAD_BYTES)


class ScopedCache(NamedTuple):
    """One call's view of the cache. `cache` is None if the call must not use it."""

    cache: StateCache | None
    scope: str

    def open_states(
        self, namespace: object, state_ids: Sequence[int], rows: NDArray[Any]
    ) -> AbstractContextManager[States | None]:
        return self.cache.open_states((self.scope, namespace), state_ids, rows) if self.cache else nullcontext()

    def get_or_compute(self, namespace: object, compute: Callable[[], Float32Array]) -> Float32Array:
        return self.cache.get_or_compute((self.scope, namespace), compute) if self.cache else compute()


def _compute_digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()
