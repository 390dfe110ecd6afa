"""Runs a model's chat template in Jinja's sandbox, with the filters and functions that such templates expect."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from skerry.errors import make_field_error


class TemplateRejection(Exception):
    """The template called `raise_exception`. The message may quote a content."""


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = _create_environment()
        try:
            tree = environment.parse(source)
            constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self.literals = {*constants, *(node.data for node in tree.find_all(nodes.TemplateData))}
            self._template = environment.from_string(source, {"tools": None, "documents": None, **named_tokens})
        except jinja2.TemplateError as error:
            raise make_field_error("messages", f"the model's chat template is not valid Jinja: {error}") from None
        self.global_names = set(self._template.globals)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except TemplateRejection:
            raise
        except Exception as error:  # A template can raise anything, and its message may quote a content.
            raise make_field_error(
                "messages", f"the model's template fails on this chat: {type(error).__name__}"
            ) from None


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark an answer for training with `{% generation %}`, which changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _create_environment() -> jinja2.Environment:
    def raise_exception(reason: object) -> NoReturn:
        raise TemplateRejection(reason)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    return environment
