"""The state that an Explain call's later stages share, once its text is resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from skerry.call import Call
from skerry.contract import Objective, Scorer, Session, Shape, Tokens, UnmaskedScores
from skerry.explainer.backend import Backend
from skerry.explainer.resolve import ResolvedText
from skerry.requests import ExplainRequest
from skerry.text.features import FeatureSpan
from skerry.text.masking import Masking
from skerry.text.parts import split_target


@dataclass(frozen=True)
class ExplainContext:
    backend: Backend
    request: ExplainRequest
    text: ResolvedText
    units: list[FeatureSpan]
    masking: Masking
    session: Session
    call: Call

    @cached_property
    def objective(self) -> Objective:
        score = self.backend.parser.outputs.resolve_score(self.request.score)
        return Objective(self.text.continuations, score, self.session.noise)

    @property
    def target(self) -> Tokens:
        return self.text.continuations[0]

    @cached_property
    def target_pieces(self) -> tuple[str, ...]:
        return self.backend.parser.outputs.decode_pieces(self.target)

    @cached_property
    def parts(self) -> list[range]:
        """Each part's token indices. A non-additive score has one part, which includes the contrast's tokens."""
        if self.objective.is_additive:
            return split_target(self.target_pieces)
        return [range(sum(map(len, self.text.continuations)))]

    def score_unmasked(self) -> UnmaskedScores:
        return self.session.score_unmasked(self.text.prompt.tokens, self.objective)

    def compute_shape(self, features: Sequence[FeatureSpan]) -> Shape:
        shape = self.masking.compute_shape(self.text.prompt.tokens, features, tuple(map(len, self.text.continuations)))
        return replace(shape, continues_prompt=self.backend.parser.outputs.continues_prompt)

    def create_scorers(self, features: Sequence[FeatureSpan]) -> list[Scorer]:
        """Create a scorer for each sample of baseline tokens."""
        scorers = []
        for template in self.masking.build_templates(self.text.prompt.tokens, features):
            self.call.check()
            scorers.append(self.session.create_scorer(template, self.objective))
        return scorers
