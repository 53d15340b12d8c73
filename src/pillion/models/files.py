"""Model files: one safetensors file with the weights, the config and a description of the class."""

import contextlib
import copy
import importlib.metadata
import json
import os
import platform
from typing import Any, TypeVar, overload

from pillion.errors import CorruptCheckpoint, StateMismatch, UsageError, warn
from pillion.frameworks import generators, registry
from pillion.models import classes, configs, format, rebuild, weights
from pillion.models.classes import register as register
from pillion.models.sources import path_of
from pillion.models.stored import Stored, is_module, of_part
from pillion.models.summary import summary
from pillion.state import masking, restore
from pillion.state.values import encode_values

M = TypeVar("M")

_PUBLIC = ("format", "class", "config", "parameters", "versions", "records", "bundled")


def save_model(path: str | os.PathLike[str], model: Any, *, config: Any = None, records: Any = None) -> None:
    """Write a module or a tree of arrays as one safetensors file that describes itself.

    `config` is what the constructor takes, by default `model.config`. `records` is free-form, such as final scores.

    Equal saves are byte-identical, and DDP and `torch.compile` wrappers are taken off. For Flax Linen, save the
    variables as a tree.

    With several ranks, save on the main one. A model that is sharded over ranks goes through a checkpoint and
    `pillion bundle`.
    """
    description: dict[str, Any] = {}
    if is_module(model):
        model = registry.extension("torch", "wrappers").plain_model(model)
        description["torch"] = registry.extension("torch", "weights").notes(model)
    stored = of_part(encode_values(model, "model"), "the model")
    if not stored.arrays and not description:
        raise UsageError(f"This {type(model).__name__} holds no arrays. Call save_model(path, model).")
    if config is None and configs.is_config(own := getattr(model, "config", None)):
        config = own
    counts = summary(model)
    description |= {
        "class": classes.describe(type(model)) if stored.type else None,
        "parameters": {"total": counts.total, "trainable": counts.trainable},
        "versions": versions(stored),
    }
    format.write(path_of(path), stored, description | packed(config, records))


def packed(config: Any, records: Any) -> dict[str, Any]:
    plain_config, exact_config = (None, None) if config is None else configs.pack(config)
    plain_records, exact_records = configs.pack({"records": records})
    return {"config": plain_config, **plain_records, "exact": {"config": exact_config, "records": exact_records}}


def versions(stored: Stored) -> dict[str, str]:
    found = {"python": platform.python_version()}
    libraries = [(stored.type or "").partition(":")[0].partition(".")[0]]
    for name in ("pillion", *sorted({array.framework for array in stored.arrays.values()}), *filter(None, libraries)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def model_info(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A model file's description: class, config, parameters, versions and records. Reads only the header."""
    with format.opened(path_of(path)) as file:
        return _info(file)


def _info(file: format.WeightsFile) -> dict[str, Any]:
    if (description := file.description) is None:
        raise UsageError(
            f"{file.path} is a plain safetensors file, which does not describe its model. Build the model, and fill it "
            "with pillion.load_weights."
        )
    info = {name: description.get(name) for name in _PUBLIC}
    exact = configs.unpack({"records": info["records"]}, description.get("exact", {}).get("records"))
    if not isinstance(exact, dict) or exact.keys() != {"records"}:
        raise CorruptCheckpoint(f"{file.path} is damaged: its records are malformed. Copy it again.")
    return info | exact


@overload
def load_model(path: str | os.PathLike[str], cls: type[M]) -> M: ...


@overload
def load_model(path: str | os.PathLike[str], cls: None = None) -> Any: ...


def load_model(path: str | os.PathLike[str], cls: type | None = None) -> Any:
    """Build `cls(config)`, or the registered class, with the saved weights in their dtype and in eval mode.

    If the class has a class method `adapt_saved(config, weights, info)`, it is called first and returns the config
    and the weights to use. A tree of arrays that was saved without a class comes back as that tree.

    Without that hook, `cls` must be the saved class or a subclass of it. The file is verified, tied weights come back
    tied, PyTorch's own load hooks run, and the global generators stay as they were. The constructor decides what it is
    passed:

    - `(config: SomeType)`: that dataclass, pydantic model, named tuple, namespace or mapping, with nested configs,
      enums, tuples, paths and dtypes restored. A function or class is rebuilt only where it is the field's default.
    - `(config)`: its `config_class` for a Hugging Face model, else a dict whose entries are attributes too.
    - `(in_features, out_features)`: the config's entries as keywords.
    - with a required `key` or `rngs`: also a JAX key or `nnx.Rngs`.
    """
    with format.opened(path_of(path)) as file:
        info, stored, description = _info(file), file.stored(), file.description or {}
        if cls is None and stored.type is None and info["class"] is None:
            return restore.build(stored.tree())
        kind: Any = classes.find(info["class"] and info["class"]["name"], cls, file.path)
        config = configs.unpack(info["config"], description.get("exact", {}).get("config"))
        way_out = f"To load older files, give {kind.__qualname__} the class method {classes.HOOK}."
        with generators.kept():
            is_adapted = False
            if hasattr(kind, classes.HOOK):
                # A hook may have been written for bundles that had only the run's config.
                given = (description.get("run_config") or {}) | config if config else config
                wanted, adapted = kind.adapt_saved(copy.deepcopy(given), restore.build(stored.tree()), info)
                is_adapted = repr(wanted) != repr(given)
                config = wanted if is_adapted else config
                stored = of_part(encode_values(adapted, "model"), stored.label)
            if f'"{masking.MASK}"' in json.dumps(config, default=str, skipkeys=True):
                warn(f"The config in {file.path} had values that looked like secrets. They are now {masking.MASK!r}.")
            try:
                if not info["bundled"]:
                    model = classes.construct(kind, config, of_a_run=False)
                elif is_adapted:
                    model = rebuild.unchecked(kind, config)
                else:
                    model = rebuild.from_bundle(kind, config, description, stored.label)
            except configs.Unfit as reason:
                raise StateMismatch(f"{file.path} cannot become a {kind.__qualname__}: {reason}. {way_out}") from reason
            return _filled(model, stored, description.get("torch"), way_out)


def _filled(model: Any, stored: Stored, notes: Any, way_out: str) -> Any:
    if not is_module(model):
        model = weights.load(model, stored, strict=True, way_out=way_out, convert=False).value
        is_jax = any(array.framework == "jax" for array in stored.arrays.values())
        return registry.extension("jax", "models").evaluating(model) if is_jax else model
    if stored.frozen:
        raise StateMismatch(
            f"{stored.label} holds only the parameters that trained. Build the model with its frozen weights, and use "
            "pillion.load_weights."
        )
    state = restore.build(stored.tree(), "torch")
    try:
        registry.extension("torch", "weights").adopt_state(model, state, notes)
    except (RuntimeError, AttributeError, TypeError) as error:
        raise StateMismatch(f"{stored.label} does not fit this {type(model).__name__}. {error}\n{way_out}") from error
    return model
