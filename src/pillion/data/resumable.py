"""Data that the script iterates itself, and that comes back to its place when it is tracked."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

from pillion import console
from pillion.data import passes
from pillion.data.inspect.hidden import DataState
from pillion.data.standalone import Host, SingleDataState
from pillion.errors import StateMismatch, UsageError
from pillion.frameworks import fields, generators
from pillion.frameworks.adapter import Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.generators import Slots, States
from pillion.state.tracked import Tracked
from pillion.store.forms import Either, Malformed, require

T = TypeVar("T")

_END: Any = object()
_PREFETCHES = 16
"""So many items of a one-shot iterator are taken to be fetched by set-up code, which a resume runs again."""


def resumable(data: Iterable[T], *, repeat: bool = False) -> "Resumable[T]":
    """Any data that `run.batches` takes, as an object that you iterate yourself and pass to `run.track`.

    It gives the same items and draws the same random numbers as `data`. With `repeat=True` it is an endless iterator,
    like `while True: yield from data`, and calls a sampler's `set_epoch` before each pass.

    A resumable has one place in its data, so `iter()` ends the pass before. For two passes at once, make two.
    """
    passes.require_iterable(data, "pillion.resumable")
    return (SizedResumable if hasattr(type(data), "__len__") else Resumable)(for_batches(data), repeat)


def for_batches(data: Any) -> Any:
    """What makes passes of its own has no use for a resumable's, and can seek in the data itself."""
    return data.data if isinstance(data, Resumable) and not data.is_endless_or_one_shot else data


class Resumable(Generic[T]):
    """Owns one place in the data: the number of passes begun, and the pass that is open.

    Its iterators only point here, so one that was made before a state was loaded goes on from that state.
    """

    FORM: ClassVar[dict[Any, Any]] = {
        "handed_out": int,
        "passes": int,
        "pass": Either(None, passes.Pass.FORM),
        "hidden": {str: object},
        "continuity": DataState.FORM["continuity"],
    }

    def __init__(self, data: Any, repeat: bool) -> None:
        self.data, self.repeat = data, repeat
        self.handed_out = 0
        """Items, over all passes."""
        self._is_one_shot = _is_its_own_iterator(data)
        self.is_endless_or_one_shot = repeat or self._is_one_shot
        self._host = Host(self)
        self._hidden = SingleDataState(self._host.not_exact)
        self._passes = self._iterators = 0
        self._pass: passes.Pass | None = None
        self._pass_number = 0
        """Of `_pass`, which is behind `_passes` while a loaded state waits."""
        self._waiting: dict[str, Any] | None = None
        """A state from inside a pass. Getting there may be a replay, and a resume loads up to three states."""
        self._promised: dict[str, Any] | None = None
        """What `track` has found, until a loop begins. Set-up code that fetches must get what it first got."""
        self._continues = self._was_loaded = False
        self._fetches = 0
        self._after_fetch: States | None = None
        """The generators as a one-shot iterator last left them."""

    def __iter__(self) -> Iterator[T]:
        """Begins a pass, as `iter(data)` does. But the first call after `load_state_dict` continues the loaded one."""
        if self.is_endless_or_one_shot:
            if self._is_one_shot and not self.repeat and not self._is_in_pass():
                self._begin_pass()
            return self
        if not self._continues:
            self._come_back()  # what a pass left early has prefetched still counts for persistent workers
            self._begin_pass()
        self._continues = False
        self._iterators += 1
        return _PassIterator(self, self._iterators)

    def __next__(self) -> T:
        self._promised, self._continues = None, False
        if self._waiting:
            self._come_back()
        item = self._fetch()
        if item is _END and (self.repeat or not self._passes):
            self._begin_pass()
            if (item := self._fetch()) is _END and self.repeat:
                raise UsageError(
                    f"pillion.resumable(repeat=True) got no item from pass {self._passes} over this "
                    f"{type(self.data).__name__}. Pass data that has items and can be iterated again, not a generator."
                )
        if item is _END:
            raise StopIteration
        self.handed_out += 1
        return item

    def __repr__(self) -> str:
        return f"<resumable {type(self.data).__name__}, after {console.plural(self.handed_out, 'item')}>"

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, as plain values and arrays. The global generators are not part of it."""
        return fields.copied(self.position())

    def position(self) -> dict[str, Any]:
        """`state_dict` without the copy, which later items leave as it is."""
        if loaded := self._promised or self._waiting:
            return loaded
        return {
            "handed_out": self.handed_out,
            "passes": self._passes,
            "pass": self._pass.position() if self._pass else None,
            "hidden": self._look().changed() if self._passes and not self._pass else {},
            "continuity": self._hidden.continuity.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next item is the one that followed when `state` was taken. No global generator is moved."""
        try:
            self.check(state)
        except Malformed as error:
            raise StateMismatch(f"This is not the state_dict of a pillion.resumable: {error}.") from None
        self.restore(fields.copied(state))
        self._continues = self._waiting is not None

    # What a run calls, through `ResumableAdapter`

    @classmethod
    def check(cls, state: Any) -> None:
        require(state, cls.FORM, "state")
        if state["pass"] is not None:
            passes.check_feed(state["pass"], "state", "pass")

    def belong_to(self, tracked: Tracked) -> None:
        self._host.tracked, self._host.things = tracked, tracked.things

    def join(self, tracked: Tracked) -> dict[str, Any]:
        """Returns the state to save. A promised one is marked, so that a resume does not take it for restored."""
        self.belong_to(tracked)
        return self.state_dict() | ({"promised": True} if self._promised else {})

    def promise(self, state: dict[str, Any]) -> None:
        self._promised, self._was_loaded = state, True

    def restore(self, state: dict[str, Any]) -> None:
        if self._can_only_go_on(state):
            self._after_fetch = self._after_fetch or generators.read(self._all_generators())
        else:
            self._end_pass()
        self._promised, self._continues, self._was_loaded = None, False, True
        self._waiting = state if state["pass"] else None
        self.handed_out, self._passes = state["handed_out"], state["passes"]
        self._hidden.continuity.load_state_dict(state["continuity"])
        if not self._waiting and (self._passes or self._hidden.slots):
            with generators.kept(self._host.loop_generators()):
                self._look().put(state["hidden"])

    def catch_up(self) -> None:
        """Before the first step. Later, coming back could undo the draws of other data that shares a generator."""
        if self._promised:
            self.restore(self._promised)
        self._come_back()

    def drop_pass(self) -> None:
        """Nothing more will be asked of it, so a resume need not come back to it."""
        if not self.is_endless_or_one_shot:
            self._end_pass()

    def leave(self) -> None:
        """The workers end with the run. If the script goes on iterating, the data comes back as after a resume."""
        try:
            if self._pass and not self._is_one_shot:
                self._waiting = self.state_dict()
                self._end_pass()
        finally:
            self._host.close()

    def next_for(self, iterator: int) -> T:
        if iterator != self._iterators:
            raise UsageError(
                "This iterator is of a pass that has been left: a resumable has one place in its data, and iter() has "
                "begun a new pass since. For two passes at once, make two resumables."
            )
        return next(self)

    def _is_in_pass(self) -> bool:
        return bool(self._pass or self._waiting)

    def _fetch(self) -> Any:
        if self._pass is None:
            return _END
        item = next(self._pass.items(), _END)
        if self._is_one_shot:
            self._fetches += 1
            self._after_fetch = generators.read(self._all_generators()) if self._fetches <= _PREFETCHES else None
        # A generator that has ended stays in its pass: the new one of a resumed script has to be brought to its end.
        if item is _END and not (self._is_one_shot and not inspect.isfunction(type(self.data).__iter__)):
            self._end_pass()
        return item

    def _begin_pass(self) -> None:
        self._end_pass()
        self._promised = None
        if self.repeat:
            passes.set_epoch(self.data, self._passes)
        self._pass = self._new_pass()
        self._passes = self._pass_number = self._passes + 1
        self._pass.items()

    def _end_pass(self) -> None:
        ending, self._pass = self._pass, None
        if ending:
            ending.close()

    def _new_pass(self) -> passes.Pass:
        is_quiet = self._was_loaded or self._host.tracked is None  # about what a resume will cost
        return passes.Pass(self.data, (0, 0), self._hidden, self._host, self._host, resumed=is_quiet)

    def _look(self) -> SingleDataState:
        """Making a pass finds the hidden state that the data has now, and fetches nothing."""
        self._new_pass()
        return self._hidden

    def _come_back(self) -> None:
        if (state := self._waiting) is None:
            return
        with generators.kept(self._host.loop_generators()):
            if self._pass:
                generators.write(self._all_generators(), self._after_fetch or {})
                problem = self._pass.skip_to(state["pass"])
            else:
                self._pass, self._pass_number = self._new_pass(), state["passes"]
                self._hidden.put({})  # set-up code may have moved it
                problem = self._pass.resume(state["pass"])
                self._pass.items()
            self._waiting, self._fetches = None, 0
            self._after_fetch = generators.read(self._all_generators()) if self._is_one_shot else None
        if problem:
            self._host.not_exact(problem)

    def _can_only_go_on(self, state: dict[str, Any]) -> bool:
        """Whether the way to `state` starts where the data is now, since the data cannot begin its pass again."""
        same_pass = self._pass is not None and state["pass"] is not None and state["passes"] == self._pass_number
        return same_pass and self._is_one_shot and fields.own_state(self.data) is None

    def _all_generators(self) -> Slots:
        return self._host.loop_generators() | self._hidden.slots


class SizedResumable(Resumable[T]):
    def __len__(self) -> int:
        return len(self.data)

    def __bool__(self) -> bool:
        return True  # a loader over a stream has `__len__`, and raises in it


class _PassIterator(Generic[T]):
    def __init__(self, owner: Resumable[T], number: int) -> None:
        self._owner, self._number = owner, number
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            item = self._owner.next_for(self._number)
        except StopIteration:
            self._has_ended = True
            raise
        except UsageError:
            if self._has_ended:
                raise StopIteration from None
            raise
        self._has_ended = False  # a state may have been loaded since
        return item


def _is_its_own_iterator(data: Any) -> bool:
    """False for an iterator whose `__iter__` does more than `return self`, as it then typically starts again."""
    if not isinstance(data, Iterator) or isinstance(data, Resumable):
        return isinstance(data, Resumable)
    method = type(data).__iter__
    return not inspect.isfunction(method) or method.__code__.co_code == _PassIterator.__iter__.__code__.co_code


class ResumableAdapter(Adapter):
    """All of its state is in the extras: it is of use only to a resume, and a fetch in set-up code is no edit."""

    kind = "resumable"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Resumable)

    def state(self, value: Resumable[Any], context: Context) -> Any:
        return None

    def with_extras(self, value: Resumable[Any], context: Context) -> tuple[Any, Any]:
        return None, value.join(context) if isinstance(context, Tracked) else value.state_dict()

    def epoch_start(self, value: Resumable[Any], context: Context) -> Any:
        return value.state_dict()

    def plan(self, saved: SavedObject, live: Resumable[Any], planner: Planner) -> Thunk:
        return self._plan(saved.extras, live, planner)

    def plan_epoch_start(self, saved: SavedObject, live: Resumable[Any], planner: Planner) -> Thunk:
        return self._plan(saved.state, live, planner)

    def start(self, value: Resumable[Any]) -> None:
        value.catch_up()

    def close(self, value: Resumable[Any]) -> None:
        value.leave()

    def _plan(self, saved: Any, live: Resumable[Any], planner: Planner) -> Thunk:
        try:
            saved = {key: item for key, item in saved.items() if key != "promised"} if type(saved) is dict else saved
            live.check(saved)
        except Malformed as error:
            raise planner.mismatch(f"has a malformed position ({error})") from None
        state = planner.plan_anew(saved, None)

        def restore() -> Any:
            (live.promise if planner.in_set_up else live.restore)(state())
            return live

        return restore


ADAPTER = ResumableAdapter()
