"""Exports a checkpoint to a model directory, and checks the result against PyTorch."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from skerry.contract import Float64Array
from skerry.convert.adapter import load_adapter, merge_adapter
from skerry.convert.classifier import (
    compute_reference_logits,
    describe_classifier,
    insert_special_tokens,
    read_max_length,
)
from skerry.convert.graphs import write_graphs
from skerry.convert.pretrained import create_empty_model, load_config, load_model, tie_equal_head
from skerry.convert.progress import Progress, show_export_progress
from skerry.convert.resources import check_resources, count_weight_bytes
from skerry.convert.tokenizer import load_tokenizer
from skerry.convert.tracing import get_max_context
from skerry.engine import probe
from skerry.engine.factory import create_runner
from skerry.engine.walk import Nodes
from skerry.errors import ModelError
from skerry.models.config import get_family
from skerry.models.generation import read_generation
from skerry.models.manifest import TOKENIZER, WEIGHTS, Layout, open_model_directory, write_manifest
from skerry.models.memory import release_free_memory, trim_heap
from skerry.models.source import ModelSource
from skerry.models.staging import stage_directory
from skerry.models.weights import write_weights

_PROBE_TOKENS = 300
# After random tokens, a real model can have a position that amplifies rounding error. At one of Pythia's, PyTorch's
# result changes by about the tolerance if its input changes by one ulp. An export bug shows at many positions.
_MAX_OUTLIERS, _OUTLIER_TOLERANCE = 2, 10 * probe.TOLERANCE

_Reference = Callable[[Any, Nodes], list[float]]  # PyTorch's scores of one probe.


def export_checkpoint(source: ModelSource, destination: Path) -> None:
    """Export `source` as the model directory `destination`. Call it inside `writing(destination)`."""
    config = load_config(source)
    tokenizer = load_tokenizer(source, config)
    generation = read_generation(source)
    classifier = describe_classifier(source, config, tokenizer, generation) if source.is_classifier else None
    context_length = min(get_max_context(config), read_max_length(source) or get_max_context(config))
    empty_model = create_empty_model(config)
    check_resources(source.name, empty_model, destination)
    weight_files = source.base.fetch_weight_files()  # Last: offline, cached weights imply a complete download.
    check_resources(source.name, empty_model, destination)  # The download may have filled the disk.
    probes = probe.build_sequences(config.vocab_size, min(_PROBE_TOKENS, context_length))
    reference: _Reference = _compute_log_probs
    if classifier:
        probes, reference = insert_special_tokens(probes, classifier), partial(compute_reference_logits, classifier)

    with (
        stage_directory(destination) as directory,
        show_export_progress(source.name, count_weight_bytes(empty_model)) as progress,
    ):
        model = load_model(source, weight_files, empty_model, progress)
        layout, expected = _convert_model(source, model, probes, reference, directory, progress)
        del model
        release_free_memory()  # Free PyTorch's model before onnxruntime loads the export.

        progress.begin_stage("checking against PyTorch")
        tokenizer.save(str(directory / TOKENIZER))
        layout = replace(layout, context_tokens=context_length)
        write_manifest(directory, source.name, source.revision, layout, generation, classifier)
        with closing(create_runner(open_model_directory(directory), "cpu", torch.get_num_threads())) as runner:
            errors = probe.compute_errors(probe.compute_scores(runner, probes), expected)
        trim_heap()
        max_outliers = 0 if classifier else _MAX_OUTLIERS  # A classifier has only a few scores.
        if np.sum(errors > probe.TOLERANCE) > max_outliers or not errors.max() <= _OUTLIER_TOLERANCE:
            raise ModelError(f"the export of {source.name} does not match PyTorch: scores differ by {errors.max():.2g}")


def _convert_model(
    source: ModelSource, model: Any, probes: list[Nodes], reference: _Reference, directory: Path, progress: Progress
) -> tuple[Layout, Float64Array]:
    """Write the graphs and the weights. Return their layout, and PyTorch's scores of the probes."""
    if source.adapter:
        model = load_adapter(model, source.adapter)
    get_family(model.config.model_type).reduce_rounding_error(
        model
    )  # First, or PyTorch's own rounding would fail the check.
    expected = np.concatenate([reference(model, tokens) for tokens in progress.track_stage("running PyTorch", probes)])
    if source.adapter:
        model = merge_adapter(model)  # After the reference run, so that the check covers the merge.
    tie_equal_head(model)

    progress.begin_stage("tracing the graphs")
    layout, weights = write_graphs(model, directory)
    tensors = (
        weight.materialize().detach().numpy()
        for weight in progress.track_stage("writing the weights", weights.values())
    )
    write_weights(directory / WEIGHTS, {name: weight.shape for name, weight in weights.items()}, tensors)
    return layout, expected


@torch.no_grad()
def _compute_log_probs(model: Any, sequence: Nodes) -> list[float]:
    tokens = torch.from_numpy(sequence).long()
    logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return [float(row.log_softmax(0)[token]) for row, token in zip(logits, tokens[1:], strict=True)]
