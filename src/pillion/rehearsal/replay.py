"""The replay: runs the user's command in a scratch fork up to one step, and compares that with the journal."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pillion.errors import UsageError, listing
from pillion.history.changes import changes
from pillion.history.fork import fork
from pillion.history.outline import Outline
from pillion.history.reader import History
from pillion.rehearsal.findings import findings
from pillion.rehearsal.replay_probe import folder_of
from pillion.rehearsal.sandbox import RehearsalFailed, Verdict, sandboxed
from pillion.rehearsal.trace import Logged, agree, logged, spelled
from pillion.state import config
from pillion.store import files
from pillion.store.folder import RunFolder


def replay(path: Path, step: int, command: Sequence[str], output: Path | None, say: Callable[[str], None]) -> Verdict:
    run = History(path)
    if step > run.step + 1:  # the step that an error or a kill cut short is not counted, and can be replayed
        raise UsageError(f"{run.path} has come to step {run.step}, so there is no step {step} to replay.")
    earlier = [each for each in run.checkpoints() if each.kind == "resume" and each.healthy and each.step < step]
    start = earlier[-1].step if earlier else 0

    with _claimed(output, run.path, step) as folder, sandboxed(command) as sandbox:
        plan = sandbox.plan("replay", "fork", step=step, output=str(folder))
        if earlier:
            say(f"replaying step {step} from the checkpoint of step {start}")
            fork(run.path, plan.run(1), earlier[-1])
        else:
            say(f"replaying step {step} from the beginning, since no resume point before it is left")
        take = sandbox.play(plan)
        take.require_halted()
        again = History(take.opening["folder"])
        if len(take.reports[0]) < 2:
            raise RehearsalFailed(f"The script ended before step {step}. Give the command that made {run.path}.")

        first, second = (
            logged(each for each in history.events() if start < each.step <= step) for history in (run, again)
        )
        verdict = _compare(first, second, step, _changes_since(run, again, start, step))
        for rank, (_, facts) in enumerate(take.reports):
            lines = [f"the step raised {facts['error']}"] if facts["error"] else []
            if facts["compiled"] and not verdict.passed:
                lines.append("to be captured, the step ran uncompiled, which can round and draw differently")
            lines += findings(folder_of(folder, rank), facts)
            verdict.details += [f"rank {rank}: {line}" if len(take.reports) > 1 else line for line in lines]
        return verdict


def _changes_since(run: History, again: History, start: int, step: int) -> list[str]:
    """The config keys and settings in which the replay differs from the run as it was during these steps."""
    outline = Outline(RunFolder(run.path))
    starts = {each.start.step: each.start.config for each in outline.segments}
    held = [each for at, each in starts.items() if at <= start][-1:]
    held += [each for at, each in starts.items() if start < at < step]
    recorded = changes(outline)
    since = {each.key: f" (changed at step {each.step})" for each in recorded if each.step > start}
    found = [change for each in held for change in config.changes(each, again.config)]
    found.sort(key=lambda change: change[0] not in since)
    # Settings are taken as a run resumes, so the replay has its own from `start` on.
    taken, again_taken = (
        {(each.step, each.key): (each.before, each.after) for each in listed if each.of == "settings"}
        for listed in (recorded, changes(Outline(RunFolder(again.path))))
    )
    found += [(key, *pair) for (at, key), pair in again_taken.items() if taken.get((at, key)) != pair]
    found += [
        (key, new, old)
        for (at, key), (old, new) in taken.items()
        if start < at <= step and (at, key) not in again_taken
    ]
    lines = (
        f"{key} is {config.show(now)}, and was {config.show(then)}{since.get(key, '')}" for key, then, now in found
    )
    return list(dict.fromkeys(lines))


def _compare(first: Logged, second: Logged, step: int, changed: list[str]) -> Verdict:
    """The replay halts before the code that follows the step, which may have logged more under its number."""
    shared = {key: (first[key][: len(values)], values) for key, values in sorted(second.items()) if key in first}
    if differing := [key for key, (old, new) in shared.items() if not agree(old, new)]:
        at = differing[0][0]
        lines = [
            f"{name} is {spelled(shared[at, name][1])}, and was {spelled(shared[at, name][0])}"
            for each, name in differing
            if each == at
        ]
        advice = "what follows may not be what happened then; `pillion drill` finds state that is not tracked"
        if changed:
            advice = f"{listing(changed, 4)}; give the command of that time, or look for another cause with the drill"
        return Verdict(False, f"step {step} did not reproduce the journal: step {at} differs", [*lines[:4], advice])
    if values := [f"{name} {spelled(new)}" for (at, name), (_, new) in shared.items() if at == step]:
        return Verdict(True, f"step {step} reproduced the journal: {', '.join(values[:4])}", [])
    before = f"; the steps up to {max(shared)[0]} reproduced it" if shared else ""
    return Verdict(True, f"step {step} was replayed, and the journal has no values of it to compare{before}", [])


@contextlib.contextmanager
def _claimed(output: Path | None, run: Path, step: int) -> Iterator[Path]:
    """A new folder for the captures, which goes again if none come."""
    if output is None:
        names = (f"replay-{run.resolve().name}-{step}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
        output = Path(next(name for name in names if not os.path.lexists(name)))
    output = files.local(output)
    if output.resolve().is_relative_to(run.resolve()):
        raise UsageError(f"{output} lies inside the run, which a replay leaves as it is. Name another with --output.")
    with files.explained("write captures to", output):
        if os.path.lexists(output) and not (output.is_dir() and not os.listdir(output)):
            raise UsageError(f"{output} already exists. Give --output a new or empty folder.")
        existed = output.exists()
        output.mkdir(parents=True, exist_ok=True)
    try:
        yield output
    finally:
        if not existed:
            with contextlib.suppress(OSError):
                output.rmdir()
