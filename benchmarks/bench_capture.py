"""What a `capture` call costs when off and when on, beside nshutils' ActSave."""

import contextlib
import functools
import timeit

import torch
from measuring import Target, in_turns, record, scratch, silenced, sized
from nshutils import ActSave

import pillion

VALUE = torch.rand(8, 64)


def empty(mapping=None, /, **values):
    pass


def per_call(call, count):
    return timeit.timeit("call(x=x)", globals={"call": call, "x": VALUE}, number=count) / count


def turns(calls, count, rounds):
    return in_turns({name: functools.partial(per_call, call, count) for name, call in calls.items()}, rounds)


def off():
    samples = turns({"pillion": pillion.capture, "an empty function": empty, "ActSave": ActSave}, 2000, sized(51, 1))
    record("`capture` while it is off", samples, Target(0.5e-6), limit="an empty function")


def on(folder, count=50):
    rounds = sized(21, 1)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((folder / "raw").open("wb", buffering=0))
        for context in (silenced(), pillion.capturing(folder / "pillion"), ActSave.enabled(folder / "actsave")):
            stack.enter_context(context)
        bare = {"appending the bytes": lambda x: file.write(x.numpy().tobytes())}
        samples = turns({"pillion": pillion.capture, **bare, "ActSave": ActSave}, count, rounds)
    captured = pillion.open_captures(folder / "pillion")["x"]
    assert len(captured) == count * rounds and torch.equal(captured[-1], VALUE)
    record("`capture` of 2 KB", samples, Target(100e-6), limit="appending the bytes")


if __name__ == "__main__":
    off()
    with scratch() as folder:
        on(folder)
