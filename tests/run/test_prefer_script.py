"""`prefer_script`: the settings come from the script, and the progress from the checkpoint."""

import argparse
import contextlib
import re
import time
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import transformers
from accelerate import Accelerator
from flax import nnx
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

import pillion
from pillion.events import Changed
from tests import harness
from tests.ranks import on_ranks, values

BOTH = ["optimizer", "scheduler"]


class Decay:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return 1 - step / (self.length + 1)


def sequential(optimizer, n):
    warm_up = schedulers.LinearLR(optimizer, 0.1, total_iters=2)
    return schedulers.SequentialLR(optimizer, [warm_up, schedulers.CosineAnnealingLR(optimizer, n)], [n // 4])


def chained(optimizer, n):
    return schedulers.ChainedScheduler([schedulers.ConstantLR(optimizer, 0.5, 2), schedulers.StepLR(optimizer, n // 4)])


def hugging(name, **more):
    return lambda optimizer, n: transformers.get_scheduler(name, optimizer, n // 4, n, more)


SCHEDULES = {
    "lambda": lambda o, n: schedulers.LambdaLR(o, lambda step: 1 - step / (n + 1)),
    "lambda object": lambda o, n: schedulers.LambdaLR(o, Decay(n)),
    "multiplicative": lambda o, n: schedulers.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "step": lambda o, n: schedulers.StepLR(o, n // 4, 0.5),
    "multi-step": lambda o, n: schedulers.MultiStepLR(o, [n // 4, n // 2]),
    "constant": lambda o, n: schedulers.ConstantLR(o, total_iters=n // 2),
    "linear": lambda o, n: schedulers.LinearLR(o, total_iters=n),
    "exponential": lambda o, n: schedulers.ExponentialLR(o, 1 - 1 / n),
    "polynomial": lambda o, n: schedulers.PolynomialLR(o, n, 2),
    "cosine": schedulers.CosineAnnealingLR,
    "restarts": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "cyclic": lambda o, n: schedulers.CyclicLR(o, o.defaults["lr"], 1.0, n // 4),
    "cyclic function": lambda o, n: schedulers.CyclicLR(o, o.defaults["lr"], 1.0, 3, scale_fn=lambda _: 1 / n),
    "one cycle": lambda o, n: schedulers.OneCycleLR(o, o.defaults["lr"], n),
    "one cycle's peak": lambda o, n: schedulers.OneCycleLR(o, o.defaults["lr"], 12, pct_start=n / 20),
    "one cycle's end": lambda o, n: schedulers.OneCycleLR(o, o.defaults["lr"], 12, final_div_factor=n),
    "swa": lambda o, n: SWALR(o, 0.05, n),
    "sequential": sequential,
    "chained": chained,
    **{f"hugging {name}": hugging(name) for name in ("linear", "cosine_with_restarts", "polynomial", "inverse_sqrt")},
    "cosine_with_min_lr": hugging("cosine_with_min_lr", min_lr_rate=0.1),
    "warmup_stable_decay": hugging("warmup_stable_decay", num_decay_steps=4),
}


def build(schedule, lr, length, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}], lr, **options)
    return model, optimizer, schedule and schedule(optimizer, length)


def update(model, optimizer, scheduler, *metric):
    """Returns the settings that it was made with."""
    used = [(float(group["lr"]), group["betas"], group["weight_decay"]) for group in optimizer.param_groups]
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
    if scheduler:
        scheduler.step(*metric)
    return used


def train(path, until, parts, *metric, **options):
    model, optimizer, scheduler = parts
    with pillion.Run(path, defaults=False, **options) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        return [update(*parts, *metric) for _ in run.steps(until)]


def plain(until, parts, *metric):
    return [update(*parts, *metric) for _ in range(until)]


def changes(path):
    return [(each.step, each.settings) for each in pillion.open(path).events() if isinstance(each, Changed)]


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_goes_on_as_the_newly_built_one_would(path, name, long):
    if not long and name not in ("sequential", "one cycle's peak", "hugging linear"):
        pytest.skip("only with --long")
    schedule = SCHEDULES[name]
    train(path, 5, build(schedule, 0.1, 8))
    longer = plain(7, build(schedule, 0.1, 12))
    assert longer[5:] != plain(7, build(schedule, 0.1, 8))[5:]
    assert train(path, 7, build(schedule, 0.1, 12), prefer_script=["scheduler"]) == longer[5:]
    lower = plain(11, build(schedule, 0.01, 12))
    assert train(path, 9, build(schedule, 0.01, 12), prefer_script=["optimizer"]) == lower[7:9]
    assert train(path, 10, build(schedule, 0.01, 12)) == lower[9:10]
    assert train(path, 11, build(schedule, 0.01, 12), prefer_script=["*"]) == lower[10:]
    assert [step for step, _ in changes(path)] == [5, 7]


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_an_optimizer_keeps_its_moments_and_what_the_script_has_not_changed(path, rate):
    def by_hand(parts):
        for group in parts[1].param_groups:
            group["betas"] = 0.5, 0.6

    expected = build(None, rate(0.5), 0)
    plain(1, expected), by_hand(expected), plain(2, expected)
    for group in expected[1].param_groups:
        group.update(lr=rate(0.25), weight_decay=0.5)
    plain(3, expected)

    for lr, decay, until in [(0.5, 0.01, 3), (0.25, 0.5, 5), (0.25, 0.5, 6)]:
        parts = build(None, lr := rate(lr), 0, weight_decay=decay)
        with pillion.Run(path, defaults=False, prefer_script="opt*") as run:
            run.track(model=parts[0], optimizer=parts[1])
            for step in run.steps(until):
                update(*parts)
                if step == 0:
                    by_hand(parts)
    assert harness.frozen(parts[0]) == harness.frozen(expected[0])
    assert rate is float or parts[1].param_groups[0]["lr"] is lr
    ((step, settings),) = changes(path)
    assert (step, settings["optimizer.param_groups.1.lr"], len(settings)) == (3, (0.5, 0.25), 4)


@pytest.mark.parametrize("kind", [schedulers.ReduceLROnPlateau, transformers.optimization.GreedyLR])
def test_a_scheduler_that_follows_a_metric_keeps_its_cuts_and_its_count(path, kind):
    def schedule(optimizer, patience):
        return kind(optimizer, factor=0.5, patience=patience, min_lr=0.0)

    def rates(until, lr, patience, **options):
        return [used[0][0] for used in train(path, until, build(schedule, lr, patience), 1.0, **options)]

    assert rates(4, 1.0, 1) == [1.0, 1.0, 1.0, 0.5]
    assert rates(8, 0.25, 3, prefer_script=BOTH) == [0.125, 0.125, 0.125, 0.0625]
    assert rates(10, 0.25, 3, prefer_script=BOTH) + rates(12, 0.25, 3) == [0.0625, 0.0625, 0.0625, 0.03125]
    assert len(changes(path)) == 1


def test_a_scheduler_may_be_built_after_its_optimizer_is_tracked(path):
    def late(until, lr, **options):
        model, optimizer, _ = build(None, lr, 0)
        with pillion.Run(path, defaults=False, **options) as run:
            run.track(model=model, optimizer=optimizer)
            run.track(scheduler=(scheduler := sequential(optimizer, 12)))
            return [update(model, optimizer, scheduler) for _ in run.steps(until)]

    late(4, 0.1)
    used = late(6, 0.01, prefer_script=BOTH) + late(7, 0.01, prefer_script=BOTH) + late(8, 0.01)
    assert used == plain(8, build(sequential, 0.01, 12))[4:]


def test_it_works_on_what_accelerate_has_prepared(path):
    def prepared(lr, length):
        return Accelerator(cpu=True).prepare(*build(SCHEDULES["one cycle"], lr, length))

    train(path, 4, prepared(0.1, 8))
    used = train(path, 6, prepared(0.01, 12), prefer_script=BOTH) + train(path, 8, prepared(0.01, 12))
    assert used == plain(8, prepared(0.01, 12))[4:]
    assert not any("_extras" in key for key in changes(path)[0][1])
    with pytest.warns(pillion.PillionWarning, match="scheduler.total_steps is 12, not 20"):
        train(path, 9, prepared(0.01, 20))


def test_a_change_inside_an_epoch_of_a_later_phase_is_saved_at_once_and_not_audited(path):
    def script(lr, fail_at=None, **options):
        parts, used = build(schedulers.CosineAnnealingLR, lr, 12), []
        with contextlib.suppress(ZeroDivisionError), pillion.Run(path, defaults=False, **options) as run:
            run.track(**dict(zip(["model", *BOTH], parts, strict=True)))
            used += [update(*parts) for _ in run.steps(2)]
            for _ in run.epochs(2):
                for _ in run.batches(range(4)):
                    used.append(update(*parts))
                    run.log(rate=used[-1][0][0])
                    if run.step == 3:
                        run.save()
                    1 / (run.step != fail_at)
        return used

    expected = plain(10, build(schedulers.CosineAnnealingLR, 0.01, 12))
    script(0.1, fail_at=5)
    assert script(0.01, fail_at=5, prefer_script=BOTH) == expected[4:6]
    assert script(0.01, fail_at=7) == expected[4:8]
    assert script(0.01, prefer_script=BOTH) == expected[4:]
    assert [step for step, _ in changes(path)] == [4]


def test_what_is_not_named_keeps_its_saved_settings_and_the_warning_says_what_to_name(path):
    train(path, 2, build(schedulers.CosineAnnealingLR, 0.1, 8))
    with warnings.catch_warnings(record=True, action="always") as caught:
        used = train(
            path, 3, build(schedulers.CosineAnnealingLR, 0.1, 12, weight_decay=0.5), prefer_script=["optimiser"]
        )
    typo, lost = (str(each.message) for each in caught)
    assert "'optimiser', which matches no tracked part" in typo and "Did you mean 'optimizer'?" in typo
    assert 'prefer_script=["optimiser", "optimizer", "scheduler"]' in lost
    assert used == plain(3, build(schedulers.CosineAnnealingLR, 0.1, 8))[2:]
    with pytest.warns(pillion.PillionWarning, match=r"won: scheduler.T_max is 8, not 12\. "):
        used = train(path, 4, build(schedulers.CosineAnnealingLR, 0.1, 12, weight_decay=0.5), prefer_script="optimizer")
    assert used == plain(4, build(schedulers.CosineAnnealingLR, 0.1, 8, weight_decay=0.5))[3:]


def through_a_helper(optimizer, n):
    args = argparse.Namespace(steps=n, start_time=time.time(), unread=time.time())

    def rate(step):
        return 1 - step / args.steps + 0 * args.start_time

    return schedulers.ChainedScheduler([schedulers.LambdaLR(optimizer, lambda step: max(rate(step), 0))])


@pytest.mark.parametrize(
    ("schedule", "change"),
    [
        (SCHEDULES["lambda"], "scheduler.function.reads.n: 8 -> 12"),
        (SCHEDULES["hugging linear"], "scheduler.function.num_training_steps: 8 -> 12"),
        (through_a_helper, "(scheduler.0.function.reads.args.steps: 8 -> 12)"),
    ],
)
def test_a_changed_function_that_is_not_named_is_warned_of_once(path, schedule, change):
    unchanged = train(path, 3, build(schedule, 0.1, 8)) + train(path, 4, build(schedule, 0.1, 8))
    assert unchanged == plain(4, build(schedule, 0.1, 8))
    with pytest.warns(pillion.PillionWarning, match=re.escape(change) + r'.*prefer_script=\["scheduler"\]'):
        used = train(path, 6, build(schedule, 0.1, 12))
    used += train(path, 7, build(schedule, 0.1, 12))
    assert used == plain(5, build(schedule, 0.1, 8))[4:] + plain(7, build(schedule, 0.1, 12))[5:]


def test_a_function_that_reads_restored_state_has_not_changed(path):
    def script(until):
        model, optimizer, _ = build(None, 1.0, 0)
        with pillion.Run(path, defaults=False) as run:
            s, used = run.track(model=model, optimizer=optimizer, counts=(counts := {"tokens": 1})), []
            run.track(scheduler=(scheduler := schedulers.LambdaLR(optimizer, lambda _: 1 / counts["tokens"])))
            for _ in run.steps(until):
                s.counts["tokens"] *= 2
                used.append(update(model, optimizer, scheduler)[0][0])
        return used

    assert script(2) + script(4) == [1, 0.5, 0.25, 0.125]


def on_a_rank(rank, path):
    def script(until, lr, length, **options):
        model, optimizer, scheduler = build(sequential, lr, length)
        return train(path, until, (DistributedDataParallel(model), optimizer, scheduler), **options)

    script(4, 0.1, 8)
    return script(6, 0.01, 12, prefer_script=BOTH) + script(8, 0.01, 12)


def test_each_of_three_ranks_takes_the_new_rate(path):
    outcomes = on_ranks(on_a_rank, path, size=3)
    assert values(outcomes) == [plain(8, build(sequential, 0.01, 12))[4:]] * 3
    assert ([each.warnings for each in outcomes], [step for step, _ in changes(path)]) == ([[]] * 3, [4])


class Two(dict):
    def __init__(self, optimizer, length):
        super().__init__(a=schedulers.ExponentialLR(optimizer, 0.9), b=schedulers.StepLR(optimizer, length))

    def step(self):
        self["a"].step(), self["b"].step()


class Homemade:
    def __init__(self, optimizer, _):
        self.optimizer, self.state = optimizer, {"rate": optimizer.defaults["lr"]}

    def step(self):
        self.optimizer.param_groups[0]["lr"] = self.state["rate"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("schedule", "problem"),
    [
        (SCHEDULES["one cycle"], "cannot take the 6 steps that the saved one has taken"),
        (Two, "scheduler.a, scheduler.b have all stepped one optimizer"),
        (Homemade, "scheduler is no LRScheduler, and may set the rate of optimizer back"),
    ],
)
def test_a_rate_that_cannot_be_worked_out_is_refused(path, schedule, problem):
    train(path, 6, build(schedule, 0.1, 8))
    before = harness.folder_state(path)
    with pytest.raises(pillion.StateMismatch, match=problem):
        train(path, 8, build(schedule, 0.01, 4), prefer_script=BOTH)
    assert harness.folder_state(path) == before


def test_a_new_rate_is_refused_for_a_scheduler_that_is_built_between_two_phases(path):
    def script(lr, until):
        model, optimizer, _ = build(None, lr, 0)
        with pillion.Run(path, defaults=False, prefer_script=["optimizer"]) as run:
            run.track(model=model, optimizer=optimizer)
            [update(model, optimizer, None) for _ in run.steps(2)]
            run.track(scheduler=(scheduler := schedulers.ExponentialLR(optimizer, 0.5)))
            return [update(model, optimizer, scheduler)[0][0] for _ in run.steps(until)]

    assert script(1.0, 4) + script(1.0, 5) == [1.0, 0.5, 0.25]
    with pytest.raises(pillion.StateMismatch, match="scheduler is built after a loop"):
        script(0.1, 6)


def test_plain_numbers_are_settings_too(path):
    for rate, until in [(1.0, 2), (0.5, 3), (0.5, 4)]:
        with pillion.Run(path, defaults=False, prefer_script=["rate", "table"]) as run:
            s = run.track(rate=rate, table={"rate": 10 * rate, "total": 0.0})
            for _ in run.steps(until):
                s.table["total"] += s.rate + s.table["rate"]
    assert s.table["total"] == 2 * 11 + 2 * 5.5
    assert changes(path) == [(2, {"rate": (1.0, 0.5), "table['rate']": (10.0, 5.0)})]


def test_optax_takes_the_injected_rate_and_keeps_its_moments(path):
    def adam(rate, decay):
        injected = optax.inject_hyperparams(optax.adamw)(rate, weight_decay=optax.linear_schedule(decay, 0.0, 9))
        return optax.chain(optax.clip(1.0), injected)

    step = jax.jit(lambda state: adam(0.0, 0.1).update(jnp.ones(2), state, jnp.ones(2))[1])
    for rate, decay, until, parts in [(0.5, 0.1, 2, []), (0.25, 0.1, 3, ["state"]), (0.25, 0.2, 4, [])]:
        with pillion.Run(path, defaults=False, prefer_script=parts) as run:
            s = run.track(state=adam(rate, decay).init(jnp.ones(2)))
            for _ in run.steps(until):
                s.state = step(s.state)
    expected = step(step(step(step(adam(0.25, 0.1).init(jnp.ones(2))))))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, s.state, expected))
    assert changes(path) == [(2, {"state.1.hyperparams.learning_rate": (0.5, 0.25)})]


def test_an_nnx_optimizer_takes_the_injected_rate(path):
    for rate, until in [(0.5, 1), (0.25, 2)]:
        model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
        optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate, momentum=1.0), wrt=nnx.Param)
        with pillion.Run(path, defaults=False, prefer_script=["optimizer"]) as run:
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(until):
                optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    assert float(model["w"][...]) == -(0.5 + 2 * 0.25)
