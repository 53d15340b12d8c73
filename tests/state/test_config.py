import argparse
import dataclasses
import enum
import math
import pathlib
import types

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

import pillion
from pillion.state import config


@dataclasses.dataclass
class Inner:
    lr: float


@dataclasses.dataclass
class Outer:
    optimizer: Inner
    sizes: tuple = (1, 2)


class Model(pydantic.BaseModel):
    optimizer: Inner
    sizes: list[int] = [1, 2]


KINDS = {
    "mapping": lambda lr: types.MappingProxyType({"optimizer": {"lr": lr}, "sizes": [1, 2]}),
    "dataclass": lambda lr: Outer(Inner(lr)),
    "pydantic": lambda lr: Model(optimizer=Inner(lr)),
    "argparse": lambda lr: argparse.Namespace(optimizer=argparse.Namespace(lr=lr), sizes=(1, 2)),
    "omegaconf": lambda lr: OmegaConf.create({"optimizer": {"lr": lr}, "sizes": [1, "${oc.decode:'2'}"]}),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_each_kind_of_config_is_recorded_and_checked(path, make):
    pillion.Run(path, config=make(0.1)).start().close()
    assert pillion.open(path).config == {"optimizer": {"lr": 0.1}, "sizes": [1, 2]}
    with pytest.raises(pillion.ConfigMismatch, match=r'optimizer.lr   0.1 -> 0.2\n.*\["x", "optimizer.lr"\]'):
        pillion.Run(path, config=make(0.2), allow_change=["x"]).start()
    pillion.Run(path, config=make(0.2), allow_change=["*.lr"]).start().close()
    pillion.Run(path, config=make(0.2)).start().close()
    assert pillion.open(path).config["optimizer"] == {"lr": 0.2}


class Colour(enum.Enum):
    RED = 1


class Opaque:
    def __init__(self):
        self.size = 3


def awkward():
    values = {"nan": math.nan, "path": pathlib.Path("a/b"), "set": {"b", "a"}, "enum": Colour.RED, 3: np.float32(0.5)}
    return values | {"dtype": torch.half, "call": lambda: 1, "object": Opaque(), "array": np.arange(2), "odd": "\udcff"}


def test_awkward_values_are_the_same_at_the_next_start(path):
    for _ in range(2):
        pillion.Run(path, config=awkward()).start().close()
    recorded = pillion.open(path).config
    expected = {"nan": "nan", "set": ["a", "b"], "3": 0.5, "dtype": "torch.float16", "array": [0, 1]}
    assert {key: recorded[key] for key in expected} == expected
    assert recorded["object"]["size"] == 3


def test_added_removed_and_retyped_keys_are_changes():
    found = config.changes({"a": 1, "b": 1, "c": 1, "d": None}, {"a": 1.0, "b": True, "e": 1})
    assert [key for key, _, _ in found] == ["b", "c", "d", "e"]


def test_a_pattern_covers_what_lies_below_it_and_a_pasted_key_matches_itself():
    assert config.is_allowed("optimizer.lr", ["optimizer"]) and config.is_allowed("a[0]", ["a[0]"])
    assert not config.is_allowed("optimizer_name", ["optimizer"])


def test_a_config_that_contains_itself_is_refused():
    endless = {}
    endless["a"] = endless["b"] = endless
    with pytest.raises(pillion.PillionError, match="contains itself"):
        config.to_plain(endless)
