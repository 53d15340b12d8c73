import gc
import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    JAX_NUM_CPU_DEVICES="4",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    # The fork server has to find tests.warm, in whatever folder the test that starts it has gone to.
    PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])),
)
for name in [name for name in os.environ if name.startswith(("PILLION_", "SLURM_", "TORCHELASTIC_"))]:
    del os.environ[name]

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.harness")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long form of each test that has one, and no other")


def pytest_configure(config):
    """XLA's optimizer takes two thirds of a small JAX test's time, so only the long campaign pays for it."""
    if not config.getoption("--long") and os.environ["JAX_PLATFORMS"] == "cpu":
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        if version("jaxlib").startswith("0.10."):  # a release that lacks the flag would abort
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        chaos = Path(__file__).with_name("chaos")
        chosen = {item for item in items if "long" in item.fixturenames or chaos in item.path.parents}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]
        for item in items:
            item.add_marker(pytest.mark.timeout(0))


def pytest_terminal_summary(terminalreporter, config):
    passed = terminalreporter.stats.get("passed", ()) if config.getoption("--long") else ()
    if runs := [value for report in passed for name, value in report.user_properties if name == "killed run"]:
        from tests.chaos.sigkill.test_campaign import table

        terminalreporter.write(table(runs))


def pytest_collection_finish():
    from pillion.run.record import sources
    from tests import inside

    inside.overlook_this_checkout()
    # These two stand for the user's code. Each run in this process would copy a hundred test files, and mirror them.
    sources._LIBRARIES.update(sys.modules.keys() - {__name__, "tests.models.nets"})
    gc.freeze()  # or each full collection walks through all of torch and JAX


@pytest.fixture(scope="session")
def long(request):
    """Whether this is `make chaos`."""
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def only_long(long):
    """For a test that is too slow for `make test`."""
    if not long:
        pytest.skip("part of `make chaos`")


@pytest.fixture(scope="session")
def with_trainers():
    """A process that has imported the trainers, which takes longer than most tests."""
    from tests.forking import Server

    late = ("sklearn.datasets", "pytorch_lightning", "tensorboard.summary.writer.event_file_writer")
    server = Server("tests.integrations.cases", "tests.integrations.examples", *late)
    yield server
    server.close()


@pytest.fixture(autouse=True)
def _no_accumulation_window_is_left_open():
    """All of a process's `Accelerator`s share one."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()


@pytest.fixture
def path(tmp_path):
    """Where a run can go."""
    return tmp_path / "run"
