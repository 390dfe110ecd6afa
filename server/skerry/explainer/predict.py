"""The Predict call. One forward pass both resolves the text and scores it."""

from dataclasses import replace
from functools import partial

from skerry.call import Call
from skerry.contract import Query, RunQueries
from skerry.errors import check_limit
from skerry.explainer.admit import count_decode_steps
from skerry.explainer.backend import Backend
from skerry.explainer.parse import ParsedRequest
from skerry.explainer.resolve import build_disambiguation_queries, resolve_text
from skerry.requests import PredictRequest
from skerry.results import Prediction
from skerry.scheduling.resources import ResourceRequest
from skerry.text.features import Splitter


def predict(backend: Backend, request: PredictRequest, call: Call) -> Prediction:
    parsed = backend.parser.parse_predict(request, call)
    resources = _request_resources(backend, request, parsed)
    with backend.queue.admit(call, resources) as job:
        run_queries: RunQueries = backend.model.open_session(job).run_queries
        if not resources.kv_bytes and resources.is_short and backend.runner.is_batch_invariant:
            run_queries = partial(job.run_merged, backend.model.run_merged_queries, positions=resources.positions)
        text = resolve_text(parsed, run_queries, partial(_build_queries, request))
    call.masks = 1
    return Prediction(
        text=text.prompt.text,
        candidates=tuple(map(backend.describe_candidate, text.result.likeliest[: request.max_candidates])),
        targets=tuple(backend.describe_candidate(text.result.continuations[tokens]) for tokens in text.continuations),
        continuation=backend.describe_candidate(text.answer.scored, numbered=False) if text.answer else None,
        finish_reason=text.answer.finish_reason if text.answer else None,
        usage=backend.get_usage(call),
        head=backend.info.head,
    )


def _request_resources(backend: Backend, request: PredictRequest, parsed: ParsedRequest) -> ResourceRequest:
    queries, limit = _build_queries(request, parsed), backend.info.position_limit
    length = max(len(query.prompt) for query in queries) + parsed.max_suffix_length
    backend.parser.limits.check_masked_context(length)
    prompt_positions, positions = sum(len(query.prompt) for query in queries), _count_positions(queries)
    check_limit(parsed.prompt.field, "WORK_LIMIT", prompt_positions, limit, "positions", "shorten the prompt")
    check_limit("targets", "WORK_LIMIT", positions, limit, "positions", "send fewer targets a call")
    if parsed.restorable_space:
        positions += _count_positions(_build_queries(request, parsed.restore_space()))
    n_steps = count_decode_steps(backend, parsed, length)
    positions += n_steps + parsed.generator.max_extra_tokens if parsed.generator else 0
    resources = ResourceRequest(positions, length, n_steps, request.max_candidates + len(queries[-1].continuations))
    is_one_pass = resources.is_short and not parsed.generator  # It then keeps no KV cache.
    return resources if is_one_pass else resources._replace(kv_bytes=backend.model.estimate_kv_bytes(length))


def _build_queries(request: PredictRequest, parsed: ParsedRequest) -> list[Query]:
    """Spaces are resolved on the unmasked prompt, and the last query has the masked one."""
    tokens, choices = parsed.prompt.tokens, [tokens for each in parsed.continuations for tokens in each.choices]
    query = Query(tokens, choices, max(request.max_candidates, 1))
    if not request.masked:
        return [query]
    (template,) = parsed.masking.build_templates(tokens, Splitter(parsed.prompt).select_spans(request.masked, "masked"))
    unmasked = build_disambiguation_queries(replace(parsed, generator=None))
    return [*unmasked, query._replace(prompt=template.mask_all_features())]


def _count_positions(queries: list[Query]) -> int:
    return sum(len(query.prompt) + sum(len(tokens) - 1 for tokens in query.continuations) for query in queries)
