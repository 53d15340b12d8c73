import contextlib
import operator
import sys

import pytest


@pytest.fixture
def check(with_trainers, tmp_path):
    """Calls a function in that process, by its name in this folder, with an empty folder as its first argument."""
    return lambda name, *args: with_trainers.call(_check, name, tmp_path, *args)


def _check(name, folder, *args):
    with contextlib.chdir(folder):
        operator.attrgetter(name)(sys.modules["tests.integrations"])(folder, *args)
