"""From the names in a source to those of the target: the user's `rename`, wrappers, transformers and PEFT."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from pillion.errors import StateMismatch, UsageError, listing, warn
from pillion.frameworks import registry
from pillion.models import adapters
from pillion.models.stored import Stored
from pillion.state.config import to_plain

T = TypeVar("T")

Rename = Mapping[str, str | None] | Callable[[str], str | None]


def renamed(saved: Mapping[str, T], rename: Rename) -> dict[str, T]:
    if not (isinstance(rename, Mapping) or callable(rename)):
        raise UsageError(f'rename takes prefixes, as in {{"old.": "new."}}, or a function of a name, not {rename!r}.')
    origins: dict[str, str] = {}
    for name in saved:
        new = _with_other_prefix(name, rename) if isinstance(rename, Mapping) else rename(name)
        if not isinstance(new, str | None):
            raise UsageError(f"rename turns {name!r} into {new!r}. Return a name, or None to leave the weight out.")
        if new is not None and origins.setdefault(new, name) != name:
            raise UsageError(f"rename turns both {origins[new]!r} and {name!r} into {new!r}. Map one of them to None.")
    return {new: saved[name] for new, name in origins.items()}


def _with_other_prefix(name: str, prefixes: Mapping[str, str | None]) -> str | None:
    """The longest prefix counts, and "layer1" is none of "layer10"."""
    if not all(isinstance(old, str) and isinstance(new, str | None) for old, new in prefixes.items()):
        raise UsageError(f"rename maps each prefix to another or to None, and {dict(prefixes)!r} does not.")
    for old in sorted(prefixes, key=len, reverse=True):
        rest = name[len(old) :]
        if name.startswith(old) and not (old[-1:].isalnum() and rest[:1] not in ("", ".")):
            new = prefixes[old]
            return None if new is None else (new + rest).removeprefix(".")
    return name


def without_wrappers(saved: dict[str, T], wanted: Collection[str]) -> dict[str, T]:
    """Other tools save the names that DDP and `torch.compile` give."""

    def plain(name: str) -> str:
        inner = name.replace("_orig_mod.", "")
        return next((each for each in (name, inner, inner.removeprefix("module.")) if each in wanted), name)

    found = {plain(name): value for name, value in saved.items()}
    return found if len(found) == len(saved) else saved


def adapter_places(module: Any, names: Collection[str], stored: Stored) -> dict[str, str]:
    """The entries of the module's active adapter, by their names in an adapter's file."""
    if not (live := getattr(module, "peft_config", None)):
        raise StateMismatch(
            f"{stored.label} holds a PEFT adapter, and this {type(module).__name__} has none. Add one with "
            "peft.get_peft_model first, or use peft.PeftModel.from_pretrained."
        )
    is_wrapped = registry.extension("torch", "pretrained").is_peft(module)
    active = module.active_adapters if is_wrapped else getattr(module, "active_adapters", live.keys)()
    if len(active) != 1:
        raise UsageError(f"The model has the active adapters {listing(active)}. Choose one with set_adapter first.")
    configs = {name: to_plain(live[name].to_dict()) for name in active}
    (config,) = configs.values()
    adapters.require_supported(config, "Use the model's own load_adapter.")
    if others := adapters.other_scales(stored.adapter or {}, config):
        warn(f"The adapter in {stored.label} was trained with other settings: {listing(others)}. Use its config.")
    located = {name: found[1] for name in names if (found := adapters.locate(name, configs))}
    return {adapters.WRAPPED * (not is_wrapped) + saved: name for name, saved in located.items()}


def with_module_names(
    saved: dict[str, Any], models: Mapping[str, Any], wanted: Collection[str], *, is_their_file: bool
) -> tuple[dict[str, Any], list[str]]:
    """For the models of transformers in a module, by prefix. Also returns the names of heads that they lack."""
    heads = []
    for prefix, model in models.items():
        own, spare = registry.extension("torch", "pretrained").with_module_names(
            model,
            {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)},
            {name.removeprefix(prefix) for name in wanted if name.startswith(prefix)},
            is_their_file=is_their_file,
        )
        saved = {name: value for name, value in saved.items() if not name.startswith(prefix)}
        saved |= {prefix + name: value for name, value in own.items()}
        heads += [prefix + name for name in spare]
    return saved, heads
