"""From the start of a script to its first step, with a cold cache: a model with its Adam, and a replay buffer."""

import contextlib
import functools
import os
import pickle
import time
from pathlib import Path

import psutil
import saving
import torch
from bench_checkpoint import Gpt2, in_new_process
from measuring import Target, column, in_turns, record, scratch, silenced, sized

import pillion


def bytes_read():
    return psutil.Process().io_counters().read_chars


def learner():
    model = Gpt2(*sized((50257, 12), (1000, 1)))
    return model, torch.optim.Adam(model.parameters(), fused=True)


def with_pillion(folder, *, in_epoch):
    """The first call trains one step and pauses. Each later one is timed, and leaves the run as it was."""
    model, optimizer = learner()
    saving.drop_from_cache(folder)
    began, before = time.perf_counter(), bytes_read()
    with contextlib.suppress(pillion.Paused, KeyboardInterrupt), silenced(), pillion.Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.epochs(1) if in_epoch else range(1):
            model.train()
            for _ in run.batches(range(9)) if in_epoch else run.steps(9):
                if run.resumed:
                    size = 3 * sum(each.nbytes for each in model.parameters())
                    figures = {"seconds": time.perf_counter() - began, "read": (bytes_read() - before) / size}
                    raise KeyboardInterrupt
                model(torch.arange(8)).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                torch.save([model.state_dict(), optimizer.state_dict()], folder.with_suffix(".pt"))
                figures = {}
                run.pause()
    return figures


def with_torch_load(file, *, mmap):
    model, optimizer = learner()
    saving.drop_from_cache(file.parent)
    began = time.perf_counter()
    weights, moments = torch.load(file, mmap=mmap)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    for state in optimizer.state.values() if mmap else ():  # or the first step would read them, and copy each page
        state.update((name, each.clone()) for name, each in state.items())
    return {"seconds": time.perf_counter() - began}


def model_and_adam(root):
    contenders = {
        "pillion": functools.partial(with_pillion, root / "epochs", in_epoch=True),
        "pillion, under `run.steps`": functools.partial(with_pillion, root / "steps", in_epoch=False),
    }
    for each in contenders.values():
        each()
    os.sync()
    for name, mmap in (("torch.load", False), ("torch.load, mapped", True)):
        contenders[name] = functools.partial(with_torch_load, root / "steps.pt", mmap=mmap)
    samples = in_turns(contenders, sized(7, 1))
    target = Target(1.5, "torch.load", "torch.load, mapped", label="the faster torch.load")
    record("Resume GPT-2 with Adam inside an epoch: until the first step", column(samples, "seconds"), target)
    record("The same: bytes read, over the state's size", column(samples, "read"), Target(2.1), unit="x")


def transitions(count):
    return ((step, step * 0.5, False) for step in range(count))


def peak_memory():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def buffer_with_pillion(folder, count):
    run, before, began = pillion.Run(folder), peak_memory(), time.perf_counter()
    with contextlib.suppress(pillion.Paused, KeyboardInterrupt), silenced(), run:
        buffer = run.track(buffer=[]).buffer
        for _ in run.steps(9):
            figures = {"seconds": time.perf_counter() - began, "memory": peak_memory() - before}
            if run.resumed:
                raise KeyboardInterrupt
            buffer.extend(transitions(count))
            folder.with_suffix(".pickle").write_bytes(pickle.dumps(buffer))
            run.pause()
    return figures


def buffer_with_pickle(file):
    before, began = peak_memory(), time.perf_counter()
    buffer = pickle.loads(file.read_bytes())
    return {"seconds": time.perf_counter() - began, "memory": peak_memory() - before, "items": len(buffer)}


def replay_buffer(root):
    count = sized(1_000_000, 20_000)
    contenders = {
        "pillion": functools.partial(in_new_process, buffer_with_pillion, root / "all", count),
        "a tenth of them": functools.partial(in_new_process, buffer_with_pillion, root / "tenth", count // 10),
        "pickle": functools.partial(in_new_process, buffer_with_pickle, root / "all.pickle"),
    }
    samples = in_turns(contenders, sized(3, 1), warm_up=1)
    growth = Target(12.5, "a tenth of them")
    record("Resume a list of 1,000,000 tuples: until the first step", column(samples, "seconds"), Target(5), growth)
    record("The same: extra memory", column(samples, "memory"), Target(500e6), unit="B")


if __name__ == "__main__":
    with scratch() as root:
        model_and_adam(root)
        replay_buffer(root)
