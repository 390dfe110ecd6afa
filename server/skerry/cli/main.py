"""Parses the command line, runs a command, and turns errors into messages."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from skerry.batch.reader import InputOptions
from skerry.cli import commands
from skerry.cli.flags import add_flags
from skerry.errors import InvalidRequest, SkerryError
from skerry.requests import ExplainRequest, PredictRequest
from skerry.serving.config import ServerConfig
from skerry.settings import DEFAULT_MODEL, Settings
from skerry.view.text import escape_unprintable


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 2 for a bad request or setting, and 1 for any other failure."""
    arguments = _build_parser().parse_args(argv)
    log = logging.getLogger("skerry")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that clean-up runs.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SkerryError, OSError) as error:
        print("skerry:", *map(escape_unprintable, str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, InvalidRequest) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "skerry", description="Which words, taken together, made a model predict the next."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, description: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=description, description=description, allow_abbrev=False)
        subparser.set_defaults(run=getattr(commands, f"run_{name}"))
        return subparser

    serve = add_command("serve", "run the server; each flag is also a SKERRY_* variable")
    add_flags(serve, ServerConfig)
    playground = add_command("playground", "start a server on free ports, and open its playground in a browser")
    add_flags(playground, ServerConfig, skip=["port", "drain_delay_s", "drain_timeout_s"])

    explain = add_command("explain", "explain the next token or a target after a prompt, or a classifier's label")
    _add_request_flags(explain, ExplainRequest)
    explain.add_argument(
        "--html", metavar="FILE", help="also write an interactive page; with --levels and --all-pairs if they fit"
    )
    explain.add_argument("--svg", metavar="FILE", help="also write a static SVG image")
    _add_request_flags(
        add_command("predict", "list the likeliest next tokens, or a classifier's labels"), PredictRequest
    )

    export = add_command("export", "convert a checkpoint to a model directory (needs the export extra)")
    export.add_argument("model", help="an alias, a hub id or a directory with a safetensors checkpoint")
    destination = export.add_mutually_exclusive_group(required=True)
    destination.add_argument("directory", nargs="?", help="the model directory to create")
    destination.add_argument("--output", "-o", metavar="DIRECTORY", help="the same, as a flag")

    batch = add_command("batch", "explain every prompt of a file; flags are defaults for its rows")
    batch.add_argument("input", help="a table, JSON, a workbook, Parquet or one prompt per line; - is standard input")
    batch.add_argument("--output", "-o", required=True, help="the JSON Lines file to create or resume")
    add_flags(batch.add_argument_group("reading the input"), InputOptions)
    batch.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster, or on a new `local` one")
    batch.add_argument("--actors", type=int, help="models to run on Ray (default: as many as fit the cluster)")
    add_flags(batch, ExplainRequest, skip=["text", "token_ids", "messages"])
    _add_model_flags(batch, batch)
    return parser


def _add_request_flags(parser: argparse.ArgumentParser, declaration: type) -> None:
    parser.add_argument("text", nargs="?", help="the prompt")
    add_flags(parser, declaration, skip=["text"])
    parser.add_argument("--timeout", type=float, help="the call's timeout in seconds")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    model_group = parser.add_mutually_exclusive_group()
    model_group.add_argument("--server", metavar="HOST:PORT", help="send the request to a running server")
    _add_model_flags(parser, model_group)
    server_group = parser.add_argument_group("with --server")
    server_group.add_argument("--api-key-file", metavar="FILE", help="the bearer key, instead of SKERRY_API_KEY")
    server_group.add_argument("--tls", action="store_true", help="use TLS, trusting the public CAs")
    server_group.add_argument("--tls-ca", metavar="FILE", help="use TLS, trusting the CAs in this file")
    server_group.add_argument("--tls-cert", metavar="FILE", help="this client's certificate, for mutual TLS")
    server_group.add_argument("--tls-key", metavar="FILE", help="its private key")


def _add_model_flags(parser: argparse.ArgumentParser, model_group: argparse._ActionsContainer) -> None:
    model_group.add_argument(
        "--model", default=DEFAULT_MODEL, help="an alias, a hub id or a directory (default: %(default)s)"
    )
    server_only_settings = [
        "max_positions",
        "kv_budget_mb",
        "max_queued_positions",
        "max_queued_requests",
        "prepare_screen",
    ]
    add_flags(parser, Settings, skip=server_only_settings)
