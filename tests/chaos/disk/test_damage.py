"""A flipped bit or a cut in every file of a real run, its mirror and its model files: told of, or of no effect."""

import contextlib
import os
import random
import shutil

import numpy as np
import pytest

import pillion
from pillion.events import Media
from pillion.history.media import file_of
from pillion.models.bundle import bundle
from tests.chaos.disk import job
from tests.cli.shell import call

KINDS = {
    "run": {
        *("run.json", "heartbeat", "events.jsonl", "events.index", "environment.json", "git.diff", "conftest.py"),
        *("manifest.json", "weights.safetensors", "_pillion.safetensors", "0001.capture", "job"),
    },
    "mirror": {
        *("run.json", "jsonl", "environment.json", "git.diff", "conftest.py"),
        *("manifest.json", "weights.safetensors", "_pillion.safetensors", "pins.json", "job"),
    },
}
_DERIVED = ("heartbeat", "events.index", "pins.json")
"""Only in these may `verify` overlook damage, and then no reader's answer may change."""


def kind_of(path):
    return {"media": "job", "events": "jsonl"}.get(path.parent.name, path.name)


@pytest.fixture
def whole(tmp_path):
    """A run of two attempts, with its mirror beside it."""
    root = tmp_path / "whole"
    for steps in (4, job.STEPS):
        job.train(root / "run", steps, plugins=[pillion.Capture(every=3), pillion.Mirror(url=str(root / "mirror"))])
    (root / "run/heartbeat").write_text('{"host": "elsewhere", "pid": 1}')  # as a kill leaves it
    os.utime(root / "run/heartbeat", (0, 0))
    return root


def injuries(files, root, count):
    """For each file: its first and last byte and others flipped, and cuts to nothing, at a line's end and elsewhere."""
    chance = random.Random(0)
    for path in files:
        data, name = path.read_bytes(), path.relative_to(root)
        places = {0, len(data) - 1, *chance.sample(range(len(data)), min(count, len(data)))}
        yield from ((name, place, 1 << chance.randrange(8)) for place in sorted(places))
        cuts = {0, len(data) - 1, data.rfind(b"\n", 0, -1) + 1, *chance.choices(range(len(data)), k=count // 4)}
        yield from ((name, place, None) for place in sorted(cuts))


def injure(root, name, place, bit):
    data = bytearray((root / name).read_bytes())
    if bit:
        data[place] ^= bit
    else:
        del data[place:]
    times = (root / name).stat()
    (root / name).write_bytes(data)
    os.utime(root / name, ns=(times.st_atime_ns, times.st_mtime_ns))


def answer(read):
    """What a reader gives, or None if it says that something is wrong."""
    with job.warned() as messages:
        try:
            value = read()
        except pillion.PillionError:
            return None
    return None if messages else repr(value)


def answers(path):
    def media():
        events = [each for each in pillion.open(path).events() if isinstance(each, Media)]
        return [(file := file_of(path, each)) and file.read_bytes() for each in events]

    readers = {
        "id": lambda: pillion.open(path).id,
        "status": lambda: pillion.open(path).status,
        "step": lambda: pillion.open(path).step,
        "config": lambda: pillion.open(path).config,
        "loss": lambda: [each.tolist() for each in pillion.open(path).metric("loss")],
        "events": lambda: list(pillion.open(path).events()),
        "checkpoints": lambda: [(each.name, each.metrics) for each in pillion.open(path).checkpoints()],
        "latest": lambda: pillion.open(path).load("weights", framework="numpy").tolist(),
        "best": lambda: pillion.open(path).load("weights", at="best", framework="numpy").tolist(),
        "captures": lambda: [each.tolist() for each in pillion.open_captures(path, framework="numpy")["first"]],
        "media": media,
    }
    return {name: answer(read) for name, read in readers.items()}


@pytest.mark.parametrize("place", ["run", "mirror"])
def test_verify_names_the_file_and_no_reader_is_misled(place, whole, scratch, long):
    files = sorted(each for each in (whole / place).rglob("*") if each.is_file() and each.stat().st_size)
    assert set(map(kind_of, files)) == KINDS[place]
    expected = answers(whole / place)
    assert [name for name, value in expected.items() if value is None] == (["captures"] if place == "mirror" else [])
    assert call("verify", whole / place).code == 0

    def check(case):
        injure(root := shutil.copytree(whole, scratch(), symlinks=True), *case)
        found, verdict = answers(root / place), call("verify", root / place)
        assert {name: value for name, value in found.items() if value not in (None, expected[name])} == {}
        if verdict.code:
            assert str(case[0].parent if case[0].suffix == ".index" else case[0]) in verdict.out + verdict.err
        else:
            assert found == expected
            harmless = case[0].name in _DERIVED or _only_the_seal_is_gone(whole / case[0], *case[1:])
            assert harmless or _cuts_only_what_is_no_history(whole / place, *case)
        mirror = [pillion.Mirror(url=str(root / place))] if place == "mirror" else []
        with job.warned(), contextlib.suppress(pillion.CorruptCheckpoint, *_refusals(case[0])):
            weights = job.train(root / ("fetched" if mirror else "run"), 8, plugins=mirror)
            assert weights.tobytes() == job.weights_at(8).tobytes()

    cases = list(injuries(files, whole, 24 if long else 2))
    emptied = [case for case in cases if case[0].name == "events.jsonl" and case[1:] == (0, None)]
    job.check_each(check, cases if long else emptied + _one_of_each_kind(cases), None)


def _only_the_seal_is_gone(path, place, bit):
    data = path.read_bytes()
    line = data.rfind(b"\n", 0, place) + 1
    return bit and data.startswith(b'{"checksum":"', line) and place - line < len(b'{"checksum":"0123456789abcdef",')


def _cuts_only_what_is_no_history(run, name, place, bit):
    """The first attempt's journal goes on past the checkpoint that the second began with."""
    parent = [each for each in pillion.open(run).events() if each.type == "start"][-1].parent
    return bit is None and name.parts[-2:] == ("0001", "events.jsonl") and place >= parent["offset"]


def _refusals(name):
    return [pillion.StorageError] if name.name == "run.json" else []


def _one_of_each_kind(cases):
    random.Random(0).shuffle(cases)
    return list({(kind_of(case[0]), case[2] is None): case for case in cases}.values())


@pytest.mark.parametrize("bundled", [False, True], ids=["saved", "bundled"])
def test_a_model_file_is_refused_or_gives_the_same(bundled, tmp_path, long):
    path = tmp_path / "model.safetensors"
    if bundled:
        with pillion.Run(tmp_path / "run", config={"rate": 0.25}, defaults=False) as run:
            run.track(model={"weights": job.weights_at(3)})
            run.save()
        bundle(tmp_path / "run", path, at="latest", part=None, config_key=None)
    else:
        pillion.save_model(path, {"weights": job.weights_at(3)}, config={"rate": 0.25})

    def load():
        pillion.load_weights(target := {"weights": np.zeros(4)}, path)
        return target["weights"].tolist()

    data, info = path.read_bytes(), answer(lambda: pillion.model_info(path))
    assert info
    assert answer(load) == repr(job.weights_at(3).tolist())

    def check(case):
        path.write_bytes(data)
        injure(tmp_path, *case)
        assert answer(load) is None
        assert answer(lambda: pillion.model_info(path)) in (None, info)

    job.check_each(check, list(injuries([path], tmp_path, len(data) if long else 60)), None)


@pytest.mark.parametrize("target", ["nowhere", "..", "step-00000005-0001-0004"])
def test_nothing_depends_on_the_latest_link(target, path):
    job.train(path)
    expected = answers(path)
    (path / "checkpoints/latest").unlink()
    (path / "checkpoints/latest").symlink_to(target)
    (path / "lock").write_bytes(b"\xff" * 100)
    assert answers(path) == expected
    assert job.train(path, 8).tobytes() == job.weights_at(8).tobytes()
    assert job.step_of(os.readlink(path / "checkpoints/latest")) == 8
