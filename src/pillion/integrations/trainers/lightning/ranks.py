"""Starts and joins the ranks of a Lightning trainer that has been built, ahead of its `fit`."""

import gc
import sys
from typing import Any

from pillion.frameworks import generators
from pillion.frameworks.torch.parallel import has_joined
from pillion.integrations.trainers import LIGHTNING


def join() -> None:
    """`fit` repeats both calls, and finds nothing left to do."""
    if not has_joined() and (trainer := _waiting_trainer()):
        with generators.kept():  # Lightning seeds them again
            trainer.strategy.launcher.launch(trainer.strategy.setup_environment, trainer=trainer)


def runs_the_script(strategy: Any) -> bool:
    """Whether each rank runs the script from its top, and so makes the `Run`. Under `ddp_spawn` they do not."""
    return strategy.launcher is None or type(strategy.launcher).__name__ == "_SubprocessScriptLauncher"


def was_started_by_rank_0(trainer: Any) -> bool:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return type(environment).__name__ == "LightningEnvironment" and trainer.local_rank > 0


def _waiting_trainer() -> Any:
    kinds = tuple(kind for name in LIGHTNING if (kind := getattr(sys.modules.get(name), "Trainer", None)))
    for each in gc.get_objects():
        if issubclass(type(each), kinds) and "state" in vars(each) and each.state.status == "initializing":
            is_plain = runs_the_script(each.strategy) and "DeepSpeed" not in type(each.strategy).__name__
            if each.world_size > 1 and each.strategy.launcher and is_plain:
                return each
    return None
