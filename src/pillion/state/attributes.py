"""Saves and restores what `pillion.attrs` has selected, and selects it where the script has given no names."""

import argparse
import contextlib
import dataclasses
import re
import types
from typing import Any

from pillion import console
from pillion.errors import Untrackable, listing
from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.selection import Attributes, attributes_of
from pillion.state.adapters import CodeAdapter
from pillion.state.encode import encode, encode_new

_CONFIG = re.compile(r"(.*_)?(args|cfg|conf|config|flags|hparams|hyperparams|opts?|options|settings)", re.IGNORECASE)


def is_unchanged_config(name: Any, value: Any, first_seen: dict[Any, str], key: Any) -> bool:
    """Restoring such a record would undo an edit, such as more epochs, in the script's own `args`."""
    is_record = isinstance(value, dict | argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(value)
    if not (is_record and _CONFIG.fullmatch(str(name))):
        return False
    members = value if isinstance(value, dict) else attributes_of(value)
    if any(hasattr(each, "shape") or hasattr(each, "state_dict") for each in members.values()):
        return False
    return first_seen.setdefault(key, text := repr(members)) == text


class AttributesAdapter(Adapter):
    kind = "attributes"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Attributes)

    def state(self, value: Attributes, context: Context) -> Any:
        if value.takes_all:
            return _select(value, context)
        return {name: getattr(value.owner, name) for name in value.names}

    def plan(self, saved: SavedObject, live: Attributes, planner: Planner) -> Thunk:
        if not live.takes_all and saved.state.keys() != set(live.names):
            raise planner.mismatch(f"was saved with the attributes {listing(saved.state)}, not {listing(live.names)}")
        owner = live.owner
        now = attributes_of(owner) if live.takes_all else {name: getattr(owner, name) for name in live.names}
        values = {name: planner.plan(item, now.get(name, MISSING), name) for name, item in saved.state.items()}

        def restore() -> Attributes:
            for name, value in values.items():
                if (restored := value()) is not now.get(name, MISSING):
                    (object.__setattr__ if live.takes_all else setattr)(owner, name, restored)
            return live

        return restore


def _select(selection: Attributes, context: Context) -> dict[str, Any]:
    """Anew at each save, since attributes come into being and change their type."""
    if selection.is_being_read:
        raise Untrackable("contains itself")
    chosen, left_out, is_module = {}, {}, hasattr(type(selection.owner), "named_parameters")
    selection.is_being_read = True
    try:
        for name, value in attributes_of(selection.owner).items():
            if value is selection or (is_module and "_hook" in name):
                continue
            if is_unchanged_config(name, value, selection.configs, name):
                left_out[name] = "the script's settings, until they change"
            elif selection.approved.get(name, MISSING) is value or _can_be_saved(selection, name, value, context):
                chosen[name] = value
            else:
                left_out[name] = type(value).__name__
    finally:
        selection.is_being_read = False
    selection.names = tuple(chosen)
    if news := [f"{name} ({what})" for name, what in left_out.items() if name not in selection.reported]:
        selection.reported.update(left_out)
        console.say(f"attrs({type(selection.owner).__name__}) leaves out {listing(news, 100)}")
    return chosen


def _can_be_saved(selection: Attributes, name: str, value: Any, context: Context) -> bool:
    selection.approved.pop(name, None)
    with contextlib.suppress(Untrackable):
        walk = encode if name in selection.names else encode_new
        adapter, _ = walk(value, name, context).objects.get((name,), (None, None))
        if adapter and adapter.in_place and not isinstance(adapter, CodeAdapter):
            selection.approved[name] = value
        return not isinstance(adapter, CodeAdapter)
    return False


ADAPTER = AttributesAdapter()
