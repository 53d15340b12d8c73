import time

import pytest

import pillion
from tests.harness import Child, in_child


def new_run(root, at=0.0, steps=1, **environment):
    time.sleep(max(at - time.time(), 0))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with pillion.Run.new(root) as first, pillion.Run.new(root) as second:
            return first.path.name, second.path.name, len(list(first.steps(steps)))


def test_simultaneous_starts_get_folders_of_their_own(tmp_path):
    at = time.time() + 0.5
    outcomes = [child.wait() for child in [Child(new_run, tmp_path, at) for _ in range(8)]]
    assert sorted(name for each in outcomes for name in each.value[:2]) == [f"run-{n:04d}" for n in range(1, 17)]


@pytest.mark.parametrize(
    ("job", "restarts"),
    [("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")],
)
def test_a_restarted_job_finds_its_own_runs_again(tmp_path, job, restarts):
    assert in_child(new_run, tmp_path, **{job: "7"}).value == ("run-0001", "run-0002", 1)
    assert in_child(new_run, tmp_path, **{job: "8"}).value == ("run-0003", "run-0004", 1)
    again = {job: "7", restarts: "1", "PILLION_RESUME": "fresh"}
    assert in_child(new_run, tmp_path, steps=3, **again).value == ("run-0001", "run-0002", 2)
    assert in_child(new_run, tmp_path, **{job: "7"}).value == ("run-0005", "run-0006", 1)


def test_for_config_names_the_folder_by_what_may_not_change(tmp_path):
    def folder(config):
        return pillion.Run.for_config(tmp_path, config, allow_change=["epochs"]).path

    assert folder({"lr": 1, "depth": 2, "epochs": 1}) == folder({"depth": 2, "lr": 1.0, "epochs": 9})
    assert folder({"lr": 1, "depth": 2}) != folder({"lr": 2, "depth": 1})
    assert folder({}).parent == tmp_path
