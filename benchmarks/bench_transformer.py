"""How much slower a small transformer trains with the default plugins, `run.check` and `run.log`.

Whole runs differ by more than the 1% in question. So three loops take single steps in a shuffled order, on the same
weights and moments: pillion's, a plain one, and a second plain one, whose difference from the first shows what the
method can resolve. The figure is the median of the paired differences. A median cannot see rare work, so that is added
as if it stopped the loop: all the processor time of pillion's threads, and that of a save every 30 seconds.
"""

import collections
import functools
import math
import random
import statistics
import threading
import time
from pathlib import Path

import torch
from measuring import Target, record, record_profile, scratch, show, silenced, sized, timed
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import pillion

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
ROUNDS_BY_BATCH = {12: sized(400, 3), 64: sized(150, 1)}
"""The sizes are nanoGPT's for a laptop's CPU. 12 is its batch there, and 64 that of its next larger model."""
WARM_UP = sized(22, 1)
SAVE_EVERY = 30


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.rest = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text):
        logits = self.rest(self.tokens(text[:, :-1]) + self.places)
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def loader(batch):
    """Stretches of pillion's own source, as bytes."""
    source = b"".join(each.read_bytes() for each in sorted(Path(pillion.__file__).parent.rglob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long()
    return DataLoader(text.unfold(0, CONTEXT + 1, 16), batch, shuffle=True, drop_last=True)


def plain_loop(model, optimizer, batch):
    for text in loader(batch):
        optimizer.zero_grad()
        loss = model(text)
        loss.backward()
        optimizer.step()
        yield


def pillion_loop(run, model, optimizer, batch):
    run.track(model=model, optimizer=optimizer)
    for text in run.batches(loader(batch)):
        optimizer.zero_grad()
        loss = model(text)
        loss.backward()
        if run.check(loss):
            optimizer.step()
        run.log(loss=loss)
        yield


def twin(optimizer):
    """On the same moments, and without the hooks that pillion puts on the original."""
    other = torch.optim.AdamW(optimizer.param_groups[0]["params"])
    other.state = optimizer.state
    return other


def time_of_threads():
    threads = [
        each for each in threading.enumerate() if each.name in ("pillion-journal", "pillion-pulse", "pillion-Progress")
    ]
    assert len(threads) == 3
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def time_of_a_save(folder, model, optimizer):
    """The processor time of all threads, with nothing else going on."""
    with pillion.Run(folder, plugins=[pillion.Checkpoint(every=1)], defaults=False) as run:
        run.track(model=model, optimizer=optimizer)
        clock = []
        for _ in run.steps(6):
            model.places.data += 1
            time.sleep(sized(0.5, 0))
            clock.append(time.process_time())
    return (clock[-1] - clock[0]) / (len(clock) - 1)


def profile(folder, model, optimizer, batch):
    """Each call is timed where it stands in the step, so that it meets the caches as it does there."""
    parts, plain = collections.defaultdict(list), iter(loader(batch))

    def time_part(name, call, *arguments, **options):
        parts[name].append(timed(functools.partial(call, *arguments, **options)))

    with silenced(), pillion.Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        batches, text = iter(run.batches(loader(batch))), next(plain)
        next(batches)
        for number in range(sized(120, 2)):
            optimizer.zero_grad()
            (loss := model(text)).backward()
            if number % 2:
                gradients = [each.grad for each in model.parameters()]
                time_part("for comparison, `get_total_norm`", nn.utils.get_total_norm, gradients)
                optimizer.step()
                time_part("and the plain loop's next batch", next, plain)
            else:
                time_part("`run.check`", run.check, loss)
                optimizer.step()
                time_part("`run.log`", run.log, loss=loss)
                time_part("the boundary and the next batch", next, batches)
    record_profile(f"A step of the small transformer with a batch of {batch}", parts)


def interval_of_median(samples):
    """With 95% confidence, whatever the distribution."""
    ordered, reach = sorted(samples), math.ceil(0.98 * math.sqrt(len(samples)))
    return ordered[max(len(ordered) // 2 - reach, 0)], ordered[min(len(ordered) // 2 + reach, len(ordered) - 1)]


def main(folder, batch, rounds):
    torch.manual_seed(0)
    model, shuffler = Transformer(), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    with silenced(), pillion.Run(folder / "run") as run:
        loops = {"pillion": pillion_loop(run, model, optimizer, batch)}
        loops |= {name: plain_loop(model, twin(optimizer), batch) for name in ("plain", "control")}
        times = {name: [] for name in loops}
        for number in range(-WARM_UP, rounds):
            if number == 0:
                times, threads = {name: [] for name in loops}, time_of_threads()
            for name in shuffler.sample(list(loops), len(loops)):
                times[name].append(timed(loops[name].__next__))
        # They wake by the clock, and so go on while the other two loops have their turns.
        background = (time_of_threads() - threads) / sum(map(sum, times.values()))
        loops["pillion"].close()
    with silenced():
        saving = time_of_a_save(folder / "saves", model, optimizer) / SAVE_EVERY

    step = statistics.median(times["plain"])
    slower = {name: [100 * (a - b) / step for a, b in zip(times[name], times["plain"], strict=True)] for name in times}
    print(f"A plain step takes {show(step, 's')}. Threads add {background:.2%}, and saves {saving:.2%}.")
    samples = {
        "pillion": [each + 100 * (background + saving) for each in slower["pillion"]],
        "pillion, the steps alone": slower["pillion"],
        "a second plain loop": slower["control"],
    }
    work = f"A small transformer with a batch of {batch}: slower than the plain loop by"
    record(work, samples, Target(1), limit="a second plain loop", unit="%", spread=interval_of_median)
    if batch == min(ROUNDS_BY_BATCH):
        profile(folder / "profile", model, optimizer, batch)


if __name__ == "__main__":
    for batch, rounds in ROUNDS_BY_BATCH.items():
        with scratch() as folder:
            main(folder, batch, rounds)
