"""The loaders of a trainer. It reads them as it likes, and they come back to where it had got to."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

from pillion.data.resumable import Resumable, for_batches
from pillion.frameworks import fields, generators
from pillion.frameworks.adapter import Context, Planner, Thunk
from pillion.frameworks.generators import Slots
from pillion.frameworks.reach import reached_from
from pillion.integrations.trainers import holders, samples
from pillion.integrations.trainers.driver import Driver
from pillion.integrations.trainers.parts import Piece, TrainerPart
from pillion.state.tracked import Tracked
from pillion.store.forms import Malformed


class Reader:
    """Iterates one training loader through a resumable. It loads nothing until a resume has come to its position."""

    def __init__(self, loader: Any, tracked: Tracked, is_waiting: Callable[[], bool]) -> None:
        self.loader, self._is_waiting = loader, is_waiting
        self.place: Resumable[Any] = Resumable(for_batches(loader), repeat=False)
        self.place.belong_to(tracked)

    def __iter__(self) -> Self:
        if not self._is_waiting():
            iter(self.place)
        return self

    def __next__(self) -> Any:
        if self._is_waiting():
            raise StopIteration
        return next(self.place)

    def __len__(self) -> int:
        return len(self.loader)


class Late(Piece):
    """A piece whose saved state takes effect only as training begins, since a resume may load it three times."""

    rewinds = False

    def __init__(self) -> None:
        self.loaded: dict[str, Any] | None = None

    def state(self, context: Context) -> Any:
        return self.loaded or self.read()

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        try:
            self.check(saved)
        except (Malformed, LookupError, TypeError) as error:
            raise planner.mismatch(f"is malformed ({error})", name) from None
        state = planner.plan_anew(saved, None, name)
        return lambda: setattr(self, "loaded", state())

    def start(self) -> None:
        loaded, self.loaded = self.loaded, None
        if loaded:
            self.apply(loaded)

    def check(self, saved: Any) -> None:
        """Raises for a state that `apply` cannot take."""

    @abstractmethod
    def read(self) -> dict[str, Any]: ...

    @abstractmethod
    def apply(self, state: dict[str, Any]) -> None: ...


class TrainingData(Late):
    """Owns a reader for each training loader."""

    def __init__(self, tracked: Tracked, *, resumed: bool) -> None:
        super().__init__()
        self._tracked, self.is_waiting = tracked, resumed
        self.readers: list[Reader] = []

    def use(self, loaders: list[Any]) -> None:
        """A loader that the trainer has had before keeps its reader, and so its persistent workers."""
        before, self.readers = self.readers, []
        for loader in loaders:
            kept = next((each for each in before if each.loader is loader and each not in self.readers), None)
            self.readers.append(Reader(loader, self._tracked, lambda: self.is_waiting) if kept is None else kept)
        for each in before:
            if each not in self.readers:
                each.place.leave()

    def drop_passes(self) -> None:
        for each in self.readers:
            each.place.drop_pass()

    def holds(self) -> list[Any]:
        return [each.place for each in self.readers]

    def check(self, saved: Any) -> None:
        for each in saved["places"]:
            Resumable.check(each)
        if len(saved["places"]) != len(self.readers):
            raise LookupError(f"it has {len(saved['places'])} training loaders, and the script {len(self.readers)}")

    def read(self) -> dict[str, Any]:
        return {"places": [each.place.state_dict() for each in self.readers]}

    def start(self) -> None:
        self.is_waiting = False
        super().start()

    def apply(self, state: dict[str, Any]) -> None:
        for each, place in zip(self.readers, state["places"], strict=True):
            each.place.restore(place)
            each.place.catch_up()

    def close(self) -> None:
        for each in self.readers:
            each.place.leave()


class EvaluationData(Late):
    """The generators in the evaluation data, and its persistent workers, which draw a seed only when they start."""

    def __init__(self, tracked: Tracked, find: Callable[[], Any]) -> None:
        super().__init__()
        self._tracked, self._find = tracked, find
        self._held: list[Any] = []

    def slots(self) -> Slots:
        """The first call takes the workers over, so it comes before the first evaluation."""
        reached, hooks = reached_from(self._find()), self._tracked.hooks_of("torch")
        drivers = {path: hooks.loader(each) for path, each in reached.items() if fields.is_loader(each)}
        workers = {f"{path}:workers": each.workers for path, each in drivers.items() if each and each.persistent}
        owned = generators.among(reached)
        self._held = [*owned.values(), *(reached[path] for path in drivers)]
        return generators.slots_of(owned) | workers

    def holds(self) -> list[Any]:
        return list(self._held)

    def read(self) -> dict[str, Any]:
        return generators.read(self.slots())

    def apply(self, state: dict[str, Any]) -> None:
        generators.write(self.slots(), state)


def data_part(
    driver: Driver, trainer: Any, training: TrainingData, evaluation: EvaluationData, **more: Piece
) -> TrainerPart:
    def loaders() -> list[Any]:
        return [each.loader for each in training.readers]

    pieces = {
        "settings": holders.Changes(lambda: samples.settings_of(loaders())),
        "edits": samples.Edits(loaders, lambda: driver.cursor.in_epoch),
    }
    return TrainerPart(trainer, {"training": training, "evaluation": evaluation, **pieces, **more})
