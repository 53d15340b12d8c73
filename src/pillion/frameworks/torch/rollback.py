"""What a rollback takes from a saved PyTorch object, and what stays as it is now."""

from collections import deque
from dataclasses import replace
from typing import Any

from pillion.frameworks.adapter import SavedArray, SavedObject
from pillion.store import dtypes
from pillion.store.dtypes import Finiteness


def select(saved: SavedObject, live: SavedObject) -> SavedObject | None:
    """`live` is the object as it would be saved now. None where all of it goes on, as a scheduler does."""
    if saved.kind in ("torch.module", "torch.leaf"):
        return replace(saved, extras=saved.extras | _training_state(live.extras) | _ruined(saved.extras, live.extras))
    if saved.kind == "torch.optimizer":
        return _optimizer(saved, live)
    return saved if saved.kind == "torch.scaler" else None  # a divergence drives its scale down


def _training_state(extras: dict[str, Any]) -> dict[str, Any]:
    """Modes go on. Gradients that were being accumulated came from the ruined weights, and are dropped."""
    return {key: extras[key] for key in ("evaluating", "frozen", "spent") if key in extras} | {"gradients": {}}


def _ruined(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """A submodule's plain attributes go on, as a metric's totals should, unless one has turned non-finite."""
    before, now = saved.get("attributes", {}), live.get("attributes", {})
    ruined = [
        prefix
        for prefix, values in now.items()
        if any(_worst(each) > _worst(before.get(prefix, {}).get(name)) for name, each in values.items())
    ]
    return {
        "attributes": {prefix: before.get(prefix, {}) for prefix in ruined},
        "reset": {prefix: sorted(now[prefix].keys() - before.get(prefix, {}).keys()) for prefix in ruined},
        "withheld": {},
    }


def _worst(value: Any) -> Finiteness:
    if isinstance(value, dict | list | tuple | deque):
        return max(map(_worst, value.values() if isinstance(value, dict) else value), default=Finiteness.FINITE)
    if isinstance(value, SavedArray) and dtypes.is_inexact(value.spec.dtype):
        found = dtypes.finiteness(dtypes.as_bytes(value.read()), value.spec.dtype)
        return found if value.spec.shape or found == Finiteness.NAN else Finiteness.FINITE  # a minimum starts at inf
    return Finiteness.NAN if value != value else Finiteness.FINITE


def _optimizer(saved: SavedObject, live: SavedObject) -> SavedObject:
    extras, now = saved.extras and dict(saved.extras), live.extras or {}
    written = now.get("written", [])
    if extras:
        extras["reset"] = sorted(now.get("attributes", {}).keys() - extras.get("attributes", {}).keys())
        if "named" in extras and "named" in now:
            extras["named"] = _with_present_settings(extras["named"], now["named"], written)
        inner = extras.get("inner", {}).items()
        extras["inner"] = {
            name: _optimizer(each, now["inner"][name]) for name, each in inner if name in now.get("inner", {})
        }
    return replace(saved, state=_with_present_settings(saved.state, live.state, written), extras=extras)


def _with_present_settings(saved: Any, live: Any, written: list[str]) -> Any:
    """In the groups, what the optimizer's steps write goes back. What the script or a scheduler sets goes on."""
    if not (isinstance(live, dict) and "param_groups" in live):
        return saved
    groups = [dict(group) for group in live["param_groups"]]
    for group, before in zip(groups, saved["param_groups"], strict=False):
        for key in written:
            group.pop(key, None)
        group.update((key, before[key]) for key in written if key in before)
    return {**saved, "param_groups": groups}
