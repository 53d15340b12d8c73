"""The benchmarks' own machinery works, and the docs show what it recorded. No speed is judged here."""

import importlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
from measuring import Target, record, record_profile
record("first", {{"pillion": [{0}, 1, 9], "Ignite": [4, 4, 4]}}, Target(0.5, "Ignite"))
assert {1}
record("second", {{"pillion": [{0}]}})
record_profile("Parts", {{"one": [0.001], "two": [2]}})
"""


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # importing sets variables for the peers
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("suite")
    monkeypatch.setattr(module.publishing, "plot", lambda rows, path: None)  # matplotlib comes with the peers
    return module


def test_a_failure_loses_no_row_and_only_leaves_the_others(suite, tmp_path):
    for folder in ("benchmarks", "docs"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "benchmarks/measuring.py", tmp_path / "benchmarks")
    page, readme = tmp_path / "docs/performance.md", tmp_path / "README.md"
    for each in (page, readme):
        each.write_text(f"Above\n{suite.publishing.BEGIN}\nstale\n{suite.publishing.END}\nBelow\n")
    for name in ("step", "other"):
        (tmp_path / f"benchmarks/bench_{name}.py").write_text(SCRIPT.format(2, True))
    suite.main([], tmp_path)
    assert page.read_text().count("| first | 2.00 s (1.00 to 9.00) |  | Ignite: 4.00 s (4.00 to 4.00) | 2x faster") == 2
    assert "2 of 2 targets are met" in page.read_text() and "- Parts: one 1 ms; two 2 s." in page.read_text()

    (tmp_path / "benchmarks/bench_step.py").write_text(SCRIPT.format(3, False))
    with pytest.raises(SystemExit, match="--only step"):
        suite.main(["--only", "step"], tmp_path)
    text = page.read_text()
    assert re.findall(r"^\| (?:first|second) \| (\d)", text, re.MULTILINE) == ["3", "2", "2", "2"]
    assert "than Ignite: **missed**, 1.33x" in text and "stale" not in text
    assert text.startswith("Above\n") and text.endswith("\nBelow\n")
    assert "- first: **3 s**, where Ignite takes 4 s." in readme.read_text()


def test_a_real_script_runs(suite):
    rows, finished = suite.run(ROOT / "benchmarks/bench_growth.py", quick=True)
    assert finished and [row["unit"] for row in rows] == ["s", "B"] * 3


def test_the_docs_show_what_was_recorded_and_nothing_else(suite):
    kept = ROOT / "benchmarks/results.json"
    shown = (ROOT / "docs/performance.md").read_text().split(suite.publishing.BEGIN)[1].split(suite.publishing.END)[0]
    nothing = "No figures are recorded. Run `make bench`."
    assert shown.strip() == (
        suite.publishing.markdown(json.loads(kept.read_text())).strip() if kept.exists() else nothing
    )
