"""The state of Lightning's callbacks, data module and module, beyond the weights."""

import contextlib
from types import ModuleType
from typing import Any

from pillion.errors import Untrackable
from pillion.frameworks.base import Context, Planner, Thunk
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
    plain = {
        name: each
        for name, each in owners.items()
        if name not in stateful and each not in hooked and package_of(each) != package_of(library.Callback())
    }

    def find() -> holders.Found:
        # A module's own plain attributes are saved with it.
        roots = {"module": (module, {})} if module in hooked else {"module": (module, vars(module))}
        found = holders.with_helpers(roots | {name: (each, vars(each)) for name, each in plain.items()})
        settings = {name: each for name, each in vars(trainer).items() if is_constant(each)}
        return found | {"trainer": (trainer, settings)}

    at_first = {name: set(vars(each)) for name, each in stateful.items()}

    def find_plain() -> holders.Found:
        # A `state_dict` need not cover what only `on_train_end` reads, and a finished run calls that again.
        gained = {
            name: (each, {key: value for key, value in vars(each).items() if key not in at_first[name]})
            for name, each in stateful.items()
        }
        return gained | {path: each for path, each in find().items() if path != "module"}

    return pieces | {"attributes": holders.Changes(find_plain), "held": holders.Held(find, tracked)}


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
