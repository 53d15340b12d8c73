"""Gives restored optimizers and schedulers the settings that the script has built them with, for `prefer_script`.

Most schedulers compute each rate from the last, so no formula gives the rate at a step. The scheduler is put back to
how it was built instead, and stepped as often as the saved one had been.
"""

import copy
import functools
import types
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import lr_scheduler

from pillion.errors import StateMismatch, listing
from pillion.frameworks.adapter import Adapter, Path, dotted
from pillion.frameworks.torch import internals, nesting, schedulers
from pillion.frameworks.torch.optimizers import setting_name

Options = list[dict[str, Any]]
"""An optimizer's groups, without their parameters."""

_OF_A_SCHEDULER = ("max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")
"""Settings that a scheduler keeps in its optimizer's groups."""
_PROGRESS = ("best", "num_bad_epochs", "num_good_epochs", "cooldown_counter", "warmup_counter", "reset_start")
"""Of a scheduler that follows a metric."""
_BY_HAND = 'Leave it out of prefer_script, and set the values inside a step, under `if run.once("some name"):`.'


@dataclass
class _Built:
    """An optimizer or a scheduler, with a copy of what it held before the restore."""

    path: Path
    phase: int
    live: Any
    optimizer: Any
    options: Options
    state: dict[str, Any]

    def key(self, group: int, option: str) -> str:
        return dotted((*self.path, setting_name(group, len(self.options), option)))

    def has_stepped(self) -> bool:
        return _count(self.live.state_dict()) > _count(self.state)

    def shares_groups_with(self, optimizer: Any) -> bool:
        """A wrapper, such as Accelerate's, has the very groups of the optimizer inside."""
        return any(own is each for own in nesting.groups(self.optimizer) for each in nesting.groups(optimizer)[:1])


class Steering:
    """Owns the copies of the optimizers and schedulers as the script built them."""

    def __init__(self) -> None:
        self._optimizers: list[_Built] = []
        self._schedulers: list[_Built] = []

    def note(self, name: str, objects: Mapping[Path, tuple[Adapter, Any]], *, phase: int) -> None:
        """Call it for each part before that is restored."""
        for known in (self._optimizers, self._schedulers):
            known[:] = [each for each in known if each.path[0] != name]
        for path, (adapter, value) in objects.items():
            if adapter.kind == "torch.optimizer":
                self._optimizers.append(_Built(path, phase, value, value, _options(value), {}))
            elif adapter.kind == "torch.scheduler":
                live = schedulers.unwrapped(value)
                state = _copied(live.state_dict())
                self._schedulers.append(_Built(path, phase, live, live.optimizer, _options(live.optimizer), state))

    def show_as_built(self, parts: Collection[str]) -> list[str]:
        """For a scheduler that is yet to be built, and would start from the saved rates. Returns the parts changed."""
        found = [each for each in self._optimizers if each.path[0] in parts]
        for each in found:
            _put(each.live, each.options)
        return [each.path[0] for each in found]

    def apply(self, changed: Mapping[str, Any], named: Collection[str], others: Mapping[Path, Any]) -> set[str]:
        """Returns the keys of the settings that it has taken.

        `changed` has the earlier value of each setting that the script now builds differently, `named` the parts that
        are to take theirs, and `others` the tracked objects of unknown classes.
        """
        saved = [_options(each.optimizer) for each in self._schedulers]
        taken: set[str] = set()
        for each in self._optimizers:
            if each.path[0] in named:
                taken |= self._take_options(each, changed, others)
        for each, options in zip(self._schedulers, saved, strict=True):
            taken |= self._take_schedule(each, options, changed, named)
        return taken

    def _take_schedule(
        self, built: _Built, saved: Options, changed: Mapping[str, Any], named: Collection[str]
    ) -> set[str]:
        name = dotted(built.path)
        optimizers = [each for each in self._optimizers if each.shares_groups_with(built.optimizer)]
        rates = {key: place for each in optimizers for key, place in _scheduled(each, built).items() if key in changed}
        own = {key for key in changed if key.startswith(f"{name}.")}
        # Named or not, it has to follow an optimizer that takes a new rate, or its next step would undo that.
        follows = bool(rates) and any(each.path[0] in named for each in optimizers)
        if not follows and built.path[0] not in named:
            return set()
        if rates and all(each.phase != built.phase for each in optimizers):
            raise StateMismatch(f"{name} is built after a loop, from the rate that the run had there. {_BY_HAND}")

        beside = [each for each in self._schedulers if each is not built and each.shares_groups_with(built.optimizer)]
        rivals = [dotted(each.path) for each in beside if each.has_stepped()]
        if _follows_a_metric(built.live):
            rates = rates if follows else {}
            factors = {
                group: float(saved[group]["lr"]) / changed[key] if changed[key] else 1.0
                for key, (group, option) in rates.items()
                if option == "lr" and not rivals
            }
            _merge(built, own, factors)
            has_new_rate = bool(rates)
        else:
            has_new_rate = _replay(built, is_due=bool(rates or own), sets_rate=not rivals)
        if has_new_rate and rivals and built.has_stepped():
            raise StateMismatch(
                f"{listing([name, *rivals])} have all stepped one optimizer, in an order that pillion does not know, "
                f"so it cannot work out the new rate. {_BY_HAND}"
            )
        return own | rates.keys()

    def _take_options(self, built: _Built, changed: Mapping[str, Any], others: Mapping[Path, Any]) -> set[str]:
        taken = set()
        drivers = [each for each in self._schedulers if built.shares_groups_with(each.optimizer)]
        unknown = [path for path, each in others.items() if built.shares_groups_with(getattr(each, "optimizer", None))]
        for index, (group, options) in enumerate(zip(nesting.groups(built.live), built.options, strict=False)):
            for option in (option for option in options if built.key(index, option) in changed):
                if option in ("lr", "initial_lr") and unknown and not drivers:
                    raise StateMismatch(
                        f"{dotted(unknown[0])} is no LRScheduler, and may set the rate of {dotted(built.path)} back "
                        f"from its own saved state. {_BY_HAND}"
                    )
                if not (option == "lr" and drivers):
                    _assign(group, option, options[option])
                    taken.add(built.key(index, option))
        return taken


def _replay(built: _Built, *, is_due: bool, sets_rate: bool) -> bool:
    """Returns False, with all as it was, if the scheduler turns out to be the one that was saved."""
    scheduler, name = built.live, dotted(built.path)
    saved, options = _copied(scheduler.state_dict()), _options(built.optimizer)
    pairs = zip(built.options, options, strict=False)
    is_due = is_due or any(new[key] != old.get(key) for new, old in pairs for key in _OF_A_SCHEDULER if key in new)
    is_alike = len(options) == len(built.options) and _count(saved) >= _count(built.state)
    if not (is_due or (is_alike and _calls_a_function(scheduler))):
        return False
    if not is_alike:
        raise StateMismatch(f"{name} is not newly built, or its optimizer has gained groups in training. {_BY_HAND}")

    saved_rates = _copied(scheduler.get_last_lr()) if not is_due else None
    _put(built.optimizer, built.options)
    scheduler.load_state_dict(_copied(built.state))
    try:
        _advance(scheduler, saved)
    except Exception as error:
        raise StateMismatch(
            f"{name}, as the script builds it now, cannot take the {_count(saved):,} steps that the saved one has "
            f"taken ({type(error).__name__}: {error}). Give it a schedule that reaches that far."
        ) from error
    if is_due or scheduler.get_last_lr() != saved_rates:
        for old, first, new in zip(options, built.options, _options(built.optimizer), strict=True):
            written = {key for key in new if _is_scheduled(key, first) or _differs(new[key], first.get(key))}
            old.update({key: new[key] for key in written if sets_rate or key in (*_OF_A_SCHEDULER, "initial_lr")})
        saved, is_due = scheduler.state_dict() | internals.call_count(saved), True
    scheduler.load_state_dict(saved)
    _put(built.optimizer, options)
    return is_due


def _advance(scheduler: Any, saved: dict[str, Any]) -> None:
    steps = _count(saved) - _count(scheduler.state_dict())
    if steps and type(scheduler) is lr_scheduler.LambdaLR and all(map(_is_function, scheduler.lr_lambdas)):
        scheduler.last_epoch, steps = scheduler.last_epoch + steps - 1, 1  # its rate depends on the count alone
    with warnings.catch_warnings(action="ignore"):  # that no update came in between
        for _ in range(steps):
            scheduler.step()
        if isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts) and (share := saved["T_cur"] % 1):
            scheduler.step(scheduler.last_epoch + share)  # the script steps it by fractions of an epoch


def _merge(built: _Built, changed: Collection[str], factors: Mapping[int, float]) -> None:
    """The metrics that such a scheduler has seen are gone. What it has made of them stays, as a factor on the rate."""
    scheduler = built.live
    keys = {key for key in built.state if dotted((*built.path, key)) in changed}
    keys = keys | {"best"} if "mode" in keys else keys.difference(_PROGRESS)
    state = scheduler.state_dict() | {key: _copied(built.state[key]) for key in keys}
    options = _options(built.optimizer)
    for index, factor in factors.items():
        base = float(built.options[index]["lr"])
        rate = max(base * factor, min(state["min_lrs"][index], base))
        options[index]["lr"] = min(rate, state["max_lrs"][index]) if "max_lrs" in state else rate
    if keys or factors:
        scheduler.load_state_dict(state | internals.derived_state(built.state, keys, [each["lr"] for each in options]))
        _put(built.optimizer, options)


def _scheduled(optimizer: _Built, scheduler: _Built) -> dict[str, tuple[int, str]]:
    """The optimizer's settings that the scheduler has a say in, each with its group and option."""
    return {
        optimizer.key(index, option): (index, option)
        for index, options in enumerate(scheduler.options)
        for option in options
        if _is_scheduled(option, options)
    }


def _is_scheduled(option: str, group: Mapping[str, Any]) -> bool:
    is_cycled = option in ("momentum", "betas") and "max_momentum" in group
    return is_cycled or option in ("lr", "initial_lr", *_OF_A_SCHEDULER)


def _follows_a_metric(scheduler: Any) -> bool:
    is_greedy = schedulers.is_a(scheduler, "transformers", "GreedyLR")
    return is_greedy or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def _calls_a_function(scheduler: Any) -> bool:
    """A function is in no checkpoint, so only its results can show that it has changed."""
    if type(scheduler) in (lr_scheduler.LambdaLR, lr_scheduler.MultiplicativeLR):
        return any(map(_is_function, scheduler.lr_lambdas))
    inner = internals.inner_schedules(vars(scheduler))
    return _is_function(internals.scale_function(scheduler)) or any(map(_calls_a_function, inner))


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | functools.partial)


def _count(state: Mapping[str, Any]) -> int:
    """The steps that a scheduler has taken. A `ChainedScheduler` leaves the counting to those in it."""
    return int(state["last_epoch"]) if "last_epoch" in state else _count(internals.inner_schedules(state)[0])


def _options(optimizer: Any) -> Options:
    return [_copied({key: group[key] for key in group if key != "params"}) for group in nesting.groups(optimizer)]


def _put(optimizer: Any, options: Options) -> None:
    for group, wanted in zip(nesting.groups(optimizer), options, strict=False):
        for key in group.keys() - wanted.keys() - {"params"}:
            del group[key]
        for key, value in wanted.items():
            _assign(group, key, value)


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    """A rate that is a tensor stays the same tensor, which a compiled or captured step refers to."""
    if isinstance(live := group.get(key), torch.Tensor) and not live.dim() and key == "lr":
        live.detach().fill_(value)
    else:
        group[key] = _copied(value)


def _differs(one: Any, other: Any) -> bool:
    return isinstance(one, int | float) and one != other


def _copied(value: Any) -> Any:
    """Containers and tensors only: a scheduler's state may refer to any object of the script's."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        dict.update(twin := copy.copy(value), {key: _copied(item) for key, item in value.items()})
        return twin
    return [_copied(item) for item in value] if type(value) is list else value
