"""DDP, FSDP2 and other DTensor layouts on real ranks."""

import copy
import functools
import os
import signal
import subprocess
import sys
import time
import types

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.data import DataLoader, DistributedSampler

import pillion
from pillion.frameworks.torch.distributed import StoreChannel
from pillion.plugins import checkpoint as checkpoint_plugin
from pillion.plugins import schedule
from pillion.store import streams
from pillion.store.info import saved_behind
from tests import toys
from tests.harness import frozen, sigkill
from tests.ranks import on_ranks, plain, rank_of, under_pillion, values, whole


def build(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = toys.net()
    if kind == "ddp" and dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif dist.is_initialized():
        fully_shard(model[0])
        fully_shard(model)
    return model, torch.optim.AdamW(model.parameters(), 0.02)


def script(kind, run, here):
    model, optimizer = build(kind)
    dataset = toys.Noisy(16)
    loader = DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset))
    s = run.track(optimizer=optimizer, model=model, seen=0.0)
    for epoch in run.epochs(3):
        loader.sampler.set_epoch(epoch)
        for batch in run.batches(loader):
            s.seen += toys.update(run, model, optimizer, batch).item()
            here(run.step)
        with torch.no_grad():
            run.score(val=toys.loss_of(model, toys.random_batch()))
    return whole(getattr(model, "module", model).state_dict()), s.seen


def die_in_the_next_save(run):
    write = streams.write
    streams.write = lambda *args: (write(*args), sigkill(run))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_killing_one_rank_anywhere_changes_nothing(kind, path):
    train = functools.partial(script, kind)
    expected = values(on_ranks(plain, train))
    for at, victim, how in [(4, 1, sigkill), (7, 0, sigkill), (8, 1, die_in_the_next_save), (10, 1, sigkill)]:
        outcomes = on_ranks(under_pillion, train, path, at, victim=victim, how=how)
        assert outcomes[victim].code == -signal.SIGKILL, outcomes[victim].output
        assert [each.warnings for each in outcomes] == [[], []]
        for checkpoint in pillion.open(path).checkpoints():
            checkpoint.verify()
        assert how is sigkill or 9 not in [each.step for each in pillion.open(path).checkpoints()]
    assert values(on_ranks(under_pillion, train, path)) == expected
    assert pillion.open(path).metric("loss").steps.tolist() == list(range(1, 13))
    assert frozen(pillion.open(path).load("model")) == expected[0][0]


def signal_myself(run):
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_to_one_rank_pauses_all_at_one_step(path):
    train = functools.partial(script, "ddp")
    outcomes = on_ranks(under_pillion, train, path, 4, how=signal_myself, every=1000)
    assert [each.code for each in outcomes] == [75, 143]
    assert pillion.open(path).status == "paused" and [each.step for each in pillion.open(path).checkpoints()] in (
        [5],
        [6],
    )
    assert values(on_ranks(under_pillion, train, path)) == values(on_ranks(plain, train))


def few_steps(kind, steps, run, here):
    model, optimizer = build(kind)
    run.track(model=model, optimizer=optimizer)
    moments = {name: optimizer.state[each].get("exp_avg") for name, each in model.named_parameters()}
    restored = copy.deepcopy([whole(dict(model.named_parameters())), whole(moments)])
    for step in run.steps(steps):
        toys.update(run, model, optimizer, toys.random_batch())
        here(step)
    return restored


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_each_array_is_written_once_and_the_ranks_share_the_work(kind, path):
    values(on_ranks(under_pillion, functools.partial(few_steps, kind, 2), path))
    (checkpoint,) = map(saved_behind, pillion.open(path).checkpoints())
    arrays = checkpoint.part("model")["arrays"]
    assert arrays["0.weight"]["layout"] == {"ddp": "replicated", "fsdp": "sharded"}[kind]
    assert (checkpoint.manifest["world_size"], arrays["1.running_mean"]["layout"]) == (2, "per_rank")
    files = [sorted(checkpoint.path.glob(f"optimizer{rank}.safetensors")) for rank in ("", ".rank1")]
    sizes = [sum(each.numel() for each in safetensors.torch.load_file(file).values()) for (file,) in files]
    assert sum(sizes) == 2 * 65 + 6 and min(sizes) > 0.25 * sum(sizes)


@pytest.mark.parametrize("size", [1, 3])
def test_a_sharded_run_resumes_on_another_number_of_ranks(size, path):
    values(on_ranks(under_pillion, functools.partial(few_steps, "fsdp", 2), path))
    weights, optimizer = pillion.open(path).load("model"), pillion.open(path).load("optimizer")
    moments = {name.removeprefix("model."): state["exp_avg"] for name, state in optimizer["state"].items()}
    outcomes = on_ranks(under_pillion, functools.partial(few_steps, "fsdp", 4), path, size=size)
    assert values(outcomes) == [frozen([{name: weights[name] for name in moments}, moments])] * size
    assert len(outcomes[0].warnings) == 1 and f"saved on 2 ranks and resumes on {size}" in outcomes[0].warnings[0]


def layouts(rank, path, fill):
    mesh, grid = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).reshape(5, 7) * fill
    placements = [[Shard(0), Shard(1)], [Replicate(), Shard(1)], [Replicate(), Replicate()], [Shard(1), Shard(1)]]
    tensors = [distribute_tensor(grid.clone(), mesh, each) for each in placements]
    with pillion.Run(path) as run:
        run.track(tensors=tensors)
        list(run.steps(0))
    return frozen([each.full_tensor() for each in tensors])


def test_layouts_on_a_mesh_of_two_dimensions(path):
    saved = values(on_ranks(layouts, path, 1, size=4))
    assert values(on_ranks(layouts, path, 0, size=4)) == saved == [frozen(pillion.open(path).load("tensors"))] * 4
    files = pillion.open(path).checkpoints()[0].path.glob("tensors*")
    assert sum(each.numel() for file in files for each in safetensors.torch.load_file(file).values()) == 4 * 35


def nan_on_rank_one(kind, run, here):
    model, optimizer = build(kind)
    run.track(model=model, optimizer=optimizer)
    verdicts = []
    for step in run.steps(5):
        optimizer.zero_grad()
        loss = toys.loss_of(model, toys.random_batch())
        loss.backward()
        if step == 3 and kind == "fsdp" and rank_of() == 1:
            model[0].weight.grad.to_local()[0] = torch.nan
        verdicts.append(run.check(loss + (torch.nan if step == 2 and rank_of() == 1 else 0)))
        if verdicts[-1]:
            optimizer.step()
    return verdicts, whole(dict(model.named_parameters()))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_nan_on_one_rank_is_skipped_on_all(kind, path):
    first, second = values(on_ranks(under_pillion, functools.partial(nan_on_rank_one, kind), path))
    assert first == second and first[0] == [True, True, False, kind == "ddp", True]


class Watch(pillion.Plugin):
    def on_check(self, run, check):
        self.norms = [check.norm(order) for order in (1, 2, torch.inf)]


def sharded_norms(rank, path):
    model, optimizer = build("fsdp")
    with pillion.Run(path, plugins=[watch := Watch()]) as run:
        run.track(model=model, optimizer=optimizer)
        toys.loss_of(model, toys.random_batch()).backward()
        run.check()
    flat = torch.cat([each.grad.full_tensor().flatten() for each in model.parameters()])
    return watch.norms, [flat.norm(order).item() for order in (1, 2, torch.inf)]


def test_the_norm_of_sharded_gradients_is_that_of_the_whole(path):
    for found, expected in values(on_ranks(sharded_norms, path)):
        assert found == pytest.approx(expected, rel=1e-5)


def counting(rank, path, each_step, steps=40, plugins=list):
    with pillion.Run(path, plugins=plugins()) as run:
        s = run.track(count=torch.zeros(()))
        for step in run.steps(steps):
            s.count += 1
            dist.barrier()
            each_step(run, rank, step)
    return run.step, run.path.name


def saved_steps(path):
    return [each.step for each in pillion.open(path).checkpoints()]


def save_on_main(run, rank, step):
    if step == 5 and run.is_main:
        run.save()


def test_a_save_that_one_rank_asks_for_happens_at_one_agreed_step(path):
    values(on_ranks(counting, path, save_on_main))
    assert saved_steps(path) in ([6, 40], [7, 40])


def finish_everywhere(run, rank, step):
    time.sleep(0.1 * rank * (step == 6))
    if step == 6:
        run.finish()


def test_a_request_that_all_ranks_make_is_honoured_at_once(path):
    assert values(on_ranks(counting, path, finish_everywhere)) == [(7, "run")] * 2


def slow(run, rank, step):
    time.sleep(0.01)


def timers_that_differ():
    if rank_of() == 0:
        schedule.time = checkpoint_plugin.time = types.SimpleNamespace(monotonic=lambda: 0.0)
    return [pillion.Checkpoint(every="100 ms"), pillion.Evaluate(fn=lambda: {"rank": rank_of()}, every="100 ms")]


def test_timers_that_fall_due_on_one_rank_act_on_all(path):
    values(on_ranks(counting, path, slow, plugins=timers_that_differ))
    assert len(saved_steps(path)) > 1
    assert set(pillion.open(path).metric("val/rank").values) == {0.5}


def score_on(which, run, rank, step):
    if step == 2 and rank == which:
        run.score(val=1.0)


@pytest.mark.parametrize("which", [0, 1])
def test_a_score_on_one_rank_alone_is_an_error_that_says_why(which, path):
    outcome = on_ranks(counting, path, functools.partial(score_on, which))[which]
    assert outcome.code == 1 and "went on without it. Every rank has to call run.score" in outcome.output


def combine(run, rank, step):
    run.score(mean=rank, weighted=pillion.Mean(rank, 1 + 2 * rank), total=pillion.Sum(rank + 1), same=0.1)
    run.log(mean_call=run.mean(torch.tensor(rank * 3.0)), local=rank)


def test_only_rank_zero_writes_media(path):
    values(on_ranks(under_pillion, logs_pictures, path))
    assert sorted(each.name.partition("-")[0] for each in (path / "media").iterdir()) == ["own", "same"]


def logs_pictures(run, here):
    run.log(same=pillion.Image(torch.eye(2)), own=pillion.Image(torch.eye(3 + rank_of())))


def test_scores_and_means_are_combined_and_logs_are_rank_zeros(path):
    values(on_ranks(counting, path, combine, steps=1))
    expected = {"mean": 0.5, "weighted": 0.75, "total": 3, "same": 0.1, "mean_call": 1.5, "local": 0}
    assert {name: pillion.open(path).metric(name).values.item() for name in expected} == expected


def fail_one_write(run, rank, step):
    def refuse(*args):
        streams.write = write
        raise OSError(28, "No space left on device")

    if step == 5:
        run.save()
        if rank == 1:
            write, streams.write = streams.write, refuse


def test_a_failed_write_on_one_rank_commits_nothing_and_training_goes_on(path):
    outcomes = on_ranks(counting, path, fail_one_write)
    assert values(outcomes) == [(40, "run")] * 2
    assert "On rank 1: Could not write" in outcomes[0].warnings[0]
    assert sorted(os.listdir(path / "checkpoints")) == ["latest", pillion.open(path).checkpoints()[0].name]


def starts(rank, root, config):
    with pillion.Run.new(root) as run:
        for _ in run.steps(9):
            break
    try:
        pillion.Run(run.path, config=config).start()
    except pillion.ConfigMismatch:
        return run.path.name


def test_all_ranks_get_one_new_folder_a_break_and_the_same_refusal(tmp_path):
    assert values(on_ranks(starts, tmp_path, {"other": 1})) == ["run-0001"] * 2
    assert [(each.kind, each.step) for each in pillion.open(tmp_path / "run-0001").checkpoints()] == [("final", 1)]


def guarded():
    return [
        pillion.Rollback(every=2),
        pillion.EMA(decay=0.5),
        pillion.KeepBest(metric="val", mode="min"),
        pillion.SkipSpikes(),
    ]


def blows_up_on_one_rank(kind, run, here):
    model, optimizer = build(kind)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(12):
        toys.update(run, model, optimizer, toys.random_batch())
        if step == 5 and rank_of() == 1:
            weight = next(model.parameters()).detach()
            getattr(weight, "to_local", lambda weight=weight: weight)().fill_(torch.nan)
        if step % 4 == 0:
            run.score(val=abs(step - 4) + rank_of())
        here(step)
    return whole(dict(model.named_parameters()))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_rollback_averaging_and_the_best_checkpoint_agree_and_survive_a_kill(kind, path, tmp_path):
    train = functools.partial(blows_up_on_one_rank, kind)
    expected = values(on_ranks(under_pillion, train, tmp_path / "whole", plugins=guarded))
    on_ranks(under_pillion, train, path, 7, how=sigkill, plugins=guarded)
    assert values(on_ranks(under_pillion, train, path, plugins=guarded)) == expected and expected[0] == expected[1]
    run, reference = pillion.open(path), pillion.open(tmp_path / "whole")
    assert [event.to_step for event in run.events() if event.type == "rollback"] == [4]
    assert frozen(run.load("ema")) == frozen(reference.load("ema")) and run.load("ema")["0.weight"].isfinite().all()
    assert run.checkpoint("best").step == 5


def count_messages(rank, path):
    sent, counts, put = [], [], StoreChannel.put
    StoreChannel.put = lambda self, key, value: ("/status/" in key or sent.append(key), put(self, key, value))
    StoreChannel.exchange = lambda self, *_: sent.append("exchange")
    with pillion.Run(path) as run:
        for step in run.steps(200):
            run.log(loss=1.0)
            if step in (0, 198):
                counts.append(len(sent))
            dist.barrier()
    return counts


def test_an_ordinary_step_sends_nothing(path):
    for at_start, at_end in values(on_ranks(count_messages, path)):
        assert at_start == at_end > 0


def monitors():
    return [pillion.Norms(every=1), pillion.Histograms(every=2)]


def test_monitors_see_the_whole_of_a_sharded_model(path):
    values(on_ranks(under_pillion, functools.partial(few_steps, "fsdp", 2), path, plugins=monitors))
    run = pillion.open(path)
    weights = [each for name, each in run.load("model").items() if name.endswith(("weight", "bias"))]
    assert run.metric("weight/norm").values[-1] == pytest.approx(torch.nn.utils.get_total_norm(weights).item())
    histograms = [each.data for each in run.events() if getattr(each, "name", "") == "weight/histogram/model.0.weight"]
    assert sum(histograms[-1]["counts"]) == 32


def over_a_file_store(rank, path):
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"file://{path}.store", rank=rank, world_size=2)
    return counting(rank, path, save_on_main, steps=9)


def test_ranks_that_met_through_a_file(path):
    assert values(on_ranks(over_a_file_store, path)) == [(9, "run")] * 2


def test_a_sharded_checkpoint_warm_starts_and_bundles_in_one_process(path, tmp_path):
    values(on_ranks(under_pillion, functools.partial(few_steps, "fsdp", 2), path))
    subprocess.run(
        [sys.executable, "-m", "pillion", "bundle", path, "--at=latest", "-o", tmp_path / "file"], check=True
    )
    pillion.load_weights(model := toys.net(), path)
    assert frozen(model) == frozen(safetensors.torch.load_file(tmp_path / "file"))
    assert frozen(model) == frozen(pillion.open(path).load("model"))
