"""Wrote `format-1-additions/`: `python -m tests.compatibility.make_format_1_additions FOLDER`. It stays as it is."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from pillion.store import tables
from tests.cli.shell import call
from tests.compatibility import added_programs, added_trainers
from tests.compatibility.make_format_1 import KillAt, forget_the_machine
from tests.compatibility.programs import RESUME_POINT, Witness
from tests.forking import forking
from tests.harness import in_child
from tests.ranks import on_ranks, values


def pause(run):
    run.pause()


def with_tables(rank, path, witness):
    tables.FROM_RANKS = 2
    return added_programs.on_three_ranks(path, witness)


def make(folder):
    """What is expected of a resume is what a run saw that nothing interrupted."""
    expected, kill = {}, Witness(KillAt(RESUME_POINT))
    # It stops before its first update, so the rate that the next attempt replaces has had no effect.
    paused = in_child(added_programs.with_a_loop, folder / "loop", Witness(pause), rate=1.0)
    assert "paused" in paused.output and not paused.warnings, paused.output
    with tempfile.TemporaryDirectory() as scratch:
        for name, program in [
            ("loop", added_programs.with_a_loop),
            ("swapped", added_programs.with_swapped_weights),
            ("accelerate", added_trainers.with_accelerate),
            ("lightning", added_trainers.with_lightning),
            ("transformers", added_trainers.with_transformers),
        ]:
            (expected[name],) = values([in_child(program, Path(scratch, name), Witness())])
            outcome = in_child(program, folder / name, kill)
            assert outcome.code == -signal.SIGKILL and not outcome.warnings, outcome.output
        expected["ranks"] = values(on_ranks(with_tables, Path(scratch, "ranks"), Witness(), size=3))
        outcomes = on_ranks(with_tables, folder / "ranks", kill, size=3)
        assert not any(each.warnings for each in outcomes), outcomes
    (folder / "output").rmdir()  # the Trainer's
    assert call("bundle", folder / "loop", "-o", folder / "bundle.safetensors").code == 0
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    forget_the_machine(folder)


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", OMP_NUM_THREADS="1")
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    forking(make, target)
