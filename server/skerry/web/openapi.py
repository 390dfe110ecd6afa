"""The OpenAPI document, generated from the declarations of the options and the results."""

from dataclasses import fields
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from skerry.errors import Cancelled
from skerry.messages import DERIVED_KEYS, FunctionCall, Message, ToolCall
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction
from skerry.serving.dispatcher import Phase
from skerry.serving.status import STATUSES, MethodNotAllowed, RouteNotFound
from skerry.web.bodies import Failure
from skerry.web.responses import EVENT_STREAM

Json = dict[str, Any]

_REF_TEMPLATE = "#/components/schemas/{name}"
_EVENTS_DESCRIPTION = (
    "With `Accept: text/event-stream`, server-sent events whose data is JSON: `progress` with `done` and `total`, "
    "`partial` with an Explanation so far, and last `result` with the Explanation, or `error` with a Failure."
)
_NULL = {"type": "null"}
_EMPTY = {"type": ["null", "array"], "maxItems": 0, "description": "An unknown key is ignored if it is null or []."}
_TEXT_PART = {
    "title": "TextPart",
    "type": "object",
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
    "required": ["type", "text"],
}
_TIMEOUT_PARAMETER = {
    "name": "timeout",
    "in": "query",
    "description": "cancel the call after this many seconds",
    "schema": {"type": "number", "exclusiveMinimum": 0},
}


def build_document(needs_key: bool) -> Json:
    explain = _build_post_operation(
        "explain", "Find the features of a prompt that together move a target", ExplainRequest, Explanation
    )
    explain["responses"]["200"]["content"][EVENT_STREAM] = {
        "schema": {"type": "string", "description": _EVENTS_DESCRIPTION}
    }
    predict = _build_post_operation(
        "predict", "List the likeliest next tokens, and score continuations", PredictRequest, Prediction
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Skerry", "version": version("skerry")},
        "paths": {
            "/v1/explain": {"post": explain},
            "/v1/predict": {"post": predict},
            "/v1/info": {"get": _build_operation("info", "Describe the model and its limits", Info)},
            "/health": {"get": _build_health_operation()},
        },
        "components": {"schemas": _build_schemas(), "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if needs_key else [],
    }


def _build_post_operation(name: str, summary: str, request: type, result: type) -> Json:
    body = {"required": True, "content": _build_json_content(request)}
    return _build_operation(name, summary, result) | {"parameters": [_TIMEOUT_PARAMETER], "requestBody": body}


def _build_operation(name: str, summary: str, result: type) -> Json:
    responses = {"200": {"description": "The result.", "content": _build_json_content(result)}}
    for error_type, status in STATUSES.items():
        if error_type not in (Cancelled, RouteNotFound, MethodNotAllowed):  # These operations never return them.
            description = f"{HTTPStatus(status.http).phrase}: {status.code}"
            responses[str(status.http)] = {"description": description, "content": _build_json_content(Failure)}
    return {"operationId": name, "summary": summary, "responses": responses}


def _build_health_operation() -> Json:
    schema = {"type": "object", "properties": {"status": {"enum": get_args(Phase)}}, "required": ["status"]}
    content = {"application/json": {"schema": schema}}
    responses = {
        "200": {"description": "The server is ready for calls.", "content": content},
        "503": {"description": "It is loading its model, or about to stop.", "content": content},
    }
    return {
        "operationId": "health",
        "summary": "Report whether the server is ready",
        "security": [],
        "responses": responses,
    }


def _build_json_content(schema_type: type) -> Json:
    return {"application/json": {"schema": {"$ref": _REF_TEMPLATE.format(name=schema_type.__name__)}}}


def _build_schemas() -> Json:
    requests = ExplainRequest, PredictRequest
    results = Explanation, Prediction, Info, Failure
    _, schemas = msgspec.json.schema_components([*requests, *results], ref_template=_REF_TEMPLATE)
    _add_alternative_forms(schemas)
    for request_type in requests:
        schema = schemas[request_type.__name__]
        schema["additionalProperties"] = False
        _allow_null_defaults(schema)
        for option in fields(request_type):
            schema["properties"][option.name]["description"] = option.metadata["help"]
    return schemas


def _add_alternative_forms(schemas: Json) -> None:
    """Add the forms that the options' `read` functions convert, which the declared types do not show."""
    schemas["TextPart"] = dict(_TEXT_PART)
    parts = {"type": "array", "items": {"$ref": _REF_TEMPLATE.format(name="TextPart")}}
    _add_alternative(schemas[Message.__name__]["properties"], "content", parts)
    _add_alternative(schemas[FunctionCall.__name__]["properties"], "arguments", {"type": "object"})
    for name in (Message.__name__, ToolCall.__name__, FunctionCall.__name__, "TextPart"):
        _allow_null_defaults(schemas[name])
        schemas[name]["patternProperties"] = {f"^({'|'.join(DERIVED_KEYS)})$": {"description": "Ignored."}}
        schemas[name]["additionalProperties"] = _EMPTY
    for request_type in (ExplainRequest, PredictRequest):
        options = schemas[request_type.__name__]["properties"]
        _add_alternative(options["tools"], "items", {"type": "string", "description": "The tool's JSON text."})
        variables = next(schema for schema in options["chat_template_kwargs"]["anyOf"] if schema != _NULL)
        _add_alternative(variables, "additionalProperties", _NULL)


def _allow_null_defaults(schema: Json) -> None:
    """Allow null for each optional property: it selects the default."""
    for name in schema["properties"].keys() - schema.get("required", ()):
        _add_alternative(schema["properties"], name, _NULL)


def _add_alternative(parent: Json, key: str, alternative: Json) -> None:
    """Replace the schema `parent[key]` with one that also accepts `alternative`."""
    schema = dict(parent[key])
    default = {"default": schema.pop("default")} if "default" in schema else {}
    choices = schema.get("anyOf", [schema])
    parent[key] = {"anyOf": choices if alternative in choices else [*choices, alternative], **default}
