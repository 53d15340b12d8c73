"""A run of 10 metrics and 200,000 steps, or a million under `make chaos`. `benchmarks/` has the times."""

import json
import math
import re
import shutil

import numpy as np
import pytest

import pillion
from pillion.events import End, Metrics
from pillion.store import lineage
from tests.cli.shell import call
from tests.history.written import Written

NAMES = ["loss", *(f"metric{number}" for number in range(9))]
UNUSUAL = {123_456: 77.0, 123_460: 33.0, 150_001: math.nan, 199_999: -5.0}


@pytest.fixture(scope="module")
def long_run(tmp_path_factory, long):
    """The other metrics have heavy tails, which is what makes a report large."""
    path, random = tmp_path_factory.mktemp("long") / "run", np.random.default_rng(0)
    steps = 1_000_000 if long else 200_000
    losses = random.uniform(1, 2, steps)
    losses[np.array(list(UNUSUAL)) - 1] = list(UNUSUAL.values())
    with Written(path) as attempt:
        for first in range(0, steps, 1000):
            rows = np.column_stack([losses[first : first + 1000], random.standard_cauchy((1000, 9))]).tolist()
            values = (dict(zip(NAMES, row, strict=True)) for row in rows)
            attempt.add(*(Metrics(step=step, values=each) for step, each in enumerate(values, first + 1)))
            attempt.journal.flush()
        attempt.add(End(step=steps, status="finished"))
    yield path, losses
    shutil.rmtree(path)


def test_ls_show_and_a_metric_are_answered_without_parsing_the_journal(long_run, monkeypatch):
    (path, losses), parse, parsed = long_run, lineage.parse, []
    monkeypatch.setattr(lineage, "parse", lambda line: parsed.append(line) or parse(line))
    assert call("ls", path).rows()[1][1:3] == ["finished", f"{len(losses):,}"]
    assert re.search(rf"loss +{losses[-1]:.4g} +{len(losses):,}", call("show", path).out)
    steps, values = pillion.open(path).metric("loss")
    assert np.array_equal(values, losses, equal_nan=True) and np.array_equal(steps, np.arange(1, len(losses) + 1))
    assert len(parsed) < 100


def test_the_report_is_under_five_megabytes_and_has_every_spike_and_nan(long_run, tmp_path):
    assert call("report", long_run[0], "-o", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert len(page.encode()) < 5_000_000
    loss = json.loads(re.search('type="application/json">(.*)</script>', page)[1])["runs"][0]["metrics"][0]
    points = dict(zip(loss["x"], loss["y"], strict=True))
    assert [points[step] for step in (123_456, 123_460, 199_999)] == [77, 33, -5]
    assert loss["gaps"] == [[150_001, 150_001, 1, "nan"]]
