"""Explains rows and encodes their records, in this process or in a Ray actor."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from skerry.batch.cells import LABEL_OPTIONS, LabelNames, parse_cell
from skerry.batch.dataset import Row
from skerry.batch.output import Failure, Fingerprint, encode_record
from skerry.convert.locate import locate_model
from skerry.errors import InvalidRequest, ModelError, SkerryError, make_field_error
from skerry.explainer.backend import Backend
from skerry.explainer.local import LocalModel
from skerry.models.identity import compute_file_digests, compute_model_digest
from skerry.models.memory import trim_heap
from skerry.options import parse_options
from skerry.requests import merge_options
from skerry.results import Explanation
from skerry.settings import Settings


@dataclass(frozen=True)
class JobConfig:
    model: str
    settings: dict[str, Any]
    options: dict[str, Any]  # Defaults, which a row's options override.


class Worker:
    def __init__(self, config: JobConfig, fingerprint: Fingerprint) -> None:
        if version("skerry") != fingerprint.version:
            raise SkerryError(
                f"the job began with Skerry {fingerprint.version}, and this machine has {version('skerry')}"
            )
        files = locate_model(config.model)  # Once, so that the files that are checked are the files that are loaded.
        if compute_model_digest(files, compute_file_digests(files)) != fingerprint.model_digest:
            raise ModelError(
                f"{config.model} differs from the model that the job began with, in its weights, config, tokenizer or "
                "chat template: give every node the same directory from `skerry export`"
            )
        self._model = LocalModel(Backend(files, parse_options(Settings, config.settings)))
        trim_heap()
        self._default_options, self._fingerprint = config.options, fingerprint
        self._label_names = LabelNames(files.classifier.labels) if files.classifier else None

    def explain_row(self, row_number: int, row: Row) -> bytes:
        """Return the row's line for the results file: an explanation or an error record."""
        outcome: Explanation | Failure
        try:
            if row.error:
                raise make_field_error("row", row.error)
            row_options = {name: parse_cell(name, cell) for name, cell in row.options.items()}
            if self._label_names:
                row_options |= {
                    name: self._label_names.normalize_cell(row_options[name])
                    for name in LABEL_OPTIONS
                    if name in row_options
                }
            # An option that is False overrides its own flag, but does not conflict with other flags.
            enabled_options = {name: value for name, value in row_options.items() if value is not False}
            outcome = self._model.explain(**merge_options(self._default_options, enabled_options) | row_options)
        except InvalidRequest as error:
            outcome = Failure(row.line, error.reason, error.field, str(error))
        return encode_record(self._fingerprint, row_number, row.extra, outcome)
