"""Derives and caches a model's int8 variants: one for `precision="int8"`, and one for the screen."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from skerry.contract import Noise
from skerry.convert.runnable import load_runtime_body
from skerry.engine.factory import AnyRunner, create_runner
from skerry.errors import ModelError
from skerry.models.identity import compute_model_digest
from skerry.models.manifest import BODY, ModelFiles, open_model_directory, read_json, write_json
from skerry.models.staging import get_cache_path, lock_destination, stage_directory

_CACHE_VERSION = 6  # Increment it when `derive`, the calibration or its texts change, to invalidate the cache.
_NOISE_FILE = "noise.json"

_log = logging.getLogger("skerry")


def open_int8(files: ModelFiles, digests: dict[str, str], threads: int) -> tuple[AnyRunner, Noise]:
    """Open the model for `precision="int8"`, and return it with its measured error."""

    def write_model(directory: Path) -> None:
        from skerry.convert.derive import derive_int8  # onnx is slow to import.

        _log.info("Quantizing %s to int8. This happens once.", files.name)
        write_json(directory / _NOISE_FILE, derive_int8(files, threads, directory))

    def open_runner(quantized: ModelFiles) -> tuple[AnyRunner, Noise]:
        noise = read_json(quantized.paths[BODY].with_name(_NOISE_FILE), Noise)
        return create_runner(quantized, "cpu", threads, {BODY: load_runtime_body(quantized)}, precision="int8"), noise

    return _open_or_create(_get_cache_directory("int8", files, digests), write_model, open_runner)


def _open_screen(files: ModelFiles, digests: dict[str, str], threads: int) -> AnyRunner:
    def write_model(directory: Path) -> None:
        from skerry.convert.derive import derive_screen

        derive_screen(files, threads, directory)

    return _open_or_create(
        _get_cache_directory("screen", files, digests),
        write_model,
        lambda quantized: create_runner(quantized, "cpu", threads, precision="int8"),
    )


def _get_cache_directory(kind: str, files: ModelFiles, digests: dict[str, str]) -> Path:
    return get_cache_path(f"{kind}-{_CACHE_VERSION}", compute_model_digest(files, digests))


def _open_or_create[T](cached: Path, write_model: Callable[[Path], None], open_files: Callable[[ModelFiles], T]) -> T:
    """Open the model directory `cached`. If it is missing or corrupt, `write_model` creates it first."""

    def open_verified(directory: Path) -> T:
        files = open_model_directory(directory)
        files.verify_digests()
        return open_files(files)

    def create_and_open(destination: Path) -> T:
        shutil.rmtree(destination, ignore_errors=True)
        with stage_directory(destination) as directory:
            write_model(directory)
        return open_verified(destination)

    with suppress(ModelError):
        return open_verified(cached)
    try:
        with lock_destination(cached):
            with suppress(ModelError):
                return open_verified(cached)  # Another process may have created it meanwhile.
            return create_and_open(cached)
    except OSError as error:
        _log.warning("The int8 model cannot be cached, and is derived at each start: %s", error)
    with tempfile.TemporaryDirectory() as temporary_directory:
        return create_and_open(Path(temporary_directory, "int8"))


class Int8Loader:
    """Loads the screen's int8 runner in a background thread."""

    def __init__(self, files: ModelFiles, digests: dict[str, str], threads: int) -> None:
        self._load = partial(_open_screen, files, digests, threads)
        self.runner: AnyRunner | None = None  # Stays None if loading fails.
        self.is_finished = False
        self._load_lock = threading.Lock()
        self._is_started = self._is_closed = False

    def start(self) -> None:
        """Start loading. It takes seconds, so it runs in a separate thread that calls need not wait for."""
        if not self._is_started:
            threading.Thread(target=self._load_or_log, name="skerry-int8").start()
            self._is_started = True

    def close(self) -> None:
        self._is_closed = True
        if self.runner is not None:
            self.runner.close()

    def _load_or_log(self) -> None:
        with self._load_lock:  # Two calls may have started it at once.
            try:
                if not self.is_finished:
                    self.runner = self._load()
            except Exception as error:  # Sketches are correct in float32 too, only slower.
                _log.warning("The screen's int8 model cannot be created, so it runs in float32: %r", error)
            self.is_finished = True
        if self._is_closed:
            self.close()
