"""Keeps a copy of the run in object storage, and resumes from it on a machine that has none."""

import contextlib
import functools
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pillion import console
from pillion.errors import PillionError, StorageError, UsageError
from pillion.events import End, Event, Saved
from pillion.plugins.base import Sink, plugin, retention_of
from pillion.plugins.view import RunView
from pillion.store import files
from pillion.store.folder import RunFolder
from pillion.store.remote import download, storage
from pillion.store.remote.upload import Displaced, Upload

JOURNAL_EVERY = 10.0
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0
_WORTH_SAYING = 3.0


@plugin("mirror")
class Mirror(Sink):
    """Copy checkpoints and journal to any URL that fsspec knows, in the background.

    With several ranks, the main rank sends all shards from the shared folder.

    - **Checkpoints** go as soon as they are durable. Each is verified first. Its files go first, then its journal, then
      its manifest, so a checkpoint that has a manifest is whole.
    - **The journal** goes every 10 s and with each checkpoint. Media, the recorded environment and the code go ahead of
      the next checkpoint. Captures are not sent.
    - **Uploads slower than saves:** the upload in flight is finished, and the newest resume point goes next. Hard links
      keep its files meanwhile, so the disk needs room for the checkpoints in flight after the run has pruned them. Best
      and `keep_every` checkpoints are all sent.
    - **Retention** is the run's own (`keep`, `keep_every`, `KeepBest`, `Rollback`), applied to what has arrived. Only
      files that pillion wrote are deleted.
    - **An outage** gives one warning. The mirror keeps its older checkpoints, and catches up when it is back.
    - **A pause or the end of the run** waits for the last upload, so a scheduler's grace time has to cover it. If the
      mirror stays away for `timeout`, a warning names the step that it has; the same command on the same disk sends the
      rest. A second Ctrl-C leaves at once.

    Cloud clients run in a child process, because their retries draw from Python's global generator and an outage would
    otherwise change the numbers. A file system that the script registers itself runs on a thread.

    >>> Mirror(url="s3://bucket/runs/digits")
    Mirror(url='s3://bucket/runs/digits')
    """

    url: str | Path
    """The place of this one run."""
    storage_options: dict[str, Any] = field(default_factory=dict)
    """Passed to fsspec: an endpoint, a profile, keys. They are never recorded."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = storage.TIMEOUT
    """Seconds for which a request, or the end of the run, waits for a mirror that does not answer."""

    def __post_init__(self) -> None:
        self.url = os.fspath(self.url).strip()
        fsspec = storage.require_fsspec()
        protocol = fsspec.utils.get_protocol(self.url)
        if not self.url.rpartition("://")[2].strip("/"):
            raise UsageError('url must name a place for the run, such as "s3://bucket/runs/digits"')
        if protocol not in {*fsspec.available_protocols(), *fsspec.registry}:
            raise UsageError(f"fsspec has no file system for {storage.shown(self.url)}. Check how the URL begins")
        try:
            json.dumps(self.storage_options)
        except (TypeError, ValueError, RecursionError):
            raise UsageError("storage_options may hold only text, numbers, lists and dicts") from None
        self._place: Path | None = None
        if protocol in ("file", "local"):
            self._place = Path(fsspec.core.url_to_fs(self.url)[1]).resolve()
        self._warnings: list[str] = []
        self._sender: _Sender | None = None

    def __repr__(self) -> str:
        return f"Mirror(url={storage.shown(str(self.url))!r})"

    def on_folder(self, path: Path, fresh: bool) -> None:
        folder, place = RunFolder(path), self._place
        if place and (place.is_relative_to(path.resolve()) or path.resolve().is_relative_to(place)):
            raise UsageError(f"The mirror {place} overlaps the run's folder {path}. Give it a place of its own.")
        self._warnings = []
        shutil.rmtree(folder.scratch, ignore_errors=True)  # a killed start's
        with contextlib.closing(self._connect(folder.scratch)) as mirror:
            try:
                if not fresh:
                    download.fetch_run(mirror, folder, self._warnings.append)
                elif moved := download.move_aside(mirror):
                    console.say(f"the mirror's old run is now {moved}")
            except StorageError as error:
                if fresh or not download.can_go_on_alone(folder):
                    stake = "may hold a run to move aside" if fresh else f"may hold a resume point that {path} lacks"
                    raise StorageError(
                        f"{error} The mirror {stake}, so the run does not start. Check the URL, the credentials and "
                        "the network, or leave Mirror out."
                    ) from None
                self._warnings.append(f"{error} The run goes on from its own folder, which may be behind the mirror.")

    def on_start(self, run: RunView) -> None:
        while self._warnings:
            run.warn(self._warnings.pop(0))
        if run.is_main:
            # Beside the checkpoints, for hard links, and named so that the next start sweeps it up.
            scratch = RunFolder(run.path).checkpoints / f"{files.TEMPORARY}step-mirror-{uuid.uuid4().hex[:8]}"
            self._sender = _Sender(self._connect(scratch), run)

    def on_loop(self, run: RunView) -> None:
        """Nothing is sent sooner: a start that is refused before it trains must leave no trace in the mirror either."""
        if self._sender:
            self._sender.wake()

    def write(self, events: Sequence[Event]) -> None:
        if self._sender and any(isinstance(event, Saved | End) for event in events):
            self._sender.wake()

    def extra_time(self) -> float:
        return 7 * 86_400.0  # `flush` gives up by itself, and only if nothing moves

    def flush(self) -> None:
        sender, self._sender = self._sender, None
        if sender:
            sender.finish()

    def _connect(self, scratch: Path) -> storage.Storage:
        url = str(self._place or self.url)
        return storage.Storage(url, self.storage_options, scratch, timeout=self.timeout, apart=True)


class _Sender:
    """Uploads after each save and every few seconds, and goes on trying while the mirror is away."""

    def __init__(self, mirror: storage.Storage, run: RunView) -> None:
        self._mirror, self._run, self._folder = mirror, run, RunFolder(run.path)
        self._upload = Upload(mirror, self._folder, functools.partial(retention_of, run.plugins), run.warn)
        self._due, self._ending = threading.Event(), threading.Event()
        self._pause = self._deadline = 0.0
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._keep_sending, name="pillion-mirror", daemon=True)
        self._starting = threading.Lock()

    def wake(self) -> None:
        self._due.set()
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()

    def finish(self) -> None:
        self._deadline = time.monotonic() + self._mirror.timeout
        self._ending.set()
        self._due.set()
        if self._thread.ident is not None:
            self._thread.join(_WORTH_SAYING)
            if self._thread.is_alive():
                console.say(f"waiting for the upload to {self._mirror.shown}")
                self._thread.join()
        self._mirror.close()
        if self._problem:
            self._run.warn(f"{self._problem} {self._what_is_left()}")

    def _keep_sending(self) -> None:
        while True:
            is_last = self._ending.is_set()
            self._due.clear()
            try:
                more = self._upload.advance()
            except Displaced as error:
                self._problem = None
                self._run.warn(f"{error} This attempt is no longer mirrored: it is only in {self._folder.path}.")
                return
            except Exception as error:
                if self._wait_out(error):
                    continue
                return
            if self._problem:
                self._problem = None
                console.say(f"{self._mirror.shown} is taking uploads again")
            if not more:
                if is_last:
                    return
                self._due.wait(JOURNAL_EVERY)

    def _wait_out(self, error: Exception) -> bool:
        """Whether to try again: always while the run lives, and after its end for as long as the timeout."""
        is_new = self._problem is None
        self._problem = str(error) if isinstance(error, PillionError) else f"The upload failed: {error!r}."
        if self._ending.is_set():
            if is_new:  # a long upload that breaks off near its end deserves another try
                self._deadline = max(self._deadline, time.monotonic() + self._mirror.timeout / 2)
            time.sleep(_FIRST_RETRY)
            return time.monotonic() < self._deadline
        if is_new:
            self._run.warn(f"{self._problem} Training goes on, and the mirror catches up when it can.")
        self._pause = _FIRST_RETRY if is_new else min(2 * self._pause, _LONGEST_RETRY)
        self._ending.wait(self._pause)
        return True

    def _what_is_left(self) -> str:
        steps = [each.step for each in self._upload.mirrored if each.is_resume_point]
        has = f"its newest resume point is step {steps[-1]}" if steps else "it is not known to hold a resume point"
        return (
            f"The end of the run has not reached the mirror: {has}. All of it is in {self._folder.path}. Run the same "
            "command again on this disk to send the rest."
        )
