"""What the script, plugins, signal handlers and threads leave for the next boundary."""

from dataclasses import dataclass, field, replace
from typing import Any

from pillion.run.cursor import Ending


@dataclass
class Requests:
    """What one rank wants done at a boundary or, added up, what all ranks will do."""

    save: bool = False
    pause: bool = False
    ending: Ending | None = None
    reason: str | None = None
    """Why a plugin stops the run early."""
    proposals: dict[str, Any] = field(default_factory=dict)
    """What plugins want all ranks to agree on."""
    bad_save: bool = False
    """A save has failed or found ruined weights, which the ranks have to deal with together."""

    def add(self, other: "Requests") -> None:
        self.save, self.pause = self.save or other.save, self.pause or other.pause
        self.bad_save |= other.bad_save
        self.proposals = other.proposals | self.proposals
        if other.ending and self.ending != "stop":
            self.ending, self.reason = other.ending, other.reason or self.reason


class Inbox:
    """Collects requests until `Loop` takes them. Asking is safe from any thread, and from a signal handler."""

    def __init__(self) -> None:
        self.requests = Requests()
        self.has_news = False
        """Set by every request and by `wake`, so that an ordinary step need not look at the requests."""
        self.agreed: dict[str, Any] = {}
        """The proposals that the ranks agreed on at the last boundary."""
        self.schedule: str | None = None
        """With several ranks: the schedule in steps or epochs by which a save is due at this boundary."""
        self.is_time_to_save = False
        """With several ranks: a save is due by the clock, which a few steps more or less do not matter to."""

    def wake(self) -> None:
        """Have the next boundary look at the requests, the warnings and the finished saves."""
        self.has_news = True

    def ask(
        self, *, save: bool = False, pause: bool = False, ending: Ending | None = None, reason: str | None = None
    ) -> None:
        requests = self.requests  # only what is asked for is written, since another thread may be asking too
        if save:
            requests.save = True
        if pause:
            requests.pause = True
        if ending and requests.ending != "stop":
            requests.ending = ending
        if reason:
            requests.reason = reason
        self.has_news = True

    def propose(self, name: str, proposal: Any) -> Any:
        """Returns what the ranks agreed on under this name at the last boundary, if anything."""
        if proposal and name not in self.agreed:
            self.requests.proposals[name] = proposal
        return self.agreed.get(name)

    def clear_news(self) -> None:
        self.has_news = False

    def drop_save(self) -> None:
        self.requests.save = False

    def drop_finish(self) -> None:
        if self.requests.ending == "finish":
            self.requests.ending = None

    def take(self) -> Requests:
        """Returns the requests and clears them. A pause stays asked for, since it ends the attempt."""
        requests = self.requests
        taken = replace(requests)
        requests.proposals = {}
        if taken.save:  # only what was taken is cleared, since another thread may have asked meanwhile
            requests.save = False
        if taken.ending:
            requests.ending = None
        return taken
