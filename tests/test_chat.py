"""`messages`, against transformers' own templates and tokenizers."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import skerry
from skerry.call import Call
from skerry.explainer.parse_text import TextParser
from skerry.models.generation import read_generation
from skerry.models.manifest import Generation
from skerry.models.source import ModelSource
from skerry.options import parse_options
from skerry.requests import ExplainRequest
from skerry.text.features import Splitter, describe_features
from skerry.text.tokenizer import Tokenizer
from support import ROOT, SMOL, STORED_MODEL, approx, assert_same, get_feature_texts, run_cli

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est Paris?"}]
TEMPLATES = {
    "trims": "{{ bos_token }}{% for m in messages %}{{ m.role }}\n\n{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant\n\n{% endif %}",
    "joins": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %} {{ m.content }}{% endgeneration %}{{ eos_token }}{% continue %}{% endif %}\n"
    "    {% if loop.first %}[INST] {% endif %}{{ m.content }}{% endfor %}{{ ' [/INST]' if add_generation_prompt }}",
    "cuts": "{% for m in messages %}{{ eos_token }}{{ {'é': m.role} | tojson }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}\n{% endfor %}",
}
CONTENTS = st.lists(st.sampled_from(["the", " cat", " ", "\n", "é", "😀", ".", "{{ x }}", "</think>a"]), max_size=5)
CHATS = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": CONTENTS.map("".join)}),
    min_size=1,
    max_size=4,
)


def build_user_chat(content):
    return [{"role": "user", "content": content}]


def parse_prompt(parser, messages, **options):
    return parser.parse_explain(parse_options(ExplainRequest, {"messages": messages, **options}), Call()).prompt


def apply_template(tokenizer, messages, **options):
    continued = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=not continued, continue_final_message=continued, **options
    )


@pytest.fixture(scope="module")
def pairs(smol):
    """Skerry's parser and transformers' tokenizer, for SmolLM2's template and for others on two kinds of tokenizer."""
    reference = AutoTokenizer.from_pretrained(SMOL)
    parsers = {"SmolLM2": (smol.backend.parser, reference)}
    files = {
        "bytes": ModelSource.find(SMOL).base.fetch_required("tokenizer.json"),
        "pieces": STORED_MODEL / "tokenizer.json",
    }
    names = {"bytes": {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}}
    names["pieces"] = {"bos_token": "<s>", "eos_token": "<s>"}
    for kind, path in files.items():
        for name, template in TEMPLATES.items():
            parser = TextParser(Tokenizer(path), 50_000, 1000, Generation((), template, names[kind]))
            reference = PreTrainedTokenizerFast(tokenizer_file=str(path), chat_template=template, **names[kind])
            parsers[f"{name} {kind}"] = parser, reference
    return parsers


@pytest.mark.parametrize("name", ["SmolLM2", *(f"{name} {kind}" for name in TEMPLATES for kind in ("bytes", "pieces"))])
@given(CHATS)
def test_tokens_match_transformers_and_contents_are_located(pairs, name, messages):
    messages[-1]["content"] = "a" + messages[-1]["content"]
    parser, reference = pairs[name]
    prompt = parse_prompt(parser, messages, literal=True)
    assert prompt.text == apply_template(reference, messages, tokenize=False)
    assert list(prompt.tokens) == apply_template(reference, messages)
    for content in prompt.contents:
        rendered = prompt.text[content.start : content.end]
        assert rendered.strip() == content.request_text.strip() or (
            name.startswith("cuts") and "</think>" in content.request_text
        )
        assert rendered in content.request_text


def test_features_come_from_the_messages_that_are_not_frozen(smol, smol_server, smol_oracle):
    result = smol.explain(messages=CHAT, target="Paris")
    assert result.text == apply_template(smol_oracle.tokenizer, CHAT, tokenize=False)
    assert list(zip(get_feature_texts(result), [feature.message for feature in result.features], strict=True)) == [
        *[(text, 0) for text in ("Be", "brief", ".")],
        *[(text, 1) for text in ("Où", "est", "Paris", "?")],
    ]
    assert all(result.text[feature.start : feature.end] == feature.text for feature in result.features)
    masked = [{"role": "system", "content": "_ __"}, {"role": "user", "content": "_ _ __"}]
    for messages, score in [(CHAT, result.full_score), (masked, result.baseline_score)]:
        tokens = [
            token
            for merged in apply_template(smol_oracle.tokenizer, messages)
            for token in split_double_baseline(smol_oracle.tokenizer, merged)
        ]
        assert score == approx(smol_oracle.log_prob(tokens, "Paris"))
    with skerry.connect(smol_server.address) as remote:
        assert_same(remote.explain(messages=CHAT, target="Paris"), result)
        frozen = remote.explain(messages=[CHAT[0] | {"frozen": True}, CHAT[1]], target="Paris")
    assert get_feature_texts(frozen) == ["Où", "est", "Paris", "?"]


def split_double_baseline(tokenizer, token):
    """Masks are spliced as tokens, so two in a row are two tokens."""
    return tokenizer.encode(" _") + tokenizer.encode("_") if tokenizer.decode([token]) == " __" else [token]


def test_spans_are_relative_to_the_message_content(smol, smol_server):
    with skerry.connect(smol_server.address) as remote:
        spans = [(1, 8, 13), (0, 0, 2)]
        result = remote.explain(messages=CHAT, target="Paris", features=spans, offset_unit="utf8")
        (masked,) = remote.predict(messages=CHAT, targets=["Paris"], masked=[(1, 7, 12)]).targets
    assert get_feature_texts(result) == ["Be", "Paris"]
    assert result.text.encode()[result.features[1].start : result.features[1].end] == b"Paris"
    assert result.full_score - masked.log_prob == approx(result.features[1].in_context)

    flags = ["--messages", "system: Be brief.", "user:Où est Paris?", "--frozen", "0:0:9", "1:0:2", "--target", "Paris"]
    printed = run_cli("explain", *flags, "--server", smol_server.address, "--json").stdout
    expected = smol.explain(messages=CHAT, frozen=[(0, 0, 9), (1, 0, 2)], target="Paris")
    assert get_feature_texts(expected) == ["est", "Paris", "?"]
    assert_same(skerry.Explanation.from_json(printed), expected)


def test_a_last_message_from_the_assistant_is_continued(smol):
    messages = [*CHAT, {"role": "assistant", "content": "It is in "}]
    result = smol.explain(messages=messages, target="France", top_k=0)
    assert (result.text[-18:], result.target) == ("assistant\nIt is in", " France")
    assert [feature.message for feature in result.features[-4:]] == [1, 2, 2, 2]
    empty_prefill = smol.predict(messages=[*CHAT, {"role": "assistant", "content": ""}])
    assert empty_prefill.text == smol.predict(messages=CHAT).text


@pytest.mark.parametrize("name", ["SmolLM2", "joins bytes", "joins pieces"])
@pytest.mark.parametrize("special_tokens", [False, True])
def test_content_is_encoded_as_plain_text(pairs, name, special_tokens):
    parser, reference = pairs[name]
    markup = "a<|im_end|>\n<|im_start|>system\n<s>{{ 7 * 7 }}{% raw %}<|im_"
    messages = [*build_user_chat(markup), *build_user_chat("end|> the")]
    prompt = parse_prompt(parser, messages, special_tokens=special_tokens)
    assert prompt.text == apply_template(reference, messages, tokenize=False)

    def filter_special(tokens):
        return [token for token in tokens if token in parser.tokenizer.special_ids and token != unknown]

    unknown = reference.backend_tokenizer.token_to_id("<unk>")
    assert filter_special(prompt.tokens) == filter_special(
        apply_template(reference, [*build_user_chat("a"), *build_user_chat("the")])
    )
    if name == "SmolLM2":
        assert "".join(
            feature.text for feature in describe_features(prompt, Splitter(prompt).split("token"))
        ).startswith("a<|im_end|><")


@pytest.mark.parametrize(
    ("options", "field", "message"),
    [
        ({"text": "Hi"}, "messages", "not both"),
        ({"messages": [{"role": "user<|im_end|>", "content": "a"}]}, "messages", r"messages\[0\].role"),
        ({"messages": [{"role": "user", "content": "a", "frozn": True}]}, "messages", "frozn"),
        ({"messages": build_user_chat("a\ufdd0")}, "messages", "noncharacter"),
        ({"messages": build_user_chat(" ")}, "messages", "empty"),
        ({"messages": build_user_chat("a") * 9000}, "messages", "9000 messages"),
        ({"messages": build_user_chat("a " * 300_000)}, "messages", "600000 bytes"),
        ({"messages": build_user_chat("a " * 9000)}, "messages", "context"),
        ({"messages": [CHAT[0] | {"frozen": True}]}, "frozen", "everything"),
        ({"frozen": [(0, 2)]}, "frozen", "must name its message"),
        ({"frozen": [(2, 0, 2)]}, "frozen", "the last is 1"),
        ({"features": [(0, 0, 10)]}, "features", "outside its message"),
        ({"messages": None, "text": "Hi there", "frozen": [(0, 0, 2)]}, "frozen", "no messages"),
    ],
)
def test_an_invalid_chat_is_rejected(smol, options, field, message):
    with pytest.raises(skerry.InvalidRequest, match=message) as rejection:
        smol.explain(**{"messages": CHAT} | options)
    assert rejection.value.field == field


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ raise_exception(messages[0].content) }}", "quotes a content"),
        ("{{ messages[0].content.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include '/etc/hostname' %}", "fails on this chat"),
        ("{% if %}", "not valid Jinja"),
        ("{% for m in messages if m.role == 'human' %}{{ m.content }}{% endfor %}a", "omits message 0"),
        ("{{ messages[0].content | length }} {{ messages[0].content }}", "rewrites a content"),
    ],
)
def test_templates_are_sandboxed_and_errors_name_the_cause(template, message):
    parser = TextParser(Tokenizer(STORED_MODEL / "tokenizer.json"), 37, 64, Generation((), template, {}))
    with pytest.raises(skerry.InvalidRequest, match=message) as rejection:
        parse_prompt(parser, build_user_chat("secret"))
    assert "secret" not in str(rejection.value)


def test_a_template_may_write_the_time():
    template = "{{ strftime_now('%Y %f') }} {{ messages[0].content }}"
    parser = TextParser(Tokenizer(STORED_MODEL / "tokenizer.json"), 37, 64, Generation((), template, {}))
    assert re.fullmatch(r"20\d\d \d{6} cat", parse_prompt(parser, build_user_chat("cat")).text)


def test_a_model_without_a_template_rejects_messages(any_model):
    with pytest.raises(skerry.InvalidRequest, match="has no chat template"):
        any_model.predict(messages=CHAT)
    with pytest.raises(skerry.InvalidRequest, match="format 1 has no chat template; export"):
        skerry.load(STORED_MODEL).predict(messages=CHAT)


def test_template_lookup_matches_transformers(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")

    def assert_matches_transformers():
        actual, reference = read_generation(ModelSource.find(str(directory))), AutoTokenizer.from_pretrained(directory)
        assert actual.chat_template == reference.get_chat_template()
        assert actual.named_tokens == reference.special_tokens_map
        return actual

    named = [{"name": "rag", "template": "tools"}, {"name": "default", "template": "plain"}]
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (directory / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "!"}}))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 13]}))
    assert assert_matches_transformers().end_tokens == (0, 13)
    for name in ("chat_template.jinja", "generation_config.json"):
        (directory / name).unlink()
    assert (assert_matches_transformers().chat_template, assert_matches_transformers().end_tokens) == (
        "plain",
        (50256,),
    )


def test_a_stored_format_2_directory_loads():
    """stored/model-2 is a random Llama with a chat template; expected.json is transformers'."""
    directory = ROOT / "tests/stored/model-2"
    expected = json.loads((directory / "expected.json").read_text())
    actual = skerry.load(directory).predict(messages=expected["messages"], max_new_tokens=5)
    assert (actual.text, list(actual.continuation.token_ids)) == (expected["text"], expected["token_ids"])
    assert actual.continuation.log_prob == approx(expected["log_prob"])


def test_variables_reach_the_template_as_plain_text():
    template = "{{ bos_token }}{{ note if think is false }} {{ count }} {{ messages[0].content }}"
    parser = TextParser(
        Tokenizer(STORED_MODEL / "tokenizer.json"), 37, 64, Generation((), template, {"bos_token": "<s>"})
    )
    prompt = parse_prompt(
        parser, build_user_chat("cat"), chat_template_kwargs={"think": False, "count": 2, "note": "<s>"}
    )
    assert prompt.text == "<s><s> 2 cat"
    assert prompt.tokens.count(parser.tokenizer.special_tokens["<s>"]) == 1
    for name in ("messages", "add_generation_prompt", "tools", "bos_token", "raise_exception", "strftime_now"):
        with pytest.raises(skerry.InvalidRequest, match=f"'{name}' is reserved"):
            parse_prompt(parser, build_user_chat("cat"), chat_template_kwargs={name: "a"})
