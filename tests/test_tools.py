"""`tools`, tool calls and `target_message`, against transformers. The templates are in templates/tools/."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

import skerry
from batch_support import run_batch
from checkpoint_support import edit_json
from http_client import HttpClient
from launch import Server
from skerry.call import Call
from skerry.explainer.parse_text import TextParser
from skerry.models.manifest import Generation
from skerry.options import parse_options
from skerry.requests import ExplainRequest
from skerry.text.features import Splitter, describe_features
from skerry.text.tokenizer import Tokenizer
from support import Oracle, approx, assert_same, run_cli
from template_support import NAMED, TOOLS, build_transcript, convert_to_log, read_templates, save_tokenizer

TEMPLATES = read_templates("tools")
PLAIN = "{% for turn in messages %}<|head|>{{ turn.role + ':' + turn.content }}</s>{% endfor %}"
CALLS = (
    "{% for turn in messages %}{{ turn.content or '' }}{% for call in turn.tool_calls %}CALL{% endfor %}{% endfor %}"
)
TEXTS = st.lists(st.sampled_from(["a", " ", "\n", '"', "\\", "é", "😀", "[", "|", "{{ x }}"]), max_size=4).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
OBJECTS = st.dictionaries(TEXTS, st.recursive(SCALARS | TEXTS, st.lists, max_leaves=3), max_size=3)


class TemplatePair:
    """One template in Skerry's parser and in transformers."""

    def __init__(self, path, source):
        self.reference = PreTrainedTokenizerFast(tokenizer_file=str(path), chat_template=source, **NAMED)
        self.end_tokens = tuple(self.reference.convert_tokens_to_ids(["</s>", "<|pause|>"]))
        self.parser = TextParser(Tokenizer(path), 1000, 4000, Generation(self.end_tokens, source, NAMED))

    def parse_chat(self, messages, **options):
        return self.parser.parse_explain(parse_options(ExplainRequest, {"messages": messages, **options}), Call())

    def get_expected_tokens(self, messages, tools=None, expects_answer=True):
        return tuple(self.reference.apply_chat_template(messages, tools=tools, add_generation_prompt=expects_answer))

    def list_added_tokens(self, tokens):
        return [token for token in tokens if token in self.reference.added_tokens_decoder]


@pytest.fixture(scope="module")
def create_pair(tmp_path_factory):
    path = save_tokenizer(tmp_path_factory.mktemp("tools"))
    return lambda source: TemplatePair(path, source)


@pytest.fixture(scope="module", params=TEMPLATES)
def pair(request, create_pair):
    return create_pair(TEMPLATES[request.param])


@settings(max_examples=30)
@given(OBJECTS, OBJECTS, st.sampled_from([None, "", "Wait."]), st.sampled_from([2, 4, 6]))
def test_tokens_match_transformers(pair, schema, arguments, content, count):
    tools = [*TOOLS, {"type": "function", "function": {"parameters": schema, "name": "other"}}]
    messages = build_transcript(arguments, content)[:count]
    for request_messages in (messages, convert_to_log(messages)):
        assert pair.parse_chat(request_messages, tools=tools).prompt.tokens == pair.get_expected_tokens(messages, tools)


@pytest.mark.parametrize("content", [None, "Wait."])
def test_only_contents_give_features(pair, content):
    prompt = pair.parse_chat(build_transcript(content=content)[:4], tools=TOOLS).prompt
    features = describe_features(prompt, Splitter(prompt).split("paragraph"))
    expected = {0: "Be brief.", 1: "Rain?", 3: "Dry."} | ({2: "Wait."} if "Wait." in prompt.text else {})
    assert {feature.message: feature.text for feature in features} == expected


@pytest.mark.parametrize("content", [None, "Wait."])
@pytest.mark.parametrize("index", [2, 4, 6, -1, -5])
def test_target_message_is_the_rendered_message_without_the_end_token(pair, content, index):
    messages = build_transcript(content=content)
    parsed = pair.parse_chat(convert_to_log(messages), tools=TOOLS, target_message=index)
    assert parsed.prompt.tokens == pair.get_expected_tokens(messages[:index], TOOLS)
    ((_, (target,)),) = parsed.continuations
    scored = parsed.prompt.tokens + target
    full = pair.get_expected_tokens([*messages[:index], messages[index]], TOOLS, expects_answer=False)
    assert (full[: len(scored)], full[len(scored)] in pair.end_tokens) == (scored, True)
    assert parsed.generator is None


@pytest.mark.parametrize(
    ("source", "answer", "prompt_end", "target"),
    [
        # No end token; a space that joins the answer's first token; a system text that moves once the answer follows.
        ("{% for m in messages %}{{ m.content }}\n--\n{% endfor %}", "Ten", "--\n", "Ten"),
        ("{% for m in messages %}{{ m.content }}: {% endfor %}", "a b", "Sum?:", " a b"),
        (read_templates()["bracketing"], "Ten", "Be brief.\n\nSum?[/INST]", " Ten"),
        (read_templates()["reasoning"], "<think>Add.</think>Ten", "assistant\n", "<think>\nAdd.\n</think>\n\nTen"),
        (read_templates()["renaming"], "Ten</s> more ", "model\n", "Ten</s> more"),
    ],
    ids=["unterminated", "joined", "moved", "reasoning", "special"],
)
def test_target_message_follows_the_template(create_pair, source, answer, prompt_end, target):
    pair = create_pair(source)
    turns = [("system", "Be brief."), ("user", "Sum?"), ("assistant", answer)]
    parsed = pair.parse_chat([{"role": role, "content": text} for role, text in turns], target_message=2)
    assert parsed.prompt.text.endswith(prompt_end)
    assert pair.reference.decode(parsed.continuations[0].as_typed) == target


@pytest.mark.parametrize("marker", ["</s>", "<|head|>", "[INST]", "</tool_call>", "<think>"])
@pytest.mark.parametrize("options", [{}, {"target_message": 2}])
def test_strings_in_tools_and_calls_are_plain_text(pair, marker, options):
    def get_tokens(text):
        tools = [{"type": "function", "function": {"name": text, "description": f"x{text}", text: [text]}}]
        messages = convert_to_log(build_transcript({text: [f"x{text}x"]}, name=text)[:4])
        messages[3]["tool_call_id"] = text
        parsed = pair.parse_chat(messages, tools=tools, **options)
        return parsed.prompt.tokens + sum((continuation.as_typed for continuation in parsed.continuations), ())

    assert pair.list_added_tokens(get_tokens(marker)) == pair.list_added_tokens(get_tokens("word"))
    assert pair.reference.decode(get_tokens(marker)) == pair.reference.decode(get_tokens("word")).replace(
        "word", marker
    )


@pytest.mark.parametrize("key", ["|head|", "x</s", "/s>x"])
def test_a_string_cannot_complete_a_token_with_the_templates_text(create_pair, key):
    call = "{{ call.function.name }}{% for key in call.function.arguments %}<{{ key }}>{% endfor %}"
    pair = create_pair(CALLS.replace("CALL", call))
    assert pair.list_added_tokens(pair.parse_chat(build_transcript({key: 1})[:4]).prompt.tokens) == []


@pytest.mark.parametrize(
    ("source", "content", "arguments"),
    [
        (CALLS.replace("CALL", "{{ call.function.name + call.function.arguments }}"), None, '{"a":"[1]"}'),
        (CALLS.replace("CALL", "{{ call.function }}").replace("or ''", "+ ''"), "", {"a": "[1]"}),
    ],
    ids=["string arguments", "string content"],
)
def test_a_template_receives_the_types_that_it_requires(create_pair, source, content, arguments):
    pair = create_pair(source)
    tokens = pair.parse_chat(convert_to_log(build_transcript({"a": "[1]"})[:4])).prompt.tokens
    assert tokens == pair.get_expected_tokens(build_transcript(arguments, content)[:4])


def test_arguments_that_are_not_json_stay_a_string(pair):
    messages = build_transcript('{"zone": ')[:4]
    assert pair.parse_chat(messages).prompt.tokens == pair.get_expected_tokens(messages)


def test_a_name_reaches_a_template_that_writes_it(create_pair):
    pair = create_pair(PLAIN.replace("turn.role", "turn.name"))
    messages = [{"role": "user", "name": "Ann", "content": "Hi"}]
    assert pair.parse_chat(messages).prompt.tokens == pair.get_expected_tokens(messages)


TRANSCRIPT = build_transcript({"secret": "secret"}, name="secret")
TWO_CALLS = [*TRANSCRIPT[:2], TRANSCRIPT[2] | {"tool_calls": TRANSCRIPT[2]["tool_calls"] * 2}, TRANSCRIPT[3]]


@pytest.mark.parametrize(
    ("source", "messages", "options", "problem"),
    [
        (PLAIN, TRANSCRIPT[:2], {"tools": TOOLS}, r"tools: .* drops tools\[0\]"),
        (PLAIN, TRANSCRIPT[:4], {}, r"messages: .* drops messages\[2\].tool_calls\[0\];"),
        (PLAIN, TRANSCRIPT, {"target_message": 2}, r"drops messages\[2\].tool_calls\[0\];"),
        (PLAIN, [TRANSCRIPT[1] | {"name": "secret"}], {}, r"drops messages\[0\].name"),
        (PLAIN, [TRANSCRIPT[1], TRANSCRIPT[3]], {}, r"drops messages\[1\].tool_call_id"),
        (CALLS.replace("CALL", "{{ call.function if loop.first }}"), TWO_CALLS, {}, r"drops .*tool_calls\[1\]"),
        (CALLS.replace("CALL", "{{ call.function.name }}"), TRANSCRIPT[:4], {}, "drops .*function.arguments"),
        (CALLS.replace("CALL", "{{ raise_exception(call.function.name) }}"), TRANSCRIPT[:4], {}, "may quote"),
        (TEMPLATES["indented"], TWO_CALLS, {}, "One call at a time"),
        (TEMPLATES["tagged"], TRANSCRIPT[:3], {}, "cannot be continued; set target_message=-1"),
        (TEMPLATES["tagged"], convert_to_log(build_transcript({"a": "\ufdd0"})[:4]), {}, "noncharacters"),
        (TEMPLATES["tagged"], build_transcript("[" * 300_000)[:4], {}, r"messages: 3000\d\d bytes"),
        (TEMPLATES["tagged"], build_transcript('{"a":' * 70 + "1" + "}" * 70)[:4], {}, "more than 64 levels"),
        (TEMPLATES["tagged"], TRANSCRIPT[:2], {"tools": [{"name": "a" * 300_000}]}, r"tools: 3000\d\d bytes"),
        (TEMPLATES["tagged"], TWO_CALLS[2:3] * 2001, {}, "4002 tool calls"),
        (PLAIN, None, {"text": "Hi", "tools": TOOLS}, "tools: .* give messages"),
        (PLAIN, None, {"text": "Hi", "target_message": 0}, "out of range for 0 messages"),
        (PLAIN, TRANSCRIPT, {"target_message": 7}, "out of range for 7 messages"),
        (PLAIN, TRANSCRIPT, {"target_message": -8}, "out of range for 7 messages"),
        (PLAIN, TRANSCRIPT, {"target_message": 1}, "has the role 'user'"),
        (PLAIN, TRANSCRIPT[4:], {"target_message": 0}, "prompt would be empty"),
        (TEMPLATES["tagged"], [TRANSCRIPT[1], {"role": "assistant"}], {"target_message": 1}, "renders no text"),
        (read_templates()["forgetting"], TRANSCRIPT[5:], {"target_message": 1}, "give its text as target"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "{" not in value else "",
)
def test_a_chat_that_cannot_be_fully_rendered_is_rejected(create_pair, source, messages, options, problem):
    with pytest.raises(skerry.InvalidRequest, match=problem) as rejection:
        create_pair(source).parse_chat(messages, **options)
    assert "secret" not in str(rejection.value)


def test_a_reward_model_reads_tools_and_rejects_target_message(pair, classifier):
    shared = {name: getattr(pair.parser, name) for name in ("tokenizer", "vocab_size", "context_tokens", "generation")}
    parser, messages = replace(classifier.backend.parser, **shared), build_transcript()[:3]
    request = parse_options(ExplainRequest, {"messages": messages, "tools": TOOLS})
    prompt = parser.parse_explain(request, Call()).prompt
    assert prompt.tokens == pair.get_expected_tokens(messages, TOOLS, expects_answer=False)
    with pytest.raises(skerry.InvalidRequest, match="target_message: the model is a classifier"):
        parser.parse_explain(replace(request, target_message=-1), Call())


def test_a_logged_tool_call_gives_equal_results_in_every_interface(tiny_checkpoint, tiny_directory, tmp_path):
    template = TEMPLATES["tagged"].replace("<|head|>", "")
    directory = shutil.copytree(tiny_directory, tmp_path / "model")
    generation = json.loads((directory / "skerry.json").read_text())["generation"]
    edit_json(directory / "skerry.json", generation=generation | {"chat_template": template})
    messages = build_transcript()[1:5]
    options = {"messages": convert_to_log(messages), "tools": TOOLS, "target_message": -3}
    expected = skerry.load(directory).explain(**options)

    oracle = Oracle(tiny_checkpoint)
    prompt = oracle.tokenizer.apply_chat_template(
        messages[:1], TOOLS, chat_template=template, add_generation_prompt=True
    )
    full = oracle.tokenizer.apply_chat_template(messages[:2], TOOLS, chat_template=template)
    assert expected.full_score == approx(oracle.log_prob(prompt, full[len(prompt) : -2]))  # An end token and a newline.
    assert [feature.text for feature in expected.features] == ["Rain", "?"]

    cells = {name: json.dumps(value) for name, value in options.items()}
    with Server("--model", directory, "--http-port", 0) as server:
        with skerry.connect(server.address) as remote:
            assert_same(remote.explain(**options), expected)
            assert remote.predict(**options).targets[0].log_prob == approx(expected.full_score)
        with HttpClient(server.url) as http:
            assert_same(skerry.Explanation.from_json(json.dumps(http.call("/v1/explain", options).body)), expected)
        flags = [part for name, cell in cells.items() for part in (f"--{name.replace('_', '-')}", cell)]
        printed = run_cli("explain", *flags, "--server", server.address, "--json").stdout
        assert_same(skerry.Explanation.from_json(printed), expected)

    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([cells, cells.values()])
    (tmp_path / "in.jsonl").write_text(json.dumps(options))
    for suffix in ("csv", "jsonl"):
        run_batch(tmp_path / f"in.{suffix}", tmp_path / f"{suffix}.jsonl", directory)
        (row,) = skerry.read_results(tmp_path / f"{suffix}.jsonl")
        assert_same(row, expected)
