"""Arrays that span several blocks, which threads copy, hash and write past the page cache."""

import errno
import fcntl
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import pillion
from pillion.store import dtypes, streams
from pillion.store.info import saved_behind
from tests.harness import frozen
from tests.roundtrip import restore, save


def state(seed):
    torch.manual_seed(seed)
    matrix = torch.rand(streams.BLOCK // 2000 + 1, 1001)
    odd = torch.randint(255, (1_234_567,), dtype=torch.uint8)
    return {"matrix": matrix, "row": matrix[0], "turned": torch.rand(500, 300).T, "odd": odd, "one": torch.rand(())}


def assert_whole(path):
    expected = state(0)
    found = safetensors.torch.load_file(path / "checkpoints/latest/state.safetensors")
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    assert frozen(restore(path, state=state(1)).state) == frozen(expected)


def test_they_are_plain_safetensors_and_come_back_whole(path):
    save(path, state=state(0))
    assert_whole(path)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="no direct writes on this system")
def test_a_file_system_that_refuses_direct_writes_or_takes_part_of_one_gets_all_the_bytes(tmp_path, monkeypatch):
    write, troubled = os.write, []

    def with_trouble(trouble):
        def troubled_write(descriptor, data):
            if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                return write(descriptor, data)
            troubled.append(trouble)
            if trouble == "refuses":
                raise OSError(errno.EINVAL, "Invalid argument")
            return write(descriptor, data[: 3 * streams.PAGE])

        return troubled_write

    for trouble in ("refuses", "takes part"):
        monkeypatch.setattr(os, "write", with_trouble(trouble))
        save(tmp_path / trouble, state=state(0))
        assert_whole(tmp_path / trouble)
    if not troubled:
        pytest.skip("this file system has no direct writes")
    assert set(troubled) == {"refuses", "takes part"}


def test_state_that_grows_from_save_to_save(path):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=4)], defaults=False) as run:
        s = run.track(buffer=torch.zeros(0))
        for step in run.steps(4):
            s.buffer = torch.arange(10 ** (step + 3), dtype=torch.float32)
    for step in range(4):
        assert torch.equal(pillion.open(path).load("buffer", at=step + 1), torch.arange(10.0 ** (step + 3)))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_one_bad_value_is_found_wherever_it_lies(value):
    expected = dtypes.Finiteness.NAN if np.isnan(value) else dtypes.Finiteness.INFINITE
    values = np.full(3_000_001, -1e38, np.float32)
    assert dtypes.finiteness(values.view(np.uint8), "float32") == dtypes.Finiteness.FINITE
    for index in (0, (1 << 20) - 1, 1 << 20, -1):
        values[index] = value
        assert dtypes.finiteness(values.view(np.uint8), "float32") == expected
        values[index] = 0


def test_a_run_keeps_no_description_of_the_arrays_that_it_has_saved_and_can_still_read_them(path):
    class Reader(pillion.Plugin):
        def on_saved(self, run, checkpoint):
            assert "manifest" not in vars(saved_behind(checkpoint)) and checkpoint.parts == ["weights"]
            found.append(pillion.open(path).load("weights", at=checkpoint).tolist())
            assert list(saved_behind(checkpoint).manifest["parts"]["weights"]["arrays"]) == ["weights"]

    found = []
    with pillion.Run(path, plugins=[Reader()], defaults=False) as run:
        s = run.track(weights=np.zeros(2))
        for _ in run.steps(2):
            s.weights += 1
    assert found == [[2, 2]]
