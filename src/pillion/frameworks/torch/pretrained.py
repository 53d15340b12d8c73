"""Models of transformers, whose files may name and arrange the weights otherwise than their modules do."""

import copy
import functools
import importlib
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pillion.errors import StateMismatch, listing, warn
from pillion.frameworks.adapter import ArraySpec, SavedArray
from pillion.frameworks.torch import tensors, wrappers
from pillion.frameworks.torch.libraries import internals as libraries


def is_pretrained(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_peft(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def outermost(module: nn.Module, prefix: str = "", *, or_peft: bool = False) -> Iterator[tuple[str, Any]]:
    """The models of transformers in a module, each after the prefix of its names."""
    if "transformers.modeling_utils" not in sys.modules:
        return
    module = wrappers.own_model(module)
    if is_pretrained(module) or (or_peft and is_peft(module)):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from outermost(child, f"{prefix}{name}.", or_peft=or_peft)


def is_obsolete(model: Any, name: str) -> bool:
    """Whether the name is that of a buffer which older releases saved, and which the model now makes itself."""
    return bool(re.search(r"(^|\.)(position_ids|rotary_emb\.inv_freq)$", name)) and any(
        each.endswith(name.rpartition(".")[2]) for each, _ in model.named_buffers()
    )


def with_module_names(
    model: Any, saved: Mapping[str, Any], wanted: Collection[str], *, is_their_file: bool
) -> tuple[dict[str, Any], list[str]]:
    """What `from_pretrained` would put where. Also returns the names of a head that `model` is the base of.

    Some conversions keep a name and rearrange its values. Those apply only to a file that transformers wrote.
    """
    found = {name: value for name, value in saved.items() if name in wanted and not is_their_file}
    if len(found) == len(saved):
        return found, []
    base, conversions = f"{model.base_model_prefix}.", libraries.WeightConversions(model)
    groups: dict[str, list[tuple[str, str]]] = {}
    left, has_head = [], False
    for name in sorted(saved.keys() - found.keys(), key=lambda each: (each not in wanted, _by_number(each))):
        for renamed, pattern in (conversions.rename(name), (name, None)):
            places = (each for each in (renamed, renamed.removeprefix(base), base + renamed) if each in wanted)
            if (place := next(places, None)) and place not in found:
                has_head |= len(place) < len(renamed)
                if pattern is None:
                    found[place] = saved[name]
                else:
                    groups.setdefault(place, []).append((name, pattern))
                break
        else:
            left.append(name)
    for place, sources in groups.items():
        try:
            found |= _converted(conversions, place, sorted(sources, key=lambda each: _by_number(each[0])), saved)
        except Exception as error:  # as from experts of unequal shapes; transformers wraps no error here
            raise StateMismatch(
                f"transformers cannot make {place} out of the saved {listing((name for name, _ in sources), 3)} "
                f"({error}). Check that the file is whole, and was saved from this architecture."
            ) from error
    found |= {f"{name} (again)" if name in found else name: saved[name] for name in left}
    return found, [name for name in left if has_head and not name.startswith(base)]


def _by_number(name: str) -> list[str]:
    """Sorts expert 2 before expert 10."""
    return [each.zfill(20) if each.isdigit() else each for each in re.split(r"(\d+)", name)]


def _converted(
    conversions: libraries.WeightConversions, place: str, sources: list[tuple[str, str]], saved: Mapping[str, Any]
) -> dict[str, SavedArray]:
    """The shapes come from a pass on the meta device, so that the values of only one layer are in memory at a time."""

    def hollow(spec: ArraySpec) -> torch.Tensor:
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")

    def compute(result: str) -> torch.Tensor:
        return conversions.convert(place, [(*each, tensors.build(saved[each[0]])) for each in sources])[result]

    shapes = conversions.convert(place, [(*each, hollow(saved[each[0]].spec)) for each in sources])
    return {name: tensors.as_saved(like, functools.partial(compute, name)) for name, like in shapes.items()}


def stock_class(name: str) -> Any:
    """The model class of that `module:name`, if it is one that transformers itself has."""
    home, _, short = name.partition(":")
    found = home.startswith("transformers.") and getattr(importlib.import_module("transformers"), short, None)
    return found if isinstance(found, type) and hasattr(found, "config_class") else None


def save(kind: Any, config: dict[str, Any], state: dict[str, torch.Tensor], folder: Path, label: str) -> None:
    """By the class's own `save_pretrained`, so that the files have the names that other programs expect."""
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(copy.deepcopy(config)))
    places = model.state_dict(keep_vars=True)
    if unfit := [name for name in state if name not in places or places[name].shape != state[name].shape]:
        raise StateMismatch(
            f"{label} has {listing(unfit, 4)}, for which a {kind.__name__} of its config has no place, so "
            "from_pretrained would build another model. Keep model.config in step with what the script changes, or "
            "bundle without --format hf."
        )
    if absent := [name for name in places if name not in state]:
        warn(f"{label} has no {listing(absent, 4)}, which {kind.__name__}.from_pretrained will fill at random.")
    owners: dict[int, torch.Tensor] = {}
    for name, value in state.items():  # transformers refuses a tie that the config does not declare
        state[name] = value if owners.setdefault(id(value), places[name]) is places[name] else value.clone()
    try:
        model.to(getattr(torch, config["dtype"])).save_pretrained(folder, state_dict=state)
    except (ValueError, RuntimeError) as error:
        raise StateMismatch(f"transformers refuses to save {label}: {error} Bundle without --format hf.") from error
