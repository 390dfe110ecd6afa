"""Derives int8 model directories from the exported graphs, a layer at a time and without PyTorch."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
from safetensors.numpy import save_file

from skerry.contract import Noise
from skerry.convert import calibration, quantize
from skerry.convert.node_builder import Tensors
from skerry.convert.rewrite import convert_embeddings_to_float16, rewrite_linear_layers
from skerry.convert.shortlist import rewrite_shortlist_head
from skerry.engine.factory import create_runner
from skerry.models.manifest import BODY, HEAD, TOKENIZER, WEIGHTS, ModelFiles, open_model_directory, write_manifest
from skerry.models.weights import map_weights

_Rewriter = Callable[[onnx.ModelProto, Tensors], Tensors]  # Modifies a graph, and returns the tensors that it binds.


def derive_screen(files: ModelFiles, threads: int, directory: Path) -> None:
    """Write the int8 model that runs the screen's sketches to `directory`."""
    build_nodes = partial(quantize.quantize_fast, calibration.collect_activations(files, threads))
    _write_model(
        files, directory, {BODY: partial(rewrite_linear_layers, build_nodes=build_nodes), HEAD: rewrite_shortlist_head}
    )


def derive_int8(files: ModelFiles, threads: int, directory: Path) -> Noise:
    """Write the model for `precision="int8"` to `directory`. Return its error, or raise if that is too large."""
    build_nodes = partial(quantize.quantize_accurate, calibration.collect_activations(files, threads))
    _write_model(files, directory, dict.fromkeys((BODY, HEAD), partial(rewrite_linear_layers, build_nodes=build_nodes)))
    with closing(create_runner(open_model_directory(directory), "cpu", threads)) as quantized:
        return calibration.measure_error(files, quantized, threads)


def _write_model(files: ModelFiles, directory: Path, rewriters: Mapping[str, _Rewriter]) -> None:
    bound = {}
    if files.classifier:  # Its head is small, and no later layer averages its errors out.
        head_weights = files.layout.weights[HEAD]
        rewriters = {**rewriters, HEAD: lambda model, tensors: {name: tensors[name] for name in head_weights}}
    for name, rewriter in rewriters.items():
        model, tensors = onnx.load(files.paths[name], load_external_data=False), map_weights(files.paths[WEIGHTS])
        convert_embeddings_to_float16(model, tensors)
        bound[name] = rewriter(model, tensors)
        (directory / name).write_bytes(model.SerializeToString())
    save_file(bound[BODY] | bound[HEAD], directory / WEIGHTS)
    shutil.copyfile(files.paths[TOKENIZER], directory / TOKENIZER)
    layout = replace(files.layout, weights={name: sorted(tensors) for name, tensors in bound.items()})
    write_manifest(directory, files.name, files.revision, layout, classifier=files.classifier)
