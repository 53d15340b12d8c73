"""A checkpoint as scripts and plugins see it."""

from pathlib import Path
from typing import Any

from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.manifest import Kind


class CheckpointInfo:
    """A checkpoint on disk. `load_weights`, `diff` and every `at=` take one. Two are equal if their paths are."""

    __slots__ = ("_saved",)

    def __init__(self, saved: SavedCheckpoint) -> None:
        self._saved = saved

    def __repr__(self) -> str:
        return repr(self._saved)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointInfo) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def path(self) -> Path:
        """Its folder."""
        return self._saved.path

    @property
    def name(self) -> str:
        """Its folder's name, which no other checkpoint of the run has."""
        return self._saved.name

    @property
    def kind(self) -> Kind:
        """Why it was saved: "resume", "best", "final" or "crash"."""
        return self._saved.kind

    @property
    def step(self) -> int:
        """Steps completed."""
        return self._saved.step

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._saved.epoch

    @property
    def time(self) -> float:
        """The Unix time at which the state was copied."""
        return self._saved.outline["time"]

    @property
    def metrics(self) -> dict[str, float]:
        """The scores given at this very step."""
        return self._saved.metrics

    @property
    def labels(self) -> dict[str, Any]:
        """What plugins have noted in it."""
        return self._saved.labels

    @property
    def parts(self) -> list[str]:
        """The tracked names that it holds."""
        return self._saved.parts

    @property
    def nonfinite(self) -> list[str]:
        """The weights, buffers and moments that had turned NaN or infinite."""
        return self._saved.outline["nonfinite"]

    @property
    def healthy(self) -> bool:
        """Whether none had."""
        return self._saved.healthy

    def verify(self) -> None:
        """Read all its files, and raise `CorruptCheckpoint` if one is missing or has a wrong checksum."""
        self._saved.verify()


def saved_behind(info: CheckpointInfo) -> SavedCheckpoint:
    """For pillion's own readers, which need the manifest."""
    return info._saved  # noqa: SLF001  a method would be public
