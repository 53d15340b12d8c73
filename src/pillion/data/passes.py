"""One pass over the data. Picks the cheapest exact way to come back to a position in it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any, Protocol

from pillion import console
from pillion.data.feeds.base import Feed
from pillion.data.feeds.indexed import IndexedFeed, is_indexable
from pillion.data.feeds.replay import ReplayFeed
from pillion.data.feeds.seek import SeekFeed
from pillion.data.inspect import survey
from pillion.data.inspect.continuity import Outline
from pillion.data.inspect.hidden import DataState
from pillion.errors import UsageError
from pillion.frameworks import generators
from pillion.frameworks.fields import digest
from pillion.frameworks.generators import Slots, States
from pillion.frameworks.reach import package_of

_END = object()


class Host(Protocol):
    """What a pass needs from its run."""

    tracked: Any
    cursor: Any
    auditor: Any
    carried: DataState
    resumed: bool

    def warn(self, message: str) -> None: ...

    def tell_once(self, message: str, tell: Callable[[str], None]) -> None: ...


def require_iterable(data: Any) -> None:
    if not (isinstance(data, Iterable) or hasattr(type(data), "__getitem__")):
        hint = " Call the function to get one." if callable(data) else " For a number of steps, use run.steps(n)."
        raise UsageError(f"run.batches takes a loader or another iterable, not a {type(data).__name__}.{hint}")


def set_epoch(data: Any, epoch: int) -> None:
    for sampler in _samplers_of(data):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def _samplers_of(data: Any) -> list[Any]:
    batch_sampler = getattr(data, "batch_sampler", None)
    found = (batch_sampler, getattr(data, "sampler", None), getattr(batch_sampler, "sampler", None))
    return list({id(each): each for each in found if each is not None}.values())


def _report(host: Host, reason: str) -> None:
    host.auditor.data_differs = True
    host.warn(f"The resume is not exact: {reason}")


class Pass:
    def __init__(self, data: Any, host: Host) -> None:
        self._host, self._continuity = host, host.carried.continuity
        self._continuity.report = functools.partial(_report, host)
        self._key = len(host.cursor.phases), host.cursor.passes
        self._survey = found = survey.Survey(data, host.tracked)
        self._items: Iterator[Any] | None = None
        self._opening: States = {}
        self._arrived: States | None = None
        """The hidden state just after a resume, until the first item is asked for."""
        hidden = found.hidden()
        self.length, self._outline = self._measure(data, {path: each.slot for path, each in hidden.items()})
        label = f"{type(data).__name__}[{self._outline.size}]"
        self._slots, self._built = host.carried.meet(hidden, label, self._key[0])
        self._feed = self._choose_feed(data)
        self.method = self._feed.method
        if found.caveat:
            host.tell_once(f"A resume cannot be exact: {found.caveat}.", host.warn)

    @property
    def started(self) -> bool:
        return self._items is not None

    def items(self) -> Iterator[Any]:
        if self._items is None:
            problem, before = self._compare(inside=False)
            if problem:
                self._continuity.mistake(problem)
            self._opening = generators.read(self._slots)
            self._go_on(self._feed.start(), before)
        elif self._arrived is not None:
            # Restoring a stream that is also tracked has loaded a state into it once more.
            generators.write(self._fields(), self._arrived)
            self._arrived = None
        assert self._items is not None
        return self._items

    def position(self) -> dict[str, Any]:
        current = generators.read(self._slots)
        # What has never changed is the script's own setting, and stays so if the script is edited.
        moved = [
            path for path, built in self._built.items() if not built == digest(current[path]) == self._opened(path)
        ]
        moved += self._survey.generators.keys() - moved
        replayed = self._slots.keys() - self._survey.generators.keys() if self.method == "replay" else ()
        self._outline.workers_matter |= self._workers_have_drawn()
        return {
            "method": self.method,
            "outline": asdict(self._outline),
            "opening": {path: self._opening.get(path) for path in self._slots if path in moved},
            "current": {path: current[path] for path in self._slots if path in moved and path not in replayed},
            "feed": self._feed.position(),
        }

    def resume(self, position: dict[str, Any]) -> str | None:
        """Returns the reason why the resume is not exact, if there is one."""
        if position["method"] != self.method:
            return "the script now passes another kind of data to run.batches, so this pass starts from its beginning."
        self._compare(inside=True)
        saved = {path: state for path, state in position["opening"].items() if path in self._slots}
        self._opening = generators.read(self._slots) | saved
        self._rewind()
        items, problem = self._feed.resume(position["feed"], self._rewind)
        before = Outline(**position["outline"])
        self._go_on(items, before)
        if position["current"]:
            unmoved = generators.read(self._fields())  # which loading an own state may set
            generators.write(self._slots, position["current"])
            generators.write(self._slots, unmoved | position["current"])
        self._arrived = generators.read(self._fields())
        other_workers = self._outline.change_of_workers(before) if before.workers_matter else None
        late = survey.LATE_GENERATOR if self._continuity.first_doubt() == survey.LATE_GENERATOR else None
        return self._outline.change_from(before) or other_workers or problem or late

    def close(self) -> None:
        for driver in self._survey.drivers.values():
            driver.stop()
            driver.in_pass = False
        self._outline.workers_matter |= self._workers_have_drawn()
        self._items, self._outline.is_open = None, False

    def _choose_feed(self, data: Any) -> Feed:
        found = self._survey
        loader = driver if (driver := found.drivers.get("")) and driver.is_direct else None
        owned = {path: self._slots[path] for path in found.generators}
        watched = generators.global_slots(devices=True) | generators.slots_of(self._host.tracked.generators())
        if loader and loader.sampler is not None:
            if all(package_of(each) in ("torch", "torchdata") for each in _samplers_of(data)):
                watched = {"torch": watched["torch"]}  # the others are slow to read, and these do not draw from them
                owned = {path: slot for path, slot in owned.items() if not path.startswith(".dataset.")}
            return SeekFeed(loader, watched | owned, self._fields())
        if is_indexable(data):
            return IndexedFeed(data)
        # The state of a wrapper around a loader knows nothing of that loader's workers.
        has_workers = any(each.num_workers for each in found.loaders.values())
        return ReplayFeed(data, watched | owned, loader, trust_state=loader is not None or not has_workers)

    def _measure(self, data: Any, slots: Slots) -> tuple[int | None, Outline]:
        """A sampler may count its batches by drawing them, which the plain loop would not have made it do."""
        if is_indexable(data):
            length = survey.length_of(data)
            return length, self._survey.outline(length)
        slots = slots | generators.global_slots()
        before = generators.read(slots)
        driver = self._survey.drivers.get("")
        # Asking a loader for the length of a stream makes it warn when the stream turns out longer.
        length = None if driver and driver.sampler is None else survey.length_of(data)
        outline = self._survey.outline(length)
        generators.write(slots, {path: old for path, old in before.items() if digest(old) != digest(slots[path].get())})
        return length, outline

    def _compare(self, *, inside: bool) -> tuple[str | None, Outline | None]:
        """With the last pass in this place. If an earlier attempt made it, returns any problem and its outline."""
        continuity, found, outline = self._continuity, self._survey, self._outline
        before = continuity.follow(self._key, outline, inside=inside)
        for doubt in found.doubts(continuity.memory.setdefault(self._key, [])):
            continuity.doubt(doubt)
        if before is None:
            return None, None
        steady = self._host.carried.is_old(found.source, self._key[0]) if before.steady is None else before.steady
        change = outline.change_from(before) if steady and not found.is_tracked(found.source) else None
        other_workers = outline.change_of_workers(before) if before.workers_matter else None
        return change or other_workers or continuity.first_doubt(), before

    def _go_on(self, items: Iterator[Any], before: Outline | None) -> None:
        for driver in self._survey.drivers.values():
            driver.in_pass = True
        unreported = self._outline.change_of_workers(before) if before and not before.workers_matter else None
        self._items = items if self.method == "index" else self._watching(items, unreported)

    def _watching(self, items: Iterator[Any], other_workers: str | None) -> Iterator[Any]:
        """Some things show only once an item has been loaded."""
        looked = False
        while (item := [next(items, _END)])[0] is not _END:
            if not looked:
                looked = True
                self._after_first_item()
            if other_workers and self._workers_have_drawn():
                self._continuity.mistake(other_workers)
            yield item.pop()

    def _after_first_item(self) -> None:
        if isinstance(self._feed, ReplayFeed) and not self._host.resumed and not self._feed.keeps_state:
            message = "this data cannot seek, so a resume will replay the current pass up to its position"
            self._host.tell_once(message, console.say)
        if self.method == "seek" and not self._outline.workers and self._survey.has_new_generator():
            self._continuity.doubt(survey.LATE_GENERATOR)

    def _rewind(self) -> None:
        generators.write(self._slots, self._opening)

    def _opened(self, path: str) -> str:
        return digest(self._opening.get(path))

    def _fields(self) -> Slots:
        return {path: slot for path, slot in self._slots.items() if path in self._survey.fields}

    def _workers_have_drawn(self) -> bool:
        return any(driver.has_drawn for driver in self._survey.drivers.values())
