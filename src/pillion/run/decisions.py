"""Turns the requests that have come in into one decision for a boundary, the same on every rank."""

import math
import time
from dataclasses import asdict

from pillion.group import gather
from pillion.run.checkpoints.saver import Saver
from pillion.run.cursor import Budget
from pillion.run.ranks.keyvalue import KeyValueGroup
from pillion.run.ranks.meetings import Meetings
from pillion.run.session import Requests, Session


class Decisions:
    def __init__(self, session: Session, saver: Saver) -> None:
        self._session, self._saver = session, saver
        self._meetings = Meetings(session.group) if isinstance(session.group, KeyValueGroup) else None

    def at_boundary(self, budget: Budget) -> Requests | None:
        """None in an ordinary step."""
        session, saver = self._session, self._saver
        if not (session.requests.any or self._meetings or saver.retry_at < math.inf):
            return None
        session.requests.any = False
        session.give_warnings()
        saver.deliver(trouble=self._meetings is None)
        if time.monotonic() >= saver.retry_at:
            session.ask(save=True)
        return self._agree(self._meetings, budget) if self._meetings else session.requests.take()

    def close(self) -> None:
        if self._meetings:
            self._meetings.close()

    def _agree(self, meetings: Meetings, budget: Budget) -> Requests | None:
        session, own = self._session, self._session.requests
        own.troubled = self._saver.is_troubled()
        wanted = own.save or own.pause or own.ending or own.proposals or own.troubled
        session.agreed = {}
        if not meetings.is_meeting(bool(wanted) or session.cursor.is_spent(budget)):
            return None
        agreed = Requests()
        for each in gather(session.group, "meeting", asdict(own.take())):
            agreed.add(Requests(**each))
        session.agreed = agreed.proposals
        own.reason = agreed.reason or own.reason
        if agreed.pause:
            session.ask(pause=True)
        if agreed.troubled:
            self._saver.checkpointer.wait()
            self._saver.deliver()
        return agreed
