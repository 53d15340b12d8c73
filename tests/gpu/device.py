"""Where these tests run. Without a GPU they are skipped, unless GPU_TESTS_DEVICE says otherwise.

With "cuda" they fail there. With "cpu" all that can run on a CPU do, which shows only that their own code works.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEVICE = os.environ.get("GPU_TESTS_DEVICE") or "cuda"

needs_device = pytest.mark.skipif(
    not (os.environ.get("GPU_TESTS_DEVICE") or torch.cuda.device_count()), reason="needs a CUDA device"
)
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="means nothing on a CPU")


def python(folder, *arguments, **variables):
    """A process of its own, for what a fork cannot show: the command line, and how the interpreter ends."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    environment = os.environ | {"PYTHONPATH": path, **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
