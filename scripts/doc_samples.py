"""Runs the `python` and `sh` samples of a page of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

_ADDRESS = "localhost:50051"


def samples(page: Path) -> list[tuple[str, str]]:
    """Return the language and code of each sample in `page`, excluding `pip install` commands."""
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if not code.startswith("pip install")]


def run_samples(page: Path, address: str = _ADDRESS) -> dict[str, Any]:
    """Run the samples in order in the working directory, with a server at `address`. Return their global namespace."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    namespace: dict[str, Any] = {}
    for language, code in samples(page):
        if language == "sh":
            subprocess.run(["bash", "-euc", code], check=True, env=environment)
        else:
            exec(code.replace(_ADDRESS, address), namespace)
    return namespace
