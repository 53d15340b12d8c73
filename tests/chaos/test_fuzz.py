"""Whatever a file holds, and though its checksums are right, only a `PillionError` comes out of its readers."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.fuzzing import driver
from tests.chaos.fuzzing.mutation import Put
from tests.chaos.fuzzing.targets import TARGETS
from tests.harness import in_child

GUIDED_SECONDS = 60
CHEAP = ("safetensors_header", "durations", "opening", "plugin_options", "toml", "json", "model_file")

FOUND = {
    "manifest": [Put("best", 0.5), Put("best", [{}]), Put("attempt", 10**400)],
    "journal": [Put("epilogue", {"offset": 0}), Put("offset", "x"), Put("offset", 0.5), Put("once", 1)],
    "own_part_indexed": [Put("cursor", None), Put("openings", [{"is": "bytes", "value": "5b5d"}])],
    "own_part_replayed": [Put("has_uint32", None)],
    "opening": [
        Put("dtype", "9" * 5000),
        Put("key", {"is": "tuple", "value": ["9" * 5000, {"is": "bytes", "value": ""}]}),
    ],
    "safetensors_header": [Put("shape", [1 << 70, "x"]), Put("shape", [1 << 40, "x"])],
    "capture_file": [Put("step", {}), Put("attempt", math.inf)],
    "python_structure": [Put("b", math.nan)],
    "torch_structure": [
        *(Put("1.num_batches_tracked", 0), Put("size", [0, 0]), Put(".generator", 1 << 31)),
        Put("0.bias", {"is": "object", "kind": "path", "type": "x:y", "value": "x"}),
        Put("", {"is": "array", "value": "5..generator"}),
        b";\xba$\x16\xba",  # a gradient of integers
    ],
    "jax_structure": [
        Put("key_impl", "x"),
        Put("spec", [{}]),
        Put("spec", ["x", "x"]),
        Put("axes", [["x", 1 << 40, "Auto"]]),
        Put("axes", [["x", 0, "Auto"]]),
        b"=\xf7\x98l\xb4",  # a number for the keywords of a `Partial`
    ],
    "model_file": [Put("name", []), Put("records", 1), Put("version", [])],
    "yaml": [b"a: !!bool x", b"a: !!timestamp x"],
}
"""Inputs that once raised something else."""


@pytest.mark.parametrize("name", TARGETS)
def test_random_edits_and_earlier_findings(name, tmp_path, long):
    count = 1000 if long else 60 if name in CHEAP else 6
    outcome = in_child(driver.at_random, name, tmp_path, count, FOUND.get(name, ()))
    assert outcome.code == 0, outcome.output
    findings, refused = outcome.value
    assert findings == []
    assert refused or name == "index"  # whose readers fall back on the journal


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.usefixtures("only_long")
def test_edits_guided_by_coverage(name):
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", driver.__name__, name, str(GUIDED_SECONDS)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert f"{name}: " in result.stdout
