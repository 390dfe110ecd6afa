"""Runs a batch job, resuming after the rows that its output already contains."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import msgspec
from filelock import Timeout

from skerry.batch.dataset import Dataset, Row
from skerry.batch.output import Fingerprint, JobSummary, prepare_resume
from skerry.batch.verbatim import preserve_key_order
from skerry.batch.worker import JobConfig, Worker
from skerry.call import Progress
from skerry.convert.locate import locate_model
from skerry.errors import make_field_error
from skerry.models.disk import report_full_disk
from skerry.models.identity import compute_file_digests, compute_model_digest
from skerry.models.manifest import WEIGHTS
from skerry.models.staging import lock_destination
from skerry.options import parse_options
from skerry.requests import ExplainRequest
from skerry.settings import Settings

Runner = Callable[[JobConfig, Fingerprint, Iterator[tuple[int, Row]]], Iterable[bytes]]

_DIGEST_CHARS = 16
_DISK_FULL_ADVICE = "The finished rows are kept: free disk space, and run the same command to resume"


def run_in_process(config: JobConfig, fingerprint: Fingerprint, rows: Iterator[tuple[int, Row]]) -> Iterator[bytes]:
    worker = Worker(config, fingerprint)
    return (worker.explain_row(row_number, row) for row_number, row in rows)


def run_job(
    dataset: Dataset, output_path: Path, config: JobConfig, runner: Runner, progress: Progress | None
) -> JobSummary:
    """Append the missing rows to `output_path`, and return the summary of all rows in it."""
    if not output_path.parent.is_dir() or (output_path.exists() and not output_path.is_file()):
        raise make_field_error("output", f"cannot write a file at {output_path}")
    fingerprint = _compute_fingerprint(dataset, config)
    try:
        with lock_destination(output_path.resolve(), timeout=0):
            summary = prepare_resume(output_path, fingerprint, dataset.row_count)
            if summary.row_count < dataset.row_count:
                lines = runner(config, fingerprint, islice(enumerate(dataset.read_rows(), 1), summary.row_count, None))
                with report_full_disk(output_path, _DISK_FULL_ADVICE), output_path.open("ab") as file:
                    for line in lines:
                        dataset.input_file.check_unchanged()
                        file.write(line)
                        file.flush()
                        summary.add_line(line)
                        if progress is not None:
                            progress(summary.row_count, dataset.row_count)
                    os.fsync(file.fileno())
    except Timeout:
        raise make_field_error("output", f"another `skerry batch` is writing {output_path}") from None
    return summary


def _compute_fingerprint(dataset: Dataset, config: JobConfig) -> Fingerprint:
    files = locate_model(config.model)
    file_digests = compute_file_digests(files)
    return Fingerprint(
        model=files.revision or f"sha256:{file_digests[WEIGHTS]}",
        input=dataset.digest[:_DIGEST_CHARS],
        options=_compute_options_digest(config, ExplainRequest(score=None if files.classifier else "log_prob")),
        version=version("skerry"),
        model_digest=compute_model_digest(files, file_digests),
    )


def _compute_options_digest(config: JobConfig, defaults: ExplainRequest) -> str:
    """Hash only the options that differ from their defaults, so that a later release's new options do not change it."""
    requested, default_values = vars(parse_options(ExplainRequest, config.options)), vars(defaults)
    changed = {name: value for name, value in requested.items() if value not in (None, default_values[name])}
    changed |= {name: value for name, value in config.settings.items() if name == "position_limit"}
    if (precision := parse_options(Settings, config.settings).precision) != Settings.precision:
        changed["precision"] = precision
    return hashlib.sha256(msgspec.json.encode(preserve_key_order(changed), order="sorted")).hexdigest()[:_DIGEST_CHARS]
