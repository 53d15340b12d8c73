"""Faults that are planted in an attempt, to show that each of the campaign's checks can fail."""

import subprocess

from pillion.frameworks import generators
from pillion.store import commit
from pillion.store.journal import Journal


def _nothing(*_):
    pass


def nothing_is_swept():
    commit.sweep = _nothing


def generators_are_not_restored():
    generators.set_global_states = _nothing


def a_step_is_not_recorded():
    append = Journal.append_metrics
    Journal.append_metrics = lambda journal, step, *rest: None if step == 13 else append(journal, step, *rest)


def nothing_is_pruned():
    commit.remove = _nothing


def a_process_outlives_the_run():
    subprocess.Popen(["sleep", "600"], start_new_session=True)


SYMPTOMS = {
    nothing_is_swept: "debris",
    generators_are_not_restored: r"other \['state'|not exact",
    a_step_is_not_recorded: r"other \['metrics'\]",
    nothing_is_pruned: r"other \['best'",
    a_process_outlives_the_run: "stray processes",
}
"""What the campaign has to say."""
