"""What pillion needs from a framework. A new framework implements these and adds a line to `registry.py`."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pillion.frameworks import binning
from pillion.frameworks.adapter import (
    MISSING,
    Adapter,
    ArraySpec,
    Path,
    SavedArray,
)
from pillion.group import Channel
from pillion.store import dtypes
from pillion.store.dtypes import Bytes
from pillion.store.pending import Pending
from pillion.store.staging import Pin

CPU = "the CPU"


class Slot(NamedTuple):
    """Hidden state, typically a random generator's, as plain data that compares with `==`."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    stamp: Callable[[], Any] | None = None
    """Where `get` is slow: something quick to read that changes whenever the state does."""
    unpack: Callable[[Any], Any] | None = None
    """Makes the state out of a stamp, where that is possible."""


class Loader(Protocol):
    """A framework's data loader, driven so that its workers' generators can be saved."""

    workers: Slot
    persistent: bool
    is_direct: bool
    """Whether `start` yields what iterating the loader would. If not, a subclass builds on the batches."""
    in_pass: bool
    """Set while `run.batches` reads from it, when nothing else may move its workers."""
    has_drawn: bool
    """Whether its workers have used a generator, or changed a variable."""
    lost: set[str]
    """The variables in its workers that later batches build on, and that cannot be saved."""

    @property
    def loader(self) -> Any:
        """The script's own."""

    @property
    def sampler(self) -> Any:
        """Yields the indices of each batch. None for a stream."""

    @property
    def bookmark(self) -> Slot | None:
        """The position of a stream whose workers report their own state. `start` continues from one that was set."""

    @property
    def deal(self) -> tuple[int, int] | None:
        """If its sampler deals one order out to the ranks in turn: their number, and the batch size on each."""

    def rest(self, seen: int) -> Iterator[Any]:
        """Of such a loader, in place of `sampler`, once all ranks together have seen that many samples."""

    def start(self, indices: Callable[[], Iterator[Any]] | None = None, done: int | None = None) -> Iterator[Any]:
        """Begin a pass. With `done`, continue one after that many batches, and draw from no generator."""

    def diverted(self, batches: Callable[[], Iterator[Any] | None]) -> AbstractContextManager[None]:
        """In the block, iterating the loader yields from `batches()`, unless that returns None."""

    def stop(self) -> None:
        """End the pass, finished or not."""


class Shard(NamedTuple):
    offset: tuple[int, ...]
    array: Any


class Gradient(NamedTuple):
    name: str
    array: Any
    """None where a parameter that should have a gradient has none."""
    scale: float | Pending = 1.0
    """The loss scale that it still carries."""


class FrameworkHooks:
    """What a framework attaches to one run's tracked objects, such as hooks on optimizers, and takes off at the end."""

    before_update: Callable[[str, Any], None] | None = None
    """To be called with a tracked optimizer's name and the optimizer, just before it steps."""

    def watch(self, objects: Mapping[Path, Any]) -> None:
        """Called with all tracked objects that have an adapter, whenever they change."""

    def start(self) -> None:
        """A loop is about to take its first step."""

    def reducers(self) -> dict[str, Any]:
        """The state of what averages tracked gradients over the ranks, which none of the script's objects shows."""
        return {}

    def load_reducers(self, saved: Mapping[str, Any] | None, restore_again: Callable[[], object]) -> None:
        """After the tracked objects are restored. None is from a checkpoint that was written without them."""

    def device_array(self) -> Any:
        """A tracked array on the device that this rank trains on, if that is not the host."""
        return None

    def hidden_generators(self) -> dict[str, str]:
        """The names of those that training draws from and no checkpoint can hold, each with the warning to give."""
        return {}

    def reseeder(self) -> Callable[[], None] | None:
        """What seeds those from the global generators. Under `deterministic`, it is called at every boundary."""
        return None

    def updates(self) -> dict[str, Any]:
        """Real updates by each tracked optimizer. Only the differences between two readings mean something.

        A count that only a device knows is an array there, and a new one after each step of its optimizer. It is
        None where the updates cannot be seen.
        """
        return {}

    def loss_scale(self) -> float | Pending | None:
        """Not None while a loss scaler is tracked, under which overflowing gradients are routine."""
        return None

    def loader(self, data: Any) -> Loader | None:
        return None

    def gradients(self, of: Any) -> list[Gradient] | None:
        """Those of the tracked optimizers when `of` is None. None when `of` is not this framework's business."""
        return None

    def skip_update(self, of: Any) -> None:
        """`run.check` is about to return False."""

    def end_step(self) -> None:
        """Called at least after each step with a skipped update."""

    def expect_worker_deaths(self) -> None:
        """A signal has arrived, and may have hit loader workers too."""

    def close(self) -> None:
        pass


class Framework(ABC):
    name: ClassVar[str]
    adapters: Sequence[Adapter] = ()
    mutable: ClassVar[bool] = True
    """Whether arrays are restored in place, and so whether sharing one matters."""

    @abstractmethod
    def is_array(self, value: Any) -> bool: ...

    def is_plain_array(self, array: Any) -> bool:
        """False for an array with more to it than its bytes, which an adapter then handles."""
        return True

    @abstractmethod
    def describe(self, array: Any) -> ArraySpec:
        """Raises `Untrackable`, with the reason alone, for an array that cannot be saved."""

    def describe_all(self, values: Sequence[Any]) -> list[ArraySpec] | None:
        """Faster than one by one, if all are plain arrays of the usual sort. Otherwise None."""
        return None

    @abstractmethod
    def identity(self, array: Any) -> Hashable:
        """Equal for arrays that are the same view of the same memory."""

    def address(self, array: Any, spec: ArraySpec) -> int:
        """Of the array's bytes, if they lie in host memory in C order and are quick to find. Otherwise 0."""
        return 0

    @abstractmethod
    def to_numpy(self, array: Any) -> NDArray[Any]:
        """Possibly a view: use it at once and drop it."""

    def bytes_of(self, array: Any) -> Bytes:
        """In C order. Possibly a view, too."""
        return dtypes.as_bytes(self.to_numpy(array))

    def checksums(self, array: Any) -> Any:
        """A small array, made on the device, that changes with any bit of this one. In host memory: the array."""
        return array

    def extremes(self, array: Any) -> Any:
        """Likewise, a few elements that hold a NaN, or else an infinity, if the array does."""
        return array

    @abstractmethod
    def build(self, saved: SavedArray, like: Any = MISSING) -> Any:
        """A new array, placed where `like` is."""

    def clone(self, array: Any) -> Any:
        """A copy on the same device."""
        return copy.deepcopy(array)

    def overwrite(self, saved: SavedArray, live: Any) -> Any:
        """Restore into an array of the same shape and dtype, in place if possible."""
        return self.build(saved, live)

    def copy_out(self, arrays: Sequence[Any], targets: Sequence[Bytes]) -> None:
        """Copy each array's bytes, in C order."""
        for array, target in zip(arrays, targets, strict=True):
            source = self.to_numpy(array)
            np.copyto(target.view(source.dtype).reshape(source.shape), source)

    def hold(self, arrays: Sequence[Any]) -> list[Bytes] | None:
        """The arrays' bytes, if nothing that the script does can change them. A save then copies them later."""
        return None

    def fit_in_spare(self, arrays: Sequence[Any]) -> list[int]:
        """The indices of those whose devices have memory to spare for a copy, beyond all that the script has needed."""
        return []

    def copy_through_spare(self, arrays: Sequence[Any], starts: Sequence[int], memory: Bytes) -> list[Pending]:
        """Copy the arrays within their devices, and send those copies to their starts in `memory` without a wait.

        The script may then change the arrays. The bytes are there once all the results have been read. Raises
        MemoryError, with nothing on its way, if the copies cannot be made after all.
        """
        raise MemoryError

    def crowding(self, arrays: Mapping[str, Any]) -> list[str]:
        """The names of those that the script has donated, if a device would have been short of memory otherwise."""
        return []

    def free(self, array: Any) -> bool:
        """Ends it as a donation would. False if it was gone already."""
        return False

    def channel(self) -> Channel | None:
        """Set once the script has joined other processes."""
        return None

    def shards(self, array: Any, turn: int | None = None) -> list[Shard] | None:
        """This rank's pieces of an array that spans processes, and None for any other array.

        With `turn`, a piece that several ranks hold is listed by only one of them, which varies with the turn.
        """
        return None

    def writers(self, array: Any, turn: int) -> Collection[int]:
        """The ranks that list this rank's pieces at that turn."""
        return ()

    def spans_ranks(self, array: Any) -> bool:
        """Whether other ranks hold the rest of it, or of the array that it is a shard of."""
        return self.shards(array) is not None

    def assemble(self, array: Any) -> Any:
        """An array that may span processes, whole on each. Every rank has to call it."""
        return array

    def pin(self, arrays: Sequence[Any]) -> Pin | None:
        """How to page-lock staging memory, if these arrays are on a device that profits from it."""
        return None

    def numbers_at_hand(self, values: Collection[Any]) -> list[Any] | None:
        """The quick way to `number`: Python's scalars, or None unless each value is one element in host memory."""
        return None

    def number(self, array: Any) -> float | Pending:
        """The value of a one-element array, without waiting for a device."""
        return float(self.to_numpy(array).reshape(()))

    def sample(self, array: Any, count: int) -> bytes | Callable[[], bytes]:
        """About `count` elements spread over the array; deferred where reading would wait for a device."""
        values = self.to_numpy(array)
        return values.flat[:: spread(values.size, count)].tobytes()

    def norms(self, arrays: Sequence[Any], order: float) -> NDArray[np.float64]:
        """Each array's norm, which is finite whenever all of it is. All ranks that an array spans call this."""
        return np.array([careful_norm(self.to_numpy(array), order) for array in arrays], np.float64)

    def norms_later(self, arrays: Sequence[Any], order: float) -> NDArray[np.float64] | Pending:
        """`norms`, without waiting for a device where that is possible."""
        return self.norms(arrays, order)

    def histogram(self, array: Any, bins: int) -> dict[str, Any] | Pending:
        """As `binning.histogram` makes it, and likewise without a wait."""
        return binning.histogram(self.to_numpy(array), bins)

    def generator(self, value: Any) -> Slot | None:
        """The state of `value`, if it is one of this framework's random generators."""
        return None

    def global_generators(self, *, devices: bool) -> dict[str, Slot]:
        """Keyed by names that start with the framework's."""
        return {}

    def is_global_generator(self, value: Any) -> bool:
        return False

    def set_global_generator(self, name: str, state: Any) -> None:
        self.global_generators(devices=True)[name].set(state)

    def setting(self, path: Path, array: Any) -> float | None:
        """The value of an array that is a hyperparameter by its place in a tree."""
        return None

    def hooks(self) -> FrameworkHooks:
        return FrameworkHooks()

    def devices(self) -> dict[str, Any]:
        """For the record of an attempt's environment. Must not initialise a device."""
        return {}

    def device_kind(self, array: Any) -> str:
        """The model of the device that it is on, such as "NVIDIA H100"."""
        return CPU

    def killed_worker(self, error: BaseException) -> bool:
        """Whether the error only reports a loader worker's death."""
        return False


def spread(size: int, count: int) -> int:
    """A stride that visits about `count` of `size` elements. Odd, so that it does not stay in one image column."""
    return (size // count) | 1


def careful_norm(values: NDArray[Any], order: float) -> float:
    """Scaled by the largest magnitude, so that finite values cannot overflow."""
    magnitudes = np.abs(values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)).reshape(-1)
    largest = float(magnitudes.max(initial=0.0))
    if not 0 < largest < math.inf:
        return largest
    return largest * float(np.linalg.norm(magnitudes / largest, order))
