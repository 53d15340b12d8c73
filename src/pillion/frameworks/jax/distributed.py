"""`jax.distributed`: its key-value store."""

from collections.abc import Sequence
from typing import Any

import jax

from pillion.frameworks.jax import internals


class ClientChannel:
    def __init__(self) -> None:
        self.rank, self.size, self._client = internals.coordination()

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(_flat(key), value, allow_overwrite=True)

    def peek(self, key: str) -> bytes | None:
        try:
            return self._client.key_value_try_get_bytes(_flat(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(_flat(key))

    def collectives_begun(self) -> int:
        return 0

    def exchange(self, numbers: Sequence[float], near: Any = None) -> list[Sequence[float]] | None:
        return None  # `process_allgather` would narrow the numbers to 32 bits


def _flat(key: str) -> str:
    return key.replace("/", "|")  # the store takes a slash for a directory, and deletes all below it
