"""With a private name gone from a framework, pillion is slower or says so, and is never silently wrong."""

import ast
import functools
import inspect
import re
import signal
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, dataloader

import pillion
from pillion.errors import Unsupported
from pillion.frameworks import versions
from pillion.frameworks.jax import FRAMEWORK as JAX
from pillion.frameworks.jax import internals as jax_internals
from pillion.frameworks.torch import internals
from pillion.frameworks.torch.parallel import internals as parallel_internals
from tests import harness, toys
from tests.roundtrip import restore, save

LOADER_CLASSES = [
    each
    for module in (dataloader, dataloader._utils.fetch)
    for each in vars(module).values()
    if isinstance(each, type) and each.__module__ in (module.__name__, "torch._utils")
]


def rename(patch, name, *classes):
    """As a release would: the classes go on working, with the attribute under another name."""
    for kind in classes:
        for key, member in list(vars(kind).items()):
            function = inspect.unwrap(getattr(member, "fget", member))
            if isinstance(function, types.FunctionType) and name in function.__code__.co_names:
                names = tuple(f"{each}_2" if each == name else each for each in function.__code__.co_names)
                patch.setattr(function, "__code__", function.__code__.replace(co_names=names))
            if key == name:
                patch.setattr(kind, f"{name}_2", member, raising=False)
                patch.delattr(kind, name)
    internals._names_in.cache_clear()


def hide(patch, kind, name):
    """From pillion alone, for a name that torch's own code cannot do without."""
    inherited = kind.__getattribute__

    def get(self, wanted):
        if wanted == name and sys._getframe(1).f_globals["__name__"].startswith("pillion."):
            raise AttributeError(name)
        return inherited(self, wanted)

    patch.setattr(kind, "__getattribute__", get, raising=False)


@pytest.fixture(autouse=True)
def _look_again():
    yield
    internals._names_in.cache_clear()


@pytest.mark.parametrize("name", " ".join(internals._LOADER_NAMES.values()).split())
def test_a_loader_is_driven_only_while_torch_has_every_name_that_takes(name, monkeypatch):
    assert internals.can_drive_loaders()
    rename(monkeypatch, name, *LOADER_CLASSES)
    assert not internals.can_drive_loaders()


def over_a_changed_loader(run, here):
    rename(pytest.MonkeyPatch(), "_tasks_outstanding", *LOADER_CLASSES)
    return toys.over(functools.partial(toys.noisy_loader, num_workers=1), run, here, epochs=1)


def test_a_loader_that_cannot_be_driven_is_replayed_exactly_with_a_warning(path):
    expected = harness.reference(over_a_changed_loader)
    assert harness.attempt(over_a_changed_loader, path, 2).code == -signal.SIGKILL
    outcome = harness.attempt(over_a_changed_loader, path)
    assert outcome.value == expected.state, outcome.output
    assert outcome.warnings and all("cannot seek in the DataLoader" in each for each in outcome.warnings)


def test_persistent_workers_that_cannot_be_reached_are_called_inexact(path, monkeypatch):
    rename(monkeypatch, "_iterator", DataLoader)
    loader = toys.noisy_loader(num_workers=1, persistent_workers=True)
    with pytest.warns(pillion.PillionWarning, match="not exact with persistent workers"), pillion.Run(path) as run:
        run.track(loader=loader)


def train(run, steps):
    """Two steps to an update, a frozen layer, and buffers that the state dict leaves out."""
    model, optimizer = toys.learner()
    model[0].requires_grad_(False)
    model.register_buffer("late", None, persistent=False)
    run.track(model=pillion.trainable(model), optimizer=optimizer)
    for step in run.steps(steps):
        model.late = torch.rand(1) if model.late is None else model.late * 0.9
        (toys.loss_of(model, toys.random_batch()) * model.late.sum()).backward()
        if step == 1:
            with torch.no_grad():
                model[0].bias.add_(1)
        if step % 2 and run.check():
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return model, optimizer, model.late


def trained_in_parts(path, *budgets):
    for steps in budgets:
        harness.seed_everything()
        with pillion.Run(path, plugins=[pillion.EMA(decay=0.5), pillion.FiniteCheck()], defaults=False) as run:
            state = train(run, steps)
    return harness.frozen([state, pillion.open(path).load("ema")])


def test_a_resume_is_exact_by_the_slower_ways(tmp_path, monkeypatch):
    expected = trained_in_parts(tmp_path / "whole", 6)
    hide(monkeypatch, torch.Tensor, "_version")
    hide(monkeypatch, nn.Module, "_buffers")
    monkeypatch.setattr(internals, "vars", lambda _: {}, raising=False)  # without `_modules`
    monkeypatch.setitem(sys.modules, "torch.utils._pytree", None)
    monkeypatch.delattr(torch, "_foreach_lerp_")
    monkeypatch.delattr(torch, "_foreach_norm")
    assert trained_in_parts(tmp_path / "resumed", 1, 3, 6) == expected


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_norms_are_the_same_one_by_one(order, monkeypatch):
    tensors = [torch.randn(5), torch.randn(2, 3)]
    together = internals.norm_of_each(tensors, order, None)
    monkeypatch.delattr(torch, "_foreach_norm")
    assert internals.norm_of_each(tensors, order, None) == together


def test_an_optimizer_whose_hooks_cannot_be_seen_saves_itself_with_a_warning(path, monkeypatch):
    rename(monkeypatch, "_optimizer_state_dict_post_hooks", torch.optim.Optimizer)
    model, optimizer = toys.learner()
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"mine": 7})
    with pytest.warns(pillion.PillionWarning, match="by their own load_state_dict"):
        save(path, model=model, optimizer=optimizer)
    assert pillion.open(path).load("optimizer")["mine"] == 7


@pytest.mark.parametrize("name", ["_per_optimizer_states", "_scale", "_check_inf_per_device"])
def test_a_scaler_that_cannot_be_looked_into_is_refused_at_the_check(name, path, monkeypatch):
    rename(monkeypatch, name, torch.amp.GradScaler)
    (model, optimizer), scaler = toys.learner(), torch.amp.GradScaler("cpu")
    with pytest.raises(Unsupported, match=f"under a GradScaler with torch .*{name}"), pillion.Run(path) as run:
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for _ in run.steps(1):
            scaler.scale(loss := toys.loss_of(model, toys.random_batch()) * np.nan).backward()
            run.check(loss)


def test_only_a_sparse_tensor_that_is_not_coalesced_needs_private_names(tmp_path, monkeypatch):
    twice = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    hide(monkeypatch, torch.Tensor, "_values")
    save(tmp_path / "a", sparse=twice.coalesce())
    assert restore(tmp_path / "a", sparse=twice.coalesce() * 0).sparse.to_dense().tolist() == [3, 0]
    with pytest.raises(Unsupported, match="not coalesced"):
        save(tmp_path / "b", sparse=twice)


def test_a_capture_inside_a_transform_unwraps_in_doubt_and_raises_where_it_cannot(tmp_path, monkeypatch):
    def capture(folder):
        with pillion.capturing(folder):
            torch.vmap(lambda x: pillion.capture(x=x) or x)(torch.ones(2, 3))
        return pillion.open_captures(folder)["x"][0]

    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    assert capture(tmp_path / "a").shape == (2, 3)
    monkeypatch.delattr(torch._C, "_DisableFuncTorch")
    with pytest.raises(Unsupported, match="torch.func transform"):
        capture(tmp_path / "b")


def test_a_module_counts_as_compiled_where_that_cannot_be_seen(monkeypatch):
    assert not internals.is_compiled(nn.ReLU())
    monkeypatch.delattr(nn.Module, "_compiled_call_impl")
    assert internals.is_compiled(nn.ReLU())


def test_a_sharded_tensor_needs_only_its_offset_from_the_private_side():
    public_side = types.SimpleNamespace(to_local=lambda: torch.ones(2, requires_grad=True) * 3)
    assert not parallel_internals.local_tensor(public_side).requires_grad
    with pytest.raises(Unsupported, match="save or restore a DTensor"):
        parallel_internals.shard_offset(public_side)


def test_ranks_that_cannot_be_reached_are_an_error_and_not_runs_of_their_own(monkeypatch):
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_get_default_store")
    with pytest.raises(Unsupported, match="reach the other ranks"):
        parallel_internals.default_store()
    monkeypatch.delattr(jax._src.distributed, "global_state")
    with pytest.raises(Unsupported, match="reach the other processes"):
        jax_internals.coordination()


def test_devices_go_unrecorded_where_asking_might_start_them(monkeypatch):
    jax.devices()
    assert JAX.devices()["devices"]
    monkeypatch.delattr(jax._src.xla_bridge, "backends_are_initialized")
    assert JAX.devices() == {}


@pytest.mark.parametrize(
    ("name", "old", "oldest"), [("torch", "2.5.1+cu121", "2.6.0a0+df5bbc0"), ("jax", "0.6.1", "0.6.2.dev20250601")]
)
def test_a_framework_that_is_too_old_is_refused_by_name(name, old, oldest, monkeypatch):
    def load(version):
        versions.require_supported.cache_clear()
        monkeypatch.setattr(sys.modules[name], "__version__", version)
        package = sys.modules[f"pillion.frameworks.{name}"]
        exec(Path(package.__file__).read_text(), {})

    with pytest.raises(Unsupported, match=f"needs {name} {oldest[:5]} or later"):
        load(old)
    load(oldest)


def test_the_manual_gives_the_oldest_releases():
    page = Path(__file__).parents[2] / "docs/compatibility.md"
    assert dict(re.findall(r"^\| `(\w+)`[^|]* \| ([\d.]+) \|", page.read_text(), re.MULTILINE)) == versions.OLDEST


def private_uses(source):
    """What ruff cannot see: private names in imports, and as text in `getattr` and its like."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            texts = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "attrgetter", "import_module")):
            own = node.args and ast.unparse(node.args[0]) == "self"
            texts = [] if own else [each.value for each in node.args[:2] if isinstance(each, ast.Constant)]
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            texts = [getattr(node.slice, "value", "")]
        else:
            continue
        names = [name for text in texts if isinstance(text, str) for name in text.split(".")]
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_no_other_file_uses_a_private_name():
    assert set(private_uses("from a._b import _c\ngetattr(a, '_d')\nvars(a)['_e']")) == {"_b", "_c", "_d", "_e"}
    files = [each for each in Path(pillion.__file__).parent.rglob("*.py") if each.name != "internals.py"]
    allowed = {"_asdict", "_fields", "_HOMES"}  # the public side of a named tuple, and pillion's own
    found = {str(each): set(private_uses(each.read_text())) - allowed for each in files}
    assert {file: names for file, names in found.items() if names} == {}
