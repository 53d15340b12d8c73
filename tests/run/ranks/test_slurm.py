"""Jobs under SLURM and submitit, with stand-ins for `srun` and `scontrol`."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import pillion
from tests.harness import in_child
from tests.ranks import free_port, on_ranks, values
from tests.waiting import wait_until

ROOT = Path(__file__).parents[3]
SBATCH = ROOT / "examples/cluster.sbatch"
TASK = {"SLURM_JOB_ID": "70", "SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"}
STEPS = 6


class Cluster:
    """Its `scontrol` notes each call, and the checkpoints that exist by then."""

    def __init__(self, folder):
        self.runs, self._calls, self._programs = folder / "runs", folder / "calls", folder / "bin"
        self._programs.mkdir()
        self._calls.touch()
        self.install("scontrol", f'echo "$@" $(ls "{self.runs}"/*/checkpoints | grep -o "^step-[0-9]*") >> "$CALLS"')
        self.install("srun", 'exec "$@"')
        self.install("torchrun", f'exec "{sys.executable}" -m torch.distributed.run "$@"')
        self.job = {
            "PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}",
            "CALLS": str(self._calls),
            "SLURM_JOB_ID": "77",
        }

    def install(self, name, body):
        (self._programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (self._programs / name).chmod(0o755)

    def calls(self):
        return self._calls.read_text().splitlines()

    @contextlib.contextmanager
    def sbatch(self, *arguments, **variables):
        node = {"SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1"}
        node |= {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        folder = self.runs.parent
        (folder / "examples").symlink_to(ROOT / "examples")
        environment = os.environ | self.job | node | variables
        with subprocess.Popen(["bash", SBATCH, *arguments], cwd=folder, env=environment) as shell:
            try:
                yield shell
            finally:
                if shell.poll() is None:
                    for each in [*psutil.Process(shell.pid).children(recursive=True), shell]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            each.kill()


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def warn(shell):
    """As SLURM would, going by the script's own line."""
    (name,) = re.findall(r"^#SBATCH --signal=B:(\w+)@", SBATCH.read_text(), re.MULTILINE)
    shell.send_signal(signal.Signals[f"SIG{name}"])


@pytest.mark.usefixtures("only_long")
def test_the_warning_pauses_both_ranks_under_torchrun_and_then_the_job_is_requeued(cluster):
    path = cluster.runs / "job-70_3"
    with cluster.sbatch("--epochs=10000", "--fsdp", **TASK) as shell:
        wait_until(lambda: pillion.open(path).step >= 3, shell)
        (launcher,) = psutil.Process(shell.pid).children()
        ranks = [each for each in launcher.children() if "RANK" in each.environ()]
        try:
            warn(shell)
            assert shell.wait() == 0
            assert [each.is_running() for each in ranks] == [False, False]
        finally:
            for each in filter(psutil.Process.is_running, ranks):
                each.kill()
    run = pillion.open(path)
    last = run.checkpoints()[-1]
    assert (run.status, last.kind, last.step) == ("paused", "resume", run.step)
    assert run.load("model")["0.weight"].shape == (16, 1, 3, 3)  # half of which each rank wrote
    (call,) = cluster.calls()
    assert call.startswith("requeue 70_3 ") and call.endswith(f"step-{run.step:08d}")


@pytest.mark.parametrize("status", [0, 1])
def test_a_job_that_ends_without_a_warning_is_not_requeued(cluster, status):
    cluster.install("torchrun", f"exit {status}")
    with cluster.sbatch() as shell:
        assert (shell.wait(), cluster.calls()) == (status, [])


def test_a_job_that_finishes_after_its_warning_is_not_requeued(cluster, tmp_path):
    cluster.install("torchrun", "trap 'exit 0' USR1; touch ready; while :; do sleep 0.05; done")
    with cluster.sbatch() as shell:
        wait_until((tmp_path / "ready").exists, shell)
        warn(shell)
        assert (shell.wait(), cluster.calls()) == (0, [])


def count(root, at_step_two=lambda: None, **options):
    with pillion.Run.new(root, **options) as run:
        s, first = run.track(total=np.zeros(1)), None
        for step in run.steps(STEPS):
            first = step if first is None else first
            s.total += run.mean(step)  # which keeps the ranks in step
            if step == 2:
                at_step_two()
    return run.path.name, first, s.total.item()


def with_a_time_limit(rank, root, variables):
    os.environ.update(variables, SLURM_PROCID=str(rank))
    return count(root, plugins=[pillion.TimeLimit(after="slurm", requeue=True)])


@pytest.mark.parametrize("size", [1, 2])
def test_a_time_limit_requeues_once_and_the_job_finds_its_folder_again(cluster, size):
    def start(seconds_left, **variables):
        variables |= cluster.job | TASK | {"SLURM_JOB_END_TIME": str(int(time.time()) + seconds_left)}
        return on_ranks(with_a_time_limit, cluster.runs, variables, size=size)

    outcomes = start(0)
    step = pillion.open(cluster.runs / "run-0001").step
    assert [each.warnings for each in outcomes] == [[]] * size
    assert outcomes[0].code == 75
    assert cluster.calls() == [f"requeue 70_3 step-{step:08d}"]
    assert values(start(3600, SLURM_RESTART_COUNT="1")) == [("run-0001", step, 15)] * size
    assert len(cluster.calls()) == 1


def folder_of(root, variables):
    os.environ.update(variables)
    return count(root)[0]


@pytest.mark.parametrize("variable", ["SLURM_ARRAY_TASK_ID", "SLURM_PROCID"])
def test_each_task_of_a_requeued_job_finds_its_own_folder(cluster, variable):
    def start(task, **variables):
        return in_child(folder_of, cluster.runs, cluster.job | {variable: task} | variables).value

    assert [start(task) for task in "01"] == ["run-0001", "run-0002"]
    assert [start(task, SLURM_RESTART_COUNT="1") for task in "012"] == ["run-0001", "run-0002", "run-0003"]


def test_a_restart_that_torchrun_does_not_count_finds_its_folder_too(tmp_path):
    """This process plays the agent of a node on which no rank has failed."""
    script = [sys.executable, "-c", "import pillion\nwith pillion.Run.new('.') as run: print(run.path.name)"]
    variables = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_RESTART_COUNT": "0", "GROUP_RANK": "0"}

    def folder(*wrapper):
        return subprocess.check_output([*wrapper, *script], cwd=tmp_path, env=os.environ | variables, text=True).strip()

    assert [folder(), folder(), folder("sh", "-c", '"$@"; true', "sh")] == ["run-0001", "run-0001", "run-0002"]


class Checkpointable:
    def __init__(self, root, signals):
        self.root, self.signals = root, signals

    def __call__(self):
        return count(self.root, lambda: [signal.raise_signal(each) for each in self.signals])

    def checkpoint(self):
        return sys.modules["submitit"].helpers.DelayedSubmission(Checkpointable(self.root, []))


def submitit_task(rank, root, variables, signals):
    """What `srun python -m submitit.core._submit` does in a job that submitit has submitted."""
    from submitit.core import submission, utils

    os.environ.update(variables, SLURM_PROCID=str(rank), SUBMITIT_EXECUTOR="slurm")
    logs = root.with_name(f"logs-{rank}")
    paths = utils.JobPaths(logs, job_id=variables["SLURM_JOB_ID"], task_id=rank)
    if not logs.exists():
        logs.mkdir()
        delayed = utils.DelayedSubmission(Checkpointable(root, signals))
        delayed.set_timeout(60, 3)
        delayed.dump(paths.submitted_pickle)
    submission.process_job(logs)
    return utils.pickle_load(paths.result_pickle)


@pytest.mark.parametrize(
    ("size", "signals"), [(1, [signal.SIGUSR2]), (2, [signal.SIGUSR2]), (1, [signal.SIGTERM, signal.SIGUSR2])]
)
def test_submitit_requeues_once_the_pause_is_durable(cluster, size, signals):
    outcomes = on_ranks(submitit_task, cluster.runs, cluster.job, signals, size=size)
    assert pillion.open(cluster.runs / "run-0001").status == "paused"
    assert cluster.calls() == ["requeue 77 step-00000003"], outcomes[0].output
    again = on_ranks(submitit_task, cluster.runs, cluster.job | {"SLURM_RESTART_COUNT": "1"}, [], size=size)
    assert values(again) == [("success", ("run-0001", 3, 15))] * size
