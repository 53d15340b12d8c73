"""Exports a JAX callable to a TensorFlow SavedModel or `jax.export`, and runs what was written."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pillion.frameworks.jax.models import evaluating
from pillion.frameworks.jax.trees import NnxAdapter

Outputs = list[NDArray[Any]]


class Exporter:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._names = evaluating(model), list(kwargs)
        self._example = jax.tree.map(lambda leaf: np.asarray(jnp.asarray(leaf)), (*args, *kwargs.values()))
        self.batch_size = next((len(each) for each in jax.tree.leaves(self._example) if each.ndim), 0)

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # the model is a copy

    def outputs(self, size: int) -> Outputs:
        return _arrays(self._forward(*jax.tree.map(jnp.asarray, self._batch(size))))

    def write(self, format: str, path: Path) -> Callable[[int], Outputs]:
        """Returns a function that runs the file on a batch of some size."""
        loaded = self._saved_model(path) if format == "savedmodel" else self._exported(path)
        return lambda size: _arrays(loaded(*self._batch(size)))

    def _exported(self, path: Path) -> Any:
        (batch,) = jax.export.symbolic_shape("batch")
        specs = jax.tree.map(lambda each: jax.ShapeDtypeStruct(self._shape(each, batch), each.dtype), self._example)
        path.write_bytes(jax.export.export(jax.jit(self._forward), platforms=_platforms())(*specs).serialize())
        return jax.export.deserialize(bytearray(path.read_bytes())).call

    def _saved_model(self, path: Path) -> Any:
        import tensorflow as tf
        from jax.experimental import jax2tf

        specs = jax.tree.map(lambda each: tf.TensorSpec(self._shape(each, None), each.dtype), self._example)
        shapes = jax.tree.map(lambda each: "batch, ..." if self._is_batched(each) else "...", self._example)
        converted = jax2tf.convert(
            self._forward, polymorphic_shapes=shapes, with_gradient=False, native_serialization_platforms=_platforms()
        )
        module = tf.Module()
        module.__call__ = tf.function(lambda *inputs: converted(*inputs), input_signature=specs, autograph=False)
        tf.saved_model.save(module, str(path), options=tf.saved_model.SaveOptions(experimental_custom_gradients=False))
        return tf.saved_model.load(str(path))

    def _forward(self, *inputs: Any) -> Any:
        """Keywords become positions, which both formats can call."""
        # An NNX module refuses to change its variables, such as a generator's count, inside another's trace.
        model = sys.modules["flax.nnx"].clone(self._model) if NnxAdapter().accepts(self._model) else self._model
        first = len(inputs) - len(self._names)
        return model(*inputs[:first], **dict(zip(self._names, inputs[first:], strict=True)))

    def _batch(self, size: int) -> Any:
        rows = np.arange(size) % self.batch_size
        return jax.tree.map(lambda each: each[rows] if self._is_batched(each) else each, self._example)

    def _shape(self, array: NDArray[Any], batch: Any) -> tuple[Any, ...]:
        return (batch, *array.shape[1:]) if self._is_batched(array) else array.shape

    def _is_batched(self, array: NDArray[Any]) -> bool:
        return array.ndim > 0 and len(array) == self.batch_size


def _platforms() -> list[str]:
    return sorted({"cpu", jax.export.default_export_platform()})


def _arrays(outputs: Any) -> Outputs:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(outputs)]
