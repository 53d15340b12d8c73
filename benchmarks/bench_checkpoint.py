"""Saving and restoring PyTorch state, beside the peers and the bare operations."""

import functools
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import safetensors.torch
import saving
import torch
import torch.distributed.checkpoint as dcp
from measuring import Target, column, in_turns, record, record_profile, scratch, sized, timed
from torch import nn

import pillion

PEERS = ("torch.save", "safetensors", "DCP async")
WRITE, READ = ("raw write", "raw write, direct"), ("raw read", "raw read, direct")
SAVE, RESTORE = ("walking", "finding", "copying", "writing"), ("verifying", "filling", "hashing")


def gpt2_with_adam():
    shapes = sized(saving.gpt2_shapes(), saving.gpt2_shapes()[1:14])
    return {f"{kind}.{index}": torch.rand(shape) for kind in "wmv" for index, shape in enumerate(shapes)}


def many_small(count):
    return {f"w.{index}": torch.rand(1024) for index in range(count)}


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def one_copy(size):
    """The faster of torch's own copy and a `memmove` on each core."""
    source, target, cores = torch.rand(size // 4), torch.ones(size // 4), torch.get_num_threads()

    def by_threads():
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(np.copyto, np.array_split(target.numpy(), cores), np.array_split(source.numpy(), cores)))

    ways = (lambda: target.copy_(source), by_threads)
    return lambda *_: {"blocked": min(sorted(timed(way) for _ in range(3))[1] for way in ways)}


def with_pillion(state, folder, *, restore=True):
    def step(s):
        next(iter(state.values())).add_(1)

    with saving.stages(*SAVE) as save:
        figures = saving.first_save(folder, {"state": state}, step, idle=size_of(state) / 3e8)
    with saving.stages(*RESTORE) as resume:
        figures |= saving.restore(folder, {"state": state}) if restore else {}
    return figures | {"stages": {name: calls[0] for name, calls in (save | resume).items() if calls}}


def synchronous(save, load, state, folder):
    def fill():
        for name, tensor in load(folder / "state").items():
            state[name].copy_(tensor)

    blocked = timed(lambda: save(state, folder / "state"))
    durable = blocked + timed(lambda: saving.fsync(folder))
    saving.drop_from_cache(folder)
    return {"blocked": blocked, "durable": durable, "restore": timed(fill)}


def with_dcp(stager, state, folder):
    began = time.perf_counter()
    future = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)
    blocked = time.perf_counter() - began
    getattr(future, "upload_completion", future).result()
    durable = time.perf_counter() - began
    saving.drop_from_cache(folder)
    restore = timed(lambda: dcp.load(state, checkpoint_id=folder, no_dist=True))
    return {"blocked": blocked, "durable": durable, "restore": restore}


def compare(state, root, rounds):
    """By figure and then by contender."""
    stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))
    stager.stage(state)  # its buffers are reused from here on
    contenders = {
        "pillion": with_pillion,
        "one copy": one_copy(size_of(state)),
        "raw": lambda state, folder: saving.bare_file(folder, size_of(state), direct=False),
        "raw, direct": lambda state, folder: saving.bare_file(folder, size_of(state), direct=True),
        "torch.save": functools.partial(synchronous, torch.save, functools.partial(torch.load, mmap=True)),
        "safetensors": functools.partial(synchronous, safetensors.torch.save_file, safetensors.torch.load_file),
        "DCP async": functools.partial(with_dcp, stager),
    }

    def turn(contender):
        with saving.emptied(root / "one") as folder:
            return contender(state, folder)

    samples = in_turns({name: functools.partial(turn, each) for name, each in contenders.items()}, rounds)
    durable, restore = (
        {name.replace("raw", raw): each for name, each in column(samples, key).items()}
        for key, raw in (("durable", "raw write"), ("restore", "raw read"))
    )
    restore["pillion, until its first step"] = column(samples, "first step")["pillion"]
    stages = column(samples, "stages")["pillion"]
    return column(samples, "blocked"), durable, restore, {name: [each[name] for each in stages] for name in stages[0]}


def record_stages(work, stages, names):
    record_profile(work, {name: seconds for name, seconds in stages.items() if name.startswith(names)})


def large(root):
    blocked, durable, restore, stages = compare(gpt2_with_adam(), root, sized(5, 1))
    ahead, raw_write = Target(1, *PEERS), Target(1.15, *WRITE, label="the faster raw write")
    record("Save GPT-2 with Adam, 1.49 GB: loop blocked", blocked, Target(1.25, "one copy"), ahead, limit="one copy")
    record("The same: until durable", durable, raw_write, ahead, limit=WRITE[1])
    record("The same: verified restore, cold cache", restore, Target(1.5, READ[0]), limit=READ[0])
    peaks = [in_new_process(peak_of_restore, root / "peak") for _ in range(2)][1:]  # the first one saves
    record("The same: peak memory, over the state's size", {"pillion": peaks}, Target(1.2), unit="x")
    record_stages("Saving GPT-2 with Adam", stages, SAVE)
    record_stages("Restoring it", stages, RESTORE)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_of_restore(folder):
    before, state = psutil.Process().memory_info().rss, gpt2_with_adam()
    with pillion.Run(folder, defaults=False) as run:
        run.track(state=state)
        for _ in run.steps(run.step + 1):
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
            next(iter(state.values())).add_(1)
    return (peak - before) / size_of(state)


class Gpt2(nn.Module):
    def __init__(self, vocabulary, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(layers)))

    def forward(self, tokens):
        return self.blocks(self.tokens(tokens) + self.positions.weight[: len(tokens)]) @ self.tokens.weight.T


def in_training(root):
    """A module and an optimizer take longer to walk than a dict of tensors."""
    model = Gpt2(*sized((50257, 12), (1000, 1)))
    optimizer, tokens = torch.optim.Adam(model.parameters(), fused=True), torch.arange(64)
    size = 3 * sum(each.nbytes for each in model.parameters())

    def step(s):
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    def ours():
        with saving.emptied(root / "one") as folder:
            return saving.first_save(folder, {"model": model, "optimizer": optimizer}, step, idle=size / 3e8)

    samples = column(in_turns({"pillion": ours, "one copy": one_copy(size)}, sized(5, 1)), "blocked")
    record("The same, from a model and its Adam: loop blocked", samples, Target(1.25, "one copy"), limit="one copy")


def small(root):
    count = sized(10_000, 300)
    blocked, durable, restore, stages = compare(many_small(count), root, sized(5, 1))
    record("Save 10,000 tensors of 4 KB: loop blocked", blocked, Target(1 / 10, "torch.save"), limit="one copy")
    record("10,000 tensors: until durable", durable, Target(1 / 4, "torch.save"), limit=WRITE[1])
    record("10,000 tensors: verified restore, cold cache", restore, limit=READ[0])
    record_stages("Saving 10,000 tensors", stages, SAVE)

    def per_tensor(state):
        with saving.emptied(root / "one") as folder:
            figures = with_pillion(state, folder, restore=False)
        return figures["durable"] / len(state)

    states = {"pillion": many_small(10 * count), "a tenth of them": many_small(count)}
    samples = in_turns({name: functools.partial(per_tensor, each) for name, each in states.items()}, sized(3, 1))
    record("Growth: a save of 100,000 tensors, per tensor", samples, Target(1.25, "a tenth of them"))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch")
    with scratch() as root:
        for part in (large, in_training, small):
            part(root)
