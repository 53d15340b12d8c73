"""`pillion drill` on a job of two ranks under the real torchrun."""

import sys
from pathlib import Path

from tests.cli.shell import call
from tests.ranks import free_port

SCRIPT = Path(__file__).parents[2] / "examples/cluster.py"


def test_the_cluster_example_passes_its_drill_and_its_real_folder_is_left_alone(path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = call("drill", "--steps=2", "--", *torchrun, *rendezvous, SCRIPT, path, "--fsdp")
    assert result.code == 0, result.out + result.err
    assert result.out.startswith("exact: the first 2 steps, bit for bit")
    assert "resumes from step 1 " in result.out and "warned" not in result.out
    assert not path.exists()
