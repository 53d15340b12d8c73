"""`pillion.deterministic`. It changes the whole process, so each test has one of its own."""

import importlib.util
import os
import random
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import pillion
from pillion.frameworks import repeatable
from tests.harness import in_child


def switched_on(seed):
    os.environ["XLA_FLAGS"], torch.backends.cudnn.benchmark = "--mine", True
    random.seed(), np.random.seed(), torch.seed()
    pillion.deterministic(seed)
    pillion.deterministic()
    assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert os.environ["XLA_FLAGS"] == "--mine --xla_gpu_deterministic_ops=true"
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_it_sets_the_switches_and_seeds_only_if_given_a_seed():
    first, second, third, fourth = (in_child(switched_on, seed) for seed in (0, 0, None, None))
    assert first.code == third.code == 0 and first.warnings == [], first.output + third.output
    assert first.value == second.value and set(third.value).isdisjoint(fourth.value)


def too_late(backend):
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    jax.devices()
    torch.cuda.is_initialized, jax.default_backend = lambda: backend == "gpu", lambda: backend
    pillion.deterministic()


def test_it_says_if_it_comes_too_late_and_warns_only_where_that_matters():
    cublas, xla = in_child(too_late, "gpu").warnings
    assert "too late for cuBLAS" in cublas and "too late for XLA" in xla
    on_cpu = in_child(too_late, "cpu")
    assert on_cpu.warnings == [] and "too late for XLA" in on_cpu.output


def test_a_module_that_is_imported_later_is_set_up_once_it_has_run(tmp_path, monkeypatch):
    (tmp_path / "late_framework.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], list(sys.meta_path)
    finder = repeatable._AfterImport("late_framework", lambda: seen.append(sys.modules["late_framework"].ready))
    monkeypatch.setattr(sys, "meta_path", [finder, *finders])
    assert importlib.util.find_spec("late_framework") and not seen
    importlib.import_module("late_framework")
    assert seen == [True] and sys.meta_path == finders


@pytest.mark.usefixtures("only_long")
def test_it_imports_no_framework_and_reaches_a_torch_that_is_imported_later():
    script = """if True:
        import importlib.util, sys, pillion
        pillion.deterministic(5)
        assert importlib.util.find_spec("torch") and not {"torch", "jax"} & sys.modules.keys()
        import torch
        assert torch.are_deterministic_algorithms_enabled() and torch.initial_seed() == 5
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", [-1, 1 << 32, 1.0, True, "0"])
def test_a_seed_that_not_all_generators_take_is_refused(seed):
    with pytest.raises(pillion.UsageError, match="seed from 0"):
        pillion.deterministic(seed)
