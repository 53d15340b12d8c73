"""The one schedule type: a number of steps, text such as "2 epochs" or "10 min", or a list of these."""

import datetime
import math
import numbers
import re
import time
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pillion.plugins.view import RunView

_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_LONGEST = 1e30  # seconds; a larger integer may not fit a float
_NUMBER = r"[0-9][0-9_]{0,17}(?:\.[0-9]{1,9})?"
_TERM = re.compile(rf"({_NUMBER})?\s*([a-z]*)")
_COMPOUND = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])")


def parse_duration(text: str) -> float:
    """Seconds in text such as "90 s", "1.5 h", "3h 50min" or, as SLURM writes it, "1-03:50:00"."""
    text = text.strip().lower()
    if clock := _CLOCK.fullmatch(text):
        text = "{}d {}h {}m {}s".format(*clock.groups("0"))
    terms = _COMPOUND.findall(text) if len(text) < 100 and not _COMPOUND.sub("", text) else []
    if not terms or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError('write a duration with its unit, such as "90 s", "10 min" or "3h 50min"')
    seconds = sum(float(number.replace("_", "")) * _SECONDS[unit] for number, unit in terms)
    if seconds <= 0:
        raise ValueError("a duration must be above zero")
    return seconds


def seconds_in(duration: str | float) -> float:
    return parse_duration(duration) if isinstance(duration, str) else duration


class Schedule:
    """Steps and epochs count from the run's start, so that a resume does not shift them."""

    def __init__(self, every: "int | str | list[int | str]") -> None:
        self.steps: list[int] = []
        self.epochs: list[int] = []
        self.seconds = math.inf
        self.since = time.monotonic()
        self._name = f"every {every}"
        for term in every if isinstance(every, list) else [every]:
            self._add(term)

    def due(self, run: RunView, *, alone: bool = False) -> bool:
        """To be asked at each boundary. It is true on all ranks at once, unless each may act `alone`."""
        if self.steps or self.epochs:
            step, epoch = run.previous
            for every in self.steps:
                if run.step // every > step // every:
                    return self._fire()
            for every in self.epochs:
                if run.epoch // every > epoch // every:
                    return self._fire()
        if self.seconds == math.inf:
            return False
        is_time = time.monotonic() - self.since >= self.seconds
        return bool(is_time if alone else run.agree(self._name, is_time)) and self._fire()

    def restart(self) -> None:
        """Count the time from now."""
        self.since = time.monotonic()

    def _fire(self) -> bool:
        self.restart()
        return True

    def _add(self, term: int | str) -> None:
        match = _TERM.fullmatch(str(term).strip().lower())
        if match and match[0] and match[2] in ("", "step", "steps", "epoch", "epochs"):
            count = float((match[1] or "1").replace("_", ""))
            if count < 1 or not count.is_integer():
                raise ValueError("steps and epochs are counted in whole numbers from 1")
            (self.epochs if match[2].startswith("epoch") else self.steps).append(int(count))
            return
        try:
            self.seconds = min(self.seconds, parse_duration(str(term)))
        except ValueError:
            raise ValueError(
                'write a number of steps, text such as "2 epochs" or "10 min", or a list of these'
            ) from None


def _terms(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if not value or any(isinstance(term, list | tuple) for term in value):
            raise ValueError("a list needs one or more plain entries")
        return [_terms(term) for term in value]
    if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__index__") or _is_whole(value)):
        raise ValueError('write a number of steps, or text such as "2 epochs" or "10 min"')
    return value if isinstance(value, str) else int(value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _checked(every: Any) -> Any:
    Schedule(every)
    return every


def _duration(value: Any) -> str | float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, str | datetime.time):  # TOML reads 03:50:00 as a time of day
        parse_duration(str(value))
        return str(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not value < _LONGEST or value <= 0:
        raise ValueError('write a number of seconds above zero, or text such as "10 min" or "3h 50min"')
    return float(value)


def _duration_or_slurm(value: Any) -> str | float:
    return "slurm" if isinstance(value, str) and value.strip().lower() == "slurm" else _duration(value)


Duration = Annotated[str | float, BeforeValidator(_duration)]
DurationOrSlurm = Annotated[str | float, BeforeValidator(_duration_or_slurm)]
Every = Annotated[int | str | list[int | str], BeforeValidator(_terms), AfterValidator(_checked)]
EveryOrAuto = Annotated[
    int | str | list[int | str],
    BeforeValidator(_terms),
    AfterValidator(lambda every: every if every == "auto" else _checked(every)),
]
