"""Real-world data sets: each is parsed correctly, or rejected with the cause and the flag that resolves it."""

import csv
import datetime
import gzip
import io
import json
import logging
import os
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import skerry
from skerry.batch.dataset import Dataset
from skerry.batch.input_file import open_input_file
from skerry.batch.reader import InputOptions

CSV_CONTENT = 'text,target,top_k\n"Salt, and",pepper,1\n"Café ""au""\nlait", noir,\n'
EXPECTED_OPTIONS = [
    {"text": "Salt, and", "target": "pepper", "top_k": "1"},
    {"text": 'Café "au"\nlait', "target": " noir"},
]
SEMICOLON_CONTENT = 'text;target;top_k\nSalt, and;pepper;1\n"Café ""au""\nlait"; noir;\n'
JSONL_CONTENT = "\n".join(map(json.dumps, EXPECTED_OPTIONS))


def create_workbook(engine="openpyxl", **sheets):
    with pandas.ExcelWriter(buffer := io.BytesIO(), engine=engine) as writer:
        for name, rows in sheets.items():
            pandas.DataFrame(rows).to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return buffer.getvalue()


def create_xlsx(*rows, edit=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if edit:
        edit(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def edit_workbook_xml(archive, part, old, new):
    """Return the workbook with `old` replaced by `new` in the XML of `part`."""
    with zipfile.ZipFile(io.BytesIO(archive)) as original, zipfile.ZipFile(file := io.BytesIO(), "w") as modified:
        assert old.encode() in original.read(part)
        for name in original.namelist():
            content = original.read(name)
            modified.writestr(name, content.replace(old.encode(), new.encode()) if name == part else content)
    return file.getvalue()


def create_ods_cell(text, attributes=""):
    return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'


def create_ods(*rows):
    """Return an .ods with columns C: text and D: target, and `rows` from row 4. Empty cells are run-length encoded."""
    empty_cells = '<table:table-cell table:number-columns-repeated="2"/>'
    xml = f'<table:table table:name="S"><table:table-row table:number-rows-repeated="2">{empty_cells}</table:table-row>'
    for text, target in [("text", create_ods_cell("target")), *rows]:
        xml += f"<table:table-row>{empty_cells}{create_ods_cell(text)}{target}</table:table-row>"
    book = create_workbook("odf", Notes=[{"about": "a"}])
    return edit_workbook_xml(book, "content.xml", "</office:spreadsheet>", f"{xml}</table:table></office:spreadsheet>")


def create_parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def read_rows(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")

    def read_file(name, content, **flags):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options = InputOptions(**flags)
        with open_input_file(str(directory / name), options.encoding) as input_file:
            dataset = Dataset(input_file, options)
            dataset.log_summary()
            return list(dataset.read_rows())

    return read_file


def get_prompts(rows):
    return [row.options["text"] for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "My Sentence,LABEL,SCORE\na,ham,logit\n"),
        ("a.xlsx", create_xlsx(["MY-SENTENCE", "Label", "Score"], ["a", "ham", "logit"])),
        ("a.jsonl", '{"my sentence": "a", "LABEL": "ham", "Score": "logit"}'),
    ],
    ids=["csv", "xlsx", "jsonl"],
)
def test_flags_match_column_names_in_any_case(read_rows, name, content):
    (row,) = read_rows(name, content, column=["text=my_sentence", "target=label"], keep=["score"])
    assert (row.options, list(row.extra.values())) == ({"text": "a", "target": "ham"}, ["logit"])


def test_an_exact_column_name_wins_and_two_inexact_matches_are_rejected(read_rows):
    table = "text,LABEL,label\na,ham,spam\n"
    (row,) = read_rows("a.csv", table, column=["target=label"])
    assert (row.options["target"], row.extra) == ("spam", {"LABEL": "ham"})
    with pytest.raises(skerry.InvalidRequest, match=r"more than one column for 'target'.*--column target='LABEL'"):
        read_rows("a.csv", table, column=["target=Label"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV_CONTENT),
        ("a.CSV", CSV_CONTENT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV_CONTENT.replace("\n", "\r")),
        ("a.csv", SEMICOLON_CONTENT),
        ("a.csv", "sep=;\n" + SEMICOLON_CONTENT),
        ("a.txt", CSV_CONTENT),
        ("a.txt", ("My prompts\t\t\n" + SEMICOLON_CONTENT.replace(";", "\t")).encode("utf-16")),
        ("a.csv", CSV_CONTENT.replace("text,target,top_k", " Text,TARGET,Top K")),
        ("a.csv", "Prompts, and more\n,,\n\n" + CSV_CONTENT.replace("1\n", "1\n,,\n\n") + ",,\n"),
        ("a.csv", CSV_CONTENT.replace("1\n", "1\n\ufefftext,target,top_k\n")),
        ("a.csv", 'text,target,top_k,,\n"Salt, and",pepper,1,,\n"Café ""au""\nlait", noir'),
        ("a.jsonl", JSONL_CONTENT.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode("utf-8-sig")),
        ("a.jl", JSONL_CONTENT),
        ("a.json", JSONL_CONTENT),
        ("a", JSONL_CONTENT),
        ("a.json", json.dumps(EXPECTED_OPTIONS, indent=1)),
        ("a", json.dumps(EXPECTED_OPTIONS)),
        ("a.csv.gz", gzip.compress(CSV_CONTENT.encode("utf-16"))),
        ("a", gzip.compress(JSONL_CONTENT.encode())),
        ("a.parquet", pandas.DataFrame(EXPECTED_OPTIONS).to_parquet()),
        ("a.xlsx", create_workbook(Notes=[{"about": "a"}], Prompts=EXPECTED_OPTIONS, Empty=[])),
        ("a.ods", create_workbook("odf", Prompts=EXPECTED_OPTIONS)),
        ("a", create_workbook(Prompts=EXPECTED_OPTIONS)),
        ("a", gzip.compress(create_workbook("odf", Prompts=EXPECTED_OPTIONS))),
        ("a.parquet", pandas.DataFrame(EXPECTED_OPTIONS).map(str.encode, na_action="ignore").to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_common_formats_and_dialects_give_the_same_rows(read_rows, name, content):
    assert [(row.options, row.extra) for row in read_rows(name, content)] == [
        (options, {}) for options in EXPECTED_OPTIONS
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "Text\na, b; c\n  text \n", ["a, b; c", "  text "]),
        ("a.csv", "My prompts\n\ntext\na\n", ["a"]),
        ("a.txt", "\ufeffa, b; c\r\n\r\n  text ", ["a, b; c", "  text "]),
        ("a.txt", "the cat\nwe like\ntext, target\nsalt", ["the cat", "we like", "text, target", "salt"]),
        ("a.txt", "[a] b\n{c}\n", ["[a] b", "{c}"]),
        ("a.txt", "\tif a:\n\t\tb\n", ["\tif a:", "\t\tb"]),
        ("a.txt", "id\ttext\n1\tthe cat\n2\twe like\n", ["the cat", "we like"]),
        ("a.tsv", 'id\ttext\n1\t"no" she said\n2\twe like\n', ['"no" she said', "we like"]),
        ("a.tsv", 'id\ttext\n1\t"no she said\n2\twe like\n', ['"no she said', "we like"]),
        ("a.tsv", 'id\ttext\n1\t"""no"" she said"\n2\t"we like"\n', ['"no" she said', "we like"]),
        ("a.tsv", '"id"\t"text"\n1\t"we like"\n', ["we like"]),
        ("a.csv", 'text,"my\nnote"\nthe cat,1\n', ["the cat"]),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
    ],
)
def test_prompts_are_read_verbatim(read_rows, name, content, expected):
    assert get_prompts(read_rows(name, content)) == expected


def test_a_very_long_line_is_a_row(read_rows):
    assert get_prompts(read_rows("a.txt", "a" * 200_000 + "\nb\n")) == ["a" * 200_000, "b"]


NO_PROMPT_COLUMN = "sentence,label\nthe cat,image\nwe like,text\nsalt,image\n"
BINARY_LABELS = "id,text,target\n1,the cat,1\n2,we like,0\n"
UNESCAPED_QUOTES = 'id\ttext\n1\t"no she said\n2\the said yes"\n'
LABELS_WITH_NA = "text,target\na,0\nb,1\nc,2\nd,NA\n"
TWO_SHEETS = create_workbook(First=[{"text": "a"}], Second=[{"text": "b"}])


@pytest.mark.parametrize(
    ("name", "content", "error_pattern", "flags", "expected"),
    [
        (
            "a.csv",
            NO_PROMPT_COLUMN,
            "'sentence', 'label'.*--column text=",
            {"column": ["text=sentence"]},
            ["the cat", "we like", "salt"],
        ),
        ("a.csv", ",a,b\n0,x,text\n", "--header-line 2", {"column": ["text=a"]}, ["x"]),
        ("a.csv", "sentence\nx\ntext\ny\n", "'sentence'", {"column": ["text=sentence"]}, ["x", "text", "y"]),
        ("a.csv", "s\nhello, text\ny\n", "'s'", {"column": ["prompt=s"]}, ["hello, text", "y"]),
        ("a.csv", "Salt and,pepper\n", "--header-line 0", {"header_line": 0, "column": ["text=1"]}, ["Salt and"]),
        ("a.csv", "Prompts,text,\ntext,target,\na,b,\n", "--header-line 2", {"header_line": 2}, ["a"]),
        ("a.csv", "id:text\n1:a\n", "'id:text'", {"delimiter": ":"}, ["a"]),
        ("a.csv", "text,Prompt\na,b\n", "more than one column", {"column": ["text=Prompt"]}, ["b"]),
        ("a.csv", "text,text\na,b\n", "more than one column", {"keep": ["text.1"]}, ["a"]),
        ("a.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3.*--quoting none", {"quoting": "none"}, ["a", '"b', "c"]),
        ("a.tsv", UNESCAPED_QUOTES, "line 2.*--quoting none", {"quoting": "none"}, ['"no she said', 'he said yes"']),
        ("a.tsv", 'id\ttext\n1\t"a, b"\n', "--quoting csv", {"quoting": "csv"}, ["a, b"]),
        ("a.csv", BINARY_LABELS, "--keep 'target'.*--column target=", {"keep": ["target"]}, ["the cat", "we like"]),
        ("a.csv", BINARY_LABELS, "class labels", {"column": ["target=target"]}, ["the cat", "we like"]),
        ("a.jsonl", '{"text":"a","target":true}', "class labels", {"keep": ["target"]}, ["a"]),
        ("a.csv", LABELS_WITH_NA, "class labels.*--keep 'target'", {"keep": ["target"]}, ["a", "b", "c", "d"]),
        ("a.csv", "text,contrast\na,-1\nb,10.0\n", "class labels", {"column": ["contrast=contrast"]}, ["a", "b"]),
        ("a.xlsx", create_xlsx(["text", "target"], ["a", 2]), "class labels", {"keep": ["target"]}, ["a"]),
        ("a.jsonl", '{"text":"a","target":3.50}', "a non-integer number in line 1", {"keep": ["target"]}, ["a"]),
        ("a.csv", "text,delete\na,spam\n", "delete: must be true or false", {"keep": ["delete"]}, ["a"]),
        ("a.csv", "text,target,stop\na,b,c\n", "--keep 'target' or --keep 'stop'", {"keep": ["stop"]}, ["a"]),
        ("a.csv", "text,levels\na,1\nb,2\nc,3\n", "mostly invalid values", {"keep": ["levels"]}, ["a", "b", "c"]),
        ("a.csv", "text,baseline\na,0.7\nb,tbd\n", "numbers and text", {"keep": ["baseline"]}, ["a", "b"]),
        ("a.jsonl", '{"question":"a"}', "'question'", {"column": ["text=question"]}, ["a"]),
        ("a.txt", "text\na\n", "--format csv", {"format": "text"}, ["text", "a"]),
        ("a.txt", "image, text, or\na\n", "--format text", {"format": "text"}, ["image, text, or", "a"]),
        ("a.txt", "id\tsaid\n1\ta\n", "--format tsv", {"format": "tsv", "column": ["text=said"]}, ["a"]),
        ("a.txt", '{"text":"a"}', "--format jsonl", {"format": "jsonl"}, ["a"]),
        ("a.txt", "a b\n".encode("utf-16-le"), "NUL", {"encoding": "utf-16-le"}, ["a b"]),
        ("a.txt", "café".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, ["café"]),
        ("a.xlsx", TWO_SHEETS, "'First', 'Second'.*--sheet", {"sheet": "Second"}, ["b"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_ambiguous_input_is_rejected_until_a_flag_resolves_it(read_rows, name, content, error_pattern, flags, expected):
    with pytest.raises(skerry.InvalidRequest, match=error_pattern):
        read_rows(name, content)
    assert get_prompts(read_rows(name, content, **flags)) == expected


@pytest.mark.parametrize(
    ("name", "content", "flags", "error_pattern"),
    [
        ("a.csv", "", {}, "no prompts"),
        ("a.csv", "text\n\n", {}, "no prompts"),
        ("a.csv", CSV_CONTENT, {"keep": ["Targets"]}, "no column 'Targets'"),
        ("a.csv", CSV_CONTENT, {"column": ["txet=text"]}, "must be OPTION=COLUMN"),
        ("a.csv", CSV_CONTENT, {"encoding": "hex"}, "not a text encoding"),
        ("a.csv.gz", gzip.compress(CSV_CONTENT.encode())[:-9], {}, "truncated gzip"),
        ("a.json", json.dumps(EXPECTED_OPTIONS)[:-1], {}, "not one JSON array"),
        ("a.json", json.dumps({"data": EXPECTED_OPTIONS}, indent=1), {}, "one JSON object"),
        ("a.xlsx", TWO_SHEETS[:-99], {}, "as a workbook"),
        ("a.xlsx", TWO_SHEETS, {"sheet": "Third"}, "has the sheets"),
        ("a.parquet", b"PAR1 and no more", {}, "as Parquet"),
        ("a.parquet", create_parquet(text=[b"a", b"caf\xe9"]), {}, "'text'.*not UTF-8.*row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_unreadable_input_error_names_the_cause(read_rows, name, content, flags, error_pattern):
    with pytest.raises(skerry.InvalidRequest, match=error_pattern):
        read_rows(name, content, **flags)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "cp932", "cp850", "mac_roman", "utf-32", "utf-16"])
def test_any_python_encoding_is_supported(read_rows, encoding):
    text = "日本" if encoding == "cp932" else "café"
    assert get_prompts(read_rows("a.txt", text.encode(encoding), encoding=encoding)) == [text]
    assert get_prompts(read_rows("a.txt", "é".encode("utf-8-sig"), encoding="cp1252")) == ["é"]


def test_data_columns_are_kept_and_set_no_option(read_rows, caplog):
    table = ",text,note,note,score,baseline,features,seed,stop,target\n"
    table += "k7,a,x,y,5,0.73,12,3,40,7\nk9,b,,,NA,41%,-,4,52,one\n"
    with caplog.at_level(logging.INFO, "skerry"):
        first, _ = read_rows("a.csv", table)
    assert first.options == {"text": "a", "target": "7"}
    assert (
        first.extra == pandas.read_csv(io.StringIO(table), dtype=str).drop(columns=["text", "target"]).iloc[0].to_dict()
    )
    assert "Options: text from 'text', target from 'target'." in caplog.messages
    assert read_rows("a.csv", "text,score,baseline\na,logit,...\n")[0].extra == {}


def test_typed_cells_become_json_values(read_rows):
    frame = pandas.DataFrame(
        {"text": ["a"], "id": [7], "when": pandas.to_datetime(["2026-03-01 12:30"]), "top_k": [None]}
    )
    for name, content in [("a.parquet", frame.to_parquet()), ("a.xlsx", create_workbook(Only=frame))]:
        (row,) = read_rows(name, content)
        assert (row.options, json.loads(json.dumps(row.extra))["id"]) == ({"text": "a"}, 7)
        assert pandas.Timestamp(row.extra["when"]) == frame.when[0]


CHAT = [{"role": "user", "content": "Hi"}]


def test_bytes_in_parquet_are_text_under_an_option_and_base64_as_data(read_rows):
    (row,) = read_rows(
        "a.parquet", create_parquet(messages=[[{"role": b"user", "content": b"Hi"}]], image=[b"\xff\xd8"])
    )
    assert (row.options, row.extra) == ({"messages": CHAT}, {"image": "/9g="})


WITHOUT_PANDAS = """
import json, sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, NoPandas())
from skerry.batch.dataset import Dataset
from skerry.batch.reader import InputOptions
from skerry.batch.input_file import open_input_file
with open_input_file("-", "utf-8") as input_file:
    print(json.dumps([row.extra for row in Dataset(input_file, InputOptions()).read_rows()]))
"""


def test_times_that_python_cannot_represent_become_strings():
    when = pyarrow.array([1_000_000_001], pyarrow.timestamp("ns"))
    content = create_parquet(
        text=["a"],
        when=when,
        events=pyarrow.ListArray.from_arrays([0, 1], pyarrow.StructArray.from_arrays([when], ["at"])),
        took=pyarrow.array([1_001], pyarrow.duration("ns")),
        until=pyarrow.array([2_932_897], pyarrow.date32()),
    )
    result = subprocess.run([sys.executable, "-c", WITHOUT_PANDAS], input=content, stdout=subprocess.PIPE, check=True)
    expected_timestamp = "1970-01-01 00:00:01.000000001"
    assert json.loads(result.stdout) == [
        {"when": expected_timestamp, "events": [{"at": expected_timestamp}], "took": "1001", "until": "10000-01-01"}
    ]


@pytest.mark.parametrize("option", ["target", "contrast", "baseline", "stop"])
@pytest.mark.parametrize("marker", ["NA", "#N/A", "NULL", "nan", "None"])
def test_missing_value_marker_requires_the_missing_flag(read_rows, option, marker):
    table = f"text,answer,top_k,note\n{marker},none,1,{marker}\nb,{marker},{marker},\n"
    column = [f"{option}=answer"]
    with pytest.raises(skerry.InvalidRequest, match=f"'answer'.*'{marker}'.*line 3.*--missing empty.*--missing text"):
        read_rows("a.csv", table, column=column)
    assert read_rows("a.csv", table, column=column, missing="text")[1].options[option] == marker
    first, second = read_rows("a.csv", table, column=column, missing="empty")
    assert (first.options, first.extra) == ({"text": marker, option: "none", "top_k": "1"}, {"note": marker})
    assert second.options == {"text": "b"}


def test_a_workbooks_na_is_a_missing_value(read_rows):
    content = create_xlsx(["text", "target"], ["a", "#N/A"])
    with pytest.raises(skerry.InvalidRequest, match="--missing empty"):
        read_rows("a.xlsx", content)
    assert [(row.options, row.error) for row in read_rows("a.xlsx", content, missing="empty")] == [({"text": "a"}, "")]


def test_two_prompt_columns_are_rejected_unless_each_row_fills_one(read_rows):
    both = json.dumps({"prompt": "Hi", "messages": CHAT})
    with pytest.raises(skerry.InvalidRequest, match="--keep 'prompt' or --keep 'messages'"):
        read_rows("a.jsonl", both)
    with pytest.raises(skerry.InvalidRequest, match="Pass --keep 'messages' to"):
        read_rows("a.jsonl", both, column=["text=prompt"])
    assert read_rows("a.jsonl", both, keep=["prompt"])[0].options == {"messages": CHAT}
    one_per_row = create_parquet(prompt=["Hi", None], messages=[None, CHAT])
    assert [row.options for row in read_rows("a.parquet", one_per_row)] == [{"text": "Hi"}, {"messages": CHAT}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"prompt": CHAT})),
        ("a.parquet", create_parquet(prompt=[CHAT])),
        ("a.csv", pandas.DataFrame({"prompt": [CHAT]}).to_csv()),
    ],
    ids=["jsonl", "parquet", "csv"],
)
def test_chat_in_the_prompt_column_is_rejected(read_rows, name, content):
    with pytest.raises(skerry.InvalidRequest, match="--column messages='prompt'"):
        read_rows(name, content)
    assert list(read_rows(name, content, column=["messages=prompt"])[0].options) == ["messages"]


@pytest.mark.parametrize(
    ("content", "cell"),
    [
        (create_xlsx(["text", "target"], ["a", "b"], ["c", "=B2"]), "B3"),
        (create_xlsx(["text"], ["a"], ["=A2"]), "A3"),
        (create_xlsx(["text"], ["=1+1"]), "A2"),
        (create_xlsx(["text", '="target"'], ["a", "b"]), "B1"),
        (create_xlsx([*range(26), "text"], [*range(26), "=A1"]), "AA2"),
        (edit_workbook_xml(create_xlsx(["id", "text"], [1, "=A2"]), "xl/worksheets/sheet1.xml", ' r="B2"', ""), "B2"),
        (create_ods(("a", create_ods_cell("b")), ("c", '<table:table-cell table:formula="of:=[.D4]"/>')), "D5"),
        (create_ods(("a", create_ods_cell("#REF!", 'xmlns:x="x" office:string-value="" x:value-type="error"'))), "D4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unevaluated_formula_is_rejected(read_rows, content, cell):
    with pytest.raises(skerry.InvalidRequest, match=f"cell {cell} .*formula"):
        read_rows("a", content)


def test_formulas_that_have_a_value_or_set_no_option_are_read(read_rows):
    def add_sums(book):
        book.create_sheet("Sums", 0).append(["=1+1", "=1+2"])

    content = create_xlsx(["=1+1"], ["text", "target", "note"], ["a", "=A3", "=B3"], ["b", '=""'], edit=add_sums)
    for formula, value in [("A3", "a"), ('""', "")]:
        old, new = f"><f>{formula}</f><v />", f' t="str"><f>{formula}</f><v>{value}</v>'
        content = edit_workbook_xml(content, "xl/worksheets/sheet2.xml", old, new)
    assert [row.options for row in read_rows("a.xlsx", content)] == [{"text": "a", "target": "a"}, {"text": "b"}]
    empty = '<table:table-cell table:formula="of:=T(0)"><text:p/></table:table-cell>'
    assert read_rows("a.ods", create_ods(("a", empty)))[0].options == {"text": "a"}


@pytest.mark.parametrize(
    ("value", "number_format", "displayed"),
    [
        (0.5, "0%", "50%"),
        (3.5, "0.00", "3.50"),
        (7, "000", "007"),
        (datetime.date(2020, 7, 4), "mmmm d", "July 4"),
        (True, "General", "TRUE"),
    ],
)
def test_workbook_text_columns_reject_non_string_cells(read_rows, value, number_format, displayed):
    def set_number_format(book):
        book.active["B3"].number_format = number_format

    for header in (["text", "target"], ["note", "text"]):
        with pytest.raises(skerry.InvalidRequest, match=r"(cell B3|line 3).*Store the column as text"):
            read_rows("a.xlsx", create_xlsx(header, ["a", "b"], ["c", value], edit=set_number_format))
    rows = read_rows(
        "a.xlsx", create_xlsx(["text", "target", "top_k", "baseline"], ["a", "b"], ["c", displayed, 2, 0.5])
    )
    assert (rows[1].options, rows[1].extra) == ({"text": "c", "target": displayed, "top_k": 2}, {"baseline": 0.5})


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_name(read_rows, state):
    def add_hidden(book):
        hidden = book.create_sheet("Old")
        hidden["A1"], hidden["A2"], hidden.sheet_state = "text", "stale", state

    content = create_xlsx(["sentence"], ["new"], edit=add_hidden)
    with pytest.raises(skerry.InvalidRequest, match=r"'Sheet', 'Old' \(hidden\).*--sheet"):
        read_rows("a.xlsx", content)
    assert get_prompts(read_rows("a.xlsx", content, sheet="Old")) == ["stale"]
    assert get_prompts(read_rows("a.xlsx", content, column=["text=sentence"])) == ["new"]
    assert get_prompts(read_rows("a.xlsx", create_xlsx(["text"], ["new"], edit=add_hidden))) == ["new"]


def test_vertically_merged_ods_cell_applies_to_each_row(read_rows):
    merged, covered = create_ods_cell("x", 'table:number-rows-spanned="2"'), "<table:covered-table-cell/>"
    rows = read_rows("a.ods", create_ods(("a", merged), ("b", covered), ("c", "")))
    assert [row.options.get("target") for row in rows] == ["x", "x", None]


def test_cells_covered_by_a_merge_are_ignored(read_rows):
    content = create_xlsx(["text", "target"], ["a", "unseen"])
    merge = '</sheetData><mergeCells count="1"><mergeCell ref="A2:B2"/></mergeCells>'
    assert read_rows("a.xlsx", edit_workbook_xml(content, "xl/worksheets/sheet1.xml", "</sheetData>", merge))[
        0
    ].options == {"text": "a"}


def test_a_workbooks_merged_cells_and_errors(read_rows):
    rows = [["text", "target", "note"], ["a", " x", "#N/A"], ["b"], ["#NAME?"]]
    first, second, third = read_rows("a.xlsx", create_xlsx(*rows, edit=lambda book: book.active.merge_cells("B2:B3")))
    assert (first.extra, first.error, second.options) == ({"note": "#N/A"}, "", {"text": "b", "target": " x"})
    assert "formula error" in third.error


CELLS = st.text('ab ,;"\t\n', min_size=1, max_size=6).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_written_table_round_trips_or_is_rejected(read_rows, rows, delimiter, is_quoted):
    if is_quoted or delimiter != "\t":
        csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("text", "note"), *rows])
        content = file.getvalue()
    else:
        rows = [tuple(cell.replace("\t", "").replace("\n", "").replace('""', '"x') for cell in row) for row in rows]
        content = "".join(f"{text}\t{note}\n" for text, note in [("text", "note"), *rows])
    try:
        actual = read_rows("a.csv", content)
    except skerry.InvalidRequest:
        assert delimiter == "\t"
        actual = read_rows("a.csv", content, quoting="csv" if is_quoted else "none")
    assert [(row.options["text"], row.extra["note"]) for row in actual] == rows


def test_log_lists_multi_line_rows(read_rows, caplog):
    with caplog.at_level(logging.INFO, "skerry"):
        read_rows("a.csv", CSV_CONTENT)
    assert "Multi-line rows: line 3." in caplog.messages


def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[CSV_CONTENT, "utf-8"]).start()
    with open_input_file(str(tmp_path / "pipe"), "utf-8") as input_file:
        assert [row.options for row in Dataset(input_file, InputOptions()).read_rows()] == EXPECTED_OPTIONS


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_memory_is_constant_in_the_row_count(tmp_path, name):
    def measure_peak_bytes(row_count):
        frame, path = (
            pandas.DataFrame({"text": [f'row "{n}" ' * 9 for n in range(row_count)], "id": 1}),
            tmp_path / name,
        )
        if "jsonl" in name:
            frame.to_json(path, orient="records", lines=True)
        elif name == "a.parquet":
            frame.to_parquet(path)
        else:
            frame.to_csv(path, sep="\t" if name == "a.tsv" else ",", header=name != "a.txt")
        with open_input_file(str(path), "utf-8") as input_file:
            tracemalloc.start()
            assert Dataset(input_file, InputOptions()).row_count == row_count
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return peak_bytes

    baseline_bytes = measure_peak_bytes(2_000)
    assert measure_peak_bytes(20_000) < baseline_bytes + (
        1_500_000 if name == "a.parquet" else 100_000
    )  # Parquet is read a page at a time.
