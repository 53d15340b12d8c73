"""Tells a person, through Apprise, that a run has ended or hangs."""

import dataclasses
import importlib.util
import json
import logging
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, Literal

from pillion import console
from pillion.errors import UsageError
from pillion.events import End, Event, Notice
from pillion.frameworks import generators
from pillion.plugins.base import Sink, plugin
from pillion.plugins.sinks.tracker import TrackerError
from pillion.plugins.view import RunView
from pillion.plugins.watchdog import STALLED
from pillion.state import masking

Occasion = Literal["diverged", "failed", "stalled", "finished", "paused"]

PATIENCE = 15
"""Seconds after which a message is given up."""

_TONES = {"finished": "success", "paused": "info", "stalled": "warning"}


@plugin("notify")
class Notify(Sink):
    """Send a message when the run ends or stalls, to any service that Apprise has a URL for.

    A process of its own sends it, so a service that fails or hangs costs one warning and nothing else.

    >>> plugin = Notify(to="ntfys://ntfy.example.org/training", on=["diverged", "failed"])
    """

    to: Any = dataclasses.field(kw_only=False, repr=False)  # checked below, since pydantic's errors would quote it
    """One URL, or a list of them. They are masked wherever the run would record them."""
    on: Occasion | tuple[Occasion, ...] = ("diverged", "failed", "stalled", "finished")
    """Any of these, and `"paused"`. A stall is one that `Watchdog` reports, so it needs that plugin."""

    def __post_init__(self) -> None:
        urls = self.to if isinstance(self.to, list | tuple) else [self.to]
        if not urls or not all(isinstance(url, str) and url.strip() for url in urls):
            raise UsageError('Notify: `to` takes a URL such as "ntfys://host/topic", or a list of them.')
        self._urls = [url.strip() for url in urls]
        masking.add_secrets(url for url in self._urls if "://" in url)
        _require_known(self._urls)

    def on_start(self, run: RunView) -> None:
        self._name, self._has_news = str(run.path), not run.resumed
        self._handled: list[Event] = []

    def on_loop(self, run: RunView) -> None:
        self._has_news = True  # a finished script that is run again has none

    def write(self, events: Sequence[Event]) -> None:
        wanted = [self.on] if isinstance(self.on, str) else self.on
        problem = None
        for event in events:
            if isinstance(event, End) and (self._has_news or event.status != "finished"):
                occasion, detail = str(event.status), event.reason
            elif isinstance(event, Notice) and event.message.startswith(STALLED):
                occasion, detail = "stalled", event.message.partition("\n")[0]  # without the stacks
            else:
                continue
            if occasion in wanted and event not in self._handled:  # after a failure, the events are offered again
                self._handled.append(event)
                problem = self._send(occasion, event.step, detail) or problem
        if problem:
            raise TrackerError(problem)

    def extra_time(self) -> float:
        return PATIENCE

    def _send(self, occasion: str, step: int, detail: str | None) -> str | None:
        """Returns what went wrong. The URLs go through a pipe: anyone can read a process's arguments."""
        lines = [f"{self._name} {occasion} at step {step:,}, on {platform.node()}.", *filter(None, [detail])]
        message = {
            "title": console.printable(f"{os.path.basename(self._name)} {occasion}"),
            "body": "\n".join(console.printable(masking.mask_text(line)) for line in lines),
            "notify_type": _TONES.get(occasion, "failure"),
        }
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pillion.plugins.sinks.notify_sender"],
            input=json.dumps({"urls": self._urls, "patience": PATIENCE, "message": message}).encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # so that it outlives a run that `Watchdog` ends
        )
        if done.returncode == 0:
            return None
        if done.returncode == -signal.SIGALRM:
            return f"gave up the message that the run {occasion}, after {PATIENCE} s with no answer"
        return f'could not send the message that the run {occasion}. Try each URL with `apprise -vv -b test "$URL"`'


def _require_known(urls: Sequence[str]) -> None:
    """A slip in a URL should show now, and not by a message that never comes."""
    if importlib.util.find_spec("apprise") is None:
        raise UsageError('Notify needs Apprise: pip install "pillion[notify]".')
    log = logging.getLogger("apprise")
    was_disabled, log.disabled = log.disabled, True  # it would quote the URL
    try:
        with generators.kept():
            apprise = importlib.import_module("apprise")
            refused = [number for number, url in enumerate(urls, 1) if not apprise.Apprise().add(url)]
    finally:
        log.disabled = was_disabled
    if refused:
        raise UsageError(
            f"Notify: Apprise cannot use URL {refused[0]} of {len(urls)} in `to`. `apprise --details` lists the forms "
            "that it takes, and the packages that some services need."
        )
