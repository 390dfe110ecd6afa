"""`make bench-precision`: a whole model in int8, against the same model in float32."""

import argparse
import json
import tempfile
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

import corpus
import skerry
from footprint import profile_stages
from measure import format_mean_ci, print_environment, print_table, time_medians
from reference import Case, Reference
from retrieval_chats import get_traced_parts, score_top_sources
from skerry.convert.locate import locate_model
from skerry.models.manifest import BODY

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PRECISIONS = ("float32", "int8")
PROMPT_TOKENS, ANSWER_TOKENS = 12, 16
CHAT_COUNT, TIMED_CHAT_COUNT = 6, 3

_LOAD_AND_CALL = """
import os
os.environ["HF_ASSETS_CACHE"] = sys.argv[1]
import skerry
model = skerry.load(sys.argv[2], device="cpu", precision=sys.argv[3])
end_stage()
model.explain(**json.loads(sys.argv[4]))
end_stage()
"""


def stack_sides(effects: tuple[skerry.Feature, ...] | tuple[skerry.Pair, ...]) -> np.ndarray:
    return np.array([(effect.alone, effect.in_context) for effect in effects])


def measure_errors(name: str) -> list[object]:
    float_model, int8_model = (skerry.load(name, device="cpu", precision=precision) for precision in PRECISIONS)
    texts = [*corpus.read_lines("prose")[:14], *corpus.read_lines("code")[:3], *corpus.read_lines("languages")[:3]]
    effects, errors, pair_errors, is_pair_selected = [], [], [], []
    for text in texts:
        request = {"token_ids": corpus.encode_text(float_model, text)[:PROMPT_TOKENS], "granularity": "token"}
        expected = float_model.explain(**request, max_new_tokens=1, all_pairs=True)
        actual = int8_model.explain(**request, target_token_ids=expected.target_token_ids, all_pairs=True)
        effects.append(stack_sides(expected.features))
        errors.append(stack_sides(actual.features) - effects[-1])
        pair_errors.append(stack_sides(actual.all_pairs) - stack_sides(expected.all_pairs))
        is_pair_selected += [pair.features in {other.features for other in actual.pairs} for pair in expected.pairs]
    rms_values = [
        f"{np.sqrt(np.mean(np.square(np.concatenate(values)))):.3f}" for values in (effects, errors, pair_errors)
    ]
    max_error = np.abs(np.concatenate(errors)).max()
    selected = f"{sum(is_pair_selected)} of {len(is_pair_selected)}"
    return [name.split("/")[-1], *rms_values[:2], f"{max_error:.2f}", rms_values[2], selected]


def benchmark_errors(arguments: argparse.Namespace) -> None:
    header = ["", "effect, RMS", "error, RMS", "max error", "pair error, RMS", "pairs still selected"]
    print_table(header, [measure_errors(name) for name in ("gpt2", corpus.SMOL)])


def build_chat_requests(reference: Reference) -> list[corpus.Options]:
    """Return requests for the shortest chats, each with the float32 model's answer as its target."""

    def generate_answer(messages: list[dict[str, str]]) -> tuple[int, ...]:
        return reference.model.predict(messages=messages, max_new_tokens=ANSWER_TOKENS).continuation.token_ids

    shortest = map(corpus.parse_messages, islice(sorted(corpus.read_lines("answers"), key=len), CHAT_COUNT))
    requests = []
    for chat in shortest:
        answer = reference.get_or_compute(["answer", chat, ANSWER_TOKENS], partial(generate_answer, chat))
        requests.append({"messages": chat, "target_token_ids": answer})
    return requests


@cache
def load_both_precisions(name: str, directory: Path) -> tuple[list[skerry.Model], Reference]:
    models = [skerry.load(name, device="cpu", precision=precision) for precision in PRECISIONS]
    return models, Reference(models[0], directory)


def benchmark_sources(arguments: argparse.Namespace) -> None:
    models, reference = load_both_precisions(arguments.model, arguments.cache)
    rows = []
    for model in models:
        scores = []
        for request in build_chat_requests(reference):
            case = Case(reference.model, request)
            scores += score_top_sources(
                get_traced_parts(case, model.explain(**request, quick=True)), reference.compute_effects(case)
            )
        effect_ratios, relative_errors = zip(*scores, strict=True)
        rows.append(
            [model.info().precision, len(scores), format_mean_ci(effect_ratios), f"{np.median(relative_errors):.1%}"]
        )
    print_table(["", "parts", "top source's effect / max", "median error"], rows)


def benchmark_speed(arguments: argparse.Namespace) -> None:
    models, reference = load_both_precisions(arguments.model, arguments.cache)
    generation = {"text": "Once upon a", "max_new_tokens": 2 * ANSWER_TOKENS}
    assert [model.predict(**generation).finish_reason for model in models] == ["length", "length"]  # Also a warm-up.
    generation_times = time_medians(3, *(partial(model.predict, **generation) for model in models))
    times = {f"generating {2 * ANSWER_TOKENS} tokens": generation_times}
    for request in build_chat_requests(reference)[:TIMED_CHAT_COUNT]:
        length = len(Case(reference.model, request).prompt.tokens)
        label = f"`quick` on {length} tokens, with a target of {len(request['target_token_ids'])}"
        times[label] = time_medians(1, *(partial(model.explain, **request, quick=True) for model in models))
    rows = [
        [label, f"{float_s:.2f}", f"{int8_s:.2f}", f"{float_s / int8_s:.2f}"]
        for label, (float_s, int8_s) in times.items()
    ]
    print_table(["seconds", *PRECISIONS, "ratio"], rows)


def benchmark_memory(arguments: argparse.Namespace) -> None:
    directory = locate_model(arguments.model).paths[BODY].parent
    request = {
        "messages": corpus.parse_messages(min(corpus.read_lines("answers"), key=len)),
        "target": "It is",
        "quick": True,
    }
    rows = []
    with tempfile.TemporaryDirectory() as assets:  # An empty cache forces quantization.
        for name in ("float32", "int8, quantized in this load", "int8, cached"):
            load, call = profile_stages(_LOAD_AND_CALL, assets, directory, name.split(",")[0], json.dumps(request))
            rows.append([name, f"{load.peak / 1e9:.2f}", f"{call.allocated / 1e9:.2f}"])
    print_table(["GB, excluding mapped files", "peak while loading", "allocated after a `quick`"], rows)


def main() -> None:
    # The memory is measured first, in other processes, while this one holds no model.
    sections = {
        "memory": benchmark_memory,
        "errors": benchmark_errors,
        "sources": benchmark_sources,
        "speed": benchmark_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE, help="an exported chat model, for all sections but `errors`")
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--cache", type=Path, default=Path("build/references"), help="directory for exact scores")
    arguments = parser.parse_args()
    print_environment("skerry")
    for name in arguments.sections:
        sections[name](arguments)


if __name__ == "__main__":
    main()
