"""From Python 3.14 on, an annotation without quotes may name what only a type checker imports."""

import dataclasses
import sys
from typing import TYPE_CHECKING

import pytest
import torch

import pillion
from tests.harness import frozen

if TYPE_CHECKING:
    from collections.abc import Callable

if sys.version_info < (3, 14):
    pytest.skip("needs Python 3.14", allow_module_level=True)


@dataclasses.dataclass
class Config:
    shape: tuple[int, int]
    hook: Callable | None = None


class Net(torch.nn.Linear):
    def __init__(self, config: Config, hook: Callable | None = None):
        super().__init__(*config.shape)
        self.config = config


def test_such_a_model_is_saved_and_loaded(tmp_path):
    pillion.save_model(file := tmp_path / "net.safetensors", model := Net(Config((2, 3))), config=model.config)
    loaded = pillion.load_model(file, Net)
    assert (loaded.config, frozen(loaded)) == (Config((2, 3)), frozen(model))
