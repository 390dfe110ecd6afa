"""The JSON data for the page's script. It refers to a word by its index in `Marks.words`."""

from typing import Any

from skerry.results import Feature, Island, Level, Pair, Part
from skerry.view import wording
from skerry.view.marks import Marks, Word, sort_by_effect
from skerry.view.text import escape_unprintable, truncate_text

_WORD_NAME_COLUMNS = 60
_EXCERPT_CONTEXT_CHARS = 14

Json = dict[str, Any]


def list_levels(marks: Marks) -> list[Level]:
    """Return the slider's levels, which include the result's `top_k`."""
    result = marks.result
    by_top_k = {level.top_k: level for level in (*result.levels, Level(result.top_k, result.islands))}
    return [by_top_k[top_k] for top_k in sorted(by_top_k)]


def build_data(marks: Marks) -> Json:
    word_indices = {span: index for index, span in enumerate(marks.words)}
    names = marks.prompt.build_names(marks.words, _WORD_NAME_COLUMNS)

    def encode_word(word: Word) -> Json:
        name, suffix = names[word.span]
        entry = {"name": name, "suffix": suffix, "effect": _round_value(word.effect), "exact": word.exact}
        if marks.has_sources:
            before, after = map(escape_unprintable, marks.prompt.get_context(word.span, _EXCERPT_CONTEXT_CHARS))
            text = truncate_text(escape_unprintable(marks.prompt.text[slice(*word.span)]), _WORD_NAME_COLUMNS)
            entry |= {"excerpt": (before, text, after), "speaker": marks.prompt.find_message(word.span).speaker}
        if word.span in marks.copies:
            copies = marks.copies[word.span]
            entry["copies"] = [word_indices[span] for span in copies]
            entry["copiesNote"] = wording.describe_joint_effect(len(copies))
        if word.feature is not None:
            entry |= encode_numbers(marks.features[word.feature])
        if word == marks.last_word:
            entry["note"] = wording.LAST_WORD_NOTE
        return entry

    def encode_numbers(effect: Feature | Island | Pair) -> Json:
        return {"numbers": marks.format_effects(effect), "spread": marks.format_spread(effect)}

    def encode_group(group: Island | Pair) -> Json:
        return {
            "words": [word_indices[marks.feature_words[index].span] for index in group.features],
            **encode_numbers(group),
        }

    def encode_pair(pair: Pair) -> Json:
        return encode_group(pair) | {"kind": pair.kind, "weight": _round_value(marks.get_link_weight(pair))}

    def encode_level(level: Level) -> Json:
        islands = [
            encode_group(island) | {"letter": marks.get_letter(island)} for island in sort_by_effect(level.islands)
        ]
        return {"topK": level.top_k, "islands": islands}

    def encode_part(part: Part, effects: list[Word]) -> Json:
        source_indices = [word_indices[marks.prompt.get_span(source)] for source in part.sources]
        pairs = [
            {
                "words": sorted(source_indices[index] for index in pair.sources),
                "effect": _round_value(pair.in_context),
                "exact": pair.exact,
            }
            for pair in part.pairs
        ]
        return {
            "effects": [(word_indices[word.span], _round_value(word.effect), word.exact) for word in effects],
            "pairs": pairs,
        }

    return {
        "absMax": marks.abs_max,
        "minEffect": marks.min_effect,
        "minPairEffect": marks.min_pair_effect,
        "noEffectMessage": wording.describe_no_effect(marks),
        "sides": marks.side_names,
        "words": list(map(encode_word, marks.words.values())),
        "others": [word_indices[word.span] for word in marks.select_other_words()],
        "parts": list(
            map(encode_part, marks.parts, map(marks.get_words, marks.table.rows if marks.table else ()), strict=True)
        ),
        "pairs": list(map(encode_pair, marks.ranked_pairs)),
        "levels": list(map(encode_level, list_levels(marks))),
    }


def _round_value(value: float) -> float:
    return float(f"{value:.7g}")
