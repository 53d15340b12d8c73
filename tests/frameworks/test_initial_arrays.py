"""A JAX resume on a full device, whose script still refers to initial arrays that a fresh start donates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pillion

SIZE = 1 << 15
BYTES = 4 * SIZE
PEAK = 3 * BYTES


def add_one(state):
    return jax.tree.map(lambda each: each + 1, state)


donating, keeping = jax.jit(add_one, donate_argnums=0), jax.jit(add_one)


def limit_devices(monkeypatch, limit):
    stats = limit and {"peak_bytes_in_use": PEAK, "bytes_limit": limit}
    monkeypatch.setattr(jax.Device, "memory_stats", lambda _: stats)


def train(path, steps, advance=donating, sharding=None):
    """Returns whether the initial weights were gone when the first step began."""
    state, base = {"w": jnp.zeros(SIZE, device=sharding), "count": jnp.zeros((), int)}, jnp.ones(SIZE)
    gone = []
    with pillion.Run(path) as run:
        s = run.track(state=state, base=base)
        assert state["w"].sum() == 0  # set-up code may still read them
        for _ in run.steps(steps):
            gone.append(state["w"].is_deleted())
            s.state = advance(s.state)
    assert set(s.state["w"].tolist()) == {steps} and base.sum() == SIZE
    return gone[0]


def test_each_resume_deletes_them_and_says_so(path, monkeypatch, capsys):
    limit_devices(monkeypatch, PEAK + BYTES)
    assert [train(path, steps) for steps in (2, 4, 6)] == [False, True, True]
    assert capsys.readouterr().err.count("deleted the initial state.w, which") == 2


@pytest.mark.parametrize(("limit", "advance"), [(None, donating), (2 * PEAK, donating), (PEAK, keeping)])
def test_they_stay_where_there_is_room_or_nothing_was_donated(path, monkeypatch, capsys, limit, advance):
    limit_devices(monkeypatch, limit)
    assert [train(path, steps, advance) for steps in (2, 4)] == [False, False]
    assert "deleted" not in capsys.readouterr().err


@pytest.mark.parametrize(("axis", "is_deleted"), [("x", False), (None, True)])
def test_a_device_counts_only_its_own_shard(path, monkeypatch, axis, is_deleted):
    limit_devices(monkeypatch, 4.5 * BYTES)
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), "x"), PartitionSpec(axis))
    assert [train(path, steps, sharding=sharding) for steps in (2, 4)] == [False, is_deleted]


def test_a_resume_with_nothing_left_to_do_deletes_nothing(path, monkeypatch):
    limit_devices(monkeypatch, PEAK)
    train(path, 2)
    state = {"w": jnp.zeros(SIZE), "count": jnp.zeros((), int)}
    with pillion.Run(path) as run:
        run.track(state=state, base=jnp.ones(SIZE))
        assert list(run.steps(2)) == []
    assert not state["w"].is_deleted()
