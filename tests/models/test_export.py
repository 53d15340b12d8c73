import os
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import pillion
from pillion.frameworks import generators
from tests.harness import frozen, in_child


def run_file(path, *inputs):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(*inputs).detach().numpy()
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)})[0]


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_export_in_mid_training_matches_eval_mode_and_leaves_all_as_it_was(tmp_path, name):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model(torch.randn(16, 4))
    model[1].eval()
    example, x = torch.randn(1, 4), torch.randn(7, 4)

    def state():
        return frozen(model), [module.training for module in model.modules()], generators.global_states()

    before = state()
    path = pillion.export(model, tmp_path / name, example=example)
    assert state() == before and os.listdir(tmp_path) == [name]
    np.testing.assert_allclose(run_file(path, x), model.eval()(x).detach(), atol=1e-5)
    if name == "model.pt2" and torch.__version__ >= "2.13":  # the format of torch 2.6 pickles the weights
        with zipfile.ZipFile(path) as archive:
            assert not any(archive.read(each).startswith((b"PK", b"\x80\x02")) for each in archive.namelist())


class Masked(nn.Module):
    def forward(self, x, mask, offset):
        return {"out": x.relu_() * mask + offset, "count": mask.sum(1)}


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_keywords_several_outputs_and_an_input_that_is_no_batch(tmp_path, name):
    example = {"mask": torch.ones(2, 3).long(), "offset": torch.ones(3), "x": -torch.ones(2, 3)}
    assert pillion.export(Masked(), tmp_path / name, example=example).is_file()
    assert example["x"].max() == -1


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, training=True)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class BatchAware(nn.Module):
    def forward(self, x):
        return x if x.shape[0] == 1 else -x


@pytest.mark.parametrize(("model", "message"), [(Noisy, "differs"), (Branching, "tracing"), (BatchAware, "batch")])
def test_a_mismatch_raises_and_leaves_no_file(tmp_path, model, message):
    module, before = model(), generators.global_states()
    with pytest.raises(pillion.PillionError, match=f"was not written.*{message}"):
        pillion.export(module, tmp_path / "model.pt2", example=torch.ones(4, 16))
    assert os.listdir(tmp_path) == [] and module.training and generators.global_states() == before


def test_a_missing_runtime_gives_the_install_command_and_a_wrong_format_the_choices(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(pillion.PillionError, match=r"pip install 'pillion\[onnx\]'"):
        pillion.export(nn.ReLU(), tmp_path / "a.onnx", example=torch.ones(2))
    with pytest.raises(pillion.PillionError, match=r"pip install 'pillion\[tensorflow\]'"):
        pillion.export(jnp.tanh, tmp_path / "a", example=jnp.ones(2))
    with pytest.raises(pillion.PillionError, match='format="savedmodel"'):
        pillion.export(jnp.tanh, tmp_path / "a.onnx", example=jnp.ones(2))
    assert os.listdir(tmp_path) == []


def test_a_folder_with_other_files_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(pillion.PillionError, match="Name a new folder"):
        pillion.export(jnp.tanh, tmp_path, example=jnp.ones(2), format="savedmodel")


def _flax():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def test_jax_export_takes_any_batch_size_and_a_mismatch_keeps_the_older_file(tmp_path):
    model, x = _flax(), jnp.ones((7, 4))
    path = pillion.export(model, tmp_path / "model.jax", example=np.ones((2, 4)))
    data = path.read_bytes()
    np.testing.assert_allclose(jax.export.deserialize(bytearray(data)).call(x), model.layers[0](x), rtol=1e-5)
    assert not model.layers[1].deterministic
    with pytest.raises(pillion.PillionError, match="differs"):
        pillion.export(lambda x: x + np.random.rand(), path, example=x)
    assert path.read_bytes() == data and os.listdir(tmp_path) == [path.name]


def _saved_model(path):
    os.environ.pop("XLA_FLAGS", None)  # TensorFlow has an XLA of its own, which aborts on a flag that it lacks
    import tensorflow as tf

    model, x = _flax(), np.ones((7, 4), np.float32)
    pillion.export(lambda x, batch: {"y": x * batch["scale"]}, path, example=(x, {"scale": 2.0}))
    pillion.export(model, path, example=x[:2])
    loaded = tf.saved_model.load(str(path))
    (served,) = loaded.signatures["serving_default"](tf.constant(x)).values()
    for output in (loaded(x), served):
        np.testing.assert_allclose(output, model.layers[0](x), rtol=1e-5)
    with pytest.raises(pillion.PillionError, match="differs"):
        pillion.export(lambda x: x + np.random.rand(), path.with_name("bad"), example=x)


@pytest.mark.usefixtures("only_long")
def test_a_saved_model_runs_in_tensorflow_at_any_batch_size(tmp_path):
    outcome = in_child(_saved_model, tmp_path / "served")
    assert outcome.code == 0, outcome.output
    assert os.listdir(tmp_path) == ["served"]


def test_the_check_runs_without_tf32_and_leaves_the_setting_as_it_was(tmp_path):
    class Convolution(torch.nn.Module):
        def forward(self, x):
            conv = getattr(torch.backends.cudnn, "conv", None)
            rounds = conv.fp32_precision == "tf32" if conv else torch.backends.cudnn.allow_tf32
            return x * (1.001 if rounds and not torch.compiler.is_compiling() else 1.0)

    pillion.export(Convolution(), tmp_path / "model.pt2", example=torch.ones(2, 3))
    assert torch.backends.cudnn.allow_tf32 and Convolution()(torch.ones(())) > 1
