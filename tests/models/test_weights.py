import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

import pillion
from tests.harness import flip_byte, frozen
from tests.models.nets import Config, Net, trained_run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


def test_a_run_or_a_checkpoint_gives_one_part_and_no_other_is_read(path):
    model = trained_run(path)
    early, latest = pillion.open(path).checkpoints()[-2:]
    (latest.path / "optimizer.safetensors").unlink()
    for source in (path, str(latest.path), latest, pillion.open(path), path / "checkpoints" / "latest"):
        target = torch.compile(Net(Config(width=4)), backend="eager")
        weight = target.embed.weight
        result = pillion.load_weights(target, source)
        assert (result.missing, result.unexpected, result.mismatched, result.value) == ([], [], [], target)
        assert frozen(target._orig_mod) == frozen(model) and target.head.weight is weight and target.training
    pillion.load_weights(model, path, at=early.step)
    assert frozen(model) == frozen(pillion.open(path).load("model", early.step))
    with pytest.raises(pillion.PillionError, match="Its parts are: model, optimizer"):
        pillion.load_weights(model, path, part="ema")
    before = frozen(model)
    flip_byte(latest.path / "model.safetensors")
    with pytest.raises(pillion.CorruptCheckpoint):
        pillion.load_weights(model, path)
    assert frozen(model) == before


def test_strict_changes_nothing_and_lenient_loads_what_fits(file):
    source = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 1), "old": nn.PReLU()})
    target = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3), "new": nn.PReLU()})
    pillion.save_model(file, source)
    before = frozen(target)
    with pytest.raises(pillion.StateMismatch, match=r"head\.bias \(float32\[3\] here, float32\[1\] there\)"):
        pillion.load_weights(target, file)
    assert frozen(target) == before
    result = pillion.load_weights(target, file, strict=False)
    assert (result.missing, result.unexpected) == (["new.weight"], ["old.weight"])
    assert result.mismatched == ["head.weight", "head.bias"]
    assert frozen(target) == before | {f"body.{name}": value for name, value in frozen(source.body).items()}
    with pytest.warns(pillion.PillionWarning, match="nothing was loaded"):
        pillion.load_weights(nn.Linear(2, 2), file, strict=False)
    for option in ({"part": "ema"}, {"at": "best"}):
        with pytest.raises(pillion.PillionError, match=r"Leave .*out"):
            pillion.load_weights(source, file, **option)


def test_floats_take_the_targets_dtype_and_rounding_is_said(file, capsys):
    source = nn.Linear(2, 2)
    pillion.save_model(file, source)
    wide, narrow = (
        pillion.load_weights(nn.Linear(2, 2).to(kind), file).value for kind in (torch.double, torch.bfloat16)
    )
    assert capsys.readouterr().err.count("rounded 2 arrays") == 1
    assert frozen(wide) == frozen(source.double()) and frozen(narrow) == frozen(source.bfloat16())
    assert pillion.load_weights(
        {"weight": np.ones((2, 2), int), "bias": np.ones(2)}, file, strict=False
    ).mismatched == ["weight"]


def test_a_folder_of_shards_with_wrapper_names_and_a_tied_weight_left_out(tmp_path):
    model = Net(Config())
    state = {f"module.{name}": value for name, value in model.state_dict().items() if name != "head.weight"}
    weight_map = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(state)}
    for shard in set(weight_map.values()):
        safetensors.torch.save_file(
            {name: state[name] for name in state if weight_map[name] == shard}, tmp_path / shard
        )
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert frozen(pillion.load_weights(Net(Config()), tmp_path).value) == frozen(model)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(pillion.PillionError, match=r"00002\.safetensors does not exist"):
        pillion.load_weights(model, tmp_path, strict=False)
    index.write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(pillion.PillionError, match="in its own folder"):
        pillion.load_weights(model, tmp_path)


def test_untied_values_do_not_silently_go_into_a_tied_target(file):
    source = Net(Config())
    source.head.weight = nn.Parameter(source.embed.weight.detach().clone())
    pillion.save_model(file, source)
    pillion.load_weights(Net(Config()), file)
    source.head.weight.data += 1
    pillion.save_model(file, source)
    with pytest.raises(pillion.StateMismatch, match=r"head\.weight \(tied"):
        pillion.load_weights(Net(Config()), file)


class Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_meta_lazy_and_nested_targets_and_extra_state(file):
    source = nn.Sequential(nn.Linear(2, 2), Counting(2, 2))
    source[1].seen = [1, torch.ones(1)]
    pillion.save_model(file, source)
    target = nn.Sequential(nn.LazyLinear(2), Counting(2, 2, device="meta"))
    assert frozen(pillion.load_weights(target, file).value) == frozen(source)
    pillion.save_model(file, {"net": source, "loose": nn.Parameter(torch.ones(2))})
    net, loose = nn.Sequential(nn.Linear(2, 2), Counting(2, 2)), nn.Parameter(torch.zeros(2))
    pillion.load_weights({"net": net, "loose": loose}, file)
    assert frozen(net) == frozen(source) and loose.tolist() == [1, 1]


def test_a_checkpoint_of_the_trainable_share_fits_a_model_with_the_same_frozen_rest(path):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))

    model = make(0)
    with pillion.Run(path) as run:
        run.track(model=pillion.trainable(model))
        for _ in run.steps(1):
            model[1].bias.data += 1
    assert frozen(pillion.load_weights(make(0), path).value) == frozen(model)
    with pytest.raises(pillion.StateMismatch, match=r"missing +0\.weight"):
        pillion.load_weights(make(1), path)


def test_a_jax_tree_is_returned_anew_on_the_targets_devices(path):
    saved = {
        "a.b": jnp.ones(4),
        "a": {"b": jnp.full(4, 2.0)},
        "layers": [(jnp.full(2, 3.0), 0.5)],
        "key": jax.random.key(1),
    }
    with pillion.Run(path) as run:
        s = run.track(params=jax.tree.map(lambda each: each, saved) | {"a.b": jnp.zeros(4)})
        for _ in run.steps(1):
            s.params = saved
    sharding = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))
    target = {
        "a": {"b": jax.device_put(jnp.zeros(4), sharding)},
        "a.b": jnp.zeros(4),
        "layers": [(jnp.zeros(2), 0.1)],
        "key": jax.random.key(0),
        "new": jnp.zeros(1),
    }
    before = frozen(target)
    result = pillion.load_weights(target, path, part="params", strict=False)
    assert frozen(target) == before and result.missing == ["new"]
    assert frozen(result.value) == frozen(saved | {"new": jnp.zeros(1), "layers": [(saved["layers"][0][0], 0.1)]})
    assert result.value["a"]["b"].sharding == sharding


def test_flax_and_equinox_targets_from_their_own_and_from_flat_files(file):
    source, target = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    pillion.save_model(file, nnx.state(source))
    assert pillion.load_weights(target, file).value is target and not pillion.diff(source, target)
    safetensors.torch.save_file({"layers.0.weight": torch.ones(1, 2), "layers.0.bias": torch.ones(1)}, file)
    model = pillion.load_weights(eqx.nn.MLP(2, 1, 1, 0, key=jax.random.key(0)), file).value
    assert isinstance(model.layers[0].weight, jax.Array) and model(jnp.ones(2)).tolist() == [3]


def test_a_single_file_beside_shards_is_refused_and_beside_a_leftover_index_is_not(tmp_path):
    old, new, shard = nn.Linear(1, 1), nn.Linear(1, 1), tmp_path / "model-00001-of-00001.safetensors"
    safetensors.torch.save_file(old.state_dict(), tmp_path / "model.safetensors")
    safetensors.torch.save_file(new.state_dict(), shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(new.state_dict(), shard.name)}))
    with pytest.raises(pillion.UsageError, match=r"model\.safetensors or model\.safetensors\.index\.json"):
        pillion.load_weights(nn.Linear(1, 1), tmp_path)
    assert frozen(pillion.load_weights(nn.Linear(1, 1), index).value) == frozen(new)
    shard.unlink()
    assert frozen(pillion.load_weights(nn.Linear(1, 1), tmp_path).value) == frozen(old)


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_the_folders_of_dcp_and_orbax_are_recognised(tmp_path):
    import orbax.checkpoint
    import torch.distributed.checkpoint as dcp

    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    orbax.checkpoint.PyTreeCheckpointer().save(tmp_path / "orbax/3", {"w": np.ones(1)})
    for folder, name in (("dcp", "DCP"), ("orbax/3", "Orbax"), ("orbax", "Orbax")):
        with pytest.raises(pillion.NotFound, match=name):
            pillion.load_weights({"w": np.ones(1)}, tmp_path / folder)
