"""Builds the client-only package from the same source files: pure Python, without the core and its dependencies.

It has the full package's name, so that pip replaces either with the other and never leaves a mix of the two.
"""

import re
import runpy
import shutil
import tomllib
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.sdist import sdist

NEEDED = {"grpcio", "grpcio-status", "msgspec", "protobuf", "regex", "tqdm", "wcwidth"}
BUILD_INPUTS = ("pyproject.toml", "scripts/build_steps.py", "proto/skerry/v1/explainer.proto")
IN_SDIST = Path("source")  # An sdist cannot reach outside itself, so it keeps the repository's files here.
ROOT = IN_SDIST if Path("PKG-INFO").exists() else Path("..")


class Sdist(sdist):
    """Packs this folder, with a copy of the repository's files that the build reads."""

    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        own = [file for file in files if not Path(file).is_relative_to(ROOT)]
        super().make_release_tree(base_dir, own)
        borrowed = [Path(file).relative_to(ROOT) for file in files if file not in own]
        for file in (*borrowed, *BUILD_INPUTS):
            copy = base_dir / IN_SDIST / file
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, copy)


project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
shared = runpy.run_path(f"{ROOT}/scripts/build_steps.py")

setup(
    name=project["name"],
    version=project["version"] + "+client",
    description=project["description"],
    python_requires=project["requires-python"],
    install_requires=[each for each in project["dependencies"] if re.split("[<>=; ]", each)[0] in NEEDED],
    entry_points={"console_scripts": [f"{name} = {target}" for name, target in project["scripts"].items()]},
    package_dir={"skerry": f"{ROOT}/server/skerry"},
    packages=find_packages(f"{ROOT}/server", exclude=["skerry.v1"]),
    package_data=shared["PACKAGE_DATA"],
    cmdclass=shared["COMMANDS"] | {"sdist": Sdist},
)
