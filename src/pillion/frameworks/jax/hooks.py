"""JAX's share of one run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pillion.frameworks.base import FrameworkHooks
from pillion.frameworks.jax.arrays import raw
from pillion.store import dtypes
from pillion.store.dtypes import Bytes


class JaxHooks(FrameworkHooks):
    def hold(self, arrays: Sequence[Any], before_write: Callable[[], None]) -> list[Bytes | None]:
        """From a device this is a copy. On the CPU it is a view, and JAX does not donate a buffer that has one."""
        for array in arrays:
            array.copy_to_host_async()
        return [dtypes.as_bytes(np.asarray(raw(array))) for array in arrays]
