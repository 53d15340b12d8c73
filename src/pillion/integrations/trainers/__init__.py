"""`run.fit`: finds the integration for a trainer. None is imported before the script has imported its library.

The run hands a `Fit` (`run/loop/fit.py`) to the trainer's folder here, whose `internals.py` wraps a few of the
trainer's methods while it trains. `Fit` makes the four calls of `Loop`, as for `run.batches` inside
`run.epochs`, with a boundary before the first fetch of each update. The trainer reads its own loaders, through
resumables (`loaders.py`). These and its other state are the `Piece`s of two tracked parts, `data` and `trainer`.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from pillion.errors import UsageError

LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_TRAINERS = {**{f"{each}.trainer.trainer": "lightning" for each in LIGHTNING}, "transformers.trainer": "transformers"}


def integration_for(trainer: Any) -> Callable[..., Any]:
    """A function of a `Driver`, the trainer and the arguments for it."""
    for kind in type(trainer).__mro__:
        if kind.__name__ == "Trainer" and kind.__module__ in _TRAINERS:
            return importlib.import_module(f"{__name__}.{_TRAINERS[kind.__module__]}.fit").fit
    what = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
    raise UsageError(
        f"run.fit takes a lightning.Trainer or a transformers.Trainer first, not {what}. With Accelerate or Fabric the "
        "loop is yours: use run.track and run.batches."
    )


def join_ranks() -> None:
    """Lightning's ranks would meet only inside `fit`, and a run needs them from its start."""
    if any(sys.modules.get(each) for each in LIGHTNING):
        importlib.import_module(f"{__name__}.lightning.ranks").join()
