"""A crash after every change to the disk: with all that was written, with only what was synced, and in between."""

import random
import re

import pytest

import pillion
from tests.chaos.disk import job
from tests.chaos.disk.power import Recording, lay_out

RUN = "runs/today/a"

_NEVER_SYNCED = re.compile(r"/(events\.index|git\.diff|code/\S+) is (missing or )?damaged")


def new_run(root):
    return lambda: job.train(root / RUN), 4


def large_resume(root):
    job.train(root / RUN, 2, size=job.LARGE)
    (root / RUN / "checkpoints/.tmp-step-00000004-0001-0009").mkdir()
    (root / RUN / "checkpoints/.tmp-step-00000004-0001-0009/weights.safetensors").touch()
    return lambda: job.train(root / RUN, size=job.LARGE), job.LARGE


def losses(path):
    return [each for each in job.problems(path) if not _NEVER_SYNCED.search(each)]


def crashes(moments, mixtures):
    """Each distinct image, with the newest step that a user can have been told is saved."""
    promised, seen, chance = 0, [], random.Random(0)
    for moment in moments:
        live = moment.after_a_kill()
        for name in (*RUN.split("/"), "checkpoints", "latest"):
            live = live.get(name, {})
        promised = job.step_of(live) if live else promised
        images = [("kill", moment.after_a_kill()), ("power cut", moment.synced_only())]
        for kind, image in [*images, *(("mixture", moment.at_random(chance)) for _ in range(mixtures))]:
            if (promised, image) not in seen:
                seen.append((promised, image))
                yield f"{kind} after {moment.after}", promised, image


@pytest.mark.parametrize("scenario", [new_run, large_resume])
def test_the_last_checkpoint_loads_and_the_run_ends_exactly(scenario, path, scratch, long):
    path.mkdir()
    command, size = scenario(path)
    with Recording(path) as recording:
        command()

    def check(case):
        _, promised, image = case
        lay_out(image, root := scratch())
        if promised:
            job.assert_loads(root / RUN, promised, size)
        job.assert_finishes(root / RUN, size)
        assert losses(root / RUN) == []
        kept = [(each.kind, each.step) for each in pillion.open(root / RUN).checkpoints()]
        assert kept == [("best", 5), ("resume", 6)]

    job.check_each(
        check, list(crashes(recording.moments, 3 if long else 1)), None if long else 20, lambda case: case[0]
    )


def test_a_run_that_has_ended_is_all_on_the_disk(path, scratch):
    path.mkdir()
    with Recording(path) as recording:
        job.train(path / RUN)
    lay_out(recording.moments[-1].synced_only(), root := scratch())
    assert pillion.open(root / RUN).status == "finished"
    assert losses(root / RUN) == []


def test_a_fresh_start_never_loses_the_old_run(path, scratch):
    job.train(path / RUN, 2)
    with Recording(path) as recording:
        job.train(path / RUN, 1, resume="fresh")

    def check(case):
        lay_out(case[2], root := scratch())
        job.assert_loads(old if (old := root / f"{RUN}.old-1").exists() else root / RUN, 2)

    job.check_each(check, list(crashes(recording.moments, 1)), 25, lambda case: case[0])


def test_a_model_file_is_the_old_one_or_the_new_one(path, scratch):
    path.mkdir()
    pillion.save_model(path / "model.safetensors", {"weights": job.weights_at(1)})
    with Recording(path) as recording:
        pillion.save_model(path / "model.safetensors", {"weights": job.weights_at(2)})
    old, new = (each.synced_only()["model.safetensors"] for each in (recording.moments[0], recording.moments[-1]))
    assert old != new == (path / "model.safetensors").read_bytes()
    assert {image["model.safetensors"] for _, _, image in crashes(recording.moments, 10)} == {old, new}
