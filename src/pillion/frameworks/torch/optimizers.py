"""Optimizers, schedulers and the loss scaler."""

from typing import Any

import torch
from torch.optim import Optimizer

from pillion.errors import listing
from pillion.frameworks.base import MISSING, Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.stateful import StatefulAdapter
from pillion.frameworks.torch import distributed, internals

_UNNAMED = "#"


class OptimizerAdapter(Adapter):
    """State goes under parameter names, and straight back into `optimizer.state`.

    `load_state_dict` is avoided: it matches by position, casts state to the parameter's dtype and replaces the group
    dicts that others refer to. An optimizer that overrides it is left to its own methods.
    """

    kind = "torch.optimizer"
    role = "moments"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Optimizer)

    def state(self, value: Optimizer, context: Context) -> Any:
        return self.with_extras(value, context)[0]

    def with_extras(self, value: Optimizer, context: Context) -> tuple[Any, Any]:
        if _has_own_format(value):
            return value.state_dict(), None
        names = _names(value, context)
        state = {
            "state": {names.get(id(key), key): state for key, state in value.state.items() if _belongs(key, names)},
            "param_groups": [
                {**_options(group), "params": [names[id(parameter)] for parameter in group["params"]]}
                for group in value.param_groups
            ],
        }
        named = {names[id(each)]: each for each in _parameters(value) if not _is_lazy(each)}
        return state, {
            "shapes": {name: str(tuple(each.shape)) for name, each in named.items()},
            # Nothing else that is tracked holds these, such as a lone learned temperature.
            "parameters": {name: each for name, each in named.items() if name.startswith(_UNNAMED)},
        }

    def epoch_start(self, value: Optimizer, context: Context) -> Any:
        return [_options(group) for group in value.param_groups]

    def settings(self, value: Optimizer) -> dict[str, Any]:
        many = len(value.param_groups) > 1
        return {
            f"param_groups.{index}.{key}" if many else key: option
            for index, group in enumerate(value.param_groups)
            for key, option in _options(group).items()
            if key != "param_names"
        }

    def plan(self, saved: SavedObject, live: Optimizer, planner: Planner) -> Thunk:
        if saved.type.rpartition(":")[2] != type(live).__qualname__:
            raise planner.mismatch(f"was saved from {saved.type.rpartition(':')[2]} and is now {type(live).__name__}")
        if saved.extras is None:
            return StatefulAdapter().plan(saved, live, planner)
        groups = saved.state["param_groups"]
        if planner.in_set_up:  # the script may be about to add the others itself
            groups = groups[: len(live.param_groups)]
        parameters = self._match(groups, saved.extras, live, planner)
        options = self._plan_options(groups, live, planner)
        states = {}
        for name, state in saved.state["state"].items():
            if name in parameters or name not in saved.extras["shapes"]:
                key = parameters.get(name, name)
                if distributed.is_dtensor(key) and not live.state.get(key):  # moments are sharded like their parameter
                    states[key] = planner.plan_anew(state, dict.fromkeys(state, key), "state", name)
                else:
                    states[key] = planner.plan_loosely(state, live.state.get(key, MISSING), "state", name)
        own = {name: each for name, each in saved.extras["parameters"].items() if name in parameters}
        unnamed = planner.plan(own, {name: parameters[name] for name in own})

        def restore() -> Optimizer:
            unnamed()
            restored = {key: _beside(state(), key) for key, state in states.items()}
            live.state.clear()
            live.state.update(restored)
            options()
            for group, saved_group in zip(live.param_groups, groups, strict=True):
                group.setdefault("params", [])[:] = [parameters[name] for name in saved_group["params"]]
            return live

        return restore

    def plan_epoch_start(self, saved: SavedObject, live: Optimizer, planner: Planner) -> Thunk:
        options = self._plan_options(saved.state[: len(live.param_groups)], live, planner)

        def restore() -> Optimizer:
            options()
            return live

        return restore

    def _plan_options(self, groups: list[dict[str, Any]], live: Optimizer, planner: Planner) -> Thunk:
        before = [_options(group) for group in live.param_groups]
        options = planner.plan_loosely([_options(group) for group in groups], before, "param_groups")

        def restore() -> None:
            del live.param_groups[len(groups) :]
            live.param_groups.extend({} for _ in range(len(groups) - len(live.param_groups)))
            for group, restored in zip(live.param_groups, options(), strict=True):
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
        at = {(g, i): each for g, group in enumerate(live.param_groups) for i, each in enumerate(group["params"])}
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


def _has_own_format(optimizer: Optimizer) -> bool:
    return (
        type(optimizer).state_dict is not Optimizer.state_dict
        or type(optimizer).load_state_dict is not Optimizer.load_state_dict
        or internals.has_state_hooks(optimizer)
    )


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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


class SchedulerAdapter(StatefulAdapter):
    kind = "torch.scheduler"
    unsettles = ("torch.optimizer",)  # building one sets the learning rate

    def accepts(self, value: Any) -> bool:
        return isinstance(value, torch.optim.lr_scheduler.LRScheduler)

    def settings(self, value: Any) -> dict[str, Any]:
        return _scheduler_settings(value.state_dict())

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        if saved.type.rpartition(":")[2] != type(live).__qualname__:
            raise planner.mismatch(f"was saved from {saved.type.rpartition(':')[2]} and is now {type(live).__name__}")
        return super().plan(saved, live, planner)


def _scheduler_settings(state: dict[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in state.items() if not key.startswith("_") and key != "last_epoch"}
    schedules, milestones = internals.inner_schedules(state)
    for index, inner in enumerate(schedules):
        found.update({f"{index}.{key}": value for key, value in _scheduler_settings(inner).items()})
    return found | ({} if milestones is None else {"milestones": milestones})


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
