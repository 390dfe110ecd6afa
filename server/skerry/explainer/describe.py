"""The describe stage: builds an `Explanation` from what is known so far."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from skerry.contract import UnmaskedScores
from skerry.explainer.choose import Trace
from skerry.explainer.context import ExplainContext
from skerry.explainer.score import Findings
from skerry.method import sources
from skerry.method.noise import filter_noisy_pairs
from skerry.method.sources import Table
from skerry.results import Explanation, Feature, Interactions, Part, Source, SourcePair
from skerry.text import features
from skerry.text.offsets import compute_offsets


def build_result(context: ExplainContext, trace: Trace | None = None, findings: Findings | None = None) -> Explanation:
    """Without a trace or findings the result has only the target, for which the prompt may have to run."""
    backend, request, objective = context.backend, context.request, context.objective
    prompt, answer, outputs = context.text.prompt, context.text.answer, backend.parser.outputs
    known = findings or trace
    unmasked = known.unmasked if known else context.score_unmasked()
    (full_score,) = objective.compute_values(unmasked.scores[None]).tolist()
    (log_probs,) = objective.sum_continuations(unmasked.log_probs[None]).tolist()
    interactions = findings.interactions if findings else Interactions(prompt.text, (), 0, (), (), (), full_score, None)

    empty: Table = [{} for _ in context.parts]
    estimates, exact = trace.table if trace else empty, findings.table if findings else empty
    scan = sources.sum_effects(estimates)
    indices = sorted(scan.keys() | sources.sum_effects(exact).keys())
    units = dict(
        zip(indices, features.describe_features(prompt, [context.units[unit] for unit in indices]), strict=True)
    )
    if trace and trace.is_exact:
        exact = [traced | known for traced, known in zip(estimates, exact, strict=True)]
    target, contrast = [*objective.continuations, ()][:2]
    return Explanation(
        **vars(interactions),
        target=outputs.decode(target),
        target_token_ids=target,
        target_tokens=context.target_pieces,
        contrast=outputs.decode(contrast),
        contrast_token_ids=contrast,
        finish_reason=answer.finish_reason if answer else None,
        granularity=request.resolved_granularity,
        score=objective.score,
        offset_unit=request.offset_unit,
        screened=bool(findings and findings.screened),
        capped=bool(findings and findings.capped),
        focused=bool(trace and not request.quick),
        scan=tuple(features.describe_scanned(units[index], total) for index, total in scan.items()),
        parts=tuple(_build_parts(context, unmasked, units, estimates, exact)) if known else (),
        turns=features.describe_turns(prompt),
        all_pairs=findings.all_pairs if findings else (),
        baseline=context.masking.baseline,
        delete=request.delete,
        target_log_prob=log_probs[0],
        contrast_log_prob=log_probs[1] if contrast else None,
        likeliest=backend.describe_candidate(unmasked.likeliest),
        usage=backend.get_usage(context.call),
        head=backend.info.head,
    )


def _build_parts(
    context: ExplainContext, unmasked: UnmaskedScores, units: Mapping[int, Feature], estimates: Table, exact: Table
) -> Iterator[Part]:
    """Yield each part with its sources and pairs. An exact value overrides an estimate."""
    pieces = context.target_pieces
    offsets = compute_offsets("".join(pieces), context.request.offset_unit)
    edges = [offsets[edge] for edge in accumulate(map(len, pieces), initial=0)]
    measured = [estimated | known for estimated, known in zip(estimates, exact, strict=True)]
    denoised = [
        filter_noisy_pairs(effects, context.objective, unmasked.scores[tokens.start : tokens.stop])
        for tokens, effects in zip(context.parts, measured, strict=True)
    ]
    repeats = sources.find_repeat_pairs(denoised, {index: unit.text.strip() for index, unit in units.items()})
    for tokens, effects, significant, known in zip(context.parts, measured, denoised, exact, strict=True):
        start, end = tokens.start, min(tokens.stop, len(pieces))
        # Every part lists the pairs of repeated text, however small, so that their sum over any parts is complete.
        required = {pair: effects[pair] for pair in repeats if pair in effects}
        selected = sources.select_pairs(significant | required, list(required))
        listed = sources.select_sources(effects, selected)
        spans = [(units[index].start, units[index].end, units[index].message) for index in listed]
        part_sources = [Source(*span, effects[i,], (i,) in known) for span, i in zip(spans, listed, strict=True)]
        pairs = [SourcePair(tuple(sorted(map(listed.index, pair))), effects[pair], pair in known) for pair in selected]
        log_prob = float(unmasked.log_probs[start:end].sum())
        yield Part("".join(pieces[start:end]), edges[start], edges[end], log_prob, tuple(part_sources), tuple(pairs))
