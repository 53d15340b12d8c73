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
    page, readme = tmp_path / "benchmarks/README.md", tmp_path / "README.md"
    for each in suite.publishing.PAGES:
        (tmp_path / each).write_text(f"Above\n{suite.publishing.BEGIN}\nstale\n{suite.publishing.END}\nBelow\n")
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


def recorded():
    return json.loads((ROOT / "benchmarks/results.json").read_text())


def test_the_docs_show_what_was_recorded_and_nothing_else(suite):
    for page, text_of in suite.publishing.PAGES.items():
        shown = (ROOT / page).read_text().split(suite.publishing.BEGIN)[1].split(suite.publishing.END)[0]
        assert shown.strip() == text_of(recorded()).strip(), page


def test_no_renamed_row_has_left_the_short_table(suite):
    for name, rows in recorded().items():
        for beginning in suite.publishing.SHORT.get(name, []):
            assert sum("figures" in row and row["work"].startswith(beginning) for row in rows) == 1, beginning


def test_the_short_table_has_the_trainers_saves_and_the_full_one_all_their_rows(suite):
    figures = {
        name: {"median": median, "spread": [median, median], "samples": 1}
        for name, median in {"pillion": 2, "its own save": 9, "another": 12}.items()
    }
    row = {"unit": "s", "subject": "pillion", "limit": None, "targets": [], "machine": "a CPU", "figures": figures}
    saves = [f"{name}: save GPT-2 with Adam, loop blocked" for name in ("Lightning", "Trainer")]
    works = [*saves, "Trainer: a step of a tiny model"]
    results = {"trainers": [row | {"work": work} for work in works]}
    short, full = suite.publishing.short_table(results), suite.publishing.full_table(results)
    assert re.findall(r"^\| (.*) \| 2 s \| its own save: 9 s \|", short, re.MULTILINE) == saves
    assert all(f"| {work} |" in full for work in works)
