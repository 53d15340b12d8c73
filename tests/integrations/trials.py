"""What the tests of the trainers share. A *script* is as in the harness, and calls `run.fit`."""

import os
import signal
from pathlib import Path

import torch

import pillion
from pillion.clocks import is_measured
from pillion.events import Metrics, Scores
from tests import harness, ranks


def curves(path):
    """All that a run has logged, but for what reads a clock."""
    events = (each for each in pillion.open(path).events() if type(each) in (Metrics, Scores))
    return harness.history_of(path, {name for each in events for name in each.values if not is_measured(name)})


def sigterm(run):
    os.kill(os.getpid(), signal.SIGTERM)


def assert_exact(script, folder, *, stride=1, how=harness.sigkill_once_saved, **options):
    """Interrupts it at every `stride`-th place. It must end as the plain script does, with a whole run's curves."""
    expected, whole = harness.reference(script), harness.attempt(script, folder / "whole", **options)
    assert (whole.code, whole.warnings) == (0, []), whole.output
    assert whole.value == expected.state, "other numbers with no kill at all"
    status = 128 + signal.SIGTERM if how is sigterm else -signal.SIGKILL
    assert len(set(expected.places)) == len(expected.places) > 2
    for place in expected.places[stride // 2 :: stride]:
        outcome = harness.attempt(script, folder / "killed", place, how=how, **options)
        assert (outcome.code, outcome.warnings) == (status, []), f"at {place}:\n{outcome.output}"
    for _ in range(2):  # the second finds it finished
        last = harness.attempt(script, folder / "killed", **options)
        assert (last.code, last.warnings) == (0, []), last.output
        assert last.value == expected.state
    assert "has already finished" in last.output
    assert curves(folder / "killed") == curves(folder / "whole")
    return curves(folder / "killed")


def assert_exact_on_ranks(script, path, places):
    """On three ranks: kills at the first places, and a SIGTERM to one rank at the last. By default, nearly at all."""
    references = ranks.values(ranks.on_ranks(_as_launched, _reference, script, size=3))
    expected, places = [each.state for each in references], places or references[0].places[:-3]
    for place in places[:-1]:
        outcomes = ranks.on_ranks(_as_launched, ranks.under_pillion, script, path, place, size=3, every=1)
        assert outcomes[1].code == -signal.SIGKILL, outcomes[1].output
    outcomes = ranks.on_ranks(_as_launched, ranks.under_pillion, script, path, places[-1], how=sigterm, size=3)
    assert "paused" in outcomes[0].output, outcomes[0].output
    outcomes = ranks.on_ranks(_as_launched, ranks.under_pillion, script, path, size=3)
    assert ranks.values(outcomes) == expected
    assert [each.warnings for each in outcomes] == [[]] * 3
    steps = pillion.open(path).metric("loss").steps.tolist()
    assert steps == list(range(1, pillion.open(path).step + 1))


def _reference(rank, script):
    places = []
    return harness.Reference(harness.frozen(script(harness.PlainRun(), places.append)), {}, places)


def _as_launched(rank, function, *args, **kwargs):
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # they have joined already
    return function(rank, *args, **kwargs)


class Counted(torch.utils.data.Dataset):
    """Notes in a file which samples are loaded, in whatever process."""

    def __init__(self, size, file, sample):
        self.size, self.file, self.sample = size, Path(file), sample

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with self.file.open("a") as notes:
            notes.write(f"{index}\n")
        return self.sample(index)


def loaded(file):
    """Those since the last call."""
    indices = [int(each) for each in file.read_text().split()]
    file.unlink()
    return indices
