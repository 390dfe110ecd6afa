import contextlib
import json
import os
import pty
import subprocess
import sys
import termios
from dataclasses import asdict
from types import SimpleNamespace

import pytest

import skerry
from classifier_support import STORED_CLASSIFIER
from skerry.cli import commands, main
from skerry.view.terminal import render_answer
from support import STORED_MODEL, assert_matches, make_words, run_cli


@pytest.mark.parametrize("model_flag", ["--model", "--server"])
def test_json_output_matches_the_python_result(model, server, model_flag):
    model_arguments = (model_flag, "gpt2" if model_flag == "--model" else server.address)
    flags = ("--target", " good", "--contrast", "bad", "--top-k", 1, "--frozen", "0:8", "--levels")
    actual = json.loads(run_cli("explain", "Review: a fine plot,", *flags, *model_arguments, "--json").stdout)
    expected = model.explain(
        "Review: a fine plot,", target=" good", contrast="bad", top_k=1, frozen=[(0, 8)], levels=True
    )
    assert_matches(actual, asdict(expected) | {"usage": {"masks": expected.usage.masks}})

    actual = json.loads(
        run_cli("predict", "--token-ids", 43061, 290, "--targets", " a b", "c", *model_arguments, "--json").stdout
    )
    assert_matches(actual, asdict(model.predict("Salt and", targets=[" a b", "c"])) | {"usage": {}})


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["explain", " "], 2, "empty"),
        (["explain", "Hi", "--top-k", "many"], 2, "top_k"),
        (["explain", "Hi", "--baseline", ""], 2, "baseline: is empty"),
        (["explain", "Hi", "--features", "3"], 2, "features"),
        (["explain", "Hi", "--threads", "2"], 2, "server setting"),
        (["explain", "Hi", "--html", "no/such/directory.html"], 2, "cannot write"),
        (["explain", make_words(60), "--granularity", "word", "--timeout", "0.2"], 1, "eadline"),
    ],
)
def test_errors_are_one_line(server, arguments, status, message):
    result = run_cli(*arguments, "--server", server.address)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert message in result.stderr


def test_an_unknown_model_lists_the_aliases():
    assert "gpt2-large" in run_cli("predict", "Hi", "--model", "gtp2").stderr


def test_a_client_imports_no_model_code(server):
    result = run_cli("predict", "Hi", "--server", server.address, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "next token" in result.stdout
    assert not {"numpy", "onnxruntime"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_a_terminal_gets_colour_and_a_progress_bar():
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 100))
    command = [sys.executable, "-m", "skerry", "explain", make_words(28), "--threads", "1"]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    with (
        subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, env=env) as child,
        open(master_fd, "rb", 0) as terminal,
    ):
        os.close(slave_fd)  # So that reading ends when the child does.
        output = b""
        with contextlib.suppress(OSError):  # Linux reports the end of a pty as EIO.
            while chunk := terminal.read(4096):
                output += chunk
    assert child.returncode == 0, output
    assert b"strength" in output
    assert b"positions/s" in output
    assert b"\x1b[38;5;16" in output
    assert output.index(b"The model answers") < output.index(b"positions/s")


@pytest.mark.parametrize(
    ("is_terminal", "flags", "expects_early_answer"),
    [
        (True, ["--max-new-tokens", "3"], True),
        (True, ["--max-new-tokens", "3", "--quick", "--html", "out.html", "--svg", "out.svg"], True),
        (True, ["--target", " on"], False),
        (False, ["--max-new-tokens", "3"], False),
    ],
)
def test_terminal_shows_the_generated_answer_early(
    monkeypatch, capsys, tmp_path, is_terminal, flags, expects_early_answer
):
    model, early_captures = skerry.load(STORED_MODEL), []

    def explain(partial, **options):
        def record_output(result):
            partial(result)
            early_captures.append(capsys.readouterr())

        return model.explain(**options, partial=partial and record_output)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "_open_model", lambda _: contextlib.nullcontext(SimpleNamespace(explain=explain)))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    commands.run_explain(main._build_parser().parse_args(["explain", "the cat sat", "--json", *flags]))
    final_capture = capsys.readouterr()
    result = skerry.Explanation.from_json(final_capture.out)
    output = [(capture.out, capture.err.strip()) for capture in early_captures]
    assert output == ([("", render_answer(result)), ("", "")] if expects_early_answer else [])
    assert "answers" not in final_capture.err
    assert sorted(os.listdir()) == [flag for flag in flags if flag.startswith("out.")]


def test_a_classifier_takes_a_second_text_and_labels(classifier):
    texts = {"text": make_words(3), "text_pair": make_words(2)}
    flags = (texts["text"], "--text-pair", texts["text_pair"], "--model", STORED_CLASSIFIER)
    actual = json.loads(run_cli("explain", *flags, "--target", "spam", "--contrast", "ham", "--json").stdout)
    assert_matches(actual, asdict(classifier.explain(**texts, target="spam", contrast="ham")) | {"usage": {}})
    printed_labels = [line.split()[-1].strip('"') for line in run_cli("predict", *flags).stdout.splitlines()[-3:]]
    assert printed_labels == [candidate.text for candidate in classifier.predict(**texts).candidates]
