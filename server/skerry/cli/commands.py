"""The implementation of each subcommand. Heavy imports are local, so that a command loads only what it needs."""

import gc
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import skerry
from skerry.batch.reader import InputOptions
from skerry.call import Partial
from skerry.cli.flags import read_flags
from skerry.cli.progress import ProgressBar, open_progress_bar
from skerry.errors import InvalidRequest, make_field_error
from skerry.install import require_core
from skerry.model import Model
from skerry.options import parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation
from skerry.rpc.credentials import read_key
from skerry.serving.config import ServerConfig
from skerry.settings import Settings
from skerry.view import terminal
from skerry.view.text import escape_unprintable


def run_serve(arguments: Namespace) -> None:
    _run_server("skerry serve", read_flags(arguments, ServerConfig, use_environment=True))


def run_playground(arguments: Namespace) -> None:
    defaults = {"port": 0, "http_port": 0, "drain_timeout_s": 0}  # Free ports, and Ctrl+C waits for no call.
    settings = defaults | read_flags(arguments, ServerConfig, use_environment=True)
    _run_server("skerry playground", settings, _open_in_browser)


def _run_server(command: str, settings: dict[str, Any], on_url: Callable[[str], object] | None = None) -> None:
    require_core(command)
    import asyncio

    from skerry.cli import server

    config = parse_options(ServerConfig, settings)
    asyncio.run(server.serve(config, read_key(os.environ.get("SKERRY_API_KEY"), config.api_key_file), on_url))


def _open_in_browser(url: str) -> None:
    import threading
    import webbrowser

    print(f"The playground is at {url}/ until you press Ctrl+C.", flush=True)
    threading.Thread(target=webbrowser.open, args=[f"{url}/"], daemon=True).start()  # It may block.


def run_explain(arguments: Namespace) -> None:
    options = _read_request_options(arguments, ExplainRequest)
    picture_paths = {kind: Path(name) for kind in ("html", "svg") if (name := getattr(arguments, kind))}
    for kind, path in picture_paths.items():
        if path.is_dir() or not path.parent.is_dir():
            raise make_field_error(kind, f"cannot write a file at {path}")
    with _open_model(arguments) as model, open_progress_bar("positions") as bar:
        is_target_generated = options.keys().isdisjoint({"target", "target_token_ids"})
        on_partial = _create_answer_printer(bar) if bar and is_target_generated else None
        explain = partial(model.explain, timeout=arguments.timeout, progress=bar, partial=on_partial)
        explanation = _explain_for_html(explain, options) if arguments.html else explain(**options)
    if picture_paths:
        from skerry.models.disk import report_full_disk
        from skerry.view import page, svg

        for kind, path in picture_paths.items():
            with report_full_disk(path, "Free disk space there, and try again"):
                path.write_text({"html": page.to_html, "svg": svg.to_svg}[kind](explanation), "utf-8")
    print(
        explanation.to_json() if arguments.json else terminal.render_explanation(explanation, *terminal.probe_stdout())
    )


def _create_answer_printer(bar: ProgressBar) -> Partial:
    """Return a `partial` callback that prints the generated answer from the first partial result."""
    is_printed = False

    def print_answer(result: Explanation) -> None:
        nonlocal is_printed
        if not is_printed and result.head is None:  # A classifier generates no answer.
            bar.print_above(terminal.render_answer(result))
        is_printed = True

    return print_answer


def _explain_for_html(explain: Callable[..., Explanation], options: dict[str, Any]) -> Explanation:
    """Explain with `levels` and `all_pairs`, which the HTML page displays, or without them if they are rejected."""
    try:
        return explain(**options | {"levels": True, "all_pairs": True})
    except InvalidRequest as error:
        if error.field != "levels":
            raise
    return explain(**options)


def run_predict(arguments: Namespace) -> None:
    options = _read_request_options(arguments, PredictRequest)
    with _open_model(arguments) as model:
        prediction = model.predict(**options, timeout=arguments.timeout)
    print(json.dumps(asdict(prediction)) if arguments.json else terminal.render_prediction(prediction))


def run_export(arguments: Namespace) -> None:
    require_core("skerry export")
    from skerry.convert.locate import export_model

    directory = Path(arguments.directory or arguments.output)
    export_model(arguments.model, directory)
    print(f"Exported to {directory}; it matches PyTorch.")


def run_batch(arguments: Namespace) -> int:
    require_core("skerry batch")
    from skerry.batch import cluster, job, worker
    from skerry.batch.dataset import Dataset
    from skerry.batch.input_file import open_input_file
    from skerry.convert.locate import locate_model

    if arguments.actors is not None and not arguments.ray:
        raise make_field_error("actors", "needs --ray")
    runner = partial(cluster.run_on_ray, arguments.ray, arguments.actors) if arguments.ray else job.run_in_process
    config = worker.JobConfig(
        arguments.model, _read_settings(arguments), _read_request_options(arguments, ExplainRequest)
    )
    output_path = Path(arguments.output)
    flags = parse_options(InputOptions, read_flags(arguments, InputOptions))
    with open_input_file(arguments.input, flags.encoding) as input_file:
        dataset = Dataset(input_file, flags, lambda: locate_model(config.model).classifier is not None)
        dataset.log_summary()
        with open_progress_bar("rows", show_in_logs=True) as progress:
            summary = job.run_job(dataset, output_path, config, runner, progress)
    error_suffix = f", {summary.error_count} of them errors" if summary.error_count else ""
    print(f"{summary.row_count} rows in {output_path}{error_suffix}", file=sys.stderr)
    if not summary.error_count:
        return 0
    failure, count = summary.get_most_frequent_error()
    message = escape_unprintable(failure.message)
    print(f"Most frequent error (count {count}, first in line {failure.line}): {message}", file=sys.stderr)
    return 3


def _read_request_options(arguments: Namespace, declaration: type) -> dict[str, Any]:
    options = read_flags(arguments, declaration)
    parse_options(declaration, options)  # Validate before the model loads.
    return options


def _read_settings(arguments: Namespace) -> dict[str, Any]:
    settings = read_flags(arguments, Settings)
    settings.pop("max_positions", None)  # The flag sets the request option of that name.
    return settings


def _open_model(arguments: Namespace) -> Model:
    settings = _read_settings(arguments)
    tls = {name: getattr(arguments, name) for name in ("tls", "tls_ca", "tls_cert", "tls_key")}
    if not arguments.server:
        if any(tls.values()) or arguments.api_key_file:
            raise make_field_error("server", "the TLS and key flags need --server")
        return _import_function("load")(arguments.model, **settings)
    for name in settings:
        raise make_field_error(name, "is a server setting, and cannot be combined with --server")
    environment_key = None if arguments.api_key_file else os.environ.get("SKERRY_API_KEY") or None
    api_key = read_key(environment_key, arguments.api_key_file)
    return _import_function("connect")(arguments.server, api_key, **tls)


def _import_function(name: str) -> Callable[..., Model]:
    """Import `skerry.<name>` and freeze the GC: modules stay alive, so no collection need scan them, even at exit."""
    gc.disable()
    try:
        function: Callable[..., Model] = getattr(skerry, name)
    finally:
        gc.freeze()
        gc.enable()
    return function
