"""Generates command-line flags from dataclasses of options, and parses their values."""

import argparse
import os
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from msgspec import inspect

from skerry.options import get_option_types, parse_option_text

_METAVARS: dict[type, str] = {
    inspect.VarTupleType: "[MESSAGE:]START:END",
    inspect.StructType: "ROLE:CONTENT",
    inspect.DictType: "JSON",
}


def add_flags(parser: argparse._ActionsContainer, declaration: type, skip: Collection[str] = ()) -> None:
    for field in fields(declaration):
        if field.name in skip:
            continue
        option_type, flag = get_option_types(declaration)[field.name], "--" + field.name.replace("_", "-")
        description = field.metadata["help"] + (f" (default: {field.default})" if field.default else "")
        if isinstance(option_type, inspect.BoolType):
            parser.add_argument(flag, action="store_const", const="true", help=description)
        elif isinstance(option_type, inspect.VarTupleType):
            metavar = _METAVARS.get(type(option_type.item_type))
            parser.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=description)
        elif isinstance(option_type, inspect.DictType):
            parser.add_argument(flag, metavar="JSON", help=description)
        else:
            choices = option_type.values if isinstance(option_type, inspect.LiteralType) else None
            parser.add_argument(flag, choices=choices, help=description)


def read_flags(arguments: argparse.Namespace, declaration: type, use_environment: bool = False) -> dict[str, Any]:
    """Return the options set by flags. With `use_environment`, SKERRY_* variables supply the rest."""
    options = {}
    for name in get_option_types(declaration):
        text = getattr(arguments, name, None)
        if text is None and use_environment:
            text = os.environ.get(f"SKERRY_{name.upper()}") or None
        if text is not None:
            options[name] = parse_option_text(declaration, name, text)
    return options
