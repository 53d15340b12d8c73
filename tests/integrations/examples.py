"""The trainers' examples, as commands. `check` runs these, so each Python that they start is its fork."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import pillion
from tests.cli.shell import PILLION, call
from tests.harness import frozen
from tests.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


def finish(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "PillionWarning" not in done.stderr, done.stderr
    return done


def interrupt(command, folder, number):
    """Once there is a checkpoint. SIGKILL goes to all its processes, and another signal to the first alone."""
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: any(folder.glob("checkpoints/step-*")), process)
            (os.killpg if number == signal.SIGKILL else os.kill)(process.pid, number)
            return process.wait()
        finally:
            process.kill()


def lightning_digits(folder, devices):
    def command(name):
        return [sys.executable, EXAMPLES / "lightning_digits.py", folder / name, "--epochs=3", f"--devices={devices}"]

    finish(*command("whole"))
    number = signal.SIGKILL if devices == 1 else signal.SIGTERM
    assert interrupt(command("run"), folder / "run", number) == (-number if devices == 1 else 128 + number)
    assert "pillion: resumed" in finish(*command("run")).stderr
    assert call("diff", folder / "whole", folder / "run").code == 0
    least = 0.9 if devices == 1 else 0.7  # three ranks take a third of the steps
    assert pillion.open(folder / "run").metric("val_accuracy").values[-1] > least
    assert call("report", folder / "run", "-o", folder / "report.html").code == 0
    assert "val_accuracy" in (folder / "report.html").read_text()


TINY_TRAINER = """
import pillion
from tests.integrations import hugging
hugging.transformers.set_seed(0)
with pillion.Run("run") as run:
    run.fit(hugging.trainer_for(lambda _: None, eval_strategy="epoch"))
"""


def drill(folder, name):
    (folder / "train.py").write_text(TINY_TRAINER)
    script = ["train.py"] if name == "trainer" else [EXAMPLES / "lightning_digits.py", "run", "--epochs=1"]
    assert "exact: all" in finish(*PILLION, "drill", "--", sys.executable, *script).stdout


def finetune_distilgpt2(folder, with_a_whole_run):
    def command(name):
        return [sys.executable, EXAMPLES / "finetune_distilgpt2.py", name, "--steps=6", "--length=8", "--every=2"]

    assert interrupt(command("run"), folder / "run", signal.SIGKILL) == -signal.SIGKILL
    assert "pillion: resumed" in finish(*command("run")).stderr
    run = pillion.open("run")
    assert run.metric("loss").steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert call("bundle", "run", "--format", "hf", "-o", "tuned").code == 0

    load, text = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(8)[None]
    trained = load("distilbert/distilgpt2")
    before = trained(text).logits
    trained.load_state_dict(run.load("model"))
    assert torch.equal(load("tuned")(text).logits, trained(text).logits)
    assert not torch.equal(trained(text).logits, before)
    if with_a_whole_run:
        finish(*command("whole"))
        assert frozen(pillion.open("whole").load("model")) == frozen(run.load("model"))
