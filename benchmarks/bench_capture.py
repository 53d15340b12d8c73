"""What a `capture` call costs when off and when on, beside nshutils' ActSave (if installed) and the machine's limit."""

import argparse
import contextlib
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import torch

import pillion

try:
    from nshutils import ActSave
except ImportError:
    ActSave = None

VALUE = torch.rand(8, 64)
PEER_CALLS = 1000


def empty(mapping=None, /, **values):
    pass


def off():
    """Seconds a call: the median of interleaved rounds."""
    calls = {"an empty function": empty, "pillion": pillion.capture} | ({"ActSave": ActSave} if ActSave else {})
    timers = {name: timeit.Timer("call(x=x)", globals={"call": call, "x": VALUE}) for name, call in calls.items()}
    rounds = [{name: timer.timeit(2000) / 2000 for name, timer in timers.items()} for _ in range(51)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def on(folder, count):
    """Seconds of each call, interleaved. ActSave slows with each call, so it stops after `PEER_CALLS`."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((folder / "raw").open("wb", buffering=0))
        stack.enter_context(pillion.capturing(folder / "pillion"))
        calls = {"appending the bytes": lambda x: file.write(x.numpy().tobytes()), "pillion": pillion.capture}
        if ActSave:
            stack.enter_context(ActSave.enabled(folder / "actsave"))
            calls["ActSave"] = ActSave
        times = {name: [] for name in calls}
        for _ in range(count // 100):
            for name, call in calls.items():
                for _ in range(0 if call is ActSave and len(times[name]) >= PEER_CALLS else 100):
                    began = time.perf_counter()
                    call(x=VALUE)
                    times[name].append(time.perf_counter() - began)
    captured = pillion.open_captures(folder / "pillion")["x"]
    assert len(captured) == len(times["pillion"]) and torch.equal(captured[-1], VALUE)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    count = parser.parse_args().calls
    idle = off()
    with tempfile.TemporaryDirectory() as folder:
        busy = on(Path(folder), count)
    print("Off, in microseconds a call (target: under 0.5)")
    for name, seconds in idle.items():
        print(f"  {name:<22}{seconds * 1e6:>10.2f}")
    print("On, 2 KB a call, median microseconds of the first and last 200 calls (target: under 100, and flat)")
    for name, times in busy.items():
        first, last = (statistics.median(each) * 1e6 for each in (times[:200], times[-200:]))
        print(f"  {name:<22}{first:>10.1f}{last:>10.1f}   of {len(times):,}")
    if not ActSave:
        print("For the peer: pip install nshutils")


if __name__ == "__main__":
    main()
