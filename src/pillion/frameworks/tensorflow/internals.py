"""All that pillion uses of the private side of `tf.data`, which has no public way to look into a pipeline."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from pillion.errors import Unsupported

_RESHUFFLING = {"_ShuffleDataset": "_reshuffle_each_iteration", "_RandomDataset": "_rerandomize"}


@contextlib.contextmanager
def _needed() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        version = sys.modules["tensorflow"].__version__
        raise Unsupported(
            f"pillion cannot follow tf.data of TensorFlow {version} ({error!r}). Upgrade pillion."
        ) from error


@_needed()
def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


@_needed()
def restart(iterator: Any) -> None:
    """Makes it the iterator that its dataset would give now. It is done in place, since wrappers may hold it."""
    inner = iterator._iterator if type(iterator).__name__ == "NumpyIterator" else iterator
    inner._create_iterator(inner._dataset)


@_needed()
def stages(dataset: Any) -> list[Any]:
    """Itself, and then all that it reads from."""
    return [dataset, *(stage for each in dataset._inputs() for stage in stages(each))]


@_needed()
def reshuffles(stage: Any) -> bool:
    """Whether it takes a new seed each time that it is opened."""
    flag = _RESHUFFLING.get(type(stage).__name__)
    return flag is not None and bool(getattr(stage, flag))


@_needed()
def is_unseeded(stage: Any) -> bool:
    return type(stage).__name__ in _RESHUFFLING and int(stage._seed) == int(stage._seed2) == 0


@_needed()
def random_seeds(stage: Any) -> list[tuple[int, int]]:
    """Of the random operations in the functions that it calls. Zeros stand for none."""
    operations = [each for function in stage._functions() for each in function.function.graph.get_operations()]
    return [(each.get_attr("seed"), each.get_attr("seed2")) for each in operations if "seed2" in each.node_def.attr]
