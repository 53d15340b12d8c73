"""pillion's own part of a checkpoint. Its form, its writing and its reading stand side by side here."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from pillion.data import passes
from pillion.data.inspect.hidden import DataState
from pillion.errors import CorruptCheckpoint, Untrackable
from pillion.frameworks import generators
from pillion.frameworks.adapter import SavedObject
from pillion.group import Group
from pillion.models import blueprints
from pillion.run.cursor import Budget, Cursor
from pillion.run.hooks import Hooks
from pillion.run.record.notices import Notices
from pillion.state import restore
from pillion.state.decode import decode_part
from pillion.state.encode import Part, encode
from pillion.state.restore import Restoration, Restorer
from pillion.state.shares import OWN_PART
from pillion.state.tracked import Tracked
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint
from pillion.store.forms import Either, Malformed, require
from pillion.store.manifest import Kind

_FORM: dict[Any, Any] = {
    "cursor": Cursor.FORM,
    "generators": {str: object},
    "once": [Either(str, SavedObject)],  # a name may be a member of a StrEnum
    **Tracked.FORM,
    "openings": [bytes],  # with the next, `rewind_points`
    "opening_counts": [(int, int)],
    "carried": DataState.FORM,  # `data_state`
    "pass": Either(None, passes.Pass.FORM),
    "plugins": {str: object},
    str: object,
}


class RewindPoint(NamedTuple):
    """What an epoch's head began with, so that a resume can run it again to the same effect.

    One more is taken as each pass of the epoch begins and ends, for the data and for the code between two passes.
    """

    state: bytes
    """From `Tracked.epoch_start`: generators, plain values and small arrays, but no weights."""
    step: int
    batch: int


class RunState:
    """All that a checkpoint holds beside the tracked objects: counters, the data's position, the plugins' states."""

    def __init__(self, cursor: Cursor, tracked: Tracked, hooks: Hooks, notices: Notices, once: Iterable[str]) -> None:
        self.cursor, self._tracked, self._hooks, self._notices = cursor, tracked, hooks, notices
        self.once = set(once)
        """The names for which `run.once` has been True."""
        self.rewind_points: list[RewindPoint] = []
        """Under `run.epochs`: the start of the epoch, and then the start and the end of each of its passes."""
        self.data_state = DataState(notices.data_not_exact)
        self.data_pass: passes.Pass | None = None
        self._scores: tuple[int, dict[str, float]] = (0, {})
        self._blueprints = blueprints.Blueprints()

    def encode(self, kind: Kind) -> dict[str, Part]:
        """The parts of a checkpoint: each tracked one, and then pillion's own."""
        tracked = self._tracked
        parts: dict[str, Part] = {}
        for name in tracked.things:
            # After a crash, some arrays may have been donated to the step that failed.
            with contextlib.suppress(Untrackable) if kind == "crash" else contextlib.nullcontext():
                parts |= tracked.encode([name])
        starts = self.rewind_points if self.cursor.in_epoch else []
        data = self.data_pass if kind in ("resume", "best") and self.data_pass and self.data_pass.started else None
        own = {
            "cursor": self.cursor.to_dict(),
            "generators": generators.global_states(),
            "once": sorted(self.once),
            **tracked.notes(parts),
            "openings": [each.state for each in starts],
            "opening_counts": [(each.step, each.batch) for each in starts],
            "carried": self.data_state.state_dict(),
            "pass": data.position() if data else None,
            "plugins": self._hooks.state_dict(),
            blueprints.KEY: self._blueprints.of(tracked.things),  # for `pillion bundle`; no resume reads it
        }
        parts[OWN_PART] = encode(own, OWN_PART, tracked)
        parts[OWN_PART].features.update(data.features if data else ())
        return parts

    def load(self, point: "ResumePoint", *, data_state: bool) -> None:
        """Call it after the tracked parts are restored. The global generators come last, since any load may draw."""
        own = point.own
        self._hooks.load_state_dict(point.read("plugins", self._tracked, self._hooks.state_dict()))
        self.cursor.load(own["cursor"])
        starts = zip(own["openings"], own["opening_counts"], strict=True)
        self.rewind_points = [RewindPoint(state, *counts) for state, counts in starts]
        self._scores = point.checkpoint.step, dict(point.checkpoint.metrics)
        if data_state:
            self.data_state.load_state_dict(own["carried"])
        generators.set_global_states(own["generators"])

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        self._scores = step, self.scores_at(step) | scores

    def scores_at(self, step: int) -> dict[str, float]:
        return self._scores[1] if self._scores[0] == step else {}

    def forget_scores(self) -> None:
        self._scores = 0, {}

    def begin_phase(self, budget: Budget, last_checkpoint: str | None) -> None:
        self.cursor.begin_phase(budget, last_checkpoint)
        self.rewind_points = []

    def note_rewind_point(self) -> None:
        self.rewind_points.append(RewindPoint(self._tracked.epoch_start(), self.cursor.step, self.cursor.batch))

    def rewind(self, index: int) -> None:
        """Puts the counters, the generators and the small values back to `rewind_points[index]`."""
        state, self.cursor.step, self.cursor.batch = self.rewind_points[index]
        self._tracked.rewind(state)

    def end_epoch(self) -> None:
        self.cursor.end_epoch()
        self.rewind_points = []

    def open_pass(self, data: Any, *, resumed: bool) -> passes.Pass:
        place = len(self.cursor.phases), self.cursor.passes
        self.data_pass = passes.Pass(data, place, self.data_state, self._tracked, self._notices, resumed=resumed)
        return self.data_pass

    def end_pass(self) -> None:
        self.close_pass()
        self.data_state.after_pass()
        self.cursor.end_pass()

    def close_pass(self) -> None:
        """Stops its workers, and leaves the cursor inside it."""
        data, self.data_pass = self.data_pass, None
        if data:
            data.close()


class ResumePoint:
    """A verified checkpoint to restore from. `own` is pillion's own part of it, as `RunState.encode` wrote it."""

    def __init__(self, checkpoint: SavedCheckpoint, group: Group) -> None:
        checkpoint.verify_together(group)
        self.checkpoint, self._rank = checkpoint, group.rank
        with ArrayReader(checkpoint, group.rank) as reader:
            try:
                _check(saved := decode_part(checkpoint.part(OWN_PART, group.rank), reader))
            except Malformed as error:
                raise CorruptCheckpoint(f"{checkpoint.path} is malformed: {error}.") from None
            self.own: dict[str, Any] = restore.build({key: saved[key] for key in saved.keys() - {"plugins", "pass"}})
        if group.rank >= checkpoint.manifest["world_size"]:  # a new rank would otherwise draw the numbers of rank 0
            self.own["generators"] = {}

    def cursor(self) -> Cursor:
        return Cursor().load(self.own["cursor"])

    def read(self, key: str, tracked: Tracked, live: Any) -> Any:
        """Builds "plugins" or "pass", which `own` lacks: they can hold the user's types, found through `live`."""
        with ArrayReader(self.checkpoint, self._rank) as reader:
            saved = decode_part(self.checkpoint.part(OWN_PART, self._rank), reader)[key]
            return Restorer(tracked, Restoration(str(self.checkpoint.path)), (key,)).plan_anew(saved, live)()


def _check(own: Any) -> None:
    """`own` is decoded, and not yet built. Raises `Malformed`."""
    require(own, _FORM, OWN_PART)
    if own["pass"] is not None:
        passes.check_feed(own["pass"], OWN_PART, "pass")
    cursor, starts = Cursor().load(own["cursor"]), len(own["openings"])
    if not cursor.phases:
        raise Malformed("has no phase", OWN_PART, "cursor")
    due = 2 * cursor.passes + cursor.in_pass + (cursor.budget.loop == "epochs") if cursor.in_epoch else 0
    if starts < due or starts != len(own["opening_counts"]) or (own["pass"] and not starts):
        raise Malformed("do not fit the cursor", OWN_PART, "openings")
