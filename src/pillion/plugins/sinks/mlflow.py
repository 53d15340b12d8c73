"""Sends a run to MLflow."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pillion.events import Event, Media, Metrics, Status
from pillion.history import media
from pillion.history.reader import History
from pillion.history.table import flattened
from pillion.plugins.base import plugin
from pillion.plugins.sinks.backlog import Sent, parse_sent
from pillion.plugins.sinks.tracker import Connection, Listener, Timeout, Tracker, describe, safe_name
from pillion.store import files

_ID, _SENT = "pillion.id", "pillion.sent"
_LONGEST_PARAM = 6000
_STATUS = {"finished": "FINISHED", "paused": "SCHEDULED", "killed": "KILLED"}


@plugin("mlflow")
class MLflow(Tracker):
    """One MLflow run across resumes, with the config as its parameters and media as its artifacts.

    Options that are left out come from MLflow's environment variables. The run is found again by its tag `pillion.id`.

    - A name that MLflow would refuse gets underscores and a hash: `recall@5` is always `recall_5-5c9e3628`, apart from
      `recall_5`.
    - The config becomes parameters, cut at 6,000 characters. MLflow cannot change one, so a later value of `lr` is
      `lr.2`.
    - Media, text and histograms (as JSON) become artifacts under `<name>/step-<step>`.
    - A paused run has the status `SCHEDULED`. MLflow's SQL stores turn inf into the largest float.
    - MLflow refuses a `./mlruns` file store unless `MLFLOW_ALLOW_FILE_STORE=true`. Use `sqlite:///mlflow.db`.
    """

    package = "mlflow"

    tracking_uri: str | None = None
    """By default MLflow's own choice, which MLFLOW_TRACKING_URI sets."""
    experiment: str | None = None
    """By default MLFLOW_EXPERIMENT_NAME, MLFLOW_EXPERIMENT_ID or MLflow's default. It is created if need be."""
    run_name: str | None = None
    """By default the name of the run's folder."""
    tags: dict[str, str] | None = None
    timeout: Timeout = 60
    """Seconds for which the end of the run waits for the tracker."""

    def connect(self, run: History, listener: Listener) -> Connection:
        return _Client(self, run, listener)


class _Client(Connection):
    def __init__(self, options: MLflow, run: History, listener: Listener) -> None:
        # Its own seven retries take minutes. The sender tries again anyway, and says so in the meantime.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient, entities, get_tracking_uri

        key = re.sub(r"\W", "_", run.id)
        _create_database(options.tracking_uri or get_tracking_uri(), key)
        self._client = client = MlflowClient(options.tracking_uri)
        self._run, self._listener, self._entities = run, listener, entities
        experiment = self._experiment(options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        tags = {safe_name(name): value for name, value in (options.tags or {}).items()} | {_ID: key}
        found = client.search_runs([experiment], f"tags.`{_ID}` = '{key}'", max_results=1)
        run_name = options.run_name or run.path.name
        own = found[0] if found else client.create_run(experiment, tags=tags, run_name=run_name)
        self._id: str = own.info.run_id
        self.where = f"MLflow run {self._id}"
        self.sent = parse_sent(own.data.tags.get(_SENT))
        client.update_run(self._id, status="RUNNING")
        params = [entities.Param(*pair) for pair in _new_params(run.config, own.data.params)]
        client.log_batch(self._id, params=params, tags=[entities.RunTag(*pair) for pair in tags.items()])

    def send(self, events: Sequence[Event], sent: Sent) -> None:
        # With the journal's times, what is sent twice after a failure is the same row twice, which MLflow keeps once.
        metrics = [
            self._entities.Metric(safe_name(name), value, round(event.time * 1000), event.step)
            for event in events
            if isinstance(event, Metrics)
            for name, value in event.values.items()
        ]
        self._client.log_batch(self._id, metrics)
        refused = None
        for event in [each for each in events if isinstance(each, Media)]:
            try:
                self._send_media(event)
            except Exception as error:
                refused = f"{event.name!r} could not be stored ({describe(error)})"
        self._client.set_tag(self._id, _SENT, json.dumps(sent))
        if refused:  # the server is up, so its artifact store is at fault, which must not hold up the curves
            self._listener.problem(refused)

    def close(self, status: Status) -> None:
        if status != "running":
            self._client.set_terminated(self._id, _STATUS.get(status, "FAILED"))

    def _experiment(self, name: str | None) -> str:
        from mlflow.exceptions import MlflowException

        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:  # another run of the sweep may have been quicker
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _send_media(self, event: Media) -> None:
        place = f"{safe_name(event.name, 200)}/step-{event.step:08d}"
        if event.kind == "text":
            self._client.log_text(self._id, event.data["text"], f"{place}.txt")
        elif event.kind == "histogram":
            self._client.log_dict(self._id, event.data, f"{place}.json")
        elif path := media.file_of(self._run.path, event):
            self._client.log_artifact(self._id, str(path), place)


def _create_database(uri: str, key: str) -> None:
    """MLflow takes seconds to make the tables of a new SQLite file, and can never open one that it has half made."""
    from mlflow import MlflowClient

    if not (found := re.fullmatch(r"sqlite:///([^?%:]+)", uri)):
        return
    path = Path(found[1])
    temporary = path.with_name(f"{files.TEMPORARY}{key}-{path.name}")
    for left in (temporary, Path(f"{temporary}-journal")):
        left.unlink(missing_ok=True)
    if not path.exists():
        MlflowClient(f"sqlite:///{temporary}").search_experiments(max_results=1)
        with contextlib.suppress(OSError):  # another run was quicker, or there are no links and MLflow makes it
            os.link(temporary, path)
        temporary.unlink()


def _new_params(config: dict[str, Any], held: dict[str, str]) -> Iterator[tuple[str, str]]:
    """MLflow refuses to change a parameter, so a later value becomes `name.2`, and so on."""
    held = dict(held)
    for path, value in flattened(config).items():
        name = key = safe_name(path, 240)
        text, version = (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_PARAM], 1
        latest = None
        while key in held:
            latest, version = held[key], version + 1
            key = f"{name}.{version}"
        if text != latest:
            held[key] = text
            yield key, text
