"""Finds the framework of a value. None is imported until the script has imported it."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from pillion.frameworks.adapter import Adapter
from pillion.frameworks.base import Framework

NAMES = ("torch", "jax", "numpy")

_array_types: dict[type, Framework | None] = {}


@functools.cache
def named(name: str) -> Framework:
    return importlib.import_module(f"pillion.frameworks.{name}").FRAMEWORK


def extension(framework: Framework | str, module: str) -> Any:
    """One optional job, such as averaging or export, as `frameworks/<framework>/<module>.py` does it."""
    return importlib.import_module(f"pillion.frameworks.{getattr(framework, 'name', framework)}.{module}")


def installed(name: str) -> bool:
    return name in NAMES and (sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None)


def active() -> list[Framework]:
    return [named(name) for name in NAMES if sys.modules.get(name) is not None]


def of_array(value: Any) -> Framework | None:
    try:
        return _array_types[type(value)]
    except KeyError:
        found = _array_types[type(value)] = next((each for each in active() if each.is_array(value)), None)
        return found


def adapters() -> list[Adapter]:
    return [adapter for framework in active() for adapter in framework.adapters]
