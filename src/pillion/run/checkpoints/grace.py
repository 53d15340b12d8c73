"""Whether a save fits between a launcher's signal and its SIGKILL."""

import contextlib
import os
import time
from pathlib import Path

from pillion.store import files

DEFAULT_GRACE = 30.0
"""Seconds: torchrun's `--shutdown-timeout` and SLURM's `KillWait`, which a job cannot read."""

_PROBE_BYTES = 64 << 20
_SURELY_FAST_ENOUGH = 10e6
"""Bytes a second. No disk is probed for a state that even this would write in time."""


def shortfall(folder: Path, size: int) -> str | None:
    """A warning if writing `size` bytes into the folder is likely to take longer than the launcher waits."""
    launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM" if "SLURM_JOB_ID" in os.environ else None
    grace = DEFAULT_GRACE
    with contextlib.suppress(KeyError, ValueError):
        grace = float(os.environ["PILLION_GRACE"])
    if launcher is None or size < grace * _SURELY_FAST_ENOUGH or (seconds := _time_to_write(folder, size)) < grace:
        return None
    return (
        f"A save takes about {seconds:.1f} s here ({size / 1e9:.2f} GB a rank), and {launcher} kills the job "
        f"{grace:g} s after its signal, so a pause may lose the steps since the last checkpoint. Give the job more "
        "time (torchrun --shutdown-timeout, sbatch --signal), and set PILLION_GRACE to those seconds."
    )


def _time_to_write(folder: Path, size: int) -> float:
    probe, data = (
        folder / f"{files.TEMPORARY}probe",
        os.urandom(min(size, 1 << 20)) * max(min(size, _PROBE_BYTES) >> 20, 1),
    )
    try:
        began = time.monotonic()
        files.write_durably(probe, data)
        return (time.monotonic() - began) * size / len(data)
    except OSError:
        return 0.0  # the first save will report it
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
