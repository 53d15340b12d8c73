"""Refuses a release of a framework that is too old, or too new for one job."""

import contextlib
import functools
import re
from collections.abc import Iterator
from types import ModuleType

from pillion.errors import Unsupported

OLDEST = {"torch": "2.6.0", "jax": "0.6.2", "flax": "0.11.0"}
"""Of Flax, only NNX asks for one. JAX 0.6.0 drops the callbacks in a `scan` under `grad`, and captures with them."""


@functools.cache
def require_supported(library: ModuleType) -> None:
    oldest = OLDEST[library.__name__]
    if _release(library.__version__) < _release(oldest):
        raise Unsupported(
            f"pillion needs {library.__name__} {oldest} or later, and this process has imported "
            f"{library.__version__}. Upgrade {library.__name__}."
        )


def _release(version: str) -> list[int]:
    """A vendor's build, such as 2.6.0a0+df5bbc0, counts as the release that it leads up to."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@contextlib.contextmanager
def needed_to(library: ModuleType, job: str) -> Iterator[None]:
    """For a block that uses private names, and has no other way to do the job."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise Unsupported(
            f"pillion cannot {job} with {library.__name__} {library.__version__} ({error!r}). "
            f"Upgrade pillion, or install a release of {library.__name__} that its manual lists."
        ) from error
