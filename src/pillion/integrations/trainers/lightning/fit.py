"""What `run.fit` refuses of a Lightning trainer, what it tracks, and the call of `fit`."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pillion import console
from pillion.errors import Paused, Unsupported, UsageError
from pillion.integrations.trainers import LIGHTNING
from pillion.integrations.trainers.driver import Driver, Patches
from pillion.integrations.trainers.lightning import internals, ranks
from pillion.integrations.trainers.lightning.callbacks import Folders, optimizers_of, pieces_of

_NOT_EXACT = {
    "DeepSpeedStrategy": "DeepSpeed keeps master weights and moments where only it can put them back. Use FSDP or DDP",
    "XLAAccelerator": "pillion cannot save the state of a TPU's generator",
    "ModelPruning": "it changes the module's structure, which a resume cannot build again. Prune before run.fit",
    "LearningRateFinder": "it trains and goes back by itself. Run it first, with a Tuner and a trainer of its own",
    "BatchSizeFinder": "it trains and goes back by itself. Run it first, with a Tuner and a trainer of its own",
}


def fit(driver: Driver, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    library = next(each for name in LIGHTNING if (each := sys.modules.get(name)) and isinstance(trainer, each.Trainer))
    internals.check(library, trainer)
    _refuse_what_cannot_be_exact(driver, trainer)
    call = inspect.signature(trainer.fit).bind(*args, **kwargs)
    if driver.resumed and call.arguments.get("ckpt_path") is not None:
        console.say("the run has a resume point, so ckpt_path is not loaded")
        call.arguments["ckpt_path"] = None
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if getattr(cluster, "auto_requeue", False) and trainer.is_global_zero:
        console.say("a signal pauses the run, and Lightning does not requeue the job: see SLURM in pillion's manual")
    without_folder: list[Any] = []

    def set_up_environment(set_up: Callable[[], None]) -> None:
        """The module has added its own callbacks by now, and none of them has been set up."""
        without_folder.extend(each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None)
        set_up()

    with Patches() as patches:
        things = functools.partial(_things, library, driver, trainer, without_folder)
        internals.Loops(library, driver, trainer, things).attach(patches)
        patches.wrap(trainer.strategy, "setup_environment", set_up_environment)
        patches.wrap(trainer.strategy, "setup", _set_up_unless_resuming)
        try:
            return trainer.fit(*call.args, **call.kwargs)
        except Paused:
            if ranks.was_started_by_rank_0(trainer):  # for any other status, that would kill itself before its time
                raise Paused(0) from None
            raise


def _refuse_what_cannot_be_exact(driver: Driver, trainer: Any) -> None:
    for each in (trainer.strategy, trainer.accelerator, *trainer.callbacks):
        if name := next((kind.__name__ for kind in type(each).__mro__ if kind.__name__ in _NOT_EXACT), None):
            raise Unsupported(f"run.fit cannot resume a trainer with {name}: {_NOT_EXACT[name]}.")
    if not ranks.runs_the_script(trainer.strategy):
        raise Unsupported(
            "run.fit cannot follow ranks that Lightning spawns or forks inside fit, as under ddp_spawn and "
            'ddp_notebook. Use strategy="ddp" in a script.'
        )
    if trainer.world_size != driver.ranks:
        raise UsageError(
            f"The trainer has {console.plural(trainer.world_size, 'rank')}, and the run was started with "
            f"{driver.ranks}. Build the trainer before pillion.Run, which then starts the ranks."
        )
    if trainer.global_step and not driver.resumed:
        raise UsageError(
            f"This trainer has taken {console.plural(trainer.global_step, 'step')} already, and the run none. "
            "Give run.fit a new trainer."
        )


def _set_up_unless_resuming(set_up: Callable[[Any], None], trainer: Any) -> None:
    """Only once `fit` has begun is it known whether a name such as "last" stands for a file."""
    if trainer.ckpt_path:
        raise UsageError(
            f"The trainer would resume from {trainer.ckpt_path}, which is not exact, and the run has no resume point. "
            "Leave out ckpt_path: the run resumes by itself. To begin with those weights, load them into the module."
        )
    set_up(trainer)


def _things(
    library: ModuleType, driver: Driver, trainer: Any, without_folder: list[Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parts to track, and further pieces for the part `trainer`. The optimizers have been built by now."""
    is_sharded = any(kind.__name__ == "FSDPStrategy" for kind in type(trainer.strategy).__mro__)
    things = {"model": trainer.strategy.model if is_sharded else trainer.lightning_module, **optimizers_of(trainer)}
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        things["scaler"] = scaler
    return things, {"folders": Folders(without_folder, driver.run_id), **pieces_of(library, trainer, driver.tracked)}
