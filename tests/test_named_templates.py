"""A checkpoint's `tool_use` chat template renders the requests that have tools, as in transformers."""

import shutil

import pytest
from transformers import AutoTokenizer

import skerry
from checkpoint_support import edit_json
from skerry.convert.locate import export_model
from skerry.models.checkpoint import CHAT_TEMPLATE, TOKENIZER_CONFIG, TOOL_USE_TEMPLATE
from skerry.models.generation import read_generation
from skerry.models.source import ModelSource
from skerry.text.template import Template
from support import TINY_TEMPLATE, Oracle, approx

MESSAGES = [{"role": "user", "content": "Is it raining in Oslo?"}]
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Return the weather"}}]
TOOL_TEMPLATE = (
    "{% macro describe(tool) %}{{ tool.function.name }}: {{ tool.function.description }}{% endmacro %}\n"
    "{% for tool in tools %}{{ describe(tool) }}\n{% endfor %}" + TINY_TEMPLATE + "\n"
)


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint", ignore=shutil.ignore_patterns(CHAT_TEMPLATE))


def save_in_files(checkpoint, templates):
    (checkpoint / TOOL_USE_TEMPLATE).parent.mkdir(exist_ok=True)
    for name, template in templates.items():
        (checkpoint / (CHAT_TEMPLATE if name == "default" else TOOL_USE_TEMPLATE)).write_text(template)


def save_in_config(checkpoint, templates):
    entries = [{"name": name, "template": template} for name, template in templates.items()]
    edit_json(checkpoint / TOKENIZER_CONFIG, chat_template=entries)


@pytest.mark.parametrize("save_templates", [save_in_files, save_in_config])
def test_tokens_match_transformers(checkpoint, tmp_path, save_templates):
    save_templates(checkpoint, {"default": TINY_TEMPLATE, "tool_use": TOOL_TEMPLATE})
    export_model(str(checkpoint), tmp_path / "exported")
    model, tokenizer = skerry.load(tmp_path / "exported"), AutoTokenizer.from_pretrained(checkpoint)
    for options in ({}, {"tools": TOOLS}):
        expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, **options)
        actual = model.explain(messages=MESSAGES, target_token_ids=[257], top_k=0, **options)
        assert (actual.text, "get_weather" in actual.text) == (tokenizer.decode(expected), bool(options))
        assert actual.full_score == approx(Oracle(checkpoint).log_prob(expected, [257]))


def test_whitespace_at_template_boundaries_matches_transformers(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    for template in ["\na\n\n", "a\r\n", "a\n  ", "  {% if true %}a{% endif %}\n\n", "  ", "{{- 'a' -}} \n"]:
        tokenizer.chat_template = {"default": template, "tool_use": template.replace("a", "b")}
        save_in_config(checkpoint, tokenizer.chat_template)
        merged = Template(read_generation(ModelSource.find(str(checkpoint))).chat_template, {})
        for tools in (None, TOOLS):
            assert merged.render({"tools": tools}) == tokenizer.apply_chat_template(MESSAGES, tools, tokenize=False)


def test_tool_use_file_overrides_default_template_in_config(checkpoint):
    save_in_config(checkpoint, {"default": TINY_TEMPLATE})
    save_in_files(checkpoint, {"tool_use": TOOL_TEMPLATE})
    with pytest.raises(ValueError, match="no default"):
        AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(MESSAGES)
    with pytest.raises(skerry.InvalidRequest, match="only a tool_use template"):
        skerry.load(checkpoint).predict(messages=MESSAGES)


def test_fingerprint_covers_tool_use_file(checkpoint):
    fingerprints = {ModelSource.find(str(checkpoint)).compute_fingerprint()}
    for template in ("a", "b"):
        save_in_files(checkpoint, {"tool_use": template})
        fingerprints.add(ModelSource.find(str(checkpoint)).compute_fingerprint())
    assert len(fingerprints) == 3
