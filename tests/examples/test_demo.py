import re
from pathlib import Path

import pillion
from tests.forking import python

DEMO = Path(__file__).parents[2] / "examples/demo.py"


def test_the_demo_is_killed_three_times_and_ends_with_the_plain_loops_weights(tmp_path):
    done = python(DEMO, "--root", tmp_path, "--epochs=10", imports=["sklearn.datasets"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("SIGKILL") == 3 and "11 of 11 tensors are bit-identical" in done.stdout
    plain, resumed = re.findall(r"digits: ([0-9.]+)%", done.stdout)
    assert plain == resumed and float(plain) > 95
    assert "val/accuracy" in (tmp_path / "run-0001.html").read_text()
    assert "Warning" not in done.stderr
    assert pillion.open(tmp_path / "run-0001").metric("loss").steps.tolist() == list(range(1, 451))
