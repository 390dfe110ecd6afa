"""Skerry as users install it: outside the checkout, in new environments without PyTorch.

Only the `make run` test compiles the core in CI. Each other test that compiles it is marked `slow`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from support import ROOT, SENTENCE, approx


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def commit_all(repository):
    for command in (["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run_command("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=repository)


@pytest.fixture(autouse=True)
def fast_installs(monkeypatch):
    """Compiling bytecode and optimizing C take much of an install's time. The checkout stays off the path."""
    monkeypatch.setenv("PIP_COMPILE", "0")
    monkeypatch.setenv("CFLAGS", "-O0")
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository with the working tree's files, except ignored ones."""
    directory = tmp_path_factory.mktemp("clone")
    for name in run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    run_command("git", "init", cwd=directory)
    commit_all(directory)
    return directory


@pytest.fixture
def venv_bin(tmp_path):
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")


def assert_explains(venv_bin, **options):
    """Check that the installed CLI explains correctly, and return the names of the installed distributions."""
    command = [venv_bin / "skerry", "explain", SENTENCE, "--target", " Super", "--json"]
    assert json.loads(run_command(*command, cwd=venv_bin, **options))["full_score"] == approx(-4.7039)
    installed = {item["name"].lower() for item in json.loads(run_command(venv_bin / "pip", "list", "--format=json"))}
    assert not installed & {"torch", "transformers"}
    assert len(installed & {"onnxruntime", "onnxruntime-gpu"}) == 1
    return installed


SHARE_BLOB_SCRIPT = """
import hashlib, sys
from pathlib import Path
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

cache, file = map(Path, sys.argv[1:])
blob = cache / file.parents[2].name / "blobs" / file.readlink().name
xet_hash = hashlib.sha256(blob.name.encode()).hexdigest()  # Like the real one, it is not the file's SHA-256.
size = blob.stat().st_size
assert publish_blob_to_shared_store(blob_path=str(blob), xet_hash=xet_hash, cache_dir=cache, expected_size=size)
"""


def test_make_run_on_the_newest_dependencies_and_the_xet_cache_layout(clone, tmp_path):
    """The test environment cannot show this: the export extra pins an older huggingface_hub."""
    source, cache = shutil.copytree(clone, tmp_path / "source"), tmp_path / "hub"
    env = os.environ | {"HF_HUB_CACHE": str(cache)}
    del env["CFLAGS"]  # This build is optimized, as users' are.

    def run_make(**extra_env):
        command = ["make", "run", f"PYTHON={sys.executable}"]
        result = subprocess.run(command, cwd=source, env=env | extra_env, capture_output=True, text=True)
        return result.stdout + result.stderr

    assert "Explained over gRPC" in run_make()
    (weights,) = cache.glob("*/snapshots/*/model.safetensors")
    if weights.resolve().parents[1] != cache / "blobs":  # Xet is disabled, so create its blob layout explicitly.
        run_command(source / ".venv/bin/python", "-c", SHARE_BLOB_SCRIPT, cache, weights, env=env)
    assert weights.resolve().parents[1] == cache / "blobs"
    assert "Explained over gRPC" in run_make(HF_HUB_OFFLINE="1")

    weights.chmod(0o644)
    with weights.open("r+b") as file:
        file.seek(200_000_000)
        file.write(bytes(4096))
    os.unlink(re.search(r"checksum is wrong\): delete (.*?), then", run_make())[1])
    assert "download of openai-community/gpt2 is incomplete" in run_make(HF_HUB_OFFLINE="1")
    assert "Explained over gRPC" in run_make()
    assert_explains(source / ".venv/bin", env=env)
    shutil.rmtree(tmp_path)  # Over a gigabyte.


@pytest.mark.slow
def test_wheel_from_sdist_installs_and_upgrades_from_a_git_url(clone, venv_bin, tmp_path):
    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, clone)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith((".c", "_pb2.py"))]
    run_command(venv_bin / "pip", "install", *tmp_path.glob("*.whl"))
    assert_explains(venv_bin)
    run_command(venv_bin / "skerry", "explain", "Hi there", "--html", "page.html", cwd=tmp_path)
    assert run_command(venv_bin / "skerry", "explain", SENTENCE + " game with", "--screen", cwd=tmp_path)

    release = tmp_path / "release"
    run_command("git", "clone", clone, release)
    project = release / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^version = ".*?"', 'version = "99.0"', project.read_text()))
    (release / "server/skerry/added.py").touch()
    commit_all(release)
    run_command(venv_bin / "pip", "install", "-U", f"git+{release.as_uri()}")
    run_command(venv_bin / "python", "-c", "import skerry.added")
    assert_explains(venv_bin)


def test_client_wheel_builds_from_its_sdist(clone, tmp_path):
    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, clone / "client")
    with zipfile.ZipFile(next(tmp_path.glob("skerry-*+client-py3-none-any.whl"))) as wheel:
        wheel_files = set(wheel.namelist())
    sources = set(run_command("git", "ls-files", "skerry", cwd=clone / "server").splitlines())
    assert wheel_files >= {"skerry/__init__.py", "skerry/v1/explainer_pb2_grpc.py", *sources}
    assert not run_command("git", "status", "--porcelain", cwd=clone)


@pytest.mark.slow
def test_documented_install_keeps_an_existing_onnxruntime(clone, venv_bin):
    min_version = re.search(r'"onnxruntime>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    run_command(venv_bin / "pip", "install", f"onnxruntime=={min_version}.*")
    (commands,) = re.findall(r"```sh\n(pip install --no-deps.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    run_command("bash", "-euc", commands, cwd=clone, env=os.environ | {"PATH": f"{venv_bin}:{os.environ['PATH']}"})
    assert "onnxruntime" in assert_explains(venv_bin)


CLIENT_SCRIPT = """
import asyncio, sys
from skerry import *
import skerry

result = connect(sys.argv[1]).explain("Salt and", target=" pepper", progress=max)
assert asyncio.run(skerry.aio.connect(sys.argv[1]).explain("Salt and", target=" pepper")).islands == result.islands
assert "Salt" in skerry.view.page.to_html(result) and "Salt" in skerry.view.svg.to_svg(result)
assert len(list(read_results(sys.argv[2]))) == 2
for load_one in (load, lambda: asyncio.run(skerry.aio.load()), lambda: explain_function(sum, 1)):
    try:
        load_one()
    except ModelError as error:
        print(error)
"""


@pytest.mark.slow
def test_client_and_full_installs_replace_each_other(clone, venv_bin, server, tmp_path):
    source, pip = shutil.copytree(clone, tmp_path / "source"), venv_bin / "pip"

    def measure_venv_bytes():
        return sum(path.lstat().st_size for path in venv_bin.parent.rglob("*"))

    def assert_is_a_client():
        printed = run_command(
            venv_bin / "python", "-c", CLIENT_SCRIPT, server.address, ROOT / "tests/stored/results-1.jsonl"
        )
        assert printed.count("run `pip install .`") == 3
        assert "strength" in run_command(venv_bin / "skerry", "explain", "Salt and", "--server", server.address)
        result = subprocess.run([venv_bin / "skerry", "serve"], capture_output=True, text=True)
        assert (result.returncode, "client-only" in result.stderr) == (1, True)

    empty_venv_bytes = measure_venv_bytes()
    with_bytecode_and_no_compiler = os.environ | {"PIP_COMPILE": "1", "CC": "false"}
    run_command(pip, "install", f"git+{clone.as_uri()}#subdirectory=client", env=with_bytecode_and_no_compiler)
    assert measure_venv_bytes() - empty_venv_bytes < 60e6
    (wheel,) = venv_bin.parent.rglob("skerry-*.dist-info/WHEEL")
    assert "py3-none-any" in wheel.read_text()
    assert_is_a_client()
    run_command(pip, "install", source)
    assert_explains(venv_bin)
    run_command(pip, "install", source / "client")
    assert_is_a_client()


@pytest.mark.slow
def test_quick_tests_pass_on_a_bounds_checked_build(clone, tmp_path):
    env = os.environ | {"SKERRY_BOUNDS_CHECK": "1", "PYTHONPATH": str(tmp_path)}
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        tmp_path,
        shutil.copytree(clone, tmp_path / "source"),
        env=env,
    )
    out_of_bounds_script = "import numpy as np, skerry._native as n; n.merge_islands(1, np.array([[0, 5]], np.int32))"
    result = subprocess.run([sys.executable, "-c", out_of_bounds_script], env=env, capture_output=True, text=True)
    assert "IndexError" in result.stderr
    env |= {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}  # The quick tier needs no download either.
    report = run_command(
        sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/quick", cwd=ROOT, env=env
    )
    assert "Exception ignored" not in report  # An out-of-bounds access in a `noexcept` function prints this.
