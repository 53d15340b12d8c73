"""What the mirror's tests share: a loop that is quick to run, and a file system that they can watch and break."""

import random

import numpy as np
from fsspec.implementations.local import LocalFileSystem

import pillion


def train(path, url, steps, *, each=lambda run: None, every=2, keep=2, plugins=(), mirror=None, **options):
    """Every value depends on Python's global generator, from which the retries of cloud clients draw too."""
    random.seed(0)
    plugins = [pillion.Checkpoint(every=every, keep=keep), *plugins]
    plugins += [pillion.Mirror(url=url, **mirror or {})] if url else []
    with pillion.Run(path, plugins=plugins, defaults=False, **options) as run:
        s = run.track(w=np.zeros(3), other=np.zeros(2))
        for _ in run.steps(steps):
            s.w += random.random()
            run.log(w=s.w[0])
            each(run)
    return s.w[0]


def expected(steps):
    generator = random.Random(0)
    return np.cumsum([generator.random() for _ in range(steps)]).tolist()


def assert_whole(place, steps):
    run = pillion.open(place)
    assert run.metric("w").steps.tolist() == list(range(1, steps + 1))
    assert run.metric("w").values.tolist() == expected(steps)
    assert run.load("w")[0] == expected(steps)[-1]


def steps_in(place):
    """Of the checkpoints, each of which must be whole."""
    found = pillion.open(place).checkpoints()
    for each in found:
        each.verify()
    return [each.step for each in found]


class Watched(LocalFileSystem):
    """`watched://<path>` is a folder, and `before` is told of each request. It may raise, or wait."""

    protocol = "watched"

    @staticmethod
    def before(request, path):
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("watched://").rpartition("@")[2])

    def put_file(self, source, target, **options):
        Watched.before("put", target.replace("/.tmp-", "/"))
        super().put_file(source, target, **options)

    def get_file(self, source, target, **options):
        Watched.before("get", source)
        super().get_file(source, target, **options)

    def rm_file(self, path):
        Watched.before("delete", path)
        super().rm_file(path)

    def ls(self, path, **options):
        Watched.before("list", path)
        return super().ls(path, **options)
