"""`load_weights` and modules that have a say in what they load, or hold tensors that no state dict shows."""

import copy
import threading
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import pillion
from tests.harness import frozen
from tests.models.nets import Config, Net, trained_run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


def normed(norm, outputs=1):
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(norm(nn.Linear(2, 3)), nn.Linear(3, outputs))


def compiled_inside(model):
    return nn.Sequential(torch.compile(model[0], backend="eager"), model[1])


def checkpointed_inside(model):
    return nn.Sequential(checkpoint_wrapper(model[0]), model[1])


@pytest.mark.parametrize("wrap", [lambda model: model, compiled_inside, checkpointed_inside])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_old_names_of_weight_norm_go_through_torchs_hook(file, wrap, device):
    old, x = normed(nn.utils.weight_norm), torch.randn(4, 2)
    safetensors.torch.save_file(old.state_dict(), file)
    with torch.device(device):
        new = normed(nn.utils.parametrizations.weight_norm)
    result = pillion.load_weights(wrap(new), file)
    assert torch.equal(new(x), old(x)) and not result.missing and not result.unexpected


def test_a_refusal_leaves_a_module_with_hooks_unchanged_and_a_lenient_load_takes_the_rest(file):
    old, new = normed(nn.utils.weight_norm), normed(nn.utils.parametrizations.weight_norm, outputs=2)
    new.register_load_state_dict_post_hook(lambda module, _: module[1].bias.data.add_(1).numel() and None)
    safetensors.torch.save_file(old.state_dict() | {"0.stray": torch.ones(1)}, file)
    before, bias = frozen(new), new[1].bias.detach().clone()
    with pytest.raises(pillion.StateMismatch, match=r"unexpected +0\.stray\n +mismatched +1\.weight"):
        pillion.load_weights(new, file)
    assert frozen(new) == before
    result = pillion.load_weights(new, file, strict=False)
    assert (result.missing, result.unexpected, result.mismatched) == ([], ["0.stray"], ["1.weight", "1.bias"])
    assert torch.equal(new[0].weight, old[0].weight) and torch.equal(new[1].bias, bias + 1)


class Halved(nn.Linear):
    """Version 1 saved twice the bias."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "bias"] = state[prefix + "bias"] / 2
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_hook_changes_values_once_and_sees_the_saved_version(file):
    old = nn.Linear(2, 3)
    safetensors.torch.save_file({"kernel": old.weight.detach().T.contiguous(), "bias": old.bias.detach()}, file)
    new = pillion.load_weights(Halved(2, 3), file).value
    assert torch.equal(new.weight, old.weight) and torch.equal(new.bias, old.bias / 2)
    for source, bias in ((old, old.bias / 2), (new, new.bias)):
        pillion.save_model(file, source)
        assert torch.equal(pillion.load_weights(Halved(2, 3), file).value.bias, bias)


class Renaming(nn.Sequential):
    def load_state_dict(self, state):
        return super().load_state_dict({name.replace("first", "0"): value for name, value in state.items()})


def test_an_override_of_load_state_dict_is_a_hook_too(file):
    pillion.save_model(file, source := nn.ModuleDict({"first": nn.Linear(2, 2)}))
    target = Renaming(nn.Linear(2, 2), nn.PReLU())
    assert pillion.load_weights(target, file, strict=False).missing == ["1.weight"]
    assert frozen(target[0]) == frozen(source.first)


def test_a_buffer_that_its_module_resizes_is_loaded(file):
    source = torch.ao.quantization.PerChannelMinMaxObserver()
    source(torch.randn(3, 4))
    pillion.save_model(file, source)
    assert frozen(pillion.load_weights(type(source)(), file).value) == frozen(source)


def test_what_a_hook_does_without_is_named_and_is_no_error(file):
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    safetensors.torch.save_file(state, file)
    assert pillion.load_weights(nn.BatchNorm1d(2), file).missing == ["num_batches_tracked"]


def test_hooks_that_cannot_be_tried_are_reported(file):
    safetensors.torch.save_file(normed(nn.utils.weight_norm).state_dict(), file)
    new = normed(nn.utils.parametrizations.weight_norm)
    new[0].lock = threading.Lock()
    with pytest.warns(pillion.PillionWarning, match="could not be tried"):
        assert len(pillion.load_weights(new, file, strict=False).missing) == 2


def test_a_meta_buffer_outside_the_state_dict_comes_from_a_checkpoint_or_is_named(path, file, capsys):
    def hollow():
        with torch.device("meta"):
            return Net(Config(width=4)).eval()

    model, tokens = trained_run(path).eval(), torch.arange(5)
    assert torch.equal(pillion.load_weights(hollow(), path).value(tokens), model(tokens))
    pillion.save_model(file, model)
    with pytest.raises(pillion.StateMismatch, match=r"missing +scale\nNo state dict has scale"):
        pillion.load_weights(hollow(), file)
    target = hollow()
    target.mask, target.tables = torch.ones(1, device="meta"), [torch.ones(1, device="meta"), 3]
    assert pillion.load_weights(target, file, strict=False).missing == ["scale", "mask", "tables.0"]
    assert target.head.weight is target.embed.weight and torch.equal(target.head.weight, model.head.weight)
    capsys.readouterr()
    pillion.load_weights(hollow().to_empty(device="cpu"), file)
    assert "left as they were, since no state dict has them: scale" in capsys.readouterr().err


@pytest.mark.parametrize("built", [lambda: torch.device("meta"), torch.inference_mode])
def test_a_recurrent_layer_is_filled_however_it_was_built(file, built):
    source, x = nn.LSTM(2, 2), torch.randn(3, 2)
    pillion.save_model(file, source)
    with built():
        target = nn.LSTM(2, 2)
    pillion.load_weights(target, file)
    with torch.inference_mode():
        assert torch.equal(target(x)[0], source(x)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_takes_what_fits(file):
    pillion.save_model(file, source := nn.Sequential(nn.Linear(2, 2)))
    target = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.PReLU()))
    assert pillion.load_weights(target, file, strict=False).missing == ["1.weight"]
    assert torch.equal(target.state_dict()["0.weight"], source[0].weight)


def test_a_lazy_layer_with_hooks_is_filled_or_named(file):
    source = nn.Sequential(nn.BatchNorm1d(2))
    source(torch.randn(3, 2))
    safetensors.torch.save_file(source.state_dict() | {"0.stray": torch.ones(1)}, file)
    target = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    assert pillion.load_weights(target, file, strict=False).missing == ["1.weight", "1.bias"]
    assert frozen(target[0]) == frozen(source[0])


def test_a_model_that_accelerate_has_offloaded_is_refused(file):
    from accelerate import cpu_offload

    pillion.save_model(file, model := nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(pillion.UsageError, match="offloaded"):
        pillion.load_weights(cpu_offload(copy.deepcopy(model), torch.device("cpu")), file)


def test_rename_takes_prefixes_or_a_function(file):
    source = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("layer1", "layer10", "head")})
    pillion.save_model(file, source)
    target = nn.ModuleDict({"body": nn.ModuleDict({"first": nn.Linear(2, 2), "layer10": nn.Linear(2, 2)})})
    pillion.load_weights(target, file, rename={"": "body.", "layer1": "body.first", "head.": None})
    assert frozen(target.body.first) == frozen(source.layer1) and frozen(target.body.layer10) == frozen(source.layer10)
    tree = {"out": {"b": np.zeros(2, np.float32)}}
    assert pillion.load_weights(tree, file, rename={"head.bias": "out.b"}.get).value["out"]["b"].tolist() == (
        source.head.bias.tolist()
    )
    for rename, message in (({"layer1": "head"}, "turns both"), (len, "Return a name"), ("head", "takes prefixes")):
        with pytest.raises(pillion.UsageError, match=message):
            pillion.load_weights(source, file, rename=rename)
