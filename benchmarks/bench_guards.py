"""`run.check` and an EMA update on 498 MB of parameters, each beside PyTorch's own way and one pass over the memory."""

import functools
import threading

import torch
from measuring import Target, in_turns, record, scratch, silenced, sized, timed
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import pillion

ROUNDS, WARM_UP = sized(41, 1), 2


def gpt2():
    """The tensors of GPT-2 small, each with a gradient."""
    block = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
    shapes = [(sized(50257, 100), 768), (1024, 768), *block * sized(12, 1), (768,), (768,)]
    model = nn.ParameterList(torch.rand(shape) for shape in shapes)
    for parameter in model:
        parameter.grad = torch.rand_like(parameter)
    return model


class Idle(torch.optim.Optimizer):
    """Counts as an update and costs nothing."""

    def step(self):
        pass


def measure(folder):
    model, loss = gpt2(), torch.tensor(1.0)
    optimizer, gradients = Idle(model.parameters(), {}), [parameter.grad for parameter in model]
    flat = torch.cat([each.flatten() for each in gradients])
    flat_average = flat.clone()
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))  # the faster of its two ways
    plugins = [pillion.FiniteCheck(), pillion.SkipSpikes(), ema := pillion.EMA()]
    with silenced(), pillion.Run(folder / "run", plugins=plugins, defaults=False) as run:
        run.track(model=model, optimizer=optimizer)
        steps = iter(run.steps(None))

        def step_with_ema():
            optimizer.step()
            next(steps)  # the whole boundary counts, and the average moves in it

        checks = {
            "pillion": lambda: run.check(loss),
            "one sum": flat.sum,
            "one dot product": lambda: flat.dot(flat),
            "`get_total_norm`": lambda: nn.utils.get_total_norm(gradients),
        }
        averages = {
            "pillion": step_with_ema,
            "one `lerp_`": lambda: flat_average.lerp_(flat, 0.001),
            "`swa_utils`": lambda: peer.update_parameters(model),
        }
        next(steps)
        for thread in threading.enumerate():
            if thread.name == "pillion-staging":  # it touches the memory for saves, once in a run
                thread.join()
        results = [
            in_turns({name: functools.partial(timed, action) for name, action in each.items()}, ROUNDS, WARM_UP)
            for each in (checks, averages)
        ]
        assert ema.updates == WARM_UP + ROUNDS
    return results


if __name__ == "__main__":
    with scratch() as folder:
        checks, averages = measure(folder)
    checks["one read"] = min(checks.pop("one sum"), checks.pop("one dot product"), key=sum)
    record("`run.check` on 498 MB of gradients", checks, Target(1.25, "one read"), limit="one read")
    record("An EMA update of 498 MB", averages, limit="one `lerp_`")
