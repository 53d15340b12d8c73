import numpy as np
import pytest

import pillion


def train(path):
    with pillion.Run(path) as run:
        s = run.track(weights=np.zeros(1 << 20))
        for _ in run.steps(2):
            s.weights += 1


def test_a_save_that_would_not_fit_in_the_grace_time_is_reported_at_the_start(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PILLION_GRACE", "0.0001")
    train(tmp_path / "no launcher")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.warns(pillion.PillionWarning, match="A save takes about .* SLURM kills the job 0.0001 s after"):
        train(path)
    assert not list(path.glob("checkpoints/.tmp*"))
    monkeypatch.delenv("PILLION_GRACE")
    train(tmp_path / "default")
