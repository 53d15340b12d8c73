"""What a disk can hold after a crash. Of a file or a folder, only what was there at its last sync is sure.

An image is a folder as a dict, in which a file is its bytes and a link is its target.
"""

import itertools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.disk.interception import CHANGES, Interception, Operation


@dataclass(frozen=True)
class Moment:
    """The disk just after an operation."""

    after: Operation
    root: int
    versions: dict
    """For each inode, its content at its last sync and after each change since."""

    def after_a_kill(self):
        return self._image(self.root, lambda versions: versions[-1])

    def synced_only(self):
        return self._image(self.root, lambda versions: versions[0])

    def at_random(self, random):
        """Each change to a folder has reached the disk or not. A file may end anywhere, or in zeros."""

        def choose(versions):
            if isinstance(versions[0], dict):
                return _some_changes(versions, random)
            data = random.choice(versions)
            if isinstance(data, bytes) and data.startswith(versions[0]) and random.random() < 0.5:
                torn = data[: random.randint(len(versions[0]), len(data))]
                return random.choice([torn, torn.ljust(len(data), b"\0")])
            return data

        return self._image(self.root, choose)

    def _image(self, inode, choose):
        content = choose(self.versions[inode])
        if isinstance(content, dict):
            return {name: self._image(each, choose) for name, each in sorted(content.items())}
        return content


def _some_changes(versions, random):
    """A rename is one change. No change overtakes an earlier one to the same name."""
    entries = dict(versions[0])
    for before, after in itertools.pairwise(versions):
        touched = {name for name, _ in before.items() ^ after.items()}
        if random.random() < 0.5 and all(entries.get(name) == before.get(name) for name in touched):
            entries = {name: inode for name, inode in entries.items() if name not in touched}
            entries.update(after.items() - before.items())
    return entries


class Recording(Interception):
    """Looks at the real folder after each change. What is there at first counts as synced."""

    def __init__(self, root):
        super().__init__(root)
        self.moments = []
        self._versions = {}
        self._pins = []
        self._look(self.root)
        self._versions = {inode: versions[-1:] for inode, versions in self._versions.items()}

    def __exit__(self, *_):
        super().__exit__()
        for descriptor in self._pins:
            os.close(descriptor)

    def perform(self, operation, function, *args, **kwargs):
        result = None if operation.kind == "sync" else function(*args, **kwargs)
        if operation.kind in CHANGES:
            root = self._look(self.root)
            if operation.kind == "sync":
                inode = os.fstat(args[0]).st_ino
                self._versions[inode] = self._versions[inode][-1:]
            self.moments.append(Moment(operation, root, dict(self._versions)))
        return result

    def _look(self, path):
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(path)  # stands for its inode
            self._versions[target] = (target,)
            return target
        is_folder = stat.S_ISDIR(status.st_mode)
        if status.st_ino not in self._versions:
            self._pins.append(os.open(path, os.O_RDONLY))  # so that no later file gets this inode's number
            self._versions[status.st_ino] = ({} if is_folder else b"",)
        if is_folder:
            content = {name: self._look(os.path.join(path, name)) for name in os.listdir(path)}
        else:
            content = Path(path).read_bytes()
        if content != self._versions[status.st_ino][-1]:
            self._versions[status.st_ino] += (content,)
        return status.st_ino


def lay_out(image, path):
    if isinstance(image, dict):
        path.mkdir()
        for name, each in image.items():
            lay_out(each, path / name)
    elif isinstance(image, str):
        path.symlink_to(image)
    else:
        path.write_bytes(image)
