"""Each script here loses state at a resume. Its first attempt has to name that state, and so has the resume."""

import collections
import copy
import itertools
import random
import re
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchmetrics
from flax import nnx
from omegaconf import OmegaConf
from torch import nn
from torch.nn.utils import prune
from torch.optim.lr_scheduler import StepLR

import pillion
from tests import harness
from tests.script.trying import learner, start, three_starts, update

FORGETFUL = {}


def forgets(name):
    return lambda script: FORGETFUL.setdefault(script, name) and script


@forgets("scheduler (StepLR)")
def a_scheduler(run):
    model, optimizer, loader = learner()
    scheduler = StepLR(optimizer, 5, 0.5)
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(loader, epochs=3):
        update(optimizer, model(x))
        scheduler.step()
    return model


@forgets("schedulers[0] (StepLR)")
def a_scheduler_in_a_list_that_steps_between_epochs(run):
    model, optimizer, loader = learner()
    schedulers = [StepLR(optimizer, 2, 0.5)]
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x in run.batches(loader):
            update(optimizer, model(x))
        for each in schedulers:
            each.step()
    return model


@forgets("optimizer (Adam)")
def an_optimizer_that_first_steps_late(run):
    model, optimizer, _ = learner()
    run.track(model=model)
    for step in run.steps(30):
        if step >= 9:
            update(optimizer, model(torch.randn(8, 4)))
    return model


@forgets("noise (Generator)")
def a_global_generator(run):
    global noise
    model, optimizer, _ = learner()
    noise = np.random.default_rng(1)
    run.track(model=model, optimizer=optimizer)
    try:
        for _ in run.steps(30):
            update(optimizer, model(torch.tensor(noise.normal(size=(8, 4)), dtype=torch.float32)))
    finally:
        del noise
    return model


class Trainer:
    def __init__(self):
        self.model, self.optimizer, self.loader = learner()
        self.scheduler = StepLR(self.optimizer, 5, 0.5)

    def fit(self, run):
        for _ in run.epochs(3):
            self.train_epoch(run)
        return self.model

    def train_epoch(self, run):
        for x in run.batches(self.loader):
            update(self.optimizer, self.model(x))
            self.scheduler.step()


@forgets("self.scheduler (StepLR)")
def an_attribute_of_self(run):
    trainer = Trainer()
    run.track(model=trainer.model, optimizer=trainer.optimizer)
    return trainer.fit(run)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.optimizer, _ = learner()


@forgets("agent.optimizer (Adam)")
def an_optimizer_inside_a_tracked_module(run):
    agent = Agent()
    run.track(agent=agent)
    for _ in run.steps(30):
        update(agent.optimizer, agent.model(torch.randn(8, 4)))
    return agent


@forgets("batches (chain)")
def an_iterator(run):
    model, optimizer, loader = learner()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(30):
        update(optimizer, model(next(batches)))
    return model


def endless(loader):
    while True:
        yield from loader


@forgets("batches (generator)")
def a_generator_function(run):
    model, optimizer, loader = learner()
    batches = endless(loader)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(30):
        update(optimizer, model(next(batches)))
    return model


@forgets("batches (SizedResumable)")
def a_resumable_that_is_not_tracked(run):
    model, optimizer, loader = learner()
    batches = pillion.resumable(loader, repeat=True)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(30):
        update(optimizer, model(next(batches)))
    return model


@forgets("other (_SingleProcessDataLoaderIter)")
def a_second_loader_that_each_head_opens(run):
    model, optimizer, loader = learner()
    second = learner()[2]
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        other = iter(second)
        for x in run.batches(loader):
            update(optimizer, model(x + next(other)))
    return model


@forgets("target (Sequential)")
def a_target_network(run):
    model, optimizer, _ = learner()
    target = copy.deepcopy(model)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(30):
        x = torch.randn(8, 4)
        update(optimizer, model(x) - target(x).detach())
        if step % 10 == 9:
            target.load_state_dict(model.state_dict())
    return model


@forgets("hidden (Tensor)")
def a_hidden_state(run):
    model, optimizer, loader = learner()
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        hidden = torch.zeros(8, 4)
        for x in run.batches(loader):
            hidden = (hidden.detach() + model[0](x)).tanh()
            update(optimizer, model(hidden))
    return model


@forgets("x (Tensor)")
def a_prefetched_batch(run):
    model, optimizer, _ = learner()
    x = torch.randn(8, 4)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(30):
        output = model(x)
        x = torch.randn(8, 4)
        update(optimizer, output)
    return model


@forgets("x ")
def a_tracked_name_that_is_rebound(run):
    model, optimizer, _ = learner()
    x = torch.randn(8, 4)
    run.track(model=model, optimizer=optimizer, x=x)
    for _ in run.steps(30):
        output = model(x)
        x = torch.randn(8, 4)
        update(optimizer, output)
    return model


@forgets("rate ")
def a_tracked_number_that_is_rebound(run):
    model, optimizer, loader = learner()
    rate = 1.0
    run.track(model=model, optimizer=optimizer, rate=rate)
    for x in run.batches(loader, epochs=3):
        rate *= 0.9
        update(optimizer, rate * model(x))
    return model


@forgets("weights ")
def a_variable_that_is_written_to_the_namespace_and_never_read_from_it(run):
    weights = jnp.ones(4)
    s = run.track(weights=weights)
    for _ in run.steps(30):
        s.weights = weights = weights * 0.9
    return weights


@forgets("key (PRNGKeyArray)")
def a_jax_key(run):
    key = jax.random.key(0)
    s = run.track(weights=jnp.ones(4))
    for _ in run.steps(30):
        key, now = jax.random.split(key)
        s.weights += jax.random.normal(now, (4,))
    return s.weights


@forgets("reference ")
def a_reference_model_that_is_copied_after_track(run):
    model, optimizer, loader = learner()
    run.track(model=model, optimizer=optimizer)
    reference = copy.deepcopy(model)
    for x in run.batches(loader, epochs=3):
        update(optimizer, model(x) - reference(x).detach())
    return model


@forgets("best (")
def the_best_weights_which_are_read_after_the_loop(run):
    model, optimizer, loader = learner()
    best = copy.deepcopy(model.state_dict())
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for x in run.batches(loader):
            update(optimizer, model(x))
        if epoch == 0:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return model


@forgets("memory (deque)")
def a_replay_buffer(run):
    model, optimizer, _ = learner()
    memory = collections.deque(maxlen=100)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(30):
        memory.append(torch.randn(8, 4))
        update(optimizer, model(random.choice(memory)))
    return model


@forgets("averages (list)")
def running_averages_that_are_updated_in_place(run):
    model, optimizer, loader = learner()
    averages = [each.detach().clone() for each in model.parameters()]
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(loader, epochs=3):
        update(optimizer, model(x))
        for average, weight in zip(averages, model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)
    return averages


@forgets("shadow (OrderedDict)")
def running_averages_that_are_updated_by_key(run):
    model, optimizer, loader = learner()
    shadow = copy.deepcopy(model.state_dict())
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(loader, epochs=3):
        update(optimizer, model(x))
        for name, weight in model.state_dict().items():
            shadow[name].mul_(0.9).add_(weight, alpha=0.1)
    return shadow


@forgets("rngs (Rngs)")
def the_generators_of_nnx(run):
    rngs = nnx.Rngs(0)
    s = run.track(weights=jnp.ones(4))
    for _ in run.steps(30):
        s.weights += jax.random.normal(rngs.noise(), (4,))
    return s.weights


@forgets("mean (MeanMetric)")
def a_metric(run):
    model, optimizer, loader = learner()
    mean = torchmetrics.MeanMetric()
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(loader, epochs=3):
        mean.update(update(optimizer, model(x)))
    return mean.compute()


@forgets("env (TimeLimit)")
def an_environment(run):
    model, optimizer, _ = learner()
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=0)
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(30):
        reward = env.step(np.ones(1))[1]
        update(optimizer, model(torch.full((1, 4), float(reward))))
    return model


@pytest.mark.parametrize("script", FORGETFUL, ids=lambda script: script.__name__)
def test_forgotten_state_is_named_by_the_first_attempt_and_by_the_resume(script, tmp_path):
    whole, first, resumed = three_starts(script, tmp_path)
    assert resumed.state != whole.state
    (told,), (lost,) = first.warnings, resumed.warnings
    assert told.startswith(FORGETFUL[script])
    assert lost.startswith(f"The resume is not exact: {FORGETFUL[script]}")


def weights_that_a_tail_leaves_for_the_sampler(run):
    model, optimizer, _ = learner()
    rows, sampler = torch.randn(80, 4), torch.utils.data.WeightedRandomSampler(torch.ones(80), 80)
    loader = torch.utils.data.DataLoader(rows, 8, sampler=sampler)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x in run.batches(loader):
            update(optimizer, model(x))
        sampler.weights = model(rows).detach().square().flatten().double()
    return model


def test_weights_that_a_tail_leaves_for_the_sampler_are_named(tmp_path):
    whole, first, resumed = three_starts(weights_that_a_tail_leaves_for_the_sampler, tmp_path)
    assert resumed.state != whole.state
    (told,), (order, lost) = first.warnings, resumed.warnings
    assert told.startswith("sampler.weights (Tensor)")
    assert "the sampler yields another order" in order
    assert lost.startswith("The resume is not exact: sampler.weights (Tensor)")


class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self._calls = 0

    def forward(self, x):
        self._calls += 1
        return x * self._calls


def plain_values_that_steer_training(run):
    s = run.track(weight=1.0)
    norms, printed, time_step, phase, label = [], [], 0, "warm-up", ""
    ramp, huber, config = Ramp(), nn.HuberLoss(), OmegaConf.create({"noise": 1.0})
    for step in run.steps(20):
        norms.append(s.weight)
        printed.append(s.weight)
        time_step += 2
        s.weight += ramp(max(norms)) / time_step / 100 + config.noise + huber.delta + (phase == "main")
        huber.delta *= 0.5
        config.noise *= 0.5
        if step == 5:
            phase = label = "main"
        print(label, np.mean(printed))


def test_plain_values_are_named_if_the_loop_acts_on_them(path, capsys):
    assert start(plain_values_that_steer_training, path).warnings == []
    named = re.findall(r"starts them again: (.*?)\. If", capsys.readouterr().err)
    expected = {"norms", "time_step", "phase", "ramp._calls", "huber.delta", "config.noise"}
    assert set(", ".join(named).split(", ")) == expected


def test_a_list_that_an_epoch_collects_for_its_tail_is_named(path, capsys):
    def script(run):
        s = run.track(rate=1.0)
        for _ in run.epochs(2):
            memory = []
            for x in run.batches(range(9)):
                rewards = []
                rewards.append(x)
                memory.append(sum(rewards) * s.rate)
            s.rate = max(memory)

    assert start(script, path).warnings == []
    assert re.findall(r"starts them again: (.*?)\. If", capsys.readouterr().err) == ["memory"]


def test_a_module_that_the_loop_builds_is_to_be_built_before_it(path):
    def script(run):
        model, optimizer, loader = learner()
        teacher = None
        run.track(model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            for x in run.batches(loader):
                update(optimizer, model(x) - (teacher(x).detach() if teacher else 0))
            teacher = copy.deepcopy(model)

    (warning,) = start(script, path).warnings
    assert warning.startswith("teacher (Sequential)") and "Build it once before the loop" in warning


def test_the_warning_has_the_line_to_paste_and_points_at_the_loop(path):
    line = re.escape("run.track(scheduler=scheduler)")
    with pytest.warns(pillion.PillionWarning, match=line) as caught, pillion.Run(path) as run:
        a_scheduler(run)
    assert caught[0].filename == __file__
    assert caught[0].lineno == a_scheduler.__code__.co_firstlineno + 5
    assert any("scheduler" in getattr(event, "message", "") for event in pillion.open(path).events())


@pytest.mark.parametrize("ignore", ["self.scheduler", ["*.sched*"]])
def test_ignore_takes_globs(ignore, path):
    plugins = [pillion.ForgottenState(ignore=["trainer", *([ignore] if isinstance(ignore, str) else ignore)])]
    assert start(an_attribute_of_self, path, 13, plugins).warnings == []
    assert start(an_attribute_of_self, path, None, plugins).warnings == []


def test_a_draw_under_once_in_a_head_is_found_at_the_resume(tmp_path):
    def script(run):
        model, optimizer, loader = learner()
        run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            if epoch == 1 and run.once("reset"):
                model[0].reset_parameters()
            mask = torch.rand(4)
            for x in run.batches(loader):
                update(optimizer, model(x * mask))
        return model

    whole, _, resumed = three_starts(script, tmp_path)
    assert resumed.state != whole.state
    assert "mask (Tensor) is not what it was" in resumed.warnings[0] and "run.once" in resumed.warnings[0]


def test_a_carried_number_gets_one_plain_line_and_a_clock_none(tmp_path, capsys):
    def script(run):
        model, optimizer, loader = learner()
        run.track(model=model, optimizer=optimizer)
        seen, elapsed = 0, 0.0
        for x in run.batches(loader, epochs=3):
            update(optimizer, model(x))
            seen, elapsed = seen + len(x), elapsed + 1

    assert start(script, tmp_path, 13).warnings == []
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "run.track" in each]
    assert "seen" in line and "elapsed" not in line
    assert start(script, tmp_path).warnings == []
    assert "the resume did not bring back seen." in capsys.readouterr().err


def _with_a_late_effect(run, here):
    model, optimizer, loader = learner()
    scheduler = StepLR(optimizer, 25, 0.5)
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(loader, epochs=3):
        run.log(loss=update(optimizer, model(x)))
        scheduler.step()
        here(run.step)


def test_the_audit_is_no_proof_when_something_was_not_brought_back(path):
    assert harness.attempt(_with_a_late_effect, path, 13, every=10).code == -signal.SIGKILL
    resumed = harness.attempt(_with_a_late_effect, path, every=10)
    assert "reproduced exactly" not in resumed.output
    assert "3 steps gave the same metrics as before, which is no proof" in resumed.output
    assert not any(getattr(event, "exact", False) for event in pillion.open(path).events())


def test_a_change_of_structure_is_told_when_it_happens(path):
    def script(run):
        model, optimizer, loader = learner()
        run.track(model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            for x in run.batches(loader):
                update(optimizer, model(x))
            prune.l1_unstructured(model[0], "weight", 0.2)

    (told,) = start(script, path, 11).warnings
    assert "The structure of model has changed" in told and "0.weight_orig" in told
    with pytest.raises(pillion.StateMismatch):
        start(script, path)
