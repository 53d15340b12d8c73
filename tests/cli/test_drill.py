"""`pillion drill`, run as a user runs it, on scripts with and without planted faults."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.cli.shell import PILLION
from tests.forking import python
from tests.harness import folder_state
from tests.waiting import is_alive, wait_until

SET_UP = """
import os, sys, time
import numpy as np
import pillion

def note(name, text=""):
    with open(name, "a") as file:
        print(text, file=file)

class Decay:
    def __init__(self):
        self.count = 0
    def step(self):
        self.count += 1
    def state_dict(self):
        return {"count": self.count}
    def load_state_dict(self, state):
        self.count = state["count"]

note("starts", os.getpid())
np.random.seed(0)
w = np.ones(3)
"""

FAULTY = """
fault = sys.argv[1]
w += np.random.default_rng(None if fault == "unseeded" else 0).normal(size=3)
scheduler, rng, momentum = Decay(), np.random.default_rng(1), np.zeros(3)
with pillion.Run("runs/real") as run:
    things = {"w": w, "scheduler": scheduler, "rng": rng, "velocity": momentum}
    s = run.track(**{name: each for name, each in things.items() if name != fault})
    del things
    for step in run.steps(1000):
        velocity = 0.9 * (momentum if fault == "velocity" else s.velocity) + w + rng.normal(size=3)
        if fault == "velocity":
            momentum = velocity
        else:
            s.velocity = velocity
        w -= 0.1 * 0.5 ** (scheduler.count // 5) * velocity
        scheduler.step()
        run.log(loss=w @ w, step_time=time.time())
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test also pins that the drill leaves no scratch file, no process and no real run folder."""
    with tempfile.TemporaryDirectory() as folder:  # short, since loader workers put Unix sockets there
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.chdir(tmp_path)
        yield
        assert not list(Path(folder).glob("pillion-*"))
    assert not any(map(is_alive, noted("starts")))
    assert not os.path.exists("runs")


def noted(name):
    if not os.path.exists(name):
        return []
    with open(name) as file:
        return file.read().splitlines()


def script(body):
    with open("train.py", "w") as file:
        file.write(SET_UP + textwrap.dedent(body))
    return [sys.executable, "train.py"]


def drill(command, *options):
    return python("-m", "pillion", "drill", *options, "--", *command)


def assert_verdict(result, beginning, *phrases):
    assert result.stdout.startswith(beginning), result.stdout + result.stderr
    assert result.returncode == (0 if beginning.startswith("exact") else 1)
    for phrase in phrases:
        assert phrase in result.stdout


def test_weights_that_are_not_finite_at_a_resume_point_are_not_taken_for_untracked_state():
    body = """
    with pillion.Run("runs/real", defaults=False) as run:
        run.track(w=w)
        for step in run.steps(30):
            w[:] = np.nan if step == 6 else step
    """
    result = drill(script(body))
    assert result.returncode and not result.stdout
    assert "By step 7, w had turned non-finite" in " ".join(result.stderr.split())


LATE_LEARNER = """
import torch
torch.manual_seed(0)
model, buffer = torch.nn.Linear(4, 1), torch.zeros(300, 4)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
with pillion.Run("runs/real", defaults=False) as run:
    run.track(model=model, buffer=buffer)
    scratch = torch.zeros(4)
    for step in run.steps(300):
        buffer[step] = scratch.normal_()
        if step >= 100:
            optimizer.zero_grad()
            model(buffer[torch.randint(step, (8,))]).square().mean().backward()
            optimizer.step()
"""


def test_it_goes_on_until_the_weights_have_changed_and_names_state_ahead_of_scratch():
    result = drill(script(LATE_LEARNER))
    assert_verdict(result, "inexact resume", "not brought back by the resume: optimizer (Adam), scratch.")
    assert "killed after step 121" in result.stderr


def test_it_says_that_no_weight_changed():
    assert_verdict(drill(script(LATE_LEARNER), "--steps", "20"), "exact", "Note: no weight changed in these steps")


def test_the_repaired_script_is_exact_in_four_starts():
    result = subprocess.run([*PILLION, "drill", "--", *script(FAULTY), "none"], capture_output=True, text=True)
    assert_verdict(result, "exact: the first 30 steps", "from step 7 and from step 17")
    assert len(result.stdout.splitlines()) == 2 and "\x1b" not in result.stdout + result.stderr
    assert len(noted("starts")) == 4


@pytest.mark.parametrize(
    ("fault", "step", "suspect"),
    [("scheduler", 8, "scheduler (Decay)"), ("rng", 8, "rng (Generator)"), ("velocity", 8, "momentum")],
)
def test_untracked_state_is_caught_and_named(fault, step, suspect):
    result = drill([*script(FAULTY), fault])
    phrases = f"from step 7 first differs at step {step}", "tracked w differs", "metric loss is", f"resume: {suspect}."
    assert_verdict(result, "inexact resume", *phrases)
    assert len(noted("starts")) == 3


def test_an_unseeded_start_is_told_from_an_inexact_resume():
    result = drill([*script(FAULTY), "unseeded"])
    assert_verdict(result, "not deterministic", "at step 0", "tracked w differs", "Seed every generator")
    assert len(noted("starts")) == 2


UNREPEATABLE = """
import torch
with pillion.Run("runs/real", defaults=False) as run:
    run.track(w=w)
    torch.backends.cudnn.benchmark, total = True, 0
    for step in run.steps(8):
        is_repeatable = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert not (is_repeatable and "no kernel" in sys.argv), "pooling has no deterministic implementation"
        total += "forgets" in sys.argv
        w += 1 + total + (0 if is_repeatable and "unseeded" not in sys.argv else os.getpid() * 1e-12)
"""


def test_it_asks_for_repeatable_kernels_where_two_whole_runs_differ():
    result = drill(script(UNREPEATABLE))
    assert result.stdout.startswith("the resume is exact; your kernels are not repeatable\n"), result.stdout
    assert result.returncode == 0 and "differ from step 1" in result.stdout and "start 5: from the" in result.stderr


@pytest.mark.parametrize(
    ("fault", "verdict", "phrase"),
    [
        ("forgets", "inexact resume", "resume: total."),
        ("unseeded", "not deterministic", "with repeatable kernels too"),
        ("no kernel", "not deterministic", "pooling has no deterministic implementation"),
    ],
)
def test_repeatable_kernels_excuse_no_other_fault(fault, verdict, phrase):
    assert_verdict(drill([*script(UNREPEATABLE), fault]), verdict, phrase)


def test_a_total_that_only_an_epochs_score_reads_is_caught_beyond_the_first_30_steps():
    body = """
    with pillion.Run("runs/real") as run:
        run.track(w=w)
        for epoch in run.epochs(100):
            total = 0.0
            for x in run.batches(range(50)):
                w += x
                total += w[0]
            run.score(mean=total / 50)
    """
    result = drill(script(body))
    assert_verdict(result, "inexact resume", "at step 50", "metric mean is", "resume: total.")
    assert "tracked w" not in result.stdout


def test_a_fault_of_the_second_phase_is_caught():
    body = """
    with pillion.Run("runs/real") as run:
        run.track(w=w)
        for step in run.steps(24):
            w += 1
        rng = np.random.default_rng(0)
        for step in run.steps(100):
            w += rng.normal()
    """
    assert_verdict(drill(script(body)), "inexact resume", "from step 29 first differs at step 30", "rng (Generator)")


def test_an_epoch_that_a_resume_cuts_at_another_step_is_caught():
    body = """
    with pillion.Run("runs/real") as run:
        run.track(w=w)
        for epoch in run.epochs(100):
            for index, x in enumerate(run.batches(range(100))):
                w += 1
                if index == 9:
                    break
    """
    assert_verdict(drill(script(body), "--steps", 25), "inexact resume", "at step 10", "the loop came to step 10")


def test_a_script_that_cannot_resume_at_all_is_inexact():
    body = """
    with pillion.Run("runs/real", config={"began": time.time()}) as run:
        run.track(w=w)
        for step in run.steps(100):
            w += 1
    """
    assert_verdict(drill(script(body)), "inexact resume", "does not go on", "ConfigMismatch", "began")


def test_a_short_script_is_drilled_to_its_end_with_phases_and_its_own_saves():
    body = """
    with pillion.Run.new("runs", resume="never", plugins=[pillion.Checkpoint(every=1, keep=1)]) as run:
        s = run.track(w=w, elapsed=0.0)
        note("resumed", run.resumed)
        for epoch in run.epochs(2):
            for x in run.batches(np.random.permutation(4)):
                w += x * np.random.rand()
                s.elapsed += time.time()
                run.save()
        w *= 2
        for step in run.steps(14):
            w += np.random.rand()
        run.score(test=w.sum())
    note("after the run")
    """
    assert_verdict(drill(script(body), "--steps", 50), "exact: all 14 steps", 'overrode resume="never"')
    assert noted("resumed") == ["False", "False", "True", "True"]
    assert not noted("after the run")


def test_guards_that_steer_the_run_do_so_in_a_drill_too():
    body = """
    plugins = [
        pillion.FiniteCheck(patience=2),
        pillion.Rollback(every=4),
        pillion.Evaluate(fn=lambda: {"loss": np.sin(w[0])}, every=7),
        pillion.KeepBest(metric="val/loss", mode="min"),
        pillion.TimeLimit(after="1 ms"),
    ]
    with pillion.Run("runs/real", plugins=plugins) as run:
        run.track(w=w)
        for step in run.steps(1000):
            w += np.nan if step == 7 else np.random.rand()
            run.log(loss=w.sum())
    """
    # The resume from step 7 rolls back to the anchor of step 4, which the start before it had left behind long ago.
    assert_verdict(drill(script(body)), "exact", "from step 7")


def test_nothing_outside_the_scratch_folders_happens():
    body = """
    class Tracker(pillion.Sink):
        def on_start(self, run):
            note("outside", "tracker")

    sinks = [Tracker(), pillion.Mirror(url="mirror")]
    try:
        with pillion.Run.for_config("real", {"lr": 1}, resume=sys.argv[1], plugins=sinks) as run:
            run.track(w=w)
            for x in run.batches(range(100), steps=20):
                w += x
                note("steps", run.step)
            note("outside", "after the loop")
    finally:
        note("outside", "finally")
    """
    command = script(body)
    subprocess.run([*command, "auto"], check=True)
    assert noted("outside") == ["tracker", "after the loop", "finally"]
    before = folder_state("real"), folder_state("mirror")
    assert all(before)
    os.remove("outside")
    os.remove("steps")

    shell = ["sh", "-c", f"{' '.join(command)} fresh; echo next command >> outside"]
    assert_verdict(drill(shell, "--steps", 10), "exact: the first 10 steps", "epochs is not proved. Try --steps 301")
    assert (folder_state("real"), folder_state("mirror")) == before
    assert not noted("outside")
    assert list(map(int, noted("steps"))) == [*range(10), *range(10), *range(3, 10), *range(7, 10)]


def test_what_has_not_mattered_yet_is_noted_beside_an_exact_verdict():
    body = """
    scheduler = Decay()
    with pillion.Run(f"runs/{os.getpid()}") as run:
        run.track(w=w)
        for step in run.steps(1000):
            w += 0.5 ** (scheduler.count // 500)
            scheduler.step()
            if step == len(open("starts").readlines()):
                run.log(now_and_then=step)
                with pillion.Run("runs/evaluation") as inner:
                    list(inner.steps(2))
    """
    assert_verdict(drill(script(body)), "exact", "does not bring back scheduler (Decay)", "another folder at each")


def test_torch_with_loader_workers_and_a_scheduler_for_epochs():
    body = """
    import torch
    from torch.utils.data import DataLoader

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            note("starts", os.getpid())
            return torch.randn(4) + index

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=2, multiprocessing_context="fork")
    with pillion.Run("runs/real") as run:
        run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(100):
            for x in run.batches(loader):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            scheduler.step()
    """
    # Only a resume from after the first epoch can show that the scheduler is not tracked.
    phrases = "from step 11 first differs at step 16", "optimizer.lr is 0.02, and 0.01", "resume: scheduler (StepLR)."
    assert_verdict(drill(script(body)), "inexact resume", *phrases)


def test_jax_with_donated_buffers():
    body = """
    import functools, jax

    @functools.partial(jax.jit, donate_argnums=0)
    def update(params, key):
        key, noise = jax.random.split(key)
        return params + jax.random.normal(noise, (3,)), key, params.sum()

    params = jax.numpy.array(w)
    with pillion.Run("runs/real") as run:
        s = run.track(params=params, key=jax.random.key(0))
        for step in run.steps(None):
            s.params, s.key, loss = update(s.params, s.key)
            run.log(loss=loss)
    """
    assert_verdict(drill(script(body), "--steps", 4), "exact: the first 4 steps")


@pytest.mark.parametrize(
    ("body", "phrases"),
    [
        ("raise ValueError('no \\x1b[2Jdata')", ["failed with exit status 1", "ValueError: no \\x1b[2Jdata"]),
        ("pass", ["ended without starting a pillion.Run"]),
        ("with pillion.Run('runs/real'): pass", ["no loop of run.steps"]),
        ("with pillion.Run('runs/real') as run: list(run.steps(1))", ["ended after 1 step"]),
        ("with pillion.Run('runs/real') as run: [1 / (3 - n) for n in run.steps(9)]", ["ZeroDivisionError"]),
    ],
)
def test_a_command_that_gives_no_verdict_is_explained(body, phrases):
    result = drill(script(body))
    assert (result.returncode, result.stdout) == (1, "")
    assert all(phrase in result.stderr for phrase in phrases), result.stderr


def test_a_command_that_does_not_exist_is_explained():
    result = drill(["python train.py"])
    assert result.returncode == 1
    assert "Could not start `python train.py`" in result.stderr and "Traceback" not in result.stderr


def test_a_launcher_is_killed_with_a_script_that_it_gave_its_own_session():
    restarting = "import subprocess, sys\nwhile subprocess.call(sys.argv[1:], start_new_session=True): pass"
    Path("launch.py").write_text(restarting)
    assert_verdict(drill([sys.executable, "launch.py", *script(FAULTY), "none"], "--steps", 2), "exact")
    assert len(noted("starts")) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_drill_that_is_stopped_takes_the_script_with_it(number):
    line = [*PILLION, "drill", "--", *script("time.sleep(600)")]
    process = subprocess.Popen(line, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: noted("starts"), process)
    process.send_signal(number)
    assert process.wait() != 0
