"""Whatever a run's files say, and wherever links in it lead, nothing outside is imported, read, changed or deleted."""

import contextlib
import importlib
import json
import os
import random
import re
import shutil
import sys

import pytest

import pillion
from pillion.models.bundle import bundle
from pillion.store import seal
from tests.chaos.disk import job
from tests.chaos.disk.interception import Interception
from tests.cli.shell import call
from tests.harness import folder_state

_PLANTED = """
import dataclasses, torch
@dataclasses.dataclass
class Settings:
    rate: float
class Planted(torch.nn.Linear):
    pass
"""
_MOVABLE = re.compile(r"checkpoints(/step-[^/]*)?|captures")
"""Folders that people move to another disk, and link to."""


class Watching(Interception):
    """Notes what reaches `outside`, by whichever path."""

    def __init__(self, root):
        super().__init__(root)
        self.trespasses = []

    def perform(self, operation, function, *args, **kwargs):
        folder, name = os.path.split(path := os.path.join(self.root, operation.path))
        follows = operation.kind not in ("remove", "rename", "link")
        reached = os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), name)
        if operation.kind != "stat" and f"{reached}/".startswith(f"{self.root}/outside/"):
            self.trespasses.append(operation)
        return None if operation.kind == "sync" else function(*args, **kwargs)


@pytest.fixture
def whole(tmp_path):
    """A run and its mirror. Outside lies a copy of each, so that checksums would not stop a reader who strays."""
    root = tmp_path / "whole"
    for steps in (2, 4):
        job.train(root / "run", steps, plugins=[pillion.Capture(every=3), pillion.Mirror(url=str(root / "mirror"))])
    for name in ("run", "mirror"):
        shutil.copytree(root / name, root / "outside" / name, symlinks=True)
    shutil.copy(root / "run/checkpoints/latest/weights.safetensors", root / "outside")
    (root / "outside/planted.py").write_text(_PLANTED)
    return root


def use_in_every_way(root, place):
    path = root / place
    mirror = pillion.Mirror(url=str(root / ("mirror" if place == "mirror" else "new mirror")))
    uses = [
        lambda: call("verify", path),
        lambda: call("show", path, "--json"),
        lambda: call("report", path, "-o", root / "report.html"),
        lambda: call("fork", path, root / "fork"),
        lambda: bundle(path, root / "model.safetensors", at="latest", part="weights", config_key=None),
        lambda: pillion.open(path).load("weights", at="best"),
        lambda: dict(pillion.open_captures(path))["first"][0],
        lambda: job.train(root / ("fetched" if place == "mirror" else "run"), plugins=[mirror]),
    ]
    before = folder_state(root / "outside")
    with job.warned(), Watching(root) as watching:
        for use in uses:
            with contextlib.suppress(pillion.PillionError, KeyError):
                use()
    assert watching.trespasses == []
    assert folder_state(root / "outside") == before
    assert "planted" not in sys.modules


def replace_text(path, old, new):
    """In each sealed object of the file, which is then sealed again."""
    data, old, new = path.read_bytes(), json.dumps(old).encode(), json.dumps(new).encode()
    objects = [data] if path.suffix == ".json" else re.split(rb'(?=\{"checksum":"[0-9a-f]{16}","[tpn])', data)

    def resealed(text):
        end = len(text) if path.suffix == ".json" else text.find(b"\n") + 1
        return seal.sealed(b"{" + text[:end].partition(b",")[2].replace(old, new)) + text[end:]

    path.write_bytes(b"".join(resealed(each) for each in objects if each))


def test_no_text_in_a_file_leads_outside(whole, scratch, long, monkeypatch):
    monkeypatch.syspath_prepend(whole / "outside")
    places = {}
    for path in sorted(whole.glob("[rm]*/**/*")):
        if path.suffix in (".json", ".jsonl", ".capture") and path.parent.name != "events":
            data = re.sub(rb'"(packages|variables)": \{.*?\}|"command": \[.*?\]', b"", path.read_bytes(), flags=re.S)
            for text in re.findall(rb'"([\w./-]+)"(?!:)|"([\w/-]+\.\w+)":', data):
                if not re.fullmatch(r"[0-9a-f]{16}", text := b"".join(text).decode()):
                    places[path.relative_to(whole).parts[0], path.name, text] = path.relative_to(whole)
    up = "../" * 40 + str(scratch() / "outside").lstrip("/")
    hostile = [f"{up}/weights.safetensors", f"media/{up}/planted.py", str(scratch() / "outside/planted.py")]
    hostile += [f"{up}/run/checkpoints/{os.readlink(whole / 'run/checkpoints/latest')}", "planted:Settings"]
    cases = [(name, old, new) for (_, _, old), name in places.items() for new in hostile]

    def check(case):
        root = shutil.copytree(whole, scratch(), symlinks=True)
        replace_text(root / case[0], *case[1:])
        use_in_every_way(root, case[0].parts[0])

    names_a_file = [case for case in cases if case[1].endswith((".safetensors", ".py")) and case[2] in hostile[:2]]
    job.check_each(check, cases if long else names_a_file, None if long else 4)


def test_no_link_leads_outside(whole, scratch, long):
    names = [path.relative_to(whole / "run") for path in sorted((whole / "run").rglob("*"))]
    kinds = {re.sub("[0-9]", "", str(name)): str(name) for name in names if not _MOVABLE.fullmatch(str(name))}
    planted = ["heartbeat", ".tmp-run.json", "media/.tmp-a", "checkpoints/.tmp-step-00000005-0003-0001"]

    def check(name):
        root = shutil.copytree(whole, scratch(), symlinks=True)
        link, target = root / "run" / name, root / "outside/run" / name
        if name in planted:
            target = root / ("outside" if "step" in name else "outside/planted.py")
        else:
            link.rename(root / "replaced")
        link.symlink_to(target)
        use_in_every_way(root, "run")

    cases = [*kinds.values(), *planted]
    job.check_each(check, cases if long else ["heartbeat", *random.Random(0).sample(cases, 5)], None)


def test_a_link_is_refused_by_name_and_a_copy_without_links_goes_on(path, tmp_path):
    job.train(path, 4)
    file = (path / "checkpoints/latest/weights.safetensors").resolve()
    file.symlink_to(file.rename(tmp_path / "blob"))
    with pytest.raises(pillion.StorageError, match=f"{file} is a symbolic link.*cp -rL"):
        job.train(path)
    job.assert_finishes(shutil.copytree(path, tmp_path / "copy"))
    alone = shutil.copytree(file.parent, tmp_path / "snapshot", symlinks=True)
    pillion.load_weights(weights := job.weights_at(0), alone, part="weights")
    assert weights.tobytes() == job.weights_at(4).tobytes()


def test_in_a_folder_that_was_moved_and_linked_only_the_runs_own_files_are_deleted(path, tmp_path):
    job.train(path, 2)
    (path / "checkpoints").symlink_to(disk := (path / "checkpoints").rename(tmp_path / "large disk"))
    (disk / "notes.txt").write_text("mine")
    moved = (disk / "latest").resolve()
    moved.symlink_to(archived := moved.rename(tmp_path / "archived"))
    before = folder_state(archived)
    job.assert_finishes(path)
    assert (disk / "notes.txt").read_text() == "mine"
    assert folder_state(archived) == before
    assert not moved.exists()


def test_a_class_that_a_file_names_is_not_imported(path, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(_PLANTED)
    monkeypatch.syspath_prepend(tmp_path)
    planted = importlib.import_module("planted")
    try:
        pillion.save_model(file := tmp_path / "net.safetensors", planted.Planted(2, 2), config=planted.Settings(0.5))
        with pillion.Run(path, defaults=False) as run:
            run.track(settings=[planted.Settings(0.5)])
            run.save()
    finally:
        del sys.modules["planted"]
    with pytest.raises(pillion.PillionError, match="planted:Planted, which is not registered"):
        pillion.load_model(file)
    assert pillion.open(path).load("settings") == [{"rate": 0.5}]
    assert "planted" not in sys.modules
