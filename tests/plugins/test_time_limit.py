"""TimeLimit and Watchdog."""

import datetime
import os
import time
import types

import pytest
import torch

import pillion
from pillion import TimeLimit, Watchdog
from tests.plugins.scripts import events, saved

NOON = datetime.datetime(2030, 1, 1, 12).timestamp()


@pytest.fixture
def clock(monkeypatch):
    """Stands still but for what a test adds to `now`."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr("pillion.plugins.slurm.time", types.SimpleNamespace(time=lambda: NOON + clock.now))
    monkeypatch.setattr(
        "pillion.plugins.time_limit.time", types.SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
    )
    return clock


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """A stand-in, which notes its arguments and the checkpoints that exist by then."""
    program, calls = tmp_path / "bin" / "scontrol", tmp_path / "calls"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\necho "$@" $(ls "{tmp_path}/run/checkpoints" | grep -o "^step-[0-9]*") >> "{calls}"\n'
        '[ "$1" = show ] && echo "JobId=77 StartTime=2030-01-01T11:00:00 EndTime=2030-01-01T13:00:00"\n'
        '[ -z "$REFUSAL" ] || { echo "$REFUSAL" >&2; exit 1; }\n'
    )
    program.chmod(0o755)
    calls.touch()
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    return lambda: calls.read_text().splitlines()


def ten_minute_steps(path, clock, steps=100, then=lambda run: None, **options):
    with pillion.Run(path, plugins=[TimeLimit(**options)]) as run:
        s = run.track(weight=torch.zeros(2))
        for _ in run.steps(steps):
            s.weight += 1
            clock.now += 600
            then(run)


@pytest.mark.parametrize("after", ["1 h", 3600, "01:00:00", datetime.timedelta(hours=1)])
def test_it_pauses_while_there_is_time_for_no_further_step_and_each_start_gets_the_time_anew(path, clock, after):
    for step in (5, 10):
        with pytest.raises(pillion.Paused) as paused:
            ten_minute_steps(path, clock, after=after)
        assert (paused.value.code, pillion.open(path).status, saved(path, "resume")[-1].step) == (75, "paused", step)


def test_a_start_takes_a_step_however_short_its_time(path, clock):
    with pytest.raises(pillion.Paused):
        ten_minute_steps(path, clock, after="1 ms")
    assert pillion.open(path).step == 1


def test_a_slurm_job_is_requeued_once_after_its_pause_is_durable(path, clock, scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(NOON) + 1800))
    with pytest.raises(pillion.Paused):
        ten_minute_steps(path, clock, after="slurm", requeue=True)
    assert scontrol() == ["requeue 77 step-00000002"]


def test_an_array_task_requeues_only_itself_and_an_old_slurm_is_asked_for_the_end(path, clock, scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "77")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    with pytest.raises(pillion.Paused):
        ten_minute_steps(path, clock, after="slurm", requeue=True)
    assert scontrol() == ["show job 77_3", "requeue 77_3 step-00000005"]


def test_neither_the_end_of_the_run_nor_another_pause_requeues(path, clock, scontrol):
    ten_minute_steps(path, clock, steps=5, after="1 h", requeue=True)
    with pytest.raises(pillion.Paused):
        ten_minute_steps(path, clock, then=lambda run: run.pause(), after="1 h", requeue=True)
    assert scontrol() == []


def test_a_refused_requeue_is_reported(path, clock, scontrol, monkeypatch):
    monkeypatch.setenv("REFUSAL", "Requested operation is presently disabled")
    with pytest.warns(pillion.PillionWarning, match="not requeued.*disabled"), pytest.raises(pillion.Paused):
        ten_minute_steps(path, clock, after="1 h", requeue=True)


def test_outside_slurm_it_says_that_there_is_no_limit(path, clock):
    with pytest.warns(pillion.PillionWarning, match="not a SLURM job"):
        ten_minute_steps(path, clock, after="slurm")


def test_the_watchdog_shows_where_a_step_hangs_while_it_hangs(path, capsys):
    def stuck_in_the_loader():
        deadline = time.monotonic() + 60
        while not [each for each in events(path, "notice") if "stuck_in_the_loader" in each.message]:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with pillion.Run(path, plugins=[Watchdog(after="100 ms")]) as run:
        time.sleep(0.3)
        assert "No step has ended" not in capsys.readouterr().err
        for _ in run.steps(1):
            stuck_in_the_loader()
    assert capsys.readouterr().err.count("in stuck_in_the_loader") == 1
    assert pillion.open(path).status == "finished"
