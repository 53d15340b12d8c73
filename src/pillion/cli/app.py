"""Finds the commands, and turns pillion's errors into a message and an exit status."""

import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

import typer

from pillion import console
from pillion.errors import PillionError

REFUSED = 2
"""The exit status for bad usage, and for a path that holds no run. 1 is a check that failed."""


def build(wanted: str | None = None) -> typer.Typer:
    """A file with a function named `command` is a command. Only the one that is wanted is imported."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Look at, prove and manage training runs.")(lambda: None)
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"pillion.cli.{name}")
        if inspect.isfunction(command := getattr(module, "command", None)):
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(command)
    return app


def main() -> None:
    try:
        build(next(iter(sys.argv[1:]), None))(prog_name="pillion")
    except PillionError as error:
        for line in f"pillion: {error}".splitlines():
            print(console.printable(line), file=sys.stderr)
        sys.exit(REFUSED)
