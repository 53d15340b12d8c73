"""One start of a run, on all ranks together: its folder, the checkpoint that it starts from, and its number."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pillion.errors import NotFound, UsageError
from pillion.events import Event
from pillion.group import Group, Solo, on_main
from pillion.plugins.base import Plugin
from pillion.run.checkpoints import find
from pillion.run.record.writer import Ownership
from pillion.store.folder import RunFolder
from pillion.store.journal import Journal, Mark

ResumeMode = Literal["auto", "must", "never", "fresh"]


def resume_mode(resume: str) -> ResumeMode:
    """PILLION_RESUME decides where the script leaves the choice open."""
    source = "resume"
    if resume == "auto" and os.environ.get("PILLION_RESUME"):
        source, resume = "PILLION_RESUME", os.environ["PILLION_RESUME"].strip().lower()
    if resume not in get_args(ResumeMode):
        raise UsageError(f'{source} must be "auto", "must", "never" or "fresh", not {resume!r}.')
    return resume  # type: ignore[return-value]


@dataclass
class Options:
    folder: RunFolder
    config: dict[str, Any]
    plugins: Sequence[Plugin]
    resume: ResumeMode
    allow_change: tuple[str, ...]
    launch: str | None
    group: Group = field(default_factory=Solo)


class Attempt:
    """Made whole or not at all: whatever refuses a start leaves the folder as it was."""

    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        group = options.group
        self.owner: Ownership | None = None
        try:
            claimed = on_main(group, "claim", lambda: self._claim(options))
            if group.rank:  # even where each rank has put its own clock reading into the path
                options.folder = RunFolder(claimed["path"])
            self.folder = options.folder
            self.id: str = claimed["id"]
            self.config_changed: bool = claimed["config_changed"]
            self.origin = find.find(self.folder, group)
            if options.resume == "must" and self.origin.latest is None:
                raise NotFound(
                    f'{self.folder.path} has no resume point, and resume="must". Check the path, or use resume="auto".'
                )
            self.number: int = on_main(group, "attempt", lambda: self._open(warn))
        except BaseException as error:
            if self.owner:
                self.owner.withdraw()
            group.leave(type(error).__name__)
            raise
        self.journal: Journal | Unrecorded = self.owner.journal if self.owner else Unrecorded()

    def _claim(self, options: Options) -> dict[str, Any]:
        self.owner = Ownership(options)
        return self.owner.claim()

    def _open(self, warn: Callable[[str], None]) -> int:
        assert self.owner
        step = self.origin.latest.checkpoint.step if self.origin.latest else 0
        return self.owner.open_attempt(step, self.origin.parent, warn)


class Unrecorded:
    """The journal of a rank other than 0."""

    def append(self, event: Event) -> None:
        pass

    def append_metrics(self, step: int, when: float, values: dict[str, Any]) -> None:
        pass

    def mark(self) -> Mark:
        return Mark()

    def flush(self) -> None:
        pass

    sync = flush
