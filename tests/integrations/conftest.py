import pytest

from tests.forking import Server


@pytest.fixture(scope="session")
def server():
    """A process that has imported the trainers, which takes longer than most tests."""
    server = Server("tests.integrations.lit", "tests.integrations.hugging", "tests.integrations.prepared")
    yield server
    server.close()
