"""Keeps an evaluation from changing how training goes on."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pillion.frameworks.torch.modules import unwrap


@contextlib.contextmanager
def kept(objects: Iterable[Any], things: dict[str, Any]) -> Iterator[None]:
    roots = [module for each in objects if (module := unwrap(each)) is not None]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    gradients = torch.is_grad_enabled()
    try:
        yield
    finally:
        torch.set_grad_enabled(gradients)
        for module, training in modes:  # parents come first, so the children have the last word
            if module.training != training:
                module.train(training)  # an override may have more to undo, such as merged LoRA weights
