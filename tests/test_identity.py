"""A cache key, a revision and a batch job's identity each cover all of the model that their value depends on."""

import json
import shutil
from dataclasses import fields, make_dataclass, replace

import pytest
import torch

import skerry
from batch_support import edit_classifier, run_batch
from checkpoint_support import edit_json
from classifier_support import STORED_CLASSIFIER, LabelOracle, save_tiny_classifier
from skerry.batch import job
from skerry.models.identity import compute_model_digest
from skerry.models.manifest import Classifier, open_model_directory
from support import run_cli

TEXT = "the lazy dog"
RENAMED_LABELS = ["x", "y", "z"]


@pytest.fixture(scope="module")
def started_job(tmp_path_factory):
    """A directory with a checkpoint, an input of three rows, and an output with one row and part of the next."""
    directory = tmp_path_factory.mktemp("job")
    save_tiny_classifier(directory / "model", "bert", num_hidden_layers=1)
    (directory / "in.txt").write_text(f"{TEXT}\n" * 3)
    run_batch(directory / "in.txt", directory / "out.jsonl", directory / "model")
    first, second, _ = (directory / "out.jsonl").read_bytes().splitlines(keepends=True)
    (directory / "out.jsonl").write_bytes(first + second[:-50])
    return directory


@pytest.fixture
def job_paths(started_job, tmp_path):
    """The input, the output and the model of a copy of that job."""
    directory = shutil.copytree(started_job, tmp_path / "job")
    return directory / "in.txt", directory / "out.jsonl", directory / "model"


def edit_labels(checkpoint):
    label_indices = {label: index for index, label in enumerate(RENAMED_LABELS)}
    edit_json(checkpoint / "config.json", id2label=dict(enumerate(RENAMED_LABELS)), label2id=label_indices)


def edit_tokenizer(checkpoint):
    model = json.loads((checkpoint / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"dog": model["vocab"]["cat"], "cat": model["vocab"]["dog"]}
    edit_json(checkpoint / "tokenizer.json", model=model)


def edit_chat_template(checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")


def edit_layer_norm(checkpoint):
    edit_json(checkpoint / "config.json", layer_norm_eps=0.1)


@pytest.mark.parametrize("edit", [edit_labels, edit_tokenizer, edit_chat_template, edit_layer_norm])
def test_edited_checkpoint_rejects_resume_and_changes_revision(job_paths, edit):
    _, output_path, checkpoint = job_paths
    original_output = output_path.read_bytes()
    edit(checkpoint)
    with pytest.raises(skerry.InvalidRequest, match="model differed"):
        run_batch(*job_paths)
    assert output_path.read_bytes() == original_output
    assert skerry.load(checkpoint).info().revision != next(skerry.read_results(output_path)).usage.revision


def test_ray_resume_rejects_edited_labels(job_paths):
    input_path, output_path, checkpoint = job_paths
    original_output = output_path.read_bytes()
    edit_labels(checkpoint)
    result = run_cli("batch", input_path, "-o", output_path, "--model", checkpoint, "--ray", "local")
    assert (result.returncode, output_path.read_bytes()) == (2, original_output)
    assert "model differed" in result.stderr


def test_renamed_checkpoint_resumes_after_new_export(job_paths):
    input_path, output_path, checkpoint = job_paths
    result = run_cli(
        "batch", input_path, "-o", output_path, "--model", checkpoint.rename(checkpoint.with_name("renamed"))
    )
    assert result.returncode == 0, result.stderr
    assert [row.row for row in skerry.read_results(output_path)] == [1, 2, 3]


def test_worker_with_edited_model_writes_no_row(tmp_path):
    model = shutil.copytree(STORED_CLASSIFIER, tmp_path / "model")
    edit_json(model / "skerry.json", revision="0" * 40)
    (tmp_path / "in.txt").write_text(TEXT)

    def run_on_edited_model(*arguments):
        edit_classifier(model, labels=RENAMED_LABELS)
        return job.run_in_process(*arguments)

    with pytest.raises(skerry.ModelError, match="differs from the model that the job began with"):
        run_batch(tmp_path / "in.txt", tmp_path / "out.jsonl", model, run_on_edited_model)
    assert not (tmp_path / "out.jsonl").exists()


def test_job_without_model_digest_opens_and_is_not_extended(job_paths):
    output_path = job_paths[1]
    run_batch(*job_paths)
    records = list(map(json.loads, output_path.read_text().splitlines()))
    for record in records:
        del record["job"]["model_digest"]
    lines = [json.dumps(record) + "\n" for record in records]

    output_path.write_text("".join(lines))
    assert (run_batch(*job_paths).row_count, len(list(skerry.read_results(output_path)))) == (3, 3)
    assert output_path.read_text() == "".join(lines)
    output_path.write_text(lines[0])
    with pytest.raises(skerry.InvalidRequest, match="Finish it with that version"):
        run_batch(*job_paths)
    assert output_path.read_text() == lines[0]


def test_int8_cache_key_covers_problem_type(job_paths):
    checkpoint = job_paths[2]
    logits = torch.from_numpy(LabelOracle(checkpoint).logits(TEXT))
    assert (logits.softmax(0) - logits.sigmoid()).abs().max() > 0.1
    for problem_type, expected in [(None, logits.softmax(0)), ("multi_label_classification", logits.sigmoid())]:
        edit_json(checkpoint / "config.json", problem_type=problem_type)
        candidates = skerry.load(checkpoint, precision="int8").predict(TEXT, targets=["0", "1", "2"]).targets
        assert [candidate.probability for candidate in candidates] == pytest.approx(expected.tolist(), abs=0.02)


def test_new_manifest_field_changes_digest_only_if_set():
    files = open_model_directory(STORED_CLASSIFIER)
    extended_type = make_dataclass("Extended", [("new_field", int, 0)], bases=(Classifier,), frozen=True)
    values = [getattr(files.classifier, field.name) for field in fields(Classifier)]
    unset_digest, set_digest = (
        compute_model_digest(replace(files, classifier=extended_type(*values, value)), files.sha256) for value in (0, 1)
    )
    assert compute_model_digest(files, files.sha256) == unset_digest != set_digest
