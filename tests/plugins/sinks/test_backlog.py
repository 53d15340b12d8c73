"""What a tracker that cannot forget is sent after a kill."""

import functools

import pillion
from pillion.events import Metrics
from pillion.plugins.sinks.backlog import Backlog
from pillion.store import lineage
from pillion.store.folder import RunFolder
from tests.harness import attempt


def script(drift, run, here):
    for step in run.steps(220):
        run.log(same=step, differs=step + drift)
        here(step)


def test_steps_that_are_computed_again_are_sent_only_where_they_differ(path):
    folder, sent, rounds = RunFolder(path), {}, []
    for drift, kill in ((0, 212), (0.5, 205), (0, None)):
        attempt(functools.partial(script, drift), path, kill, plugins=[pillion.Checkpoint(every=200)], defaults=False)
        backlog, steps = Backlog(folder, lineage.segments(folder), sent), {"same": [], "differs": []}
        backlog.spare()
        for events, sent in backlog.batches():  # noqa: B007
            for name, found in steps.items():
                found += [each.step for each in events if isinstance(each, Metrics) and name in each.values]
        rounds.append(steps)
    assert [each["same"] for each in rounds] == [[*range(1, 213)], [], [*range(213, 221)]]
    assert [each["differs"] for each in rounds[1:]] == [[*range(201, 206)], [*range(201, 206), *range(213, 221)]]
