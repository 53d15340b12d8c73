"""Stands between Python and the file system, below one folder. `test_interception.py` compares it with strace."""

import builtins
import contextlib
import io
import os
import threading
from collections import Counter
from typing import NamedTuple
from unittest import mock

_KINDS = {
    "stat": ("stat", "lstat", "fstat", "readlink"),
    "list": ("listdir", "scandir"),
    "read": ("read", "pread", "preadv"),
    "write": ("write", "writev", "pwrite", "sendfile"),
    "truncate": ("truncate", "ftruncate"),
    "sync": ("fsync", "fdatasync"),
    "rename": ("rename", "replace"),
    "link": ("link", "symlink"),
    "remove": ("unlink", "remove", "rmdir"),
    "mkdir": ("mkdir",),
    "utime": ("utime",),
}
CHANGES = {"create", "write", "truncate", "sync", "rename", "link", "remove", "mkdir"}


class Operation(NamedTuple):
    """Named so that it is the same in the next run, however the threads interleave."""

    kind: str
    path: str
    count: int


class Interception:
    """Lists the operations, and makes them one at a time. A subclass overrides `perform`."""

    def __init__(self, root):
        self.root = str(root)
        self.operations = []
        self._counts = Counter()
        self._paths = {}
        self._lock = threading.RLock()
        self._inside = False

    def perform(self, operation, function, *args, **kwargs):
        return function(*args, **kwargs)

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        new = {name: self._wrapped(kind, getattr(os, name)) for kind, name in _functions()}
        self._patches.enter_context(mock.patch.multiple(os, **new, open=self._opener(os.open), close=self._closer()))
        opener = self._file_opener(io.open)
        for module in (io, builtins):
            self._patches.enter_context(mock.patch.object(module, "open", opener))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def _path(self, target, folder=None):
        """None for what lies elsewhere."""
        if isinstance(target, int):
            return self._paths.get(target)
        path = os.path.abspath(os.path.join(self._paths.get(folder, ""), os.fsdecode(target or "")))
        return path if f"{path}/".startswith(f"{self.root}/") else None

    def _call(self, kind, path, function, *args, **kwargs):
        with self._lock if path else contextlib.nullcontext():
            if path is None or self._inside:
                return function(*args, **kwargs)
            name = os.path.relpath(path, self.root)
            self._counts[kind, name] += 1
            self.operations.append(operation := Operation(kind, name, self._counts[kind, name]))
            self._inside = True
            try:
                return self.perform(operation, function, *args, **kwargs)
            finally:
                self._inside = False

    def _wrapped(self, kind, function):
        def wrapper(*args, **kwargs):
            target = args[kind in ("rename", "link")] if args else None
            return self._call(kind, self._path(target, kwargs.get("dir_fd")), function, *args, **kwargs)

        return wrapper

    def _opener(self, function):
        def opener(target, flags, mode=0o666, *, dir_fd=None):
            path, kind = self._path(target, dir_fd), "create" if flags & os.O_CREAT else "open"
            descriptor = self._call(kind, path, function, target, flags, mode, dir_fd=dir_fd)
            if path:
                self._paths[descriptor] = path
            return descriptor

        return opener

    def _closer(self):
        def closer(descriptor, function=os.close):
            self._paths.pop(descriptor, None)
            function(descriptor)

        return closer

    def _file_opener(self, function):
        def opener(target, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
            if self._path(target) is None:
                return function(target, mode, buffering, encoding, errors, newline, **options)
            file = _File(self, target, mode.replace("t", ""), **{"opener": os.open, **options})
            if buffering:
                buffered = io.BufferedWriter if file.writable() else io.BufferedReader
                file = (io.BufferedRandom if "+" in mode else buffered)(file)
            return file if "b" in mode else io.TextIOWrapper(file, encoding, errors, newline)

        return opener


def _functions():
    return [(kind, name) for kind, names in _KINDS.items() for name in names if hasattr(os, name)]


class _File(io.FileIO):
    """The built-in one makes its system calls in C, past `os`."""

    def __init__(self, interception, *args, **kwargs):
        self._paths = interception._paths
        super().__init__(*args, **kwargs)

    read, readall = io.RawIOBase.read, io.RawIOBase.readall

    def readinto(self, buffer):
        view = memoryview(buffer).cast("B")
        data = os.read(self.fileno(), len(view))
        view[: len(data)] = data
        return len(data)

    def write(self, data):
        return os.write(self.fileno(), data)

    def truncate(self, size=None):
        os.ftruncate(self.fileno(), size := self.tell() if size is None else size)
        return size

    def close(self):
        if not self.closed:
            self._paths.pop(self.fileno(), None)
        super().close()
