"""The state of Lightning's callbacks, data module and module, beyond the weights."""

import contextlib
from types import ModuleType
from typing import Any

from pillion.errors import Untrackable
from pillion.frameworks.adapter import Context, Planner, Thunk
from pillion.frameworks.reach import package_of
from pillion.frameworks.torch.attributes import is_constant
from pillion.integrations.trainers import holders
from pillion.integrations.trainers.parts import Piece, Values
from pillion.state.encode import encode
from pillion.state.tracked import Tracked


def pieces_of(library: ModuleType, trainer: Any, tracked: Tracked) -> dict[str, Piece]:
    """An object that has a `state_dict` or the checkpoint hooks is saved by those. Any other, by its attributes."""
    module, callbacks = trainer.lightning_module, dict(holders.by_class(trainer.callbacks))
    owners = callbacks | ({"datamodule": trainer.datamodule} if trainer.datamodule else {})
    if getattr(trainer.precision_plugin, "scaler", None) is None:
        owners["precision"] = trainer.precision_plugin
    stateful = {name: each for name, each in owners.items() if _overrides(each, "state_dict")}
    pieces: dict[str, Piece] = {name: Values.of(each) for name, each in stateful.items()}
    hooked = [each for each in (*callbacks.values(), module) if _overrides(each, "on_load_checkpoint")]
    if hooked:
        pieces["hooks"] = CheckpointHooks(library, trainer, hooked)
    at_first = {name: set(vars(each)) for name, each in stateful.items()}

    def attributes_of(name: str, owner: Any) -> dict[str, Any]:
        if name in stateful:  # a `state_dict` need not cover what only `on_train_end` reads, as a finished run does
            return {key: each for key, each in vars(owner).items() if key not in at_first[name] and is_constant(each)}
        return {} if owner in hooked or package_of(owner) == library.__name__.partition(".")[0] else vars(owner)

    def find() -> holders.Found:
        found = {name: (each, attributes_of(name, each)) for name, each in owners.items()}
        found["trainer"] = trainer, {name: each for name, each in vars(trainer).items() if is_constant(each)}
        # What the module's own hooks save may be made late, or be of any class.
        return found | ({"model": (module, {"hparams": module.hparams})} if module in hooked else {})

    def trained_by() -> dict[str, Any]:
        """A callback that has brought its own scheduler, as weight averaging does, saves it."""
        brought = {id(each) for owner in stateful.values() for each in vars(owner).values()}
        return {name: each for name, each in optimizers_of(trainer).items() if id(each) not in brought}

    return pieces | holders.pieces_of(module, find, tracked) | {"replaced": holders.Replacements(trained_by)}


def optimizers_of(trainer: Any) -> dict[str, Any]:
    """With the schedulers, by the names of their parts."""
    kinds = {"optimizer": trainer.optimizers, "scheduler": [each.scheduler for each in trainer.lr_scheduler_configs]}
    return {f"{name}{n + 1 if n else ''}": each for name, listed in kinds.items() for n, each in enumerate(listed)}


class Folders(Piece):
    """By default `ModelCheckpoint` gets a new folder at each start, and in a new folder it forgets its best models."""

    rewinds = False

    def __init__(self, callbacks: list[Any], run_id: str) -> None:
        self._callbacks, self._run_id = dict(holders.by_class(callbacks)), run_id

    def state(self, context: Context) -> Any:
        return {"run": self._run_id, "folders": {name: str(each.dirpath) for name, each in self._callbacks.items()}}

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        def restore() -> None:
            for name, folder in saved["folders"].items():
                if name in self._callbacks and saved["run"] == self._run_id:  # a fork must not prune its parent's
                    self._callbacks[name].dirpath = folder

        return restore


class CheckpointHooks(Piece):
    """What `on_save_checkpoint` adds to a checkpoint of Lightning's, or puts in the place of its entries."""

    rewinds = False

    def __init__(self, library: ModuleType, trainer: Any, owners: list[Any]) -> None:
        self._library, self._trainer, self._owners = library, trainer, owners

    def holds(self) -> list[Any]:
        return [each for owner in self._owners for each in (owner, *vars(owner).values())]

    def state(self, context: Context) -> Any:
        checkpoint = self._checkpoint()
        before, added = dict(checkpoint), {}
        for key, value in self._call("on_save_checkpoint", checkpoint).items():
            if key not in before or value is not before[key]:
                with contextlib.suppress(Untrackable):  # such as a config, which the load gets from the live object
                    encode(value, "checkpoint", context)
                    added[key] = value
        return added

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        added = planner.plan_anew(saved, self.state(planner.context), name)
        return lambda: self._call("on_load_checkpoint", self._call("on_save_checkpoint", self._checkpoint()) | added())

    def _checkpoint(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._library.__version__,
            "state_dict": trainer.lightning_module.state_dict(),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())},
            "optimizer_states": [each.state_dict() for each in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(trainer.lightning_module.hparams),
        }

    def _call(self, hook: str, checkpoint: dict[str, Any]) -> dict[str, Any]:
        module = self._trainer.lightning_module
        for each in self._owners:
            getattr(each, hook)(*(() if each is module else (self._trainer, module)), checkpoint)
        return checkpoint


def _overrides(value: Any, method: str) -> bool:
    """Lightning's base classes define each of them, to do nothing."""
    return sum(method in vars(kind) for kind in type(value).__mro__) > 1
