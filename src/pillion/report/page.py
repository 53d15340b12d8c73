"""Puts the content, the scripts and the styles into one file."""

import html
import re
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic_core

from pillion import console
from pillion.errors import UsageError
from pillion.history.outline import Outline
from pillion.report.content import content
from pillion.store import files

_STYLES = ("vendor/uPlot.min.css", "assets/report.css")
_CHARTS = ("tooltip", "marks", "mouse_and_touch", "keyboard", "chart", "curves", "histograms")
_OWN_SCRIPTS = ("text", "view", *_CHARTS, "overview", "history", "media", "config", "report")
_SCRIPTS = ("vendor/uPlot.iife.min.js", *(f"assets/{name}.js" for name in _OWN_SCRIPTS))
_UNSAFE_IN_A_SCRIPT = re.compile("[<>&\x7f-\x9f\u2028\u2029]")


def write(outlines: list[Outline], path: Path) -> None:
    """The file appears whole or not at all."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give a file name, such as {path / 'report.html'}.")
    page = render(outlines).encode()
    with files.explained("write", path):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(page)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path.resolve()) as temporary:
            files.write_durably(temporary, page)


def render(outlines: list[Outline]) -> str:
    title = outlines[0].folder.path.name if len(outlines) == 1 else console.plural(len(outlines), "run")
    slots = {
        "title": html.escape(console.printable(title)),
        "licence": _read("vendor/uPlot.LICENSE"),
        "style": "\n".join(map(_read, _STYLES)),
        "script": "\n".join(map(_read, _SCRIPTS)),
        "data": _as_json(content(outlines)),
    }
    # In one pass, so that a slot's name in a user's text stays text.
    return re.sub(r"\{\{(\w+)\}\}", lambda match: slots[match[1]], _read("assets/report.html"))


def _as_json(value: dict[str, Any]) -> str:
    for run in value["runs"]:
        run["path"] = console.printable(run["path"])  # a folder's name need not be UTF-8
    text = pydantic_core.to_json(value, inf_nan_mode="strings").decode()
    return _UNSAFE_IN_A_SCRIPT.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _read(name: str) -> str:
    return resources.files("pillion.report").joinpath(name).read_text(encoding="utf-8")
