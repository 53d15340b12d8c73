"""For tests that start thousands of runs."""

import contextlib
import os

import pytest

from pillion.run.record import environment, sources


@contextlib.contextmanager
def quick_runs():
    """No wait for the disk, and no record of the git commit, the packages or the code."""
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "fsync"), (environment.Environment, "_git"), (sources.Sources, "copy_new")):
            patch.setattr(owner, name, lambda *_: None)
        patch.setattr(environment, "_packages", dict)
        yield
