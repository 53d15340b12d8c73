"""Sends a run to Weights & Biases."""

import contextlib
import html
import itertools
import json
import os
import re
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from pillion.errors import NotFound
from pillion.events import Event, Media, Metrics, Status
from pillion.frameworks import binning
from pillion.history import media
from pillion.history.reader import History
from pillion.plugins.base import plugin
from pillion.plugins.sinks.backlog import Sent, parse_sent
from pillion.plugins.sinks.tracker import Connection, Listener, Timeout, Tracker, TrackerError, describe, safe_name
from pillion.store import files
from pillion.store.info import saved_behind

AXIS = "step"

_SENT = "_pillion_sent"
_MARKS, _MOST_MARKS = "_pillion_marks", 16
_WEIGHTS = ("model", "params", "ema")
_ABOUT_THE_SENDER = {
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info", "disable_git"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "console": "off",
}
"""W&B would record these of the process that sends, and not of the one that trains."""


@plugin("wandb")
class Wandb(Tracker):
    """One W&B run across resumes, under the run's id and with the training step as its axis.

    Give the run the tag `stop` on W&B to pause it. Options left out are taken from W&B's environment variables.
    The login is W&B's own too. It gets the config, metrics, histograms and all media.

    - Charts use the metric `step`, which is the training step. W&B's own `_step` only counts rows. A metric of yours
      named `step`, or with a leading underscore, appears as `logged/<name>`.
    - W&B's client uploads every 15 s, and stops for good after one refusal. pillion finds that in the client's log,
      warns and connects anew. Some rows next to the gap can arrive twice. A refused file is a warning, and is not sent
      again.
    - When the run ends other than by a pause or a kill, the weights that `KeepBest` kept become the artifact
      `model-<id>:best`: the parts named `model`, `params` and `ema`, or all parts if there is no `model` or `params`.
      Raise `timeout` for a large model.
    - With `mode="offline"`, each attempt is a folder under `wandb/` in the run's folder, with the same id.
      `pillion sync` is the simpler way to upload them, since it sends the whole history as one.
    """

    package = "wandb"

    project: str | None = None
    """By default WANDB_PROJECT, or else "pillion"."""
    entity: str | None = None
    run_name: str | None = None
    """By default WANDB_NAME, or else the name of the run's folder."""
    group: str | None = None
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] | None = None
    mode: Literal["online", "offline", "disabled"] | None = None
    upload_best: bool = True
    """When the run ends, upload the weights of the checkpoint that `KeepBest` kept."""
    poll: PositiveFloat = 60
    """Seconds between two looks for the `stop` tag, which is removed when it is seen."""
    timeout: Timeout = 60
    """Seconds for which the end of the run waits for the tracker."""

    def connect(self, run: History, listener: Listener) -> Connection:
        return _Client(self, run, listener)


class _Client(Connection):
    def __init__(self, options: Wandb, run: History, listener: Listener) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # the script's own service, if it has one, dies with the script
        import wandb

        self._wandb, self._options, self._run, self._listener = wandb, options, run, listener
        self._closing = threading.Event()
        self._read_to = 0
        key = re.sub(r"\W", "_", run.id)
        settings: dict[str, Any] = {**_ABOUT_THE_SENDER, "silent": True}
        if "stop_fn" in wandb.Settings.model_fields:  # the stop button, which would otherwise interrupt the sender
            settings["stop_fn"] = listener.pause
        self._own: Any = wandb.init(
            id=key,
            resume="allow",
            reinit="finish_previous",
            project=options.project or os.environ.get("WANDB_PROJECT") or "pillion",
            entity=options.entity,
            name=options.run_name or os.environ.get("WANDB_NAME") or run.path.name,
            group=options.group,
            tags=options.tags,
            mode=options.mode,
            dir=os.environ.get("WANDB_DIR") or run.path,
            settings=wandb.Settings(**settings),
        )
        own, self._settings = self._own, self._own.settings
        own.config.update(run.config, allow_val_change=True)
        # W&B's own step only goes forward, and drops the rest. So it counts rows, and the training step is a metric.
        own.define_metric(AXIS)
        own.define_metric("*", step_metric=AXIS)
        self._record = Path(own.settings.wandb_dir, f".pillion-{key}.json") if own.offline else None
        self.where = own.settings.sync_dir if own.offline else own.url or "nowhere, as W&B is disabled"
        self._rows, self.sent = self._arrived() if own.resumed or own.summary.get(_SENT) else (0, {})
        # Offline, every start is a new folder that knows of no other.
        if self._record and (record := files.read_json(self._record)):
            with contextlib.suppress(KeyError):
                self.sent, self._rows = parse_sent(record["sent"]), record["rows"]
        self._marks = [(self._rows, json.dumps(self.sent))]
        if not (own.offline or own.disabled):
            threading.Thread(target=self._watch_tags, daemon=True).start()

    def send(self, events: Sequence[Event], sent: Sent) -> None:
        for step, together in itertools.groupby(events, lambda event: event.step):
            row: dict[str, Any] = {}
            for event in together:
                if row.keys() & (values := self._values(event)):  # a step and its epoch's tail can share a name
                    self._log(row)
                    row = {}
                row |= {**values, AXIS: step, "_timestamp": event.time}
            self._log(row)
        self.sent = sent
        self._marks.append((self._rows, json.dumps(sent)))
        if len(self._marks) > _MOST_MARKS:
            del self._marks[1:-1:2]  # the further back, the fewer
        self._own.summary.update({_SENT: json.dumps(sent), _MARKS: json.dumps(self._marks)})

    def check(self) -> None:
        """After one refusal the client drops all further rows. Its calls still succeed, and only its log tells."""
        for error in self._new_errors():
            if error.startswith("filestream: fatal error"):
                self._closing.set()
                self._own.finish(exit_code=1)  # which it drops as well
                shutil.rmtree(self._settings.sync_dir, ignore_errors=True)  # or each try would leave a copy
                raise TrackerError(error.rpartition("filestream: ")[2].rstrip(": "))
            if error.startswith("file transfer: upload"):
                self._listener.problem(f"a file could not be sent ({describe(TrackerError(error))})")

    def close(self, status: Status) -> None:
        self._closing.set()
        if self._options.upload_best and status not in ("paused", "killed", "running"):
            try:
                self._upload_best()
            except NotFound:
                pass  # the run keeps no best checkpoint
            except Exception as error:
                self._listener.problem(f"the best weights could not be sent ({describe(error)})")
        if status == "paused":
            self._own.mark_preempting()
        self._own.finish(exit_code=int(status not in ("finished", "running")))
        self.check()
        if self._record:  # only now is its file whole
            files.write_json(self._record, {"sent": json.dumps(self.sent), "rows": self._rows})

    def _arrived(self) -> tuple[int, Sent]:
        """The rows that W&B holds, and how much of the journal they cover.

        A large upload goes in parts, and the summary can arrive without the rows that it speaks of. So it lists a few
        earlier values of `sent`, each with the number of rows that it took.
        """
        summary = self._own.summary
        claimed, marks = parse_sent(summary.get(_SENT)), []
        with contextlib.suppress(TypeError, ValueError):
            marks = [(int(rows), parse_sent(sent)) for rows, sent in json.loads(summary.get(_MARKS))]
        if not marks or marks[-1][1] != claimed:  # sent by a release that keeps no marks
            marks = [(0, claimed)]
        try:
            rows = int(self._wandb.Api().run(self._own.path).historyLineCount)
        except Exception:  # the run can be written without it
            return marks[-1]
        return rows, next((sent for needed, sent in reversed(marks) if needed <= rows), marks[0][1])

    def _new_errors(self) -> list[str]:
        errors = []
        with contextlib.suppress(FileNotFoundError), open(self._settings.log_internal, "rb") as log:
            log.seek(self._read_to)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), log):
                self._read_to += len(line)
                with contextlib.suppress(ValueError, KeyError):
                    if (entry := json.loads(line))["level"].startswith("ERROR"):
                        errors.append(entry["msg"])
        return errors

    def _log(self, row: dict[str, Any]) -> None:
        self._own.log(row, step=self._rows if self._record else None, commit=True)  # online, the server has the count
        self._rows += 1

    def _values(self, event: Event) -> dict[str, Any]:
        if isinstance(event, Metrics):
            return {_key(name): value for name, value in event.values.items()}
        assert isinstance(event, Media)
        try:
            value = self._media(event)
        except Exception as error:  # one damaged picture must not hold up the curves
            self._listener.problem(f"{event.name!r} could not be sent ({describe(error)})")
            return {}
        return {} if value is None else {_key(safe_name(event.name, 150)): value}  # it becomes part of a file's path

    def _media(self, event: Media) -> Any:
        wandb, data, path = self._wandb, event.data, media.file_of(self._run.path, event)
        if event.kind == "text":
            return wandb.Html(f"<pre>{html.escape(data['text'])}</pre>", inject=False)
        if event.kind == "histogram":
            return wandb.Histogram(np_histogram=(data["counts"], binning.edges(data).tolist()))
        if path is None:
            return None
        if event.kind in ("image", "video"):
            return (wandb.Image if event.kind == "image" else wandb.Video)(str(path), caption=data.get("caption"))
        self._own.save(path, base_path=self._run.path, policy="now", glob=False)
        return data["path"]

    def _upload_best(self) -> None:
        best = saved_behind(self._run.checkpoint("best"))
        parts = [part for part in best.parts if part in _WEIGHTS]
        parts = parts if set(parts) - {"ema"} else best.parts
        names = {name for part in parts for name in best.files_of(part)}
        metadata = {"step": best.step, "scores": best.metrics}
        artifact = self._wandb.Artifact(f"model-{self._own.id}", type="model", metadata=metadata)
        for name in sorted(names):
            artifact.add_file(str(best.path / name), skip_cache=True)
        self._own.log_artifact(artifact, aliases=["best"])

    def _watch_tags(self) -> None:
        while not self._closing.wait(self._options.poll):
            try:
                tags = self._wandb.Api().run(self._own.path).tags
                if "stop" in tags:
                    self._own.tags = tuple(tag for tag in tags if tag != "stop")  # or the resume would pause again
                    self._listener.pause()
            except Exception as error:
                self._listener.problem(f"its tags could not be read ({describe(error)})")


def _key(name: str) -> str:
    """W&B keeps names with a leading underscore for itself."""
    return f"logged/{name}" if name == AXIS or name.startswith("_") or not name else name
