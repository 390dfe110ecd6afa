"""Runs a batch job in this process, and edits a model between two runs."""

import json

from checkpoint_support import edit_json
from skerry.batch import job
from skerry.batch.dataset import Dataset
from skerry.batch.input_file import open_input_file
from skerry.batch.reader import InputOptions
from skerry.batch.worker import JobConfig


def run_batch(input_path, output_path, model, runner=job.run_in_process, **input_options):
    with open_input_file(str(input_path), "utf-8") as input_file:
        dataset = Dataset(input_file, InputOptions(**input_options))
        return job.run_job(dataset, output_path, JobConfig(str(model), {}, {}), runner, None)


def edit_classifier(model_directory, **changes):
    manifest_path = model_directory / "skerry.json"
    edit_json(manifest_path, classifier=json.loads(manifest_path.read_text())["classifier"] | changes)
