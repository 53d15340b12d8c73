"""A run is changed from the shell, with no edit to its script, and the readers say what held when."""

import shlex
import subprocess
import sys

import pytest

import pillion
from tests.cli.shell import call
from tests.history.written import Written

SCRIPT = """
import argparse, pillion
parser = argparse.ArgumentParser()
for flag, default in {"--out": "run", "--lr": 0.5, "--steps": 4, "--note": ""}.items():
    parser.add_argument(flag, type=type(default), default=default)
args = parser.parse_args()
with pillion.Run(args.out, config=args, defaults=False, plugins=[pillion.Checkpoint(every=2, keep=9)]) as run:
    s = run.track(rate=args.lr, value=1.0)
    for step in run.steps(args.steps):
        s.value -= s.rate * s.value
        run.log(value=s.value)
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda *flags: subprocess.run([sys.executable, "train.py", *flags], capture_output=True, text=True)


def paste(output):
    command = next(line for line in output.splitlines() if line.startswith("  PILLION_"))
    return subprocess.run(command, shell=True, capture_output=True, text=True)


def test_the_printed_commands_change_the_run_and_each_reader_says_from_which_step(train):
    note = "it's $(here)"
    train("--note", note)
    refused = train("--note", note, "--lr", "0.25", "--steps", "5")
    assert f"PILLION_ALLOW_CHANGE=lr,steps {shlex.quote(sys.executable)} train.py" in refused.stderr
    warned = paste(refused.stderr)
    assert warned.returncode == 0 and "rate is 0.5, not 0.25" in warned.stderr
    changed = paste(warned.stderr.replace("--steps 5", "--steps 7"))
    assert "from step 6 on" in changed.stderr and "Warning" not in changed.stderr
    assert pillion.open("run").load("value") == 0.5**5 * 0.75**2

    rows = call("show", "run").rows()
    assert ["from", "step", "5", "config", "lr", "0.5", "->", "0.25"] in rows
    assert ["from", "step", "6", "settings", "rate", "0.5", "->", "0.25"] in rows
    assert "4, 5 from step 5, 7 from step 6" in call("compare", "run").out
    assert call("compare", "run", "--json").json()[0]["changes.settings.rate"] == [[0, 0.5], [6, 0.25]]


def test_a_forks_first_start_takes_any_config_and_its_second_does_not(path, capsys):
    def start(folder, **config):
        with pillion.Run(folder, config=config, defaults=False) as run:
            run.track(value=0)
            list(run.steps(config["steps"]))

    start(path, out="a", steps=2)
    fork = path.with_name("fork")
    assert call("fork", path, fork).code == 0
    start(fork, out="b", steps=3)
    assert "(out: 'a' -> 'b'; steps: 2 -> 3)" in capsys.readouterr().err
    with pytest.raises(pillion.ConfigMismatch):
        start(fork, out="b", steps=4)


def test_a_command_with_a_secret_is_not_printed_and_any_key_can_be_listed(path, monkeypatch):
    pillion.Run(path, config={"a, b": 1}).start().close()
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--api-key", "hunter2"])
    with pytest.raises(pillion.ConfigMismatch, match=r"before your command:\n  PILLION_ALLOW_CHANGE='a\?\?b'$"):
        pillion.Run(path, config={"a, b": 2}).start()
    monkeypatch.setenv("PILLION_ALLOW_CHANGE", " other , a??b,")
    pillion.Run(path, config={"a, b": 2}).start().close()


def test_the_variable_does_not_lead_a_sweep_to_another_folder(tmp_path, monkeypatch):
    before = pillion.Run.for_config(tmp_path, {"lr": 1, "epochs": 2}).path
    monkeypatch.setenv("PILLION_ALLOW_CHANGE", "epochs")
    assert pillion.Run.for_config(tmp_path, {"lr": 1, "epochs": 2}).path == before


def test_a_replay_from_before_a_change_names_it(train, monkeypatch):
    train()
    monkeypatch.setenv("PILLION_ALLOW_CHANGE", "lr,steps")
    monkeypatch.setenv("PILLION_PREFER_SCRIPT", "rate")
    train(*(flags := ["--lr", "0.25", "--steps", "6"]))
    result = call("replay", "run", "--step", "3", "--", sys.executable, "train.py", *flags)
    assert result.code == 1 and "not tracked" not in result.out
    assert "lr is 0.25, and was 0.5 (changed at step 5)" in " ".join(result.out.split())


def test_show_keeps_the_decimals_of_a_large_value(path):
    with Written(path) as attempt:
        attempt.log(1, loss=12345.678, tokens=123456789.0)
    shown = call("show", path).out.split()
    assert "12,345.68" in shown and "123,456,789" in shown
