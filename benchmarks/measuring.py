"""What every script shares: contenders take turns, and each result is printed and kept with its targets.

    samples = in_turns({"pillion": ours, "one copy": bare, "peer": theirs}, rounds=5)
    record("Save 1 GB", samples, Target(1.25, "one copy"), Target(1, "peer"), limit="one copy")

With `--quick`, a script runs at a size that shows that it works and says nothing about speed.
"""

import io
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

QUICK = "--quick" in sys.argv
ROWS = "PILLION_BENCH_ROWS"
"""The variable in which suite.py names a file for the results. Without it, they are only printed."""

os.environ.update(
    DO_NOT_TRACK="1",
    GRADIO_ANALYTICS_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)


def sized(full, quick):
    return quick if QUICK else full


@contextmanager
def scratch():
    """A folder on the repository's disk, since the temporary directory may be in memory."""
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=Path(__file__).parent) as folder:
        yield Path(folder)


@contextmanager
def silenced():
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def in_turns(contenders, rounds, warm_up=0):
    """Calls each contender once a round, and returns what it returned, by name. Each round starts with another one."""
    names, samples = list(contenders), {name: [] for name in contenders}
    for number in range(warm_up + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return {name: each[warm_up:] for name, each in samples.items()}


def column(samples, key):
    """One figure, where each call returned a dict of several. A contender that lacks it is left out."""
    return {name: [each[key] for each in calls] for name, calls in samples.items() if key in calls[0]}


class Target:
    """pillion's median is at most `factor` times the lowest median of `others`. With none, `factor` is the bound."""

    def __init__(self, factor, *others, label=None):
        self.factor, self.others, self.label = factor, others, label

    def judge(self, medians, subject, unit):
        if not self.others:
            text, reached, met = f"at most {show(self.factor, unit)}", "", bool(medians[subject] <= self.factor)
            return {"text": text, "reached": reached, "met": met}
        ratio = medians[subject] / min(medians[name] for name in self.others)
        other = self.label or (self.others[0] if len(self.others) == 1 else "the best peer")
        if self.factor < 1:
            text, reached = f"{1 / self.factor:.3g}x faster than {other}", f"{1 / ratio:.3g}x"
        else:
            text, reached = f"at most {self.factor:g}x {other}", f"{ratio:.3g}x"
        return {"text": text, "reached": reached, "met": bool(ratio <= self.factor)}


def record(work, samples, *targets, limit=None, unit="s", subject="pillion", spread=None):
    """Prints one row of the table, and hands it to suite.py.

    `limit` names the contender that is the machine's limit. `unit` is "s", "B", "%" or "x". `spread` takes a
    contender's samples to the two ends of its spread: by default the quartiles, or the extremes of up to five samples.
    """
    medians = {name: statistics.median(each) for name, each in samples.items()}
    figures = {
        name: {"median": medians[name], "spread": (spread or _spread)(each), "samples": len(each)}
        for name, each in samples.items()
    }
    row = {
        "work": work,
        "unit": unit,
        "subject": subject,
        "limit": limit,
        "figures": figures,
        "targets": [target.judge(medians, subject, unit) for target in targets],
    }
    print(work)
    for name, figure in figures.items():
        print(f"  {name:<44}{show_figure(figure, unit)}")
    for target in row["targets"]:
        print(f"  {target['text']}: {show_verdict(target)}")
    _keep(row)


def record_profile(work, samples):
    """Where pillion's own time goes: seconds by part."""
    row = {"work": work, "parts": {part: statistics.median(each) for part, each in samples.items()}}
    print(show_profile(row))
    _keep(row)


def _keep(row):
    sys.stdout.flush()
    if ROWS in os.environ:
        with open(os.environ[ROWS], "a") as file:
            print(json.dumps(row), file=file)


def _spread(samples):
    return (min(samples), max(samples)) if len(samples) <= 5 else statistics.quantiles(samples)[::2]


_SCALES = {"s": {"s": 1, "ms": 1e-3, "µs": 1e-6}, "B": {"GB": 1e9, "MB": 1e6, "KB": 1e3}}


def _scale(value, unit):
    scales = list(_SCALES.get(unit, {unit: 1}).items())
    name, size = next((each for each in scales if abs(value) >= each[1]), scales[-1])
    return f" {name}" if unit in _SCALES else name, size


def _digits(value):
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def show(value, unit):
    suffix, size = _scale(value, unit)
    return f"{value / size:.3g}{suffix}"


def show_figure(figure, unit):
    suffix, size = _scale(figure["median"], unit)
    median, low, high = (_digits(each / size) for each in (figure["median"], *figure["spread"]))
    return f"{median}{suffix}" + f" ({low} to {high})" * (figure["samples"] > 1)


def show_profile(row):
    return f"{row['work']}: {'; '.join(part + ' ' + show(each, 's') for part, each in row['parts'].items())}."


def show_verdict(target):
    return ("met" if target["met"] else "MISSED") + f", {target['reached']}" * bool(target["reached"])
