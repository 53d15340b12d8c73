"""What goes into a checkpoint, and what happens when saving one fails."""

import contextlib
import math
import time
from collections import deque
from typing import Any

from pillion import console
from pillion.errors import PillionError, RankLost, StorageError, Untrackable, UsageError
from pillion.frameworks import generators
from pillion.group import gather
from pillion.run.checkpoints.checkpointer import Checkpointer, PendingSave
from pillion.run.ranks.keyvalue import HURRIED_TIMEOUT, KeyValueGroup
from pillion.run.session import Session
from pillion.state.encode import Part, encode
from pillion.state.snapshot import OWN_PART
from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.manifest import Kind, check_labels

_FIRST_RETRY, _LONGEST_RETRY = 5.0, 300.0


class Saver:
    def __init__(self, session: Session) -> None:
        self._session = session
        attempt = session.attempt
        self.checkpointer = Checkpointer(
            attempt.folder.checkpoints,
            attempt.number,
            session.journal,
            session.group,
            session.tracked,
            session.hooks.retention,
            self._done,
            session.warn_soon,
        )
        self.last: str | None = attempt.origin.latest.checkpoint.name if attempt.origin.latest else None
        """The checkpoint that the last loop ended with, or that this attempt began with."""
        self.last_resume = self.last
        self.retry_at = math.inf
        self._backoff = 0.0
        self._results: deque[tuple[PendingSave, SavedCheckpoint | Exception]] = deque()

    def stage(self, kind: Kind, labels: dict[str, Any] | None = None, *, alone: bool = False) -> PendingSave:
        session = self._session
        step, scores = session.scores
        scores = scores if step == session.stamp else {}
        labels = (labels or {}) | session.hooks.labels(session.view, kind)
        try:
            check_labels(labels)
        except ValueError as error:
            raise UsageError(
                f"A plugin's labels for a checkpoint cannot be saved: {error}. Give a few plain JSON values, and leave "
                "the names best, anchors and scored to the built-in plugins."
            ) from None
        return self.checkpointer.stage(
            kind, session.cursor, session.stamp, lambda: self._parts(kind), scores, labels, alone=alone
        )

    def save(self, kind: Kind = "resume", labels: dict[str, Any] | None = None) -> None:
        """Returns as soon as the state is copied."""
        self.checkpointer.write(self.stage(kind, labels))
        if kind == "resume":
            self.retry_at = math.inf

    def make_durable(self, staged: PendingSave) -> None:
        """For the last save of a loop or a pause, which has no later one to make up for it."""
        self.checkpointer.write(staged)
        outcome = self.checkpointer.wait()
        if isinstance(outcome, Exception):
            self._results.pop()
            self.deliver()
            if isinstance(outcome, RankLost):
                raise outcome
            raise StorageError(f"{_explain(outcome)} The earlier checkpoints are intact.") from outcome
        self.last, self.retry_at = staged.name, math.inf
        if staged.header["kind"] == "resume":
            self.last_resume = staged.name

    def save_crash(self) -> None:
        """Best effort: the error that ended the run is the one that the user needs to see."""
        group = self._session.group
        with contextlib.suppress(Exception):
            if isinstance(group, KeyValueGroup):  # it takes all ranks, and the error may have hit only this one
                with group.limited(HURRIED_TIMEOUT):
                    self.checkpointer.serial = max(gather(group, "crash", self.checkpointer.serial))
                    self._session.cursor.step = group.broadcast("crash", self._session.cursor.step)
            self.save("crash")
            if isinstance(outcome := self.checkpointer.wait(), Exception):
                self._results.pop()
                console.say(f"no crash checkpoint: {_explain(outcome)}")

    def is_troubled(self) -> bool:
        """Whether a save has failed or found ruined weights, which all ranks have to act on together."""
        return any(isinstance(outcome, Exception) or not outcome.healthy for _, outcome in list(self._results))

    def deliver(self, *, to_plugins: bool = True, trouble: bool = True) -> None:
        """Act on the saves that have ended since the last call."""
        session = self._session
        while self._results and (trouble or not self.is_troubled()):
            staged, outcome = self._results.popleft()
            if isinstance(outcome, SavedCheckpoint):
                self._backoff = 0.0
                for hook in session.hooks.on_saved if to_plugins else ():
                    hook(session.view, outcome)
                if outcome.kind != "crash" and not outcome.healthy:
                    message = (
                        "Some weights or moments have turned non-finite. Checkpoints with them are never resumed from."
                    )
                    session.tell_once(message, session.warn)
                continue
            if not self._backoff or staged.header["kind"] != "resume":
                session.warn(f"{_explain(outcome)} The earlier checkpoints are intact, and saving is tried again.")
            self._backoff = min(2 * self._backoff, _LONGEST_RETRY) or _FIRST_RETRY
            self.retry_at = time.monotonic() + self._backoff

    def _done(self, staged: PendingSave, outcome: SavedCheckpoint | Exception) -> None:
        self._results.append((staged, outcome))
        self._session.requests.any = True

    def _parts(self, kind: Kind) -> dict[str, Part]:
        session, tracked = self._session, self._session.tracked
        parts: dict[str, Part] = {}
        for name in tracked.things:
            # After a crash, some arrays may have been donated to the step that failed.
            with contextlib.suppress(Untrackable) if kind == "crash" else contextlib.nullcontext():
                parts |= tracked.encode([name])
        data = session.data if kind in ("resume", "best") else None
        own = {
            "cursor": session.cursor.to_dict(),
            "generators": generators.global_states(),
            "once": sorted(session.once),
            "signatures": tracked.signatures,
            "settings": session.settings,
            "reassigned": sorted(tracked.reassigned),
            "replaced": tracked.replaced(parts),
            "openings": session.openings if session.cursor.in_epoch else [],
            "opening_counts": session.opening_counts if session.cursor.in_epoch else [],
            "carried": session.carried.state_dict(),
            "pass": data.position() if data and data.started else None,
            "plugins": session.hooks.state_dict(),
        }
        return {**parts, OWN_PART: encode(own, OWN_PART, tracked)}


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, PillionError) else f"Could not write a checkpoint: {error!r}."
