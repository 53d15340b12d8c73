"""The drill: two whole runs, then resumes of the second, each compared with the first.

Every start goes on to the drill's last step and is killed there, which gives a fault the most time to show. The next
start resumes from an earlier checkpoint, so the second whole run also serves as the first that is killed.
If the two whole runs come apart in training, all is done again under `pillion.deterministic`.
"""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pillion.console import plural
from pillion.errors import listing
from pillion.frameworks import repeatable
from pillion.rehearsal.places import Place, resume_points
from pillion.rehearsal.sandbox import RehearsalFailed, Sandbox, Verdict, sandboxed
from pillion.rehearsal.trace import Difference, Trace, first_difference, irregular
from pillion.store import commit
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder

_MOST_LINES = 8


class _WholeRunsDiffer(Exception):
    def __init__(self, difference: Difference, first: Trace) -> None:
        self.difference, self.first = difference, first


def drill(command: Sequence[str], steps: int | None, say: Callable[[str], None]) -> Verdict:
    numbers = itertools.count(1)

    def announce(what: str) -> None:
        say(f"start {next(numbers)}: {what}")

    try:
        with sandboxed(command) as sandbox:
            return _drill(sandbox, steps, announce, deterministic=False)
    except _WholeRunsDiffer as found:
        difference, first = found.difference, found.first
    if not difference.step or first.take.opening["repeatable"]:
        return _not_deterministic(difference)

    say(f"the whole runs differ from step {difference.step}, so the next starts ask for repeatable kernels")
    try:
        with sandboxed(command) as sandbox:
            sandbox.variables = repeatable.variables(os.environ)
            verdict = _drill(sandbox, steps, announce, deterministic=True)
    except _WholeRunsDiffer as found:
        return _not_deterministic(found.difference)
    except RehearsalFailed as error:  # as when an operation has no repeatable kernel
        failure = ["With repeatable kernels, the drill did not get through:", *str(error).splitlines()]
        return _not_deterministic(difference, failure)
    return _under_repeatable_kernels(verdict, difference, first)


def _drill(sandbox: Sandbox, steps: int | None, announce: Callable[[str], None], *, deterministic: bool) -> Verdict:
    def start(what: str, runs: str, **options: Any) -> Trace:
        announce(what)
        return Trace(sandbox.play(sandbox.plan("drill", runs, deterministic=deterministic, **options)))

    first = start("a whole run", "whole", steps=steps)
    first.take.require_halted()
    end, points = first.places[-1], resume_points(first.places, first.learned_at)
    if not points:
        raise RehearsalFailed(
            f"The run ended after {plural(end.step, 'step')}, and a drill needs a step on each side of a "
            "checkpoint. Let the script's loop take two or more."
        )

    killed = f"killed after step {end.step}"
    second = latest = start(f"a whole run again, {killed}", "killed", halt_at=end, save_at=points[0])
    second.take.require_halted()
    unsteady = irregular(first, second)
    if difference := first_difference(first, second, first.places[0], unsteady, "in the first run"):
        raise _WholeRunsDiffer(difference, first)

    lost: dict[str, int] = {}
    for point, following in zip(points, [*points[1:], None], strict=True):
        _discard_after(point, Path(latest.take.opening["folder"]))
        latest = start(f"from the checkpoint of step {point.step}, {killed}", "killed", halt_at=end, save_at=following)
        lost |= _lost_variables(first, second, latest, point)
        difference = first_difference(first, latest, point, unsteady, "without the kill")
        if difference or latest.take.status is not None:
            return _inexact(point, difference, latest, lost)
    return _exact(first, points, latest, lost)


def _discard_after(point: Place, folder: Path) -> None:
    """The end of a loop saves, and so may the script. Had the kill come sooner, those checkpoints would not exist."""
    for path in reversed(checkpoint_paths(RunFolder(folder).checkpoints)):
        saved = SavedCheckpoint(path)
        if (saved.kind, saved.step, saved.epoch, saved.manifest["batch"]) == ("resume", *point[1:4]):
            return _require_healthy(saved)
        commit.remove(saved)
    raise RehearsalFailed(
        f"The checkpoint of step {point.step} could not be written to {folder}. Set TMPDIR to a folder with more room."
    )


def _require_healthy(saved: SavedCheckpoint) -> None:
    if not saved.healthy:
        raise RehearsalFailed(
            f"By step {saved.step}, {listing(saved.outline['nonfinite'], 3)} had turned non-finite, and no run resumes "
            f"from such a checkpoint. Drill the steps before that, with --steps below {saved.step}."
        )


def _lost_variables(first: Trace, second: Trace, resumed: Trace, point: Place) -> dict[str, int]:
    """Those that are set up before the loop, agree in the whole runs, and have another value just after a resume.

    Each has its `Seen.rank`.
    """
    expected, again = first.variables_at(point), second.variables_at(point)
    return {
        expected[label][1]: expected[label][2]
        for label, (digest, *_) in resumed.variables_at(point).items()
        if label in expected and expected[label] == again.get(label) and expected[label][0] != digest
    }


def _under_repeatable_kernels(verdict: Verdict, difference: Difference, first: Trace) -> Verdict:
    """`difference` and `first` are from the script as it stands."""
    kernels = f"As the script stands, two whole runs differ from step {difference.step}."
    advice = "To get the same bits in every run, call pillion.deterministic() at the top of the script."
    if not verdict.passed:
        return Verdict(False, verdict.headline, [*verdict.details, f"{kernels} All this is with repeatable kernels."])
    details = [f"{kernels} With repeatable kernels it is {verdict.headline}.", *verdict.details, advice]
    warned = [each for each in _warnings(first) if each not in details]
    return Verdict(True, "the resume is exact; your kernels are not repeatable", [*details, *warned])


def _not_deterministic(difference: Difference, failure: Sequence[str] = ()) -> Verdict:
    if not difference.step:
        advice = ["They differ before any training. Seed every generator before the model and the data are built."]
    else:
        advice = list(failure) or [
            "They do with repeatable kernels too. Seed every generator (Python's, NumPy's, the framework's, and each "
            "default_rng()). Then look for the order of a set or a directory listing, and for custom kernels that add "
            "in any order."
        ]
    details = [*_shortened(difference.lines), *advice]
    if not difference.in_state:
        details.append("If the metric reads a clock, put a word such as `time` or `speed` in its name to leave it out.")
    headline = f"not deterministic: two runs that nothing interrupted first differ at step {difference.step}"
    return Verdict(False, headline, details)


def _inexact(point: Place, difference: Difference | None, resumed: Trace, lost: dict[str, int]) -> Verdict:
    headline = f"inexact resume: two whole runs agree, but the run resumed from step {point.step} "
    headline += f"first differs at step {difference.step}" if difference else "does not go on"
    details = _shortened(difference.lines) if difference else resumed.take.failure().splitlines()
    if lost:
        details.append(f"Not tracked, and not brought back by the resume: {_named(lost)}.")
    if lost and difference:
        details.append("Pass what training depends on to run.track. A variable then lives on its namespace: s.total.")
    elif difference and not resumed.warnings:
        details.append("None of the script's variables shows a loss. Look for state inside a library or in a file.")
    return Verdict(False, headline, [*details, *_warnings(resumed)])


def _exact(first: Trace, points: list[Place], resumed: Trace, lost: dict[str, int]) -> Verdict:
    end, opening = first.places[-1], first.take.opening
    extent = f"all {end.step:,} steps" if end.closed else f"the first {end.step:,} steps"
    resumes = " and from step ".join(str(each.step) for each in points)
    details = [f"Two whole runs and the resumes from step {resumes} have the same tracked state and metrics."]
    if not end.closed and any(each.in_pass for each in first.places) and end.epoch < 2:
        length = next(filter(None, (each.batches for each in first.boundaries)), None)
        more = f"--steps {3 * length + 1}" if length else "more --steps"
        details.append(f"Note: fewer than two epochs ended, so the code between epochs is not proved. Try {more}.")
    if first.learned_at is None:
        more = "Track what trains" if end.closed else "Give --steps that reach past the start of learning"
        details.append(f"Note: no weight changed in these steps, so they say nothing about training. {more}.")
    if stateful := {name: rank for name, rank in lost.items() if rank == 0}:
        details.append(f"Note: a resume does not bring back {_named(stateful)}. That may matter later: track it.")
    if opening["real_folder"] != resumed.take.opening["real_folder"]:
        details.append("Note: the script names another folder at each start, so outside a drill it begins a new run.")
    elif opening["resume"] in ("fresh", "never"):
        details.append(f'Note: the drill overrode resume="{opening["resume"]}", with which a rerun does not resume.')
    return Verdict(True, f"exact: {extent}, bit for bit", [*details, *_warnings(resumed)])


def _named(ranks: Mapping[str, int]) -> str:
    return listing(sorted(ranks, key=ranks.__getitem__))


def _warnings(trace: Trace) -> list[str]:
    return _shortened([f"The run warned: {message}" for message in dict.fromkeys(trace.warnings)])


def _shortened(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], f"and {len(lines) - _MOST_LINES} more"]
