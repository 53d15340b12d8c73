import shutil

import pytest

from pillion.run.record import environment, sources

pytest.register_assert_rewrite("tests.chaos.disk.job")


@pytest.fixture(autouse=True)
def one_script_with_a_diff(monkeypatch, tmp_path_factory):
    """Or a run would copy every test that has been imported, and depend on the state of this checkout."""
    monkeypatch.setattr(sources, "own_modules", lambda: {"script": __file__})
    (checkout := tmp_path_factory.mktemp("checkout")).joinpath(".git").touch()
    monkeypatch.setattr(environment, "_upwards", lambda _: [checkout])
    monkeypatch.setattr(environment, "_run_git", lambda _, command, *__: f"{command} of the script\n")


@pytest.fixture
def scratch(tmp_path):
    """Returns a path at which there is nothing, the same one each time."""

    def cleared():
        shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
        return tmp_path / "scratch"

    return cleared
