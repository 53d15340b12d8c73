import contextlib
import operator
import sys

import pytest

from tests.forking import Server


@pytest.fixture(scope="session")
def server():
    """A process that has imported the trainers, which takes longer than most tests."""
    late = ("sklearn.datasets", "pytorch_lightning", "tensorboard.summary.writer.event_file_writer")
    server = Server("tests.integrations.cases", "tests.integrations.examples", *late)
    yield server
    server.close()


@pytest.fixture
def check(server, tmp_path):
    """Calls a function there, by its name in this folder, with an empty folder as its first argument."""
    return lambda name, *args: server.call(_check, name, tmp_path, *args)


def _check(name, folder, *args):
    with contextlib.chdir(folder):
        operator.attrgetter(name)(sys.modules["tests.integrations"])(folder, *args)
