"""Regenerates the weightless graphs in models/graphs. Run it with `make graphs`."""

import sys
from pathlib import Path

from transformers import GPT2Config

from skerry.convert.graphs import write_graphs
from skerry.convert.pretrained import create_empty_model
from skerry.models.manifest import write_json
from skerry.models.shipped import SHIPPED_MANIFEST, ShippedGraph, get_graph_config

SIZES = {  # Layer count and head count. The head size is always 64.
    "distilgpt2": (6, 12),
    "gpt2": (12, 12),
    "gpt2-medium": (24, 16),
    "gpt2-large": (36, 20),
    "gpt2-xl": (48, 25),
}


def regenerate_graphs(name: str) -> None:
    layer_count, head_count = SIZES[name]
    config = GPT2Config(n_layer=layer_count, n_head=head_count, n_embd=64 * head_count)
    directory = Path(__file__).parent / "graphs" / name
    directory.mkdir(parents=True, exist_ok=True)
    layout, _ = write_graphs(create_empty_model(config), directory)
    write_json(directory / SHIPPED_MANIFEST, ShippedGraph(get_graph_config(config.to_dict()), layout))


if __name__ == "__main__":
    for size in sys.argv[1:] or SIZES:
        regenerate_graphs(size)
