import gc
import os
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
    parser.addoption("--long", action="store_true", help="run the whole fault campaign, not a slice of it")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        for item in items:
            item.add_marker(pytest.mark.timeout(0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch and JAX


@pytest.fixture(scope="session")
def long(request):
    """Whether this is `make chaos`."""
    return request.config.getoption("--long")


@pytest.fixture
def path(tmp_path):
    """Where a run can go."""
    return tmp_path / "run"
