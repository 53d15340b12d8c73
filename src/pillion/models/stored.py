"""One view of a model's values, whether they lie in memory, in a checkpoint or in a file."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pillion.frameworks.adapter import Path, SavedArray, SavedObject
from pillion.state.adapters import adapter_for
from pillion.state.decode import decode, decode_part, reader_of
from pillion.state.digests import without_extras
from pillion.state.encode import Part
from pillion.store import forms
from pillion.store.checkpoint import ArrayReader
from pillion.store.manifest import PartRecord

MODULE = "torch.module"

_CONTAINER_KINDS = ("namedtuple", "torch.leaf")
_CONTAINER_TYPES = (
    "flax.core.frozen_dict:",
    "flax.nnx.statelib:",
    "pillion.frameworks.jax.",
    "pillion.frameworks.torch.",
)


@dataclass
class Stored:
    label: str
    """Where the values are, for messages."""
    structure: Any
    arrays: dict[str, SavedArray]
    frozen: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the parameters that `pillion.trainable` left out."""
    buffers: dict[str, Any] = field(default_factory=dict)
    """Those that are in no state dict, which only a checkpoint has."""
    versions: dict[str, Any] | None = None
    """Of the submodules' formats, for their load hooks. Only a model file has them."""
    has_config_file: bool = False
    """Whether it lies beside a `config.json`, as what `save_pretrained` writes does."""
    adapter: dict[str, Any] | None = None
    """The config of the PEFT adapter that it is."""

    def tree(self) -> Any:
        return decode(self.structure, self.arrays.__getitem__)

    @property
    def type(self) -> str | None:
        """`module:name` of the model that was saved. None for a mere container of arrays."""
        node = self.structure
        if not isinstance(node, dict) or node.get("is") != "object" or node.get("kind") in _CONTAINER_KINDS:
            return None
        return None if (name := str(node.get("type"))).startswith(_CONTAINER_TYPES) else name


def is_module(value: Any) -> bool:
    return (adapter := adapter_for(value)) is not None and adapter.kind == MODULE


def objects_of(part: Part, kind: str) -> dict[Path, Any]:
    """By their paths below the part's own name."""
    return {path[1:]: value for path, (adapter, value) in part.objects.items() if adapter.kind == kind}


def of_part(part: Part, label: str) -> Stored:
    arrays = {
        key: SavedArray(
            array.spec,
            array.framework.name,
            array.framework.identity(array.value),
            reader_of(functools.partial(array.framework.to_numpy, array.value)),
        )
        for key, array in part.arrays.items()
    }
    return Stored(label, part.structure, arrays)


def of_record(record: PartRecord, reader: ArrayReader, label: str) -> Stored:
    everything = decode_part({"structure": by_key(record["arrays"]), "arrays": record["arrays"]}, reader)
    structure: Any = without_extras(record["structure"])  # as `encode_values` would have made it
    used: dict[str, SavedArray] = {}
    decode(structure, lambda key: used.setdefault(key, everything[key]))
    stored = Stored(label, structure, used)
    if stored.type and structure.get("kind") == MODULE:
        extras = decode_part(record, reader).extras
        stored.frozen, stored.buffers = extras["fingerprints"], extras["buffers"]
    return stored


def module_extra(record: PartRecord, key: str, form: Any, default: Any) -> Any:
    """One of a module's extras that holds no array, so that none of the part's files is needed."""
    try:
        found = decode(record["structure"]["extras"]["value"][key])
    except (LookupError, TypeError):
        return default
    return found if record["structure"].get("kind") == MODULE and forms.fits(found, form) else default


def by_key(keys: Any) -> Any:
    """The structure of a flat mapping from keys to their arrays."""
    return {"is": "dict", "value": {key: {"is": "array", "value": key} for key in keys}}


def children(node: Any) -> dict[Any, Any] | None:
    """Those of a decoded container or object. None for a leaf."""
    while isinstance(node, SavedObject):
        node = node.state
    if isinstance(node, list | tuple | deque):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else None


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if below := children(node):
        for key, child in below.items():
            yield from leaves(child, (*path, key))
    else:
        while isinstance(node, SavedObject):
            node = node.state
        yield path, node
