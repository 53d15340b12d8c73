import pytest
import torch
from torch import nn

from pillion.frameworks.torch.blame import Blame


class Norm(nn.Module):
    """Finite at zero, where its gradient is not."""

    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt()


class Residual(nn.Module):
    def __init__(self, inner, between=torch.clone):
        super().__init__()
        self.first, self.between, self.inner, self.relu = nn.Linear(2, 2), between, inner, nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.first(x) * 0
        return self.relu(hidden + self.inner(self.between(hidden)) + 1)


@pytest.mark.parametrize(
    ("inner", "between", "loss", "backward", "tainted"),
    [
        (Norm(), torch.clone, torch.sum, ("net.inner", False), set()),
        (nn.Tanh(), torch.sqrt, torch.sum, ("net", False), set()),
        (nn.Tanh(), torch.clone, lambda y: (y - 1).sqrt().sum(), ("net.relu", True), set()),
        (nn.Tanh(), lambda x: x / 0, torch.sum, ("net.inner", False), {"net.inner", "net.relu"}),
        (nn.Tanh(), torch.clone, torch.sum, None, set()),
    ],
)
def test_blame_falls_on_the_code_that_made_the_value(inner, between, loss, backward, tainted):
    model, inputs, x = Residual(inner, between), [], torch.ones(3, 2)
    blame = Blame(inputs.append)
    with blame.watching({"net.": model}):
        loss(model(x)).backward()
    assert (blame.backward, blame.tainted) == (backward, tainted)
    assert len(inputs) == 1 and inputs[0] is x
    assert not model._forward_hooks and not model._forward_pre_hooks
