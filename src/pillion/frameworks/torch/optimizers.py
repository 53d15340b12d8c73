"""Optimizers and the loss scaler."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from pillion.errors import listing, warn
from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.stateful import StatefulAdapter
from pillion.frameworks.torch import distributed, internals, nesting
from pillion.frameworks.torch.attributes import Attributes

_UNNAMED = "#"


class OptimizerAdapter(Adapter):
    """State goes under parameter names, and straight back into `optimizer.state`.

    `load_state_dict` is avoided: it matches by position, casts state to the parameter's dtype and replaces the group
    dicts that others refer to. An optimizer that overrides it is left to its own methods. Those of a wrapper
    seldom cover all of it, so its state is saved by name as well, and so is each optimizer that it holds.
    """

    kind = "torch.optimizer"
    role = "moments"

    def accepts(self, value: Any) -> bool:
        return nesting.is_optimizer(value)

    def state(self, value: Optimizer, context: Context) -> Any:
        return self.with_extras(value, context)[0]

    def with_extras(self, value: Optimizer, context: Context) -> tuple[Any, Any]:
        inner, names = nesting.held(value), _names(value, context)
        extras: dict[str, Any] = {"inner": inner} if inner else {}
        if (counter := context.hooks_of("torch").counter_of(value)) and counter.written:
            extras["written"] = sorted(counter.written)
        if not nesting.is_stock(value):
            extras["attributes"] = _attributes(value, context).save(_plain_values(value), names, all_arrays=True)
            extras["tables"] = {name: _by_name(table, names) for name, table in _tables(value, names).items()}
        if _has_own_format(value) and not inner:
            return value.state_dict(), {**extras, "own_format": True} if extras else None
        state = {
            "state": _by_name(_own_state(value), names),
            "param_groups": [
                {**_options(group), "params": [names[id(parameter)] for parameter in group["params"]]}
                for group in nesting.groups(value)
            ],
        }
        named = {names[id(each)]: each for each in _parameters(value) if not _is_lazy(each)}
        extras |= {
            "shapes": {name: str(tuple(each.shape)) for name, each in named.items()},
            # Nothing else that is tracked holds these, such as a lone learned temperature.
            "parameters": {name: each for name, each in named.items() if name.startswith(_UNNAMED)},
        }
        if _has_own_format(value):
            return value.state_dict(), {**extras, "own_format": True, "named": state}
        return state, extras

    def epoch_start(self, value: Optimizer, context: Context) -> Any:
        if not nesting.is_stock(value):  # so that what the head has changed is known to be state
            _attributes(value, context).save(_plain_values(value), set(map(id, _parameters(value))), all_arrays=True)
        return [_options(group) for group in nesting.groups(value)]

    def settings(self, value: Optimizer) -> dict[str, Any]:
        groups = nesting.groups(value)
        return {
            setting_name(index, len(groups), key): option
            for index, group in enumerate(groups)
            for key, option in _options(group).items()
            if key != "param_names"
        }

    def plan(self, saved: SavedObject, live: Optimizer, planner: Planner) -> Thunk:
        if saved.type.rpartition(":")[2] != type(live).__qualname__:
            raise planner.mismatch(f"was saved from {saved.type.rpartition(':')[2]} and is now {type(live).__name__}")
        extras, inner = saved.extras or {"own_format": True}, nesting.held(live)
        load = StatefulAdapter().plan(saved, live, planner) if extras.get("own_format") else None
        # Each of these has the last word over the one before.
        plans = [planner.plan(each, inner.get(name, MISSING), name) for name, each in extras.get("inner", {}).items()]
        if "shapes" in extras:
            plans.append(self._plan_by_name(extras.get("named", saved.state), extras, live, planner))
        if "attributes" in extras:
            plans += _plan_attributes(extras, live, planner)

        def restore() -> Optimizer:
            if load:
                with _staying_shared(live):
                    load()
            for plan in plans:
                plan()
            if counter := planner.context.hooks_of("torch").counter_of(live):
                counter.written.update(extras.get("written", ()))
            if "inner" not in extras and not planner.in_set_up:
                _warn_if_lost(inner, live)
            return live

        return restore

    def _plan_by_name(self, saved: dict[str, Any], extras: dict[str, Any], live: Optimizer, planner: Planner) -> Thunk:
        groups, own_state = saved["param_groups"], _own_state(live)
        if planner.in_set_up:  # the script may be about to add the others itself
            groups = groups[: len(nesting.groups(live))]
        parameters = self._match(groups, extras, live, planner)
        options = self._plan_options(groups, live, planner)
        if "inner" not in extras:  # a checkpoint without them has the state that a wrapper shares under its name
            own_state = getattr(live, "state", own_state)
        states = {}
        for name, state in saved["state"].items():
            if name in parameters or name not in extras["shapes"]:
                key = parameters.get(name, name)
                if distributed.is_dtensor(key) and not own_state.get(key):  # moments are sharded like their parameter
                    states[key] = planner.plan_anew(state, dict.fromkeys(state, key), "state", name)
                else:
                    states[key] = planner.plan_loosely(state, own_state.get(key, MISSING), "state", name)
        own = {name: each for name, each in extras["parameters"].items() if name in parameters}
        unnamed = planner.plan(own, {name: parameters[name] for name in own})

        def restore() -> None:
            unnamed()
            _fill(own_state, {key: _beside(state(), key) for key, state in states.items()})
            options()
            for group, saved_group in zip(nesting.groups(live), groups, strict=True):
                group.setdefault("params", [])[:] = [parameters[name] for name in saved_group["params"]]

        return restore

    def plan_epoch_start(self, saved: SavedObject, live: Optimizer, planner: Planner) -> Thunk:
        options = self._plan_options(saved.state[: len(nesting.groups(live))], live, planner)

        def restore() -> Optimizer:
            options()
            return live

        return restore

    def _plan_options(self, groups: list[dict[str, Any]], live: Optimizer, planner: Planner) -> Thunk:
        before = [_options(group) for group in nesting.groups(live)]
        options = planner.plan_loosely([_options(group) for group in groups], before, "param_groups")

        def restore() -> None:
            live_groups = nesting.groups(live)
            del live_groups[len(groups) :]
            live_groups.extend({} for _ in range(len(groups) - len(live_groups)))
            for group, restored in zip(live_groups, options(), strict=True):
                for key in group.keys() - restored.keys() - {"params"}:
                    del group[key]
                group.update(restored)

        return restore

    def _match(
        self, groups: list[dict[str, Any]], extras: dict[str, Any], live: Optimizer, planner: Planner
    ) -> dict[str, torch.Tensor]:
        """Find each saved parameter by its name; by its position only where no tracked module can name it."""
        hooks = planner.context.hooks_of("torch")
        known, names = hooks.parameters(), _names(live, planner.context)
        at = {(g, i): each for g, group in enumerate(nesting.groups(live)) for i, each in enumerate(group["params"])}
        found = {}
        for g, group in enumerate(groups):
            for i, name in enumerate(group["params"]):
                parameter = known.get(name)
                if parameter is None and (g, i) in at:
                    unnamed = name.startswith(_UNNAMED) or names[id(at[g, i])].startswith(_UNNAMED)
                    parameter = at[g, i] if unnamed else None
                if parameter is None:
                    raise planner.mismatch(f"was saved with the parameter {name}, which the script no longer has")
                shape = None if _is_lazy(parameter) else str(tuple(parameter.shape))
                if name not in known and shape and extras["shapes"].get(name, shape) != shape:
                    raise planner.mismatch(f"has the shape {shape}, and was saved with {extras['shapes'][name]}", name)
                found[name] = parameter
        matched = {id(parameter) for parameter in found.values()}
        if added := [names[id(each)] for each in at.values() if id(each) not in matched]:
            raise planner.mismatch(f"has parameters that it was not saved with ({listing(added, 4)})")
        return found


def setting_name(group: int, groups: int, option: str) -> str:
    return f"param_groups.{group}.{option}" if groups > 1 else option


def _has_own_format(optimizer: Optimizer) -> bool:
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return False  # its own needs all ranks' moments gathered, and the optimizer inside has this rank's
    return (
        getattr(type(optimizer), "state_dict", None) is not Optimizer.state_dict
        or getattr(type(optimizer), "load_state_dict", None) is not Optimizer.load_state_dict
        or internals.has_state_hooks(optimizer)
    )


@contextlib.contextmanager
def _staying_shared(optimizer: Optimizer) -> Iterator[None]:
    """`load_state_dict` replaces `state` and the groups. This moves what it loads into the ones that were there."""
    members = [vars(each) for each in nesting.nested(optimizer).values()]
    before = [(own, own.get("state"), own.get("param_groups"), [*own.get("param_groups", ())]) for own in members]
    yield
    for own, state, listed, groups in before:
        if isinstance(state, dict) and own["state"] is not state:
            own["state"] = _fill(state, own["state"])
        if isinstance(listed, list):
            loaded = own["param_groups"]
            listed[:] = [*map(_fill, groups, loaded), *loaded[len(groups) :]]
            own["param_groups"] = listed


def _fill(table: dict[Any, Any], entries: dict[Any, Any]) -> dict[Any, Any]:
    entries = dict(entries)
    table.clear()
    table.update(entries)
    return table


def _is_borrowed(table: Any, optimizer: Optimizer) -> bool:
    return any(table is getattr(each, "state", None) for name, each in nesting.nested(optimizer).items() if name)


def _own_state(optimizer: Optimizer) -> dict[Any, Any]:
    """Many a wrapper's `state` is that of the optimizer inside, which saves it."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) and not _is_borrowed(state, optimizer) else {}


def _plain_values(optimizer: Optimizer) -> dict[str, Any]:
    return {name: each for name, each in vars(optimizer).items() if name not in ("state", "param_groups", "defaults")}


def _attributes(optimizer: Optimizer, context: Context) -> Attributes:
    known: dict[int, tuple[Any, Attributes]] = context.hooks_of("torch").optimizer_attributes
    if id(optimizer) not in known:
        known[id(optimizer)] = optimizer, Attributes(_plain_values(optimizer), set(map(id, _parameters(optimizer))))
    return known[id(optimizer)][1]


def _tables(optimizer: Optimizer, names: dict[int, str]) -> dict[str, dict[Any, Any]]:
    """Attributes that hold tensors by parameter as `state` does, such as Lookahead's slow weights."""
    return {
        name: table
        for name, table in _plain_values(optimizer).items()
        if isinstance(table, dict) and table and all(id(key) in names for key in table)
        if all(isinstance(each, torch.Tensor | dict) for each in table.values()) and not _is_borrowed(table, optimizer)
    }


def _plan_attributes(extras: dict[str, Any], live: Optimizer, planner: Planner) -> list[Thunk]:
    names, attributes = _names(live, planner.context), _attributes(live, planner.context)
    parameters = {names[id(each)]: each for each in _parameters(live)}
    saved = {name: {} for name in _tables(live, names)} | extras.get("tables", {})
    tables = planner.plan_loosely(saved, {name: _by_name(vars(live).get(name) or {}, names) for name in saved})

    def restore_tables() -> None:
        attributes.reset(live, extras.get("reset", ()))
        for name, table in tables().items():
            entries = {
                parameters[key]: _beside(each, parameters[key]) for key, each in table.items() if key in parameters
            }
            vars(live)[name] = _fill(own, entries) if isinstance(own := vars(live).get(name), dict) else entries

    return [attributes.plan(extras["attributes"], live, planner), restore_tables]


def _warn_if_lost(inner: dict[str, Any], live: Optimizer) -> None:
    if _own_state(live) and (lost := [name for name, each in inner.items() if not getattr(each, "state", True)]):
        warn(
            f"This checkpoint was written by a pillion that did not save the optimizer inside a {type(live).__name__}. "
            f"Any moments of its {listing(lost)} start afresh, so this resume is not exact. Later ones will be."
        )


def _by_name(table: dict[Any, Any], names: dict[int, str]) -> dict[Any, Any]:
    return {names.get(id(key), key): each for key, each in table.items() if _belongs(key, names)}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in nesting.groups(optimizer) for parameter in group["params"]]


def _names(optimizer: Optimizer, context: Context) -> dict[int, str]:
    known = context.hooks_of("torch").names()
    return {id(each): known.get(id(each), f"{_UNNAMED}{index}") for index, each in enumerate(_parameters(optimizer))}


def _belongs(key: Any, names: dict[int, str]) -> bool:
    """False for state that a parameter left behind when it was taken out of the optimizer."""
    return id(key) in names or not isinstance(key, torch.Tensor)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _is_lazy(parameter: torch.Tensor) -> bool:
    return bool(torch.nn.parameter.is_lazy(parameter))


def _beside(state: Any, parameter: Any) -> Any:
    """Move restored state to its parameter's device. A step count that was on the CPU stays there."""
    if not isinstance(parameter, torch.Tensor):
        return state
    if isinstance(state, torch.Tensor):
        return state if state.is_cpu and state.dim() == 0 < parameter.dim() else state.to(parameter.device)
    if isinstance(state, dict):
        state.update(
            {key: _beside(item, parameter) for key, item in state.items() if key != "step" or not _on_cpu(item)}
        )
    elif isinstance(state, list):
        state[:] = [_beside(item, parameter) for item in state]
    return state


def _on_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


class ScalerAdapter(StatefulAdapter):
    kind = "torch.scaler"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, torch.amp.GradScaler)

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        if not saved.state:  # it was disabled, and an enabled one refuses an empty state
            return lambda: live
        load = super().plan(saved, live, planner)

        def restore() -> Any:
            internals.forget_scaler_stages(live)
            return load()

        return restore
