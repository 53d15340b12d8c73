"""A resume reads the state once to verify it and once to fill it, and again only what the script changes meanwhile."""

import contextlib
import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pillion
from pillion.store import streams
from tests.harness import PlainRun, assert_exact, frozen, seed_everything

WIDTH = 512


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a tensor file."""
    sizes, read_into = [], streams.read_into
    monkeypatch.setattr(streams, "read_into", lambda *given: sizes.append(done := read_into(*given)) or done)
    return sizes


def wide(run, pause_at, head=lambda model, optimizer: None, set_up=lambda model, optimizer: None):
    seed_everything()
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    s = run.track(model=model, optimizer=optimizer, tree={"w": jnp.zeros((WIDTH, WIDTH)), "count": 0})
    set_up(model, optimizer)
    for epoch in run.epochs(2):
        model.train()
        optimizer.param_groups[0]["lr"], s.tree["count"] = 0.1 / (1 + epoch), 0
        head(model, optimizer)
        for _ in run.batches(range(3)):
            optimizer.zero_grad()
            model(torch.randn(2, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
            s.tree = {"w": s.tree["w"] + 1, "count": s.tree["count"] + 1}
            model[0].eval()
            if run.step + 1 == pause_at:
                run.pause()
    return frozen([model, optimizer, s.tree])


def resumed(path, reads, plugins=list, **edits):
    """Returns the bytes that the resume read, over those of the state."""
    with pytest.raises(pillion.Paused), pillion.Run(path, plugins=plugins()) as run:
        wide(run, 5, **edits)
    size = sum(each.stat().st_size for each in (path / "checkpoints/latest").glob("*.safetensors"))
    reads.clear()
    with pillion.Run(path, plugins=plugins()) as run:
        assert wide(run, None, **edits) == wide(PlainRun(), None, **edits)
    return sum(reads) / size


@pytest.mark.parametrize("plugins", [list, lambda: [pillion.EMA()]], ids=["plain", "with an average"])
def test_a_head_that_sets_modes_rates_and_counters_makes_no_array_be_read_again(path, reads, plugins):
    assert 2 <= resumed(path, reads, plugins) < 2.02


def fused_step(model, optimizer):
    optimizer.zero_grad()
    model[1].weight.grad = torch.ones(WIDTH, WIDTH)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("head", "matrices"),
    [
        (lambda model, _: model[1].weight.data[7, 7].add_(1), 1),
        (lambda model, _: model[1].weight.detach().numpy()[3].sort(), 1),
        (fused_step, 3),
    ],
    ids=["through data", "a permutation through NumPy", "a fused optimizer"],
)
def test_writes_that_no_version_counter_sees_are_undone_and_cost_only_their_arrays(path, reads, head, matrices):
    assert resumed(path, reads, head=head) == pytest.approx(2 + matrices / 13, abs=0.02)


def test_such_a_write_in_set_up_code_is_undone_and_named(path, reads):
    with pytest.warns(pillion.PillionWarning, match=r"changed model\.2\.weight between run.track and its first loop"):
        assert resumed(path, reads, set_up=lambda model, _: model[2].weight.data.mul_(0.5)) < 2.1


class Counting:
    loads = 0

    def __init__(self):
        self.table, self.count = np.zeros(4 * WIDTH * WIDTH), 0

    def state_dict(self):
        return {"rows": self.table[:-1], "count": self.count}

    def load_state_dict(self, state):
        self.table[:-1], self.count, self.loads = state["rows"], state["count"], self.loads + 1


@pytest.mark.parametrize(("counts", "head_writes", "loads", "read"), [(0, 0, 1, 2), (0, 1, 2, 3), (1, 0, 3, 2)])
def test_an_object_is_loaded_again_only_if_it_has_changed(path, reads, counts, head_writes, loads, read):
    """A counter is first put back to where the head saw it."""
    for _ in range(2):
        reads.clear()
        with contextlib.suppress(pillion.Paused), pillion.Run(path) as run:
            thing = run.track(thing=Counting()).thing
            for _ in run.epochs(1):
                thing.table[1] += head_writes
                for step in run.batches(range(3)):
                    thing.table[0], thing.count = thing.table[0] + 1, thing.count + counts
                    step or run.pause()
    assert (thing.loads, thing.count, *thing.table[:2]) == (loads, 3 * counts, 3, head_writes)
    assert sum(reads) / thing.table.nbytes == pytest.approx(read, abs=0.1)


def head_ties_equal_arrays(run, here):
    s = run.track(a={"w": np.zeros(2048)}, b={"w": np.zeros(2048)})
    for _ in run.epochs(2):
        s.b["w"] = s.a["w"]
        for step in run.batches(range(4)):
            s.b["w"] = copy.copy(s.a["w"]) if step == 0 else s.b["w"]
            s.a["w"] += step > 1
            here(run.step)
    return s.a, s.b


def head_drops_a_tie(run, here):
    s = run.track(a={"w": np.zeros(2048)}, b=[None])
    for _ in run.epochs(2):
        s.b[0] = None
        for step in run.batches(range(4)):
            s.b[0] = s.b[0] if step else s.a["w"]
            s.a["w"] += 1
            here(run.step)
    return s.a, s.b


@pytest.mark.parametrize("script", [head_ties_equal_arrays, head_drops_a_tie])
def test_ties_are_those_of_the_checkpoint_whatever_the_head_does(script, path):
    assert_exact(script, path, [1, 6])
