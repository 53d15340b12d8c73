"""Ranks that stand still are told why, and saves do not make them wait for each other."""

import sys
import time
import types

import pytest
import torch
import torch.distributed as dist

import pillion
from pillion.errors import Untrackable
from pillion.frameworks.torch.distributed import StoreChannel, exchange_device
from pillion.run.ranks.stalls import Place, uneven
from tests.plugins.scripts import events
from tests.ranks import launch, on_ranks, values


def joins(rank, path):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=8)]) as run:
        run.track(model=model)
        for _ in run.epochs(3):
            with model.join():
                for x in run.batches(torch.randn(5 + 4 * (rank == 1), 2, 4)):
                    model(x).sum().backward()


def test_a_rank_with_more_batches_gets_an_error_that_names_the_steps(path):
    children = launch(joins, path, size=3)
    outcome = children[1].wait()
    for child in children[::2]:
        child.process.kill()
        child.wait()
    assert "UsageError: Rank 0 ended a pass at step 5, and rank 1 went on to step 8" in outcome.output


def apart(rank, path):
    with pillion.Run(path) as run:
        for _ in run.batches(range(3 + 2 * rank), epochs=2):
            pass


def test_so_do_ranks_that_never_wait_for_each_other(path):
    for outcome in on_ranks(apart, path):
        assert "UsageError" in outcome.output and "the same number of steps" in outcome.output


def test_a_rank_that_is_merely_behind_is_not_uneven():
    assert not uneven({0: Place(11, 0, 2, 10), 1: Place(10, 0, 1, 5), 2: Place(3, 0, 0, 0)})
    assert uneven({0: Place(11, 0, 2, 10), 1: Place(11, 0, 1, 5)})


def hangs(rank, path):
    with pillion.Run(path, plugins=[pillion.Watchdog(after="2 s", exit=True)]) as run:
        for step in run.steps(5):
            time.sleep(600 * (rank == 2 and step == 3))
            dist.barrier()


def test_the_watchdog_names_the_rank_that_is_behind_and_ends_the_job(path):
    outcomes = on_ranks(hangs, path, size=3)
    assert 75 in [each.code for each in outcomes] and 0 not in [each.code for each in outcomes]
    assert "Rank 2 is behind: in step 4, it has not come to a collective" in events(path, "notice")[0].message


def saves(rank, path, every):
    meetings, put = set(), StoreChannel.put
    StoreChannel.put = lambda self, key, value: ("/meeting/" in key and meetings.add(key), put(self, key, value))
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=every[rank], keep=99)]) as run:
        for _ in run.steps(60):
            time.sleep(0.02)
            dist.barrier()
    return len(meetings)


@pytest.mark.parametrize(
    ("every", "meetings", "least_saves"), [((10, 10), 2, 6), (("100 ms", "100 ms"), 1, 2), ((20, 30), 4, 4)]
)
def test_saves_take_a_meeting_only_until_the_schedule_is_known_to_be_common(every, meetings, least_saves, path):
    outcomes = on_ranks(saves, path, every)
    assert values(outcomes) == [meetings] * 2 and outcomes[0].warnings == []
    assert len(pillion.open(path).checkpoints()) >= least_saves


def test_under_nccl_numbers_travel_on_the_device_of_the_tracked_state():
    with torch._subclasses.FakeTensorMode():
        weight = torch.empty(1, device="cuda:3")
    assert exchange_device("nccl", weight) == torch.device("cuda:3")
    assert exchange_device("nccl", None) is None and exchange_device("cpu:gloo,cuda:nccl", weight).type == "cpu"


def test_deepspeed_is_refused_by_name(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    engine = type("DeepSpeedEngine", (torch.nn.Module,), {"__module__": "deepspeed.runtime.engine"})
    with pytest.raises(Untrackable, match="DeepSpeed keeps master weights"), pillion.Run(path) as run:
        run.track(models=[type("PipelineEngine", (engine,), {})()])
