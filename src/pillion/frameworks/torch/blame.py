"""Watches one step of a PyTorch model for what its captured outputs cannot show: inputs, and the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from pillion.frameworks.torch import internals
from pillion.frameworks.torch.capturing import is_scripted
from pillion.frameworks.torch.modules import plain_names, unwrap


class Blame:
    """Each node of the autograd graph belongs to the innermost module that made it.

    Hooks on those nodes see a gradient turn non-finite where it happens. A module's own backward hooks would not: they
    refuse in-place operations, and see only sums where a tensor has several users.
    """

    def __init__(self, on_input: Callable[[Any], None]) -> None:
        self.tainted: set[str] = set()
        """Modules whose first non-finite output came of a non-finite input."""
        self.backward: tuple[str, bool] | None = None
        """The first module to hand on a non-finite gradient, and whether it was given one."""
        self.types: dict[str, str] = {}
        self._on_input = on_input
        self._judged: set[str] = set()
        self._calls: list[tuple[set[Node], bool]] = []
        self._owned: set[Node] = set()

    @contextlib.contextmanager
    def watching(self, models: Mapping[str, Any]) -> Iterator[None]:
        """`models` are keyed by the prefix that their submodules' names get."""
        with contextlib.ExitStack() as hooks:
            for prefix, model in models.items():
                if (root := unwrap(model)) is None:
                    continue
                plain = plain_names(root)
                for path, module in root.named_modules():
                    if not is_scripted(module):
                        name = (prefix + plain(f"{path}." if path else "")).removesuffix(".")
                        self.types[name] = type(module).__name__
                        before, after = functools.partial(self._enter, not path), functools.partial(self._leave, name)
                        hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                        hooks.enter_context(module.register_forward_hook(after, always_call=True))
            yield

    def _enter(self, is_root: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_root and not self._calls:
            self._on_input((args[0] if len(args) == 1 else args) if not kwargs else (args, kwargs) if args else kwargs)
        inputs = _tensors((args, kwargs))
        # An attention mask is full of -inf, and does no harm.
        tainted = any((each.isnan() | each.isposinf()).any() for each in inputs if each.is_floating_point())
        self._calls.append(({each.grad_fn for each in inputs if each.grad_fn}, tainted))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        seen, tainted = self._calls.pop() if self._calls else (set(), False)
        outputs = _tensors(output)
        if name not in self._judged and not _finite(outputs):
            self._judged.add(name)
            if tainted:
                self.tainted.add(name)
        nodes = [each.grad_fn for each in outputs]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if node not in self._owned:
                    self._owned.add(node)
                    node.register_hook(functools.partial(self._after_node, name))

    def _after_node(self, name: str, made: Any, given: Any) -> None:
        if self.backward is None and not _finite(_tensors(made)):
            self.backward = name, not _finite(_tensors(given))


def _tensors(tree: Any) -> list[torch.Tensor]:
    found = (each for each in internals.pytree().tree_leaves(tree) if isinstance(each, torch.Tensor))
    return [each for each in found if each.layout == torch.strided and not each.is_nested and each.itemsize > 1]


def _finite(tensors: list[torch.Tensor]) -> bool:
    return all(each.isfinite().all() for each in tensors)
