import os
import shutil

import pytest

from tests.test_docs import ROOT, blocks_of


@pytest.fixture
def copy(tmp_path, request):
    """A clone dates every file today, and a fresh heartbeat from another host would count as a live writer."""

    def copy(name):
        target = shutil.copytree(request.module.FILES / name, tmp_path / name, symlinks=True)
        for heartbeat in target.glob("heartbeat"):
            os.utime(heartbeat, (0, 0))
        return target

    return copy


@pytest.fixture(scope="module")
def reader():
    """The reader that `docs/format.md` prints."""
    names = {}
    exec(next(block for block in blocks_of(ROOT / "docs/format.md") if "def read_part" in block), names)
    return names
