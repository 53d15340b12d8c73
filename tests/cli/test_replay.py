"""`pillion replay`, run as a user runs it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pillion
from tests.forking import python
from tests.harness import folder_state

TORCH = """
import torch, pillion
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x * float("nan") if run.step == 136 else x

torch.manual_seed(0)
relu, block = nn.ReLU(inplace=True), nn.Sequential(nn.Dropout(), Gate(), nn.Linear(8, 8))
model = nn.Sequential(nn.Linear(4, 8), relu, block, relu, nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = torch.utils.data.DataLoader([(torch.randn(4), torch.randn(1)) for _ in range(60)], batch_size=2, shuffle=True)
with pillion.Run("run", plugins=[pillion.Checkpoint(every=50)]) as run:
    run.track(model=model, optimizer=optimizer)
    for x, y in run.batches(loader, steps=1000):
        if run.step == 136 and not run.resumed:
            torch.save((x, y), "batch.pt")
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
"""

JAX = """
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, pillion

class Root(eqx.Module):
    def __call__(self, x, key=None):
        return jnp.sqrt(x + 100)

@eqx.filter_jit
@eqx.filter_value_and_grad
def loss_of(model, x):
    return jax.vmap(model)(x).sum() ** 2

keys = jax.random.split(jax.random.key(0))
model = eqx.nn.Sequential([eqx.nn.Linear(1, 4, key=keys[0]), Root(), eqx.nn.Linear(4, 1, key=keys[1])])
data = np.ones((9, 2, 1), np.float32)
data[6, 1] = 1e6
with pillion.Run("run", plugins=[pillion.Checkpoint(every=4)]) as run:
    s = run.track(model=model)
    for x in run.batches(data):
        loss, gradients = loss_of(s.model, x)
        if run.check(loss, of=gradients):
            s.model = jax.tree.map(lambda w, g: w - 1e-3 * g, s.model, gradients)
        run.log(loss=loss)
"""

NNX = """
import jax.numpy as jnp, numpy as np, optax, pillion
from flax import nnx

class Root(nnx.Module):
    def __call__(self, x):
        return jnp.sqrt(100 - x**2)

@nnx.jit
def update(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: model(x).mean())(model)
    pillion.capture(gradients=gradients)
    optimizer.update(model, gradients)
    return loss

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(1, 4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), Root(), nnx.Linear(4, 1, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
data = np.ones((7, 2, 1), np.float32)
data[6, 1] = 1e6
with pillion.Run("run", plugins=[pillion.Checkpoint(every=4)]) as run:
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(data):
        run.log(loss=update(model, optimizer, x))
"""

COMPILED = """
import torch, pillion
from torch import nn

class Root(nn.Module):
    def forward(self, x):
        return (100 - x.square()).sqrt()

torch.manual_seed(0)
model = torch.compile(nn.Sequential(nn.Linear(1, 4), Root(), nn.Linear(4, 1)), backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
data = torch.ones(7, 2, 1)
data[6, 1] = 1e6
with pillion.Run("run", plugins=[pillion.Checkpoint(every=4)]) as run:
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(data):
        optimizer.zero_grad()
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
"""

NUMPY = """
import sys
import numpy as np, pillion

rng, w = np.random.default_rng(0), np.ones(2)
with pillion.Run("run", plugins=[pillion.Checkpoint(every=5, keep=2)]) as run:
    run.track(w=w, **({} if "forgetful" in sys.argv else {"rng": rng}))
    for pair in run.batches([{"x": np.full(2, index)} for index in range(40)], accumulate=2):
        hidden = w * pair[0]["x"] + rng.normal()
        pillion.capture(hidden=hidden)
        if "fragile" in sys.argv and run.step == 12:
            raise KeyError("no such label")
        w += 0.01 * hidden
        run.log(loss=hidden.sum())
    open("after the loop", "w").close()
"""


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(source, *flags):
    Path("train.py").write_text(source)
    return python("train.py", *flags)


def replay(step, *options, flags=()):
    before = folder_state("run")
    result = python(
        "-m", "pillion", "replay", "run", "--step", step, *options, "--", sys.executable, "train.py", *flags
    )
    assert folder_state("run") == before
    return result


def test_a_nan_planted_in_one_layer_is_traced_to_it_with_its_batch():
    assert "Diverged" in train(TORCH).stderr
    result = replay(137)

    assert result.returncode == 0, result.stderr
    assert "from the checkpoint of step 100" in result.stderr
    assert result.stdout.startswith("step 137 reproduced the journal: loss nan\n")
    assert "first non-finite output: NaN from 2.1 (Gate)\n" in result.stdout
    assert "non-finite after the step: model." in result.stdout
    assert (
        f"kept the batch, 7 activations, 6 gradients: pillion.open_captures('{Path.cwd()}/replay-run-137')"
        in result.stdout
    )
    captures = pillion.open_captures("replay-run-137")
    assert all(map(torch.equal, captures["batch"][0], torch.load("batch.pt")))
    assert captures["2.0"][0].isfinite().all() and captures["2.1"][0].isnan().all()
    assert captures["gradients/model.4.weight"][0].isnan().all()


def test_a_jitted_equinox_model_is_traced_too():
    assert train(JAX).returncode == 0
    result = replay(7, "-o", "seven")

    assert result.stdout.startswith("step 7 reproduced the journal"), result.stdout + result.stderr
    assert "first non-finite output: NaN from layers.1" in result.stdout
    assert "non-finite gradients: layers.0.weight" in result.stdout
    assert pillion.open_captures("seven")["batch"][0].tolist() == [[1], [1e6]]


def test_an_nnx_model_is_traced_inside_its_jitted_update():
    train(NNX)
    result = replay(7)

    assert result.stdout.startswith("step 7 reproduced the journal: loss nan"), result.stdout + result.stderr
    assert "first non-finite output: NaN from layers.2" in result.stdout
    assert "non-finite gradients: layers.0.bias, layers.0.kernel, layers.3.kernel\n" in result.stdout
    assert "non-finite after the step: model.layers.0.bias" in result.stdout


def test_a_compiled_model_is_traced_under_its_plain_names():
    train(COMPILED)
    result = replay(7)

    assert result.stdout.startswith("step 7 reproduced the journal: loss nan"), result.stdout + result.stderr
    assert "first non-finite output: NaN from 1 (Root)\n" in result.stdout
    assert "non-finite gradients: model.0.weight" in result.stdout


def test_the_command_that_diverged_prints_finds_the_bad_sample():
    Path("train.py").write_text(NUMPY.replace("np.full(2, index)", "np.full(2, np.nan if index == 14 else index)"))
    error = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True).stderr
    printed = shlex.split(error.splitlines()[-1])
    assert printed[:5] == ["pillion", "replay", "run", "--step", "8"]
    lines = subprocess.check_output([sys.executable, "-m", *printed], text=True).splitlines()
    assert lines[1:4] == [
        "  the batch holds NaN",
        "  first non-finite output: NaN from hidden",
        "  non-finite after the step: w",
    ]


def test_a_healthy_step_is_replayed_from_the_beginning_if_its_checkpoint_is_gone():
    train(NUMPY)
    os.remove("after the loop")
    Path("replay-run-3").mkdir()
    result = replay(3)

    loss = pillion.open("run").metric("loss").values[2]
    assert result.stdout.startswith(f"step 3 reproduced the journal: loss {loss}\n  all that was captured is finite")
    assert "from the beginning" in result.stderr and not os.path.exists("after the loop")
    captures = pillion.open_captures("replay-run-3-2")
    assert [each["x"][0] for each in captures["batch"]] == [4, 5]
    assert np.sum(captures["hidden"]) == loss


def test_a_replay_that_differs_from_the_journal_says_where():
    train(NUMPY, "forgetful")
    result = replay(20, flags=["forgetful"])
    assert result.returncode == 1
    assert result.stdout.startswith("step 20 did not reproduce the journal: step 16 differs\n  loss is ")


def test_the_step_that_raised_gives_back_its_batch():
    assert train(NUMPY, "fragile").returncode == 1
    result = replay(13, flags=["fragile"])
    assert "no values of it to compare; the steps up to 12 reproduced it" in result.stdout
    assert "the step raised KeyError: 'no such label'" in result.stdout
    assert pillion.open_captures("replay-run-13")["batch"][0]["x"][0] == 24


def test_what_cannot_be_replayed_is_explained_and_leaves_nothing():
    train(NUMPY)
    before = set(os.listdir())
    for result, status, phrase in [
        (replay(99), 2, "has come to step 20, so there is no step 99"),
        (replay(3, "-o", "run/captures"), 2, "lies inside the run"),
        (replay(3, "-o", "."), 2, "already exists"),
        (replay(14, flags=["fragile"]), 1, "KeyError: 'no such label'"),
    ]:
        assert result.returncode == status and phrase in result.stderr, result.stderr
    assert set(os.listdir()) == before
