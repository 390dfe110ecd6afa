"""A classifier through the server and each CLI command."""

import json
import shutil

import pandas
import pytest

import skerry
from batch_support import edit_classifier, run_batch
from classifier_support import STORED_CLASSIFIER
from launch import Server
from support import STORED_MODEL, approx, assert_same, run_cli

REQUEST = {"text": "the lazy dog", "text_pair": "my old friend"}


def test_server_results_match_the_local_model(classifier):
    with Server("--model", STORED_CLASSIFIER) as server, skerry.connect(server.address) as remote:
        assert remote.info() == classifier.info()
        assert_same(remote.predict(**REQUEST, targets=["spam"]), classifier.predict(**REQUEST, targets=["spam"]))
        for options in ({}, {"score": "log_prob"}, {"target": "ham", "contrast": "other", "quick": True}):
            assert_same(remote.explain(**REQUEST, **options), classifier.explain(**REQUEST, **options))
        with pytest.raises(skerry.InvalidRequest, match="'ham', 'spam', 'other'"):
            remote.explain(**REQUEST, target="eggs")


def test_batch_reads_text_pair_and_label_columns(classifier, tmp_path):
    (tmp_path / "in.csv").write_text(
        "query,text_pair,label\nthe lazy dog,my old friend,1\nthe fox,,ham\nthe fox,,eggs\n"
    )
    columns = ["--column", "text=query", "--column", "target=label"]
    result = run_cli("batch", tmp_path / "in.csv", "-o", tmp_path / "out.jsonl", "--model", STORED_CLASSIFIER, *columns)
    assert result.returncode == 3, result.stderr
    pair, single, failed = skerry.read_results(tmp_path / "out.jsonl")
    assert (pair.head, pair.full_score) == (
        "single_label",
        approx(classifier.explain(**REQUEST, target="spam").full_score),
    )
    assert (single.text, single.target, failed.field) == ("the fox", "ham", "target")


@pytest.mark.parametrize(
    ("labels", "header", "cells", "expected"),
    [
        (["ham", "spam", "other"], "LABEL", ["1.0", "0,00", "2E+00", " 1", "+2"], "spam ham other spam other"),
        (["ham", "spam", "other"], "label", ["1.5", "1.000", "3.0", "-1.0", "Ham"], "error error error error ham"),
        (["1.0", "2.0", "3.0"], "label", ["1", "2.0", "3,00"], "1.0 2.0 3.0"),  # Names, although 1 is an index too.
        (["-1", "0", "1"], "label", ["-1.0", "0.0", "1.0", "2.0"], "-1 0 1 error"),
    ],
)
def test_integer_labels_are_read_in_any_number_format(tmp_path, labels, header, cells, expected):
    model = shutil.copytree(STORED_CLASSIFIER, tmp_path / "model")
    edit_classifier(model, labels=labels)
    pandas.DataFrame({"text": "the fox", header: cells}).to_csv(tmp_path / "in.csv")
    run_batch(tmp_path / "in.csv", tmp_path / "out.jsonl", model, column=["target=label"])
    targets = [getattr(row, "target", "error") for row in skerry.read_results(tmp_path / "out.jsonl")]
    assert targets == expected.split()


def test_a_workbooks_integers_are_labels_only_for_a_classifier(tmp_path):
    workbook, output = tmp_path / "in.xlsx", tmp_path / "out.jsonl"
    pandas.DataFrame({"text": "the fox", "label": [1, 0, "other"]}).to_excel(workbook)
    arguments = "batch", workbook, "-o", output, "--column", "target=label", "--model"
    assert "C2 of" in run_cli(*arguments, STORED_MODEL).stderr  # As text, 1 may be displayed as 100%.
    assert run_cli(*arguments, STORED_CLASSIFIER).returncode == 0
    assert [row.target for row in skerry.read_results(output)] == ["spam", "ham", "other"]


def test_the_command_line_takes_a_second_text(classifier):
    result = run_cli(
        "predict", REQUEST["text"], "--text-pair", REQUEST["text_pair"], "--model", STORED_CLASSIFIER, "--json"
    )
    assert json.loads(result.stdout)["candidates"][0]["logit"] == approx(
        classifier.predict(**REQUEST).candidates[0].logit
    )
