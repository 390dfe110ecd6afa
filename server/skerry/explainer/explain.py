"""The Explain call: parse, admit, resolve, choose features, score, describe."""

from skerry.call import Call
from skerry.explainer.admit import request_resources
from skerry.explainer.advice import add_advice
from skerry.explainer.backend import Backend
from skerry.explainer.choose import choose_features
from skerry.explainer.context import ExplainContext
from skerry.explainer.describe import build_result
from skerry.explainer.resolve import resolve_explain
from skerry.explainer.score import score_features
from skerry.requests import ExplainRequest
from skerry.results import Explanation


def explain(backend: Backend, request: ExplainRequest, call: Call) -> Explanation:
    parsed = backend.parser.parse_explain(request, call)
    units = parsed.split_units(request)
    with add_advice(backend, request, parsed, units):
        resources = request_resources(backend, request, parsed, units)

    with backend.queue.admit(call, resources) as job:
        session = backend.model.open_session(job, keeps_states=True, cache_scope=request.cache_scope)
        text = resolve_explain(parsed, session.run_queries)
        context = ExplainContext(backend, request, text, units, parsed.masking, session, call)
        if call.partial:
            job.run_callback(call.partial, build_result(context))

        with add_advice(backend, request, parsed, units):
            chosen, plan, positions, trace = choose_features(context)
        job.set_position_bound(positions)
        if call.partial and trace:
            job.run_callback(call.partial, build_result(context, trace))
        findings = score_features(context, chosen, plan) if plan else None

    result = build_result(context, trace, findings)
    if call.partial and not trace:
        call.partial(result)  # Only now does it have parts.
    if call.progress:
        call.progress(positions, positions)
    return result
