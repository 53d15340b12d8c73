"""Large JAX arrays are copied while training goes on. No checkpoint is torn, and the script may write as it likes."""

import copy
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pillion
from pillion.store import late, streams
from tests.harness import frozen

SIZE = 1 << 16


@pytest.fixture
def copier(monkeypatch):
    """Stops in the middle of each late copy until `go_on` is set."""

    class Copier:
        halfway, go_on = threading.Event(), threading.Event()

    def slowly(target, source):
        target[: source.size // 2] = source[: source.size // 2]
        if threading.current_thread() is not threading.main_thread():
            Copier.halfway.set()
            assert Copier.go_on.wait(60)
        target[source.size // 2 :] = source[source.size // 2 :]

    monkeypatch.setattr(late, "copy", slowly)
    yield Copier
    Copier.go_on.set()


def step_unseen(optimizer):
    """As a compiled or hand-written update would: no hook runs, and a fused kernel counts no write."""
    type(optimizer).step.__wrapped__(optimizer)


def moments_of(optimizer):
    return [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]


def each_moment(write):
    return lambda optimizer: [write(moment) for moment in moments_of(optimizer)]


WRITES = {
    "a step without hooks": step_unseen,
    "in place": each_moment(lambda moment: moment.zero_()),
    "through data": each_moment(lambda moment: moment.data.mul_(2)),
    "through a view": each_moment(lambda moment: moment.view(-1)[::2].add_(1)),
    "through NumPy": each_moment(lambda moment: moment.numpy().fill(7)),
    "through DLPack": each_moment(lambda moment: torch.from_dlpack(moment).fill_(7)),
    "resized": each_moment(lambda moment: moment.resize_(2 * SIZE).zero_()),
    "freed": lambda optimizer: (optimizer.state.clear(), torch.full((4 * SIZE,), 7.0)),
}


def train(path, after_save, **options):
    """Saves after step 2. Returns the optimizer, and whether the checkpoint holds the state of that moment."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList([torch.randn(SIZE) for _ in range(3)])
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=2)]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(3):
            if step == 2:
                after_save(optimizer)
                continue
            sum(each.square().sum() for each in model).backward()
            optimizer.step()
            if step == 1:
                expected = frozen(copy.deepcopy([model, list(optimizer.state.values())]))
    saved = pillion.open(path)
    found = [saved.load("model", at=2), list(saved.load("optimizer", at=2)["state"].values())]
    return optimizer, frozen(found) == expected


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_moments_that_are_written_during_a_save_are_saved_as_they_were(path, monkeypatch, write):
    written, write_file = threading.Event(), streams.write
    monkeypatch.setattr(streams, "write", lambda *arguments: written.wait(60) and write_file(*arguments))
    optimizer, whole = train(path, lambda optimizer: (write(optimizer), written.set()), fused=True)
    assert whole
    undisturbed, _ = train(path.with_name("undisturbed"), write, fused=True)
    assert frozen(optimizer) == frozen(undisturbed)


def test_jax_arrays_that_are_donated_in_the_middle_of_their_copy_are_saved_as_they_were(path, copier):
    update = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=2)]) as run:
        s = run.track(tree=[jnp.zeros(SIZE) for _ in range(3)])
        for step in run.steps(5):
            assert step != 2 or copier.halfway.wait(60)
            before, s.tree = s.tree, jax.block_until_ready(update(s.tree))
            if step == 3:
                assert all(each.is_deleted() for each in before)  # only one step goes without donation
                copier.go_on.set()
    for step in (2, 4, 5):
        assert np.unique(pillion.open(path).load("tree", at=step, framework="numpy")).tolist() == [step]


def test_a_refill_of_the_memory_that_a_jax_array_has_borrowed_drops_one_save_and_tears_none(path, copier):
    room = np.zeros(SIZE + 16, np.float32)
    buffer = room[-room.ctypes.data % 64 // 4 :][:SIZE]  # aligned, or JAX would copy it
    if jax.device_put(buffer).unsafe_buffer_pointer() != buffer.ctypes.data:
        pytest.skip("this JAX does not borrow memory")
    plugins = [pillion.Checkpoint(every=1, keep=9)]
    with pytest.warns(match="behind its framework's back") as warned, pillion.Run(path, plugins=plugins) as run:
        s = run.track(replay=jnp.zeros(SIZE))
        for step in run.steps(4):
            assert step != 1 or copier.halfway.wait(60)
            buffer[:] = step + 1
            s.replay = jax.block_until_ready(jax.device_put(buffer))
            if step == 1:
                copier.go_on.set()
    saved = pillion.open(path)
    found = {each.step: np.unique(saved.load("replay", at=each)).tolist() for each in saved.checkpoints()}
    assert found == {2: [2], 3: [3], 4: [4]} and len(warned) == 1
