"""Seeded requests at and past the limits, for the tests and the benchmarks, built from a dict of named choices."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from launch import Server
from skerry.rpc import wire
from skerry.serving.limiter import MAX_REQUEST_BYTES
from skerry.v1 import explainer_pb2
from skerry.web.bodies import MAX_JSON_VALUES

RequestConfig = dict[str, Any]
Fields = dict[str, Any]

# (pattern, repeats per token). The pattern is repeated until the prompt has about the requested token count.
TEXT_PATTERNS = {
    "prose": ("the old man ", 1 / 3),
    "dots": (".", 64),
    "dashes": ("-", 64),
    "one word": ("a", 4),
    "sentences": ("No. ", 1 / 2),
    "lines": ("a\n", 1 / 2),
    "emoji": ("👩‍👩‍👧", 1 / 14),
    "Chinese": ("我喜欢", 1 / 8),
    "Thai": ("ภาษา", 1 / 8),
    "marks": ("\u0301", 1 / 2),
    "special": ("<|endoftext|>a", 1 / 8),
}
CHOICES: dict[str, list[Any]] = {
    "method": ["Explain", "Explain", "Predict"],
    "text": list(TEXT_PATTERNS),
    "context_fraction": [0.004, 0.01, 0.02, 0.04, 0.1, 0.5, 0.95, 1.1, 16],  # Prompt length / context length.
    "form": ["text", "text", "text", "trailing space", "token_ids", "one message", "many messages"],
    "target": [None, None, "word", "long", "generate 8", "generate 100", "stop"],
    "contrast": [None, None, None, "word", "long"],
    "features": [None, None, "TOKEN", "WORD", "SENTENCE", "LINE", "first", "frozen start"],
    "top_k": [None, None, 0, 2**31 - 1],
    "baseline": [None, None, None, "long", "delete", "2 resamples", "256 resamples"],
    "extra": [None, None, "levels", "all_pairs", "screen", "screen", "quick", "quick"],
    "sides": [None, None, "SIDES_IN_CONTEXT"],
    "max_positions": [None, None, 300, 3000],
    "cache_scope": ["", "", "shared"],
    "max_candidates": [0, 20, 10_000],
    "targets": [None, "same", "distinct", "long"],
}
# (method, serialised field). The field is repeated until the request has the maximum size.
REPEATED_FIELDS = {
    "empty spans": ("Explain", b"\x4a\x00"),
    "empty messages": ("Explain", b"\xc2\x01\x00"),
    "token ids": ("Explain", b"\x10\x01"),
    "empty targets": ("Predict", b"\x22\x00"),
    "empty stops": ("Predict", b"\x6a\x00"),
    "unknown fields": ("Explain", b"\x78\x01"),
    "repeated scalar field": ("Explain", b"\x38\x01"),
}


class CallResult(NamedTuple):
    reply_bytes: int
    log_event: dict[str, Any]


def sample_config(rng: random.Random) -> RequestConfig:
    return {name: rng.choice(values) for name, values in CHOICES.items()}


def mutate_config(config: RequestConfig, rng: random.Random) -> RequestConfig:
    return config | {name: rng.choice(CHOICES[name]) for name in rng.sample(list(CHOICES), 3)}


def build(config: RequestConfig, context_tokens: int) -> tuple[str, bytes]:
    """Return the RPC method name and the serialised request for `config`."""
    fields = _build_prompt_fields(config, max(round(config["context_fraction"] * context_tokens), 1))
    if config["target"] and config["target"].startswith("generate"):
        fields["max_new_tokens"] = int(config["target"].split()[1])
    if config["target"] == "stop":
        fields["stop"] = [f"{number:016}" for number in range(64)]
    fields["delete"] = config["baseline"] == "delete"
    if config["baseline"] == "long":
        fields["baseline"] = "a b c d e f"
    build_method_fields: Callable[[RequestConfig], Fields] = (
        _build_explain_fields if config["method"] == "Explain" else _build_predict_fields
    )
    message = getattr(explainer_pb2, config["method"] + "Request")(**fields, **build_method_fields(config))
    return config["method"], message.SerializeToString()


def oversized() -> dict[str, tuple[str, bytes]]:
    """Return (method, serialised request) by name, each at about `MAX_REQUEST_BYTES`."""
    requests = {
        name: (method, item * (MAX_REQUEST_BYTES // len(item))) for name, (method, item) in REPEATED_FIELDS.items()
    }
    for field in ("text", "target", "cache_scope"):
        fields = {"text": "a", field: "a " * (MAX_REQUEST_BYTES // 2 - 16)}
        requests[f"long {field}"] = "Explain", explainer_pb2.ExplainRequest(**fields).SerializeToString()
    return requests


def convert_to_json(method: str, data: bytes) -> bytes:
    """Convert a serialised protobuf request to an HTTP request body."""
    options = wire.decode_request_options(getattr(explainer_pb2, f"{method}Request"), data, lambda _: None)
    return json.dumps(options).encode()


def build_oversized_json() -> dict[str, bytes]:
    """Return /v1/explain bodies by name, at the maximum byte or value count that reaches the JSON parser."""

    def repeat_item(prefix: str, item: str, suffix: str, count: int) -> bytes:
        return (prefix + ",".join([item] * count) + suffix).encode()

    max_values, parts_prefix = MAX_JSON_VALUES - 10, '{"messages": [{"role": "user", "content": ['
    return {
        "8 MiB of empty lists": repeat_item('{"features": [', "[]", "]}", MAX_REQUEST_BYTES // 3 - 10),
        "8 MiB of text": json.dumps({"text": "a " * (MAX_REQUEST_BYTES // 2 - 16)}).encode(),
        "max nested lists": repeat_item('{"features": [', "[" * 100 + "]" * 100, "]}", max_values // 101),
        "max spans": repeat_item('{"text": "a", "features": [', "[0,1]", "]}", max_values // 3),
        "max message parts": repeat_item(parts_prefix, '{"type":"text","text":"a"}', "]}]}", max_values // 3),
        "max unknown options": json.dumps(dict.fromkeys(range(max_values), 0)).encode(),
    }


def send(server: Server, channel: grpc.Channel, method: str, data: bytes) -> CallResult:
    """Send a request and wait for its log event. `server` must have no concurrent clients."""
    event_count = len(server.events("request"))
    try:
        reply = channel.unary_unary(f"/skerry.v1.Explainer/{method}")(data)
    except grpc.RpcError:
        reply = b""
    return CallResult(len(reply), server.wait_for("request", skip=event_count))


def _build_prompt_fields(config: RequestConfig, n_tokens: int) -> Fields:
    pattern, repeats_per_token = TEXT_PATTERNS[config["text"]]
    text = (pattern * max(round(n_tokens * repeats_per_token), 1)).rstrip(" ")
    return {
        "text": {"text": text},
        "trailing space": {"text": text + " "},
        "token_ids": {"token_ids": [(7 * index) % 256 for index in range(n_tokens)]},
        "one message": {"messages": [{"role": "user", "content": text}]},
        "many messages": {"messages": [{"role": "user", "content": pattern}] * max(n_tokens // 8, 1)},
    }[config["form"]]


def _build_explain_fields(config: RequestConfig) -> Fields:
    fields = {name: config[name] for name in ("top_k", "sides", "max_positions", "cache_scope")}
    for name, word in [("target", "cat"), ("contrast", "dog")]:
        fields[name] = {"word": word, "long": f" {word}" * 40}.get(config[name], "")
    first_span = {"start": 0, "end": 1, "message": 0 if "message" in config["form"] else None}
    if config["features"] in ("first", "frozen start"):
        fields["features" if config["features"] == "first" else "frozen"] = [first_span]
    elif config["features"]:
        fields["granularity"] = "GRANULARITY_" + config["features"]
    if config["baseline"] and config["baseline"].endswith("resamples"):
        fields["resamples"] = int(config["baseline"].split()[0])
    return fields | ({config["extra"]: True} if config["extra"] else {})


def _build_predict_fields(config: RequestConfig) -> Fields:
    targets = {
        None: [],
        "same": ["a"] * 10_000,
        "distinct": [chr(0x100 + index) if index % 50 == 0 else str(index % 500) for index in range(10_000)],
        "long": [f"{index}" + " a" * 100 for index in range(20)],
    }
    return {"max_candidates": config["max_candidates"], "targets": targets[config["targets"]]}
