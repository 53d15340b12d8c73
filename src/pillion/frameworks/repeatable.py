"""`deterministic`: seeds the global generators, and asks the frameworks for kernels that repeat their bits."""

import importlib.abc
import importlib.machinery
import importlib.util
import numbers
import os
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pillion.errors import UsageError
from pillion.frameworks import registry

_CUBLAS, _REPEATABLE_WORKSPACES = "CUBLAS_WORKSPACE_CONFIG", (":4096:8", ":16:8")
_XLA, _XLA_FLAG = "XLA_FLAGS", "--xla_gpu_deterministic_ops"

_is_on = False


def deterministic(seed: int | None = None) -> None:
    """Ask PyTorch and XLA for repeatable kernels, and with a `seed`, seed Python, NumPy and PyTorch.

    Call it once, at the top of the script. It imports no framework, and says so if one has already started.

    - Ranks that should draw differently need a seed each.
    - For PyTorch it sets `torch.use_deterministic_algorithms(True)` and `CUBLAS_WORKSPACE_CONFIG`, and turns off
      cuDNN's benchmark. An operation that has no repeatable kernel raises. To only be warned, call torch's function
      with `warn_only=True`.
    - For JAX it adds `--xla_gpu_deterministic_ops=true` to `XLA_FLAGS`.
    - cuDNN's recurrent dropout is reseeded at each step of a run.
    """
    global _is_on
    if seed is not None:
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 32:
            raise UsageError(f"deterministic takes a seed from 0 to 2**32 - 1, or none, and got {seed!r}.")
        seed = int(seed)
        random.seed(seed)
        np.random.seed(seed)
    lacking = variables(os.environ)
    os.environ.update(lacking)
    _is_on = True

    def set_up_torch() -> None:
        registry.extension("torch", "repeatable").switch_on(seed, sets_workspace=_CUBLAS in lacking)

    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _AfterImport("torch", set_up_torch))
    else:
        set_up_torch()
    if sys.modules.get("jax") is not None and _XLA in lacking:
        registry.extension("jax", "repeatable").say_if_too_late()


def is_on() -> bool:
    return _is_on


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What repeatable kernels need and the environment lacks. The libraries read these once, as they start."""
    lacking = {}
    if environment.get(_CUBLAS) not in _REPEATABLE_WORKSPACES:
        lacking[_CUBLAS] = _REPEATABLE_WORKSPACES[0]
    flags = environment.get(_XLA, "").split()
    if {_XLA_FLAG, f"{_XLA_FLAG}=true"}.isdisjoint(flags):
        lacking[_XLA] = f"{environment.get(_XLA, '')} {_XLA_FLAG}=true".strip()
    return lacking


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function once a module has been imported, so that a script may import torch late, or never."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_looking = name, then, False

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_looking = False
        if spec and spec.loader:  # a library may only be asking whether it is installed, so the finder stays for now
            spec.loader = _Then(spec.loader, self._finish)
        return spec

    def _finish(self) -> None:
        sys.meta_path.remove(self)
        self._then()


class _Then:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, then: Callable[[], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()
