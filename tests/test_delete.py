"""`delete`, against transformers on the text without the words."""

from itertools import compress, product

import pytest
import tokenizers

import skerry
from skerry.text.classifier_input import build_classifier_prompt
from skerry.text.features import Splitter
from skerry.text.masking import EMPTY_BASELINE, Masking
from skerry.text.tokenizer import Tokenizer
from support import STORED_MODEL, approx, assert_same, build_context, make_words, run_cli

TEXT = "The doctor said that"


def test_delete_matches_explain_function_on_shortened_text(any_model, oracle):
    pieces = ["The", " doctor", " said", " that"]

    def score_masks(masks):
        kept = ("".join(piece for piece, keep in zip(pieces, mask, strict=True) if keep) for mask in masks)
        return [oracle.log_prob(text or "<|endoftext|>", " she") for text in kept]

    result, expected = (
        any_model.explain(TEXT, target=" she", delete=True, top_k=3),
        skerry.explain_function(score_masks, 4, top_k=3),
    )
    assert (result.delete, result.baseline, result.baseline_score) == (True, "", approx(expected.baseline_score))
    for actual, reference in zip(result.pairs + result.islands, expected.pairs + expected.islands, strict=True):
        assert (actual.features, actual.alone, actual.in_context) == (
            reference.features,
            approx(reference.alone),
            approx(reference.in_context),
        )
    (empty_input,) = any_model.predict(TEXT, targets=[" she"], masked=[(0, len(TEXT))], delete=True).targets
    assert empty_input.log_prob == approx(result.baseline_score)


def test_delete_removes_a_preceding_space_token(smol, smol_oracle):
    text = "Return it within 30 days or"
    feature = smol.explain(text, target=" less", delete=True, top_k=0).features[3]
    without = smol_oracle.log_prob("Return it within days or", " less")
    assert (feature.text, feature.in_context) == ("30", approx(smol_oracle.log_prob(text, " less") - without))
    (masked,) = smol.predict(text, targets=[" less"], masked=[(feature.start, feature.end)], delete=True).targets
    assert masked.log_prob == approx(without)


LINES = {
    "lines": ("line", ["Lyon -> France\n", "hot -> cold.\n", "Osaka -> Japan\n", "Porto ->"]),
    "CRLF": ("line", ["Lyon -> France\r\n", "hot -> cold\r\n", "Porto ->"]),
    "terminated": ("line", ["Lyon -> France\n", "hot -> cold\n"]),
    "padded": ("line", ["  Lyon -> France \n", "  hot -> cold\n", "  Porto ->"]),
    "paragraphs": ("paragraph", ["Lyon\nFrance\n\n", "hot -> cold\n\n\n", "Osaka\nJapan\n\n", "Porto"]),
    "CRLF paragraphs": ("paragraph", ["Lyon\r\nFrance\r\n\r\n", "hot -> cold\r\n\r\n", "Porto"]),
}


def list_inputs(model, masks, **options):
    """Return the text of the model's input under each mask."""
    context = build_context(model, delete=True, target=" a", **options)
    (template,) = context.masking.build_templates(context.text.prompt.tokens, context.units)
    return [model.backend.tokenizer.decode(apply_mask(template, mask)) for mask in masks]


def apply_mask(template, mask):
    pieces = zip(mask, template.kept, template.masked, template.gaps, strict=True)
    return sum(((kept if keep else masked) + gap for keep, kept, masked, gap in pieces), template.prefix)


@pytest.mark.parametrize("name", LINES)
def test_a_line_or_a_paragraph_scores_as_the_text_without_it(model, oracle, name):
    granularity, units = LINES[name]
    text = "".join(units)
    result = model.explain(text, target=" Portugal", granularity=granularity, delete=True, top_k=0)
    for index, feature in enumerate(result.features):
        shortened = [token for unit in units[:index] + units[index + 1 :] for token in encode_unit(oracle, unit)]
        expected = oracle.log_prob(shortened, " Portugal")
        (masked,) = model.predict(
            text, targets=[" Portugal"], masked=[(feature.start, feature.end)], delete=True
        ).targets
        assert (result.full_score - feature.in_context, masked.log_prob) == (approx(expected), approx(expected))
    assert len(result.features) == len(units)


def encode_unit(oracle, unit):
    """GPT-2 tokenizes trailing white space differently at the end of a text, so a word follows."""
    return oracle.tokenizer.encode(unit + "x")[:-1] if unit[-1].isspace() else oracle.tokenizer.encode(unit)


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("model_name", ["model", "smol"])
def test_every_mask_decodes_to_the_kept_lines(request, model_name, name):
    granularity, units = LINES[name]
    masks = list(product([False, True], repeat=len(units)))
    inputs = list_inputs(request.getfixturevalue(model_name), masks, text="".join(units), granularity=granularity)
    # SmolLM2 joins a space of the last line's indentation to the line break before it, so that space stays.
    residue = " " if (model_name, name) == ("smol", "padded") else ""
    assert inputs == ["".join(compress(units, mask)) + ("" if mask[-1] else residue) for mask in masks]


def test_deleting_a_line_of_a_chat_keeps_the_template(smol, smol_oracle):
    units = ["Ann has a cat.\n", "Bob has a dog.\n", "Who?"]
    masks = list(product([False, True], repeat=3))
    chats = [[{"role": "user", "content": "".join(compress(units, mask))}] for mask in masks]
    expected = smol_oracle.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    assert list_inputs(smol, masks, messages=chats[-1], granularity="line") == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a\nb\n\nc", {"features": [(2, 3)]}, "a\n\nc"),
        ("a\n\nb\nc", {"features": [(3, 4)]}, "a\n\nc"),
        ("a\nb c\nd", {"features": [(2, 3)]}, "a\n c\nd"),
        ("a\nb\nc", {"features": [(2, 3)], "frozen": [(3, 5)]}, "a\n\nc"),
        ("if a:\n    b\n    c", {"features": [(0, 5)]}, "    b\n    c"),
    ],
    ids=["paragraph end", "paragraph start", "part of a line", "frozen break", "indented next line"],
)
@pytest.mark.parametrize("model_name", ["model", "smol"])
def test_white_space_of_other_lines_is_kept(request, model_name, text, options, expected):
    assert list_inputs(request.getfixturevalue(model_name), [[False]], text=text, **options) == [expected]


def test_an_empty_input_is_the_start_token_where_the_model_has_one():
    model = skerry.load(STORED_MODEL)
    start = model.backend.tokenizer.start_tokens
    result = model.explain(token_ids=[20, 21], delete=True, granularity="token", target="on", literal=True)
    assert result.baseline_score == approx(
        model.predict(token_ids=start, targets=["on"], literal=True).targets[0].log_prob
    )


@pytest.mark.parametrize("options", [{"screen": True}, {"cache_scope": "deleting"}])
def test_delete_works_with_screen_and_cache(tiny, options):
    request = {"text": make_words(30), "target": " a", "delete": True}
    tiny.explain(**request | options | {"delete": False})
    result = tiny.explain(**request, **options)
    assert result.screened == ("screen" in options)
    assert_same(result, tiny.explain(**request), ignore=["screened", "capped"])


def test_focused_explanation_uses_delete(tiny):
    result = tiny.explain(make_words(200), target=" a", delete=True)
    spans = [(feature.start, feature.end) for feature in result.features]
    (masked,) = tiny.predict(make_words(200), targets=[" a"], masked=spans, delete=True).targets
    assert (result.focused, result.baseline_score) == (True, approx(masked.log_prob))


def test_terminal_output_reports_deletion(server):
    assert "masked: removed" in run_cli("explain", TEXT, "--delete", "--server", server.address).stdout


def list_prefixed_inputs(tokenizer, text, masks):
    """Return the tokens of "query: " and `text` under each mask, with lines as features."""
    prompt, _ = build_classifier_prompt(tokenizer, [text], [(), ()], False, "code_point", "query: ")
    (template,) = Masking(tokenizer, [EMPTY_BASELINE]).build_templates(prompt.tokens, Splitter(prompt).split("line"))
    return [apply_mask(template, mask) for mask in masks]


def test_no_space_token_remains_if_the_tokenizer_normalizes_line_breaks(tmp_path):
    """As in XLM-RoBERTa and DeBERTa, a line break becomes the leading space of the next word."""
    words = ["<unk>", "▁", "▁query:", "▁a", "▁b", "1"]
    reference = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, -1.0) for word in words], unk_id=0))
    reference.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
    reference.pre_tokenizer, reference.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    reference.save(str(tmp_path / "tokenizer.json"))
    lines, masks = ["a b\n", "1\n", "b\n", "b a"], list(product([False, True], repeat=4))
    expected = [tuple(reference.encode("".join(["query: ", *compress(lines, mask)]).rstrip()).ids) for mask in masks]
    assert list_prefixed_inputs(Tokenizer(tmp_path / "tokenizer.json"), "".join(lines), masks) == expected


def test_deleting_the_first_line_keeps_the_space_of_a_prefix(model):
    tokenizer = model.backend.tokenizer
    (tokens,) = list_prefixed_inputs(tokenizer, "the cat\nthe mat", [[False, True]])
    assert tokenizer.decode(tokens) == "query: the mat"
