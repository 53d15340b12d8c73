"""The wheel, in an environment that holds its declared dependencies and nothing else."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LOOP = """
import importlib.util, os, sys
import numpy, pillion

assert not any(map(importlib.util.find_spec, ["torch", "jax", "fsspec", "PIL"]))
assert pillion.__file__.startswith(sys.prefix)
[getattr(pillion, name) for name in pillion.__all__]

with pillion.Run("run", plugins=[pillion.Checkpoint(every=2)]) as run:
    s = run.track(total=numpy.zeros(1))
    for step in run.steps(6):
        if step == 5 and not run.resumed:
            os.kill(os.getpid(), 9)
        s.total += step
        run.log(total=s.total[0])
print(run.resumed, s.total[0])
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"]))


def link(requirements, site):
    """Takes them from this environment, so that nothing is downloaded."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            installed = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__", *os.listdir(site)}:
                (site / top).symlink_to(installed.locate_file(top))
            link(installed.requires or (), site)


def test_the_wheel_holds_every_file_of_the_package(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [each for each in (ROOT / "src").rglob("*") if each.is_file() and each.suffix != ".pyc"]
    assert packed == {str(each.relative_to(ROOT / "src")) for each in files}
    assert {"pillion/py.typed", "pillion/__init__.pyi", "pillion/report/vendor/uPlot.LICENSE"} < packed


def test_a_loop_resumes_and_the_commands_work_with_no_framework_installed(wheel, tmp_path):
    def call(program, *arguments, code=0):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        done = subprocess.run([program, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    home = tmp_path / "env"
    python, pillion = home / "bin/python", home / "bin/pillion"
    venv.create(home, symlinks=True)
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    link(project["dependencies"], Path(sysconfig.get_path("purelib", "venv", {"base": home})))

    call(python, "-c", LOOP, code=-signal.SIGKILL)
    assert call(python, "-c", LOOP) == "True 15.0\n"
    assert call(pillion, "--version") == f"pillion {project['version']}\n"
    assert "drill" in call(pillion, "--help")  # imports every command
    assert json.loads(call(pillion, "show", "run", "--json"))["status"] == "finished"
    call(pillion, "verify", "run")
    call(pillion, "report", "run", "-o", "report.html")
    assert "uPlot" in (tmp_path / "report.html").read_text()
