import dataclasses
import enum
import json
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import pydantic
import pytest
import safetensors.torch
import torch
from flax import nnx
from torch import nn

import pillion
from pillion.frameworks import generators
from pillion.models import classes
from tests.arrays import awkward
from tests.harness import flip_byte, frozen
from tests.models.nets import Config, Net, NetV2

TOKENS = torch.arange(5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out" / "model.safetensors"


def test_each_file_loads_its_own_registered_class_with_its_typed_config(tmp_path):
    for kind in (Net, NetV2):
        model = kind(Config(width=4))
        model(TOKENS)
        pillion.save_model(tmp_path / kind.__name__, model)
        loaded = pillion.load_model(tmp_path / kind.__name__)
        assert type(loaded) is kind and loaded.config == Config(width=4)
        assert frozen(loaded) == frozen(model) and loaded.head.weight is loaded.embed.weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_its_dtype_comes_in_eval_mode_and_draws_nothing(file, dtype):
    model = Net(Config()).to(dtype)
    pillion.save_model(file, model)
    before = generators.global_states()
    loaded = pillion.load_model(file, Net)
    assert generators.global_states() == before
    assert not any(module.training for module in loaded.modules())
    assert loaded.scale.dtype is dtype and frozen(loaded) == frozen(model)
    assert frozen(loaded(TOKENS)) == frozen(model.eval()(TOKENS))


@pytest.mark.parametrize("framework", ["torch", "jax", "numpy"])
def test_every_dtype_keeps_its_shape_and_bits(file, framework):
    tree = {**awkward(framework), "nested": {0: [awkward(framework)["bool"]], "__metadata__": 1}}
    tree["__metadata__"] = awkward(framework)["float16"]
    pillion.save_model(file, tree)
    assert frozen(pillion.load_model(file)) == frozen(tree)
    assert safetensors.torch.load_file(file)["bfloat16"].dtype is torch.bfloat16


def test_plain_safetensors_loads_a_tied_model_that_is_stored_once(file):
    model, other = Net(Config()), Net(Config())
    pillion.save_model(file, torch.compile(model, backend="eager"))
    safetensors.torch.load_model(other, file)
    assert frozen(other) == frozen(model)
    assert set(model.state_dict()) - set(safetensors.torch.load_file(file)) == {"head.weight"}
    assert type(pillion.load_model(file)) is Net


def test_ties_that_changed_after_the_constructor_come_back_as_they_were_saved(file):
    model = Net(Config())
    model.head.weight = nn.Parameter(torch.ones(5, 3))
    model.norm.bias = model.norm.weight
    pillion.save_model(file, model)
    loaded = pillion.load_model(file)
    assert frozen(loaded) == frozen(model) and loaded.norm.bias is loaded.norm.weight


def test_equal_saves_are_byte_identical_and_respect_the_umask(tmp_path):
    model, umask = Net(Config()), os.umask(0o027)
    try:
        pillion.save_model(tmp_path / "a", model)
        pillion.save_model(tmp_path / "b", pillion.load_model(tmp_path / "a"))
    finally:
        os.umask(umask)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o640


def test_the_description_is_read_without_a_framework_or_the_weights(file):
    model = NetV2(Config())
    model.norm.requires_grad_(False)
    pillion.save_model(file, model, records={"loss": [1.5, math.nan], 3: (1, 2), "best": torch.tensor(0.5)})
    flip_byte(file)
    code = (
        "import json, sys, pillion; print(json.dumps(pillion.model_info(sys.argv[1])));"
        "assert not {'torch', 'jax'} & sys.modules.keys()"
    )
    info = json.loads(subprocess.check_output([sys.executable, "-c", code, file]))
    assert info["class"]["name"] == "tests.models.nets:NetV2"
    assert info["class"]["bases"] == ["tests.models.nets:Net", "torch.nn.modules.module:Module"]
    assert "class NetV2(Net):" in info["class"]["source"]
    assert (info["config"], info["parameters"]) == ({"width": 3, "dropout": 0.5}, {"total": 26, "trainable": 20})
    assert info["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert repr(pillion.model_info(file)["records"]) == "{'loss': [1.5, nan], 3: (1, 2), 'best': 0.5}"
    pillion.save_model(file, Net(Config()))
    assert pillion.model_info(file)["class"]["doc"] == "A tiny language model."


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclasses.dataclass
class Rich:
    inner: Config | None = None
    blocks: list[Config] = dataclasses.field(default_factory=list)
    shape: tuple[int, ...] = ()
    size: Size = Size.SMALL
    limit: float = 0.0
    labels: dict[int, str] = dataclasses.field(default_factory=dict)
    folder: Path = Path()
    dtype: torch.dtype = torch.float32
    mode: Literal["a", "b"] = "a"
    activation: type[nn.Module] = nn.GELU


class Strict(pydantic.BaseModel, strict=True):
    inner: Config
    size: Size
    shape: tuple[int, int]
    width: int = pydantic.Field(alias="w")


def holder(annotation):
    class Holder(nn.Linear):
        def __init__(self, config: annotation):
            super().__init__(1, 1)
            self.config = config

    return Holder


@pytest.mark.parametrize(
    "config",
    [
        Rich(Config(1), [Config(2)], (3, 4), Size.LARGE, math.inf, {0: "cat"}, Path("a/b"), torch.bfloat16, "b"),
        Rich(),
        Strict(inner=Config(), size=Size.LARGE, shape=(1, 2), w=3),
        {"shape": (1, 2), "labels": {0: "cat"}, "limit": -math.inf, "sizes": list(range(100))},
    ],
)
def test_a_config_comes_back_with_the_types_that_the_constructor_names(file, config):
    kind = holder(type(config))
    pillion.save_model(file, kind(config))
    assert pillion.load_model(file, kind).config == config


def test_a_config_value_that_cannot_be_rebuilt_is_an_error_and_a_secret_is_not_shipped(file):
    kind = holder(Rich)
    pillion.save_model(file, kind(Rich(activation=nn.ReLU)))
    with pytest.raises(pillion.StateMismatch, match=r"config\.activation .*adapt_saved"):
        pillion.load_model(file, kind)
    kind = holder(dict)
    pillion.save_model(file, kind({"shape": (1,), "api_key": "hunter2"}))
    assert b"hunter2" not in file.read_bytes()
    with pytest.warns(pillion.PillionWarning, match="secrets"):
        pillion.load_model(file, kind)


def test_a_constructor_may_take_keywords_or_nothing(file):
    pillion.save_model(file, nn.Linear(2, 3), config={"in_features": 2, "out_features": 3})
    assert pillion.load_model(file, nn.Linear).weight.shape == (3, 2)
    pillion.save_model(file, nn.Linear(2, 3))
    with pytest.raises(pillion.StateMismatch, match="needs in_features, out_features"):
        pillion.load_model(file, nn.Linear)
    pillion.save_model(file, nn.LSTM(2, 3).bfloat16(), config={"input_size": 2, "hidden_size": 3})
    assert pillion.load_model(file, nn.LSTM)(torch.ones(1, 2).bfloat16())[0].shape == (1, 3)
    pillion.save_model(file, nn.PReLU(init=0.5))
    assert pillion.load_model(file, nn.PReLU).weight.item() == 0.5


def test_a_class_adapts_old_files_with_its_own_hook(file):
    class Renamed(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.table = nn.Embedding(5, config["size"])

        @classmethod
        def adapt_saved(cls, config, weights, info):
            assert info["class"]["name"].endswith(":Net")
            return {"size": config["width"]}, {"table.weight": weights["embed.weight"]}

    model = Net(Config()).half()
    pillion.save_model(file, model)
    assert frozen(pillion.load_model(file, Renamed).table) == frozen(model.embed)


def test_torchs_own_load_hooks_see_the_saved_names(file):
    class Child(nn.PReLU):
        def __init__(self):
            nn.Module.__init__(self)
            self.slope = nn.Parameter(torch.zeros(1))

        def load_state_dict(self, state):
            return super().load_state_dict({"slope": state["weight"]})

    pillion.save_model(file, nn.PReLU(init=0.5).half())
    assert frozen(pillion.load_model(file, Child).slope) == frozen(torch.tensor([0.5]).half())


def test_another_class_is_refused_and_a_file_never_imports_what_it_names(file):
    pillion.save_model(file, Net(Config()))
    with pytest.raises(pillion.StateMismatch, match="holds a Net, not a PReLU"):
        pillion.load_model(file, nn.PReLU)
    pillion.save_model(file, type("Odd", (nn.PReLU,), {"__module__": "this"})())
    with pytest.raises(pillion.PillionError, match="this:Odd, which is not registered"):
        pillion.load_model(file)
    assert "this" not in sys.modules


def _replace(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new, 1))


DAMAGE = {
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "header is not whole": lambda file: file.write_bytes(file.read_bytes()[:100]),
    "not a safetensors file": lambda file: file.write_bytes(b""),
    "checksum is wrong": flip_byte,
    "rewritten": lambda file: _replace(file, b"0.5", b"0.4"),
    "malformed": lambda file: _replace(file, b'"shape"', b'"shade"'),
    "zip archive": lambda file: torch.save(Net(Config()).state_dict(), file),
    "is a pickle": lambda file: file.write_bytes(pickle.dumps({"a": 1})),
    "Upgrade pillion": lambda file: _replace(file, rb"format\":1", rb"format\":2"),
    "does not exist": Path.unlink,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_a_clear_error_and_the_target_is_unchanged(file, message):
    pillion.save_model(file, Net(Config()))
    DAMAGE[message](file)
    target = Net(Config())
    before = frozen(target)
    for load in (lambda: pillion.load_model(file), lambda: pillion.load_weights(target, file, strict=False)):
        with pytest.raises(pillion.PillionError, match=f"model.safetensors.*{message}"):
            load()
    assert frozen(target) == before


def test_a_save_that_is_refused_keeps_the_older_file(file):
    pillion.save_model(file, Net(Config()))
    before = file.read_bytes()
    with pytest.raises(pillion.PillionError, match="meta device"):
        pillion.save_model(file, Net(Config()).to("meta"))
    assert file.read_bytes() == before and os.listdir(file.parent) == [file.name]


class Flax(nnx.Module):
    def __init__(self, config: Config, *, rngs):
        self.linear, self.drop = nnx.Linear(2, config.width, rngs=rngs), nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.linear(x))


class Equinox(eqx.Module):
    linear: eqx.nn.Linear
    drop: eqx.nn.Dropout

    def __init__(self, config: Config, key):
        self.linear, self.drop = eqx.nn.Linear(2, config.width, key=key), eqx.nn.Dropout(config.dropout)

    def __call__(self, x):
        return self.drop(self.linear(x))


def test_flax_and_equinox_models_are_rebuilt_in_their_dtype_and_in_eval_mode(file):
    x, config = jnp.ones(2, jnp.bfloat16), Config(width=4)
    flax = Flax(config, rngs=nnx.Rngs(7))
    nnx.update(flax, jax.tree.map(lambda each: each.astype(jnp.bfloat16), nnx.state(flax, nnx.Param)))
    equinox = Equinox(config, jax.random.key(7))
    equinox = jax.tree.map(lambda each: each.astype(jnp.bfloat16) if eqx.is_array(each) else each, equinox)
    for model in (flax, equinox):
        pillion.save_model(file, model, config=config)
        assert frozen(pillion.load_model(file, type(model))(x)) == frozen(model.linear(x))
        assert pillion.model_info(file)["parameters"] == {"total": 12, "trainable": 12}


def test_a_constructor_that_names_no_type_can_read_its_config_either_way(file):
    class Loose(nn.Linear):
        def __init__(self, config):
            super().__init__(config.inner.width, len(config["shape"]))

    pillion.save_model(file, nn.Linear(3, 2), config=Rich(Config(3), shape=(1, 2)))
    assert pillion.load_model(file, Loose).weight.shape == (2, 3)


class Stack(torch.nn.Sequential):
    def __init__(self, widths):
        super().__init__(torch.nn.Linear(*widths))


def test_a_config_that_is_no_mapping_goes_to_the_constructor_whole(tmp_path):
    pillion.save_model(file := tmp_path / "stack.safetensors", model := Stack((2, 3)), config={"widths": (2, 3)})
    assert torch.equal(pillion.load_model(file, Stack)[0].weight, model[0].weight)
    assert classes.construct(Stack, (2, 3), of_a_run=True)[0].weight.shape == (3, 2)
