"""`diff`: what differs between two configs, models, checkpoints or runs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion import console
from pillion.errors import NotFound, UsageError, listing
from pillion.frameworks.adapter import MISSING, SavedArray, dotted
from pillion.history.reader import At, History
from pillion.models import configs, format, sources
from pillion.models.stored import Stored, leaves, of_part
from pillion.state import config as plain
from pillion.state.values import encode_values
from pillion.store import dtypes, limits
from pillion.store.checkpoint import despite_pruning
from pillion.store.folder import RunFolder
from pillion.store.info import CheckpointInfo

_SHOWN = 50
_BLOCK = 1 << 20
_CONFIG_FILES = (".json", ".toml", ".yaml", ".yml")


@dataclass(frozen=True)
class Difference:
    """One entry of a `Diff`. `a` and `b` are the two sides, as text."""

    name: str
    kind: str
    """One of "missing", "dtype", "shape", "bits", or "value" for what is not an array."""
    a: str
    b: str
    count: int | None = None
    """The elements that differ, where the shapes are equal."""
    largest: float | None = None
    """The largest absolute difference. NaN where only one side has a NaN."""

    def __str__(self) -> str:
        text = self.a if self.kind == "bits" else f"{self.a} -> {self.b}"
        return text if not self.count else f"{text}, {self.count:,} differ, by up to {self.largest:.3g}"


class Diff(list[Difference]):
    """A list that prints as a table, and is empty when nothing differs."""

    def lines(self) -> list[str]:
        names = [console.printable(each.name) for each in self]
        width = min(max(map(len, names), default=0), 60)
        return [f"{name:<{width}}   {each}" for name, each in zip(names, self, strict=True)] or ["no differences"]

    def __repr__(self) -> str:
        lines = self.lines()
        return "\n".join([*lines[:_SHOWN], f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else lines)


def diff(a: Any, b: Any, *, part: str | None = None, at: At = "latest") -> Diff:
    """Compare what both sides have: configs by value, arrays by dtype, shape and bits. NaN equals NaN.

    A side is a config, a model, or the path of a config file, a safetensors file, a checkpoint or a run. `part`
    narrows a checkpoint to one part, and `at` picks a run's checkpoint.

    What is compared depends on the sides:

    - Configs, or JSON, TOML or YAML files: their values. The other side can also be a run or a model file.
    - Models, trees, safetensors files: their arrays, and the configs of two model files.
    - Checkpoints: the step and all tracked parts, but not global generators, modes or gradients.
    - Runs: their configs, and their checkpoints at `at`. For metrics, use `pillion compare`.
    - A model and a checkpoint or run: the part `model` or `params`, or `part`.
    """
    return despite_pruning(lambda: _diff(a, b, part, at))


def _diff(a: Any, b: Any, part: str | None, at: At) -> Diff:
    left, right = _side(a, at), _side(b, at)
    found, compared = Diff(), False
    run_and_model = (left.single and right.parts is not None) or (right.single and left.parts is not None)
    if left.config is not None and right.config is not None and part is None and not run_and_model:
        prefix = "config" if left.has_values or right.has_values else ""
        changes = plain.changes(left.config, right.config, prefix)
        found += (_of_values(name, old, new) for name, old, new in changes)
        compared = True
    if left.parts is not None and right.parts is not None and part is None:
        if left.step != right.step:
            found.append(_of_values("step", left.step, right.step))
        found += _of_parts(left.parts, right.parts)
    elif left.has_values and right.has_values:
        with left.model(part) as old, right.model(part) as new:
            found += _of_trees(old, new, ())
    elif not compared:
        raise UsageError("One side has only a config, and the other only arrays, so there is nothing to compare.")
    return found


Opener = Callable[[], contextlib.AbstractContextManager[Stored]]


@dataclass
class _Side:
    config: dict[str, Any] | None = None
    single: Opener | None = None
    parts: dict[str, Opener] | None = None
    step: int | None = None
    label: str = ""

    @property
    def has_values(self) -> bool:
        return self.single is not None or self.parts is not None

    def model(self, part: str | None) -> contextlib.AbstractContextManager[Stored]:
        if self.single:
            return self.single()
        parts = self.parts or {}
        name = part or next((each for each in ("model", "params") if each in parts), "model")
        if name not in parts:
            raise NotFound(f"{self.label} has no part {name!r}. Pass one of these as `part`: {listing(parts, 30)}.")
        return parts[name]()


def _side(value: Any, at: At) -> _Side:
    if not isinstance(value, str | os.PathLike | History | CheckpointInfo):
        part = encode_values(value, "model", lenient=True)
        is_model = part.main_arrays() or any(adapter.role for adapter, _ in part.objects.values())
        if configs.is_config(value) and not is_model:
            return _Side(config=configs.pack(value)[0])
        stored = of_part(encode_values(value, "model"), "the model")
        return _Side(single=lambda: contextlib.nullcontext(stored))
    path = sources.path_of(value)
    if path.suffix.lower() in _CONFIG_FILES and path.is_file():
        return _Side(config=_config_file(path))
    side = _Side(label=str(path))
    if RunFolder(path).holds_run():
        side.config = History(path).config
        if at == "latest" and not History(path).checkpoints():
            side.parts = {}
            return side
    if checkpoint := sources.checkpoint_of(value, at):
        side.step = checkpoint.step
        side.parts = {name: functools.partial(sources.opened_part, checkpoint, name) for name in checkpoint.parts}
        return side
    if not path.is_dir():
        with format.opened(path) as file:
            side.config = (file.description or {}).get("config")
    side.single = functools.partial(sources.opened, value, "model", "latest")
    return side


def _of_parts(left: dict[str, Opener], right: dict[str, Opener]) -> Iterator[Difference]:
    with contextlib.ExitStack() as stack:  # all are opened first, since a live run may prune them meanwhile
        pairs = {name: [stack.enter_context(side[name]()) for side in (left, right)] for name in left if name in right}
        for name in left | right:
            if name in pairs:
                yield from _of_trees(pairs[name][0], pairs[name][1], (name,))
            else:
                texts = ("tracked", "(not set)") if name in left else ("(not set)", "tracked")
                yield Difference(name, "missing", *texts)


def _config_file(path: Path) -> dict[str, Any]:
    from pillion.store import documents  # and with it PyYAML

    return plain.to_plain(documents.read(path, limits.CONFIG_BYTES, limits.CONFIG_VALUES))


def _of_trees(a: Stored, b: Stored, prefix: tuple[str, ...]) -> Iterator[Difference]:
    left, right = dict(leaves(a.tree())), dict(leaves(b.tree()))
    unpaired = {dotted(path): path for path in right if path not in left}  # as between a flat file and a tree
    for path, old in left.items():
        new = right[path] if path in right else right.get(unpaired.pop(dotted(path), MISSING), MISSING)
        name = dotted((*prefix, *path))
        if isinstance(old, SavedArray) and isinstance(new, SavedArray):
            yield from _of_arrays(name, old, new)
        elif not _same_value(old, new):
            yield _of_values(name, old, new)
    paired = {dotted(path) for path in left} - unpaired.keys()
    for path in right:
        if path not in left and dotted(path) not in paired:
            yield _of_values(dotted((*prefix, *path)), MISSING, right[path])


def _same_value(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return repr(a) == repr(b)
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _of_values(name: str, a: Any, b: Any) -> Difference:
    old, new = (str(each.spec) if isinstance(each, SavedArray) else plain.show(each) for each in (a, b))
    largest = None
    if {type(a), type(b)} <= {int, float}:
        with contextlib.suppress(OverflowError):
            largest = float(abs(a - b))
    return Difference(name, "missing" if a is MISSING or b is MISSING else "value", old, new, largest=largest)


def _of_arrays(name: str, a: SavedArray, b: SavedArray) -> Iterator[Difference]:
    if a.spec.shape != b.spec.shape:
        yield Difference(name, "shape", str(a.spec), str(b.spec))
        return
    left, right, count, largest = a.read().reshape(-1), b.read().reshape(-1), 0, 0.0
    for start in range(0, left.size, _BLOCK):
        gaps = _gaps(left[start : start + _BLOCK], right[start : start + _BLOCK])
        count, largest = count + gaps.size, float(np.maximum(largest, gaps.max(initial=0)))
    if a.spec.dtype != b.spec.dtype:
        yield Difference(name, "dtype", str(a.spec), str(b.spec), count, largest)
    elif count:
        yield Difference(name, "bits", str(a.spec), str(b.spec), count, largest)


def _gaps(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    """The absolute difference of each pair that differs: in bits, or in value where the dtypes differ."""
    if a.dtype == b.dtype:
        differs = (dtypes.as_bytes(a) != dtypes.as_bytes(b)).reshape(a.size, -1).any(axis=1)
        a, b = a[differs], b[differs]
        if a.dtype.kind in "iu":  # exact even where float64 is not
            return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64)
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        x, y = a.astype(wide), b.astype(wide)
        same = np.isnan(x) & np.isnan(y)
        if a.dtype != b.dtype:
            same |= x == y
        return np.abs(x - y)[~same]
