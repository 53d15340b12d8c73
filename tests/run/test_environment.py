"""Each attempt records what it ran on, and no credential."""

import json
import os
import subprocess
import sys

import pytest

from pillion.state import masking
from tests.harness import folder_state

SCRIPT = """
import argparse, sys, numpy as np, pillion, layers, huge
parser = argparse.ArgumentParser()
for flag in ("--hf-token", "--data", "--password", "--tokenizer"):
    parser.add_argument(flag)
with pillion.Run("run", config=parser.parse_args()) as run:
    import late
    s = run.track(weights=np.zeros((3, 4)))
    for _ in run.steps(2):
        s.weights += 1
assert not {"torch", "jax"} & sys.modules.keys()
"""


def test_the_record_of_a_real_script_in_a_git_checkout(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    def run():
        arguments = ["--hf-token", "SECRET1", "--data=s3://me:SECRET2@bucket/x?sig=SECRET3", "--password=SECRET4"]
        variables = {**os.environ, "MY_KEY": "SECRET5", "SLURM_JOB_ID": "42", "SLURM_JWT": "SECRET6"}
        command = [sys.executable, "train.py", *arguments, "--tokenizer", "gpt2"]
        return subprocess.run(command, cwd=tmp_path, env=variables, check=True, capture_output=True, text=True).stderr

    files = {"train.py": SCRIPT, "layers.py": "A = 1\n", "late.py": "", "huge.py": "#" * (2 << 20), ".env": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    git("init")
    git("remote", "add", "origin", "https://SECRET7@example.com/me/repo")
    git("add", ".")
    git("commit", "-m", "start")
    (tmp_path / "layers.py").write_text("A = 2\n")
    (tmp_path / ".env").write_text("API_KEY=SECRET8\n")
    run()

    attempt = tmp_path / "run/attempts/0001"
    record = json.loads((attempt / "environment.json").read_text())
    assert record["command"][1:4] == ["train.py", "--hf-token", "***"] and record["command"][-1] == "gpt2"
    assert (record["git"]["commit"], record["git"]["dirty"]) == (git("rev-parse", "HEAD"), True)
    assert (record["slurm_job_id"], record["parameters"]) == ("42", {"weights": {"total": 12}})
    assert record["host"] == os.uname().nodename and "numpy" in record["packages"]
    assert "+A = 2" in (attempt / "git.diff").read_text()
    assert sorted(each.name for each in (attempt / "code").iterdir()) == ["late.py", "layers.py", "train.py"]
    assert record["code"]["left_out"] == ["huge.py"]
    assert not [name for name, data in folder_state(tmp_path / "run").items() if data and b"SECRET" in data]

    assert "same code" in run()
    (tmp_path / "layers.py").write_text("A = 30\n")
    assert "already finished, at step 2 (the code has changed since)" in run()


GENERATES = """
import importlib, os, pathlib, sys, tempfile, pillion
with tempfile.TemporaryDirectory() as folder:
    sys.path.append(folder)
    for name in (f"__autograph_generated_file{os.getpid()}", "_remote_module_non_scriptable"):
        pathlib.Path(folder, name + ".py").write_text(f"AT = {os.getpid()}")
        importlib.invalidate_caches()
        importlib.import_module(name)
    with pillion.Run("run") as run:
        list(run.steps(1))
"""


def test_modules_that_tensorflow_and_torch_generate_are_not_the_scripts_code(tmp_path):
    (tmp_path / "train.py").write_text(GENERATES)
    for _ in range(2):
        said = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "same code" in said.stderr


@pytest.mark.parametrize("name", ["token", "--hub_token", "wandb.api_key", "dbPassword", "AWS_SECRET_ACCESS_KEY"])
def test_names_of_secrets(name):
    assert masking.mask_arguments([f"{name}=x"]) == [f"{name}=***"]


@pytest.mark.parametrize("name", ["--tokenizer", "--max-tokens", "pad_token", "sort_key", "--author"])
def test_names_that_only_resemble_them(name):
    assert masking.mask_arguments([f"{name}=x", name, "x"]) == [f"{name}=x", name, "x"]
