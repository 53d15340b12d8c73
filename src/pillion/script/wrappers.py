"""Finds `enumerate`, `zip` and `islice` around a pillion loop. Each keeps a count that a resume starts again."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pillion.script import bytecode
from pillion.script.bytecode import Access, Jump, is_within
from pillion.script.frames import Frame, Script

LOOPS = ("steps", "epochs", "batches")

_COUNTING = ("enumerate", "zip", "islice")
_PASSING_ON = re.compile(r"iter|tqdm\w*|track|progress\w*|log_every")
_TRAINING = re.compile(r"step|backward|zero_grad|\w*update\w*|finish")


class Wrapper(NamedTuple):
    name: str
    only_shown: bool
    """For `enumerate`: its count only goes into what is printed or logged, or decides when."""


def around_loop(script: Script) -> Iterator[Wrapper]:
    """Those of the `for` that is waiting for an item, and of any that it yields to."""
    for frame in reversed(script.frames):
        for call, arguments in _calls_around(frame, _iterated(frame)):
            if call.path[-1] != "enumerate":
                yield Wrapper(call.path[-1], only_shown=False)
            elif len(script.loops) > 1 or not any(each.path[-1] in ("step", "epoch") for each in arguments):
                yield from _count_of(frame)
        if not frame.is_generator:
            return


def _iterated(frame: Frame) -> list[Access]:
    listed = bytecode.instructions(frame.code)
    place = max((n for n, each in enumerate(listed) if each.offset <= frame.offset), default=0)
    if listed[place].name != "FOR_ITER" or not (start := listed[place - 1].start):
        return []
    return _before(frame, frame.offset, start)


def _before(frame: Frame, offset: int, start: bytecode.Point) -> list[Access]:
    """What runs before that offset and stands after that start: the expression of a `for` or an assignment."""
    return [each for each in bytecode.accesses(frame.code) if each.offset < offset and (each.start or (0, 0)) >= start]


def _calls_around(frame: Frame, expression: list[Access]) -> Iterator[tuple[Access, list[Access]]]:
    calls = [each for each in expression if each.how == "call"]
    loop = next((each for each in calls if each.path[-1] in LOOPS), None)

    def passes_on(call: Access) -> bool:
        name = str(call.path[-1])
        return is_within(loop, call) if loop else name in _COUNTING or bool(_PASSING_ON.fullmatch(name))

    for each in expression:
        if all(passes_on(call) for call in calls if is_within(each, call)):
            if each.how == "call" and each.path[-1] in _COUNTING:
                yield each, [inner for inner in expression if is_within(inner, each)]
            elif each.how == "read" and not loop:  # a variable, such as a progress bar, holds the loop
                earlier = (one for one in reversed(bytecode.accesses(frame.code)) if one.offset < each.offset)
                if made := next((one for one in earlier if one.how == "assign" and one.path == each.path), None):
                    yield from _calls_around(frame, _before(frame, made.offset, made.start or made.end))


def _count_of(frame: Frame) -> Iterator[Wrapper]:
    body = [each for each in bytecode.outline(frame.code) if frame.offset < each.offset <= frame.loops[-1].last]
    accesses = [each for each in body if isinstance(each, Access)]
    count, calls = accesses[0].path[0], [each for each in accesses if each.how == "call"]

    def is_only_shown(use: Access) -> bool:
        if any(bytecode.is_output(call) and is_within(use, call) for call in calls):
            return True
        later = (each for each in body if each.offset > use.offset)
        after = next((each for each in later if isinstance(each, Jump) or getattr(each, "how", "") == "assign"), None)
        if not (isinstance(after, Jump) and after.how == "maybe"):
            return False
        rest = [call for call in calls if call.offset > after.offset]
        guarded = [call for call in rest if call.offset < after.target] or rest
        trains = any(_TRAINING.fullmatch(str(call.path[-1])) for call in guarded)
        return any(map(bytecode.is_output, guarded)) and not trains

    if uses := [each for each in accesses if each.path[0] == count and each.how != "assign"]:
        yield Wrapper("enumerate", all(map(is_only_shown, uses)))
