"""Which checkpoints a run has, and removing those that it no longer needs."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from pillion.errors import PillionError, StorageError
from pillion.store import commit, files, retention
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_names


class Pruner:
    """Keeps an outline of each checkpoint in the folder `root`, and deletes those that the plugins' policy lets go."""

    def __init__(
        self,
        root: Path,
        policy: Callable[[Sequence[SavedCheckpoint]], retention.Retention],
        warn: Callable[[str], None],
    ) -> None:
        self.root, self._policy, self._warn = root, policy, warn
        self._known: dict[str, SavedCheckpoint] = {}
        self._is_failing = False

    def add(self, saved: SavedCheckpoint) -> None:
        """Spares `checkpoints` the reading of its manifest."""
        self._known[saved.name] = saved

    def checkpoints(self) -> list[SavedCheckpoint]:
        names = checkpoint_names(self.root)
        for name in set(names) - self._known.keys():
            with contextlib.suppress(PillionError):  # what cannot be read is not ours to judge
                found = SavedCheckpoint(self.root / name)
                self.add(SavedCheckpoint.from_outline(found.path, found.outline))
        self._known = {name: self._known[name] for name in names if name in self._known}
        return list(self._known.values())

    def prune(self, *, keep_resume_points: bool = False) -> None:
        """Also points `latest` at the newest checkpoint. For rank 0."""
        failure = None
        try:
            checkpoints = self.checkpoints()
            for each in [each for each in checkpoints if each.kind in ("resume", "final") and each.healthy][-1:]:
                commit.point_latest(each)
            for each in retention.expendable(checkpoints, self._policy(checkpoints)):
                if not (keep_resume_points and each.kind == "resume"):
                    with files.explained("remove", each.path):
                        commit.remove(each)
        except StorageError as error:
            failure = error
        if failure and not self._is_failing:
            self._warn(f"{failure} Old checkpoints stay, and pruning is tried again after the next save.")
        self._is_failing = failure is not None
