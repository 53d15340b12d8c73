"""One run that is killed until it is let finish, and then compared with the same run that never was."""

import functools
import re
import shutil
import tempfile
from pathlib import Path

from tests.chaos.sigkill import killer, remains
from tests.chaos.sigkill.loops import STEPS, Job

CRITICAL = ("start-up", "restore", "save: copy", "save: write", "prune")


def killed_run(job, folder, chance, kills, wanted):
    """Kills it so many times, if it lasts, and aims the last kills at what is wanted. Returns where they landed."""
    board, expected = _reference(job.loop, folder)
    home, landed, lost_disk = _new_home(folder), [], False
    with killer.leaving_no_process(home):
        while True:
            missing, left = sorted(wanted - set(landed)), kills - len(landed)
            goes_on = left and landed.count("shut-down") < 2
            likely = ["download"] * 20 if lost_disk and not (home / "run").exists() else []
            aim = _random_aim(job, chance, missing if left <= len(missing) else (), likely) if goes_on else None
            outcomes, place = killer.attempt(job, home, board, aim)
            _assert_healthy(outcomes, was_killed=bool(place), lost_disk=lost_disk)
            if not place:
                break
            landed.append(place)
            if aim.scope == "machine" and job.trackers == ("tensorboard",) and chance.random() < 0.25:
                shutil.rmtree(home / "run", ignore_errors=True)  # the next machine has only the mirror
                lost_disk = True
    found = _result_of(job, home, outcomes)
    if lost_disk:  # captures are not mirrored, and older resume points are not fetched
        found |= {"captures": expected["captures"] | found["captures"], "checkpoints": expected["checkpoints"]}
    assert not (keys := _differences(found, expected)), f"other {keys} in {home}, after kills in {landed}"
    shutil.rmtree(home)
    return landed


def _random_aim(job, chance, wanted, likely):
    if wanted or chance.random() < 0.7:
        activity = chance.choice(wanted or [*CRITICAL, *CRITICAL, "rollback", *likely])
        entry, delay = 0 if activity in ("start-up", "rollback") else chance.randrange(2), chance.random()
    else:
        activity, entry, delay = "elsewhere", 0, chance.uniform(0, 0.5)
    (scope,) = chance.choices(["process", "group", "machine"], [5, 3, 2])
    return killer.Aim(activity, entry, delay, chance.randrange(job.ranks), scope)


@functools.cache
def _reference(loop, folder):
    """The same job with no kill. It also shows how long each activity takes."""
    job, home = Job(loop), _new_home(folder)
    board = killer.Board(home / "board", job.ranks)
    with killer.leaving_no_process(home):
        outcomes, _ = killer.attempt(job, home, board)
    _assert_healthy(outcomes)
    result = _result_of(job, home, outcomes)
    assert [step for step, _ in result["metrics"]["loss"]] == list(range(1, STEPS + 1))
    assert {("skip", 3), ("skip", 8)} <= set(result["events"]), "a NaN and a spike were to be skipped"
    assert [kind for kind, _ in result["events"]].count("rollback") == 2
    assert (len(result["best"]), len(result["captures"]), len(result["media files"])) == (2, 6, 2)
    return board, result


def _new_home(folder):
    home = Path(tempfile.mkdtemp(dir=folder)).resolve()
    (home / "tmp").mkdir()
    return home


def _assert_healthy(outcomes, *, was_killed=False, lost_disk=False):
    """No warning, but for those that are true."""
    true = ["non-finite"]
    true += ["Rank . (did not answer|has left)", "store is gone"] if was_killed else []
    true += ["was saved and is gone"] if lost_disk else []  # before the first checkpoint had reached the mirror
    for outcome in outcomes:
        assert was_killed or outcome.code == 0, outcome.output
        assert not (warned := [each for each in outcome.warnings if not re.search("|".join(true), each)]), warned


def _result_of(job, home, outcomes):
    run = remains.of_run(home / "run")
    assert not (keys := _differences(remains.of_run(home / "mirror"), run)), f"the mirror in {home} has other {keys}"
    assert not (debris := remains.debris(home)), f"debris in {home}: {debris}"
    assert not (problems := remains.problems(home / "run")), problems
    for tracker in job.trackers:
        sent, logged = remains.curves(tracker, home)
        assert sent == logged, f"{tracker} in {home} lacks {logged - sent}, and has {sent - logged} too many"
    return {"state": [each.value for each in outcomes], **run, **remains.of_folder(home / "run")}


def _differences(found, expected):
    return [key for key in expected if found[key] != expected[key]]
