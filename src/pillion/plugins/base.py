"""The plugin base class. Of the built-in plugins, only four use more than a user's can: see `docs/architecture.md`."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar, dataclass_transform

import pydantic

from pillion.errors import UsageError, did_you_mean
from pillion.events import Event
from pillion.frameworks import signatures
from pillion.plugins.view import Check, Numbers, RunView
from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention


class Plugin:
    """Override the hooks that you need, and declare options as fields under `@plugin("name")`."""

    name: ClassVar[str]
    """What `@plugin` was given. Its state is saved under this name."""
    order: ClassVar[int] = 0
    """Plugins are called from the lowest order up, and otherwise as they were listed."""

    def on_folder(self, path: Path, fresh: bool) -> None:
        """The main rank has locked the folder and not yet read it: the moment to fetch the run from elsewhere."""

    def on_start(self, run: RunView) -> None:
        """An attempt begins. Nothing is tracked or restored yet."""

    def tracked_parts(self, run: RunView) -> Mapping[str, Any]:
        """Things to track under their own names, such as an average. Asked before each outermost loop restores."""
        return {}

    def on_loop(self, run: RunView) -> None:
        """An outermost loop is about to train. All state, this plugin's too, has been restored."""

    def on_step_start(self, run: RunView) -> None:
        """The script is about to be handed a step, whose number will be `run.step + 1`."""

    def on_item(self, run: RunView, item: Any, waited: float) -> None:
        """`run.batches` is about to yield this item, which took so many seconds to fetch."""

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        """A tracked PyTorch optimizer is about to step, so its gradients are final."""

    def on_check(self, run: RunView, check: Check) -> str | None:
        """Return a reason to make `run.check` fail."""
        return None

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        """What was logged or scored between two boundaries."""

    def on_score(self, run: RunView, scores: Mapping[str, float]) -> None:
        """Called inside `run.score`, while the weights are still those that earned it."""

    def on_step(self, run: RunView) -> None:
        """A step is complete, even if by `break`. For bookkeeping."""

    def on_boundary(self, run: RunView) -> None:
        """The state is whole: after a step, after an epoch, or as a loop begins. For scheduled work."""

    def is_alarmed(self, run: RunView) -> bool:
        """Whether the last steps looked bad, so that the present state is no safe one to come back to."""
        return False

    def on_diverge(self, run: RunView, reason: str, since: int) -> bool:
        """Return True to recover from a divergence that began with the step `since`, in place of `Diverged`."""
        return False

    def on_rollback(self, run: RunView, state: dict[str, Any]) -> None:
        """The weights have gone back to a checkpoint, in which this plugin had `state`."""

    def checkpoint_labels(self, run: RunView, kind: str) -> Mapping[str, Any]:
        """Plain values for the manifest of a checkpoint that is being saved. `retain` sees them there."""
        return {}

    def on_saved(self, run: RunView, checkpoint: CheckpointInfo) -> None:
        """A checkpoint has become durable. Called at the first boundary after that."""

    def on_close(self, run: RunView) -> None:
        """The attempt ends, for whatever reason."""

    def retain(self, policy: Retention, checkpoints: Sequence[CheckpointInfo]) -> None:
        """Adjust what stays on disk. Runs on the writer's thread, so decide from the checkpoints alone."""

    def state_dict(self) -> dict[str, Any]:
        """Saved with each checkpoint. It may hold whatever `run.track` takes."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Not called if that was empty, or if the plugin is new to the run."""


def retention_of(plugins: Iterable[Plugin], checkpoints: Sequence[SavedCheckpoint]) -> Retention:
    policy, shown = Retention(), tuple(map(CheckpointInfo, checkpoints))
    for each in plugins:
        each.retain(policy, shown)
    return policy


class Sink(Plugin):
    """Gets the journal's events on a thread of its own. However slow it is, training does not wait for it."""

    def write(self, events: Sequence[Event]) -> None:
        """If this raises, the run warns once and offers the same events again later."""

    def flush(self) -> None:
        """Called on the same thread after the last events."""

    def extra_time(self) -> float:
        """Seconds for which the end of the run waits for this sink, beyond the 10 that each has."""
        return 0.0


P = TypeVar("P", bound=Plugin)

REGISTRY: dict[str, type[Plugin]] = {}

# Building a validator takes a millisecond, so it waits until the plugin is first made.
_CONFIG = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True, defer_build=True)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def plugin(name: str) -> Callable[[type[P]], type[P]]:
    """Make a class's fields its validated, keyword-only options, and `name` its name in plugin files."""

    def register(kind: type[P]) -> type[P]:
        if not (isinstance(kind, type) and issubclass(kind, Plugin)):
            raise UsageError(f"@plugin({name!r}) goes on a subclass of pillion.Plugin.")
        for option in signatures.annotations(kind):
            if option == "name" or callable(getattr(Sink if issubclass(kind, Sink) else Plugin, option, None)):
                raise UsageError(f"{kind.__name__} has an option {option!r}, a name that plugins use. Rename it.")
        kind.name = name
        built: Any = pydantic.dataclasses.dataclass(kind, kw_only=True, eq=False, config=_CONFIG)
        built.__init__ = _explaining(built, built.__init__)
        REGISTRY[name] = built
        return built

    if not isinstance(name, str):
        raise UsageError('@plugin takes the plugin\'s name: @pillion.plugin("my_plugin").')
    return register


def _explaining(kind: Any, init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def checked(self: Any, *args: Any, **options: Any) -> None:
        known = [field.name for field in dataclasses.fields(self)]
        if len(args) > sum(not field.kw_only for field in dataclasses.fields(self)):
            raise UsageError(f"{type(self).__name__} takes its options by keyword: {', '.join(known)}.")
        try:
            init(self, *args, **options)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(_problem(each, known) for each in error.errors())
            raise UsageError(f"{type(self).__name__}: {' '.join(problems)}") from None
        finally:
            kind.__init__ = checked  # building the validator, at the first call, has put pydantic's own back
        for option, value in options.items():  # pydantic would read True as 1
            if isinstance(value, bool) and type(getattr(self, option, None)) in (int, float):
                raise UsageError(f"{type(self).__name__}: {option}={value}: write a number.")

    return checked


def _problem(error: Any, known: list[str]) -> str:
    option = str(error["loc"][0]) if error["loc"] else ""
    if error["type"] == "unexpected_keyword_argument":
        return f"there is no option {option!r}." + (did_you_mean(option, known) or f" It has: {', '.join(known)}.")
    if error["type"] == "missing":
        return f"{option} is required."
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{option}={reprlib.repr(error['input'])}: {message}." if option else f"{message}."
