"""For each parser: how to turn a fuzzer's bytes into its input, and the calls through which users reach it."""

import contextlib
import functools
import json
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import yaml

import pillion
from pillion.history import verify
from pillion.history.outline import Outline
from pillion.models.bundle import bundle
from pillion.report import content
from pillion.state.tracked import Tracked
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder
from tests.chaos.fuzzing import sealing, specimens
from tests.chaos.fuzzing.mutation import mutated


class Target(NamedTuple):
    plant: Callable[[bytes], None]
    """With no bytes it leaves a sound input, which each reader has to accept."""
    readers: Sequence[Callable[[], object]]
    seeds: Sequence[bytes] = ()


class _Run:
    """A run of two attempts, which is put back as it was before each input."""

    def __init__(self, folder, *, finished=False, **options):
        self.path, self._original, self._options = folder / "run", folder / "original", options
        for until in (2, None if finished else 5):
            with contextlib.suppress(pillion.Paused):
                specimens.train(self.path, until=until, **options)
        self.checkpoints = checkpoint_paths(self.path / "checkpoints")
        self.journal = RunFolder(self.path).journal(2)
        shutil.copytree(self.path, self._original, symlinks=True)

    def target(self, original, write, readers):
        def plant(data):
            shutil.rmtree(self.path)
            shutil.copytree(self._original, self.path, symlinks=True)
            write(mutated(original, data))

        return Target(plant, readers)

    def resume(self):
        with contextlib.suppress(pillion.Paused):
            specimens.train(self.path, until=0, **self._options)

    def readers(self):
        folder = RunFolder(self.path)
        return [
            lambda: (list((run := pillion.open(self.path)).events()), run.metric("loss"), run.config),
            lambda: pillion.table(self.path),
            lambda: content.content([Outline(folder)]),
            lambda: verify.verify(folder),
        ]


def manifest(folder):
    run = _Run(folder)
    paths = run.checkpoints[-2:]  # the best one, and the resume point
    originals = [sealing.read_manifest(path) for path in paths]
    own = [each["parts"].pop("_pillion") for each in originals]

    def write(documents):
        for path, document, part in zip(paths, sealing.as_list(documents), own, strict=False):
            with contextlib.suppress(LookupError, TypeError):
                document["parts"]["_pillion"] = part
            sealing.write_manifest(path, document)

    loads = [functools.partial(lambda at: pillion.open(run.path).load("model", at), at) for at in ("latest", "best")]
    return run.target(originals, write, [*run.readers()[2:], *loads, run.resume])


def own_part(folder, **options):
    run = _Run(folder, **options)
    document = sealing.read_manifest(run.checkpoints[-1])
    states = document["parts"]["_pillion"]["structure"]["value"].pop("plugins")  # only a plugin knows its own

    def write(structure):
        with contextlib.suppress(LookupError, TypeError):
            structure["value"]["plugins"] = states
        own = document["parts"]["_pillion"] | {"structure": structure}
        sealing.write_manifest(run.checkpoints[-1], document | {"parts": document["parts"] | {"_pillion": own}})

    return run.target(document["parts"]["_pillion"]["structure"], write, [run.resume])


def journal(folder):
    run = _Run(folder, finished=True)
    write = functools.partial(sealing.write_journal, run.journal)
    return run.target(sealing.read_journal(run.journal), write, [*run.readers(), run.resume])


def index(folder):
    run = _Run(folder, finished=True)
    path = run.journal.with_suffix(".index")
    blocks = sealing.read_index(path)
    return Target(lambda data: sealing.write_index(path, mutated(blocks, data)), run.readers())


def run_record(folder):
    run = _Run(folder)
    path = run.path / "run.json"
    return run.target(
        RunFolder(run.path).record(), lambda each: path.write_bytes(sealing.sealed(each)), [*run.readers(), run.resume]
    )


def structure(folder, things):
    """All that a checkpoint says of its parts, as readers see it and as it goes into live objects."""
    path = folder / "run"
    with pillion.Run(path, defaults=False) as run:
        run.track(**things())
        list(run.steps(0))
    checkpoint = pillion.open(path).checkpoint().path
    document = sealing.read_manifest(checkpoint)
    names = list(things())
    described = [
        [part["structure"], [each.get("traits", {}) for each in part["arrays"].values()]]
        for part in map(document["parts"].get, names)
    ]

    def plant(data):
        edited = json.loads(json.dumps(document))
        for name, each in zip(names, sealing.as_list(mutated(described, data)), strict=False):
            part = edited["parts"][name]
            part["structure"], traits, *_ = *sealing.as_list(each), None, None
            for array, new in zip(part["arrays"].values(), sealing.as_list(traits), strict=False):
                array["traits"] = new
        sealing.write_manifest(checkpoint, edited)

    def restore():
        with contextlib.closing(Tracked()) as tracked:
            tracked.add(things())
            tracked.restore(SavedCheckpoint(checkpoint), 0, names, {"reassigned": [], "replaced": []})

    return Target(
        plant,
        [
            restore,
            lambda: [pillion.open(path).load(name) for name in names],
            lambda: pillion.load_weights(things()["model"], checkpoint),
            lambda: bundle(path, folder / "bundle.safetensors", at="latest", part="model", config_key=None),
        ],
    )


def opening(folder):
    """What an epoch's head runs again with."""
    tracked, edited = Tracked(), []
    tracked.add(specimens.python_things())
    original = json.loads(tracked.epoch_start())

    def rewind():
        tracked.add(specimens.python_things())
        tracked.rewind(edited.pop())

    return Target(lambda data: edited.append(sealing.text(mutated(original, data))), [rewind])


def safetensors_header(folder):
    from safetensors.numpy import save_file

    path, arrays = folder / "plain.safetensors", {"w": np.ones((2, 2), np.float32), "b": np.ones(2, np.int8)}
    save_file(arrays, path, {"format": "pt"})
    header, body = sealing.read_tensors(path)
    return Target(
        lambda data: sealing.write_tensors(path, mutated(header, data), body),
        [lambda: pillion.load_weights(arrays, path), lambda: pillion.diff(path, path)],
    )


def model_file(folder):
    import torch

    class Net(torch.nn.Module):
        def __init__(self, config: specimens.Config):
            super().__init__()
            self.config, self.norm = config, torch.nn.BatchNorm1d(2)

    path = folder / "model.safetensors"
    pillion.save_model(path, pillion.register(Net)(specimens.Config()), records={1: (0.5, float("nan"))})
    description = sealing.read_description(path)
    readers = [pillion.model_info, pillion.load_model, lambda path: pillion.diff(path, path)]
    return Target(
        lambda data: sealing.write_description(path, mutated(description, data)),
        [*(functools.partial(each, path) for each in readers), lambda: pillion.load_weights(Net(None), path)],
    )


def capture_file(folder):
    with pillion.capturing(folder):
        pillion.capture(value={"a": np.ones((2, 1)), "b": specimens.Pair(np.float32(1), "x")})
    path = next(folder.glob("*.capture"))
    (header, entry), body = sealing.read_capture(path)
    lines = [header | {"step": 1, "attempt": 1, "size": None}, entry]
    return Target(
        lambda data: sealing.write_capture(path, mutated(lines, data), body),
        [lambda: ((found := pillion.open_captures(folder)).steps, list(found.in_order()))],
    )


_PLUGINS = [
    "progress",
    {"name": "checkpoint", "every": [10, "2 epochs", "5 min"], "keep": 2},
    {"name": "time_limit", "after": "3h 50min", "requeue": False},
    {"name": "stop_if", "metric": "loss", "above": 1.5, "times": 2},
    {"name": "skip_spikes", "sigmas": 6, "window": 8, "norm": 2},
    {"name": "average", "into": "mean", "of": ["val/*"]},
    {"name": "capture", "every": 5, "include": ["a*"]},
    {"name": "ema", "decay": 0.5},
]


def plugin_options(folder):
    path = folder / "plugins.json"
    return Target(
        lambda data: path.write_bytes(sealing.text(mutated({"plugins": _PLUGINS}, data))),
        [lambda: pillion.load_plugins(path)],
    )


def plugin_text(folder, suffix, *texts):
    path = folder / f"plugins{suffix}"
    seeds = [text.encode() for text in texts]
    readers = [lambda: pillion.load_plugins(path), lambda: pillion.diff(path, path)]
    return Target(lambda data: path.write_bytes(data or seeds[0]), readers, seeds)


def durations(folder):
    texts = []
    readers = [lambda: pillion.Checkpoint(every=texts[-1]), lambda: pillion.TimeLimit(after=texts[-1])]
    seeds = [b"3h 50min", b"1-03:50:00", b"2 epochs", b"1_000.0 steps", b"1.5 s", b"slurm"]
    return Target(lambda data: texts.append((data or seeds[0]).decode(errors="surrogateescape")), readers, seeds)


_YAML = """
base: &base {every: 1e3, keep: 0x2}
odd: [2024-01-01, 2024-01-01 10:00:00+01, !!binary YQ==, !!set {a}, !!omap [a: 1], !!bool no, !!timestamp 2024-01-01]
plugins: [{<<: *base, name: checkpoint}, {name: watchdog, after: !!float 1.5}, {name: ema, every: !!int 1}]
"""
_TOML = '[[plugins]]\nname = "time_limit"\nafter = 03:50:00\n[[plugins]]\nname = "checkpoint"\nevery = [1e3, "1 h"]\n'

TARGETS = {
    **{each.__name__: each for each in (manifest, journal, index, run_record, opening, safetensors_header)},
    **{each.__name__: each for each in (model_file, capture_file, plugin_options, durations)},
    "own_part_indexed": own_part,
    "own_part_replayed": functools.partial(own_part, data=specimens.Stream),
    "own_part_sought": functools.partial(own_part, data=specimens.loader),
    "python_structure": functools.partial(structure, things=specimens.python_things),
    "torch_structure": functools.partial(structure, things=specimens.torch_things),
    "jax_structure": functools.partial(structure, things=specimens.jax_things),
    "yaml": lambda folder: plugin_text(folder, ".yaml", yaml.safe_dump({"plugins": _PLUGINS}), _YAML),
    "toml": lambda folder: plugin_text(folder, ".toml", _TOML),
    "json": lambda folder: plugin_text(folder, ".json", json.dumps({"plugins": _PLUGINS}), '{"plugins": [/**/],} //'),
}
