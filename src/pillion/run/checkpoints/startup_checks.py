"""What is done once as training begins, and looked at again a few times while it is young."""

from collections.abc import Mapping

from pillion.run.checkpoints import grace
from pillion.run.checkpoints.saver import Saver
from pillion.run.session import Session
from pillion.state import digests
from pillion.state.encode import LiveArray, Part
from pillion.store import files

_REVIEWS = (1, 16, 256)


class StartupChecks:
    def __init__(self, session: Session, saver: Saver) -> None:
        self._session, self._checkpointer = session, saver.checkpointer
        self._digests: dict[tuple[str, str], int] = {}
        self._first_step = 0
        self.review_at: float = float("inf")

    @files.without_collection()
    def begin(self) -> None:
        """The state is whole, and the loop is about to take its first step."""
        session, parts = self._session, self._session.tracked.encode()
        self._checkpointer.health.note_initial(parts)
        arrays = _main_arrays(parts)
        self._digests = dict(zip(arrays, digests.of_arrays(arrays.values()), strict=True))
        self._first_step = session.cursor.step
        self.review_at = self._first_step + _REVIEWS[0]
        if not self._first_step:  # a resumed run saves later, and its restore has had the memory until now
            self._checkpointer.prepare(parts)
        if owner := session.attempt.owner:
            owner.environment.update(session.tracked.parameter_counts(parts))

    @files.without_collection()
    def review(self) -> None:
        """Optimizer state appears with the first update, so only now is the size of a checkpoint known."""
        done = self._session.cursor.step - self._first_step
        self.review_at = next((self._first_step + steps for steps in _REVIEWS if steps > done), float("inf"))
        size = self._checkpointer.prepare(self._session.tracked.encode())
        is_first = done == _REVIEWS[0] and self._session.group.rank == 0
        if is_first and (message := grace.shortfall(self._session.attempt.folder.checkpoints, size)):
            self._session.tell_once(message, self._session.warn)
        if done >= _REVIEWS[-1]:
            self.require_change()

    @files.without_collection()
    def require_change(self) -> None:
        before, self._digests = self._digests, {}
        steps = self._session.cursor.step - self._first_step
        # After a resume, a few steps of accumulation or a pass's leftovers rightly change nothing.
        if not before or not steps or (self._first_step and steps < _REVIEWS[1]):
            return
        arrays = _main_arrays(self._session.tracked.encode())
        if arrays.keys() == before.keys() and all(
            digests.of_arrays([array])[0] == before[key] for key, array in arrays.items()
        ):
            self._session.warn(
                f"{steps} steps have run and no tracked array has changed, so the checkpoints hold no progress. Track "
                "the objects that train, and assign new values to the namespace from run.track (s.params = ...)."
            )


def _main_arrays(parts: Mapping[str, Part]) -> dict[tuple[str, str], LiveArray]:
    return {(name, key): array for name, part in parts.items() for key, array in part.main_arrays().items()}
