"""A small tokenizer for the templates in templates/, and a logged chat with a tool call."""

import json

import tokenizers

from support import ROOT

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
SPECIAL_TOKENS = [
    *NAMED.values(),
    "<|head|>",
    "<|body|>",
    "<|pause|>",
    "[INST]",
    "[/INST]",
    "[TOOLS]",
    "[CALLS]",
    "[RESULT]",
]
TURN_MARKERS = ["<｜Asks｜>", "<｜Answers｜>", "<｜Result｜>", "<tool_response>", "<|user|>"]
OTHER_ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<table>", "\n\n"]

# Neither has its keys sorted, and both have numbers that a double would change.
PARAMETERS = {"type": "object", "properties": {"zone": {"default": None}, "days": {"minimum": 1, "maximum": 7.0}}}
ARGUMENTS = {"zone": "Zürich", "days": 2.0, "after": 2**53 + 1}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS, "description": "Forecast"}}]


def read_templates(directory=""):
    paths = sorted((ROOT / "tests/templates" / directory).glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths}


def save_tokenizer(directory):
    """Save a byte-level tokenizer whose merges join a quote to the adjacent character, and return its path."""
    merges = [('"', "{"), ("}", '"'), ('"', "S"), ("Ġ", "a")]
    vocabulary = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([*TURN_MARKERS, *OTHER_ADDED_TOKENS])
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory / "tokenizer.json"


def build_transcript(arguments=ARGUMENTS, content=None, name="get_weather", call_id="call00001"):
    """Return a chat as transformers documents it, with `arguments` as an object."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "Dry.", "tool_call_id": call_id, "name": name},
        {"role": "assistant", "content": "No rain."},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes."},
    ]


def convert_to_log(messages):
    """Return the chat with each assistant message as `model_dump()` of OpenAI's client writes it."""

    def dump_call(call):
        arguments = json.dumps(call["function"]["arguments"], separators=(",", ":"))
        return call | {"function": {"arguments": arguments, "name": call["function"]["name"]}}

    def dump_message(message):
        added = {"refusal": None, "annotations": [], "audio": None, "function_call": None}
        return message | added | {"tool_calls": list(map(dump_call, message.get("tool_calls", ()))) or None}

    return [dump_message(message) if message["role"] == "assistant" else message for message in messages]
