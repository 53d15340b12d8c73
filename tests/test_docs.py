"""Every Python example in the docs runs: a page's blocks in order, in one namespace, in an empty folder."""

import os
import re
import sys
import types
import warnings
from pathlib import Path

import pytest

import pillion
from tests.harness import in_child

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    os.chdir(folder)
    warnings.simplefilter("error", pillion.PillionWarning)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    for number, block in enumerate(blocks_of(page), 1):
        source = Path(folder, f"block_{number}.py")
        source.write_text(block)
        exec(compile(block, source, "exec"), vars(module))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    outcome = in_child(run_page, page, tmp_path)
    assert outcome.code == 0, outcome.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_imports_and_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in pillion.__all__ if not (getattr(pillion, name) and re.search(rf"\b{name}\b", text))] == []
