"""On three and four ranks, where the order of a sum matters, each layout ends as it does without pillion."""

import contextlib
import functools
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import pillion
from pillion.store import tables
from tests.harness import PlainRun, frozen, sigkill
from tests.ranks import on_ranks, plain, under_pillion, values
from tests.run.ranks import layouts
from tests.run.ranks.layouts import LAYOUTS

SLOW = (
    "ddp, compiled",
    "ddp on four",
    "ddp, no_sync",
    "fsdp1, original parameters",
    "fsdp2",
    "tensor parallel under fsdp2",
)


def with_pauses(rank, names, path, with_tables):
    """Whether each layout is exact. The pauses fall before and after DDP's rebuild, and after an evaluation."""
    tables.FROM_RANKS = 2 if with_tables else tables.FROM_RANKS
    is_exact = {}
    for name in names:
        expected = layouts.script(name, PlainRun(), lambda _: None)
        for pause in (0, 1, 3, 4, None):
            with contextlib.suppress(pillion.Paused), pillion.Run(path / name) as run:
                found = layouts.script(name, run, lambda step, pause=pause, run=run: step == pause and run.pause())
        is_exact[name] = found == expected and run.resumed
    return is_exact


def check(names, path, with_tables=False):
    outcomes = on_ranks(with_pauses, names, path, with_tables, size=LAYOUTS[names[0]][0])
    assert values(outcomes) == [dict.fromkeys(names, True)] * len(outcomes)
    assert [each.warnings for each in outcomes] == [[]] * len(outcomes)


@pytest.mark.parametrize(("size", "with_tables"), [(3, False), (4, True)])
def test_pauses_change_nothing(size, with_tables, path):
    check([name for name, (ranks, _) in LAYOUTS.items() if ranks == size and name not in SLOW], path, with_tables)


@pytest.mark.parametrize("with_tables", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.usefixtures("only_long")
def test_neither_do_pauses_and_kills_in_either_form_of_checkpoint(name, with_tables, path, tmp_path):
    check([name], tmp_path / "paused", with_tables)
    size, script = LAYOUTS[name][0], functools.partial(layouts.script, name)
    for at, victim in [(1, 0), (4, size - 1), (6, 1)]:
        outcomes = on_ranks(in_form, with_tables, script, path, at, victim=victim, how=sigkill, every=1, size=size)
        assert outcomes[victim].code == -signal.SIGKILL, outcomes[victim].output
    assert values(on_ranks(in_form, with_tables, script, path, size=size)) == values(on_ranks(plain, script, size=size))


def in_form(rank, with_tables, *args, **kwargs):
    tables.FROM_RANKS = 2 if with_tables else tables.FROM_RANKS
    return under_pillion(rank, *args, **kwargs)


class Watch(pillion.Plugin):
    def on_check(self, run, check):
        self.norms = [check.norm(order) for order in (1, 2, torch.inf)]


def norms(rank, names, path):
    found = {}
    for name in names:
        model, backward, optimizer, *_ = LAYOUTS[name][1]()
        with pillion.Run(path / name, plugins=[watch := Watch()]) as run:
            run.track(model=model, optimizer=optimizer(model.parameters()))
            run.check(backward(model, 0))
        own = [each.grad for each in model.parameters() if each.grad is not None]
        own = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in own]
        dist.all_gather_object(by_rank := [None] * dist.get_world_size(), [each.flatten().tolist() for each in own])
        distinct = by_rank if name.startswith("fsdp1") else by_rank[::2] if name == "pipeline" else by_rank[:1]
        flat = torch.tensor([value for each in distinct for gradient in each for value in gradient])
        found[name] = watch.norms, [flat.norm(order).item() for order in (1, 2, torch.inf)]
    return found


def test_a_check_sees_the_norm_of_the_whole_gradient(path):
    names = ["pipeline", "sequence parallel", "hsdp", "fsdp1", "fsdp1, original parameters", "zero"]
    for by_name in values(on_ranks(norms, names, path, size=4)):
        for name, (found, expected) in by_name.items():
            assert found == pytest.approx(expected, rel=1e-4), name


def guarded(rank, name, path):
    plugins = [pillion.Rollback(every=2), pillion.EMA(decay=0.5), pillion.Norms(every=1), pillion.SkipSpikes()]
    for folder, pause in [("whole", None), ("paused", 3), ("paused", None)]:
        with contextlib.suppress(pillion.Paused), pillion.Run(path / folder, plugins=plugins) as run:
            found = layouts.script(name, run, lambda step, pause=pause, run=run: step == pause and run.pause())
        if folder == "whole":
            expected = found
    return found == expected


@pytest.mark.parametrize("name", ["fsdp1, original parameters", "pipeline"])
def test_guards_and_monitors_work_where_ranks_hold_different_weights(name, path):
    outcomes = on_ranks(guarded, name, path, size=LAYOUTS[name][0])
    assert all(values(outcomes)) and outcomes[0].warnings == []
    with pytest.warns(pillion.PillionWarning, match=r"Each rank had its own model\..* reads only rank 0's"):
        pillion.open(path / "whole").load("model")


def unfreezes(rank, path):
    def train(run, pause):
        torch.manual_seed(rank)
        model = layouts.alike(layouts.Net)
        model.first.requires_grad_(False)
        optimizer, wrappers = torch.optim.AdamW(model.parameters(), 0.02), []
        run.track(model=model, optimizer=optimizer)
        for steps in (3, 7):
            wrappers.append(torch.nn.parallel.DistributedDataParallel(model))
            for step in run.steps(steps):
                optimizer.zero_grad()
                layouts.backward(wrappers[-1], step)
                optimizer.step()
                if step == pause:
                    run.pause()
            model.first.requires_grad_(True)
        return frozen(list(model.parameters()))

    expected = train(PlainRun(), None)
    for pause in (4, None):
        with contextlib.suppress(pillion.Paused), pillion.Run(path) as run:
            found = train(run, pause)
    return found == expected


def test_a_model_that_is_wrapped_anew_between_two_loops(path):
    outcomes = on_ranks(unfreezes, path, size=3)
    assert all(values(outcomes)) and outcomes[0].warnings == []


def evaluated(rank, path):
    """The loss of the average, under FSDP1 and with the whole model on each rank."""
    losses, x = [], layouts.alike(lambda: torch.randn(8, 12))
    for is_sharded in (True, False):
        model = layouts.alike(lambda: torch.nn.Sequential(torch.nn.Linear(12, 5), torch.nn.Linear(5, 1)))
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu")) if is_sharded else model
        optimizer, ema = torch.optim.SGD(model.parameters(), 0.1), pillion.EMA(decay=0.9)

        @torch.no_grad()
        def evaluate(model=model):
            return {"loss": model(x).square().mean()}

        plugins = [ema, pillion.Evaluate(fn=evaluate, every=2), pillion.KeepBest(metric="val/loss", mode="min")]
        with pillion.Run(path / str(is_sharded), plugins=plugins) as run:
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(4):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            with ema.applied():
                averaged = evaluate()["loss"].item()
        losses.append([averaged, evaluate()["loss"].item()])
    return losses


def test_an_average_is_applied_to_the_shards_of_fsdp1(path):
    outcomes = on_ranks(evaluated, path)
    sharded, plain = values(outcomes)[0]
    assert sharded == pytest.approx(plain, rel=1e-4) and plain[0] > 1.01 * plain[1] and outcomes[0].warnings == []
    with pytest.warns(pillion.PillionWarning, match="Each rank had its own ema"):
        pillion.open(path / "True").load("ema")


def bank(rank, path):
    def train():
        model = torch.nn.Linear(1, 1)
        model.register_buffer("bank", torch.zeros(20_000, 16))
        with pillion.Run(path) as run:
            run.track(model=model)
            for step in run.steps(2):
                model.bank[1 + 3 * step + rank, 1] = 1.0 + rank
        return frozen(model.bank)

    return train() == train()


def test_an_array_that_differs_in_two_elements_is_saved_for_each_rank(path):
    assert all(values(on_ranks(bank, path, size=3)))


def said(rank, path, what):
    model = {"hook": layouts.ddp_with_power_sgd, "held": layouts.fsdp2, "anew": layouts.ddp}[what.split()[0]]().model
    kept = [model] * (what == "anew beside the old")
    with pillion.Run(path) as run:
        run.track(model=getattr(model, "module", model))
        for step in run.steps(1):
            if what.startswith("anew"):
                model = torch.nn.parallel.DistributedDataParallel(model.module)
            if what == "held":
                model.set_requires_gradient_sync(False)
            layouts.backward(model, step)
    kept.clear()


@pytest.mark.parametrize(
    ("what", "warning"),
    [
        ("hook", "The PowerSGDState of DDP's"),
        ("held", "FSDP holds gradients that it has not"),
        ("anew", "The DDP around"),
        ("anew beside the old", "The DDP around"),
    ],
)
def test_state_in_a_wrapper_that_is_not_saved_is_named(what, warning, path):
    outcomes = on_ranks(said, path, what, size=3)
    assert values(outcomes) and outcomes[0].warnings[0].startswith(warning)
