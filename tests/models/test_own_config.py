"""A bundle builds the model that was trained, or is refused."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from torch import nn

import pillion
from pillion.models.blueprints import own_config
from tests.cli.shell import call
from tests.harness import frozen
from tests.models.nets import Config, Net
from tests.ranks import on_ranks, values


@pytest.fixture
def bundle(path, tmp_path):
    def bundle(model, config, step=lambda: None):
        with pillion.Run(path, config=config) as run:
            s = run.track(model=model, count=np.zeros(1))
            for _ in run.steps(2):
                s.count += 1
                step()
        assert call("bundle", path, "-o", tmp_path / "file").code == 0
        return tmp_path / "file"

    return bundle


class Attending(nn.Module):
    def __init__(self, width, heads=1, activation="ReLU", dropout=0.0):
        super().__init__()
        self.attention, self.activation = nn.MultiheadAttention(width, heads, dropout), getattr(nn, activation)()
        self.out, self.calls = nn.LazyLinear(1), 0


def attending(**options):
    (model := Attending(4, **options)).out(torch.ones(4))
    return model


def test_the_models_own_config_wins_over_the_flags(bundle):
    file = bundle(Net(Config(width=4, dropout=0.2)), {"width": 4, "lr": 0.1})
    assert pillion.load_model(file).config == Config(width=4, dropout=0.2)
    assert pillion.model_info(file)["config"] == {"width": 4, "dropout": 0.2}


def test_flags_that_build_the_trained_model_are_enough(bundle):
    model = attending(heads=2, dropout=0.1)
    file = bundle(model, {"width": 4, "heads": 2, "lr": 0.1}, lambda: setattr(model, "calls", model.calls + 1))
    assert frozen(pillion.load_model(file, Attending)) == frozen(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 2}, r"attention\.num_heads \(1, trained with 2\)"),
        ({"activation": "GELU"}, "ReLU, trained with GELU"),
    ],
)
def test_flags_that_build_another_model_are_refused(bundle, options, message):
    file = bundle(attending(**options), {"width": 4})
    with pytest.raises(pillion.StateMismatch, match=message):
        pillion.load_model(file, Attending)


class Layer(eqx.Module):
    inner: eqx.nn.MLP

    def __init__(self, width, activation=jax.nn.relu, *, key):
        self.inner = eqx.nn.MLP(1, 1, width, 1, activation, key=key)

    def __call__(self, x):
        return self.inner(x)


def test_so_they_are_in_jax(bundle):
    file = bundle(Layer(2, jax.nn.gelu, key=jax.random.key(0)), {"width": 2})
    with pytest.raises(pillion.StateMismatch, match=r"inner\.activation \(relu, trained with gelu\)"):
        pillion.load_model(file, Layer)


@dataclasses.dataclass
class Derived:
    hidden: int


class Deriving(nn.Linear):
    def __init__(self, width):
        super().__init__(width, 2 * width)
        self.config = Derived(2 * width)


def test_a_config_that_the_constructor_does_not_take_gives_way_to_the_flags(bundle):
    assert pillion.load_model(bundle(Deriving(3), {"width": 3}), Deriving).config == Derived(6)


class Adapting(Net):
    @classmethod
    def adapt_saved(cls, config, weights, info):
        return {"width": config["model"]["size"], "dropout": config["dropout"]}, weights


def test_a_hook_gets_the_flags_beside_the_models_own_config(bundle):
    file = bundle(Net(Config(4, 0.2)), {"model": {"size": 4}})
    assert pillion.load_model(file, Adapting).config == Config(4, 0.2)


class Passing(Attending):
    @classmethod
    def adapt_saved(cls, config, weights, info):
        return config, weights


def test_a_hook_that_leaves_the_flags_as_they_are_does_not_vouch_for_them(bundle):
    (model := Passing(4, heads=2)).out(torch.ones(4))
    with pytest.raises(pillion.StateMismatch, match="num_heads"):
        pillion.load_model(bundle(model, {"width": 4}), Passing)


class Broken(nn.Linear):
    @property
    def config(self):
        raise RuntimeError("not yet")


def test_a_config_that_cannot_be_read_costs_no_checkpoint(bundle):
    model = Broken(1, 2)
    assert frozen(pillion.load_model(bundle(model, {"in_features": 1, "out_features": 2}), Broken)) == frozen(model)


def test_fabrics_wrapper_is_seen_through(bundle):
    from lightning import Fabric

    model = Fabric(accelerator="cpu").setup(Net(Config(4, 0.2)))
    loaded = pillion.load_model(bundle(model, None))
    assert type(loaded) is Net and loaded.config == Config(4, 0.2) and frozen(loaded) == frozen(model.module)


def test_lightnings_hyperparameters_are_a_config_and_a_module_without_them_is_left_alone(bundle):
    from lightning import LightningModule

    class Lit(LightningModule):
        def __init__(self, width=1, scale=1.0, *, keep=True):
            super().__init__()
            self.layer = nn.Linear(width, 1)
            if keep:
                self.save_hyperparameters()

    assert pillion.load_model(bundle(Lit(3, 0.5), None), Lit).hparams.scale == 0.5
    before = set(vars(model := Lit(keep=False)))
    assert own_config(model) is None and set(vars(model)) == before


def wrapped(rank, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    replicated = torch.compile(nn.parallel.DistributedDataParallel(Net(Config(4, 0.2))), backend="eager")
    sharded = fully_shard(Net(Config(4, 0.2)), mesh=init_device_mesh("cpu", (2,)))
    with pillion.Run(path) as run:
        run.track(replicated=replicated, sharded=sharded)
        list(run.steps(1))


@pytest.mark.usefixtures("only_long")
def test_so_are_those_of_several_ranks(path, tmp_path):
    values(on_ranks(wrapped, path))
    for part in ("replicated", "sharded"):
        assert call("bundle", path, "--part", part, "-o", tmp_path / "file").code == 0
        assert pillion.load_model(tmp_path / "file").config == Config(4, 0.2)
