"""Keeps a model's onnxruntime sessions usable across a fork, and frees them on `close`.

A child inherits a session without its thread pool: it would run on one core, and hang when it is freed. So the child
leaks it, and opens a new one on first use. A single-threaded session has no pool, and is shared.
"""

import ctypes
import os
import weakref
from collections.abc import Callable

from skerry.errors import ModelError, SkerryError, Unavailable
from skerry.locks import Lock

_instances: weakref.WeakSet[ForkSafeSessions[object]] = weakref.WeakSet()
_instances_lock = Lock()
_locked_for_fork: list[ForkSafeSessions[object]] = []


class ForkSafeSessions[S]:
    def __init__(self, open_sessions: Callable[[], S], survives_fork: bool) -> None:
        self._open, self._survives_fork = open_sessions, survives_fork
        self._sessions: S | None = None
        self._is_closed = False
        self._lock = Lock()  # A fork waits for it, so that onnxruntime's own locks are free.
        with _instances_lock:
            _instances.add(self)

    def run[T](self, operation: Callable[[S], T]) -> T:
        with self._lock:
            if self._is_closed:
                raise Unavailable("the model has been closed")
            try:
                if self._sessions is None:
                    self._sessions = self._open()
                return operation(self._sessions)
            except SkerryError:
                raise
            except Exception as error:  # onnxruntime's errors share no other base.
                raise ModelError(f"onnxruntime failed in a forward pass: {error}") from error

    def close(self) -> None:
        """Free the sessions, after any forward pass in progress."""
        self._is_closed = True
        with self._lock:
            self._sessions = None


def _acquire_locks() -> None:
    _instances_lock.acquire()
    for instance in list(_instances):
        instance._lock.acquire()
        _locked_for_fork.append(instance)


def _release_locks() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _instances_lock.release()


def _reset_in_child() -> None:
    for instance in _locked_for_fork:
        if not instance._survives_fork:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance._sessions))  # Never freed, not even at exit.
            instance._sessions = None
    _release_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_reset_in_child)
