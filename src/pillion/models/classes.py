"""Describes a model's class, finds it again among those that the script has registered, and calls it."""

import contextlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pillion.errors import NotFound, StateMismatch, UsageError, listing, warn
from pillion.frameworks import registry, signatures
from pillion.models import configs
from pillion.state import masking
from pillion.state.adapters import type_name

HOOK = "adapt_saved"

C = TypeVar("C", bound=type)

_REGISTERED: dict[str, type] = {}
_SEEDS = ("key", "rngs")


def register(cls: C) -> C:
    """Let `load_model` build this class for the files that were saved from it."""
    if not isinstance(cls, type):
        raise UsageError("Write @pillion.register, without arguments, above a model's class.")
    _REGISTERED[type_name(cls)] = cls
    return cls


def describe(kind: type) -> dict[str, Any]:
    source = None
    with contextlib.suppress(OSError, TypeError, SyntaxError):  # as of a class typed at the prompt
        source = masking.mask_text(inspect.getsource(kind))
    return {
        "name": type_name(kind),
        "doc": kind.__doc__ and inspect.cleandoc(kind.__doc__),
        "source": source,
        "bases": [type_name(base) for base in kind.__mro__[1:-1]],
    }


def find(saved: str | None, given: type | None, path: Path) -> type:
    """A class keeps its name when its module moves, as from `__main__` into a package."""
    name = saved and saved.rpartition(":")[2]
    if given is not None:
        if not isinstance(given, type):
            raise UsageError(
                f"cls must be a class, not a {type(given).__name__}. To fill a model that exists, use load_weights."
            )
        if name and not hasattr(given, HOOK) and name not in (base.__qualname__ for base in given.__mro__):
            raise StateMismatch(
                f"{path} holds a {name}, not a {given.__qualname__}. To take its weights all the same, use "
                f"pillion.load_weights, or give {given.__qualname__} the class method {HOOK}."
            )
        return given
    if saved in _REGISTERED:
        return _REGISTERED[saved]
    namesakes = [kind for kind in _REGISTERED.values() if kind.__qualname__ == name]
    if len(namesakes) != 1:
        raise NotFound(
            f"{path} holds a {saved or 'module'}, which is not registered (registered: {listing(_REGISTERED)}). "
            "Pass the class, as in load_model(path, cls), or mark it with @pillion.register. pillion imports nothing "
            "that a file names."
        )
    return namesakes[0]


def construct(kind: Any, config: Any, *, of_a_run: bool) -> Any:
    """`kind(config)`. Raises `Unfit`. A run's config holds more than the model's, which is then picked out of it."""
    parameters = dict(signatures.of(kind.__init__).parameters)
    parameters.pop(next(iter(parameters)))
    hints = configs.annotations(kind.__init__)
    seeds = {name: registry.extension("jax", "models").seed(name) for name in _SEEDS if _needs(parameters.get(name))}
    named = [
        name
        for name, each in parameters.items()
        if name not in seeds and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    arguments: dict[str, Any] = {}
    if config is not None and named:
        first = hints.get(named[0]) or getattr(kind, "config_class", None)
        if isinstance(config, dict) and _takes_keywords(named, first, config):
            config = _share(config, set(named)) if of_a_run else config
            arguments = {
                name: configs.rebuild(hints.get(name), item, f"config.{name}") for name, item in config.items()
            }
        elif first is None or first is Any or isinstance(first, str):
            if isinstance(first, str):
                warn(f"{first} is not defined at the top of its module, so {kind.__name__} gets its config as a dict.")
            arguments = {named[0]: configs.Untyped(config) if type(config) is dict else config}
        else:
            config = _share(config, configs.field_names(first)) if of_a_run else config
            arguments = {named[0]: configs.rebuild(first, config)}
    elif isinstance(config, dict) and config and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return kind(**config, **seeds)  # it passes them on, as `nn.LSTM` does
    given = arguments | seeds
    if absent := [name for name in named if name not in given and _needs(parameters[name])]:
        raise configs.Unfit(f"its constructor needs {listing(absent)}, which was not passed to save_model as `config`")
    if unknown := [name for name in given if name not in parameters]:
        raise configs.Unfit(f"its constructor takes no {listing(unknown)}")
    positional = [given.pop(name) for name in list(given) if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY]
    return kind(*positional, **given)


def takes_only_a_config(kind: Any) -> bool:
    """Whether all that the constructor is told is in one argument, so that no default can stand in for a setting."""
    return [name for name in signatures.of(kind.__init__).parameters if name not in _SEEDS][1:] in (["config"], ["cfg"])


def _needs(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and parameter.default is parameter.empty


def _takes_keywords(names: list[str], first: Any, config: Mapping[str, Any]) -> bool:
    """Whether the constructor takes the config's entries one by one, as `nn.Linear` does."""
    inner = config.get("model")
    keys = {*config, *(inner if isinstance(inner, dict) else ())}
    return configs.field_names(first) is None and names[0] in keys and names[0] not in ("config", "cfg")


def _share(config: Any, fields: set[str] | None) -> Any:
    if fields is None or not isinstance(config, dict):
        return config
    candidates = [config, *(each for each in [config.get("model")] if isinstance(each, dict))]
    chosen = max(reversed(candidates), key=lambda each: len(fields & each.keys()))
    return {name: item for name, item in chosen.items() if name in fields}
