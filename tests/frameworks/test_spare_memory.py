"""Saves through a device's spare memory, against stand-ins whose copies read their sources late."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pillion
from pillion.frameworks.jax import spare as jax_spare
from pillion.frameworks.torch import cuda, spare
from tests import fake_cuda, inside
from tests.harness import frozen
from tests.waiting import wait_until

SETTLED = 16
"""Steps after which a save may use spare memory."""
LEFT_FREE = 1 << 20


@pytest.fixture
def device(monkeypatch):
    return fake_cuda.Device(monkeypatch)


def state_at(step):
    """In the staging memory, the host's array lies between two of the device's."""
    return {
        "large": torch.arange(4000.0) + step,
        "host": np.full(3, step, np.float32),
        "transposed": (torch.arange(6.0) + step).view(2, 3).T,
        "odd": torch.full((3,), step, dtype=torch.bfloat16),
        "wide": torch.full((), step, dtype=torch.complex128).conj(),
        "narrow": torch.full((5,), step).to(torch.float8_e4m3fn),
        "empty": torch.empty(0),
    }


def train(path, each_step=lambda run, state: None, *, saves=(SETTLED,), steps=SETTLED + 3):
    with pillion.Run(path, defaults=False) as run:
        state = run.track(state=state_at(0)).state
        for step in run.steps(steps):
            for name, value in state_at(step + 1).items():
                state[name][...] = value
            if step + 1 in saves:
                run.save()
            each_step(run, state)


def saved_steps(path):
    return [each.step for each in pillion.open(path).checkpoints()]


def is_whole(path, step):
    return frozen(pillion.open(path).load("state", at=step)) == frozen(state_at(step))


def test_the_loop_overwrites_its_state_while_the_copy_leaves_and_no_other_thread_calls_cuda(device, path):
    waits = []

    def each_step(run, state):
        waits.append(len(device.waits))
        if run.step == SETTLED + 2:
            assert saved_steps(path) == [] and waits[-1] == waits[SETTLED]
            device.catch_up()
            wait_until(lambda: saved_steps(path))
            assert [block() for _, block in device.blocks] == [None]  # and the end of the loop takes no other

    train(path, each_step)
    assert is_whole(path, SETTLED) and len(device.blocks) == 1
    assert device.callers <= {threading.current_thread().name, "pillion-pin"}


def test_a_save_holds_what_another_stream_has_yet_to_write(device, path):
    def each_step(run, state):
        if run.step == SETTLED - 1:
            state["large"] -= 1
            device.queue(lambda: state["large"].add_(1))

    train(path, each_step)
    assert device.blocks and is_whole(path, SETTLED)


def test_a_save_waits_for_the_transfer_before_it(device, path):
    train(path, saves=(SETTLED, SETTLED + 1))
    assert len(device.blocks) == 2 and is_whole(path, SETTLED) and is_whole(path, SETTLED + 1)


@pytest.mark.parametrize(("free", "cache_emptied", "borrows"), [(0, 0, False), (200, 0, True), (9000, 9000, False)])
def test_what_does_not_fit_beside_the_scripts_peak_is_copied_at_once(device, path, free, cache_emptied, borrows):
    device.free, device.reserved["peak"] = LEFT_FREE + free, cache_emptied
    train(path)
    assert [size <= free for size, _ in device.blocks] == [True] * borrows
    assert is_whole(path, SETTLED)


def test_no_memory_is_taken_in_a_loops_first_steps(device, path):
    train(path, saves=(SETTLED - 1,), steps=SETTLED + 3)
    train(path, saves=(SETTLED + 5,), steps=SETTLED + 6)  # nor after a resume
    assert len(saved_steps(path)) >= 3 and device.blocks == []


def test_a_refused_allocation_only_makes_the_save_wait(device, path):
    device.allocatable = 0
    train(path)
    assert is_whole(path, SETTLED)


def test_a_cached_block_is_used_again_and_given_back_when_the_device_fills_up(device, path):
    def each_step(run, state):
        device.free = {SETTLED: LEFT_FREE - 1, SETTLED + 1: LEFT_FREE // 4}.get(run.step, device.free)

    train(path, each_step, saves=range(SETTLED, SETTLED + 4), steps=SETTLED + 4)
    assert len(device.blocks) == 2 and device.waits.count("empty_cache") == 1


def test_a_device_that_fails_during_the_transfer_leaves_no_checkpoint_and_no_hang(device, path):
    def each_step(run, state):
        if run.step == SETTLED:
            device.fail()
            raise RuntimeError("the script's own")

    with (
        pytest.warns(pillion.PillionWarning, match="did not leave its device .*device-side assert"),
        pytest.raises(RuntimeError, match="the script's own"),
    ):
        train(path, each_step, saves=(3, SETTLED))
    assert saved_steps(path) == [3]


def test_a_transfer_that_is_interrupted_is_over_before_its_memory_is_used_again(device, monkeypatch):
    monkeypatch.setattr(spare.mailbox, "send", lambda _: 1 / 0)
    memory = np.zeros(4, np.uint8)
    with pytest.raises(ZeroDivisionError):
        spare.copy_out([torch.ones(4, dtype=torch.uint8)], [0], memory)
    memory[:] = 7
    device.catch_up()
    assert memory.tolist() == [7] * 4


def test_a_resume_reads_each_tensor_but_a_huge_one_into_pinned_memory(device, path, monkeypatch):
    monkeypatch.setattr(cuda, "_LARGEST_PINNED", 1000)
    train(path, steps=2)
    with pillion.Run(path, defaults=False) as run:
        assert frozen(run.track(state=state_at(0)).state) == frozen(state_at(2))
    assert {24, 6, 16, 5} <= set(device.pinned) and 16000 not in device.pinned


@contextlib.contextmanager
def slow_bus(monkeypatch, room, error=None):
    """JAX's CPU as a device with that much room. Nothing is fetched from it until the event is set."""
    arrive, copied, copy = threading.Event(), [], jax_spare.copy_on_device

    class InTransit:
        def __init__(self, array):
            self._copy, self.copy_to_host_async = copy(array), lambda: copied.append(array.nbytes)

        def __array__(self, *_, **__):
            arrive.wait()
            if error:
                raise error
            return np.asarray(self._copy)

    stats = {"pool_bytes": 10_000 + 2 * room, "peak_bytes_in_use": 10_000}
    monkeypatch.setattr(jax.Device, "memory_stats", lambda _: stats)
    monkeypatch.setattr(jax_spare, "copy_on_device", InTransit)
    try:
        yield arrive, copied
    finally:
        arrive.set()


@jax.jit(donate_argnums=0)
def advance(state):
    return {"a": state["a"] + 1, "b": state["b"] + 1, "key": jax.random.fold_in(state["key"], 1)}


def jax_state():
    return {"a": jnp.arange(100.0), "b": jnp.zeros(3, jnp.bfloat16), "key": jax.random.key(0)}


@pytest.mark.parametrize(("room", "fit"), [(414, [400, 6, 8]), (399, [6, 8]), (0, [])])
def test_jax_donates_its_state_while_the_copy_leaves(path, monkeypatch, room, fit):
    with pillion.Run(path, defaults=False) as run, slow_bus(monkeypatch, room) as (arrive, copied):
        s = run.track(state=jax_state())
        for step in run.steps(SETTLED + 2):
            s.state = advance(s.state)
            if step + 1 == SETTLED:
                expected = frozen(jax.tree.map(jnp.copy, s.state))
                run.save()
            elif step > SETTLED:
                arrive.set()
    assert sorted(copied) == sorted(fit)
    assert frozen(pillion.open(path).load("state", at=SETTLED)) == expected


def test_after_a_failed_transfer_jax_saves_without_spare_memory(path, monkeypatch):
    with (
        pytest.warns(pillion.PillionWarning, match="did not leave its device .RESOURCE_EXHAUSTED"),
        pillion.Run(path, defaults=False) as run,
        slow_bus(monkeypatch, 1000, RuntimeError("RESOURCE_EXHAUSTED")) as (arrive, _),
    ):
        arrive.set()
        s = run.track(state=jax_state())
        for step in run.steps(SETTLED + 2):
            s.state = advance(s.state)
            inside.wait_for_saves(run)
            if step + 1 >= SETTLED:
                run.save()
    assert saved_steps(path) == [SETTLED + 1, SETTLED + 2]
