"""On a GPU: the training time that a save loses, a resume, and a step's overhead. `--quick` also runs on a CPU.

A loss is the time that some steps take with a save among them, less the time that they take without one.
"""

import gc
import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from measuring import QUICK, Target, column, in_turns, record, scratch, silenced, sized
from torch import nn
from torch.nn.functional import cross_entropy, gelu, linear, scaled_dot_product_attention

import pillion

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, LENGTH, BATCH = sized((50304, 1024, 8), (64, 8, 2))
SIZES = sized({"124M": (12, 768, 3), "1.3B": (24, 2048, 1)}, {"tiny": (1, 64, 1)})
"""Layers, width, and the rounds of each measurement."""
NEVER = 10**9
WARM_UP = 20
"""Steps, by whose end pillion has looked the script over, has its staging memory, and may use spare memory."""


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width))
        self.narrow = nn.Linear(4 * width, width)

    def forward(self, hidden):
        heads = self.before_attention(hidden).view(BATCH, LENGTH, -1, 64).transpose(1, 2)
        attended = scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        hidden = hidden + self.after_attention(attended.transpose(1, 2).reshape(hidden.shape))
        return hidden + self.narrow(gelu(self.widen(hidden)))


class Gpt2(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.words, self.positions = (nn.Parameter(0.02 * torch.randn(count, width)) for count in (WORDS, LENGTH))
        self.body = nn.Sequential(*(Layer(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens):
        logits = linear(self.body(nn.functional.embedding(tokens, self.words) + self.positions), self.words)
        return cross_entropy(logits.view(-1, WORDS), tokens.roll(-1, 1).view(-1))


class Trainer:
    def __init__(self, layers, width):
        with torch.device(DEVICE):
            self.model, self.tokens = Gpt2(layers, width), torch.randint(WORDS, (BATCH, LENGTH))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.parts = {"model": self.model, "optimizer": self.optimizer}

    def step(self, may_update=lambda loss: True):
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = self.model(self.tokens)
        loss.backward()
        if may_update(loss):
            self.optimizer.step()
        return loss

    def state(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def seconds_for(self, steps, first=lambda: None):
        began = clock()
        first()
        for _ in range(steps):
            self.step()
        return clock() - began


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def new_run(path, *plugins):
    return pillion.Run(path, plugins=[pillion.Checkpoint(every=NEVER, keep=1), *plugins])


def one_copy(trainer):
    """All of the state to pinned memory, at the speed of one large copy."""
    tensors = [*trainer.model.parameters(), *(x for each in trainer.optimizer.state.values() for x in each.values())]
    source = torch.empty(sized(1 << 28, 1 << 16), dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source, device="cpu", pin_memory=DEVICE == "cuda").copy_(source)
    began = clock()
    target.copy_(source)
    return (clock() - began) * sum(each.nbytes for each in tensors) / source.nbytes


def ballast():
    """Fills the device up to what pillion leaves alone, so that a save finds no spare memory."""
    free, total = torch.cuda.mem_get_info() if DEVICE == "cuda" else (0, 0)
    return torch.empty(max(free - total // 10, 0), dtype=torch.uint8, device=DEVICE)


def forget_memory():
    """pillion leaves room for the process's peak, which here may be that of an earlier measurement."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def pillion_saves(trainer, path, steps, rounds, *, is_full=False):
    """The seconds of each round. The first is left out, as it is for DCP: both pin their memory in it."""
    seconds, held = [], []
    forget_memory()
    with silenced(), new_run(path) as run:
        run.track(**trainer.parts)
        for step in run.steps(WARM_UP + (rounds + 1) * (steps + 1)):
            if step < WARM_UP:
                trainer.step()
                continue
            if is_full and not held:
                held.append(ballast())
            place = (step - WARM_UP) % (steps + 1)
            if place == 0:
                run.save()
                began = clock()
                continue
            trainer.step()
            if place == steps:
                seconds.append(clock() - began)
                while not any(each.step > step - steps for each in pillion.open(path).checkpoints()):
                    time.sleep(0.05)
    return seconds[1:]


def dcp_saves(trainer, folder, steps, rounds):
    """The staging overlaps the next forward and backward pass, and only the update waits for it."""
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    pins, seconds = DEVICE == "cuda", []
    options = StagingOptions(
        use_pinned_memory=pins, use_shared_memory=False, use_async_staging=True, use_non_blocking_copy=pins
    )
    stager = DefaultStager(options)
    for _ in range(rounds + 1):
        began = clock()
        with warnings.catch_warnings(action="ignore"):  # that it overwrites, and that it has no process group
            saving = dcp.async_save(trainer.state(), checkpoint_id=folder, async_stager=stager, no_dist=True)
            trainer.step(lambda _, saving=saving: saving.staging_completion.result() or True)
            trainer.seconds_for(steps - 1)
            seconds.append(clock() - began)
            saving.upload_completion.result()
    stager.close()
    return seconds[1:]


def saves(name, shape, rounds, folder):
    trainer, steps = Trainer(*shape), sized(10, 2)
    plain = min(trainer.seconds_for(steps) for _ in range(3))
    with scratch() as elsewhere:
        peer = dcp_saves(trainer, elsewhere, steps, rounds)
    with scratch() as elsewhere:
        without_room = pillion_saves(trainer, elsewhere, steps, rounds, is_full=True)
    seconds = {
        "pillion": pillion_saves(trainer, folder / "run", steps, rounds),
        "pillion on a full device": without_room,
        "torch.save": [
            trainer.seconds_for(steps, lambda: torch.save(trainer.state(), folder / "state.pt")) for _ in range(rounds)
        ],
        "DCP": peer,
    }
    lost = {who: [each - plain for each in samples] for who, samples in seconds.items()}
    lost["one copy to the host"] = [one_copy(trainer) for _ in range(3)]
    targets = Target(0.25, "one copy to the host"), Target(1, "DCP")
    record(f"Training time that a save loses, {name}", lost, *targets, limit="one copy to the host")


def resumes(name, shape, rounds, folder):
    """From building the model to the end of the second step, with the files in the page cache."""

    def measured(start):
        forget_memory()
        began = clock()
        figures = {"seconds": start(Trainer(*shape)) - began}
        return figures | ({"peak": torch.cuda.max_memory_allocated()} if DEVICE == "cuda" else {})

    def fresh(trainer):
        trainer.seconds_for(2)
        return clock()

    def by_torch(trainer):
        state = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
        for key, part in trainer.parts.items():
            part.load_state_dict(state[key])
        return fresh(trainer)

    def by_pillion(trainer):
        with silenced(), new_run(folder / "run") as run:
            run.track(**trainer.parts)
            for _ in run.steps(run.step + 1):
                ended = fresh(trainer)
        return ended

    ways = {"pillion": by_pillion, "torch.load": by_torch, "a fresh start": fresh}
    samples = in_turns({who: lambda start=start: measured(start) for who, start in ways.items()}, rounds)
    record(f"Resume and take two steps, {name}", column(samples, "seconds"), limit="a fresh start")
    if peaks := column(samples, "peak"):
        record(f"The peak on the device in that, {name}", peaks, Target(1, "a fresh start"), unit="B")


def overhead(name, shape):
    trainer, steps = Trainer(*shape), sized(50, 2)

    def under_pillion(*plugins, checks=False):
        with scratch() as folder, silenced(), new_run(folder, *plugins) as run:
            run.track(**trainer.parts)
            for step in run.steps(WARM_UP + steps + 1):
                if step == WARM_UP:
                    began = clock()
                elif step == WARM_UP + steps:
                    seconds = clock() - began
                run.log(loss=trainer.step(run.check) if checks else trainer.step())
        return seconds / steps

    ways = {
        "the plain loop": lambda: trainer.seconds_for(steps) / steps,
        "pillion": under_pillion,
        "with run.check": lambda: under_pillion(checks=True),
        "with EMA": lambda: under_pillion(pillion.EMA()),
    }
    trainer.seconds_for(3)
    samples = in_turns(ways, sized(3, 1))
    record(f"A step with the default plugins and run.log, {name}", samples, Target(1.005, "the plain loop"))


def main():
    if DEVICE == "cpu" and not QUICK:
        sys.exit("This needs a CUDA device. --quick runs it on a CPU, and says nothing about speed.")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "with torch", torch.__version__)
    name, (*shape, _) = next(iter(SIZES.items()))
    overhead(name, shape)
    for name, (*shape, rounds) in SIZES.items():
        with scratch() as folder:
            saves(name, shape, rounds, folder)
            resumes(name, shape, rounds, folder)


if __name__ == "__main__":
    main()
