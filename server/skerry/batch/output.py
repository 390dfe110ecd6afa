"""The results file: JSON Lines, one record per row, in input order."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from skerry.errors import make_field_error
from skerry.results import Explanation

FORMAT = 1

_INPUT_MISMATCH_HINT = ", or was parsed into other rows or columns by other flags or an earlier Skerry"


@dataclass(frozen=True)
class Fingerprint:
    """What a job's results depend on. Every record stores it, so resuming needs only the results file."""

    model: str  # The hub commit, or the digest of the weights.
    input: str
    options: str
    version: str = "0.2.0 or earlier"  # Skerry's version. Those releases did not write it.
    model_digest: str = ""  # Of the whole model, with its tokenizer and config. Releases before 0.4.0 did not write it.


@dataclass(frozen=True)
class Failure:
    """A record's `error`."""

    line: int
    reason: str
    field: str
    message: str


@dataclass(frozen=True)
class RowError(Failure):
    """The result for a row that could not be explained."""

    row: int = 0
    extra: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class RowResult(Explanation):
    """A row's explanation, with its 1-based row number and its data columns."""

    row: int = 0
    extra: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class _Envelope:
    format: int
    job: Fingerprint
    row: int
    extra: dict[str, Any]
    error: Failure | None = None


class JobSummary:
    """Counts a file's rows, and its errors by kind."""

    def __init__(self) -> None:
        self.row_count = 0
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._first_failures: dict[tuple[str, ...], Failure] = {}

    @property
    def error_count(self) -> int:
        return self._counts.total()

    def get_most_frequent_error(self) -> tuple[Failure, int]:
        """Return the first failure of the most frequent kind, and the count of that kind."""
        ((kind, count),) = self._counts.most_common(1)
        return self._first_failures[kind], count

    def add_row(self, failure: Failure | None) -> None:
        self.row_count += 1
        if failure is not None:
            # A message's first words identify the error. Row-specific values come after them.
            kind = (failure.reason, *re.findall("[a-z_]+", failure.message)[:4])
            self._counts[kind] += 1
            self._first_failures.setdefault(kind, failure)

    def add_line(self, line: bytes) -> None:
        self.add_row(msgspec.json.decode(line, type=_Envelope).error)


def encode_record(fingerprint: Fingerprint, row: int, extra: dict[str, Any], outcome: Explanation | Failure) -> bytes:
    fields = {"error": outcome} if isinstance(outcome, Failure) else vars(outcome)
    return msgspec.json.encode({"format": FORMAT, "job": fingerprint, "row": row, "extra": extra, **fields}) + b"\n"


def read_results(path: str | PathLike[str]) -> Iterator[RowResult | RowError]:
    """Yield each row's result or error, in input order. A record that is still being written is skipped."""
    for line, envelope in _read_envelopes(Path(path)):
        if envelope is not None and envelope.error is not None:
            yield RowError(**vars(envelope.error), row=envelope.row, extra=envelope.extra)
        elif envelope is not None:
            yield msgspec.json.decode(line, type=RowResult)


def prepare_resume(path: Path, fingerprint: Fingerprint, row_count: int) -> JobSummary:
    """Count the finished rows of the job with `fingerprint` in `path`, and truncate a partial last record.

    Another version may explain a row differently, so its file is accepted only if it has all `row_count` rows.
    """
    summary, valid_size, partial_record, other_version = JobSummary(), 0, b"", None
    for line, envelope in _read_envelopes(path) if path.exists() else ():
        if envelope is None or not line.endswith(b"\n"):
            partial_record = line
            break
        for name in ("model", "input", "options"):
            if getattr(envelope.job, name) != getattr(fingerprint, name):
                cause = f"a job whose {name} differed" + (_INPUT_MISMATCH_HINT if name == "input" else "")
                raise make_field_error("output", f"{path} contains the results of {cause}; choose a new output file")
        if envelope.row != (expected := summary.row_count + 1):
            raise make_field_error("output", f"{path} was edited: found row {envelope.row}, expected row {expected}")
        if envelope.job.version != fingerprint.version or not envelope.job.model_digest:
            other_version = f"Skerry {envelope.job.version}"  # Its export of the same checkpoint may differ too.
        elif envelope.job.model_digest != fingerprint.model_digest:
            cause = "a job whose model differed in its config, labels, tokenizer or chat template"
            raise make_field_error(
                "output", f"{path} contains the results of {cause}; restore the model, or choose a new output file"
            )
        summary.add_row(envelope.error)
        valid_size += len(line)

    record_prefix = msgspec.json.encode({"format": FORMAT, "job": fingerprint, "row": summary.row_count + 1})[:-1]
    prefix_before_version = record_prefix.split(b',"version":')[0]
    prefix_with_version = record_prefix.split(b',"model_digest":')[0]
    if partial_record.startswith(prefix_before_version) and not _is_either_prefix(partial_record, prefix_with_version):
        other_version = other_version or "another version of Skerry"
    if other_version and summary.row_count < row_count:
        problem = f"{path} was started by {other_version}, and {fingerprint.version} may explain rows differently"
        raise make_field_error("output", f"{problem}. Finish it with that version, or choose a new output file")
    if not _is_either_prefix(partial_record, record_prefix):
        raise make_field_error("output", f"{path} contains something other than this job's results")
    if partial_record:
        os.truncate(path, valid_size)
    return summary


def _is_either_prefix(first: bytes, second: bytes) -> bool:
    return first.startswith(second) or second.startswith(first)


def _read_envelopes(path: Path) -> Iterator[tuple[bytes, _Envelope | None]]:
    """Yield each line with its envelope, or with None if it is a truncated last line."""
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                raw_format = msgspec.json.decode(line, type=dict[str, msgspec.Raw]).get("format")
                if raw_format is not None and (actual_format := msgspec.json.decode(raw_format, type=int)) != FORMAT:
                    raise make_field_error(
                        "output", f"{path} has results format {actual_format}, and this Skerry reads {FORMAT}"
                    )
                envelope = msgspec.json.decode(line, type=_Envelope)
            except msgspec.DecodeError, UnicodeDecodeError:
                if line.endswith(b"\n"):
                    raise make_field_error(
                        "output", f"line {line_number} of {path} is not a result of `skerry batch`"
                    ) from None
                envelope = None
            yield line, envelope
