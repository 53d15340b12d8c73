"""A resume on another number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import pillion
from pillion.history.fork import fork
from pillion.store import tables
from tests.harness import frozen
from tests.ranks import on_ranks, values, whole
from tests.run.ranks import layouts


def samples(rank, path, batch_size, pause_at):
    """Each step's samples, and the length of the pass as a plugin last saw it."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    loader = DataLoader(range(60), batch_size, sampler=DistributedSampler(range(60), size, rank))
    seen, draws = [], []
    try:
        with pillion.Run(path, plugins=[watch := Lengths()]) as run:
            for epoch in run.epochs(2):
                loader.sampler.set_epoch(epoch)
                for batch in run.batches(loader):
                    seen.append((epoch, batch.tolist()))
                    draws.append(torch.rand(1).item())
                    if run.step + 1 == pause_at:
                        run.pause()
    except pillion.Paused:
        pass
    return seen, watch.lengths, draws


class Lengths(pillion.Plugin):
    def on_start(self, run):
        self.lengths = {}

    def on_step(self, run):
        self.lengths[run.epoch] = run.batch, run.position.batches


def steps_of(outcomes):
    by_step = zip(*(each[0] for each in values(outcomes)), strict=True)
    return [(step[0][0], sorted(index for _, batch in step for index in batch)) for step in by_step]


def test_the_same_global_batch_gives_the_same_steps(path, tmp_path):
    expected = steps_of(on_ranks(samples, tmp_path / "whole", 6, None, size=1))
    first, second = on_ranks(samples, path, 3, 4, size=2), on_ranks(samples, path, 2, None, size=3)
    assert steps_of(first) + steps_of(second) == expected
    (warning,) = second[0].warnings
    assert "The global batch is still 6, so each step has the same samples as before" in warning
    assert len({draw for each in values(second) for draw in each[2]}) == 3 * 16


def test_each_sample_is_seen_once_whatever_the_ranks_and_the_batch(path):
    starts = [(3, 2, 2), (2, 5, 4), (2, 5, 5), (2, 2, None)]
    outcomes = [on_ranks(samples, path, batch, pause_at, size=size) for size, batch, pause_at in starts]
    steps = [step for each in outcomes for step in steps_of(each)]
    for epoch in (0, 1):
        assert sorted(index for at, batch in steps if at == epoch for index in batch) == list(range(60))
    assert values(outcomes[-1])[0][1] == {0: (10, 10), 1: (15, 15)}
    said = [" ".join(each[0].warnings) for each in outcomes]
    assert "batch was 6 and is now 10. Each sample" in said[1] and not said[2] and "was 10 and is now 4" in said[3]


def experts(rank, path, steps, **options):
    expert, noise = layouts.alike(lambda: torch.nn.Linear(1, 1), rank), torch.Generator().manual_seed(rank)
    try:
        with pillion.Run(path, **options) as run:
            run.track(expert=expert, noise=noise)
            for _ in run.steps(steps):
                expert.weight.data += torch.rand(1, generator=noise)
    except pillion.StateMismatch as error:
        return str(error)


def test_weights_of_single_ranks_are_refused_and_other_state_is_named(path):
    assert values(on_ranks(experts, path, 2, size=3)) == [None] * 3
    for refusal in values(on_ranks(experts, path, 4, size=2)):
        assert "each with its own expert.weight" in refusal and "allow_change=['expert']" in refusal
    (warning,) = on_ranks(experts, path, 4, size=2, allow_change=["expert"])[0].warnings
    assert "Each rank had its own expert.weight, expert.bias, noise: those from rank 2 on are dropped" in warning


def adapter(rank, path, steps, seed=0):
    tables.FROM_RANKS = 2
    model = layouts.alike(layouts.Net, seed)
    model.first.requires_grad_(False)
    model = fully_shard(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    try:
        with pillion.Run(path) as run:
            run.track(model=pillion.trainable(model), optimizer=optimizer)
            before = frozen(whole(dict(model.named_parameters())))
            for step in run.steps(steps):
                layouts.backward(model, step)
                optimizer.step()
    except pillion.StateMismatch as error:
        return str(error)
    return before, frozen(whole(dict(model.named_parameters())))


def test_a_sharded_model_with_frozen_weights_moves_through_tables_to_other_ranks(path):
    last = None
    for steps, size in enumerate([3, 2, 4, 1], 1):
        before, after = values(on_ranks(adapter, path, steps, size=size))[0]
        assert last in (None, before) and after != before
        last = after
    assert "is frozen and was not saved" in values(on_ranks(adapter, path, 9, seed=1))[0]


def breaks(rank, path):
    tables.FROM_RANKS = 2
    model = fully_shard(layouts.alike(layouts.Net))
    with pillion.Run(path) as run:
        run.track(model=model)
        for step in run.steps(9):
            layouts.backward(model, step)
            break
    return frozen(whole(model.state_dict()))


def test_a_checkpoint_with_tables_is_read_forked_and_verified(path, tmp_path):
    expected = values(on_ranks(breaks, path, size=3))[0]
    checkpoint = pillion.open(path).checkpoint("latest")
    assert b"chunks" not in (checkpoint.path / "manifest.json").read_bytes()
    with pytest.warns(pillion.PillionWarning, match="has a final checkpoint"):
        fork(path, tmp_path / "fork", at="latest")
    assert frozen(pillion.open(path).load("model")) == frozen(pillion.open(tmp_path / "fork").load("model")) == expected
    table = checkpoint.path / tables.file_name(1)
    damaged = table.read_bytes().replace(b'"offset":[8', b'"offset":[9')
    table.unlink()
    table.write_bytes(damaged)
    with pytest.raises(pillion.CorruptCheckpoint, match="checksum is wrong"):
        pillion.open(path).load("model")


def moved(rank, name, path, steps):
    """The whole weights after the restore and at the end, or the refusal."""
    model, backward, make_optimizer, *_ = layouts.LAYOUTS[name][1]()
    optimizer = make_optimizer(model.parameters())
    try:
        with pillion.Run(path) as run:
            run.track(model=model, optimizer=optimizer)
            before = frozen(whole(dict(model.named_parameters())))
            for step in run.steps(steps):
                optimizer.zero_grad()
                backward(model, step)
                optimizer.step()
    except pillion.StateMismatch as error:
        return str(error)
    return before, frozen(whole(dict(model.named_parameters())))


@pytest.mark.parametrize("name", ["ddp", "hsdp", "sequence parallel", "tensor parallel under fsdp2"])
@pytest.mark.usefixtures("only_long")
def test_layouts_that_resume_on_fewer_ranks(name, path):
    _, saved = values(on_ranks(moved, name, path, 2, size=4))[0]
    read = frozen(pillion.open(path).load("model"))
    assert all(read[key.removeprefix("module.")] == each for key, each in saved.items())
    assert [before for before, _ in values(on_ranks(moved, name, path, 4, size=2))] == [saved] * 2


@pytest.mark.parametrize("name", ["zero", "fsdp1", "pipeline"])
@pytest.mark.usefixtures("only_long")
def test_layouts_that_are_refused_on_fewer_ranks(name, path):
    values(on_ranks(moved, name, path, 2, size=4))
    for refusal in values(on_ranks(moved, name, path, 4, size=2)):
        assert "was saved on 4 ranks, each with its own" in refusal


def test_a_sampler_need_not_be_iterable_by_a_method_of_its_own(path):
    loader = DataLoader(range(4), 2, sampler=torch.utils.data.Subset(range(4), [3, 1]))
    with pillion.Run(path) as run:
        assert [batch.tolist() for batch in run.batches(loader)] == [[3, 1]]
