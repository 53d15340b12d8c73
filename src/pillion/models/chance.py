"""Building or tracing a model draws random numbers, which the script around it must not notice."""

import contextlib
from collections.abc import Iterator

from pillion.frameworks import generators


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    states = generators.global_states()
    try:
        yield
    finally:
        generators.set_global_states(states)
