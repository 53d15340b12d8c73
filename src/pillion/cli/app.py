"""Finds the commands, and turns pillion's errors into a message and an exit status."""

import atexit
import gc
import importlib
import inspect
import io
import pkgutil
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from pillion import console
from pillion.errors import PillionError, PillionWarning

REFUSED = 2
"""The exit status for bad usage, and for a path that holds no run. 1 is a check that failed."""


def build(wanted: str | None = None) -> typer.Typer:
    """A file with a function named `command` is a command. Only the one that is wanted is imported."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    for name in [wanted] if wanted in names else names:
        module = importlib.import_module(f"pillion.cli.{name}")
        if inspect.isfunction(command := getattr(module, "command", None)):
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(command)
    return build() if wanted in names and not app.registered_commands else app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pillion {version('pillion')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Look at, prove and manage training runs."""


def _say_warnings_plainly() -> None:
    earlier, said = warnings.showwarning, set[str]()

    def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if not issubclass(category, PillionWarning):
            earlier(message, category, *rest)
        elif str(message) not in said:
            said.add(str(message))
            console.say(f"warning: {message}")

    warnings.showwarning = show  # type: ignore[assignment]


def main() -> None:
    atexit.register(gc.freeze)  # collecting all the modules on the way out takes a sixth of a short command's time
    _say_warnings_plainly()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build(next(iter(sys.argv[1:]), None))(prog_name="pillion")
    except PillionError as error:
        for line in f"pillion: {error}".splitlines():
            print(console.printable(line), file=sys.stderr)
        sys.exit(REFUSED)
