"""Loops of each shape, killed at every place, end bit-identical to the same loop without pillion."""

import collections
import copy
import functools

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader, DistributedSampler

from tests import toys
from tests.harness import assert_exact, assert_exact_everywhere


def steps(run, here):
    model, optimizer = toys.learner()
    scheduler = OneCycleLR(optimizer, 0.05, total_steps=8)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    run.score(before=1.0)
    here("set-up")
    for step in run.steps(8):
        toys.update(run, model, optimizer, toys.random_batch())
        here(step)
        scheduler.step()
    here("after")
    run.score(test=toys.loss_of(model.eval(), toys.random_batch()))
    return model, optimizer, scheduler


def epochs_with_head_and_tail(run, here):
    model, optimizer = toys.learner()
    scheduler, loader, validation = StepLR(optimizer, 1, 0.5), toys.noisy_loader(), toys.noisy_loader(4)
    s = run.track(model=model, optimizer=optimizer, scheduler=scheduler, total=0.0, heads=0)
    for epoch in run.epochs(3):
        model.train()
        s.total, s.heads, jitter = 0.0, s.heads + 1, torch.rand(()) + run.step + s.heads
        run.log(jitter=jitter)
        here(f"head {epoch}")
        for x, y in run.batches(loader):
            s.total += toys.update(run, model, optimizer, (x + jitter, y)).item()
            run.log(batch=run.batch)
            here(run.step)
        scheduler.step()
        model.eval()
        here(f"tail {epoch}")
        run.score(val=sum(toys.loss_of(model, batch) for batch in validation), mean=s.total / run.batch)
    return model, optimizer, scheduler, s.heads


def batches_alone(run, here, **budget):
    model, optimizer = toys.learner()
    dataset = toys.Noisy()
    loader = DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset, num_replicas=1, rank=0))
    run.track(model=model, optimizer=optimizer)
    for batch in run.batches(loader, **budget):
        toys.update(run, model, optimizer, batch)
        run.log(epoch=run.epoch)
        here(run.step)
    return model, optimizer


def two_phases(run, here):
    """Between them: a teacher is copied, a parameter group added, the rate cut and a new scheduler tracked."""
    model = toys.net()
    optimizer = torch.optim.AdamW(model[4].parameters(), lr=0.02)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(4):
        toys.update(run, model, optimizer, toys.random_batch())
        here(step)
    teacher, shift = copy.deepcopy(model).eval(), torch.randn(1)
    optimizer.param_groups[0]["lr"] *= 0.5
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
    model.zero_grad()
    scheduler = CosineAnnealingLR(optimizer, 5)
    run.track(scheduler=scheduler)
    run.score(between=shift)
    here("between")
    for step in run.steps(9):
        x, _ = toys.random_batch()
        toys.update(run, model, optimizer, (x, teacher(x).detach() + shift))
        scheduler.step()
        here(step)
    return model, optimizer, scheduler


def three_phases_of_different_loops(run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader(generator=torch.Generator().manual_seed(1))
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(1):
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
            here(run.step)
    optimizer.param_groups[0]["lr"] *= 0.5
    for batch in run.batches(loader, steps=10):
        toys.update(run, model, optimizer, batch)
        here(run.step)
    optimizer.param_groups[0]["lr"] *= 0.5
    for _ in run.steps(12):
        toys.update(run, model, optimizer, toys.random_batch())
        here(run.step)
    return model, optimizer


def accumulation(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for group in run.batches(toys.noisy_loader(14), epochs=2, accumulate=3):
        optimizer.zero_grad()
        for batch in group:
            (toys.loss_of(model, batch) / len(group)).backward()
        optimizer.step()
        run.log(size=len(group))
        here(run.step)
    return model, optimizer


def accumulation_by_hand_across_epochs(run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader(20)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for batch in run.batches(loader):
            toys.loss_of(model, batch).backward()
            if (run.step + 1) % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            here(run.step)
    return model, optimizer


def gan_that_steps_and_then_zeroes(run, here):
    """The generator's backward pass leaves gradients in the critic, which its next update includes."""
    maker, critic = torch.nn.Linear(4, 4), toys.net()
    maker_optimizer, critic_optimizer = torch.optim.Adam(maker.parameters()), torch.optim.SGD(critic.parameters(), 0.1)
    losses = []
    run.track(maker=maker, critic=critic, optimizers=[maker_optimizer, critic_optimizer], losses=losses)
    for step in run.steps(6):
        (critic(maker(torch.randn(4, 4)).detach()).mean() - critic(torch.rand(4, 4)).mean()).backward()
        critic_optimizer.step()
        critic_optimizer.zero_grad()
        loss = -critic(maker(torch.randn(4, 4))).mean()
        loss.backward()
        maker_optimizer.step()
        maker_optimizer.zero_grad()
        losses.append(loss.item())
        here(step)
    return maker, critic, losses


def head_shuffles_with_tracked_state(run, here):
    model, optimizer = toys.learner()
    rng, order, data = np.random.default_rng(3), np.arange(8), torch.randn(8, 5)
    run.track(model=model, optimizer=optimizer, rng=rng, order=order)
    for _ in run.epochs(3):
        rng.shuffle(order)
        for rows in run.batches(order.reshape(4, 2).copy()):
            toys.update(run, model, optimizer, (data[rows, :4] + rng.normal(), data[rows, 4:]))
            here(run.step)
    return model, order


def two_passes_in_each_epoch(run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader(4)
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(2):
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
            here(run.step)
        second = [toys.random_batch() for _ in range(2)]
        run.log(middle=run.batch)
        here(f"middle {epoch}")
        for batch in run.batches(second):
            toys.update(run, model, optimizer, batch)
            here(run.step)
    return model


def breaks(run, here):
    """Out of each pass, and then out of a loop that another phase follows."""
    model, optimizer = toys.learner()
    loader = toys.noisy_loader()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(100):
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
            here(run.step)
            if run.batch == 1:
                break
        run.score(steps=run.step)
        here(f"tail {epoch}")
        if epoch == 2:
            break
    optimizer.param_groups[0]["lr"] *= 0.1
    for step in run.steps(100):
        toys.update(run, model, optimizer, toys.random_batch())
        here(step)
        if step == 9:
            break
    return model, optimizer, run.step


def finishes_inside_an_epoch(run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader()
    s = run.track(model=model, optimizer=optimizer, tails=0)
    for epoch in run.epochs(5):
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
            here(run.step)
            if run.step == 5:
                run.finish()
        s.tails += 1
        here(f"tail {epoch}")
    here("after")
    return model, s.tails, run.step, run.epoch


def scheduler_built_after_track(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    scheduler = LambdaLR(optimizer, lambda step: 1 / (1 + step))
    run.track(scheduler=scheduler)
    for step in run.steps(5):
        toys.update(run, model, optimizer, toys.random_batch())
        scheduler.step()
        here(step)
    return model, optimizer


def unfreezes_and_switches_modes_as_it_goes(run, here):
    model = toys.net()
    model[0].requires_grad_(False)
    optimizer, loader = torch.optim.Adam(model[4].parameters()), toys.noisy_loader(4)
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(4):
        if epoch == 1:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
            if run.step > 3 and run.once("freeze the statistics"):
                model[1].eval()
                optimizer.param_groups[1]["lr"] *= 0.5
            here(run.step)
    return model, optimizer


def epochs_without_steps(run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(4):
        for batch in loader:
            optimizer.zero_grad()
            toys.loss_of(model, batch).backward()
            optimizer.step()
        here(epoch)
    return model


def loss_scaling(run, here):
    """The scale starts too high for float16, falls, and grows again."""
    model, optimizer = toys.learner()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3)
    run.track(model=model, optimizer=optimizer, scaler=scaler)
    for step in run.steps(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = toys.loss_of(model, toys.random_batch())
        scaler.scale(loss).backward()
        if run.check(loss):
            scaler.step(optimizer)
        scaler.update()
        run.log(scale=scaler.get_scale())
        here(step)
    assert scaler.get_scale() < 2.0**19
    return model, optimizer, scaler


SCRIPTS = [
    steps,
    epochs_with_head_and_tail,
    pytest.param(functools.partial(batches_alone, epochs=2), id="batches_by_epochs"),
    pytest.param(functools.partial(batches_alone, steps=10), id="batches_by_steps"),
    two_phases,
    three_phases_of_different_loops,
    accumulation,
    accumulation_by_hand_across_epochs,
    gan_that_steps_and_then_zeroes,
    head_shuffles_with_tracked_state,
    two_passes_in_each_epoch,
    breaks,
    finishes_inside_an_epoch,
    scheduler_built_after_track,
    unfreezes_and_switches_modes_as_it_goes,
    epochs_without_steps,
    loss_scaling,
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_kill_at_every_place_changes_nothing(script, tmp_path):
    assert_exact_everywhere(script, tmp_path)


@pytest.mark.parametrize("script", [steps, epochs_with_head_and_tail, two_phases, breaks, finishes_inside_an_epoch])
def test_running_a_finished_script_again_changes_nothing(script, path):
    for _ in range(3):
        assert_exact(script, path, [])


def test_kills_with_no_checkpoint_but_those_at_the_ends_of_loops(path):
    assert_exact(two_phases, path, [2, "between", 5, 5, 8], every=1000)


def replaces_what_the_script_still_uses(run, here):
    """The best model starts as the model, the weights as their anchor, and the recent rows as rows of the data."""
    model, optimizer = toys.learner()
    anchor, rows = np.ones(2), np.arange(12.0).reshape(6, 2)
    recent = collections.deque([rows[0]], maxlen=1)
    s = run.track(best=model, model=model, optimizer=optimizer, nested={"w": anchor}, recent=recent)
    for step in run.steps(6):
        toys.update(run, model, optimizer, toys.random_batch())
        s.nested["w"] = s.nested["w"] + recent[0] - 0.5 * (s.nested["w"] - anchor)
        recent.append(rows[step])
        if step == 1:
            s.best = copy.deepcopy(model)
        here(step)
    return model, s.best, s.nested, anchor, rows


def head_with_small_floats_and_spawned_generators(run, here):
    s = run.track(total=np.zeros(2), weights=np.ones(2), rng=np.random.default_rng(0))
    for _ in run.epochs(2):
        s.weights *= 0.5
        scale = s.weights[0] * s.rng.spawn(1)[0].random()
        for _ in run.batches(range(3)):
            s.total += scale * s.rng.spawn(1)[0].random(2)
            here(run.step)
    return s.total


@pytest.mark.parametrize("script", [replaces_what_the_script_still_uses, head_with_small_floats_and_spawned_generators])
def test_state_with_hidden_ties(script, path):
    assert_exact(script, path, [1, 4])
