"""Tells by its name that a value reads a clock or the hardware, so that no second run gives it again."""

import re

_MEASURED = {
    *("time", "times", "timing", "timestamp", "seconds", "secs", "sec", "ms", "duration", "elapsed", "eta", "wall"),
    *("latency", "throughput", "speed", "fps", "sps", "tps", "mfu", "flops", "tflops", "dt", "clock"),
    *("mem", "memory", "rss", "vram", "util", "utilization", "pid"),
    *("minutes", "hours", "runtime", "walltime", "wallclock", "took"),
}


def is_measured(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return not _MEASURED.isdisjoint(words) or (len(words) > 1 and words[-1] in ("s", "second", "minute", "hour"))
