"""`run.check` and an EMA update on 498 MB of parameters, each beside its counterpart in PyTorch."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.profiler import ProfilerActivity, profile

import pillion


def gpt2():
    """The tensors of GPT-2 small, each with a gradient."""
    block = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
    model = nn.ParameterList(torch.rand(shape) for shape in [(50257, 768), (1024, 768), *block * 12, (768,), (768,)])
    for parameter in model:
        parameter.grad = torch.rand_like(parameter)
    return model


class Idle(torch.optim.Optimizer):
    """Counts as an update and costs nothing."""

    def step(self):
        pass


def allocated(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def measure(folder, repeats):
    model, loss, times = gpt2(), torch.tensor(1.0), defaultdict(list)
    optimizer, gradients = Idle(model.parameters(), {}), [parameter.grad for parameter in model]
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))  # the faster of its two ways
    plugins = [pillion.FiniteCheck(), pillion.SkipSpikes(), ema := pillion.EMA()]
    with pillion.Run(folder, plugins=plugins, defaults=False) as run:
        run.track(model=model, optimizer=optimizer)
        steps = iter(run.steps(None))

        def step_with_ema():
            optimizer.step()
            next(steps)  # the whole boundary counts, and the average moves in it

        actions = {
            "run.check": lambda: run.check(loss),
            "get_total_norm": lambda: nn.utils.get_total_norm(gradients),
            "pillion.EMA": step_with_ema,
            "swa_utils": lambda: peer.update_parameters(model),
        }
        next(steps)
        for _ in range(repeats + 2):
            for name, action in actions.items():
                began = time.perf_counter()
                action()
                times[name].append(time.perf_counter() - began)
        memory = {name: allocated(action) for name, action in actions.items()}
        assert ema.updates == repeats + 3
    return {name: (statistics.median(seconds[2:]), memory[name]) for name, seconds in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=41)
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(f"{scratch}/run", parser.parse_args().repeats)
    print(f"{'':22}{'median ms':>10}{'allocated MB':>14}")
    for name, (seconds, size) in results.items():
        print(f"{name:22}{seconds * 1e3:10.1f}{size / 1e6:14.3f}")
