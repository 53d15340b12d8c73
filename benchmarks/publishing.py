"""The results as one table, for the terminal and for docs/performance.md, and as a plot."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

from measuring import show_figure, show_verdict
from rich.console import Console
from rich.table import Table

DOCS = Path(__file__).parents[1] / "docs"
ORDER = ("checkpoint", "ranks", "step", "logging", "transformer", "guards", "capture", "seek", "reading", "growth")
HEADINGS = ("Work", "pillion", "The machine's limit", "Beside it", "Target")
PACKAGES = (
    "torch jax orbax-checkpoint safetensors pytorch-ignite lightning accelerate torchdata tensorboard wandb trackio "
    "nshutils"
)
OURS, PEER, LIMIT = "#1f6feb", "#d9822b", "#57606a"


def in_order(rows):
    rank = {f"bench_{name}": number for number, name in enumerate(ORDER)}
    return sorted(rows, key=lambda row: rank.get(row["script"], len(rank)))


def cells(row):
    """Each is a list of lines."""
    shown = {name: show_figure(figure, row["unit"]) for name, figure in row["figures"].items()}
    ours = [shown.pop(row["subject"])]
    limit = [f"{row['limit']}: {shown.pop(row['limit'])}"] if row["limit"] else []
    others = [f"{name}: {figure}" for name, figure in shown.items()]
    return [row["work"]], ours, limit, others, [f"{each['text']}: {show_verdict(each)}" for each in row["targets"]]


def tally(rows):
    verdicts = [target["met"] for row in rows for target in row["targets"]]
    return f"{sum(verdicts)} of {len(verdicts)} targets are met."


def print_table(rows):
    table = Table(*HEADINGS, show_lines=True, caption=tally(rows))
    for row in rows:
        table.add_row(*map("\n".join, cells(row)))
    Console(markup=False, width=max(Console().width, 160)).print(table)


def markdown(rows):
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(map("<br>".join, cells(row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace("MISSED", "**missed**")


def machine():
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    processor = next(iter(re.findall(r"model name\s*: (.*)", described)), platform.machine())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES.split())
    return f"Measured on {os.cpu_count()} cores of {processor} with Python {platform.python_version()}, {versions}."


def plot(rows, path):
    """A line for each timed work: every contender's time as a multiple of pillion's."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["unit"] == "s" and row["subject"] == "pillion" and len(row["figures"]) > 1]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pillion", "font.size": 9})
    figure = Figure(figsize=(10, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for line, row in enumerate(rows):
        ours = row["figures"]["pillion"]["median"]
        ratios = {
            name: each["median"] / ours for name, each in row["figures"].items() if not name.startswith("pillion")
        }
        if row["limit"]:
            axes.plot(ratios.pop(row["limit"]), line, "|", color=LIMIT, markersize=11, markeredgewidth=2.5)
        if ratios:
            best = min(ratios, key=ratios.get)
            axes.plot(list(ratios.values()), [line] * len(ratios), "o", color=PEER, markersize=4, alpha=0.45)
            axes.plot(ratios[best], line, "o", color=PEER, markersize=5)
            axes.annotate(best, (ratios[best], line), (4, 4), textcoords="offset points", fontsize=7.5, color=PEER)
    axes.axvline(1, color=OURS, label="pillion")
    axes.plot([], "|", color=LIMIT, markersize=11, markeredgewidth=2.5, label="the machine's limit")
    axes.plot([], "o", color=PEER, markersize=5, label="peers, with the name of the fastest")
    axes.set(
        xscale="log", ylim=(len(rows) - 0.5, -0.9), xlabel="Time as a multiple of pillion's: further right is slower"
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [row["work"].replace("`", "") for row in rows])
    axes.tick_params(axis="y", length=0)
    axes.grid(color="#e6e8eb")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def publish(rows):
    page = DOCS / "performance.md"
    begin, end = "<!-- make bench writes from here -->", "<!-- to here -->"
    before, rest = page.read_text().split(begin)
    page.write_text(f"{before}{begin}\n{tally(rows)} {machine()}\n\n{markdown(rows)}\n{end}{rest.split(end)[1]}")
    plot(rows, DOCS / "performance.svg")
