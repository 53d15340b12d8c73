"""A real run beside a model of it, through any order of steps, saves, pauses, crashes, kills, damage and new budgets.

The model is a list of the actions that plain loops would take, a place in that list, and a list of resume points.
"""

import contextlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import pillion
from pillion.store.folder import RunFolder
from tests import inside
from tests.chaos.fuzzing.haste import quick_runs
from tests.harness import flip_byte

TAIL = -1


class Action(NamedTuple):
    """A step or an epoch's tail. A boundary follows each."""

    phase: int
    step: int
    epoch: int
    batch: int
    item: int

    @property
    def stamp(self):
        return self.step + (self.item != TAIL)

    @property
    def value(self):
        return float(self.step * 100 + self.item)

    @property
    def score(self):
        return float(self.step * 37 % 101)


def plain_loops(phases, length):
    """The actions of a run that is never interrupted, and each phase's loop with its budget as a total."""
    actions, budgets, step, epoch = [], [], 0, 0
    for phase, (loop, more) in enumerate(phases):
        count = more * length if loop in ("epochs", "passes") else more
        for index in range(count):
            batch = 0 if loop == "steps" else index % length
            actions.append(Action(phase, step, epoch, batch, step if loop == "steps" else batch))
            step += 1
            if loop == "epochs" and batch == length - 1:
                actions.append(Action(phase, step, epoch, length, TAIL))
            epoch += loop != "steps" and (batch == length - 1 or index == count - 1)
        budgets.append((loop, epoch if loop in ("epochs", "passes") else step))
    return actions, budgets


def script(path, budgets, data, plugins):
    """Stops in the middle of each action, and once more after the loops."""
    with pillion.Run(path, plugins=plugins, defaults=False) as run:
        s = run.track(done=[])

        def act(phase, item):
            action = Action(phase, run.step, run.epoch, run.batch, item)
            s.done.append(tuple(action))
            run.log(value=action.value)
            if item == TAIL:
                run.score(score=action.score)
            return run, s.done

        for phase, (loop, total) in enumerate(budgets):
            if loop == "epochs":
                for _ in run.epochs(total):
                    for item in run.batches(data):
                        yield act(phase, item)
                    yield act(phase, TAIL)
            else:
                limit = {"epochs" if loop == "passes" else "steps": total}
                for item in run.steps(total) if loop == "steps" else run.batches(data, **limit):
                    yield act(phase, item)
        yield run, s.done


PHASES = st.tuples(st.sampled_from(["steps", "epochs", "passes", "batches"]), st.integers(1, 4))
POLICIES = st.fixed_dictionaries(
    {"every": st.integers(1, 6), "keep": st.integers(1, 3), "keep_every": st.none() | st.integers(2, 5)}
)


class RunAndModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = Path(tempfile.mkdtemp())
        self.path, self.script = self.scratch / "run", None
        self.points = []
        """Each resume point, as the number of actions that it holds."""
        self.crash, self.best = None, set()

    @initialize(phases=st.lists(PHASES, min_size=1, max_size=3), length=st.integers(1, 3), policy=POLICIES)
    def begin(self, phases, length, policy):
        self.phases, self.length = phases, length
        self.start(policy)

    def teardown(self):
        try:
            if self.script:
                self.script.close()
        finally:
            shutil.rmtree(self.scratch)

    def start(self, policy, *, warns=False):
        self.policy, self.place = policy, self.points[-1] if self.points else 0
        self.actions, budgets = plain_loops(self.phases, self.length)
        plugins = [pillion.Checkpoint(**policy), pillion.KeepBest(metric="score", mode="min", k=2)]
        self.script = script(self.path, budgets, range(self.length), plugins)
        with pytest.warns(pillion.PillionWarning, match="set aside") if warns else contextlib.nullcontext():
            self.advance()

    def advance(self):
        self.run, done = next(self.script)
        assert done == self.actions[: self.place + 1]
        self.settle()
        best = {each.path for each in pillion.open(self.path).checkpoints() if each.kind == "best"}
        if best - self.best:
            self.prune(self.policy)  # as after any save, which shows once the policy has narrowed
        self.best = best
        self.check("running", self.place)

    def settle(self):
        inside.wait_for_saves(self.run)
        inside.flush_journal(self.run)

    def is_training(self):
        return self.place < len(self.actions)

    def pass_boundary(self, *, asked):
        action, self.place = self.actions[self.place], self.place + 1
        periods = filter(None, (self.policy["every"], self.policy["keep_every"]))
        due = action.item != TAIL and any(action.stamp % period == 0 for period in periods)
        if asked or due or self.ends_phase(self.place):
            self.points = [each for each in self.points if self.step_of(each) != action.stamp] + [self.place]
            self.prune(self.policy)

    def prune(self, policy):
        self.points = [
            each
            for each in self.points
            if each in self.points[-policy["keep"] :]
            or self.ends_phase(each)
            or self.step_of(each) % (policy["keep_every"] or 1000) == 0
        ]

    def ends_phase(self, place):
        return place == len(self.actions) or self.actions[place].phase != self.actions[place - 1].phase

    def step_of(self, place):
        return self.actions[place - 1].stamp

    def check(self, status, logged):
        history = pillion.open(self.path)
        assert history.status == status
        expected = [(each.stamp, each.value) for each in self.actions[:logged]]
        journal = [each for each in history.events() if each.type == "metrics"]
        assert [(each.step, each.values["value"]) for each in journal] == expected
        if expected:
            series = history.metric("value")
            assert list(zip(series.steps, series.values, strict=True)) == expected
        assert self.steps_saved("resume") == list(map(self.step_of, self.points))
        assert self.steps_saved("crash") == ([] if self.crash is None else [self.crash])

    def steps_saved(self, kind):
        return [each.step for each in pillion.open(self.path).checkpoints() if each.kind == kind]

    @precondition(is_training)
    @rule(saves=st.lists(st.booleans(), min_size=1, max_size=4))
    def train(self, saves):
        for asked in saves[: len(self.actions) - self.place]:
            if asked:
                self.run.save()
            self.pass_boundary(asked=asked)
            self.advance()

    @precondition(is_training)
    @rule(policy=POLICIES, damage=st.booleans())
    def pause(self, policy, damage):
        self.run.pause()
        self.pass_boundary(asked=True)
        with pytest.raises(pillion.Paused):
            next(self.script)
        self.check("paused", self.place)
        if damage := damage and len(self.points) > 1:
            newest = [each for each in pillion.open(self.path).checkpoints() if each.kind == "resume"][-1]
            flip_byte(newest.path / "manifest.json")
            self.points.pop()
        elif self.ends_phase(self.place) and self.phases[self.actions[self.place - 1].phase][0] == "passes":
            self.prune(policy)  # the pause came before the data was seen to end, so the loop's end is yet to be saved
        self.start(policy, warns=damage)

    @precondition(is_training)
    @rule()
    def fail(self):
        with pytest.raises(ZeroDivisionError):
            self.script.throw(ZeroDivisionError())
        self.crash = self.actions[self.place].step
        self.prune(self.policy)  # after the crash's checkpoint
        self.check("failed", self.place + 1)
        self.start(self.policy)

    @rule(torn=st.booleans())
    def kill(self, torn):
        """The folder is put back as it was before the script could do anything about its end."""
        shutil.copytree(self.path, left := self.scratch / "left", symlinks=True)
        with pytest.raises(KeyboardInterrupt):
            self.script.throw(KeyboardInterrupt())
        shutil.rmtree(self.path)
        os.rename(left, self.path)
        if torn:
            with (folder := RunFolder(self.path)).journal(folder.attempts()[-1]).open("ab") as journal:
                journal.write(b'{"type":"metrics","step":1,"time":1,"values":{"value":1}}')
        self.check("killed", self.place)
        self.start(self.policy)

    @precondition(lambda self: not self.is_training())
    @rule(more=st.integers(0, 2), further=st.lists(PHASES, max_size=1))
    def finish(self, more, further):
        """Then the script runs again: as it is, with a larger budget, or with one more phase."""
        assert next(self.script, None) is None
        self.prune(self.policy)  # even if this attempt has saved nothing
        self.check("finished", self.place)
        ranked = sorted((each.score, each.step) for each in self.actions if each.item == TAIL)
        assert sorted(self.steps_saved("best")) == sorted(step for _, step in ranked[:2])
        loop, before = self.phases.pop()
        self.phases += [(loop, before + more), *further]
        self.start(self.policy)


def test_the_cursor_the_retention_and_the_journal_agree_with_the_model(long):
    with quick_runs(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "KeepBest watches .* has not been scored", pillion.PillionWarning)
        run_state_machine_as_test(
            RunAndModel, settings=settings(max_examples=1000 if long else 12, stateful_step_count=20)
        )
