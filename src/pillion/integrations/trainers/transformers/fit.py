"""What `run.fit` refuses of a transformers Trainer, what it tracks, and the call of `train`."""

import functools
import inspect
import sys
import types
from typing import Any

from pillion import console
from pillion.errors import Unsupported, UsageError
from pillion.frameworks.reach import names_in, package_of
from pillion.frameworks.selection import trainable
from pillion.frameworks.torch.attributes import is_constant
from pillion.integrations.trainers import holders
from pillion.integrations.trainers.driver import Driver, Patches
from pillion.integrations.trainers.parts import Piece, Values
from pillion.integrations.trainers.transformers import internals


def fit(driver: Driver, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    internals.check(sys.modules["transformers"], trainer)
    _refuse_what_cannot_be_exact(driver, trainer)
    call = inspect.signature(_base_class().train).bind_partial(trainer, *args)
    kwargs = dict(list(call.arguments.items())[1:]) | kwargs
    if (checkpoint := kwargs.pop("resume_from_checkpoint", None)) and not driver.resumed:
        raise UsageError(
            f"The trainer would resume by itself (resume_from_checkpoint={checkpoint!r}), which is not exact, and the "
            "run has no resume point. Leave that out: the run resumes by itself. To begin with a checkpoint's weights, "
            "load them with from_pretrained."
        )
    if checkpoint:
        console.say("the run has a resume point, so resume_from_checkpoint is not loaded")
    with Patches() as patches:
        internals.Loops(driver, trainer, lambda: _things(driver, trainer)).attach(patches)
        result = trainer.train(**kwargs)
    best = trainer.state.best_global_step if trainer.args.load_best_model_at_end else None
    if best not in (None, trainer.state.global_step) and trainer.args.should_log:
        console.say(f"the trainer has gone back to step {best}. The run ends on its last step; KeepBest keeps the best")
    return result


def _refuse_what_cannot_be_exact(driver: Driver, trainer: Any) -> None:
    args = trainer.args
    for applies, what in (
        (trainer.is_deepspeed_enabled, "DeepSpeed: it keeps moments where only it can put them back. Use FSDP or DDP"),
        (args.auto_find_batch_size, "auto_find_batch_size: it begins anew after an error. Set the batch size"),
        (args.device.type == "xla", "XLA: pillion cannot save the state of a TPU's generator"),
    ):
        if applies:
            raise Unsupported(f"run.fit cannot resume a trainer with {what}.")
    if args.world_size != driver.ranks:
        raise UsageError(
            f"The trainer has {console.plural(args.world_size, 'rank')}, and the run was started with {driver.ranks}. "
            "Build the TrainingArguments before pillion.Run, since they join the ranks."
        )


def _things(driver: Driver, trainer: Any) -> tuple[dict[str, Any], dict[str, Piece]]:
    """The parts to track, and further pieces for the part `trainer`. The optimizer has been built by now."""
    model = trainer.model
    things = {
        "model": trainable(model) if hasattr(model, "peft_config") else model,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "accelerator": trainer.accelerator,
    }
    exportable = sys.modules["transformers.trainer_callback"].ExportableState
    listed = trainer.callback_handler.callbacks
    callbacks = {
        name: each
        for name, each in holders.by_class(listed)
        if isinstance(each, exportable) or package_of(each) != "transformers"
    }
    stateful = {name: each for name, each in callbacks.items() if hasattr(each, "load_state_dict")}
    pieces: dict[str, Piece] = {name: Values.of(each) for name, each in stateful.items()}

    def find() -> holders.Found:
        added = {name: each for name, each in vars(trainer).items() if name not in _names_of_the_base_class()}
        found = {name: (each, vars(each)) for name, each in callbacks.items() if name not in stateful}
        # A callback may turn any of these settings as training goes.
        settings = {"args": trainer.args, "config": getattr(model, "config", None)}
        for name, owner in settings.items():
            if hasattr(owner, "__dict__"):
                found[name] = owner, {key: each for key, each in vars(owner).items() if is_constant(each)}
        return found | {"trainer": (trainer, added)}

    replaced = holders.Replacements(lambda: {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler})
    return things, pieces | holders.pieces_of(model, find, driver.tracked) | {"replaced": replaced}


def _base_class() -> Any:
    return sys.modules["transformers.trainer"].Trainer


@functools.cache
def _names_of_the_base_class() -> frozenset[str]:
    """Any other attribute of a trainer is a subclass's."""
    methods = (inspect.unwrap(each) for each in vars(_base_class()).values() if isinstance(each, types.FunctionType))
    return frozenset(name for each in methods for name in names_in(each.__code__))
