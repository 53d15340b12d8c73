"""Turns each rank's requests into those that all act on."""

from dataclasses import asdict, replace
from typing import Any

from pillion.errors import UsageError, listing
from pillion.group import together
from pillion.run.inbox import Inbox, Requests
from pillion.run.ranks.keyvalue import KeyValueGroup
from pillion.run.ranks.meetings import Meetings
from pillion.run.ranks.stalls import SAME_STEPS
from pillion.run.stage import LoopState


class Agreement:
    """Most requests take a meeting, at which the loop waits for all ranks. The saves of a long run do not.

    One that is due by the clock is appointed a few steps ahead. One that is due by a schedule needs no word at all,
    once a meeting has shown that every rank has that schedule.
    """

    def __init__(self, group: KeyValueGroup, inbox: Inbox, state: LoopState) -> None:
        self._group, self._inbox, self._state = group, inbox, state
        self._meetings, self._appointments = Meetings(group), Meetings(group, ahead=True)
        self._common_schedule: str | None = None
        self._is_appointed = False

    def take(self, *, bad_save: bool) -> Requests | None:
        """Called at every boundary. The same on each rank, and None where there is nothing to do."""
        inbox, cursor, own = self._inbox, self._state.cursor, self._inbox.requests
        schedule, is_time = inbox.schedule, inbox.is_time_to_save
        inbox.schedule, inbox.is_time_to_save, inbox.agreed = None, False, {}
        self._is_appointed |= self._appointments.is_meeting(is_time and not self._is_appointed)
        # As on one rank, the clock never saves between a pass and its tail.
        is_due = self._is_appointed and cursor.batch != self._state.steps_in_pass
        self._is_appointed &= not is_due
        if schedule and schedule == self._common_schedule:
            is_due = True
        elif schedule:
            own.save = True
        has_request = own.save or own.pause or own.ending or own.proposals or bad_save or cursor.is_spent(cursor.budget)
        self._group.advance()
        is_meeting = self._meetings.is_meeting(bool(has_request))
        self._group.advance()
        if not is_meeting:
            return Requests(save=True) if is_due else None
        word = [asdict(replace(inbox.take(), bad_save=bad_save)), schedule, cursor.step]
        requests, common = together(self._group, "meeting", lambda: word, _add_up)
        agreed, self._common_schedule = Requests(**requests), common or self._common_schedule
        agreed.save |= is_due
        inbox.agreed = agreed.proposals
        inbox.ask(pause=agreed.pause, reason=agreed.reason)
        return agreed

    def close(self) -> None:
        self._meetings.close()
        self._appointments.close()


def _add_up(words: list[Any]) -> list[Any]:
    """The sum of the requests, and the schedule if all ranks have named the same."""
    requests, schedules, steps = zip(*words, strict=True)
    if len(set(steps)) > 1:
        places = listing([f"rank {steps.index(step)} at step {step}" for step in dict.fromkeys(steps)], 4)
        raise UsageError(f"The ranks have met at different steps: {places}. {SAME_STEPS}")
    agreed = Requests()
    for each in requests:
        agreed.add(Requests(**each))
    return [asdict(agreed), schedules[0] if len(set(schedules)) == 1 else None]
