"""The examples in the docs run: a page's Python blocks in order, in one namespace, in an empty folder; the commands."""

import contextlib
import functools
import os
import re
import shlex
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import pillion
from tests.cli.shell import call
from tests.harness import in_child
from tools import surface

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BESIDE_THE_CODE = [ROOT / folder / "README.md" for folder in ("benchmarks", "tests", "tests/chaos")]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """A block that pauses runs again."""
    os.chdir(folder)
    warnings.simplefilter("error", pillion.PillionWarning)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    for number, block in enumerate(blocks_of(page), 1):
        source = Path(folder, f"block_{number}.py")
        source.write_text(block)
        sys.argv = [str(source)]
        while True:
            with contextlib.suppress(pillion.Paused):
                exec(compile(block, source, "exec"), vars(module))
                break


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    outcome = in_child(run_page, page, tmp_path)
    assert outcome.code == 0, outcome.output


class PauseOften(pillion.Plugin):
    def on_step_start(self, run):
        if run.step % 11 == 10:
            run.pause()


def run_page_with_pauses(page, folder):
    pillion.Run.__init__ = functools.partialmethod(pillion.Run.__init__, plugins=[PauseOften()])
    run_page(page, folder)


def test_the_recipes_resume_exactly(tmp_path):
    for name, runner in (("whole", run_page), ("paused", run_page_with_pauses)):
        (tmp_path / name).mkdir()
        outcome = in_child(runner, ROOT / "docs/porting.md", tmp_path / name)
        assert outcome.code == 0 and "not tracked" not in outcome.output, outcome.output
    runs = [each.parent.relative_to(tmp_path / "whole") for each in (tmp_path / "whole").rglob("run.json")]
    assert len(runs) == 8
    for each in runs:
        assert (tmp_path / "paused" / each / "attempts/0002").exists()
        result = call("diff", tmp_path / "whole" / each, tmp_path / "paused" / each)
        assert result.code == 0, (each, result)


def run_the_first_example(folder, epochs):
    os.chdir(folder)
    exec(blocks_of(PAGES[0])[0].replace("run.epochs(10)", f"run.epochs({epochs})"), {})


def test_the_first_example_says_what_the_first_page_shows(tmp_path):
    shown = (ROOT / "docs/start.md").read_text()
    for epochs in (10, 10, 11):
        outcome = in_child(run_the_first_example, tmp_path, epochs)
        first_line = next(line for line in outcome.output.splitlines() if line.startswith("pillion: "))
        assert outcome.code == 0 and first_line in shown, outcome.output


def commands_in_the_docs():
    blocks = (
        re.findall(r"^```(?:sh|console)\n(.*?)^```", each.read_text(), re.MULTILINE | re.DOTALL) for each in PAGES
    )
    lines = re.findall(r"^(?:\$ )?pillion (.*)", "".join(map("".join, blocks)), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_the_commands_run(tmp_path, monkeypatch):
    """Those that need a script, a tracker or transformers have tests of their own, and are only parsed."""
    monkeypatch.chdir(tmp_path)
    plugins = [pillion.Checkpoint(every=4), pillion.KeepBest(metric="val/loss", mode="min")]
    for name in ("a", "b", "first"):
        with pillion.Run(f"runs/{name}", config={"name": name}, plugins=plugins) as run:
            s = run.track(model={"w": np.ones(2)})
            for step in run.steps(5):
                s.model["w"] += 1
                run.log(loss=step)
            run.score(val={"loss": 1, "accuracy": 1})
    commands = commands_in_the_docs()
    assert len(commands) > 10
    for name, *arguments in commands:
        if name in ("drill", "replay", "sync") or "hf" in arguments:
            surface.commands()[name].make_context(name, arguments)
        else:
            result = call(name, *arguments)
            assert result.code == (1 if name == "pause" else 0), (name, arguments, result)  # no run is live


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[2])
    assert sorted(listed) == sorted(["index.md", *(page.name for page in PAGES[1:])])


@pytest.mark.parametrize("page", PAGES + BESIDE_THE_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_imports_and_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in pillion.__all__ if not (getattr(pillion, name) and re.search(rf"\b{name}\b", text))] == []
