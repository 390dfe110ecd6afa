"""The proto, the Python types, the keywords and the flags are consistent."""

import inspect
import subprocess
import sys
from typing import get_args, get_type_hints

import msgspec.inspect
import pytest

import skerry
from skerry import results
from skerry.keywords import ExplainOptions, LoadOptions, PredictOptions
from skerry.messages import FunctionCall, Message, ToolCall
from skerry.options import get_option_types
from skerry.requests import ExplainRequest, PredictRequest
from skerry.settings import Settings
from skerry.v1 import explainer_pb2
from support import run_cli

MESSAGES = dict(explainer_pb2.DESCRIPTOR.message_types_by_name)
RESPONSES = {"ExplainResponse": "Explanation", "PredictResponse": "Prediction", "InfoResponse": "Info"}
WITHOUT_DATACLASS = {"Span", "TemplateValue", "InfoRequest", "ExplainUpdate", "Progress"}


def get_declaration(message):
    requests = {
        declaration.__name__: declaration
        for declaration in (ExplainRequest, PredictRequest, Message, ToolCall, FunctionCall)
    }
    return requests.get(message) or getattr(results, RESPONSES.get(message, message))


@pytest.mark.parametrize("message", sorted(MESSAGES.keys() - WITHOUT_DATACLASS))
def test_each_message_has_the_fields_of_its_dataclass(message):
    assert get_option_types(get_declaration(message)).keys() == set(MESSAGES[message].fields_by_name) - {
        "partials"
    }  # A callback.


@pytest.mark.parametrize("enum", explainer_pb2.DESCRIPTOR.enum_types_by_name.values(), ids=lambda enum: enum.name)
def test_each_enum_has_the_values_of_its_python_fields(enum):
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    python_values = {
        value
        for message in MESSAGES.values()
        for field in message.fields
        if field.enum_type is enum
        for value in get_option_types(get_declaration(message.name))[field.name].values
    }
    assert python_values == {value.name.removeprefix(prefix).lower() for value in enum.values[1:]}


@pytest.mark.parametrize(
    ("function", "keywords", "declaration"),
    [
        (skerry.Model.explain, ExplainOptions, ExplainRequest),
        (skerry.Model.predict, PredictOptions, PredictRequest),
        (skerry.load, LoadOptions, Settings),
    ],
)
def test_each_option_is_a_typed_and_documented_keyword(function, keywords, declaration):
    hints, options = get_type_hints(keywords), get_option_types(declaration)
    assert hints.keys() == options.keys() - {"text"}
    parameters = [
        name for name in inspect.signature(function).parameters if name not in ("self", "options", "settings")
    ]
    assert [name for name in [*parameters, *hints] if f" {name}: " not in function.__doc__] == []
    scalars = {msgspec.inspect.BoolType: bool, msgspec.inspect.IntType: int, msgspec.inspect.StrType: str}
    for name, hint in hints.items():
        if isinstance(options[name], msgspec.inspect.LiteralType):
            assert set(get_args(get_args(hint)[0])) == set(options[name].values)
        elif scalar := scalars.get(type(options[name])):
            assert hint == scalar | None


@pytest.mark.parametrize(("command", "declaration"), [("explain", ExplainRequest), ("predict", PredictRequest)])
def test_each_option_is_a_flag(command, declaration):
    usage = run_cli(command, "--help").stdout
    assert all(f"--{name.replace('_', '-')}" in usage for name in get_option_types(declaration).keys() - {"text"})


def test_view_needs_only_import_skerry():
    script = "import skerry; skerry.view.page.to_html, skerry.view.svg.to_svg, skerry.Explanation._repr_html_"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
