"""Finds sentence boundaries: Unicode's rules (UAX #29), with exceptions for abbreviations and citation markers.

It needs only `regex`, so that the client-only install, which has no ICU, can use it too.
"""

import unicodedata

import regex

_TITLES = r"Mr|Mrs|Ms|Mx|Dr|Prof|St|Mt|Rev|Fr|Hon|Gen|Col|Maj|Capt|Lt|Sgt|Gov|Sen|Rep|vs|cf|e\.g|i\.e"
_BEFORE_NUMBERS = "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sep|Sept|Oct|Nov|Dec|No|Fig|Vol|p|pp"
_STARTERS = "The|A|An|This|That|There|It|I|He|She|We|They|You|But|And|So|Then|In|If|What|Which|Who|Why|How|When|Where"
_ABBREVIATION = regex.compile(
    rf"""(?<![\w.'’]) (?:
        (?:{_TITLES}) \. \p{{Zs}}++ (?=\S)
        | (?:{_BEFORE_NUMBERS}) \. \p{{Zs}}++ (?=\d)
        # Initials end a sentence only if the next word is one that often starts a sentence.
        | (?:Ph\.)? (?:\p{{Lu}}\.)++ \p{{Zs}}++ (?=\S) (?!(?:{_STARTERS})\b(?!\.))
    )""",
    regex.VERBOSE,
)
# Citation and footnote markers after a sentence's final punctuation, on the same line.
_LINK_TARGET = r"(?: \( [^\s()]{1,2000} \) )?"
_MARKERS = regex.compile(
    rf"""\p{{Sentence_Terminal}} [\p{{Pe}}\p{{Pf}}"']*+ \K (?:
        \[ [^\[\]\v\r\n]{{1,40}} \] {_LINK_TARGET}
        | 【 [^【】\v\r\n]{{1,40}} 】
        | \( \d [\d,\ –-]{{0,40}} \)
        | [⁰¹²³⁴-⁹]
        # After a space, other brackets start a sentence: a link's text, or the "(2)" of an enumeration.
        | \p{{Zs}}++ [\[【] (?: \d [\d,\ –-]{{0,40}} | \^ \w{{1,40}} ) [\]】] {_LINK_TARGET}
    )++""",
    regex.VERBOSE,
)

# The classes and rule numbers are those of UAX #29. Each match of `_BOUNDARY` ends at a boundary.
_IGNORED = r"\p{SB=Extend}\p{SB=Format}"  # SB5
_SEPARATOR = r"\p{SB=CR}\p{SB=LF}\p{SB=Sep}"
_TERMINAL = r"\p{SB=ATerm}\p{SB=STerm}"
_CASED = r"\p{SB=Upper}\p{SB=Lower}"
_BOUNDARY = regex.compile(
    rf"""\r\n | [{_SEPARATOR}]  # SB3, SB4
    | (?:
        \p{{SB=STerm}}
        | \p{{SB=ATerm}}
          (?! [{_IGNORED}]*+ \p{{SB=Numeric}} )  # SB6
          (?! (?<= [{_CASED}] [{_IGNORED}]* . ) [{_IGNORED}]*+ \p{{SB=Upper}} )  # SB7
          (?! [^\p{{SB=OLetter}}{_CASED}{_SEPARATOR}{_TERMINAL}]*+ \p{{SB=Lower}} )  # SB8
    )
    [\p{{SB=Close}}{_IGNORED}]*+ [\p{{SB=Sp}}{_IGNORED}]*+  # SB9, SB10
    (?! [\p{{SB=SContinue}}{_TERMINAL}{_SEPARATOR}] )  # SB8a, SB11
    """,
    regex.VERBOSE,
)


def find_sentence_ends(text: str) -> list[int]:
    """Return the offset after each sentence and its trailing white space. Each line break ends a sentence.

    A title or initials, as in "Dr. J. Vale", do not end one.
    """
    abbreviation_ends = {match.end() for match in _ABBREVIATION.finditer(text)}
    # SB9 keeps any brackets after a full stop with its sentence: the opening one too, but not the text inside it.
    normalized = _MARKERS.sub(lambda markers: ")" * len(markers[0]), text)
    boundaries = (match.end() for match in _BOUNDARY.finditer(normalized))
    ends = (end for end in boundaries if end < len(text) and end not in abbreviation_ends)
    return [*(_skip_opening_brackets(normalized, end) for end in ends), len(text)] if text else []


def _skip_opening_brackets(text: str, end: int) -> int:
    """Return `end`, moved back over the opening brackets before it, which start the next sentence."""
    while end > 0 and unicodedata.category(text[end - 1]) == "Ps":
        end -= 1
    return end
