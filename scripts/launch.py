"""Runs `skerry serve` as a child process, for the demo, the tests and the benchmarks."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Self


class Server:
    """A server on a free loopback port, unless `flags` set one. `__enter__` blocks until it is serving."""

    def __init__(
        self,
        *flags: object,
        env: dict[str, str] | None = None,
        program: tuple[str, ...] = ("-m", "skerry"),
        command: str = "serve",
    ):
        arguments = [sys.executable, *program, command, *map(str, flags)]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SKERRY_")}
        environment = inherited | {"SKERRY_PORT": "0"} | (env or {})
        self.process = subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True)
        self.log: list[str] = []
        self._log_changed = threading.Condition()
        self._is_log_closed = False
        threading.Thread(target=self._read_log, daemon=True).start()

    def events(self, name: str) -> list[dict[str, Any]]:
        lines = (json.loads(line) for line in list(self.log) if line.startswith('{"time"'))
        return [line for line in lines if line["event"] == name]

    def wait_for(self, name: str, skip: int = 0, **fields: Any) -> dict[str, Any]:
        """Wait for a log event `name` that matches `fields`, ignoring the first `skip` events of that name."""

        def find_matches() -> list[dict[str, Any]]:
            return [event for event in self.events(name)[skip:] if fields.items() <= event.items()]

        with self._log_changed:
            self._log_changed.wait_for(lambda: find_matches() or self._is_log_closed, timeout=1800)
        if not find_matches():
            raise RuntimeError(f"the server logged no {name!r} event:\n{''.join(self.log)}")
        return find_matches()[0]

    def limit_memory(self, headroom_bytes: int) -> None:
        """Set the server's RLIMIT_DATA to its current data size plus `headroom_bytes` (Linux only)."""
        limit = self.read_memory("VmData") + headroom_bytes
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit, limit))

    def read_memory(self, field: str) -> int:
        """Return `field` of /proc/PID/status in bytes. Reading the peak, `VmHWM`, resets it."""
        proc_directory = Path(f"/proc/{self.process.pid}")
        kilobytes = re.search(rf"{field}:\s+(\d+)", (proc_directory / "status").read_text())[1]
        if field == "VmHWM":
            (proc_directory / "clear_refs").write_text("5")
        return 1024 * int(kilobytes)

    def wait_for_exit(self) -> int:
        """Wait for the log to close and the process to exit, and return the exit code."""
        with self._log_changed:
            self._log_changed.wait_for(lambda: self._is_log_closed, timeout=180)
        return self.process.wait(10)

    def __enter__(self) -> Self:
        self.serving = self.wait_for("serving")
        self.address: str = self.serving["address"]
        self.url: str | None = self.serving["url"]
        return self

    def __exit__(self, *error: object) -> None:
        self.process.send_signal(signal.SIGINT)
        self.wait_for_exit()

    def _read_log(self) -> None:
        with self.process.stderr as lines:
            for line in lines:
                with self._log_changed:
                    self.log.append(line)
                    self._log_changed.notify_all()
        with self._log_changed:
            self._is_log_closed = True
            self._log_changed.notify_all()
