"""Chats under templates that behave as well-known models' do, against transformers. Each is in templates/."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

import skerry
from skerry.messages import Message
from skerry.text.chat import ChatTemplate
from skerry.text.features import Splitter, describe_features
from skerry.text.prompt import Prompt
from skerry.text.tokenizer import Tokenizer
from template_support import NAMED, read_templates, save_tokenizer

TEMPLATES = read_templates()
QUESTION = ("user", "Sum?")


class TemplatePair:
    """Skerry's template and transformers'."""

    def __init__(self, path, source):
        self.tokenizer = Tokenizer(path)
        self.template = ChatTemplate(source, NAMED, self.tokenizer)
        self.transformers = PreTrainedTokenizerFast(tokenizer_file=str(path), chat_template=source, **NAMED)

    def build_prompt(self, turns, **variables):
        chat = self.template.render([Message(*turn) for turn in turns], variables)
        tokens, offsets = self.tokenizer.encode_chat(chat.tokenizer_input)
        return Prompt(chat.text, tokens, offsets, self.tokenizer.special_ids, None, "code_point", chat.contents)

    def apply_reference(self, turns, **options):
        messages = [{"role": role, "content": content} for role, content in turns]
        continued = turns[-1][0] == "assistant"
        return self.transformers.apply_chat_template(
            messages, add_generation_prompt=not continued, continue_final_message=continued, **options
        )


@pytest.fixture(scope="module")
def tokenizer_path(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("templates"))


@pytest.fixture(scope="module")
def pairs(tokenizer_path):
    return {name: TemplatePair(tokenizer_path, source) for name, source in TEMPLATES.items()}


def split_features(prompt, granularity="paragraph", frozen=()):
    return describe_features(prompt, Splitter(prompt, frozen).split(granularity))


def get_message_texts(prompt, message, **options):
    return [feature.text for feature in split_features(prompt, **options) if feature.message == message]


# Each message has a unique letter that no template writes, which identifies its text in the prompt.
LETTERS = "αβγδε"
PARTS = st.sampled_from(["X", "X", " X", " ", "\n", '"', "\\", "{", "<think>", "</think>", "<table>"])
TURNS = st.tuples(st.sampled_from(["user", "assistant", "assistant", "tool"]), st.lists(PARTS, max_size=7).map("".join))


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=100)
@given(st.booleans(), st.lists(TURNS, max_size=3))
def test_all_rendered_content_gives_features(pairs, name, has_system, later_turns):
    turns = [*[("system", "X.")] * has_system, ("user", "X?"), *later_turns]
    turns = [(role, content.replace("X", letter)) for (role, content), letter in zip(turns, LETTERS, strict=False)]
    pair = pairs[name]
    try:
        expected = pair.apply_reference(turns, tokenize=False), pair.apply_reference(turns)
    except ValueError:  # It also rejects a prefill whose white space alone has changed.
        expected = None
    try:
        prompt = pair.build_prompt(turns)
    except skerry.InvalidRequest:
        cut_prefill = turns[-1][0] == "assistant" and "</think>" in turns[-1][1]
        assert (cut_prefill and name in ("reasoning", "forgetting")) or (has_system and "α" not in expected[0])
        return
    assert expected in (None, (prompt.text, list(prompt.tokens)))
    owners = {
        offset: feature.message
        for feature in split_features(prompt, "token")
        for offset in range(feature.start, feature.end)
    }
    for offset, character in enumerate(prompt.text):
        if character in LETTERS:
            assert owners[offset] == LETTERS.index(character)
    for index, content in enumerate(prompt.contents):
        rendered = prompt.text[content.start : content.end]
        assert content.role == turns[index][0]
        assert all(
            owners[offset] == index
            for offset, character in enumerate(rendered, content.start)
            if not character.isspace()
        )
        if "</think>" not in content.request_text and (name, content.role) != ("quoting", "tool"):
            assert rendered.strip() == content.request_text.strip()


@pytest.mark.parametrize(
    ("content", "rendered"),
    [
        ('{"city": "Paris", "sky": "sunny"}', r'"{\"city\": \"Paris\", \"sky\": \"sunny\"}"'),
        ("Sunny.\nWet.\n", r'"Sunny.\nWet.\n'),
    ],
)
def test_a_content_that_is_written_as_json_gives_features(pairs, content, rendered):
    assert get_message_texts(pairs["quoting"].build_prompt([QUESTION, ("tool", content)]), 1) == [rendered]


def test_spans_are_relative_to_the_request_content(pairs):
    quoted = pairs["quoting"].build_prompt([QUESTION, ("tool", 'Sun "and"\nrain')])
    selected = describe_features(quoted, Splitter(quoted).select_spans([(1, 0, 3), (1, 4, 9), (1, 10, 14)], "features"))
    assert [feature.text for feature in selected] == ['"Sun', r"\"and\"", "rain"]
    reformatted = pairs["reasoning"].build_prompt([QUESTION, ("assistant", "<think>Add them.</think>Ten")])
    assert get_message_texts(reformatted, 1, frozen=[(1, 0, 10), (1, 16, 24)]) == ["them.", "Ten"]


@pytest.mark.parametrize("answer", ["", "It is"])
def test_the_reasoning_of_a_prefill_gives_features(pairs, answer):
    prompt = pairs["reasoning"].build_prompt([QUESTION, ("assistant", "<think>Add them.</think>" + answer)])
    assert list(prompt.tokens) == pairs["reasoning"].apply_reference(
        [QUESTION, ("assistant", "<think>\nAdd them.\n</think>\n\n" + answer)]
    )
    assert get_message_texts(prompt, 1) == ["<think>\nAdd them.\n</think>", *filter(None, [answer])]


@pytest.mark.parametrize(
    ("name", "turns", "variables"),
    [
        ("reasoning", [QUESTION, ("assistant", "<think>\n\n</think>\n\n")], {}),
        ("reasoning", [QUESTION, ("assistant", "<think>Add.</think><tool_call>add"), ("tool", "10")], {}),
        ("reasoning", [QUESTION], {"enable_thinking": False}),
        ("quoting", [QUESTION], {"date": "1 May"}),
        ("forgetting", [QUESTION, ("assistant", "<think>\nFirst, ")], {}),
        *[(name, [QUESTION, ("assistant", "")], {}) for name in TEMPLATES],
    ],
)
def test_tokens_match_transformers(pairs, name, turns, variables):
    assert list(pairs[name].build_prompt(turns, **variables).tokens) == pairs[name].apply_reference(turns, **variables)


@pytest.mark.parametrize("prefill", ["<think>Add them.</think>It is", "<think>\n\n</think>\n\n"])
def test_a_prefill_whose_start_is_dropped_is_rejected(pairs, prefill):
    with pytest.raises(ValueError, match="does not appear"):
        pairs["forgetting"].apply_reference([QUESTION, ("assistant", prefill)])
    with pytest.raises(skerry.InvalidRequest, match="drops part of the last message"):
        pairs["forgetting"].build_prompt([QUESTION, ("assistant", prefill)])


@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("forgetting", "<｜Answers｜>"),
        ("forgetting", "<｜Result｜>"),
        ("reasoning", "<tool_response>"),
        ("quoting", "<|head|>"),
        ("quoting", "<|user|>"),
    ],
)
def test_a_turn_marker_in_a_content_is_plain_text(pairs, name, marker, role):
    pair = pairs[name]
    token = pair.transformers.convert_tokens_to_ids(marker)
    prompt = pair.build_prompt([QUESTION, (role, f"{marker}yes{marker}")], date=marker)
    assert prompt.tokens.count(token) == pair.apply_reference([QUESTION, (role, "yes")]).count(token)
    assert f"{marker}yes{marker}" in get_message_texts(prompt, 1)[0]


def test_a_tag_that_the_template_removes_leaves_the_rest_as_features(tokenizer_path):
    pair = TemplatePair(tokenizer_path, "{{ messages[0].content.replace('/quiet', '').strip() }}</s>")
    assert get_message_texts(pair.build_prompt([("user", "Be /quiet brief. /quiet")]), 0) == ["Be  brief."]


def test_a_tag_inside_a_token_leaves_the_token_whole(tokenizer_path):
    pair = TemplatePair(tokenizer_path, "{{ 'Think. ' if '/think' in messages[0].content }}{{ messages[0].content }}")
    assert list(pair.build_prompt([("user", "a</think>")]).tokens) == pair.apply_reference([("user", "a</think>")])


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("{{ messages[0].content | upper }}", "rewrites message 0"),
        ("{{ messages[0].content | replace('<b>', 'bold') }}", "rewrites message 0"),
        ("{{ messages[0].content * 2 }}", "repeats message 0"),
        ("{{ messages[0].content[:1] }}", "omits message 0"),
        ("{{ messages[1].content }}{{ messages[0].content }}", "message 0 after the one to be continued"),
    ],
)
def test_a_content_that_cannot_be_located_is_rejected(tokenizer_path, source, problem):
    pair = TemplatePair(tokenizer_path, source if "[1]" in source else source + "{{ messages[1].content }}")
    with pytest.raises(skerry.InvalidRequest, match=problem):
        pair.build_prompt([("user", "one <b> two"), ("assistant", "three")])
