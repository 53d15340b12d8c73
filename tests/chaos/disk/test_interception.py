"""The other tests reach every file operation only if `Interception` sees them all. strace says whether it does."""

import collections
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_SCRIPT = """
import sys
from pathlib import Path
from tests.chaos.disk import interception, job
with interception.Interception(root := Path(sys.argv[1])) as seen:
    job.train(root / "runs/a", 4, size=job.LARGE)
    job.train(root / "runs/a", size=job.LARGE)
print(*(each.kind for each in seen.operations))
"""
_KINDS = {
    "open": "open|creat",
    "read": "p?read(v|64|v2)?$",
    "write": "p?write|sendfile|copy_file_range|splice|fallocate|mmap",
    "truncate": "f?truncate",
    "sync": "f(data)?sync|sync_file_range",
    "rename": "rename",
    "link": "(sym)?link",
    "remove": "unlink|rmdir",
    "mkdir": "mkdir",
    "utime": "utime",
}
_HARMLESS = re.compile(r".*stat|close|lseek|ioctl|fcntl|flock|getdents|fadvise|readlink|execve")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.usefixtures("only_long")
def test_strace_finds_no_other_operation(path, tmp_path):
    path.mkdir()
    command = ["strace", "-ffy", "-s0", "-o", tmp_path / "trace", sys.executable, "-c", _SCRIPT, path]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[3])
    lines = [line for file in tmp_path.glob("trace.*") for line in file.read_text().splitlines() if str(path) in line]
    lines = ["open(" if "F_DUPFD" in line else line for line in lines]  # a folder that is listed by its descriptor
    calls = [line.partition("(")[0] for line in lines if not _HARMLESS.match(line.partition("(")[0])]
    traced = collections.Counter(next((k for k, name in _KINDS.items() if re.match(name, c)), c) for c in calls)
    seen = collections.Counter(done.stdout.replace("create", "open").split())
    del seen["stat"]
    seen["open"] += seen.pop("list")  # to list a folder is to open it
    assert traced == seen
    assert seen.keys() >= {"read", "write", "sync", "rename", "link", "remove", "mkdir"}
