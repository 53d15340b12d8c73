"""What the process, its children and the GPUs are using."""

import contextlib
import importlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.view import RunView

_GIB = 1 << 30


@plugin("system_stats")
class SystemStats(Plugin):
    """CPU and memory of the process and its children, and GPU use where nvidia-ml-py is installed. On by default.

    - `system/cpu_percent`, `system/memory_gib`: the process's percent of one core since the last sample, and its
      resident memory.
    - `system/children`, `system/children_cpu_percent`, `system/children_memory_gib`: all its descendants, such as
      loader workers. Memory that they share counts once for each.
    - `system/host_memory_percent`: the whole machine.
    - `system/gpu0/percent`, `/memory_gib`, `/watts`, `/celsius`: each NVIDIA GPU in `CUDA_VISIBLE_DEVICES`, whoever
      uses it. Needs `pillion[gpu]`.

    Samples are taken off the training thread.
    """

    every: Every = "15 s"
    """A last sample is taken as the run ends."""

    def on_start(self, run: RunView) -> None:
        self._schedule = Schedule(self.every)
        self._usage: _Usage | None = None
        self._sampling: threading.Thread | None = None
        self._sampled = 0

    def on_loop(self, run: RunView) -> None:
        if self._usage is None:
            self._usage, self._sampled = _Usage(), run.step
            with contextlib.suppress(ImportError):  # now, so that its megabytes do not arrive in mid-run
                importlib.import_module("pynvml")

    def on_boundary(self, run: RunView) -> None:
        if self._schedule.due(run, alone=True) and not (self._sampling and self._sampling.is_alive()):
            # Finding the children reads all of /proc, which takes longer than many a step.
            self._sampled = run.step
            self._sampling = threading.Thread(target=self._sample, args=(run,), name="pillion-system", daemon=True)
            self._sampling.start()

    def on_close(self, run: RunView) -> None:
        if self._sampling:
            self._sampling.join(5)  # a driver in trouble can block for good
        if run.step > self._sampled and not (self._sampling and self._sampling.is_alive()):
            self._sample(run)

    def _sample(self, run: RunView) -> None:
        if self._usage:
            with contextlib.suppress(psutil.Error, OSError):  # a sandbox may hide /proc
                run.measure(self._usage.sample() | _gpus())


class _Usage:
    """CPU is in percent of one core, since the sample before."""

    def __init__(self) -> None:
        self._wall, self._clock, self._own = time.time(), time.monotonic(), time.process_time()
        self._children = _of_ended_children()
        self._first = True

    def sample(self) -> dict[str, float]:
        process, clock, own = psutil.Process(), time.monotonic(), time.process_time()
        cpu, memory, count = _of_ended_children(), 0, 0
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error), child.oneshot():  # it may end at any moment
                seconds, resident = sum(child.cpu_times()[:4]), child.memory_info().rss
                if self._first and child.create_time() < self._wall - 1:
                    self._children += seconds  # how much of it came before the loop is not known
                cpu, memory, count = cpu + seconds, memory + resident, count + (child.status() != psutil.STATUS_ZOMBIE)
        elapsed = max(clock - self._clock, 1e-6)
        figures = {
            "system/cpu_percent": 100 * (own - self._own) / elapsed,
            "system/memory_gib": process.memory_info().rss / _GIB,
            "system/children": count,
            "system/children_cpu_percent": 100 * max(cpu - self._children, 0) / elapsed,
            "system/children_memory_gib": memory / _GIB,
            "system/host_memory_percent": psutil.virtual_memory().percent,
        }
        self._clock, self._own, self._children, self._first = clock, own, cpu, False
        return figures


def _of_ended_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _gpus() -> dict[str, float]:
    """Through the driver, which creates no CUDA context."""
    try:
        import pynvml as nvml
    except ImportError:
        return {}
    readings: dict[str, Callable[[Any], float]] = {
        "percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_gib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GIB,
        "watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    }
    figures = {}
    with contextlib.suppress(nvml.NVMLError), contextlib.ExitStack() as stack:
        nvml.nvmlInit()
        stack.callback(nvml.nvmlShutdown)
        for number, gpu in enumerate(_visible(nvml)):
            for name, read in readings.items():
                with contextlib.suppress(nvml.NVMLError):  # not every card has every sensor
                    figures[f"system/gpu{number}/{name}"] = read(gpu)
    return figures


def _visible(nvml: Any) -> list[Any]:
    """NVML itself ignores CUDA_VISIBLE_DEVICES. As for CUDA, the list ends at its first entry that is no device."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    gpus = []
    with contextlib.suppress(nvml.NVMLError):
        for entry in map(str.strip, chosen.split(",")):
            by_index = entry.isdecimal()
            gpus.append(
                nvml.nvmlDeviceGetHandleByIndex(int(entry)) if by_index else nvml.nvmlDeviceGetHandleByUUID(entry)
            )
    return gpus
