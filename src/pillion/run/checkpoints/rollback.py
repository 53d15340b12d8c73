"""Puts weights and moments back to a checkpoint, while generators, counters and schedules go on."""

import dataclasses
from typing import Any

from numpy.typing import NDArray

from pillion.frameworks import registry
from pillion.frameworks.adapter import SavedArray, SavedObject
from pillion.state import health
from pillion.state.decode import KEEP, decode, decode_part
from pillion.state.encode import LiveArray, Part
from pillion.state.restore import Restoration, Restorer
from pillion.state.snapshot import OWN_PART
from pillion.state.tracked import Tracked
from pillion.store import dtypes
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint


def go_back(tracked: Tracked, checkpoint: SavedCheckpoint, rank: int, plugins: dict[str, Any]) -> dict[str, Any]:
    """Changes all or nothing. Returns the states that the plugins had there; `plugins` has their present ones."""
    checkpoint.verify_share(rank)
    parts = {name: part for name, part in tracked.encode().items() if name in checkpoint.parts}
    own = {name: part for name, part in parts.items() if name not in tracked.of_plugins}
    trained = {array.path[0] for _, array in health.watched(own)}
    shared = Restoration(str(checkpoint.path))
    with ArrayReader(checkpoint, rank) as reader:
        plans = {}
        for name, part in parts.items():
            saved = decode_part(checkpoint.part(name, rank), reader)
            if name in own:
                saved = _Selection(part, name in trained).of(saved)
            plans[name] = Restorer(tracked, shared, (name,), lenient=True).plan(saved, tracked.things[name])
        states = decode_part(checkpoint.part(OWN_PART, rank), reader)["plugins"]
        restore_states = Restorer(tracked, shared, ("plugins",)).plan_anew(states, plugins)
        for name, plan in plans.items():
            tracked.things[name] = plan()
        tracked.watch(tracked.encode(plans))
        return restore_states()


class _Selection:
    """Marks with KEEP, in the saved tree of one part, the values that a rollback leaves as they are now."""

    def __init__(self, part: Part, trained: bool) -> None:
        self._part, self._trained = part, trained
        self._taken = 0

    def of(self, saved: Any) -> Any:
        selected = self._node(saved, decode(self._part.structure, self._as_if_saved))
        return selected if self._taken else KEEP

    def _node(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, SavedArray) and isinstance(live, SavedArray):
            goes_back = self._goes_back(self._part.arrays[str(live.identity)])
            self._taken += goes_back
            return saved if goes_back else KEEP
        if isinstance(saved, dict) and isinstance(live, dict):
            return self._mapping(saved, live)
        before, selected = self._taken, KEEP
        if isinstance(saved, SavedObject) and isinstance(live, SavedObject) and saved.kind == live.kind:
            selected = self._object(saved, live)
        elif isinstance(saved, list | tuple) and type(live) is type(saved) and len(live) == len(saved):
            selected = type(saved)(map(self._node, saved, live))
        return selected if self._taken > before else KEEP

    def _mapping(self, saved: dict[Any, Any], live: dict[Any, Any]) -> dict[Any, Any]:
        selected = live.copy()
        for key, item in live.items():
            if key not in saved and self._holds_ruin(item):  # such as moments, at the anchor before the first update
                del selected[key]
            else:
                selected[key] = self._node(saved[key], item) if key in saved else KEEP
        if "count" in saved and self._corrects_bias(live):
            selected["count"] = saved["count"]
        return selected

    def _corrects_bias(self, state: dict[Any, Any]) -> bool:
        """In optax, a count beside moments belongs to them. One that stands alone drives a schedule."""
        if not isinstance(state.get("count"), SavedArray) or len(state) == 1 or "hyperparams" in state:
            return False
        count = self._part.arrays[state["count"].identity]
        return count.role == "moments" or "opt_state" in count.path  # NNX hides optax's types

    def _object(self, saved: SavedObject, live: SavedObject) -> Any:
        if saved.kind.startswith("torch."):  # its objects know what in them is a weight
            selected = registry.extension("torch", "rollback").select(saved, live)
            self._taken += selected is not None
            return selected
        return dataclasses.replace(live, state=self._node(saved.state, live.state))

    def _goes_back(self, array: LiveArray) -> bool:
        """Outside the parts that train, such as in a running total or a hand-made average, only what is ruined."""
        if not dtypes.is_inexact(array.spec.dtype) or array.framework.setting(array.path, array.value) is not None:
            return False
        return self._trained or _is_ruined(array)

    def _holds_ruin(self, live: Any) -> bool:
        if isinstance(live, SavedArray):
            return self._trained and _is_ruined(self._part.arrays[str(live.identity)])
        return isinstance(live, dict) and any(map(self._holds_ruin, live.values()))

    def _as_if_saved(self, key: str) -> SavedArray:
        array = self._part.arrays[key]

        def read_into(out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
            out[...] = array.framework.to_numpy(array.value)

        return SavedArray(array.spec, array.framework.name, key, read_into)


def _is_ruined(array: LiveArray) -> bool:
    return health.finiteness([array])[0] != dtypes.Finiteness.FINITE
