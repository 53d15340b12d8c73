"""Kill digits.py three times with SIGKILL, and show that it still ends with the weights of a plain loop."""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import digits
import torch
from torch.nn import functional as F

import pillion


def plain_loop(epochs):
    model, optimizer, scheduler, loader, held_out = digits.set_up(epochs)
    for _ in range(epochs):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        scheduler.step()
    return model.state_dict(), digits.evaluate(model, *held_out)["accuracy"].item(), epochs * len(loader)


def kill_after(command, path, step):
    """From outside and with no warning, as a preemption would."""
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with contextlib.suppress(pillion.PillionError):  # the folder is not there yet
                if (run := pillion.open(path)).status == "running" and run.step >= step:
                    process.kill()
            time.sleep(0.05)
    if process.returncode != -signal.SIGKILL:
        sys.exit(f"The script ended with status {process.returncode} before it could be killed.")


def main(root, epochs):
    print(f"1. A plain loop without pillion, {epochs} epochs", flush=True)
    expected, accuracy, steps = plain_loop(epochs)
    print(f"   accuracy on 360 held-out digits: {accuracy:.2%}\n")

    path = pillion.Run.new(root).path
    command = [sys.executable, str(Path(__file__).with_name("digits.py")), str(path), f"--epochs={epochs}"]
    print("2. The same loop with pillion, killed three times", flush=True)
    for share in (0.1, 0.3, 0.5):
        kill_after(command, path, steps * (share + random.uniform(0, 0.05)))
        print(f"   SIGKILL near step {pillion.open(path).step} of {steps}; the same command again", flush=True)
    subprocess.run(command, check=True)

    run = pillion.open(path)
    weights = run.load("model")
    equal = [name for name in expected if torch.equal(weights[name], expected[name])]
    print(f"\n3. {len(equal)} of {len(expected)} tensors are bit-identical to the plain loop's")
    print(f"   accuracy on 360 held-out digits: {run.metric('val/accuracy').values[-1]:.2%}")
    print(f"   the loss curve has {len(run.metric('loss').steps)} points for {steps} steps")
    print(flush=True)
    subprocess.run([sys.executable, "-m", "pillion", "report", path, "-o", path.with_suffix(".html")], check=True)
    sys.exit(0 if len(equal) == len(expected) else "The weights differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="runs/demo")
    parser.add_argument("--epochs", type=int, default=30)
    main(**vars(parser.parse_args()))
