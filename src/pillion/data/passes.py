"""One pass over the data. Picks the cheapest exact way to come back to a position in it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict
from typing import Any, ClassVar, Protocol

from pillion.data.feeds import FEEDS
from pillion.data.feeds.base import Feed, Source
from pillion.data.feeds.indexed import is_indexable
from pillion.data.feeds.prepared import PreparedFeed
from pillion.data.feeds.replay import ReplayFeed
from pillion.data.feeds.seek import samplers_of
from pillion.data.feeds.trainer import TrainerFeed
from pillion.data.feeds.wrapped import WrappedFeed
from pillion.data.inspect import survey
from pillion.data.inspect.continuity import OUTLINE, Outline
from pillion.data.inspect.hidden import DataState
from pillion.errors import StorageError, UsageError
from pillion.frameworks import generators
from pillion.frameworks.fields import digest
from pillion.frameworks.generators import Slots, States
from pillion.store import manifest
from pillion.store.forms import require

_END = object()
_OF_FORMAT_1 = ("index", "seek", "replay")


class Notices(Protocol):
    """How a pass speaks to the user."""

    def warn_once(self, message: str) -> None: ...

    def say_once(self, message: str) -> None: ...


def require_iterable(data: Any, taker: str = "run.batches") -> None:
    if not (isinstance(data, Iterable) or hasattr(type(data), "__getitem__")):
        hint = " Call the function to get one." if callable(data) else " For a number of steps, use run.steps(n)."
        raise UsageError(f"{taker} takes a loader or another iterable, not a {type(data).__name__}.{hint}")


def set_epoch(data: Any, epoch: int) -> None:
    for sampler in samplers_of(data):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def check_feed(position: dict[str, Any], *path: str) -> None:
    """For a saved position that has `Pass.FORM`."""
    if (feed := next((each for each in FEEDS if each.method == position["method"]), None)) is None:
        raise StorageError(
            f"The run's position in its data was saved by the method {position['method'][:60]!r}, which this pillion "
            "lacks. Upgrade it. Nothing was moved."
        )
    require(position["feed"], feed.form, *path, "feed")


class Pass:
    """Owns the feed of one pass, and saves and restores the data's hidden state around it.

    `place` is the phase and the number of the pass within its epoch.
    """

    FORM: ClassVar[dict[str, Any]] = {
        "method": str,
        "outline": OUTLINE,
        "opening": {str: object},
        "current": {str: object},
        "feed": dict,
    }

    def __init__(
        self, data: Any, place: tuple[int, int], state: DataState, tracked: survey.Tracked, notices: Notices, *,
        resumed: bool,
    ) -> None:  # fmt: skip
        self._key, self._state, self._notices, self._resumed = place, state, notices, resumed
        self._continuity = state.continuity
        self._survey = found = survey.Survey(data, tracked)
        self._items: Iterator[Any] | None = None
        self._opening: States = {}
        self._arrived: States | None = None
        """The hidden state just after a resume, until the first item is asked for."""
        hidden = found.hidden()
        self.length, self._outline = self._measure(data, {path: each.slot for path, each in hidden.items()})
        label = f"{type(data).__name__}[{self._outline.size}]"
        self._slots, self._built = state.meet(hidden, label, self._key[0])
        found.pipelines.catch_up()
        self._source = self._describe(data, tracked)
        self._use(next(feed for kind in FEEDS if (feed := kind.of(self._source))))
        if found.caveat:
            notices.warn_once(f"A resume cannot be exact: {found.caveat}.")

    @property
    def started(self) -> bool:
        return self._items is not None

    @property
    def reached(self) -> Collection[Any]:
        """The data, and the objects that it can get at."""
        return self._survey.reached.values()

    @property
    def left(self) -> int | None:
        return self._feed.left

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
        self._report_losses()
        current = generators.read(self._slots)
        # What has never changed is the script's own setting, and stays so if the script is edited.
        moved = [
            path for path, built in self._built.items() if not built == digest(current[path]) == self._opened(path)
        ]
        moved += self._survey.generators.keys() - moved
        replayed = self._slots.keys() - self._survey.generators.keys() if self._feed.replays else ()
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
            # An earlier release may have had only a slower way for this data, and the pass is finished in that way.
            is_older = isinstance(self._feed, PreparedFeed | WrappedFeed) and position["method"] == ReplayFeed.method
            if not is_older:
                return (
                    "the script now passes another kind of data to run.batches, so this pass starts from its beginning."
                )
            self._use(ReplayFeed(self._source))
        self._compare(inside=True)
        saved = {path: state for path, state in position["opening"].items() if path in self._slots}
        self._opening = generators.read(self._slots) | saved
        self._rewind()
        self._survey.pipelines.catch_up()
        items, problem = self._feed.resume(position["feed"], self._rewind)
        before = Outline(**position["outline"])
        self._go_on(items, before)
        if position["current"]:
            unmoved = generators.read(self._fields())  # which loading an own state may set
            generators.write(self._slots, position["current"])
            generators.write(self._slots, unmoved | position["current"])
        self._arrived = generators.read(self._fields())
        other_workers = self._outline.change_of_workers(before) if before.workers_matter else None
        doubt = self._continuity.first_doubt()
        late = doubt if doubt in (survey.LATE_GENERATOR, survey.LATE_IN_COLLATOR) else None
        if problem and self._feed.left is not None and self._outline.has_samples_of(before):
            return problem
        return self._outline.change_from(before) or other_workers or problem or late

    def skip_to(self, position: dict[str, Any]) -> str | None:
        """`resume` for an iterator that has given items already, and cannot give them again."""
        assert isinstance(self._feed, ReplayFeed)
        problem = self._feed.skip_to(position["feed"])
        self._opening |= position["opening"]
        generators.write(self._slots, position["current"])
        return problem

    def close(self) -> None:
        for driver in self._survey.drivers.values():
            driver.stop()
            driver.in_pass = False
        self._outline.workers_matter |= self._workers_have_drawn()
        if self.started:
            self._survey.pipelines.count_pass(self._feed.fetched if isinstance(self._feed, ReplayFeed) else None)
        self._items, self._outline.is_open = None, False

    def _use(self, feed: Feed) -> None:
        self._feed, self.method, self.skips_for_free = feed, feed.method, feed.skips_for_free
        self.features = [] if self.method in _OF_FORMAT_1 else [manifest.FEED + self.method]

    def _describe(self, data: Any, tracked: survey.Tracked) -> Source:
        found = self._survey
        return Source(
            data,
            loader=driver if (driver := found.drivers.get("")) and driver.is_direct else None,
            has_workers=any(each.num_workers for each in found.loaders.values()),
            shared=generators.of_loop(tracked.generators()),
            owned={path: self._slots[path] for path in found.generators},
            fields=self._fields(),
            carried={path: self._slots[path] for path in found.carried},
            inner=next(iter(found.drivers.items()), None) if len(found.loaders) == 1 else None,
        )

    def _report_losses(self) -> None:
        """A replay builds up again what its own pass has added."""
        for name in sorted(self._survey.lost(in_this_pass=not self._feed.replays)):
            self._notices.warn_once(f"A resume cannot be exact: {survey.LOST.format(name)}")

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
        if before is None or isinstance(self._feed, TrainerFeed):  # the passes of its loaders make their own comparison
            return None, None
        steady = self._state.is_old(found.source, self._key[0]) if before.steady is None else before.steady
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
        self._report_losses()

    def _after_first_item(self) -> None:
        self._report_losses()
        if not self._resumed and not self._feed.keeps_state:
            self._notices.say_once("this data cannot seek, so a resume will replay the current pass up to its position")
        seeks = self.method in ("seek", "prepared") and not self._feed.replays
        if seeks and not self._outline.workers and (reason := self._survey.late_generator()):
            self._continuity.doubt(reason)

    def _rewind(self) -> None:
        generators.write(self._slots, self._opening)

    def _opened(self, path: str) -> str:
        return digest(self._opening.get(path))

    def _fields(self) -> Slots:
        return {path: slot for path, slot in self._slots.items() if path in self._survey.fields}

    def _workers_have_drawn(self) -> bool:
        return any(driver.has_drawn for driver in self._survey.drivers.values())
