"""Runs a batch job's rows on Ray Data, with one loaded model per actor."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any
from unittest.mock import patch

import msgspec

from skerry.batch.dataset import Row
from skerry.batch.output import Fingerprint
from skerry.batch.worker import JobConfig, Worker
from skerry.errors import SkerryError, Unavailable, make_field_error
from skerry.models.checkpoint import find_local_directory

_WINDOW_ROWS = 20_000  # Rows in the driver's memory at once.
_BLOCK_ROWS = 4  # Rows per task, which run again if their actor dies.


class _Actor:
    def __init__(self, config: JobConfig, fingerprint: Fingerprint) -> None:
        self._worker = Worker(config, fingerprint)

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        return {"line": self._worker.explain_row(*msgspec.json.decode(item["row"], type=tuple[int, Row]))}


def plan_actor_resources(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """Return an actor's settings and its Ray resources. Ray exposes every GPU to an actor that reserves none."""
    threads = settings.get("threads", 1)
    if settings.get("device") == "cuda":
        return settings | {"threads": threads}, {"CPU": threads, "GPU": 1}
    return settings | {"threads": threads, "device": "cpu"}, {"CPU": threads}


def run_on_ray(
    address: str, actors: int | None, config: JobConfig, fingerprint: Fingerprint, rows: Iterator[tuple[int, Row]]
) -> Iterator[bytes]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray's ports on loopback.
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise make_field_error("ray", "needs Skerry's ray extra: pip install '.[ray]'") from error
    try:
        # A new instance's API server probes cloud metadata addresses even with usage reporting off, and no option
        # stops it. Nothing here needs that server.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise Unavailable(f"cannot reach Ray at {address}: {error}") from error

    try:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        model = str(find_local_directory(config.model) or config.model)
        settings, resources = plan_actor_resources(config.settings)
        config = replace(config, model=model, settings=settings)
        capacity = min(int(ray.cluster_resources().get(name, 0) // amount) for name, amount in resources.items())
        max_actors = capacity if actors is None else actors
        if min(max_actors, capacity) < 1:
            raise make_field_error(
                "actors", f"must be at least 1, and the cluster has capacity for {capacity} with {resources} each"
            )

        while window := [{"row": msgspec.json.encode(row)} for row in islice(rows, _WINDOW_ROWS)]:
            block_count = -(-len(window) // _BLOCK_ROWS)
            dataset = ray.data.from_items(window, override_num_blocks=block_count).map(
                _Actor,
                fn_constructor_args=(config, fingerprint),
                compute=ray.data.ActorPoolStrategy(
                    min_size=min(max_actors, capacity, block_count), max_size=max_actors
                ),
                num_cpus=resources["CPU"],
                num_gpus=resources.get("GPU", 0),
            )
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from batch["line"].to_pylist()
    except ray.exceptions.RayError as error:
        raise SkerryError(f"Ray could not finish the job: {error}") from error
    finally:
        ray.shutdown()
