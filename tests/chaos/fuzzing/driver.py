"""Feeds a target. `python -m tests.chaos.fuzzing.driver TARGET SECONDS` does that under atheris."""

import contextlib
import io
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import psutil

SECONDS, BYTES = 3, 1 << 30
"""What one small input may cost, in processor time and in address space."""


class TooSlow(BaseException):
    pass


def cap_memory(more=BYTES):
    limit = psutil.Process().memory_info().vms + more
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


class Driver:
    """Gives its process over to fuzzing: it caps the memory, and takes the waits out of a run's start and end."""

    def __init__(self, name, folder):
        from tests.chaos.fuzzing.haste import quick_runs
        from tests.chaos.fuzzing.targets import TARGETS

        self._for_good = contextlib.ExitStack()
        self._for_good.enter_context(quick_runs())
        signal.signal(signal.SIGPROF, _too_slow)
        self.target, self.inputs, self.refused, self.findings = TARGETS[name](folder), 0, 0, {}
        self.target.plant(b"")
        with warnings.catch_warnings(action="ignore"):
            for read in self.target.readers:
                read()
        cap_memory()

    def feed(self, data):
        """Notes the first input with which each place in pillion raises anything but a `PillionError`."""
        from pillion import PillionError, PillionWarning

        self.target.plant(data)
        self.inputs, refused = self.inputs + 1, False
        for read in self.target.readers:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(record=True) as said:
                    warnings.simplefilter("always")
                    read()
                refused |= any(each.category is PillionWarning for each in said)
            except PillionError:
                refused = True
            except (Exception, TooSlow) as error:
                frames = traceback.extract_tb(error.__traceback__)
                if frames[-1].filename.endswith("specimens.py"):  # the script's own code, given other values
                    continue
                last = [each for each in frames if "/pillion/" in each.filename or each is frames[0]][-1]
                place = f"{type(error).__name__} at {last.filename.rpartition('/pillion/')[2]}:{last.lineno}"
                self.findings.setdefault(place, f"{place}: {ascii(str(error))[:150]} from {data!r}")
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        self.refused += refused


def _too_slow(number, frame):
    raise TooSlow


def at_random(name, folder, count, known=()):
    """The slice that needs no atheris. Returns the findings, and how many inputs were refused or warned of."""
    driver, chance = Driver(name, folder), random.Random(0)
    for data in known:
        driver.feed(data)
    for _ in range(count):
        data = chance.randbytes(chance.choice((5, 5, 10)))
        if driver.target.seeds:
            text = chance.choice(driver.target.seeds)
            cut, source = chance.randrange(len(text)), chance.randrange(len(text))
            data = text[:cut] + chance.choice((data[:1], text[source : source + 4])) + text[cut + chance.randrange(4) :]
        driver.feed(data)
    return list(driver.findings.values()), driver.refused


def guided(name, seconds):
    """Ends the process, with status 1 if there was a finding."""
    import atheris

    with tempfile.TemporaryDirectory() as scratch, atheris.instrument_imports(["pillion", "yaml", "tomllib"]):
        folder, corpus = Path(scratch, "files"), Path(scratch, "corpus")
        folder.mkdir(), corpus.mkdir()
        driver, chance = Driver(name, folder), random.Random(0)
        for number, seed in enumerate(driver.target.seeds or [chance.randbytes(5) for _ in range(100)]):
            (corpus / str(number)).write_bytes(seed)
        end = time.process_time() + seconds

        def feed(data):
            driver.feed(data)
            if time.process_time() > end:  # libFuzzer's own limit is on the clock, and never returns
                print(f"{name}: {driver.inputs} inputs, {driver.refused} refused", *driver.findings.values(), sep="\n")
                sys.stdout.flush()
                shutil.rmtree(scratch)
                os._exit(bool(driver.findings))

        longest = 600 if driver.target.seeds else 20
        atheris.Setup([name, str(corpus), f"-max_len={longest}", "-rss_limit_mb=0", "-verbosity=0"], feed)
        atheris.Fuzz()


if __name__ == "__main__":
    guided(sys.argv[1], float(sys.argv[2]))
