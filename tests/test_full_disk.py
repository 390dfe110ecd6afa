"""Writes that really fail, under a limit on the size of a file."""

import logging
import re
import resource
from contextlib import contextmanager

import pytest

import skerry
from batch_support import run_batch
from classifier_support import STORED_CLASSIFIER
from skerry.convert.locate import export_model
from skerry.models.disk import format_size
from support import STORED_MODEL, run_cli

ORIGINAL_LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)
SIZES = r"File too large \([\d.]+ [kM]?B written, [\d,.]+ [MG]B free\)"


def set_file_size_limit(max_bytes=ORIGINAL_LIMITS[0]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, ORIGINAL_LIMITS[1]))


@contextmanager
def limit_file_size(max_bytes):
    set_file_size_limit(max_bytes)
    try:
        yield
    finally:
        set_file_size_limit()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.models.staging.HF_ASSETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def test_int8_falls_back_to_temporary_directory(tiny_directory, cache_directory, monkeypatch):
    warnings = []

    def record_warning_and_lift_limit(message, error):  # The temporary directory is then like one on another disk.
        warnings.append(message % error)
        set_file_size_limit()

    monkeypatch.setattr(logging.getLogger("skerry"), "warning", record_warning_and_lift_limit)
    with limit_file_size(10**6):
        uncached = skerry.load(tiny_directory, precision="int8")
    assert re.search(rf"derived at each start: cannot write {cache_directory}/.*{SIZES}", warnings[0])
    assert not list(cache_directory.glob("skerry/int8-*/*"))
    assert (
        uncached.predict("Salt").candidates == skerry.load(tiny_directory, precision="int8").predict("Salt").candidates
    )


def test_int8_error_names_path_and_sizes(tiny_directory, cache_directory):
    with limit_file_size(10**6), pytest.raises(skerry.ModelError, match=rf"cannot write /.*/int8: {SIZES}"):
        skerry.load(tiny_directory, precision="int8")


@pytest.mark.parametrize("max_bytes", [2000, 10**6], ids=["graph", "weights"])
def test_export_error_names_path_and_sizes_and_leaves_no_files(tiny_checkpoint, tiny_directory, tmp_path, max_bytes):
    with limit_file_size(max_bytes), pytest.raises(skerry.ModelError, match=rf"write {tmp_path}/out: {SIZES}"):
        export_model(str(tiny_checkpoint), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_format_size_does_not_round_to_zero():
    sizes = [0, 99, 100, 4_000_000, 3_456_000_000]
    assert list(map(format_size, sizes)) == ["0 B", "99 B", "0.10 kB", "4.00 MB", "3.46 GB"]


def test_batch_error_names_path_and_sizes_and_job_resumes(tmp_path):
    input_path, output_path = tmp_path / "in.txt", tmp_path / "out.jsonl"
    input_path.write_text("the lazy dog\n" * 20)
    with limit_file_size(20_000):
        result = run_cli("batch", input_path, "-o", output_path, "--model", STORED_CLASSIFIER)
    assert result.returncode == 1
    assert re.search(rf"cannot write {output_path}: {SIZES}.*run the same command", result.stderr)
    finished_rows = list(skerry.read_results(output_path))
    assert 0 < len(finished_rows) < 20

    run_batch(input_path, output_path, STORED_CLASSIFIER)
    rows = list(skerry.read_results(output_path))
    assert (rows[: len(finished_rows)], [row.row for row in rows]) == (finished_rows, list(range(1, 21)))


def test_piped_input_error_names_temporary_copy(tmp_path):
    with limit_file_size(20_000):
        result = run_cli("batch", "-", "-o", tmp_path / "out.jsonl", "--model", STORED_MODEL, input="the cat\n" * 5000)
    assert re.search(rf"cannot write /.*/input: {SIZES}.*TMPDIR", result.stderr)
