"""Wrote `format-1/`: `python -m tests.compatibility.make_format_1 FOLDER`. Those files are never written again."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pillion
from pillion.store import files
from tests.compatibility import programs
from tests.compatibility.programs import RESUME_POINT, Witness
from tests.harness import in_child, sigkill_once_saved
from tests.ranks import on_ranks, values


class KillAt:
    def __init__(self, step):
        self.step = step

    def __call__(self, run):
        if run.step == self.step:
            time.sleep(2)  # until the journal has these steps
            sigkill_once_saved(run)


class FailAt(KillAt):
    def __call__(self, run):
        if run.step == self.step:
            raise ValueError("a bad batch")


def on_a_rank(rank, program, path, witness):
    return program(path, witness)


def make(folder):
    """What is expected of a resume is what a run saw that nothing interrupted."""
    expected = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, program, interruptions in [
            ("torch", programs.with_torch, [KillAt(RESUME_POINT + 2), KillAt(RESUME_POINT)]),
            ("jax", programs.with_jax, [KillAt(RESUME_POINT)]),
            ("phases", programs.in_two_phases, [FailAt(5), KillAt(RESUME_POINT + 3)]),
        ]:
            (expected[name],) = values([in_child(program, Path(scratch, name), Witness())])
            options = {"mirror": str(folder / "mirror")} if name == "phases" else {}
            for interrupt in interruptions:
                outcome = in_child(program, folder / name, Witness(interrupt), **options)
                assert outcome.code in (1, -signal.SIGKILL) and not outcome.warnings, outcome.output
        for join, program in [("torch", programs.sharded_torch), ("jax", programs.sharded_jax)]:
            name = f"sharded-{join}"
            expected[name] = values(on_ranks(on_a_rank, program, Path(scratch, name), Witness(), join=join))
            on_ranks(on_a_rank, program, folder / name, Witness(KillAt(RESUME_POINT)), join=join)
    values([in_child(make_the_rest, folder)])
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    forget_the_machine(folder)


def make_the_rest(folder):
    programs.with_every_value(folder / "values", fill=True)
    with pillion.capturing(folder / "captures"), pillion.scope("all"):
        pillion.capture(programs.arrays(), values=programs.plain_values())
        pillion.capture(values=[1])
    config, records = programs.Config(width=2, shape=(3, 4)), {"best": float("inf"), "sizes": (1, 2)}
    pillion.save_model(folder / "net.safetensors", programs.filled_net(), config=config, records=records)
    pillion.save_model(folder / "tree.safetensors", programs.arrays()["jax"])


def forget_the_machine(folder):
    """Takes out its names and paths, the checkout's changes, and all copies of code but one."""
    example = folder / "torch/attempts/0001/code/programs.py"
    for path in folder.rglob("environment.json"):
        record = json.loads(path.read_text())
        del record["checksum"]
        record |= {"command": ["python", "train.py"], "directory": "project", "host": "host", "git": None}
        record |= {"platform": "Linux", "packages": {name: record["packages"][name] for name in ("jax", "torch")}}
        kept = {name: each for name, each in record["code"]["files"].items() if path.parent / "code" / name == example}
        files.write_json(path, record | {"code": {"files": kept, "left_out": []}})
    for path in [*folder.rglob("code/**/*.py"), *folder.rglob("git.diff")]:
        if path != example:
            path.unlink()
    for path in folder.rglob("heartbeat"):
        path.write_text('{"host": "host", "pid": 1}')


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", OMP_NUM_THREADS="1")
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    make(target)
