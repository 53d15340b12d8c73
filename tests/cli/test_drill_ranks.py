"""`pillion drill` on a job of two ranks under the real torchrun."""

import sys

from tests.forking import python
from tests.ranks import free_port

SCRIPT = """
import sys
import torch, torch.distributed as dist
import pillion

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
with pillion.Run(sys.argv[1]) as run:
    s = run.track(weight=torch.zeros(3))
    for _ in run.steps(100):
        gradient = torch.randn(3)
        dist.all_reduce(gradient)
        s.weight -= gradient
        run.log(loss=s.weight.norm())
"""


def test_two_ranks_pass_a_drill_whose_kills_torchrun_does_not_undo(path, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = python("-m", "pillion", "drill", "--steps=2", "--", *torchrun, *rendezvous, script, path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("exact: the first 2 steps, bit for bit")
    assert "resumes from step 1 " in result.stdout and "warned" not in result.stdout
    assert not path.exists()
