"""A group that talks through the framework's key-value store, and so stays out of the training's collectives."""

import collections
import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pillion.errors import RankLost, UsageError
from pillion.frameworks import registry
from pillion.group import Channel, Group, Solo, gather
from pillion.store import files

T = TypeVar("T")

TIMEOUT = 1800.0
"""Seconds to wait for a rank that is alive and does not come."""
JOIN_TIMEOUT = 600.0
HURRIED_TIMEOUT = 4.0
"""Seconds of silence after which a rank counts as dead, once this process is on its way out."""

UNEVEN = "uneven"
"""The key under which rank 0 posts that the ranks take uneven steps."""

_HURRY, _LOST = "hurry", "lost"
"""Keys that any rank may post: that it waits in a hurry, and that it has given up on a silent rank."""

_STATUS_EVERY = 0.5
_runs = itertools.count()


def find_group() -> Group:
    channels = (framework.channel() for framework in registry.active())
    if channel := next((each for each in channels if each and each.size > 1), None):
        return KeyValueGroup(channel)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            "torchrun has started several ranks, and they do not know of each other yet. "
            "Call torch.distributed.init_process_group(), or build the trainer, before pillion.Run."
        )
    return Solo()


def _launch(channel: Channel) -> str:
    """Tells this start's keys from those of earlier ones, since torchrun's store outlives a restart."""
    # Each node counts only the restarts that it caused, so with several nodes rank 0 draws a number for all.
    if os.environ.get("GROUP_WORLD_SIZE", "1") != "1" and (drawn := channel.exchange([int.from_bytes(os.urandom(6))])):
        return f"{drawn[0][0]:.0f}"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


class KeyValueGroup:
    """Several ranks as a `Group`. While it waits for a rank, it finds out whether that one is dead or has gone on."""

    def __init__(self, channel: Channel) -> None:
        self.rank, self.size = channel.rank, channel.size
        self._progress = 0
        self._channel = channel
        self._prefix = f"pillion/{_launch(channel)}/{next(_runs)}/"  # one script may make several runs
        self._calls: collections.Counter[str] = collections.Counter()
        self._broadcast: dict[str, list[str]] = {}
        """On rank 0, by topic: the keys that another rank may still have to read."""
        self._hurried = False
        self._limit = threading.local()
        self._left = threading.Event()
        self._reporter: threading.Thread | None = None

    def collect(self, topic: str, value: T) -> list[T]:
        key = self._next(f"collect/{topic}")
        if self.rank:
            self.put(f"{key}/{self.rank}", value)
            return []
        values = [json.loads(json.dumps(value))]
        for rank in range(1, self.size):
            values.append(self._await(f"{key}/{rank}", rank, topic))
            self.delete(f"{key}/{rank}")
        for sent in self._broadcast.pop(topic, ()):  # each rank has now come past these
            self.delete(sent)
        return values

    def broadcast(self, topic: str, value: T) -> T:
        key = self._next(f"broadcast/{topic}")
        if self.rank:
            return self._await(key, 0, topic)
        self.put(key, value)
        self._broadcast.setdefault(topic, []).append(key)
        return json.loads(json.dumps(value))

    def exchange(self, numbers: Sequence[float], near: Any = None) -> list[Sequence[float]]:
        return self._channel.exchange(numbers, near) or gather(self, "run.check or run.mean", numbers)

    def collectives_begun(self) -> int:
        return self._channel.collectives_begun()

    def advance(self) -> None:
        """This rank has come to a boundary, or left it. A rank that is further on cannot still make this one's call."""
        self._progress += 1

    def hurry(self) -> None:
        self._hurried = True

    def leave(self, reason: str) -> None:
        self._left.set()
        if self._reporter:
            self._reporter.join()
        with contextlib.suppress(RankLost):
            self.put(f"left/{self.rank}", reason)
            # Rank 0 may host the store, which must last until the others have read what they wait for.
            with self.limited(HURRIED_TIMEOUT):
                for rank in range(1, self.size) if self.rank == 0 else ():
                    self._await(f"left/{rank}", rank, "leave")

    @contextlib.contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        self._limit.seconds = seconds
        try:
            yield
        finally:
            del self._limit.seconds

    def put(self, key: str, value: Any) -> None:
        with _store_errors():
            self._channel.put(self._prefix + key, json.dumps(value, separators=(",", ":")).encode())

    def peek(self, key: str) -> bytes | None:
        with _store_errors():
            return self._channel.peek(self._prefix + key)

    def delete(self, key: str) -> None:
        with _store_errors():
            self._channel.delete(self._prefix + key)

    def _next(self, series: str) -> str:
        if self._reporter is None:
            self._reporter = threading.Thread(target=self._keep_reporting, name="pillion-status", daemon=True)
            self._reporter.start()
        self._calls[series] += 1
        return f"{series}/{self._calls[series]}"

    def _keep_reporting(self) -> None:
        with contextlib.suppress(RankLost):
            for beat in itertools.count():
                self.put(f"status/{self.rank}", [beat, self._progress])
                if self._left.wait(_STATUS_EVERY):
                    return

    def _await(self, key: str, rank: int, topic: str) -> Any:
        """Polls, because a blocking read would hold up the other threads and the signal handlers."""
        began = heard = looked = time.monotonic()
        status: bytes | None = None
        problem = None
        while (found := self.peek(key)) is None:
            if problem:  # only after one more look, since the rank may have sent the value just before it moved on
                raise problem
            now = time.monotonic()
            if now - looked >= _STATUS_EVERY / 5:
                looked, before, status = now, status, self.peek(f"status/{rank}")
                heard = heard if status == before else now
                problem = self._diagnose(rank, topic, status, now - began, now - heard)
            time.sleep(min(0.0001 + (now - began) / 10, 0.02))
        with files.without_collection():
            return json.loads(found)

    def _diagnose(self, rank: int, topic: str, status: bytes | None, waited: float, silent: float) -> Exception | None:
        is_call = topic.startswith("run.")
        rule = f"Every rank has to call {topic} at the same point, so not under `if run.is_main`."
        if self._left.is_set() and topic != "leave":
            return RankLost("This rank has left the run.")
        if topic != "leave" and (uneven := self.peek(UNEVEN)):
            return UsageError(json.loads(uneven))
        if reason := self.peek(f"left/{rank}"):
            return RankLost(f"Rank {rank} has left the run ({json.loads(reason)}). {rule * is_call}".strip())
        if is_call and status and json.loads(status)[1] > self._progress:
            return UsageError(f"Rank {self.rank} called {topic}, and rank {rank} went on without it. {rule}")
        if status is None and waited > JOIN_TIMEOUT:
            return UsageError(
                f"Rank {rank} has not started the run after {waited:.0f} s. Every rank makes the same Run."
            )
        message = f"Rank {rank} did not answer within {waited:.0f} s. {rule * is_call}".strip()
        if waited > getattr(self._limit, "seconds", TIMEOUT):
            return RankLost(message)
        # A rank that is stuck in a collective runs no signal handler, and its writer would hold up those that do.
        if self._hurried:
            self.put(_HURRY, True)
        if silent > HURRIED_TIMEOUT and self.peek(_HURRY):
            self.put(_LOST, message)
            return RankLost(message)
        if self._hurried and topic != "leave" and (lost := self.peek(_LOST)):
            return RankLost(json.loads(lost))
        return None


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(f"The ranks' key-value store is gone: {error}. Start the job again to resume.") from error
