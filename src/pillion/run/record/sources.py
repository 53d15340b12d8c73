"""A snapshot of the user's own source files."""

import itertools
import linecache
import os
import re
import sys
from pathlib import Path
from typing import Any

import xxhash

from pillion import own_code
from pillion.state import masking

MAX_FILE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 16 << 20

_LIBRARIES: set[str] = set()
"""Modules that need no second look. A framework brings thousands."""


class Sources:
    """The script and every imported module that is not part of Python or of an installed package."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[str, str] = {}
        self._left_out: list[str] = []
        self._seen: set[str] = set()
        self._size = 0

    def copy_new(self) -> None:
        """Each file is copied when it is first seen, before the user has edited it for the next run."""
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        base = Path(main).absolute().parent if isinstance(main, str) and _is_own(main) else Path.cwd()
        for module, file in own_modules().items():
            if file not in self._seen:
                self._seen.add(file)
                self._copy(Path(os.path.abspath(file)), base, module)

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(ascii(sorted(self._digests.items())).encode())

    def record(self) -> dict[str, Any]:
        return {"files": self._digests, "left_out": self._left_out}

    def _copy(self, path: Path, base: Path, module: str) -> None:
        name = str(path.relative_to(base)) if path.is_relative_to(base) else f"_elsewhere/{module.replace('/', '_')}.py"
        try:
            size = path.stat().st_size
            if size > MAX_FILE_BYTES or self._size + size > MAX_TOTAL_BYTES:
                self._left_out.append(name)
                return
            data = masking.mask_source(path.read_bytes())
        except OSError:  # a module whose file is gone, or never existed
            return
        self._size += size
        self._digests[name] = xxhash.xxh3_64_hexdigest(data)
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_bytes(data)


def own_modules() -> dict[str, str]:
    """The file of each, the script's first."""
    found = {}
    for name in ("__main__", *itertools.filterfalse(_LIBRARIES.__contains__, list(sys.modules))):
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and _is_own(file):
            found[name] = file
        else:
            _LIBRARIES.add(name)
    return found


def may_loop() -> bool:
    """False only if the user's code can be read, and none of it names a pillion loop."""
    running = (frame.f_code.co_filename for _, frame in own_code.callers())
    texts = ["".join(linecache.getlines(file)) for file in {*own_modules().values(), *filter(_is_own, running)}]
    return not any(texts) or any(re.search(r"\.(steps|epochs|batches)\(", text) for text in texts)


def _is_own(file: str) -> bool:
    return file.endswith(".py") and own_code.is_own(file)
