"""The results as a full table for the terminal and benchmarks/README.md, and a short one with a plot for the manual."""

import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path

from measuring import show, show_figure, show_profile, show_verdict
from rich.console import Console
from rich.table import Table

BEGIN, END = "<!-- make bench writes from here -->", "<!-- to here -->"
HEADLINES = {"checkpoint": "torch.save", "step": "Ignite", "guards": "`get_total_norm`"}
"""The README shows the first row of these scripts, each beside one peer."""
SHORT = {
    "checkpoint": ["Save GPT-2", "The same: until durable", "The same: verified restore", "Save 10,000 tensors"],
    "checkpoint_jax": ["Save GPT-2"],
    "resume": ["Resume GPT-2"],
    "ranks": ["Save "],
    "trainers": ["Lightning: save", "Trainer: save"],
    "step": ["An empty step"],
    "logging": ["Log 10 floats"],
    "transformer": ["A small transformer with a batch of 12"],
    "guards": ["`run.check`"],
    "seek": ["Resume at batch"],
    "reading": ["Read one metric"],
}
"""For each script, how the rows begin that docs/performance.md shows."""
ORDER = "checkpoint resume ranks step logging transformer trainers guards capture seek reading growth".split()  # noqa: SIM905
HEADINGS = ("Work", "pillion", "The machine's limit", "Beside it", "Target")
PACKAGES = (
    "torch jax orbax-checkpoint safetensors pytorch-ignite lightning transformers accelerate torchdata tensorboard "
    "wandb trackio nshutils"
)
OURS, PEER, LIMIT = "#1f6feb", "#d9822b", "#57606a"


def in_order(by_script):
    rank = {name: number for number, name in enumerate(ORDER)}
    return dict(sorted(by_script.items(), key=lambda item: (rank.get(item[0].split("_")[0], len(rank)), item[0])))


def rows_of(results, having="figures"):
    return [row for rows in results.values() for row in rows if having in row]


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


def print_table(results):
    rows = rows_of(results)
    table = Table(*HEADINGS, show_lines=True, caption=tally(rows))
    for row in rows:
        table.add_row(*map("\n".join, cells(row)))
    Console(markup=False, width=max(Console().width, 160)).print(table)


def table_of(headings, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *lines])


def full_table(results):
    rows, lines = rows_of(results), []
    for name, own in results.items():
        lines += [[f"**`{name}`**", *[""] * 4], *(map("<br>".join, cells(row)) for row in own if "figures" in row)]
    table = table_of(HEADINGS, lines).replace("MISSED", "**missed**")
    machines = "; and on ".join(dict.fromkeys(row["machine"] for row in rows))
    profiles = "\n".join(f"- {show_profile(row)}" for row in rows_of(results, "parts"))
    return "\n\n".join([f"{tally(rows)} Measured on {machines}.", table, "### Profiles", profiles])


def short_rows(results):
    rows = ((row, tuple(beginnings)) for name, beginnings in SHORT.items() for row in results.get(name, []))
    return [row for row, beginnings in rows if "figures" in row and row["work"].startswith(beginnings)]


def short_table(results):
    """Medians alone, each beside the fastest peer's and the machine's limit."""
    rows, lines = short_rows(results), []
    for row in rows:
        medians = {name: figure["median"] for name, figure in row["figures"].items()}
        fastest = min(peers_in(row), key=medians.get, default=None)
        peer, limit = (
            f"{name}: {show(medians[name], row['unit'])}" if name else "" for name in (fastest, row["limit"])
        )
        lines.append([row["work"], show(medians[row["subject"]], row["unit"]), peer, limit])
    table = table_of(("Work", "pillion", "The fastest peer", "The machine's limit"), lines)
    machines = ", and on ".join(dict.fromkeys(row["machine"].partition(" with ")[0] for row in rows))
    picture = "![Each peer's time, and the machine's limit, as a multiple of pillion's](performance.svg)"
    return "\n\n".join([table, f"Measured on {machines}.", picture])


def headlines(results):
    lines = []
    for name, peer in HEADLINES.items():
        for row in results.get(name, [])[:1]:
            ours, theirs = (show(row["figures"][each]["median"], row["unit"]) for each in (row["subject"], peer))
            lines.append(f"- {row['work'].replace(':', ',')}: **{ours}**, where {peer} takes {theirs}.")
    return "\n".join(lines)


@functools.cache
def machine():
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    processor = next(iter(re.findall(r"model name\s*: (.*)", described)), platform.machine())
    found = (each for name in PACKAGES.split() for each in importlib.metadata.distributions(name=name))
    versions = ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found))
    return f"{os.cpu_count()} cores of {processor} with Python {platform.python_version()}, {versions}"


def peers_in(row):
    """Without the limit, other forms of a bare operation, and pillion at other settings or sizes."""
    others = ("pillion", "raw ", "at ", "a tenth", "an eighth")
    return [name for name in row["figures"] if name != row["limit"] and not name.startswith(others)]


def plot(rows, path):
    """A line for each timed work: every contender's time as a multiple of pillion's."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["unit"] == "s" and (row["limit"] or peers_in(row))]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pillion", "font.size": 9})
    figure = Figure(figsize=(10, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for line, row in enumerate(rows):
        ours = row["figures"]["pillion"]["median"]
        ratios = {name.replace("`", ""): row["figures"][name]["median"] / ours for name in peers_in(row)}
        if row["limit"]:
            limit = row["figures"][row["limit"]]["median"] / ours
            axes.plot(limit, line, "|", color=LIMIT, markersize=11, markeredgewidth=2.5)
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


PAGES = {"benchmarks/README.md": full_table, "docs/performance.md": short_table, "README.md": headlines}


def publish(results, root):
    for page, text_of in PAGES.items():
        before, marked, rest = (root / page).read_text().partition(BEGIN)
        if marked:
            (root / page).write_text(f"{before}{BEGIN}\n\n{text_of(results)}\n\n{END}{rest.partition(END)[2]}")
    plot(short_rows(results), root / "docs/performance.svg")
