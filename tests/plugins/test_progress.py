"""Plain lines in a log file, the bar on a terminal, and the table of each epoch."""

import contextlib
import fcntl
import logging
import math
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pytest
from rich.cells import cell_len

import pillion
from tests.harness import attempt, in_child

HOSTILE = "[red]\x1b[2J\n漢"


def lines_of(capsys, path, script, *plugins):
    with pillion.Run(path, plugins=plugins, defaults=False) as run:
        script(run)
    return [re.sub(r"  [\d,.]+ (steps/s|s/step).*", "", line) for line in capsys.readouterr().err.splitlines()[1:]]


def test_lines_hold_mean_and_deviation_and_a_half_full_window_is_reported(capsys, path):
    def script(run):
        for step in run.steps(6):
            run.log(other=1, loss=step)
        run.score(test={"accuracy": 0.5})

    assert lines_of(capsys, path, script, pillion.Progress(every=4), pillion.Norms(), pillion.Throughput()) == [
        "pillion: step 4/6  loss 1.5 ± 1.1  other 1 ± 0",
        "pillion: step 6/6  loss 4.5 ± 0.5  other 1 ± 0  test/accuracy 0.5",
    ]
    assert lines_of(capsys, path, script, pillion.Progress()) == []


def test_nan_huge_values_skips_and_hostile_names_make_an_ordinary_line(capsys, path):
    def script(run):
        for step in run.steps(2):
            run.check(math.nan)
            run.log({HOSTILE: math.inf}, loss=[1, math.nan][step], huge=[1e308, -1e308][step])

    (line,) = lines_of(capsys, path, script, pillion.Progress(include=["loss", HOSTILE]), pillion.FiniteCheck())
    assert line == r"pillion: step 2/2  loss nan  [red]\x1b[2J\n漢 inf  2 skipped"


def test_a_line_can_follow_each_epoch(capsys, path):
    def script(run):
        for epoch in run.epochs(2):
            for item in run.batches([1, 3]):
                run.log(loss=item)
            run.score(val=epoch)

    assert lines_of(capsys, path, script, pillion.Progress(every="1 epoch")) == [
        "pillion: step 2  epoch 1/2  loss 2 ± 1  val 0",
        "pillion: step 4  epoch 2/2  loss 2 ± 1  val 1",
    ]


def _on_a_terminal(path, columns, environment):
    os.environ.update({"TERM": "xterm", "NO_COLOR": ""} | environment)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    sys.stdout = sys.stderr = stream = open(terminal, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
    logging.basicConfig(format="%(message)s", force=True)
    seen = b""

    def read_until(text):
        nonlocal seen
        deadline = time.monotonic() + 60
        while text.encode() not in seen and select.select([screen], [], [], max(deadline - time.monotonic(), 0))[0]:
            seen += os.read(screen, 1 << 16)

    with pillion.Run(path, plugins=[pillion.ForgottenState(ignore=["seen"])]) as run:
        for step in run.steps(4):
            run.log({HOSTILE * 2: 1}, loss=0.25)
            if step == 1:
                read_until("step 1/4")
                logging.warning("a logger's line")
            if step == 2:
                read_until("step 2/4")
                print("the script's own line")
    read_until("pillion: step 4/4")
    assert sys.stdout is sys.stderr is logging.root.handlers[0].stream is stream
    return seen.decode()


@pytest.mark.parametrize(("columns", "environment"), [(120, {}), (30, {"NO_COLOR": "1"})])
def test_the_bar_fills_one_line_and_makes_way_for_the_script(path, columns, environment):
    outcome = in_child(_on_a_terminal, path, columns, environment)
    assert outcome.code == 0, outcome.output
    bars = [each for each in outcome.value.split("\r\x1b[K") if "%" in each]
    plain = [re.sub(r"\x1b\[[\d;]*m", "", each) for each in bars]
    assert {cell_len(each) for each in plain} == {columns}
    assert any(" 50%  step 2/4" in each for each in plain)
    assert (plain == bars) == bool(environment) and not any("\x1b" in each or "\n" in each for each in plain)
    assert columns < 100 or any(r"loss 0.25  [red]\x1b[2J" in each for each in plain)
    rows = [row.rpartition("\r\x1b[K")[2] for row in outcome.value.split("\r\n")]
    assert rows[1:3] == ["a logger's line", "the script's own line"]
    assert rows[3].startswith("pillion: step 4/4  loss 0.25")


class ScoresEpochs(pillion.Plugin):
    def on_boundary(self, run):
        if run.epoch > run.previous[1]:
            run.score({"late": run.epoch})


def epochs(run, here):
    for epoch in run.epochs(2):
        run.log(head=epoch)
        for item in run.batches([1, 3, 5, 7]):
            run.log(loss=item - epoch)
            here(run.step)
        run.score({HOSTILE: math.nan})
        run.log(tail=epoch)


def tables(output):
    return [line.split() for line in output.splitlines() if line.strip("─- ") and not line.startswith("pillion")]


def test_each_epoch_has_a_table_that_a_resume_leaves_whole(tmp_path):
    options = {"plugins": [pillion.MetricsTable(), ScoresEpochs(), pillion.Checkpoint(every=1)], "defaults": False}
    whole = tables(attempt(epochs, tmp_path / "whole", **options).output)
    assert whole[6:] == [
        ["epoch", "2,", "step", "8", "value", "std", "change"],
        ["head", "1", "+1"],
        ["loss", "3", "±", "2.2", "-1"],
        ["tail", "1", "+1"],
        [r"[red]\x1b[2J\n漢", "nan"],
        ["late", "2", "+1"],
    ]
    attempt(epochs, tmp_path / "killed", 6, **options)
    assert tables(attempt(epochs, tmp_path / "killed", **options).output) == whole[6:]
    assert tables(attempt(epochs, tmp_path / "killed", **options).output) == []


def test_a_run_without_epochs_gets_one_table_even_if_the_terminal_is_gone(capsys, tmp_path):
    def script(run):
        for step in run.steps(2):
            run.log(loss=step)

    lines = lines_of(capsys, tmp_path / "a", script, pillion.MetricsTable())
    assert tables("\n".join(lines)) == [["step", "2", "value", "std", "change"], ["loss", "0.5", "±", "0.5"]]
    with open(os.devnull, "w") as closed:
        pass
    with contextlib.redirect_stderr(closed):
        assert lines_of(capsys, tmp_path / "b", script, pillion.MetricsTable(), pillion.Progress()) == []


OBSERVED = """
import random, sys, numpy, pillion
before = random.getstate(), numpy.random.get_state()[1:3]
kinds = (pillion.Norms, pillion.Histograms, pillion.MetricsTable, pillion.TensorBoard)
with pillion.Run(sys.argv[1], plugins=[kind() for kind in kinds]) as run:
    s = run.track(w=numpy.zeros(3))
    for _ in run.batches(range(2)):
        s.w += 1
        run.log(loss=1, picture=pillion.Image(numpy.eye(2)), clip=pillion.Video(numpy.ones((2, 2, 2))))
assert random.getstate() == before[0] and all(map(numpy.array_equal, numpy.random.get_state()[1:3], before[1]))
"""


def test_not_even_an_import_by_an_observer_draws_a_random_number(path):
    outcome = subprocess.run([sys.executable, "-c", OBSERVED, path], capture_output=True, text=True)
    assert outcome.returncode == 0 and "epoch 1, step 2" in outcome.stderr, outcome.stderr
