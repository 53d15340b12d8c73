"""One array of a model, as each framework reports it for a summary."""

from typing import Literal, NamedTuple


class Counted(NamedTuple):
    name: str
    size: int
    dtype: str
    devices: tuple[str, ...]
    kind: Literal["trainable", "frozen", "buffer", "lazy"]
