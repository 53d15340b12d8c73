"""PyTorch."""

from pillion.frameworks.torch.framework import Torch

FRAMEWORK = Torch()
