"""Refuses a release of a framework that is too old, or too new for one job."""

import contextlib
import functools
import re
from collections.abc import Iterator
from types import ModuleType

from pillion.errors import Unsupported

OLDEST = {"torch": (2, 6), "jax": (0, 6), "flax": (0, 11)}
"""Of Flax, only NNX asks for one."""


@functools.cache
def require_supported(library: ModuleType) -> None:
    oldest = OLDEST[library.__name__]
    if tuple(map(int, re.findall(r"\d+", library.__version__)[:2])) < oldest:
        raise Unsupported(
            f"pillion needs {library.__name__} {oldest[0]}.{oldest[1]} or later, and this process has imported "
            f"{library.__version__}. Upgrade {library.__name__}."
        )


@contextlib.contextmanager
def needed_to(library: ModuleType, job: str) -> Iterator[None]:
    """For a block that uses private names, and has no other way to do the job."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise Unsupported(
            f"pillion cannot {job} with {library.__name__} {library.__version__} ({error!r}). "
            f"Upgrade pillion, or install a release of {library.__name__} that its README lists."
        ) from error
