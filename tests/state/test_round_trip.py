"""Arbitrary nested state comes back with its types, shapes and bits."""

import collections
import dataclasses
import enum
import pathlib
import random
import tempfile
import types

import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pillion
from tests.harness import frozen
from tests.roundtrip import restore, save

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Stage(enum.Enum):
    WARM = 1
    HOT = 2


def exactly(value):
    """Like `frozen`, with every container's type and order."""
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [exactly(item) for item in value]
    if isinstance(value, Box | types.SimpleNamespace):
        return type(value), exactly(vars(value))
    return type(value), repr(value) if type(value) is complex else frozen(value)


keys = st.one_of(st.text(max_size=3), st.integers(), st.booleans(), st.none(), st.tuples(st.integers(), st.binary()))
numbers = arrays.arrays(
    st.sampled_from(["bool", "uint8", "int64", "float16", "float64", "complex64", "complex128"]),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters(exclude_categories=())),
    st.binary(min_size=60, max_size=70),
    st.sets(keys),
    st.lists(st.floats(), min_size=63, max_size=65),
    st.sampled_from([*Stage, range(1, 9, 2), pathlib.Path("a/b"), [2**70] * 64, np.float32(0.1), torch.float16]),
    numbers,
    numbers.map(np.transpose),
    numbers.map(torch.from_numpy),
)
nested = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.builds(types.SimpleNamespace, field=inner),
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(value=nested)
def test_a_value_that_grew_out_of_nothing_comes_back(value):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("pillion.store.files.sync", lambda descriptor: None)
        save(folder, lambda s: setattr(s, "thing", value), thing=None)
        assert exactly(restore(folder, thing=None).thing) == exactly(value)
        for file in pathlib.Path(folder, "checkpoints/latest").glob("*.safetensors"):
            assert safetensors.deserialize(file.read_bytes())


def test_keys_that_look_alike_stay_distinct(path):
    def keyed(start):
        names = [0, 10, "0", "a/b", "a.b", "__metadata__", "a.b#2"]
        return {name: np.full(1, start * n) for n, name in enumerate(names)} | {"a": {"b": np.full(1, start * 9)}}

    save(path, thing=keyed(1))
    assert (
        exactly(restore(path, thing=keyed(0)).thing) == exactly(keyed(1)) == exactly(pillion.open(path).load("thing"))
    )


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.int4]
)
def test_numpy_types_beyond_the_standard_ones(path, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype).T
    save(path, thing=values)
    assert frozen(restore(path, thing=np.zeros((3, 2), dtype)).thing) == frozen(values)


def test_lists_dicts_arrays_and_generators_are_restored_in_place(path):
    def things():
        generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()]
        return {"log": [], "table": collections.defaultdict(list), "grid": np.zeros((4, 4))[::2], "rngs": generators}

    def draw(rngs):
        return [rngs[0].normal(), rngs[1].normal(), rngs[2].gauss(0, 1), torch.rand(1, generator=rngs[3]).item()]

    def change(s):
        s.log += [1, "two"]
        s.table["a"].append(3)
        s.grid += 1
        draw(s.rngs)

    before, after = things(), things()
    own = list(after["rngs"])
    save(path, change, **before)
    restore(path, **after)
    assert (after["log"], after["table"], after["grid"].sum()) == ([1, "two"], {"a": [3]}, 8)
    assert draw(own) == draw(before["rngs"])


def test_a_value_that_was_replaced_leaves_the_original_alone(path):
    """The script may keep its initial weights for a penalty, or start an average from the same object."""

    def change(s):
        s.weights, s.average = {"w": s.weights["w"] + 1}, {"w": s.average["w"] + 2}

    save(path, change, weights=(initial := {"w": np.zeros(2)}), average=initial)
    s = restore(path, weights=(initial := {"w": np.zeros(2)}), average=initial)
    assert [each["w"][0] for each in (initial, s.weights, s.average)] == [0, 1, 2]


def test_an_array_may_grow_in_training_but_not_in_the_script(path):
    save(path, lambda s: s.buffer.update(seen=np.ones((5, 2))), buffer={"seen": np.zeros((0, 2))})
    assert restore(path, buffer={"seen": np.zeros((0, 2))}).buffer["seen"].shape == (5, 2)
    with pytest.raises(pillion.StateMismatch, match=r"buffer.seen is float64\[0, 3\]"):
        restore(path, buffer={"seen": np.zeros((0, 3))})


def test_functions_come_from_the_live_object(path):
    save(path, thing={"activation": np.tanh, "rate": lambda: 1, "count": 3})
    thing = restore(path, thing={"activation": np.sin, "rate": lambda: 2, "count": 0}).thing
    assert (thing["activation"], thing["rate"](), thing["count"]) == (np.sin, 2, 3)


class Agent:
    def __init__(self):
        self.epsilon, self.memory, self.environment = 1.0, collections.deque(maxlen=3), object()


def test_attrs_restores_attributes_of_any_object(path):
    agent = Agent()

    def change(s):
        agent.epsilon = 0.5
        agent.memory.extend(Pair(np.full(2, index), index) for index in range(5))

    save(path, change, agent=pillion.attrs(agent, "epsilon", "memory"))
    restore(path, agent=pillion.attrs(fresh := Agent(), "epsilon", "memory"))
    assert exactly([fresh.epsilon, fresh.memory]) == exactly([0.5, agent.memory])
    with pytest.raises(pillion.PillionError, match="no attribute gamma"):
        pillion.attrs(agent, "gamma")


class Picky:
    def state_dict(self):
        return {"version": 1}

    def load_state_dict(self, state):
        raise KeyError("version 2 only")


def test_an_object_that_refuses_its_state_does_so_before_the_weights_change(path):
    save(path, weights=np.ones(2), picky=Picky())
    with pytest.raises(pillion.StateMismatch, match="picky was refused by Picky.load_state_dict"):
        restore(path, weights=(weights := np.zeros(2)), picky=Picky())
    assert not weights.any()


def test_nested_default_dicts_keep_their_factories(path):
    def table():
        return collections.defaultdict(lambda: collections.defaultdict(lambda: 1.0))

    save(path, lambda s: s.table["a"].update(b=2.0), table=table())
    inner = restore(path, table=table()).table["a"]
    assert (inner["b"], inner["new"]) == (2.0, 1.0)
