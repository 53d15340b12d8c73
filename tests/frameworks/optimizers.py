"""Optimizers that hold others, in the shapes that public ones have."""

import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from torch.optim import Adam, Optimizer


class Sharp(Optimizer):
    """Like SAM: it shares its groups with an inner optimizer, and its own `step` is never called."""

    def __init__(self, params):
        super().__init__(params, {"rho": 0.05})
        self.inner = Adam(self.param_groups, lr=0.02)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def update(self):
        for each in self.param_groups[0]["params"]:
            each.grad.add_(self.state[each].get("last", 0), alpha=0.1)
            self.state[each]["last"] = each.grad.clone()
        self.inner.step()


class Relinking(Sharp):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class Lookahead(Optimizer):
    """It never calls `Optimizer.__init__`, and its `state_dict` lacks its count and its slow weights."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, inner.defaults, {}
        self.count, self.slow = 0, {}

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        for each in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            each.copy_(self.slow.setdefault(each, each.clone()).lerp_(each, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Pair:
    """Two optimizers side by side. It only acts like an optimizer, and its `state_dict` forgets the second."""

    def __init__(self, params):
        params = list(params)
        self.parts = [Adam(params[:2], lr=0.02), torch.optim.SGD(params[2:], lr=0.02, momentum=0.9)]

    @property
    def param_groups(self):
        return [group for each in self.parts for group in each.param_groups]

    def zero_grad(self):
        for each in self.parts:
            each.zero_grad()

    def step(self):
        for each in self.parts:
            each.step()

    def state_dict(self):
        return self.parts[0].state_dict()

    def load_state_dict(self, state):
        self.parts[0].load_state_dict(state)


def accelerated(inner):
    return Accelerator(cpu=True).prepare(inner)


def of_fabric(inner):
    return Fabric(accelerator="cpu").setup_optimizers(inner)


WRAPPERS = {
    "sam": Sharp,
    "sam that relinks": Relinking,
    "lookahead": lambda params: Lookahead(Adam(params, lr=0.02)),
    "pair": Pair,
    "accelerate": lambda params: accelerated(Adam(params, lr=0.02)),
    "fabric": lambda params: of_fabric(Adam(params, lr=0.02)),
    "three deep": lambda params: accelerated(Lookahead(Adam(params, lr=0.02))),
}


def step(optimizer):
    getattr(optimizer, "update", optimizer.step)()
