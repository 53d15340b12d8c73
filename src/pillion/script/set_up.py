"""What the script does between `run.track` and its loop. In a resumed run, the tracked things are trained by then."""

from collections.abc import Iterator

from pillion.frameworks.adapter import dotted
from pillion.script import bytecode
from pillion.script.frames import Frame, Script

_COPYING = ("deepcopy", "state_dict", "clone")


def copies(script: Script) -> Iterator[tuple[str, str]]:
    """The names of each copy and of its original, where one function has both the `track` and the copying."""
    for frame in script.frames:
        done = _before_loop(script, frame)
        tracked: set[tuple[str, ...]] = set()
        for place, call in enumerate(done):
            if call.how == "call" and call.path[-1] in ("track", *_COPYING):
                given = {each.path for each in done[:place] if bytecode.is_within(each, call)}
                if call.path[-1] == "track":
                    tracked |= given
                elif originals := tracked & {*given, call.path[:-1]}:
                    targets = (
                        each.path if each.how == "assign" else each.path[:-1]
                        for each in done[place:]
                        if each.how == "assign" or each.path[-1] == "load_state_dict"
                    )
                    yield dotted(next(targets, ())), dotted(originals.pop())


def stale_names(script: Script) -> set[str]:
    """The variables that were passed to `track`, and not assigned since, as by `params = s.params`."""
    found: set[str] = set()
    for frame in script.frames:
        done = _before_loop(script, frame)
        for access in done:
            if access.how == "call" and access.path[-1] == "track":
                found.update(dotted(each.path) for each in done if bytecode.is_within(each, access))
            elif access.how == "assign":
                found.discard(dotted(access.path))
    return found


def _before_loop(script: Script, frame: Frame) -> list[bytecode.Access]:
    end = min([frame.offset, *(loop.first for each, loop in script.loops if each is frame)])
    return [each for each in bytecode.accesses(frame.code) if each.offset < end]
