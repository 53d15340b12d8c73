"""The drill: two whole runs, then resumes of the second, each compared with the first.

Every start goes on to the drill's last step and is killed there, which gives a fault the most time to show. The next
start resumes from an earlier checkpoint, so the second whole run also serves as the first that is killed.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pillion.console import plural
from pillion.errors import listing
from pillion.rehearsal.places import Place, resume_points
from pillion.rehearsal.sandbox import RehearsalFailed, Verdict, sandboxed
from pillion.rehearsal.trace import Difference, Trace, first_difference, irregular
from pillion.store import commit
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder

_MOST_LINES = 8


def drill(command: Sequence[str], steps: int | None, say: Callable[[str], None]) -> Verdict:
    with sandboxed(command) as sandbox:
        say("start 1: a whole run")
        first = Trace(sandbox.play(sandbox.plan("drill", "whole", steps=steps)))
        first.take.require_halted()
        end, points = first.places[-1], resume_points(first.places, first.learned_at)
        if not points:
            raise RehearsalFailed(
                f"The run ended after {plural(end.step, 'step')}, and a drill needs a step on each side of a "
                "checkpoint. Let the script's loop take two or more."
            )

        say(f"start 2: a whole run again, killed after step {end.step}")
        second = latest = Trace(sandbox.play(sandbox.plan("drill", "killed", halt_at=end, save_at=points[0])))
        second.take.require_halted()
        unsteady = irregular(first, second)
        if difference := first_difference(first, second, first.places[0], unsteady, "in the first run"):
            return _not_deterministic(difference)

        lost: dict[str, int] = {}
        for number, (point, following) in enumerate(zip(points, [*points[1:], None], strict=True), 3):
            say(f"start {number}: from the checkpoint of step {point.step}, killed after step {end.step}")
            _discard_after(point, Path(latest.take.opening["folder"]))
            latest = Trace(sandbox.play(sandbox.plan("drill", "killed", halt_at=end, save_at=following)))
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


def _not_deterministic(difference: Difference) -> Verdict:
    if not difference.step:
        advice = "They differ before any training. Seed every generator before the model and the data are built."
    elif difference.rounding:
        advice = (
            "The difference is only rounding, which points to a kernel: try torch.use_deterministic_algorithms(True), "
            "or XLA_FLAGS=--xla_gpu_deterministic_ops=true."
        )
    else:
        advice = (
            "Seed every generator (Python's, NumPy's, the framework's, and each default_rng()). Then look for the "
            "order of a set or a directory listing, and for kernels that add in any order."
        )
    details = [*_shortened(difference.lines), advice]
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
