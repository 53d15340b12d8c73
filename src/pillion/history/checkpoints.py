"""Lists a run's checkpoints, without the imports that loading one takes."""

from pillion.errors import CorruptCheckpoint, warn
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder


def readable(folder: RunFolder) -> list[SavedCheckpoint]:
    """Oldest first."""
    found = []
    for path in checkpoint_paths(folder.checkpoints):
        try:
            found.append(SavedCheckpoint(path))
        except CorruptCheckpoint as error:
            if path.exists():  # else the live run has just pruned it
                warn(f"{error} That checkpoint is left out.")
    return found
