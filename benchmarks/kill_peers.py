"""The same kills and the same damage for pillion, its peers, and trainers under it. Prints a Markdown table."""

import argparse
import collections
import contextlib
import ctypes
import hashlib
import importlib.metadata
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import torch
from kill_loops import LOOPS, SAVE_EVERY, Job

FORK = multiprocessing.get_context("fork")
PACKAGES = ("torch", "torchdata", "lightning", "transformers", "accelerate")
RESUMES = 8
KILLS = 40
LARGE = Job(width=1024, epochs=1000)  # 13 MB with Adam's moments
STOP = 2 * SAVE_EVERY + 3


class Seen(ctypes.Structure):
    _fields_ = (
        *(("first", ctypes.c_long), ("step", ctypes.c_long)),
        *(("saving", ctypes.c_bool), ("go_on", ctypes.c_bool), ("weights", ctypes.c_char * 64)),
    )


class Attempt:
    """One start of a loop, in a process group of its own. It stands still at the step `hold_at`."""

    def __init__(self, loop, job, folder, hold_at=None):
        self.seen, self._hold_at = FORK.RawValue(Seen, -1, -1), hold_at
        self.process = FORK.Process(target=self._main, args=(loop, job, folder))

    def __enter__(self):
        self.process.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    def reaches(self, step):
        while self.seen.step < step and self.process.is_alive():
            time.sleep(0.002)
        return self.seen.step >= step

    def step(self, number):
        if self.seen.first < 0:
            self.seen.first = number
        self.seen.step = number
        while number == self._hold_at and not self.seen.go_on:
            time.sleep(0.01)

    def saving(self, save):
        def watched(*args, **kwargs):
            self.seen.saving = True
            result = save(*args, **kwargs)
            self.seen.saving = False
            return result

        return watched

    def _main(self, loop, job, folder):
        os.setsid()
        tempfile.tempdir = str(folder.parent)
        log = os.open(folder.parent / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        weights = torch.nn.utils.parameters_to_vector(loop(job, folder, self).parameters())
        self.seen.weights = hashlib.sha256(weights.detach().numpy()).hexdigest().encode()


def to_the_end(loop, job, folder):
    with Attempt(loop, job, folder) as attempt:
        attempt.process.join()
    assert attempt.seen.weights, (folder.parent / "log").read_text()
    return attempt.seen


def kill_at(step, loop, job, folder):
    """With no save under way."""
    with Attempt(loop, job, folder, step) as attempt:
        assert attempt.reaches(step), (folder.parent / "log").read_text()
        while attempt.seen.saving:
            time.sleep(0.01)


def restart(loop, job, folder):
    """The step that a new start trains from, or None if it fails."""
    with Attempt(loop, job, folder) as attempt:
        return attempt.seen.first if attempt.reaches(0) else None


def exact_resumes(loop, job, folder):
    expected, exact = to_the_end(loop, job, folder).weights, 0
    shutil.rmtree(folder)
    assert to_the_end(loop, job, folder).weights == expected, "two runs with no kill differ"
    for step in random.Random(0).sample(range(SAVE_EVERY + 1, 35), RESUMES):
        shutil.rmtree(folder)
        kill_at(step, loop, job, folder)
        seen = to_the_end(loop, job, folder)
        assert seen.first > 0, "it started over"
        exact += seen.weights == expected
    return f"{exact} of {RESUMES}"


def failed_restarts(loop, folder):
    """Each kill comes at a random moment of the ten steps after a save. A start that starts over has failed too."""
    chance, kills, failures = random.Random(0), collections.Counter(), collections.Counter()
    in_save = None
    while kills.total() < KILLS:
        with Attempt(loop, LARGE, folder) as attempt:
            resumed = attempt.reaches(0) and attempt.seen.first > 0
            if in_save is not None:
                kills[in_save] += 1
                failures[in_save] += not resumed
            if in_save is None or resumed:
                assert attempt.reaches(attempt.seen.first + 1)
                began = time.monotonic()
                assert attempt.reaches(attempt.seen.first + 1 + 2 * SAVE_EVERY)
                time.sleep(chance.uniform(0, time.monotonic() - began))
        if in_save is None or resumed:
            in_save = attempt.seen.saving
        else:
            shutil.rmtree(folder)
            in_save = None
    return [f"{failures[each]} of {kills[each]}" for each in (False, True)]


def after_damage(damage, loop, folder):
    kill_at(STOP, loop, LARGE, folder)
    newest = max((each for each in folder.rglob("*") if each.stat().st_size > 1 << 20), key=os.path.getmtime)
    newest.write_bytes(damage(bytearray(newest.read_bytes())))
    outcomes = {2 * SAVE_EVERY: "loads it", SAVE_EVERY: "takes the one before", 0: "starts over", None: "fails"}
    return outcomes[restart(loop, LARGE, folder)]


def flip_a_byte(data):
    data[len(data) // 2] ^= 0x10
    return data


def after_sigterm(loop, folder):
    with Attempt(loop, Job(), folder, STOP) as attempt:
        assert attempt.reaches(STOP)
        attempt.process.terminate()
        time.sleep(0.5)
        attempt.seen.go_on = True
        attempt.process.join()
    return "saves" if restart(loop, Job(), folder) >= STOP else "does not save"


def second_writer(loop, folder):
    with Attempt(loop, Job(), folder, STOP) as first:
        assert first.reaches(STOP)
        return "refused" if restart(loop, Job(), folder) is None else "trains too"


TRIALS = {
    ("Exact mid-epoch resumes, with a shuffle only",): lambda loop, at: [exact_resumes(loop, Job(noisy=False), at)],
    ("… with augmentation and dropout too",): lambda loop, at: [exact_resumes(loop, Job(), at)],
    ("Restarts that failed, after a SIGKILL between saves", "… after a SIGKILL during a save"): failed_restarts,
    ("The newest checkpoint has a flipped byte",): lambda loop, at: [after_damage(flip_a_byte, loop, at)],
    ("… is cut short",): lambda loop, at: [after_damage(lambda data: data[: len(data) // 2], loop, at)],
    ("On SIGTERM",): lambda loop, at: [after_sigterm(loop, at)],
    ("A second process on the same folder",): lambda loop, at: [second_writer(loop, at)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", help=f"some of {', '.join(LOOPS)}; by default all")
    tools = parser.parse_args().tools or list(LOOPS)
    torch.set_num_threads(1)
    print(", ".join(f"{each} {importlib.metadata.version(each)}" for each in PACKAGES))
    print("\n| |", " | ".join(tools), "|\n|---|" + "---|" * len(tools))
    for rows, trial in TRIALS.items():
        columns = []
        for tool in tools:
            with tempfile.TemporaryDirectory() as scratch:
                columns.append(trial(LOOPS[tool], Path(scratch, "run")))
        for cells in zip(rows, *columns, strict=True):
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
