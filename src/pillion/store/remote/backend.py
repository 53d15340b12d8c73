"""The few things that pillion asks of fsspec. Arguments and answers are JSON, so that a courier can carry them."""

import contextlib
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pillion.store import files


class Backend:
    """Names are relative to the URL. Nothing connects before the first request."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        import fsspec

        self._fs, root = fsspec.core.url_to_fs(url, **{"skip_instance_cache": True, **options})
        self._root = root.rstrip("/") + "/"
        # fsspec's object stores are its asynchronous ones. They have no folders, and an object appears whole.
        self._has_folders = not self._fs.async_impl
        self._is_local = getattr(self._fs, "local_file", False)

    def answer(self, request: str, *arguments: Any) -> Any:
        self._fs.invalidate_cache()
        return getattr(self, request)(*arguments)

    def children(self, folder: str) -> list[str]:
        return [posixpath.basename(each["name"].rstrip("/")) for each in self._entries(self._root + folder)]

    def sizes(self, folder: str) -> dict[str, int]:
        path = self._root + folder
        found = self._walk(path) if self._has_folders else self._fs.find(path, detail=True).values()
        return {each["name"].removeprefix(self._root): each["size"] for each in found if each["type"] == "file"}

    def get(self, name: str, path: str) -> bool:
        try:
            self._fs.get_file(self._root + name, path)
        except FileNotFoundError:
            return False
        return True

    def put(self, path: str, name: str) -> None:
        if not self._has_folders:
            self._fs.put_file(path, self._root + name)
            return
        folder, base = posixpath.split(self._root + name)
        temporary = f"{folder}/{files.TEMPORARY}{base}"
        self._fs.makedirs(folder, exist_ok=True)
        self._fs.put_file(path, temporary)
        if self._is_local:
            with open(temporary, "rb") as file:
                files.sync(file.fileno())
        self._fs.mv(temporary, self._root + name)
        if self._is_local:
            files.sync_directory(Path(folder))

    def move(self, name: str, target: str) -> None:
        if self._has_folders:
            self._fs.makedirs(posixpath.dirname(self._root + target), exist_ok=True)
            self._fs.mv(self._root + name, self._root + target)
        else:  # `mv` would read a name such as "a[1].py" as a pattern
            self._fs.cp_file(self._root + name, self._root + target)
        self.delete(name)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._root + name)
        with contextlib.suppress(OSError):  # up to the first folder that is not empty
            while self._has_folders and (name := posixpath.dirname(name)):
                self._fs.rmdir(self._root + name)

    def _walk(self, path: str) -> Iterator[dict[str, Any]]:
        # fsspec's own walk leaves out a folder that it cannot read, and a mirror would look empty.
        for each in self._entries(path):
            if not each.get("islink"):
                yield from self._walk(each["name"]) if each["type"] == "directory" else [each]

    def _entries(self, path: str) -> list[dict[str, Any]]:
        try:
            return [each for each in self._fs.ls(path, detail=True) if each["name"].rstrip("/") != path.rstrip("/")]
        except FileNotFoundError:
            return []
