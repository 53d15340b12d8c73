"""Exports a module to ONNX or `torch.export`, and runs what was written."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.frameworks import signatures
from pillion.frameworks.torch import internals, tensors
from pillion.frameworks.torch.wrappers import plain_model

Outputs = list[NDArray[Any]]


class Exporter:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model = plain_model(model)
        self._example = internals.pytree().tree_map_only(np.ndarray, torch.tensor, (args, self._in_order(kwargs)))
        self.batch_size = next((len(each) for each in _tensors(self._example) if each.dim()), 0)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._model.modules()]
        try:
            self._model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes:
                module.training = training

    def outputs(self, size: int) -> Outputs:
        return self._call(self._model, size)

    def write(self, format: str, path: Path) -> Callable[[int], Outputs]:
        """Returns a function that runs the file on a batch of some size."""
        args, kwargs = self._batch(max(self.batch_size, 2))  # a size of 1 would be taken for a constant
        shapes: Any = torch.export.ShapesCollection()
        for original, tensor in zip(_tensors(self._example), _tensors((args, kwargs)), strict=True):
            if self._is_batched(original):
                shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
        with _quietly():
            program = torch.export.export(self._model, args, kwargs, dynamic_shapes=shapes)
            return self._onnx(program, path) if format == "onnx" else self._pt2(program, path)

    def _pt2(self, program: Any, path: Path) -> Callable[[int], Outputs]:
        internals.drop_example(program)  # it would be pickled, and it is the user's data
        with path.open("wb") as file:
            torch.export.save(program, file)
        with path.open("rb") as file:
            loaded = torch.export.load(file).module()
        return lambda size: self._call(loaded, size)

    def _onnx(self, program: Any, path: Path) -> Callable[[int], Outputs]:
        import onnxruntime

        converted = torch.onnx.export(program, dynamo=True, verbose=False)
        assert converted is not None
        names = [each.name for each in converted.model.graph.inputs]
        converted.save(path)
        session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

        def run(size: int) -> Outputs:
            arrays = [np.array(tensors.to_numpy(each), order="C") for each in _tensors(self._batch(size))]
            return list(session.run(None, dict(zip(names, arrays, strict=True))))

        return run

    def _call(self, function: Any, size: int) -> Outputs:
        args, kwargs = self._batch(size)
        with _in_full_precision():
            return [tensors.to_numpy(each).copy() for each in _tensors(function(*args, **kwargs))]

    def _batch(self, size: int) -> Any:
        """The example's items, repeated or cut. A copy, since a model may write into its input."""

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            rows = torch.arange(size, device=tensor.device) % self.batch_size
            return tensor.detach()[rows] if self._is_batched(tensor) else tensor.detach().clone()

        return internals.pytree().tree_map_only(torch.Tensor, resized, self._example)

    def _is_batched(self, tensor: torch.Tensor) -> bool:
        return tensor.dim() > 0 and len(tensor) == self.batch_size

    def _in_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """That of the signature, which the exported inputs have."""
        order = [name for name in signatures.of(self._model.forward).parameters if name in kwargs]
        return {name: kwargs[name] for name in (*order, *kwargs)}


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in internals.pytree().tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """TF32, which cuDNN uses by default, rounds by more than the check allows. The other runtime does not use it."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
        name, full = "fp32_precision", cast(Any, "ieee")
        reduced = [each for each in owners if each.fp32_precision not in (full, "none")]
    else:  # before torch 2.9
        name, full = "allow_tf32", False
        reduced = [each for each in (backends.cuda.matmul, backends.cudnn) if each.allow_tf32]
    with contextlib.ExitStack() as undo:
        for each in reduced:
            undo.callback(setattr, each, name, getattr(each, name))
            setattr(each, name, full)
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters report their own deprecations, and each optional library that is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)
