"""An object's values alone, outside any run: what a capture, a model file or a comparison holds."""

from collections.abc import Collection
from typing import Any

from pillion.errors import Untrackable
from pillion.frameworks import registry
from pillion.frameworks.adapter import Adapter, Path
from pillion.state.adapters import type_name
from pillion.state.encode import Encoder, Part, refusal


class NoRun:
    """The context for adapters when nothing is tracked."""

    def began_bare(self, path: Path) -> bool:
        return False

    def hooks_of(self, framework: str) -> Any:
        return registry.named(framework).hooks()


def encode_values(value: Any, name: str, *, lenient: bool = False) -> Part:
    """Like `encode`, without what only an exact resume needs. With `lenient`, what cannot be saved becomes None."""
    return _ValuesEncoder(lenient).run(value, name)


class _ValuesEncoder(Encoder):
    def __init__(self, lenient: bool) -> None:
        super().__init__(NoRun())
        self._lenient = lenient

    def node(self, value: Any, path: Path) -> Any:
        try:
            return super().node(value, path)
        except Untrackable:
            if self._lenient:
                return None
            raise

    def is_bulk(self, values: Collection[Any], path: Path) -> bool:
        return False  # only a checkpoint can tell an older reader that it has columns

    def object(self, value: Any, adapter: Adapter, path: Path) -> Any:
        self.part.objects[path] = adapter, value
        try:
            state = adapter.state(value, self.context)
        except Untrackable as reason:
            raise refusal(path, str(reason)) from None
        return {"is": "object", "kind": adapter.kind, "type": type_name(type(value)), "value": self.inner(state, path)}
