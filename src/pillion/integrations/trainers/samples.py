"""What a trainer's hooks do to the datasets, transforms and collators of its loaders."""

import types
from collections.abc import Callable, Iterator
from typing import Any

from pillion.data.fingerprint import Fingerprint
from pillion.errors import listing, warn
from pillion.frameworks import carried, fields, registry
from pillion.frameworks.adapter import Context, Planner, Thunk
from pillion.frameworks.reach import package_of, reached_from
from pillion.frameworks.torch.attributes import is_constant
from pillion.integrations.trainers import holders
from pillion.integrations.trainers.parts import Piece


def settings_of(loaders: Any) -> holders.Found:
    """Their numbers and flags, which are small enough to carry."""
    return {
        path: (each, {name: value for name, value in _attributes(each) if is_constant(value)})
        for path, each in _makers(loaders).items()
    }


class Edits(Piece):
    """Only the script can put another transform, or other labels, into the data. A resume says if it has not."""

    rewinds = False

    def __init__(self, find: Callable[[], Any], is_in_epoch: Callable[[], bool]) -> None:
        self._find, self._first, self._is_in_epoch = find, _marks(find()), is_in_epoch
        self._saved: dict[str, Any] | None = None

    def state(self, context: Context) -> Any:
        if self._saved:
            return self._saved
        edited = {path: mark for path, mark in _marks(self._find()).items() if self._first.get(path, mark) != mark}
        return {"edited": edited, "is_in_pass": self._is_in_epoch()}

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        state = planner.plan_anew(saved, None, name)
        return lambda: setattr(self, "_saved", state())

    def hand_back(self, *, after_head: bool) -> None:
        if not (after_head and self._saved):
            return
        now, saved, self._saved = _marks(self._find()), self._saved, None
        differ = [path for path, mark in saved["edited"].items() if now.get(path, mark) != mark]
        # If the checkpoint is from before this head, that may rightly have edited it again.
        if lost := [path for path in differ if saved["is_in_pass"] or now[path] == self._first.get(path)]:
            warn(
                f"The resume is not exact: training had changed {listing([f'loaders{each}' for each in lost], 3)}, "
                "which has not come back. Set it anew at the start of every epoch, or track it before run.fit, as in "
                'run.track(labels=pillion.attrs(dataset, "labels")).'
            )


def _makers(loaders: Any) -> dict[str, Any]:
    """A pass looks after the fields of a stream, and the part `trainer` after a data module that a method leads to."""

    def is_lightnings(value: Any) -> bool:
        return hasattr(type(value), "train_dataloader")

    return {
        path: each
        for path, each in reached_from(loaders, until=is_lightnings).items()
        if ("dataset" in path or "collate_fn" in path) and package_of(each) not in ("builtins", "functools")
        if hasattr(each, "__dict__")
        and not (fields.is_producer(each) or registry.of_array(each) or is_lightnings(each))
    }


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    is_own = holders.is_own_class(type(owner))
    return ((name, each) for name, each in vars(owner).items() if name != "training" and (is_own or name[0] != "_"))


def _marks(loaders: Any) -> dict[str, str]:
    """Other libraries' objects, such as tokenizers, keep notes of their own that no hook has made."""
    written = carried.written_by(reached_from(loaders))
    return {
        f"{path}.{name}": mark
        for path, owner in _makers(loaders).items()
        if holders.is_own_class(type(owner)) or package_of(owner) in ("torch", "torchvision")
        for name, value in _attributes(owner)
        if (id(owner), name) not in written and (mark := _mark(value))
    }


def _mark(value: Any) -> str | None:
    if registry.of_array(value) or (type(value) in (list, tuple, dict) and not is_constant(value)):
        kinds = [_mark(each) for each in value[:16] if callable(each)] if type(value) is list else []
        return f"{Fingerprint(value, width=256)}{kinds}"
    if callable(value):
        return value.__qualname__ if type(value) is types.FunctionType else type(value).__name__
    return None
