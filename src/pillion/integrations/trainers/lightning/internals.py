"""All that pillion uses of Lightning's private names. No public hook comes before a fetch, or can skip an update."""

import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pillion.errors import Unsupported, UsageError
from pillion.frameworks import generators
from pillion.frameworks.versions import needed_to
from pillion.integrations.trainers.driver import Driver, Patches, require
from pillion.integrations.trainers.loaders import EvaluationData, TrainingData, data_part
from pillion.integrations.trainers.parts import TrainerPart, Values
from pillion.state.tracked import Tracked

_OF_THE_TRAINER = """
    _signal_connector.register_signal_handlers precision_plugin._after_closure(model,optimizer)
    _logger_connector.update_train_step_metrics _logger_connector.update_train_epoch_metrics
    _logger_connector.log_eval_end_metrics(metrics) _logger_connector._callback_metrics
    _logger_connector._logged_metrics _logger_connector._progress_bar_metrics _logger_connector._first_loop_iter
    _logger_connector._current_fx fit_loop.setup_data fit_loop.on_advance_start fit_loop.on_run_end
    fit_loop._combined_loader fit_loop.epoch_progress.increment_by fit_loop.epoch_loop._results
    fit_loop.epoch_loop._num_ready_batches_reached fit_loop.epoch_loop.val_loop.setup_data
    fit_loop.epoch_loop.val_loop._combined_loader
"""
_OF_THE_LIBRARY = """
    loops.fit_loop._select_data_fetcher loops.fetchers._DataFetcher loops.fetchers._PrefetchDataFetcher
    utilities.combined_loader.CombinedLoader._state_dicts
    trainer.connectors.logger_connector.result._ResultMetric(metadata,is_tensor)
    trainer.connectors.logger_connector.result._Metadata(fx,name,metric_attribute,_sync)
    trainer.connectors.logger_connector.result._Sync(fn,_should,rank_zero_only)
"""
_CONNECTOR_STATE = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_TOTALS = ("value", "cumulated_batch_size", "has_reset", "_update_count", "_forward_cache")


def check(library: ModuleType, trainer: Any) -> None:
    require(library, trainer, _OF_THE_TRAINER)
    require(library, library, _OF_THE_LIBRARY)


class Loops:
    """Puts the run's calls into the loops of one `fit`."""

    def __init__(
        self, library: ModuleType, driver: Driver, trainer: Any, things: Callable[[], tuple[dict[str, Any], Any]]
    ) -> None:
        self._library, self._driver, self._trainer, self._things = library, driver, trainer, things
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._connector, self._val_loop = trainer._logger_connector, self._epoch_loop.val_loop
        self._data = Fetching(driver.tracked, resumed=driver.resumed)
        self._validation = EvaluationData(driver.tracked, lambda: trainer.val_dataloaders)
        self._builds: dict[str, Any] = {}
        """For training and validation: the epoch and the state in which training last had the loaders built."""
        self._has_begun = False
        self._loss: Any = None
        self._updates = (0, 0)

    def attach(self, patches: Patches) -> None:
        trainer, connector = self._trainer, self._connector
        patches.put(trainer._signal_connector, "register_signal_handlers", lambda: None)  # signals are the run's
        patches.wrap(importlib.import_module(type(self._fit_loop).__module__), "_select_data_fetcher", self._fetcher)
        patches.wrap(self._fit_loop, "setup_data", self._set_up_training_data)
        patches.wrap(self._val_loop, "setup_data", self._set_up_validation_data)
        patches.wrap(self._fit_loop, "run", self._run)
        patches.wrap(self._fit_loop, "on_advance_start", self._begin_epoch)
        patches.wrap(trainer.precision_plugin, "pre_backward", self._before_backward)
        patches.wrap(trainer.precision_plugin, "_after_closure", self._before_update)
        patches.wrap(connector, "update_train_step_metrics", self._end_batch)
        patches.wrap(connector, "log_eval_end_metrics", self._end_validation)
        patches.wrap(connector, "update_train_epoch_metrics", self._end_epoch)
        patches.wrap(self._fit_loop, "on_run_end", self._end)

    # Set-up

    def _fetcher(self, select: Callable[..., Any], *args: Any) -> Any:
        fetchers, data, fetch = self._library.loops.fetchers, self._data, self._fetch
        if type(select(*args)) is not fetchers._PrefetchDataFetcher:
            raise Unsupported(
                "run.fit cannot tell where an update begins if training_step takes `dataloader_iter`. Let it take a "
                "batch, or write the loop yourself, with Fabric."
            )

        class Reading(fetchers._DataFetcher):  # type: ignore[name-defined,misc]
            def __iter__(self) -> Any:
                return data.open(self, super().__iter__, super().__next__)

            def __next__(self) -> Any:
                return data.read_batch()

        class Fetcher(fetchers._PrefetchDataFetcher, Reading):  # type: ignore[name-defined,misc]
            def __next__(self) -> Any:
                return fetch(super().__next__)

        return Fetcher()

    def _set_up_training_data(self, set_up: Callable[[], None]) -> None:
        self._build("training", self._fit_loop, set_up)
        if self._data.readers and "opened" not in self._builds:
            # `iter` has drawn from them, except in a resume, and `on_train_start` is still to come.
            self._builds["opened"] = generators.global_states()
            builds = Values(lambda: self._builds, self._builds.update, rewinds=False)
            self._driver.track(data=data_part(self._driver, self._trainer, self._data, self._validation, builds=builds))
            generators.set_global_states(self._builds["opened"])

    def _set_up_validation_data(self, set_up: Callable[[], None]) -> None:
        self._build("validation", self._val_loop, set_up)
        self._validation.slots()

    def _build(self, name: str, loop: Any, set_up: Callable[[], None]) -> None:
        before, trainer = loop._combined_loader, self._trainer
        may_build = self._has_begun and (before is None or trainer.reload_dataloaders_every_n_epochs)
        state = self._driver.tracked.rewind_point(("trainer", "data")) if may_build else None
        set_up()
        if state and loop._combined_loader is not before:
            self._builds[name] = trainer.current_epoch, state

    def _begin(self) -> None:
        """All hooks up to `on_train_start` have run, on the weights that the script built."""
        trainer, driver = self._trainer, self._driver
        things, pieces = self._things()
        own = {
            "progress": Values(self._epoch_loop.state_dict, self._load_progress),
            "metrics": Values(self._read_metrics, self._load_metrics),
        }
        self._set_epoch(driver.cursor.epoch)
        driver.track(**things, trainer=TrainerPart(trainer, own | pieces))
        if driver.resumed:
            self._build_again()
        self._has_begun = True
        steps, epochs = trainer.max_steps, trainer.max_epochs
        driver.begin(steps=None if steps == -1 else steps, epochs=None if epochs == -1 else epochs)
        self._set_epoch(driver.cursor.epoch + (driver.is_over and driver.cursor.in_epoch))

    def _build_again(self) -> None:
        """Gets the loaders that the checkpoint had, unless the head that is about to run builds the next ones."""
        trainer, now = self._trainer, self._driver.cursor.epoch
        for name, loop in (("training", self._fit_loop), ("validation", self._val_loop)):
            epoch, state = self._builds.get(name, (0, None))
            is_due = name == "training" and not 0 < now - epoch < trainer.reload_dataloaders_every_n_epochs
            if state and not is_due:
                with generators.kept():
                    self._set_epoch(epoch)
                    self._driver.tracked.rewind(state)
                    loop._combined_loader, trainer.validating = None, name == "validation"
                    loop.setup_data()
                    trainer.training = True
        self._set_epoch(now)

    def _set_epoch(self, epoch: int) -> None:
        self._fit_loop.epoch_progress.reset()
        self._fit_loop.epoch_progress.increment_by(epoch)

    # Training

    def _run(self, run: Callable[[], None]) -> None:
        run()
        if self._driver.resumed and not self._has_begun:
            raise UsageError(
                "The trainer found nothing to train on, so the run's weights were not restored. Give it the budget "
                "and the data that it had, or get the weights with pillion.load_weights."
            )

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        if self._has_begun:
            self._data.drop_passes()
        else:
            self._begin()
        if not self._driver.begin_epoch():
            raise StopIteration  # which ends the loop over the epochs
        begin()

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        trainer, driver = self._trainer, self._driver
        batches, is_first = trainer.num_training_batches, not driver.in_step
        try:
            return driver.fetch(fetch, None if batches == math.inf else -(-batches // trainer.accumulate_grad_batches))
        finally:
            trainer.should_stop |= driver.is_over
            if is_first:
                self._updates, self._loss = self._count_updates(), None

    def _count_updates(self) -> tuple[int, int]:
        """Lightning does not count those of an optimizer that a module steps past its wrapper."""
        is_manual = not self._trainer.lightning_module.automatic_optimization
        return self._trainer.global_step, self._driver.updates() if is_manual else 0

    def _before_backward(self, prepare: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        if loss.numel() == 1:
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        return prepare(loss, *args, **kwargs)

    def _before_update(self, hooks_and_clipping: Callable[..., None], model: Any, optimizer: Any) -> None:
        loss, self._loss = self._loss, None
        passes = self._driver.check(loss, optimizer if len(self._trainer.optimizers) > 1 else None)
        hooks_and_clipping(model, optimizer)
        self._driver.tracked.hooks_of("torch").drop_update(optimizer, not passes)

    def _end_batch(self, tell_loggers: Callable[[], None]) -> None:
        tell_loggers()
        if self._count_updates() != self._updates or not self._trainer.optimizers:
            self._driver.log(self._connector.metrics["log"])
            self._driver.end_step()

    def _end_validation(self, tell_loggers: Callable[..., None], metrics: dict[str, Any]) -> None:
        tell_loggers(metrics)
        if not self._trainer.sanity_checking:
            self._driver.score(metrics)

    def _end_epoch(self, tell_loggers: Callable[[], None]) -> None:
        self._driver.log(self._connector.metrics["log"])
        tell_loggers()

    def _end(self, end: Callable[[], None]) -> None:
        trainer, is_cut_short = self._trainer, not self._epoch_loop._num_ready_batches_reached()
        if self._has_begun:
            if not (is_cut_short and trainer.global_step == trainer.max_steps):
                self._data.drop_passes()
            stopped, trainer.should_stop = trainer.should_stop, False  # or a larger budget could not go on
            self._driver.end(is_cut_short=is_cut_short)
            trainer.should_stop = stopped
        end()

    # State

    def _load_progress(self, state: dict[str, Any]) -> None:
        self._epoch_loop.load_state_dict(state)
        self._epoch_loop.restarting = False  # Lightning's own way back would skip hooks and count steps anew

    def _read_metrics(self) -> dict[str, Any]:
        """With the running totals of `self.log(..., on_epoch=True)`, which Lightning's checkpoints leave out."""
        totals = {}
        for key, each in self._epoch_loop._results.items():
            settings, sync = vars(each.meta) | {"reduce_fx": each.meta.reduce_fx.__name__}, each.meta.sync
            state = {name: vars(each)[name] for name in _TOTALS if name in vars(each)}
            if not each.is_tensor:
                del state["value"]  # a torchmetrics metric, which is saved with the module
            totals[key] = settings | {"_sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only}}, state
        return {"totals": totals, "connector": {name: vars(self._connector)[name] for name in _CONNECTOR_STATE}}

    def _load_metrics(self, state: dict[str, Any]) -> None:
        result = self._library.trainer.connectors.logger_connector.result
        results, module = self._epoch_loop._results, self._trainer.lightning_module
        results.clear()
        with needed_to(self._library, "restore the epoch's metrics"):
            for key, (settings, totals) in state["totals"].items():
                meta = result._Metadata(**settings | {"_sync": None})
                meta.sync = result._Sync(fn=self._trainer.strategy.reduce, **settings["_sync"])
                results[key] = result._ResultMetric(meta, "value" in totals)
                metric = {} if "value" in totals else {"value": module.get_submodule(meta.metric_attribute)}
                vars(results[key]).update(totals | metric)
        vars(self._connector).update(state["connector"])


class Fetching(TrainingData):
    """Lightning's fetcher reads a stream one batch ahead. The position is then saved as it was before that batch."""

    def __init__(self, tracked: Tracked, *, resumed: bool) -> None:
        super().__init__(tracked, resumed=resumed)
        self._fetcher: Any = None
        self._mark: dict[str, Any] = {}

    def open(self, fetcher: Any, open_loaders: Callable[[], Any], read: Callable[[], Any]) -> Any:
        """The readers stand in for the loaders only here, so that `trainer.train_dataloader` stays the script's."""
        combined, self._fetcher, self._read = fetcher.combined_loader, fetcher, read
        self.use(loaders := combined.flattened)
        combined._flattened = self.readers
        combined._state_dicts = list  # asking a loader that is not being iterated would start it, and draw a seed
        try:
            return open_loaders()
        finally:
            combined._flattened = loaders

    def read_batch(self) -> Any:
        if self._fetcher.length is None and not self.is_waiting:
            self._mark = self._position() | {"ahead": generators.read(generators.global_slots())}
        return self._read()

    def drop_passes(self) -> None:
        super().drop_passes()
        self._fetcher.batches = []

    def read(self) -> dict[str, Any]:
        position = self._mark if self._fetcher.batches else self._position()
        return position | {"generators": generators.read(self._own_generators())}

    def apply(self, state: dict[str, Any]) -> None:
        super().apply(state)
        fetcher = self._fetcher
        fetcher.fetched, fetcher.done, fetcher.batches = state["fetched"], state["done"], []
        self._consumed()[:] = state["consumed"]
        if "ahead" in state:
            with generators.kept():
                generators.write(generators.global_slots(), state["ahead"])
                fetcher.batches.append(self.read_batch())
            generators.write(self._own_generators(), state["generators"])

    def _position(self) -> dict[str, Any]:
        fetcher, places = self._fetcher, [each.place.position() for each in self.readers]
        return {"places": places, "fetched": fetcher.fetched, "done": fetcher.done, "consumed": [*self._consumed()]}

    def _consumed(self) -> list[bool]:
        """Of several loaders that are cycled, those that have ended once."""
        return getattr(self._fetcher.combined_loader._iterator, "_consumed", [])

    def _own_generators(self) -> generators.Slots:
        return generators.slots_of(generators.owned_by([each.loader for each in self.readers]))
