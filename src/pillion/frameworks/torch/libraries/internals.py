"""The private names that those libraries keep on a module, or use to load one."""

import copy
import importlib
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from pillion.frameworks.versions import needed_to


def ignored_keys(module: nn.Module) -> Sequence[str]:
    """Hugging Face models list patterns for the buffers that their older files hold. Others count as unexpected."""
    return getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()


def unsaved_keys(module: nn.Module) -> Collection[str]:
    """What a Hugging Face model makes itself, and leaves out of its files. Others count as missing."""
    return getattr(module, "_keys_to_ignore_on_save", None) or ()


def is_fabrics(module: nn.Module) -> bool:
    """Whether it is what `fabric.setup` returns."""
    return type(module).__name__ == "_FabricModule"


def has_hparams(module: nn.Module) -> bool:
    """Asking a `LightningModule` for them would give it an attribute, which then looks like state from training."""
    return not vars(module).keys().isdisjoint(("hparams", "_hparams"))


def is_offloaded(module: nn.Module) -> bool:
    """By Accelerate, which keeps the weights elsewhere and puts them in for each call."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


class WeightConversions:
    """The steps by which transformers turns a file's tensors into a model's. It has no public way to apply them.

    Without them, as before transformers 5, a file's names stay as they are.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        try:
            self._core = importlib.import_module("transformers.core_model_loading")
            steps = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
            self._renamings = [each for each in steps if isinstance(each, self._core.WeightRenaming)]
            self._converters = [each for each in steps if isinstance(each, self._core.WeightConverter)]
        except (ImportError, AttributeError):
            self._renamings = self._converters = []

    def rename(self, name: str) -> tuple[str, str | None]:
        """The module's name for a file's, and the pattern of a converter if the values need one."""
        if not (self._renamings or self._converters):
            return name, None
        with needed_to(sys.modules["transformers"], "read the names in a model's files"):
            return self._core.rename_source_key(name, self._renamings, self._converters)

    def convert(self, place: str, sources: Sequence[tuple[str, str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """`sources` has the name, pattern and value of all that `rename` has sent to `place`."""
        converter = copy.deepcopy(next(each for each in self._converters if sources[0][1] in each.source_patterns))
        for source in sources:
            converter.add_tensor(place, *source)
        results = converter.convert(place, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
