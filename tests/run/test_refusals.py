"""Bad input gets an error that names the cause and the way out, and leaves the folder as it was."""

import contextlib
import json
import sys

import numpy as np
import pytest
import torch

import pillion
from tests import toys
from tests.harness import flip_byte, folder_state, frozen


@pytest.fixture
def trained(path):
    with pillion.Run(path, config={"lr": 0.1}, plugins=[pillion.Checkpoint(every=2)]) as run:
        toys.train(run, 6)
    return path


@contextlib.contextmanager
def refused(path, kind, match):
    before = folder_state(path.parent)
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert isinstance(caught.value, pillion.PillionError)
    assert folder_state(path.parent) == before


def test_a_changed_config(trained):
    with refused(trained, pillion.ConfigMismatch, r'lr   0.1 -> 0.2\n.*allow_change=\["lr"\]'):
        pillion.Run(trained, config={"lr": 0.2}).start()


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (
            lambda model: model.__setitem__(4, torch.nn.Linear(8, 2)),
            r"model.4.weight is float32\[2, 8\], and was saved",
        ),
        (lambda model: model.append(torch.nn.Linear(1, 1)), "only in the script: 5.weight"),
        (lambda model: model.__delitem__(4), "only in the checkpoint: 4.bias"),
        (lambda model: model.half(), r"model.0.weight is float16\[8, 4\]"),
    ],
)
def test_a_changed_model_is_refused_and_left_untouched(trained, change, match):
    model = toys.net()
    change(model)
    before = frozen(model)
    with refused(trained, pillion.StateMismatch, match), pillion.Run(trained, config={"lr": 0.1}) as run:
        run.track(model=model)
    assert frozen(model) == before


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda model: torch.optim.SGD(model.parameters()), "was saved from AdamW and is now SGD"),
        (lambda model: torch.optim.AdamW([*model.parameters(), torch.zeros(1, requires_grad=True)]), "not saved with"),
    ],
)
def test_a_changed_optimizer_keeps_the_model_from_being_restored_too(trained, make, match):
    model = toys.net()
    before = frozen(model)
    with refused(trained, pillion.StateMismatch, match), pillion.Run(trained, config={"lr": 0.1}) as run:
        run.track(model=model, optimizer=make(model))
    assert frozen(model) == before


def test_a_part_that_the_checkpoint_lacks_needs_allow_change(trained):
    match = r"no part extra. Its parts are: model, optimizer.*allow_change=\['extra'\]"
    with refused(trained, pillion.StateMismatch, match), pillion.Run(trained, config={"lr": 0.1}) as run:
        run.track(extra=1)
    with pillion.Run(trained, config={"lr": 0.1}, allow_change=["extra"]) as run:
        run.track(extra=1)
        toys.train(run, 8)
    assert pillion.open(trained).load("extra") == 1


def test_a_second_writer(trained):
    with pillion.Run(trained, config={"lr": 0.1}), pytest.raises(pillion.RunLocked, match=r"process \d+ on"):
        pillion.Run(trained, config={"lr": 0.1}).start()
    assert len(list((trained / "attempts").iterdir())) == 2


def test_flipped_bytes_in_every_checkpoint_are_refused_at_every_start(trained):
    for checkpoint in pillion.open(trained).checkpoints():
        flip_byte(checkpoint.path / "model.safetensors")
    for _ in range(2):
        with refused(trained, pillion.CorruptCheckpoint, 'model.safetensors is damaged.*resume="fresh"'):
            pillion.Run(trained, config={"lr": 0.1}).start()


@pytest.mark.parametrize("name", ["run.json", "checkpoints/latest/manifest.json"])
def test_a_newer_format(trained, name):
    (trained / name).write_text(json.dumps({**json.loads((trained / name).read_text()), "format": 99}))
    with refused(trained, pillion.PillionError, "format 99.*Upgrade"):
        pillion.Run(trained, config={"lr": 0.1}).start()


def test_a_path_that_is_a_file(path):
    path.write_text("notes")
    for start in (pillion.Run, pillion.Run.new):
        with refused(path, pillion.PillionError, "is a file"):
            start(path).start()
    with refused(path, pillion.PillionError, "Not a directory"):
        pillion.Run(path / "inside").start()


@pytest.mark.parametrize("resume", ["auto", "fresh"])
@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_folder_of_other_files(path, resume, name):
    path.mkdir()
    (path / name).write_text("{}")
    with refused(path, pillion.PillionError, name):
        pillion.Run(path, resume=resume).start()


def cyclic():
    items = []
    items.append({"self": items})
    return items


def deep():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    return nested


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: {"log": [object()]}, r"thing.log.0 is a object.*state_dict.*pillion.attrs"),
        (lambda: {"file": sys.__stdin__}, "thing.file is a .*TextIOWrapper"),
        (cyclic, "thing.0.self contains itself"),
        (deep, "nested more than 32"),
        (lambda: (index for index in range(3)), "thing is a generator"),
        (lambda: np.array(["a", None]), "thing is an array of object"),
        (lambda: {object(): 1}, "has a key or member of type object"),
        (lambda: torch.nn.Linear(2, 2, device="meta"), "thing.weight is on the meta device"),
        (lambda: torch.nn.Linear, "Pass an instance"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_track_by_its_path(path, make, match):
    with refused(path, pillion.PillionError, match), pillion.Run(path) as run:
        run.track(fine=1, thing=make())


def test_resume_never_refuses_a_run_and_must_refuses_none(trained):
    with refused(trained, pillion.PillionError, "already holds a run"):
        pillion.Run(trained, resume="never").start()
    with refused(trained, pillion.PillionError, "has no resume point"):
        pillion.Run(trained.parent / "other", resume="must").start()


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"resume": "yes"}, 'must be "auto"'),
        ({"config": [1]}, "config must be a mapping"),
        ({"plugins": [pillion.Checkpoint]}, r"Write Checkpoint\(\)"),
        ({"allow_change": [3]}, "config keys or globs"),
    ],
)
def test_bad_options(path, options, match):
    with refused(path, pillion.PillionError, match):
        pillion.Run(path, **options)


def test_assigning_a_name_that_is_not_tracked(path):
    with pillion.Run(path) as run:
        s = run.track(params=1)
        with pytest.raises(pillion.PillionError, match="'param' is not tracked.*Did you mean 'params'"):
            s.param = 2
        assert not hasattr(s, "param")


def in_a_plain_range(run):
    for _ in range(2):
        list(run.batches([1, 2]))


def nested(outer, inner):
    return lambda run: [list(inner(run)) for _ in outer(run)]


@pytest.mark.parametrize(
    ("script", "match"),
    [
        (in_a_plain_range, "run.epochs"),
        (lambda run: [list(run.steps(5)), list(run.steps(5))], "budgets are totals"),
        (lambda run: [list(run.batches(range(9))), list(run.steps(5))], "begins at step 9"),
        (nested(lambda run: run.steps(2), lambda run: run.batches([1])), r"run.batches\(data, steps=n\)"),
        (nested(lambda run: run.epochs(2), lambda run: run.steps(2)), r"run.batches\(range\(n\)\)"),
        (nested(lambda run: run.epochs(2), lambda run: run.batches([1], steps=1)), "makes one pass"),
        (nested(lambda run: run.steps(2), lambda run: [run.track(x=1)]), "Track it before the loop"),
        (lambda run: list(run.batches(iter([1]), steps=5)), "used up"),
        (lambda run: list(run.batches([], steps=5)), "it is empty"),
        (lambda run: run.batches(5), r"run.steps\(n\)"),
        (lambda run: run.steps(-1), "whole number"),
        (lambda run: run.steps(2.5), "whole number"),
        (lambda run: run.batches([1], accumulate=0), "from 1 up"),
        (lambda run: run.track(**{"../x": 1}), "cannot be tracked"),
    ],
)
def test_loops_that_cannot_work_say_what_to_write(path, script, match):
    with pytest.raises(pillion.PillionError, match=match), pillion.Run(path) as run:
        script(run)


def test_a_run_that_is_not_open(path):
    with pytest.raises(pillion.PillionError, match="has not started"):
        pillion.Run(path).log(x=1)
    with pillion.Run(path) as run:
        pass
    with pytest.raises(pillion.PillionError, match="is closed"):
        run.log(x=1)
