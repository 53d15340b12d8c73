"""`summary`: how many parameters a model has, and where they are."""

import contextlib
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pillion import console
from pillion.errors import UsageError, listing
from pillion.frameworks import registry
from pillion.frameworks.adapter import dotted
from pillion.frameworks.counting import Counted
from pillion.models.stored import MODULE, is_module, objects_of
from pillion.state.values import encode_values
from pillion.store import dtypes

_SHOWN = 40


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as a table."""

    total: int
    """Elements of all parameters. Tied ones count once."""
    trainable: int
    buffers: int
    """Elements of the other arrays, such as running statistics."""
    devices: dict[str, int]
    """Elements of parameters and buffers by device. Those without values are on "meta"."""
    dtypes: dict[str, int]
    children: dict[str, tuple[int, int]]
    """Total and trainable for each top-level submodule."""
    lazy: list[str]
    """Parameters that have no shape yet, and so are not counted."""

    def __repr__(self) -> str:
        rows = [(console.printable(name), *counts) for name, counts in list(self.children.items())[:_SHOWN]]
        rows.append(("all", self.total, self.trainable))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'':<{width}}  {'parameters':>15}  {'trainable':>15}"]
        lines += [f"{name:<{width}}  {total:>15,}  {trainable:>15,}" for name, total, trainable in rows]
        if len(self.children) > _SHOWN:
            lines.insert(-1, f"and {len(self.children) - _SHOWN} more")
        lines.append(f"buffers: {self.buffers:,}")
        for title, counts in (("devices", self.devices), ("dtypes", self.dtypes)):
            lines.append(f"{title}: {listing(f'{name} ({size:,})' for name, size in counts.items())}")
        return "\n".join([*lines, f"not initialised yet: {listing(self.lazy)}"] if self.lazy else lines)


def summary(model: Any) -> Summary:
    """Count the parameters of a module or a tree, without reading them or running it."""
    kinds, devices, types = Counter[str](), Counter[str](), Counter[str]()
    children, lazy = defaultdict[str, Counter[str]](Counter), []
    for each in _counted(model):
        kinds[each.kind] += each.size
        types[each.dtype] += each.size
        devices.update(dict.fromkeys(each.devices, each.size))
        if each.kind == "lazy":
            lazy.append(each.name)
        elif each.kind != "buffer":
            children[each.name.removeprefix("params.").partition(".")[0]][each.kind] += each.size
    return Summary(
        total=kinds["trainable"] + kinds["frozen"],
        trainable=kinds["trainable"],
        buffers=kinds["buffer"],
        devices=dict(devices),
        dtypes=dict(types),
        children={name: (sizes.total(), sizes["trainable"]) for name, sizes in children.items()},
        lazy=lazy,
    )


def _counted(model: Any) -> Iterator[Counted]:
    if is_module(model):
        yield from registry.extension("torch", "counting").counted(model)
        return
    part = encode_values(model, "model", lenient=True)
    arrays = part.main_arrays().values()
    found = []
    if sys.modules.get("jax") is not None and not any(array.framework.name == "torch" for array in arrays):
        with contextlib.suppress(ValueError):  # JAX cannot sort keys of mixed types
            found = list(registry.extension("jax", "models").counted(model))
    if found:
        yield from found
        return
    if not arrays and not part.objects:
        raise UsageError(f"summary takes a module or a tree of arrays, and this {type(model).__name__} holds none.")
    modules = objects_of(part, MODULE)
    for path, module in modules.items():
        yield from (each._replace(name=dotted((*path, each.name))) for each in _counted(module))
    for array in {array.framework.identity(array.value): array for array in arrays}.values():
        path, spec = array.path[1:], array.spec
        if not any(path[: len(prefix)] == prefix for prefix in modules):
            devices = (str(getattr(array.value, "device", "cpu")),)
            trains = dtypes.is_inexact(spec.dtype)
            yield Counted(dotted(path), math.prod(spec.shape), spec.dtype, devices, "trainable" if trains else "buffer")
