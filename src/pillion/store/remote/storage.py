"""The objects below a URL. Errors name the mirror and never its credentials; listed names never lead outside it."""

import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pillion import console
from pillion.errors import StorageError, UsageError
from pillion.store import files
from pillion.store.remote.courier import Courier, CourierProcess

TIMEOUT = 30.0
"""Seconds that a request may take, besides the time for its bytes."""

_SLOWEST = 1 << 18  # bytes a second
_IN_PROCESS = ("file", "local", "memory")
_LOGIN = re.compile(r"(?<=://)([^/:]*:.*|[^/]*)@")
_QUERY = re.compile(r"\?(.*=.*)")
_UNSAFE = re.compile(r"(^|/)\.{0,2}(/|$)|[\\\x00-\x1f\ud800-\udfff]")


def shown(url: str) -> str:
    return _QUERY.sub("?***", _LOGIN.sub("***@", url))


def is_safe(name: str) -> bool:
    return not _UNSAFE.search(name)


def require_fsspec() -> Any:
    try:
        import fsspec
    except ImportError:
        raise UsageError('A mirror needs fsspec: pip install "pillion[mirror]".') from None
    return fsspec


def temporary_folder() -> Path:
    with files.explained("write to", Path("the system's temporary folder")):
        return Path(tempfile.mkdtemp(prefix="pillion-mirror-"))


class Storage:
    """With `apart`, a cloud client is kept out of this process. Small objects pass through files in `scratch`."""

    def __init__(
        self, url: str, options: dict[str, Any], scratch: Path, *, timeout: float = TIMEOUT, apart: bool = False
    ) -> None:
        fsspec = require_fsspec()
        self.shown, self.scratch, self.timeout = shown(url).rstrip("/"), scratch, timeout
        self._secrets = sorted({text for text in _secrets(url, options) if len(text) > 3}, key=len, reverse=True)
        protocol = fsspec.utils.get_protocol(url)
        # A file system that the script registered exists in this process only.
        apart = apart and protocol in fsspec.available_protocols() and protocol not in _IN_PROCESS
        self._courier = (CourierProcess if apart else Courier)(url, options)
        self._busy = threading.Lock()

    def children(self, folder: str) -> list[str]:
        return self._ask("list", folder, ["children", folder])

    def sizes(self, folder: str) -> dict[str, int]:
        """Every object below a folder."""
        found = self._ask("list", folder, ["sizes", folder])
        return {name: size for name, size in found.items() if name.startswith(f"{folder}/") and is_safe(name)}

    def get(self, name: str, path: Path, size: int = 0) -> bool:
        """False if there is no such object. `path` appears whole or not at all."""
        with files.explained("write", path):
            files.make_folder(path.parent)
            partial = path.with_name(files.TEMPORARY + path.name)
            try:
                partial.unlink(missing_ok=True)  # it could be a link
                if not self._ask("download", name, ["get", name, str(partial)], size):
                    return False
                with partial.open("rb") as file:
                    files.sync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return True

    def read(self, name: str, size: int = 0) -> bytes | None:
        with self._temporary() as file:
            found = self._ask("download", name, ["get", name, file.name], size)
            return Path(file.name).read_bytes() if found else None

    def put(self, path: Path, name: str) -> int:
        with files.explained("read", path):
            size = path.stat().st_size
        self._ask("upload", name, ["put", str(path), name], size)
        return size

    def write(self, name: str, data: bytes) -> None:
        with files.explained("write to", self.scratch), self._temporary() as file:
            file.write(data)
            file.flush()
            self.put(Path(file.name), name)

    def move(self, name: str, target: str, size: int) -> None:
        self._ask("move", name, ["move", name, target], size)

    def delete(self, name: str) -> None:
        self._ask("delete", name, ["delete", name])

    def close(self) -> None:
        self._courier.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _temporary(self) -> Any:
        with files.explained("write to", self.scratch):
            self.scratch.mkdir(parents=True, exist_ok=True)
            return tempfile.NamedTemporaryFile(dir=self.scratch)

    def _ask(self, action: str, name: str, request: list[Any], size: int = 0) -> Any:
        with self._busy:
            reply = self._courier.ask(request, self.timeout + size / _SLOWEST)
        if "error" not in reply:
            return reply["value"]
        cause = reply["error"]
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        cause = console.printable(shown(cause)[:300]).rstrip(".")
        if reply["kind"] == "ImportError":
            package = re.search(r"(?i)install ([\w-]+)", cause)
            command = f": pip install {package[1]}" if package else ""
            raise UsageError(f"{self.shown} needs another package ({cause}){command}.")
        raise StorageError(f"Could not {action} {self.shown}/{name} ({reply['kind']}: {cause}).")


def _secrets(url: str, options: object) -> Iterator[str]:
    """What a client's error might repeat: the URL's login and query, and the options that are not addresses."""
    for match in (_LOGIN.search(url), _QUERY.search(url)):
        for text in (match[1], match[1].partition(":")[2], *re.split(r"[:/&=]", match[1])) if match else ():
            yield from (text, unquote(text))
    if isinstance(options, str):
        yield from _secrets(options, None) if "://" in options else [options]
    elif isinstance(options, dict | list | tuple):
        for each in options.values() if isinstance(options, dict) else options:
            yield from _secrets("", each)
