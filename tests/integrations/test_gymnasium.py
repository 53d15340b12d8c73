"""Real environments, tracked and interrupted, give the observations and rewards of the plain loop."""

import functools
import itertools
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import pillion
from pillion.errors import Untrackable
from tests import harness
from tests.data import kinds


def normalized(name):
    env = wrappers.RecordEpisodeStatistics(gym.make(name, max_episode_steps=7))
    env = wrappers.TransformObservation(wrappers.NormalizeObservation(env), lambda each: each.clip(-5, 5), None)
    return wrappers.FrameStackObservation(wrappers.NormalizeReward(env), 3)


def delayed():
    env = wrappers.StickyAction(gym.make("Acrobot-v1", max_episode_steps=9), 0.5)
    return wrappers.Autoreset(wrappers.TimeAwareObservation(wrappers.DelayObservation(env, 2)))


def vector(make, **options):
    return SyncVectorEnv([make] * 2, **options)


def wrapped_vector():
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", max_episode_steps=6)
    envs = wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(envs))
    return wrappers.vector.RecordEpisodeStatistics(envs)


class Walker:
    def __init__(self):
        self.place, self.rng = np.zeros(2), np.random.default_rng(1)


class Maze(gym.Env):
    """Nested spaces, an object of its own, a start that the state aliases, and attributes that a reset makes."""

    def __init__(self):
        self.action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), more=spaces.Tuple([spaces.MultiDiscrete([2, 3])]))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.walker, self.start = Walker(), np.ones(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.walker.place, self.visited = self.start, []
        return self.walker.place, {}

    def step(self, action):
        self.walker.place = self.walker.place + action["move"] * self.walker.rng.random() + action["more"][0]
        self.visited.append(self.np_random.random())
        return self.walker.place, sum(self.visited), len(self.visited) == 4, False, {}


class Opaque(gym.Env):
    action_space = observation_space = spaces.Discrete(1000)

    def __init__(self):
        self.counter = itertools.count()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return next(self.counter), self.np_random.random(), False, False, {}


class WithOwnState(Opaque):
    def state_dict(self):
        self.load_state_dict(state := {"count": next(self.counter)})
        return state

    def load_state_dict(self, state):
        self.counter = itertools.count(state["count"])


ENVIRONMENTS = {
    **{
        name: functools.partial(gym.make, name, max_episode_steps=8)
        for name in ("CartPole-v1", "MountainCarContinuous-v0", "FrozenLake-v1", "Blackjack-v1")
    },
    "normalized": lambda: normalized("Pendulum-v1"),
    "delayed": delayed,
    "vector": lambda: vector(lambda: normalized("CartPole-v1")),
    "same step": lambda: vector(ENVIRONMENTS["FrozenLake-v1"], autoreset_mode=AutoresetMode.SAME_STEP, copy=False),
    "wrapped vector": wrapped_vector,
    "batched": lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=6),
    "maze": Maze,
    "mazes": lambda: vector(Maze),
    "own state": lambda: vector(WithOwnState),
}


def act(run, env, s):
    seen, reward, terminated, truncated, info = env.step(env.action_space.sample())
    run.log(
        reward=np.sum(reward), seen=np.sum(seen) + np.sum(s.seen), score=np.sum(info.get("episode", {}).get("r", 0))
    )
    s.seen = np.array(env.reset()[0] if isinstance(env, gym.Env) and (terminated or truncated) else seen)


def play(name, run, here, reset_first=True):
    env = ENVIRONMENTS[name]()
    if not reset_first:
        run.track(env=env)
    env.action_space.seed(1)
    s = run.track(env=env, seen=np.array(env.reset(seed=2)[0]))
    for step in run.steps(24):
        act(run, env, s)
        here(step)
    return s.seen


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_an_environment_goes_on_where_it_was(name, path):
    kinds.assert_exact(functools.partial(play, name), path, [3, 8, 14])


@pytest.mark.parametrize("name", ["vector", "maze"])
def test_it_may_be_tracked_before_its_first_reset(name, path):
    kinds.assert_exact(functools.partial(play, name, reset_first=False), path, [3, 8, 14])


def episodes(run, here):
    env = ENVIRONMENTS["normalized"]()
    env.action_space.seed(1)
    s = run.track(env=env, seen=None)
    for epoch in run.epochs(3):
        first = s.seen = env.reset(seed=None if epoch else 2)[0]
        for _ in run.batches(range(5)):
            act(run, env, s)
            run.log(first=first.sum())
            here(run.step)
    return s.seen


def test_a_reset_in_the_head_of_an_epoch(path):
    harness.assert_exact(episodes, path, [2, 8], every=3)


def track(path, env):
    with pillion.Run(path, defaults=False) as run:
        run.track(env=env)


def test_state_that_cannot_be_read_is_refused_by_name(path):
    with pytest.raises(Untrackable, match=r"env has count at envs\.0\.counter, which .* state_dict"):
        track(path, vector(Opaque))


def test_a_world_inside_a_simulator_is_refused(path, monkeypatch):
    """pybullet's environments hold only the number of their connection."""

    class Robot(Maze):
        def step(self, action):
            return simulator.stepSimulation()  # noqa: F821

    monkeypatch.setattr(sys.modules[__name__], "simulator", types.ModuleType("pybullet"), raising=False)
    with pytest.raises(Untrackable, match="Robot at env, which keeps its state inside pybullet"):
        track(path, wrappers.TimeLimit(Robot(), 5))


def track_in_other_processes(path):
    with pytest.raises(Untrackable, match="other processes. Use SyncVectorEnv"):
        track(path, wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 1, vectorization_mode="async")))


def test_environments_in_other_processes_are_refused(path):
    outcome = harness.in_child(track_in_other_processes, path)
    assert outcome.code == 0, outcome.output


def test_an_object_that_a_resume_could_not_build_is_reported_in_the_first_attempt(path):
    env = Maze()
    with pytest.raises(Untrackable, match="has a Walker at rival"), pillion.Run(path, defaults=False) as run:
        run.track(env=env)
        for _ in run.steps(3):
            env.rival = Walker()
    assert run.step == 1


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: gym.make("FrozenLake-v1", map_name="8x8"), "a constant"),
        (lambda: wrappers.NormalizeReward(gym.make("FrozenLake-v1")), "a NormalizeReward"),
    ],
)
def test_another_environment_than_was_saved_is_refused(other, difference, path):
    def train(env, steps):
        with pillion.Run(path, defaults=False) as run:
            run.track(env=env)
            list(run.steps(steps))

    train(gym.make("FrozenLake-v1"), 1)
    with pytest.raises(pillion.StateMismatch, match=f"env has {difference}"):
        train(other(), 2)
