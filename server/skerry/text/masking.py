"""Builds mask templates: the tokens of a prompt with each feature kept or masked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.contract import MaskTemplate, Shape, Tokens, strip_padding
from skerry.text import random_words
from skerry.text.features import FeatureSpan
from skerry.text.lines import LineRange
from skerry.text.random_words import BaselineTokens
from skerry.text.tokenizer import Tokenizer

EMPTY_BASELINE = BaselineTokens((), ())


@dataclass(frozen=True)
class Masking:
    """A request's masking mode: a fixed baseline, deletion, or several samples of random words."""

    tokenizer: Tokenizer
    baselines: Sequence[BaselineTokens]  # One baseline, or the pool of words to sample from.
    sample_count: int = 1
    seed: int = 0
    fallback_tokens: Tokens = ()  # The input if masking leaves no token.
    baseline: str = ""  # The baseline's text. Empty for random words and for deletion.
    pad_token: int | None = None  # A decoder classifier ignores it at the end of an input.

    def build_templates(self, tokens: Tokens, features: Sequence[FeatureSpan]) -> Iterator[MaskTemplate]:
        """Yield one template for each sample."""
        for sample_index in range(self.sample_count):
            baselines = random_words.sample_baselines(self.baselines, tokens, self.seed, sample_index)
            template = self._build_template(tokens, features, baselines)
            if not template.gaps[-1]:  # A sketch reads its input's last token, so that must not be padding.
                template.masked[-1] = strip_padding(template.masked[-1], self.pad_token)
            yield template

    def compute_shape(self, tokens: Tokens, features: Sequence[FeatureSpan], continuations: tuple[int, ...]) -> Shape:
        """Return the lengths of the templates, which are the same in every sample."""
        template = self._build_template(tokens, features, [self.baselines[0]] * len(tokens))
        columns = template.masked, template.kept, template.gaps
        masked, kept, gaps = (np.fromiter(map(len, pieces), np.int64) for pieces in columns)
        return Shape(len(template.prefix), masked, kept, gaps, continuations, self.sample_count)

    def _build_template(
        self, tokens: Tokens, features: Sequence[FeatureSpan], baselines: Sequence[BaselineTokens]
    ) -> MaskTemplate:
        """Build a template. `baselines[index]` replaces a run that starts at `tokens[index]`."""
        starts, ends = zip(*(self._get_token_range(tokens, feature) for feature in features), strict=True)
        return MaskTemplate(
            prefix=tokens[: starts[0]],
            masked=[self._mask_feature(tokens, feature, baselines) for feature in features],
            kept=[tokens[start:end] for start, end in zip(starts, ends, strict=True)],
            gaps=[tokens[end:next_start] for end, next_start in zip(ends, [*starts[1:], None], strict=True)],
            fallback_tokens=self.fallback_tokens,
            pad_token=self.pad_token,
        )

    @property
    def _is_deletion(self) -> bool:
        return self.baselines[0] == EMPTY_BASELINE

    def _get_deleted_lines(self, feature: FeatureSpan) -> LineRange | None:
        """If the tokenizer reads a line break as a space, a line is deleted as a word is: with the space before it."""
        return feature.lines if self._is_deletion and not self.tokenizer.reads_line_break_as_space else None

    def _get_token_range(self, tokens: Tokens, feature: FeatureSpan) -> tuple[int, int]:
        if lines := self._get_deleted_lines(feature):
            return lines.token_start, lines.token_end
        return self._get_mask_start(tokens, feature.token_start), feature.token_end

    def _mask_feature(self, tokens: Tokens, feature: FeatureSpan, baselines: Sequence[BaselineTokens]) -> Tokens:
        """Return a feature's masked tokens. A baseline replaces each run; pinned tokens between runs are kept."""
        if lines := self._get_deleted_lines(feature):
            return self.tokenizer.encode_continuation(lines.remainder, special_tokens=False) if lines.remainder else ()
        masked: list[int] = []
        position = feature.token_start
        for start, end in feature.runs:
            masked += tokens[position : self._get_mask_start(tokens, start)]
            baseline = baselines[start]
            masked += baseline.with_space if self.tokenizer.starts_with_space(tokens[start]) else baseline.without_space
            position = end
        return tuple(masked)

    def _get_mask_start(self, tokens: Tokens, first: int) -> int:
        """Return the index of the first token to mask. Deletion includes a space token that precedes `first`."""
        if not self._is_deletion or first == 0 or self.tokenizer.starts_with_space(tokens[first]):
            return first
        return first - 1 if self.tokenizer.decode(tokens[first - 1 : first]) == " " else first
