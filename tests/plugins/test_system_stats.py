"""CPU, memory, children and GPUs."""

import subprocess
import sys
import time
import types

import psutil
import pynvml
import pytest
import torch

import pillion
from pillion.events import Stats
from tests.harness import in_child


def samples(path, work=lambda: None, steps=1, **options):
    with pillion.Run(path, plugins=[pillion.SystemStats(**options)], defaults=False) as run:
        for _ in run.steps(steps):
            work()
    return [each for each in pillion.open(path).events() if isinstance(each, Stats)]


def _burn():
    until = time.process_time() + 0.1
    while time.process_time() < until:
        pass


def _alone(path):
    return samples(path, _burn), psutil.Process().memory_info().rss


def test_a_process_without_children_is_sampled(path):
    (sample,), resident = in_child(_alone, path).value
    assert sample.step == 1 and 0 < sample.values["system/cpu_percent"] < 200
    assert sample.values["system/memory_gib"] == pytest.approx(resident / 2**30, rel=0.1)
    assert [value for name, value in sample.values.items() if "children" in name][::2] == [0, 0]


def _sleeper():
    code = "import sys; block = b'x' * (64 << 20); sum(range(3_000_000)); print(flush=True); sys.stdin.read()"
    child = subprocess.Popen([sys.executable, "-Sc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


def _with_children(path):
    children, listing = [], psutil.Process.children

    def list_and_lose_one(self, **options):
        found = listing(self, **options)
        children[0].communicate()
        return found

    psutil.Process.children = list_and_lose_one
    return samples(path, lambda: children.append(_sleeper()), steps=2)


def test_a_child_that_exits_in_the_middle_of_a_sample_is_left_out(path):
    (sample,) = in_child(_with_children, path).value
    assert sample.values["system/children"] == 1
    assert 1 / 16 < sample.values["system/children_memory_gib"] < 1 / 8
    assert sample.values["system/children_cpu_percent"] > 0


def test_each_sample_is_logged_once(path):
    assert [each.step for each in samples(path, steps=3, every=3)] == [3]
    assert [each.step for each in samples(path, steps=3, every=3)] == [3]


def test_the_visible_gpus_are_read_and_a_missing_sensor_is_left_out(path, monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": lambda uuid: 7 if uuid == "GPU-abc" else unsupported(),
        "nvmlDeviceGetUtilizationRates": lambda gpu: types.SimpleNamespace(gpu=10 * gpu),
        "nvmlDeviceGetMemoryInfo": lambda gpu: types.SimpleNamespace(used=gpu << 30),
        "nvmlDeviceGetPowerUsage": unsupported,
        "nvmlDeviceGetTemperature": unsupported,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-abc,-1,2")
    (sample,) = samples(path)
    assert {name[7:]: value for name, value in sample.values.items() if "gpu" in name} == {
        "gpu0/percent": 30,
        "gpu0/memory_gib": 3,
        "gpu1/percent": 70,
        "gpu1/memory_gib": 7,
    }


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_is_read(path):
    held = torch.ones(1 << 28, device="cuda")
    assert samples(path)[0].values["system/gpu0/memory_gib"] >= held.nbytes / 2**30
