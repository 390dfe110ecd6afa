"""Runs a model on short texts, to collect activations before int8 quantization and to measure its error after."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from skerry.contract import Float64Array, Noise, Objective, Query, Tokens
from skerry.convert.quantize import Activations
from skerry.convert.rewrite import convert_weights_to_inputs, find_linear_layers
from skerry.engine.evaluation import Evaluation, InlineExecutor
from skerry.engine.factory import AnyRunner, create_model, create_runner
from skerry.engine.packing import pack_inputs
from skerry.engine.runtime import DecoderRunner, EncoderRunner, Float32Array
from skerry.errors import ModelError
from skerry.models.manifest import BODY, HEAD, TOKENIZER, WEIGHTS, ModelFiles
from skerry.models.weights import map_weights
from skerry.text.tokenizer import Tokenizer

_CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
_VALIDATION_TEXT = Path(__file__).with_name("comparison.txt")
_MAX_TOKENS = 48  # Per line.
_MASKED_INDEX = 3  # The index of the token that the comparison masks.
_MAX_ERROR = 0.5  # The RMS error of a log-probability, or of an effect, above which a model is rejected.
_MAX_RELATIVE_ERROR = 0.25  # The same for a `score` head, in standard deviations of its output.


def collect_activations(files: ModelFiles, threads: int) -> dict[str, Activations]:
    """Return each linear layer's input activations on the calibration text, both unmasked and mostly masked."""
    graphs = _load_graphs(files)
    names = list(dict.fromkeys(layer.input for layer in find_linear_layers(graphs[BODY])))
    graphs[BODY].graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    runner = _create_mapped_runner(files, graphs, threads)
    run = _create_forward_function(runner)
    lines, baseline_token = _encode_lines(files, _CALIBRATION_TEXT)

    rows: dict[str, list[Float32Array]] = {name: [] for name in ["hidden", *names]}
    for line_index, tokens in enumerate(lines):
        masked = [token if (index + line_index) % 7 == 0 else baseline_token for index, token in enumerate(tokens[:20])]
        if isinstance(runner, EncoderRunner):
            masked = [tokens[0], *masked[1:], tokens[-1]]  # Its special tokens stay.
        for sequence in (tokens, masked):
            for name, output in zip(rows, run(sequence), strict=True):
                rows[name].append(output.reshape(-1, output.shape[-1]).copy())  # A view would keep its run's memory.
    return {name: _create_sample(rows.pop(name), isinstance(runner, EncoderRunner)) for name in list(rows)}


def measure_error(files: ModelFiles, quantized: AnyRunner, threads: int) -> Noise:
    """Measure the error of `quantized` against the float32 model in `files`, on held-out text.

    Raises:
        ModelError: The error exceeds the tolerance.
    """
    lines, baseline_token = _encode_lines(files, _VALIDATION_TEXT)
    inputs = [*lines, *((*line[:_MASKED_INDEX], baseline_token, *line[_MASKED_INDEX + 1 :]) for line in lines)]
    expected = _compute_scores(_create_mapped_runner(files, _load_graphs(files), threads), inputs)
    errors = _compute_scores(quantized, inputs) - expected
    if files.classifier and files.classifier.head == "score":
        # Such outputs have no fixed scale, so each is measured against its own standard deviation.
        errors[0] = errors[1]  # Their log-odds are their logits, and lose precision if computed from a probability.
        deviations = expected[1].reshape(len(inputs), -1).std(axis=0)
        relative_errors = errors[1].reshape(len(inputs), -1) / np.maximum(deviations, np.finfo(np.float32).tiny)
        _check_error(files.name, relative_errors, _MAX_RELATIVE_ERROR, " standard deviations of the output")
    else:
        _check_error(files.name, errors[0], _MAX_ERROR)
    return Noise(*map(_compute_effect_rms, errors))


def _check_error(model_name: str, errors: Float64Array, max_error: float, unit: str = "") -> None:
    """Raise `ModelError` if the RMS error of the scores or of the effects exceeds `max_error`, or is NaN."""
    error = np.maximum(np.sqrt(np.mean(np.square(errors))), _compute_effect_rms(errors))
    if not error <= max_error:
        raise ModelError(f"{model_name}: int8 RMS error {error:.2g} exceeds {max_error}{unit}; use precision='float32'")


def _compute_effect_rms(errors: Float64Array) -> float:
    """Return the RMS error of the effects. The unmasked inputs' `errors` come first, and then the masked inputs'."""
    unmasked, masked = np.split(errors, 2)
    return float(np.sqrt(np.mean(np.square(unmasked - masked))))


def _create_forward_function(runner: AnyRunner) -> Callable[[Sequence[int]], list[Float32Array]]:
    """Return a function that runs one input, and returns all of the body's outputs."""
    if isinstance(runner, EncoderRunner):
        return lambda tokens: runner.run_body(pack_inputs([np.array(tokens, np.int32)], runner.classifier))
    evaluation = Evaluation(runner)
    return lambda tokens: next(evaluation.run_steps(evaluation.add_path(tokens)[1:])).outputs


def _create_sample(runs: list[Float32Array], is_encoder: bool) -> Activations:
    if is_encoder:  # Its outlier channels are at separators and punctuation, at any position.
        return Activations(np.concatenate(runs), np.concatenate(runs))
    return Activations(np.array([rows[0] for rows in runs]), np.concatenate([rows[1:] for rows in runs]))


def _compute_scores(runner: AnyRunner, inputs: list[Tokens]) -> Float64Array:
    if isinstance(runner, DecoderRunner) and runner.classifier is None:
        return _compute_token_scores(runner, inputs)
    labels = [(label,) for label in range(runner.vocab_size)]
    results = (
        create_model(runner).open_session(InlineExecutor()).run_queries([Query(tokens, labels) for tokens in inputs])
    )
    log_probs, logits = np.array([scores[1:] for result in results for scores in result.continuations.values()]).T
    # The log-odds replace the log-probabilities, which are flat for a confident label.
    return np.array([Objective(labels[:1], "log_odds").select_scores(log_probs, logits), logits])


def _compute_token_scores(runner: DecoderRunner, inputs: list[Tokens]) -> Float64Array:
    """Return a row of log-probabilities and a row of logits, for the tokens after the masked one."""
    evaluation = Evaluation(runner)
    nodes = np.concatenate([evaluation.add_path(tokens[:-1])[_MASKED_INDEX + 1 :] for tokens in inputs])
    scores = evaluation.compute_scores(nodes, [token for tokens in inputs for token in tokens[_MASKED_INDEX + 1 :]])
    return np.array([scores.log_probs, scores.logits])


def _encode_lines(files: ModelFiles, path: Path) -> tuple[list[Tokens], int]:
    """Return the tokens of each line of `path`, and the baseline token."""
    tokenizer, max_tokens = Tokenizer(files.paths[TOKENIZER]), min(_MAX_TOKENS, files.layout.context_tokens)
    prefix, suffix = tokenizer.frames[1] if files.classifier else (tokenizer.start_tokens, ())
    encoded = (prefix + tokenizer.encode_text(line, False)[0] for line in path.read_text("utf-8").splitlines())
    lines = [tokens[: max_tokens - len(suffix)] + suffix for tokens in encoded]
    return lines, tokenizer.encode_continuation(" _", False)[-1]


def _load_graphs(files: ModelFiles) -> dict[str, onnx.ModelProto]:
    return {name: onnx.load(files.paths[name], load_external_data=False) for name in (BODY, HEAD)}


def _create_mapped_runner(files: ModelFiles, graphs: dict[str, onnx.ModelProto], threads: int) -> AnyRunner:
    """Create a float32 runner whose weights are memory-mapped inputs. It is slower, and allocates no weights."""
    weights = map_weights(files.paths[WEIGHTS])
    weight_inputs = {
        name: {tensor: weights[tensor] for tensor in convert_weights_to_inputs(graph)} for name, graph in graphs.items()
    }
    unbound = replace(files, layout=replace(files.layout, weights={name: [] for name in graphs}))
    serialised = {name: graph.SerializeToString() for name, graph in graphs.items()}
    return create_runner(unbound, "cpu", threads, serialised, weight_inputs)
