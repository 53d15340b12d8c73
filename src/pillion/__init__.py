"""Kill your training loop at any moment, run it again, and it ends with the same weights.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that reading a run does not pay for
the plugins, nor the command line for either.
"""

import importlib as _importlib
import pathlib as _pathlib

_STUB = _pathlib.Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8").splitlines()
_HOMES = {line.split()[-1]: line.split()[1] for line in _STUB if line.startswith("from pillion.")}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name in ("events", "jax"):
        return _importlib.import_module(f"pillion.{name}")
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version("pillion")
    if name not in _HOMES:
        raise AttributeError(f"module 'pillion' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
