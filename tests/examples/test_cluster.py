"""The cluster example under the real torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

import pillion
from tests.forking import forking
from tests.harness import frozen
from tests.ranks import free_port
from tests.waiting import wait_until

SCRIPT = Path(__file__).parents[2] / "examples/cluster.py"


def torchrun(path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or gloo may find a dead rank's address after the restart
    return subprocess.Popen([*launcher, *rendezvous, SCRIPT, path, "--epochs=5", "--fsdp"], env=variables)


def wait_for_step(launcher, path, step):
    wait_until(lambda: (run := pillion.open(path)).status == "running" and run.step >= step, launcher)


def test_a_killed_rank_is_restarted_and_a_terminated_launcher_pauses(path, tmp_path):
    forking(kill_then_terminate_then_finish, path, tmp_path, imports=["sklearn.datasets"])


def kill_then_terminate_then_finish(path, tmp_path):
    assert torchrun(tmp_path / "whole").wait() == 0
    with torchrun(path) as launcher:
        wait_for_step(launcher, path, 30)
        main = json.loads((path / "attempts/0001/environment.json").read_text())["pid"]
        (victim,) = [each for each in psutil.Process(launcher.pid).children() if each.pid != main]
        victim.kill()
        wait_until((path / "attempts/0002").exists, launcher)
        wait_for_step(launcher, path, pillion.open(path).step + 25)
        launcher.terminate()
    paused = pillion.open(path)
    assert (paused.status, paused.checkpoints()[-1].step) == ("paused", paused.step)
    assert torchrun(path).wait() == 0
    run, whole = pillion.open(path), pillion.open(tmp_path / "whole")
    assert frozen([run.load("model"), run.metric("loss")]) == frozen([whole.load("model"), whole.metric("loss")])
