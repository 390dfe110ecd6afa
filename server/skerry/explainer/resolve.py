"""The resolve stage: the model decides ambiguous spaces, and produces a missing target."""

from collections.abc import Callable
from typing import NamedTuple

from skerry.contract import Query, QueryResult, RunQueries, Tokens
from skerry.errors import make_field_error
from skerry.explainer.generate import Answer
from skerry.explainer.parse import ParsedRequest
from skerry.text.prompt import Prompt


class ResolvedText(NamedTuple):
    """A request's text as it is scored."""

    prompt: Prompt
    continuations: list[Tokens]  # The targets, then any contrast.
    answer: Answer | None  # The model's own.
    result: QueryResult  # Of the last query.
    overhead_positions: int  # An upper bound on the positions that ran for discarded text.


def build_disambiguation_queries(parsed: ParsedRequest) -> list[Query]:
    """Return the queries that resolve ambiguous spaces or a missing target, if any."""
    variants = [tokens for each in parsed.continuations if len(each.choices) > 1 for tokens in each.choices]
    if variants or parsed.restorable_space or parsed.generator:
        return [Query(parsed.prompt.tokens, variants, top_count=1)]
    return []


def resolve_text(
    parsed: ParsedRequest, run_queries: RunQueries, build_queries: Callable[[ParsedRequest], list[Query]]
) -> ResolvedText:
    """Resolve a request's text. The first query must cover the ambiguities, and an answer continues the last one."""
    queries = build_queries(parsed)
    results = run_queries(queries) if queries else [QueryResult({}, [])]
    if parsed.restorable_space and results[0].likeliest[0].tokens == parsed.restorable_space:
        return resolve_text(parsed.restore_space(), run_queries, build_queries)

    def select_most_probable(choices: tuple[Tokens, ...]) -> Tokens:
        return max(choices, key=lambda tokens: results[0].continuations[tokens].log_prob if len(choices) > 1 else 0)

    generator = parsed.generator
    answer = generator.generate(run_queries, queries[-1].prompt, results[-1].likeliest[0]) if generator else None
    continuations = [select_most_probable(each.choices) for each in parsed.continuations]
    overhead = parsed.overhead_positions + (answer.dropped_positions if answer else 0)
    return ResolvedText(parsed.prompt, continuations, answer, results[-1], overhead)


def resolve_explain(parsed: ParsedRequest, run_queries: RunQueries) -> ResolvedText:
    """Resolve an Explain call's text. A generated answer becomes the target."""
    text = resolve_text(parsed, run_queries, build_disambiguation_queries)
    if text.answer:
        if parsed.has_prefill and text.answer.is_end_token:
            problem = "the model ends the last message where it stands, so there is no answer to explain"
            end_token = f"target_token_ids={list(text.answer.scored.tokens)} for the end token"
            advice = f"set target_message=-1 to explain that message, or {end_token}, without max_new_tokens or stop"
            raise make_field_error("messages", f"{problem}; {advice}")
        text.continuations.insert(0, text.answer.scored.tokens)
    target, *contrast = text.continuations
    if contrast == [target]:
        raise make_field_error("contrast", "is the same as the target, which by default is the model's own answer")
    return text
