"""Saves through spare memory and resumes through pinned memory, on a real device."""

import contextlib
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch

import pillion
from tests.gpu.device import DEVICE, needs_cuda, needs_device
from tests.harness import frozen, in_child

pytestmark = needs_device

SETTLED = 16
"""Steps after which a save may use spare memory."""
SIZE = 1 << (26 if DEVICE == "cuda" else 8)


def holds_its_step(path, step):
    return all((each == step).all() for each in pillion.open(path).load("state", at=step, framework="numpy").values())


def train(path, after_the_save=lambda: None, before_the_save=lambda: None):
    """Each step writes late, and on a stream that is not the current one. Returns the extra peak, in states."""
    state = {"a": torch.zeros(SIZE, device=DEVICE), "host": torch.zeros(1), "b": torch.zeros(3, 5, device=DEVICE).T}
    backend = getattr(torch, DEVICE)
    stream = backend.Stream()
    backend.synchronize()
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=SETTLED)]) as run:
        run.track(state=state)
        for step in run.steps(SETTLED + 2):
            with backend.stream(stream):
                if step == SETTLED - 1 and DEVICE == "cuda":
                    before_the_save()
                    torch.cuda._sleep(500_000_000)
                for each in state.values():
                    each.add_(1)
            if step == SETTLED:
                after_the_save()
    assert holds_its_step(path, SETTLED) and holds_its_step(path, SETTLED + 2)
    return torch.cuda.max_memory_allocated() / state["a"].nbytes - 1 if DEVICE == "cuda" else 1


def succeeds(function, *arguments):
    outcome = in_child(function, *arguments)
    assert outcome.code == 0, outcome.output
    return outcome.value


def test_a_save_through_spare_memory_is_whole(tmp_path):
    assert succeeds(train, tmp_path) >= 1


def with_a_capture(path):
    def capture():
        ones = torch.ones(3, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            time.sleep(1)  # so that each of pillion's threads has a turn
            ones.add_(1)

    train(path, capture)


@needs_cuda
def test_a_graph_is_captured_right_after_such_a_save(tmp_path):
    succeeds(with_a_capture, tmp_path)


def with_a_limit(path):
    """The second copy and the script's new tensor do not both fit under it."""
    torch.cuda.set_per_process_memory_fraction(2.5 * 4 * SIZE / torch.cuda.mem_get_info()[1])
    train(path, lambda: torch.full((SIZE,), -1.0, device="cuda"))
    return torch.cuda.memory_stats()["num_alloc_retries"]


@needs_cuda
def test_the_script_takes_the_memory_back_during_the_transfer(tmp_path):
    assert succeeds(with_a_limit, tmp_path) == 1


def on_a_full_device(path):
    with mock.patch.object(torch.cuda, "mem_get_info", return_value=(1 << 30, 80 << 30)):
        return train(path)


@needs_cuda
def test_a_full_device_gets_no_copy(tmp_path):
    assert succeeds(on_a_full_device, tmp_path) < 0.5


def with_an_assert(path):
    def fail():
        torch.zeros(3, device="cuda")[torch.tensor([7], device="cuda")].item()

    with contextlib.suppress(RuntimeError):
        train(path, fail)


@needs_cuda
def test_a_device_side_assert_during_the_transfer_leaves_a_whole_checkpoint_or_none(tmp_path):
    in_child(with_an_assert, tmp_path)
    run = pillion.open(tmp_path)
    assert run.status == "failed" and all(holds_its_step(tmp_path, each.step) for each in run.checkpoints())


def donating(path):
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"
    import jax

    advance = jax.jit(lambda state: {"a": state["a"] + 1}, donate_argnums=0)
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=SETTLED)]) as run:
        s = run.track(state={"a": jax.numpy.zeros(SIZE)})
        for _ in run.steps(SETTLED + 2):
            s.state = advance(s.state)
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.inf) / (4 * SIZE)


def test_jax_donates_its_state_during_the_transfer(tmp_path):
    pytest.importorskip("jax")
    assert succeeds(donating, tmp_path) >= 2 and holds_its_step(tmp_path, SETTLED)


def near_the_limit(path, steps):
    """The state takes 35% of the limit, and a step as much again."""
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.02"
    import jax

    size = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", SIZE) // 4 // 20
    advance = jax.jit(lambda state: {name: each + 1 for name, each in state.items()}, donate_argnums=0)
    state = {name: jax.numpy.zeros(size) for name in "abcdefg"}
    with pillion.Run(path) as run:
        s = run.track(state=state)
        for _ in run.steps(steps):
            jax.block_until_ready([jax.numpy.ones(size) for _ in state])
            s.state = advance(s.state)


def test_a_jax_resume_fits_where_its_fresh_start_did(tmp_path):
    pytest.importorskip("jax")
    for steps in (2, 4):
        succeeds(near_the_limit, tmp_path, steps)
    assert holds_its_step(tmp_path, 4)


@needs_cuda
def test_a_resume_copies_from_pinned_memory(tmp_path):
    saved, pinned, copy = torch.randn(9, 7, device="cuda").T, [], torch.Tensor.copy_
    with pillion.Run(tmp_path) as run:
        run.track(weights=saved)
        for _ in run.steps(1):
            saved += 1
    spy = mock.patch.object(torch.Tensor, "copy_", lambda to, host: pinned.append(host.is_pinned()) or copy(to, host))
    with pillion.Run(tmp_path) as run, spy:
        restored = run.track(weights=torch.zeros_like(saved)).weights
    assert pinned == [True] and frozen(restored) == frozen(saved)
