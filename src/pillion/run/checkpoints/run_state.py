"""The form of pillion's own part of a checkpoint: what `saving.py` writes, and a resume may rely on."""

from numbers import Integral
from typing import Any

from pillion.frameworks.base import SavedArray, SavedObject
from pillion.run.cursor import Cursor
from pillion.store.forms import Either, Malformed, require

_LIMIT, _TEXT, _FLAG = Either(None, Integral), Either(None, str), Either(None, bool)
_STATES = {str: object}
# As the script gave them: perhaps a NumPy integer, or a member of a StrEnum.
_GIVEN_COUNT, _GIVEN_NAME = Either(Integral, SavedArray), Either(str, SavedObject)

_BUDGET = {"loop": Either("steps", "epochs", "batches"), "steps": _LIMIT, "epochs": _LIMIT}
_CURSOR = {
    **dict.fromkeys(("step", "epoch", "batch", "passes"), int),
    **dict.fromkeys(("in_epoch", "in_pass"), bool),
    "ending": Either(None, "finish", "stop"),
    "phases": [{"budget": _BUDGET, "checkpoint": _TEXT}],
}
_OUTLINE = {
    "kind": str,
    "size": _TEXT,
    "subset": _TEXT,
    "workers": _GIVEN_COUNT,
    "workers_matter": bool,
    "steady": _FLAG,
    "is_open": bool,
}
_CARRIED = {
    "entries": {(str, str, str): (str, int, bool, _FLAG, object)},
    "continuity": {"outlines": {(int, int): _OUTLINE}, "doubts": [str]},
}
_FETCHES = {
    "count": int,
    "exhausted": bool,
    "last": _TEXT,
    "opening": _STATES,
    "first": {int: _STATES},
    "recent": [(int, _STATES, str)],
}
_WORKERS = {"count": _GIVEN_COUNT, "seeder": bytes, "epochs": _STATES, "states": {int: _STATES}}
_FEEDS = {
    "index": {"done": int, "whole": str, "last": _TEXT},
    "seek": {"done": int, "indices": _FETCHES, "workers": Either(None, _WORKERS)},
    "replay": {**_FETCHES, "bookmark": Either(None, {"count": int, "state": object, "draws": _STATES})},
}
_PASS = {"method": Either(*_FEEDS), "outline": _OUTLINE, "opening": _STATES, "current": _STATES, "feed": dict}
_OWN = {
    "cursor": _CURSOR,
    "once": [_GIVEN_NAME],
    "reassigned": [str],
    "replaced": [str],
    "generators": _STATES,
    "signatures": {str: str},
    "settings": {str: _STATES},
    "plugins": _STATES,
    "openings": [bytes],
    "opening_counts": [(int, int)],
    "carried": _CARRIED,
    "pass": Either(None, dict),
    str: object,
}


def check(own: Any, name: str) -> None:
    """`own` is decoded, and not yet built. Raises `Malformed`."""
    require(own, _OWN, name)
    if own["pass"] is not None:
        require(own["pass"], _PASS, name, "pass")
        require(own["pass"]["feed"], _FEEDS[own["pass"]["method"]], name, "pass", "feed")
    cursor, openings = Cursor.from_dict(own["cursor"]), len(own["openings"])
    if not cursor.phases:
        raise Malformed("has no phase", name, "cursor")
    # One as the epoch began, if `run.epochs` drives it, and then one at each beginning and end of a pass.
    due = 2 * cursor.passes + cursor.in_pass + (cursor.phases[-1].budget.loop == "epochs") if cursor.in_epoch else 0
    if openings < due or openings != len(own["opening_counts"]) or (own["pass"] and not openings):
        raise Malformed("do not fit the cursor", name, "openings")
