"""Data that keeps its own position."""

from collections.abc import Iterator
from typing import Any


def has_state_dict(data: Any) -> bool:
    return all(callable(getattr(data, name, None)) for name in ("state_dict", "load_state_dict"))


class StateDictFeed:
    method = "state_dict"

    def __init__(self, data: Any) -> None:
        self._data = data

    def start(self) -> Iterator[Any]:
        return iter(self._data)

    def resume(self, position: dict[str, Any]) -> tuple[Iterator[Any], str | None]:
        self._data.load_state_dict(position["state"])
        return iter(self._data), None

    def position(self) -> dict[str, Any]:
        return {"state": self._data.state_dict()}

    def close(self) -> None:
        pass
