"""Build steps shared by the full package and the client-only package."""

import shutil
from pathlib import Path

from setuptools import Command
from setuptools.command.build import build

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_DATA = {
    "skerry": ["py.typed", "*.pyi"],
    "skerry.view": ["*.css", "*.js"],
    "skerry.web": ["static/*"],
    "skerry.convert": ["*.txt"],
}


class BuildGenerated(Command):
    """Generate the gRPC stubs and, if the package has a compiled core, copy the weightless ONNX graphs into it.

    This is a separate sub-command because an editable install turns a failing `build_py` into a warning.
    """

    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = ""

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        from grpc_tools import protoc

        root = ROOT / "server" if self.editable_mode else Path(self.build_lib)
        if self.distribution.ext_modules:
            shutil.copytree(ROOT / "models/graphs", root / "skerry/graphs", dirs_exist_ok=True)
        outputs = [f"--{kind}_out={root}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", f"-I{ROOT / 'proto'}", *outputs, "skerry/v1/explainer.proto"]):
            raise RuntimeError("protoc could not compile proto/skerry/v1/explainer.proto")
        (root / "skerry/v1/__init__.py").touch()


class Build(build):
    sub_commands = (*build.sub_commands, ("build_generated", None))


COMMANDS = {"build": Build, "build_generated": BuildGenerated}
