"""What a model was built with and no shape shows, such as its number of heads or its activation.

A config that is not known to be the model's own is judged by whether it builds a model with the same settings.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from pillion import clocks
from pillion.frameworks import registry
from pillion.models.stored import is_module
from pillion.state import masking

Settings = list[tuple[dict[str, str], list[str]]]
"""Values as text by attribute, and the paths of all the layers that have just those."""

FORM = [({str: str}, [str])]

_CLASS = "class"
_INCIDENTAL = re.compile(
    r"(^|_)(drop\w*|train(ing)?|deterministic|inference|running_average|checkpoint\w*|inplace|cached?|init(ialized)?"
    r"|lr|learning_rate|decay|momentum|warmup|batch_size|epochs?|seed|verbose|debug|log|device|rank|world_size|path|dir"
    r"|in_features|in_channels|num_features)(_|$)"
)
"""Of no effect on what a model computes in eval mode, or shown by a shape, which a lazy layer learns late."""


def of(model: Any) -> Settings:
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for path, layer in _layers(model):
        if values := tuple(_values(path, layer)):
            groups.setdefault(values, []).append(path)
    return [(dict(values), paths) for values, paths in groups.items()]


def without(settings: Settings, changed: Collection[str]) -> Settings:
    """What training has changed in one layer is state, and in the others of its group too."""
    return [
        ({name: text for name, text in values.items() if all(_at(path, name) not in changed for path in paths)}, paths)
        for values, paths in settings
    ]


def differences(saved: Settings, model: Any) -> list[str]:
    """Only of what both have: a class may gain and lose attributes."""
    old, new = _flat(saved), _flat(of(model))
    return [f"{name} ({new[name]}, trained with {old[name]})" for name in old if new.get(name, old[name]) != old[name]]


def _flat(settings: Settings) -> dict[str, str]:
    return {_at(path, name): text for values, paths in settings for path in paths for name, text in values.items()}


def _at(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _layers(model: Any) -> list[tuple[str, Any]]:
    if is_module(model):  # of a wrapper and what it wraps, the inner one comes last
        return list(dict(registry.extension("torch", "modules").named_modules(model)).items())
    return list(_jax_layers(model, "", set()))


def _jax_layers(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    is_layer = any(base.__name__ == "Module" for base in type(value).__mro__)
    if id(value) in seen or not (is_layer or isinstance(value, dict | list | tuple)):
        return
    seen.add(id(value))
    yield from [(path, value)] * is_layer
    members = vars(value) if is_layer else value
    for key, member in members.items() if isinstance(members, dict) else enumerate(members):
        yield from _jax_layers(member, _at(path, key), seen)


def _values(path: str, layer: Any) -> Iterator[tuple[str, str]]:
    if "drop" in path.rpartition(".")[2] or "Drop" in type(layer).__name__:
        return
    # A layer with weights may stand in for another, as SyncBatchNorm does.
    if path and is_module(layer) and not any(True for each in (layer.children(), layer.parameters()) for _ in each):
        yield _CLASS, type(layer).__name__.removeprefix("Sync").removeprefix("Lazy").rstrip("123d")
    for name, value in vars(layer).items():
        text = None if str(name).startswith("_") else _text(value)
        if text and not (_INCIDENTAL.search(name) or clocks.is_measured(name) or masking.names_a_secret(name)):
            yield name, text


def _text(value: Any) -> str | None:
    if value is None or type(value) in (bool, int, float):
        return repr(int(value) if type(value) is float and value.is_integer() else value)
    if type(value) is str:
        return repr(masking.mask_text(value[:100]))
    if type(value) in (tuple, list) and len(value) <= 8 and all(type(each) in (bool, int, float) for each in value):
        return repr(list(value))
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else None
