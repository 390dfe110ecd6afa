import json
import subprocess
import sys

import pandas
import psutil
import pytest

import skerry
from skerry.batch import job
from skerry.batch.dataset import Dataset
from skerry.batch.input_file import open_input_file
from skerry.batch.reader import InputOptions
from skerry.batch.worker import JobConfig
from skerry.models.staging import lock_destination
from skerry.options import parse_options
from skerry.requests import ExplainRequest
from support import ROOT, STORED_MODEL, assert_matches, assert_same, get_feature_texts, make_words, run_cli, wait_until

# Each stored sample and its input table. It was written with `--levels` on the stored model.
STORED_RESULTS = {
    "results-1.jsonl": "text,target,top_k\nthe cat sat, on,1\nthe cat,,x\n",
    "results-1-with-parts.jsonl": "text,target,top_k,quick\nthe cat sat, on,1,\nthe cat,,x,\nthe cat sat, on a,,yes\n",
}


def read_records(path):
    return [json.loads(line) | {"usage": None} for line in path.read_bytes().splitlines()]


@pytest.fixture
def run_job(tiny_directory, tmp_path):
    def run_on_content(content, name="in.txt", model=tiny_directory, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        config = JobConfig(str(model), {}, options)
        with open_input_file(str(tmp_path / name), "utf-8") as input_file:
            summary = job.run_job(
                Dataset(input_file, InputOptions()), tmp_path / "out.jsonl", config, job.run_in_process, None
            )
        return summary.row_count, summary.error_count

    return run_on_content


def test_rows_set_options_and_invalid_rows_get_error_records(tiny, tiny_directory, tmp_path):
    table = (
        "id,text,target,top_k,frozen\n7,Salt and fresh,,,\n8,Q: why not, so,0.0,0:2\n9,,a,,\n10,Hi,,x,\n11,a,b,c,d,e\n"
    )
    (tmp_path / "in.csv").write_text(table)
    command = ("batch", "in.csv", "--output", "out.jsonl", "--model", tiny_directory, "--target", " it")
    result = run_cli(*command, cwd=tmp_path)
    assert result.returncode == 3
    assert "5 rows in out.jsonl, 3 of them errors" in result.stderr

    first, second, *errors = skerry.read_results(tmp_path / "out.jsonl")
    assert_same(first, tiny.explain("Salt and fresh", target=" it"))
    assert_same(second, tiny.explain("Q: why not", target=" so", top_k=0, frozen=[(0, 2)]))
    assert [(error.line, error.field) for error in errors] == [(4, "text"), (5, "top_k"), (6, "row")]
    assert [(row.row, row.extra) for row in (first, errors[0])] == [(1, {"id": "7"}), (3, {"id": "9"})]
    first_record = read_records(tmp_path / "out.jsonl")[0]
    assert (first_record["format"], first_record["row"], first_record["extra"], first_record["text"]) == (
        1,
        1,
        {"id": "7"},
        "Salt and fresh",
    )


def test_log_reports_the_input_summary_and_the_most_frequent_error(tiny_directory, tmp_path):
    table = "Survey\n\nid;sentence;target;frozen\n1;Hi;0;\n2;;1;\n3;a b;1;0:9\n4;a;0;0:7\n\n5;b;1;0:8\n"
    command = ["batch", "-", "--output", "out.jsonl", "--model", tiny_directory, "--format", "csv"]
    command += ["--column", "text=sentence", "--keep", "target"]
    for _ in range(2):  # The second run reads the finished output.
        result = run_cli(*command, cwd=tmp_path, input=table)
        assert (result.returncode, result.stderr.splitlines()[:6]) == (
            3,
            [
                "'standard input' is read as a table with semicolons: 5 rows.",
                "Title: line 1.",
                "Empty: lines 2, 8.",
                "Header: line 3.",
                "Options: text from 'sentence', frozen from 'frozen'.",
                "Data, copied to `extra`: 'id', 'target'.",
            ],
        )
        assert "(count 3, first in line 6): frozen: the span (0, 9) lies outside" in result.stderr.splitlines()[-1]


def test_row_options_override_conflicting_flags(run_job, tmp_path):
    table = "text,target_token_ids,features,max_new_tokens\nthe cat,7,,\nthe cat,,0:3,\nthe cat,,,2\n"
    assert run_job(table, "in.csv", target="x", granularity="word") == (3, 0)
    by_id, by_span, generated = skerry.read_results(tmp_path / "out.jsonl")
    assert (by_id.target_token_ids, by_id.granularity) == ((7,), "word")
    assert (by_span.target.strip(), get_feature_texts(by_span), len(generated.target_token_ids)) == ("x", ["the"], 2)


def test_numbers_are_text_and_nan_is_missing(run_job, tmp_path):
    lines = ['{"text":"one and one is","target":2}', '{"text":1984,"weight":NaN,"target":NaN}']
    assert run_job("\n".join([*lines, '{"text":"one and two is","target":"three"}']), "in.jsonl") == (3, 0)
    first, second, _ = skerry.read_results(tmp_path / "out.jsonl")
    assert (first.target.strip(), second.text, second.extra) == ("2", "1984", {"weight": None})


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_reads_chats_written_by_pandas(run_job, tiny, tmp_path, suffix):
    messages = [
        {"role": "system", "content": "It's so", "frozen": True},
        {"role": "user", "content": "a b\nc"},  # Parquet gives it a null for `frozen`.
    ]
    frame, path = pandas.DataFrame({"messages": [messages], "max_new_tokens": [2]}), tmp_path / f"in.{suffix}"
    writers = {"jsonl": lambda path: frame.to_json(path, orient="records", lines=True), "csv": frame.to_csv}
    writers.get(suffix, frame.to_parquet)(path)
    assert run_job(path.read_bytes(), path.name) == (1, 0)
    assert_same(*skerry.read_results(tmp_path / "out.jsonl"), tiny.explain(messages=messages, max_new_tokens=2))


def test_unknown_message_key_is_named_in_the_error(run_job, tmp_path):
    plain, named = {"role": "user", "content": "a b"}, {"role": "user", "content": "a b", "speaker": "Ann"}
    with pytest.raises(skerry.InvalidRequest, match="'speaker'"):
        run_job(pandas.DataFrame({"messages": [[named, plain]]}).to_parquet(), "in.parquet")
    chats = pandas.DataFrame({"messages": [[plain], [plain], [named]]})
    assert run_job(chats.to_parquet(), "in.parquet", max_new_tokens=1) == (3, 1)
    assert "'speaker'" in read_records(tmp_path / "out.jsonl")[2]["error"]["message"]


@pytest.fixture
def requests(monkeypatch):
    """The list of requests that a job passes to `explain`."""
    recorded = []

    def explain(_, **options):
        recorded.append(parse_options(ExplainRequest, options))
        raise skerry.InvalidRequest("the request was recorded")

    monkeypatch.setattr(type(skerry.load(STORED_MODEL)), "explain", explain)
    return recorded


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet"])
def test_cells_for_stop_delete_and_template_variables(run_job, requests, writer):
    frame = pandas.DataFrame(
        {
            "messages": [[{"role": "user", "content": "a b"}]] * 3,
            "stop": ["The end", '["a", "b"]', "\n"],
            "delete": [True, False, None],
            "chat_template_kwargs": [{"enable_thinking": False}, {"effort": "low"}, None],
        }
    )
    run_job(getattr(frame, writer)(), "in." + writer.removeprefix("to_"), STORED_MODEL, baseline="x")
    assert [(request.stop, request.delete, request.baseline, request.chat_template_kwargs) for request in requests] == [
        (("The end",), True, None, {"enable_thinking": False}),
        (("a", "b"), False, "x", {"effort": "low"}),
        (("\n",), False, "x", None),
    ]


def test_false_cell_overrides_its_flag_without_conflicts(run_job, requests):
    run_job("text,delete,baseline\na b,no,x\na b,0,x\na b,FALSE,\n", "in.csv", STORED_MODEL, delete=True)
    assert [(request.delete, request.baseline) for request in requests] == [(False, "x"), (False, "x"), (False, None)]


def test_flat_rows_include_data_columns(run_job, tmp_path):
    run_job("text,id,feature,all_pairs\na b c d,7,mine,\n,8,,\nx y z,9,,yes\n", "in.csv", top_k=1)
    first, _, third = skerry.read_results(tmp_path / "out.jsonl")
    features = pandas.DataFrame(skerry.feature_rows(tmp_path / "out.jsonl"))
    assert features[["row", "id", "feature"]].values.tolist() == [
        *([1, "7", word] for word in "abcd"),
        *([3, "9", word] for word in "xyz"),
    ]
    assert features["extra.feature"][0] == "mine"
    assert features.in_context.tolist() == [feature.in_context for feature in first.features + third.features]
    assert features.groupby("row").island.nunique().tolist() == [3, 2]
    pairs = pandas.DataFrame(skerry.pair_rows(tmp_path / "out.jsonl"))
    assert pairs.strength.tolist() == [pair.strength for pair in first.pairs + third.all_pairs]
    assert ((pairs["first"] + pairs.second).tolist()[1:], pairs["rank"].count()) == (["xy", "xz", "yz"], 2)


def test_quick_as_flag_or_column_drops_conflicting_flags(run_job, requests, tmp_path):
    run_job("text,quick\na b,yes\na b,no\na b,\n", "in.csv", STORED_MODEL, levels=True, all_pairs=True, screen=True)
    (tmp_path / "out.jsonl").unlink()
    run_job("text,quick,levels\na b,,\na b,no,\na b,,yes\n", "in.csv", STORED_MODEL, quick=True)
    assert [(request.quick, request.levels, request.all_pairs, request.screen) for request in requests] == [
        (True, False, False, False),
        (False, True, True, True),
        (False, True, True, True),
        (True, False, False, False),
        (False, False, False, False),
        (False, True, False, False),
    ]


def test_source_rows_list_every_source_and_quick_rows_have_only_sources(tmp_path):
    (tmp_path / "in.csv").write_text("text,quick,source\nthe cat sat,,web\n,,none\nthe cat,no,book\n")
    flags = ("--model", STORED_MODEL, "--quick", "--target", " on a")
    assert run_cli("batch", "in.csv", "--output", "out.jsonl", *flags, cwd=tmp_path).returncode == 3
    output = tmp_path / "out.jsonl"
    quick, _, exact = skerry.read_results(output)
    rows = pandas.DataFrame(skerry.source_rows(output))
    assert rows[["row", "part_index", "part", "rank", "exact", "extra.source"]].values.tolist() == [
        [row, index, part, rank, row == 3, origin]
        for row, origin, word_count in [(1, "web", 3), (3, "book", 2)]
        for index, part in enumerate([" on", " a"])
        for rank in range(1, word_count + 1)
    ]
    assert rows[["source", "start", "end", "message", "in_context"]].values.tolist() == [
        [source.text, source.start, source.end, None, source.in_context]
        for part in quick.parts + exact.parts
        for source in part.sources
    ]
    assert {row["row"] for row in (*skerry.feature_rows(output), *skerry.pair_rows(output))} == {3}


@pytest.mark.parametrize("sample", STORED_RESULTS)
def test_output_of_another_version_is_unchanged_and_accepted_only_if_finished(run_job, tmp_path, monkeypatch, sample):
    monkeypatch.setattr(job, "version", lambda _: "99.0")
    table = STORED_RESULTS[sample]
    row_count = table.count("\n") - 1
    stored, output = (ROOT / "tests/stored" / sample).read_bytes(), tmp_path / "out.jsonl"
    first_record_size = stored.index(b"\n") + 1
    for size in (first_record_size - 40, first_record_size, first_record_size + 9, len(stored) - 40, len(stored) - 1):
        output.write_bytes(stored[:size])
        with pytest.raises(
            skerry.InvalidRequest, match=r"99\.0.*Finish it with that version, or choose a new output file"
        ):
            run_job(table, "in.csv", STORED_MODEL, levels=True)
        assert output.read_bytes() == stored[:size]
    output.write_bytes(stored)
    with pytest.raises(skerry.InvalidRequest, match="earlier Skerry"):
        run_job("," + table.replace("\n", "\nk,", row_count), "in.csv", STORED_MODEL, levels=True)
    assert run_job(table, "in.csv", STORED_MODEL, levels=True) == (row_count, 1)
    assert output.read_bytes() == stored


def test_worker_rejects_a_job_of_another_version(run_job, monkeypatch):
    monkeypatch.setattr(job, "version", lambda _: "99.0")
    with pytest.raises(skerry.SkerryError, match=r"began with Skerry 99\.0"):
        run_job("the cat\n", model=STORED_MODEL)


def create_tool(*parameters):
    properties = {name: {"type": "string"} for name in parameters}
    return {"type": "function", "function": {"name": "find", "parameters": {"properties": properties}}}


def create_chat(*parameters):
    call = {"function": {"name": "find", "arguments": dict.fromkeys(parameters, "x")}}
    return [{"role": "user", "content": "a b"}, {"role": "assistant", "tool_calls": [call]}]


def test_key_order_of_tools_and_arguments_is_in_the_fingerprint(run_job, requests):
    def run_chat(column_keys="ab", argument_keys="ab", flag_keys="ab"):
        row = {"messages": create_chat(*argument_keys), "tools": [create_tool(*column_keys)], "target_message": -1}
        return run_job(json.dumps(row), "in.jsonl", STORED_MODEL, tools=[create_tool(*flag_keys)])

    assert run_chat() == run_chat()
    assert [(request.tools, request.target_message) for request in requests] == [((create_tool("a", "b"),), -1)]
    for parameter, cause in [("column_keys", "input"), ("argument_keys", "input"), ("flag_keys", "options")]:
        with pytest.raises(skerry.InvalidRequest, match=f"{cause} differed"):
            run_chat(**{parameter: "ba"})


def test_parquet_structs_add_no_keys_to_tools_or_arguments(run_job, requests):
    chats, tools = [create_chat("a"), create_chat("b")], [[create_tool("a")], [create_tool("b")]]
    for columns in ({"messages": chats}, {"messages": [chats[0]] * 2, "tools": tools}):
        with pytest.raises(skerry.InvalidRequest, match=r"row 1.*null.*as JSON text"):
            run_job(pandas.DataFrame(columns).to_parquet(), "in.parquet", STORED_MODEL)
    frame = pandas.DataFrame({"messages": chats, "tools": tools}).map(json.dumps)
    run_job(frame.to_parquet(), "in.parquet", STORED_MODEL)
    assert [list(request.tools) for request in requests] == tools


def test_a_seed_column_is_data(run_job, tmp_path):
    run_job("text,seed,resamples\nSalt and,run-7,2\n", "in.csv")
    (record,) = read_records(tmp_path / "out.jsonl")
    assert (record["extra"], record["baseline"]) == ({"seed": "run-7"}, "")


def test_integer_options_accept_spreadsheet_number_formats(run_job, tmp_path):
    cells = ["1", "1.0", "1,00", "1E+00", "1.000", "1.5", "NaN"]
    assert run_job("text;top_k\n" + "".join(f"a b c d;{cell}\n" for cell in cells), "in.csv") == (7, 3)
    assert [record.get("top_k") for record in read_records(tmp_path / "out.jsonl")] == [1, 1, 1, 1, None, None, None]


def test_invalid_json_lines_get_error_records(run_job):
    lines = ['{"text": "Hi", "top_k": 0.0}', "{oops", "[1]", '{"text": [5]}', '{"text": "\\ud800"}', '"Hi there"']
    assert run_job("\n".join(lines), "in.jsonl") == (6, 4)


def test_resume_after_any_truncation_and_rerun_is_a_no_op(run_job, tmp_path):
    content, output = "Salt and\nHi\nRain é\n", tmp_path / "out.jsonl"
    assert run_job(content) == (3, 0)
    complete_output, expected = output.read_bytes(), read_records(output)
    first_newline = complete_output.index(b"\n")
    for size in (
        0,
        1,
        40,
        first_newline,
        first_newline + 1,
        first_newline + 30,
        complete_output.index("é".encode()) + 1,
        len(complete_output) - 1,
    ):
        output.write_bytes(complete_output[:size])
        assert run_job(content) == (3, 0)
        assert read_records(output) == expected
    mtime_ns = output.stat().st_mtime_ns
    assert run_job(content.replace("\n", "\r\n\r\n"), score="log_prob") == (3, 0)
    assert output.stat().st_mtime_ns == mtime_ns


def test_output_of_another_job_is_never_overwritten(run_job, tmp_path):
    output = tmp_path / "out.jsonl"
    run_job("Salt and\nHi\n")
    valid_output = output.read_bytes()
    for existing_output, content, options, message in [
        (valid_output[:-9], "Salt and\nHo\n", {}, "input differed"),
        (valid_output[:-9], "Salt and\nHi\n", {"top_k": 0}, "options differed"),
        (valid_output[:-9], "Salt and\nHi\n", {"model": "gpt2"}, "model differed"),
        (valid_output.split(b"\n", 1)[1], "Salt and\nHi\n", {}, "edited"),
        (valid_output.replace(b'"format":1', b'"format":2'), "Salt and\nHi\n", {}, "format 2"),
        (b"my notes", "Hi\n", {}, "something other"),
        (b'{"mine": 1}\n', "Hi\n", {}, "not a result"),
    ]:
        output.write_bytes(existing_output)
        with pytest.raises(skerry.InvalidRequest, match=message):
            run_job(content, **options)
        assert output.read_bytes() == existing_output
    with lock_destination(output), pytest.raises(skerry.InvalidRequest, match="another"):
        run_job("Hi\n")


@pytest.mark.parametrize("sample", STORED_RESULTS)
def test_stored_format_1_results_open(sample):
    explanation, error, *_ = skerry.read_results(ROOT / "tests/stored" / sample)
    assert (get_feature_texts(explanation), explanation.target, len(explanation.levels)) == (
        ["the", "cat", "sat"],
        " on",
        3,
    )
    assert (error.line, error.field, explanation.row, error.row, error.extra) == (3, "top_k", 1, 2, {})
    assert [row["feature"] for row in skerry.feature_rows(ROOT / "tests/stored" / sample)] == get_feature_texts(
        explanation
    )


def test_stored_parts_open():
    exact, _, quick = skerry.read_results(ROOT / "tests/stored/results-1-with-parts.jsonl")
    assert {source.text: source.exact for source in exact.sources()} == {"the": True, "cat": True, "sat": True}
    assert ([part.text for part in quick.parts], quick.features, quick.baseline_score) == ([" on", " a"], (), None)
    assert {source.text: source.exact for source in quick.sources()} == {"the": False, "cat": False, "sat": False}
    assert list(skerry.source_rows(ROOT / "tests/stored/results-1.jsonl")) == []


def test_fields_that_the_first_release_did_not_write_are_none():
    explanation, _ = skerry.read_results(ROOT / "tests/stored/results-1.jsonl")
    assert {explanation.features[0].in_context, explanation.focused, explanation.likeliest} == {None}


@pytest.mark.parametrize("killed_process", ["the command", "a Ray actor"])
def test_sigkill_neither_loses_nor_duplicates_rows(run_job, tiny_directory, tmp_path, killed_process):
    content = "".join(f"{number} {make_words(10 + number % 5)}\n" for number in range(200)) + make_words(300)
    assert run_job(content) == (201, 1)
    output = tmp_path / "killed.jsonl"
    arguments = ["batch", tmp_path / "in.txt", "--output", output, "--model", tiny_directory]
    arguments += ["--ray", "local"] if killed_process == "a Ray actor" else []

    with subprocess.Popen([sys.executable, "-m", "skerry", *arguments]) as command:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 5)
        process = psutil.Process(command.pid)
        if killed_process == "a Ray actor":
            process = next(child for child in process.children(recursive=True) if "MapWorker" in child.cmdline()[0])
        process.kill()
        assert output.read_bytes().count(b"\n") < 201
    assert (command if killed_process == "a Ray actor" else run_cli(*arguments)).returncode == 3
    for actual, expected in zip(read_records(output), read_records(tmp_path / "out.jsonl"), strict=True):
        assert_matches(actual, expected, 1e-4)
