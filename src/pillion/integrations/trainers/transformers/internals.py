"""All that pillion uses of the Trainer's private names. No callback comes before a fetch, or can enter an epoch."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from pillion.data.inspect.survey import length_of
from pillion.frameworks import generators
from pillion.integrations.trainers.driver import Driver, Patches, require
from pillion.integrations.trainers.loaders import EvaluationData, TrainingData, data_part
from pillion.integrations.trainers.parts import TrainerPart, Values

_OF_THE_TRAINER = """
    _init_training_state _load_rng_state _get_grad_norm get_resumed_dataloader _finalize_training(start_time)
    _run_epoch(epoch,train_dataloader,num_update_steps_per_epoch,resume_from_checkpoint,epochs_trained)
    _run_epoch(steps_trained_in_current_epoch)
"""
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
"""Of a `TrainerState`, whose other fields are the script's settings."""
_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")


def check(library: ModuleType, trainer: Any) -> None:
    require(library, library.Trainer, _OF_THE_TRAINER)


class Loops:
    """Puts the run's calls into the loops of one `train`."""

    def __init__(self, driver: Driver, trainer: Any, things: Callable[[], tuple[dict[str, Any], Any]]) -> None:
        self._driver, self._trainer, self._things = driver, trainer, things
        self._data = TrainingData(driver.tracked, resumed=driver.resumed)
        self._updates_done = driver.cursor.batch if driver.cursor.in_epoch else 0
        """Of the epoch that a resume enters."""
        self._updates: int | None = None
        self._has_begun = self._is_evaluating = False
        self._loss = self._norm = None
        self._began_at, self._seconds_before = time.time(), 0.0

    def attach(self, patches: Patches) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        patches.wrap(trainer, "_init_training_state", self._first_epoch)
        patches.wrap(handler, "on_train_begin", self._track)
        patches.wrap(handler, "on_epoch_begin", self._begin_epoch)
        patches.wrap(trainer, "_run_epoch", self._run_epoch)
        patches.wrap(trainer, "training_step", self._train)
        patches.wrap(trainer, "_get_grad_norm", self._measure)
        patches.wrap(handler, "on_pre_optimizer_step", self._before_update)
        patches.wrap(handler, "on_step_end", self._end_step)
        patches.wrap(handler, "on_log", self._log)
        patches.wrap(trainer, "evaluate", self._evaluate)
        patches.wrap(trainer, "_finalize_training", self._end)
        if self._driver.resumed:
            patches.put(trainer.args, "eval_on_start", False)

    # Set-up

    def _first_epoch(self, make_state: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int]:
        make_state(*args, **kwargs)
        return self._driver.cursor.epoch, 0

    def _track(self, on_train_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The callbacks first see the weights that the script built."""
        control, trainer, driver = on_train_begin(*args, **kwargs), self._trainer, self._driver
        self._began_at = time.time()
        self._data.use([trainer.callback_handler.train_dataloader])
        evaluation = EvaluationData(driver.tracked, self._evaluation_data)
        own = {
            "progress": Values(self._read_progress, self._load_progress),
            "history": Values(self._read_history, self._load_history, rewinds=False),
        }
        things, pieces = self._things()
        driver.track(
            **things,
            data=data_part(self._driver, trainer, self._data, evaluation),
            trainer=TrainerPart(trainer, own | pieces),
        )
        return control

    def _evaluation_data(self) -> Any:
        """The trainer builds its loaders anew for each evaluation, unless their workers persist."""
        trainer, data = self._trainer, self._trainer.eval_dataset
        if data is None or not trainer.args.dataloader_persistent_workers:
            return [data]
        with generators.kept():
            return [trainer.get_eval_dataloader(name) for name in (data if isinstance(data, dict) else [None])]

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._driver.begin(steps=self._trainer.state.max_steps, epochs=None)

    # Training

    def _begin_epoch(self, on_epoch_begin: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._data.drop_passes()
        self._begin()
        if self._driver.begin_epoch():
            return on_epoch_begin(args, state, control)
        control.should_training_stop = True
        return control

    def _run_epoch(self, run_epoch: Callable[..., None], **given: Any) -> None:
        if self._driver.is_over:
            return
        trainer, loader = self._trainer, given["train_dataloader"]
        done, self._updates_done = self._updates_done, 0
        self._data.use([loader])
        self._updates = given["num_update_steps_per_epoch"] if length_of(loader) else None
        given["train_dataloader"] = _Loader(loader, self._batches)
        with Patches() as patches:
            if done:  # the Trainer's own way into an epoch, with the data and the generators left to the run
                batches = done * trainer.args.gradient_accumulation_steps
                given |= {"resume_from_checkpoint": "", "steps_trained_in_current_epoch": batches}
                patches.put(trainer, "get_resumed_dataloader", lambda loader, _: loader)
                patches.put(trainer, "_load_rng_state", lambda _: None)
                if trainer.args.ignore_data_skip:
                    patches.put(trainer.args, "ignore_data_skip", False)
            run_epoch(**given)

    def _batches(self) -> Iterator[Any]:
        fetch = iter(self._data.readers[0]).__next__

        def batch(_: int) -> Any:
            try:
                return self._driver.fetch(fetch, self._updates)
            finally:
                self._trainer.control.should_training_stop |= self._driver.is_over

        return map(batch, itertools.count())

    def _train(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        return loss

    def _measure(self, get_grad_norm: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._norm = get_grad_norm(*args, **kwargs)
        return self._norm

    def _before_update(self, on_pre_optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss, norm, self._loss, self._norm = self._loss, self._norm, None, None
        passes = self._driver.check(loss, None, norm)
        control = on_pre_optimizer_step(*args, **kwargs)
        self._driver.tracked.hooks_of("torch").drop_update(self._trainer.optimizer, not passes)
        return control

    def _end_step(self, on_step_end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = on_step_end(*args, **kwargs)
        self._driver.end_step()
        return control

    def _log(self, on_log: Callable[..., Any], args: Any, state: Any, control: Any, logs: Any, **more: Any) -> Any:
        if not self._is_evaluating:
            self._driver.log(_numbers(logs))
        return on_log(args, state, control, logs, **more)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It scores what is returned, since a subclass may log on one rank only, and a score needs all."""
        is_nested, self._is_evaluating = self._is_evaluating, True
        try:
            metrics = evaluate(*args, **kwargs)
        finally:
            self._is_evaluating = is_nested
        if not is_nested:
            self._driver.score(_numbers(metrics or {}))
        return metrics

    def _end(self, finalize: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        state = self._trainer.state
        self._begin()
        is_cut_short = self._driver.cursor.batch != self._updates and state.global_step >= state.max_steps
        if not is_cut_short:
            self._data.drop_passes()
        self._driver.end(is_cut_short=is_cut_short)
        return finalize(trial, samples, start_time - self._seconds_before)  # its speeds are of all steps

    # State

    def _read_progress(self) -> dict[str, Any]:
        trainer = self._trainer
        return {name: getattr(trainer.state if name in _PROGRESS else trainer, name) for name in _PROGRESS + _TOTALS}

    def _load_progress(self, saved: dict[str, Any]) -> None:
        for name in _PROGRESS + _TOTALS:
            setattr(self._trainer.state if name in _PROGRESS else self._trainer, name, saved[name])

    def _read_history(self) -> dict[str, Any]:
        logs = json.dumps(self._trainer.state.log_history, default=lambda each: getattr(each, "tolist", each.__str__)())
        return {"logs": logs.encode(), "seconds": self._seconds_before + time.time() - self._began_at}

    def _load_history(self, saved: dict[str, Any]) -> None:
        self._trainer.state.log_history, self._seconds_before = json.loads(saved["logs"]), saved["seconds"]


class _Loader:
    """The trainer's loader, with the run's iterator."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


def _numbers(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The run has its own count of epochs, and leaves the rest to the trainer's loggers."""
    numbers = {name: each for name, each in logs.items() if hasattr(each, "__float__") and name != "epoch"}
    return {name: each for name, each in numbers.items() if not getattr(each, "shape", ())}
