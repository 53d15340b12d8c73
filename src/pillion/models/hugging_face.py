"""Writes a part of a checkpoint as the folder that `from_pretrained` loads: a transformers model, or PEFT adapters."""

import collections
import dataclasses
import functools
import importlib.util
import json
import math
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pillion.errors import StateMismatch, Unsupported, UsageError, listing, warn
from pillion.frameworks import registry
from pillion.frameworks.adapter import SavedArray
from pillion.models import adapters, configs, format
from pillion.models.stored import Stored, children
from pillion.state import masking, restore
from pillion.state.decode import reader_of
from pillion.store import dtypes, files, tensorfile

_BY_HAND = "Build the model, fill it with pillion.load_weights, and call its save_pretrained."


def write(target: Path, stored: Stored, model: dict[str, Any] | None, live: dict[str, str], frozen: list[str]) -> None:
    """`model` is from the blueprint. `live` has the dtypes that it trained in, and `frozen` what did not train.

    The folder appears whole or not at all.
    """
    if model is None:
        raise UsageError(
            f"{stored.label} is not known to be one model of transformers or PEFT, and version 0.1 did not record "
            f"that. Pick another with --part, or leave out --format hf. Or: {_BY_HAND}"
        )
    arrays = _arrays(stored, model["prefix"], live)
    left_out = [name.removeprefix(model["prefix"]) for name in stored.frozen]
    with files.explained("write", target):
        if os.path.lexists(target) and not (target.is_dir() and not os.listdir(target)):
            raise UsageError(f"{target} already exists, and its files would mix with the new ones. Name a new folder.")
        files.make_folder(target.parent)
        with tempfile.TemporaryDirectory(prefix=files.TEMPORARY, dir=target.parent) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            if model["adapters"]:
                frozen = [name.removeprefix(model["prefix"]) for name in frozen]
                _write_adapters(draft, arrays, model, {*frozen, *left_out}, left_out, stored.label)
            elif left_out:
                raise StateMismatch(f"{stored.label} holds only the parameters that trained. {_BY_HAND}")
            else:
                _write_model(draft, arrays, model, stored.label)
            for file in (each for each in draft.rglob("*") if each.is_file()):
                file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
                with file.open("rb") as opened:
                    files.sync(opened.fileno())
            files.sync_directory(draft)
            draft.rename(target.resolve())
        files.sync_directory(target.parent)


def _arrays(stored: Stored, prefix: str, live: dict[str, str]) -> dict[str, SavedArray]:
    """An average is kept in float32, and is rounded as `EMA.applied` rounds it."""
    state = children(stored.tree()) or {}
    if others := [name for name in state if not (str(name).startswith(prefix) and isinstance(state[name], SavedArray))]:
        raise StateMismatch(
            f"{stored.label} also holds {listing(others, 4)}, which from_pretrained would not load. Track the model "
            "of transformers as a part of its own, or leave out --format hf."
        )
    arrays = {}
    for name, array in state.items():
        dtype = live.get(name, array.spec.dtype)
        read_into = array.read_into if dtype == array.spec.dtype else reader_of(array.read)
        spec = dataclasses.replace(array.spec, dtype=dtype, traits={})
        arrays[name.removeprefix(prefix)] = dataclasses.replace(array, spec=spec, read_into=read_into)
    return arrays


def _write_model(folder: Path, arrays: dict[str, SavedArray], model: dict[str, Any], label: str) -> None:
    config = _unpacked(model["config"], label)
    sizes = collections.Counter[str]()
    for each in arrays.values():
        sizes[each.spec.dtype] += math.prod(each.spec.shape) * dtypes.is_inexact(each.spec.dtype)
    config |= {"architectures": [model["class"].rpartition(":")[2]], "dtype": max(sizes, key=sizes.__getitem__)}
    config.pop("_name_or_path", None)
    if not model["class"].startswith("transformers."):  # a class of the user's own reads its module's names
        _write_json(folder / "config.json", config)
        _write_tensors(folder / "model.safetensors", arrays)
    elif not (registry.installed("torch") and importlib.util.find_spec("transformers")):
        raise Unsupported("--format hf needs torch and transformers, which name a model's weights. Install them.")
    elif kind := (pretrained := registry.extension("torch", "pretrained")).stock_class(model["class"]):
        pretrained.save(kind, config, restore.build(arrays, "torch"), folder, label)
    else:
        raise Unsupported(f"The installed transformers has no {model['class']}. Install the version that trained it.")
    if model["generation_config"]:
        generation = _unpacked(model["generation_config"], label)
        _write_json(
            folder / "generation_config.json", {key: each for key, each in generation.items() if each is not None}
        )


def _write_adapters(
    folder: Path,
    arrays: dict[str, SavedArray],
    model: dict[str, Any],
    frozen: set[str],
    left_out: list[str],
    label: str,
) -> None:
    """Each file also gets what else has changed from the base: weights that were unfrozen, and buffers."""
    settings = {name: _unpacked(packed, label) for name, packed in model["adapters"].items()}
    for config in settings.values():
        adapters.require_supported(config, _BY_HAND)
    places = {name: adapters.locate(name, settings) for name in (*arrays, *left_out)}
    fixed = {each.identity for name, each in arrays.items() if _is_below(name, frozen)}  # a tied one has more names
    of_base = {name: name for name, each in arrays.items() if not places[name] and each.identity not in fixed}
    for adapter, config in settings.items():
        own = {place[1]: name for name, place in places.items() if place and place[0] == adapter}
        if absent := [name for name in own.values() if name not in arrays]:
            problem = f"{label} lacks {listing(absent, 3)} of the adapter {adapter!r}, which did not train."
            if len(settings) == 1 or len(absent) < len(own):
                raise StateMismatch(f"{problem} {_BY_HAND}")
            warn(f"{problem} That adapter is left out.")
            continue
        # PEFT's own layout, but for an only adapter, which from_pretrained then finds whatever its name.
        home = folder if adapter == "default" or len(settings) == 1 else folder / adapter
        if home != folder and (home.parent != folder or adapter == ".."):
            raise UsageError(f"The adapter {adapter!r} has a name that no folder can have. {_BY_HAND}")
        home.mkdir(exist_ok=True)
        prefix = "" if model["is_wrapped"] else adapters.WRAPPED
        _write_tensors(home / adapters.WEIGHTS, {prefix + key: arrays[name] for key, name in (of_base | own).items()})
        library, _, kind = model["class"].partition(":")
        auto = None if config.get("task_type") else {"base_model_class": kind, "parent_library": library}
        _write_json(home / adapters.CONFIG, config | {"inference_mode": True, "auto_mapping": auto})


def _is_below(name: str, parameters: Collection[str]) -> bool:
    """A quantised weight has its scales under its own name."""
    return any(name[:end] in parameters for end in range(len(name) + 1) if name[end : end + 1] in (".", ""))


def _unpacked(packed: Any, label: str) -> dict[str, Any]:
    config = packed and configs.unpack(*packed)
    if not isinstance(config, dict):
        raise StateMismatch(f"The config of {label} could not be saved with it. {_BY_HAND}")
    if f'"{masking.MASK}"' in json.dumps(packed[0]):
        warn(f"The config of {label} had values that looked like secrets. They are now {masking.MASK!r}.")
    return config


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_tensors(path: Path, arrays: dict[str, SavedArray]) -> None:
    """A tied weight is written under each of its names, since the config may not say that it is tied."""
    entries = [
        tensorfile.Tensor(name, each.spec.dtype, each.spec.shape, functools.partial(format.content, each))
        for name, each in arrays.items()
    ]
    tensorfile.write(path, entries, {"format": "pt"})
