"""The text that all renderers show. User text passes through `quote`, which escapes it for the output format."""

import math
from collections.abc import Callable, Sequence

from skerry.results import Explanation
from skerry.view.marks import Marks, has_both_sides
from skerry.view.text import ESTIMATE_PREFIX, format_percentage, format_unsigned, get_display_width, truncate_text

Quote = Callable[[str], str]

LAST_WORD_NOTE = "It stayed in place because the target follows it directly: masked, it would pair with every word."
TABLE_TERMS = {"alone", "attribution", "mixed", "strength", "island", "±"}

_QUOTED_COLUMNS = 32  # A longer target is shown separately, and not inside sentences.

_UNITS = {
    "log_prob": "log-probability{}: +0.69 doubles the {}, and -0.69 halves {}",
    "log_odds": "log-odds{}: +0.69 doubles the odds, and -0.69 halves them",
    "logit": "logit{}, the model's raw score",
    "probability": "probability{}: +0.10 is ten percentage points",
}
_ENDINGS = {"end": "", "stop": ", up to a stop text", "length": ", and was cut off there"}

_IN_CONTEXT = ("in context", "the score lost by masking only these words")
_PAIR_TERMS = (
    ("pair", "two words, and what they do together beyond their own effects"),
    ("synergy", "together they raise the score more than their own effects add up to"),
    ("redundancy", "together they raise it less, as when either is enough"),
)
_ISLAND = ("island", "words that pairs join, kept or masked as one")
# Keyed by `has_both_sides`: the terms for features, and the additional terms for pairs.
_FEATURE_TERMS = {
    True: [("alone", "the score gained by keeping only these words"), ("attribution", "the mean of those two")],
    False: [("attribution", "the same, since only that side was measured")],
}
_STRENGTH_TERMS = {
    True: [
        ("mixed", "a synergy alone and a redundancy in context, or the reverse"),
        ("strength", "the mean square of a pair's alone and in context"),
    ],
    False: [("strength", "the square of a pair's in context")],
}


def format_heading(marks: Marks, quote: Quote) -> str:
    result = marks.result
    if not isinstance(result, Explanation):
        return "Which features raise or lower the score?"
    target, contrast = format_targets(result, quote)
    if contrast:
        return f"Which words favour {target}, and which {contrast}?"
    if result.head:
        return f"Which words raise or lower the {_describe_output(result, target)}?"
    if _is_generated_answer(result):
        return "Which words led to the model's answer?"
    return f"Which words raise or lower {target if _is_quotable(result.target) else 'the target'}?"


def list_facts(marks: Marks, quote: Quote) -> list[str]:
    """Return sentences on the model's output for the unmasked prompt, and on the limits of the result."""
    result = marks.result
    if not isinstance(result, Explanation):
        masked = f", and {result.baseline_score:.4g} with every feature masked" if has_both_sides(result) else ""
        return [f"The score is {result.full_score:.4g}{masked}."]
    lines = _describe_score(result, quote) if result.head == "score" else _describe_probabilities(result, quote)
    best = result.likeliest
    if best is not None and best.token_ids[0] != result.target_token_ids[0] and result.head != "score":
        choice = "likeliest label" if result.head else "own first choice"
        best_text = format_tokens(best.text, best.token_ids, quote)
        lines.append(f"Its {choice} is {best_text}, at {format_percentage(best.probability)}.")
    if result.head == "multi_label":
        lines.append("Each label has a probability of its own.")
    if not result.features and not result.parts:
        lines.append("Its sources are not known yet.")
    elif not result.features and marks.has_estimates:
        lines.append("Every effect shown is an estimate.")
    elif result.features and result.focused:
        others = ", and the others have estimates" if marks.has_estimates else ""
        lines.append(f"The words that matter most are explained in full{others}.")
    if result.capped:
        lines.append("The search for pairs stopped at its cap, so a stronger pair may be missing.")
    if result.usage.precision == "int8":
        lines.append("The model ran in int8, so small effects may be rounding errors.")
    return lines


def get_answer_label(marks: Marks) -> str:
    """Return the label of a target that is shown separately, or "" for one that follows the prompt inline."""
    result = marks.result
    if not isinstance(result, Explanation):
        return ""
    if result.head:
        return "the score" if result.head == "score" else "the label"
    is_short = _is_quotable(result.target) and not _is_generated_answer(result) and not marks.is_by_part
    is_continued = marks.prompt.messages[-1].role in ("", "assistant")
    if is_short and is_continued:
        return ""
    if result.finish_reason is None:
        return "the target"
    return "the model continued" if is_continued else "the model answered"


def format_answer(marks: Marks) -> str:
    """Return the text under `get_answer_label`."""
    result = marks.result
    assert isinstance(result, Explanation)
    if result.head == "score":
        return f"{result.full_score:.4g}"
    if result.contrast_token_ids:
        return " or ".join(name.strip() for name in format_targets(result, str))
    return format_tokens(result.target, result.target_token_ids, str).strip() or repr(result.target)


def is_cut_off(result: Explanation) -> bool:
    return result.finish_reason == "length" and _is_generated_answer(result)


def get_scale_labels(marks: Marks, quote: Quote) -> tuple[str, str]:
    target, contrast = format_targets(marks.result, quote) if isinstance(marks.result, Explanation) else ("", "")
    return (f"favours {contrast}", f"favours {target}") if contrast else ("lowers", "raises")


def describe_joint_effect(copy_count: int) -> str:
    return f"the effect of masking {'both' if copy_count == 2 else f'all {copy_count}'}"


def describe_copies(ranks: list[int], copy_count: int) -> str:
    """Return the note under a list of sources in which `ranks` are copies of one text."""
    return f"Repeated text ({', '.join(map(str, ranks))}): each shows {describe_joint_effect(copy_count)}."


def get_sources_title(marks: Marks) -> str:
    subject = get_answer_label(marks) if _is_classified(marks) else "each sentence"
    return f"The sources of {subject}, by their effect in context"


def get_caveat(marks: Marks) -> str:
    return "" if _is_classified(marks) else "A source is an influence on the answer, and no proof that it is true."


def get_other_words_title(marks: Marks) -> str:
    return "other words, estimated" if marks.has_estimates else "other words"


def describe_no_effect(marks: Marks) -> str:
    return f"No word matters here: no measured effect reaches {format_unsigned(marks.min_effect, marks.abs_max)}."


def build_glossary(marks: Marks, quote: Quote) -> list[tuple[str, str]]:
    """Return the terms that a picture of this result uses, with their definitions."""
    result = marks.result
    if not marks.words:
        return []
    terms = [_IN_CONTEXT, *(_FEATURE_TERMS[has_both_sides(result)] if result.features else ())]
    if marks.has_pairs:
        terms += _PAIR_TERMS
    if marks.ranked_pairs:
        terms += _STRENGTH_TERMS[has_both_sides(result)]
    if result.features:
        terms.append(_ISLAND)
    terms.append(("colour", f"a word's own {'effect in context' if marks.has_sources else 'attribution'}"))
    if marks.copies:
        terms.append(("repeated text", "copies that substitute for each other, each shown with their joint effect"))
    if marks.has_estimates:
        terms.append((ESTIMATE_PREFIX, "an estimate"))
    if isinstance(result, Explanation):
        terms.append(("score", _describe_unit(result, quote)))
        terms.append(("masked", "removed" if result.delete else f"replaced by {_describe_baseline(result, quote)}"))
    if any(island.spread is not None for island in result.islands):
        terms.append(("±", "the standard error over the samples of random words"))
    return terms


def format_targets(result: Explanation, quote: Quote) -> tuple[str, str]:
    """Format the target and the contrast for use in a sentence. Without a contrast, the second is empty."""

    def quote_truncated(text: str) -> str:
        return quote(text if _is_quotable(text) else truncate_text(" ".join(text.split()), _QUOTED_COLUMNS))

    contrast = (
        format_tokens(result.contrast, result.contrast_token_ids, quote_truncated) if result.contrast_token_ids else ""
    )
    return format_tokens(result.target, result.target_token_ids, quote_truncated), contrast


def format_tokens(text: str, token_ids: Sequence[int], quote: Quote) -> str:
    complete_text = text.replace("\N{REPLACEMENT CHARACTER}", "")
    if complete_text == text:
        return quote(text)
    complete_text = complete_text.removesuffix(f"<token {token_ids[0]}>")
    partial_character = (
        f"part of a character (token{'s' if len(token_ids) > 1 else ''} {' '.join(map(str, token_ids))})"
    )
    return f"{quote(complete_text)} with {partial_character}" if complete_text.strip() else partial_character


def _is_classified(marks: Marks) -> bool:
    return isinstance(marks.result, Explanation) and marks.result.head is not None


def _is_quotable(text: str) -> bool:
    return "\n" not in text.strip() and get_display_width(" ".join(text.split())) <= _QUOTED_COLUMNS


def _is_generated_answer(result: Explanation) -> bool:
    """Whether the model generated the target, and it has more than one token."""
    return result.finish_reason is not None and len(result.target_token_ids) > 1


def _describe_output(result: Explanation, name: str) -> str:
    """Return the phrase for the classifier's output `name`."""
    if result.head != "score":
        return f"label {name}"
    return "score" if result.target == "score" else f"score {name}"


def _describe_score(result: Explanation, quote: Quote) -> list[str]:
    """Describe the raw score of a reranker or a reward model, which is not a probability."""
    target, contrast = format_targets(result, quote)
    less = f" less the score {contrast}" if contrast else ""
    return [f"The model's {_describe_output(result, target)}{less} is {result.full_score:.4g}."]


def _describe_probabilities(result: Explanation, quote: Quote) -> list[str]:
    """Describe the target's probability. A long text always has a low total, so that total is not shown."""
    target, contrast = format_targets(result, quote)
    token_count = len(result.target_token_ids)
    ending = []
    if _is_generated_answer(result):
        ending = [f"The model wrote {token_count} tokens{_ENDINGS[result.finish_reason or 'end']}."]
        if not contrast:
            return ending
    log_prob = result.target_log_prob
    if log_prob is None and result.score == "log_prob" and not result.contrast_token_ids:
        log_prob = result.full_score  # Version 0.1 stored only this.
    if log_prob is None:
        rather_than = f" less that of {contrast}" if result.contrast_token_ids else ""
        return [f"After this prompt the score of {target}{rather_than} is {result.full_score:.4g}."]
    if not contrast and not result.head and not _is_quotable(result.target):
        mean = format_percentage(math.exp(log_prob / token_count))
        return [f"The model gives the target's {token_count} tokens a probability of {mean} each, as a geometric mean."]
    prefix = f"The model gives the label {target}" if result.head else f"After this prompt the model gives {target}"
    lines = [*ending, f"{prefix} a probability of {format_percentage(math.exp(log_prob))}."]
    if result.contrast_log_prob is not None:
        preferred = target if log_prob > result.contrast_log_prob else contrast
        lines.append(
            f"It gives {contrast} {format_percentage(math.exp(result.contrast_log_prob))}, so it prefers {preferred}."
        )
    return lines


def _describe_unit(result: Explanation, quote: Quote) -> str:
    target, contrast = format_targets(result, quote)
    if result.head == "score" and result.score == "logit":
        return "the model's own output"
    if contrast:
        return _UNITS[result.score].format(f" of {target} less that of {contrast}", "odds", "them")
    return _UNITS[result.score].format("", "probability", "it")


def _describe_baseline(result: Explanation, quote: Quote) -> str:
    if result.baseline is None:
        return "a baseline token"
    return quote(result.baseline) if result.baseline else "random words"
