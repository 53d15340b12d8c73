import copy
import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pillion
from tests.arrays import awkward
from tests.models.nets import Config, Net, trained_run


def rows(found):
    return [(each.name, each.kind, each.count, each.largest) for each in found]


def test_nan_in_the_same_place_is_equal_and_elsewhere_is_not():
    a = Net(Config())
    b = copy.deepcopy(a)
    a.head.bias.data[0], b.head.bias.data[0] = math.nan, -math.nan
    assert not pillion.diff(a, b) and str(pillion.diff(a, b)) == "no differences"
    b.head.bias.data[0] = 0
    (found,) = pillion.diff(a, b)
    assert (found.name, found.count) == ("head.bias", 1) and math.isnan(found.largest)


@pytest.mark.parametrize("framework", ["torch", "jax", "numpy"])
def test_every_dtype_equals_itself(framework):
    assert not pillion.diff(awkward(framework), awkward(framework))


def test_dtypes_shapes_that_broadcast_and_single_bits_differ():
    a = {"dtype": torch.ones(2), "shape": torch.ones(1, 2), "zero": np.array(0.0), "big": np.array([2**62, -(2**63)])}
    b = {"dtype": torch.ones(2).half(), "shape": torch.ones(2), "zero": np.array(-0.0), "big": a["big"] + 1}
    a |= {"size": jnp.array([1, 2, 3], jnp.bfloat16), "only": np.ones(1), "note": "x"}
    b |= {"size": jnp.array([1, 2.5, 1], jnp.bfloat16), "note": "y", "new": np.ones(1)}
    assert rows(pillion.diff(a, b)) == [
        ("dtype", "dtype", 0, 0),
        ("shape", "shape", None, None),
        ("zero", "bits", 1, 0),
        ("big", "bits", 2, 1),
        ("size", "bits", 2, 2),
        ("only", "missing", None, None),
        ("note", "value", None, None),
        ("new", "missing", None, None),
    ]
    assert "bfloat16[3], 2 differ, by up to 2" in str(pillion.diff(a, b))


def test_configs_of_any_kind_and_config_files(tmp_path):
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbfwidth: 3\r\ndropout: 0.5\r\n")
    (tmp_path / "b.toml").write_text("width = 5\n[extra]\nx = 1")
    assert not pillion.diff(Config(), {"dropout": 0.5, "width": 3}) and not pillion.diff(tmp_path / "a.yaml", Config())
    assert rows(pillion.diff(tmp_path / "a.yaml", tmp_path / "b.toml")) == [
        ("width", "value", None, 2),
        ("dropout", "missing", None, None),
        ("extra", "missing", None, None),
    ]
    with pytest.raises(pillion.PillionError, match="nothing to compare"):
        pillion.diff(Config(), Net(Config()))


def test_runs_checkpoints_files_and_live_models(tmp_path):
    model = trained_run(tmp_path / "a")
    trained_run(tmp_path / "same")
    trained_run(tmp_path / "other", lr=0.2)
    pillion.save_model(tmp_path / "file", model)
    early, latest = pillion.open(tmp_path / "a").checkpoints()[-2:]
    for equal in (tmp_path / "same", latest, latest.path, model):
        assert not pillion.diff(tmp_path / "a", equal)
    assert not pillion.diff(tmp_path / "file", latest) and not pillion.diff(tmp_path / "a", tmp_path / "file")
    names = [each.name for each in pillion.diff(tmp_path / "a", tmp_path / "other")]
    assert names[:2] == ["config.lr", "model.embed.weight"] and any(name.startswith("optimizer.") for name in names)
    assert rows(pillion.diff(early, latest))[0] == ("step", "value", None, 2)
    assert pillion.diff(early, latest, part="model")[0].name == "embed.weight"
    assert not pillion.diff(tmp_path / "a", early, at=early.step)
