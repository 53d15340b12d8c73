"""What a checkpoint keeps so that each tracked model can be built again: its own class, config and settings."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from pillion.errors import CorruptCheckpoint
from pillion.frameworks import registry
from pillion.frameworks.averaging import MovingAverage
from pillion.models import configs, settings
from pillion.models.stored import is_module
from pillion.state.adapters import adapter_for, type_name
from pillion.state.shares import OWN_PART
from pillion.store import forms, limits
from pillion.store.checkpoint import SavedCheckpoint

KEY = "blueprints"
"""In pillion's own part."""

Blueprint = dict[str, Any]

_PACKED = forms.Either(None, (dict, object))
_FORM = {
    "average_of?": str,
    "class?": str,
    "config?": _PACKED,
    "settings?": settings.FORM,
    "hugging_face?": {
        "prefix": str,
        "class": str,
        "config": _PACKED,
        "generation_config": _PACKED,
        "adapters": {str: _PACKED},
        "is_wrapped": bool,
        str: object,
    },
    str: object,
}


class Blueprints:
    """Describes the tracked models at each save. It owns what need not be worked out again."""

    def __init__(self) -> None:
        self._settings: dict[str, tuple[int, settings.Settings]] = {}
        self._packed: dict[tuple[str, ...], tuple[str, Any]] = {}

    def of(self, things: Mapping[str, Any]) -> dict[str, str]:
        found = {}
        for name, thing in things.items():
            # This runs the script's properties and its configs' methods, and no failure of theirs may cost a save.
            with contextlib.suppress(Exception):
                if blueprint := self._describe(name, thing):
                    found[name] = json.dumps(blueprint, allow_nan=False, separators=(",", ":"))
        return found

    def _describe(self, part: str, thing: Any) -> Blueprint | None:
        if isinstance(thing, MovingAverage):
            return {"average_of": thing.recipe.of}
        kind = type(thing)
        blueprint: Blueprint = {}
        if is_module(thing):
            wrappers = registry.extension("torch", "wrappers")
            thing = wrappers.own_model(thing)
            kind = wrappers.own_class(thing)
            inner = list(registry.extension("torch", "pretrained").outermost(thing, or_peft=True))
            if len(inner) == 1:
                blueprint["hugging_face"] = described = self._hugging_face(part, *inner[0])
                # One that transformers or PEFT has built is all in its configs.
                if not described["prefix"] and (described["is_wrapped"] or kind.__module__.startswith("transformers.")):
                    return blueprint | {"class": described["class"]}
        elif getattr(adapter_for(thing), "kind", None) not in ("jax.nnx", "jax.pytree") or not callable(thing):
            return None
        if self._settings.get(part, (None,))[0] != id(thing):
            self._settings[part] = id(thing), settings.of(thing)
        with contextlib.suppress(Exception):
            blueprint["config"] = self._pack(own_config(thing), part)
        return blueprint | {"class": type_name(kind), "settings": self._settings[part][1]}

    def _hugging_face(self, part: str, prefix: str, model: Any) -> dict[str, Any]:
        wrappers = registry.extension("torch", "wrappers")
        is_wrapped = registry.extension("torch", "pretrained").is_peft(model)
        base = wrappers.own_model(model.get_base_model()) if is_wrapped else model
        adapters = getattr(model, "peft_config", {})
        return {
            "prefix": prefix,
            "class": type_name(wrappers.own_class(base)),
            "config": self._pack(getattr(base, "config", None), part, "model"),
            "generation_config": self._pack(getattr(base, "generation_config", None), part, "generation"),
            "adapters": {name: self._pack(each.to_dict(), part, "adapter", name) for name, each in adapters.items()},
            "is_wrapped": is_wrapped,
        }

    def _pack(self, config: Any, *key: str) -> Any:
        """A script may change a config at any time. Most never do, and a thousand labels take a while to pack."""
        if config is None:
            return None
        config = configs.as_saved(config)
        if self._packed.get(key, (None,))[0] != (stamp := repr(config)):
            self._packed[key] = stamp, None  # one that is past the limits is not tried again
            with contextlib.suppress(Exception):
                self._packed[key] = stamp, configs.pack(config)
        return self._packed[key][1]


def own_config(model: Any) -> Any:
    has_hparams = is_module(model) and registry.extension("torch", "libraries.internals").has_hparams(model)
    found = (getattr(model, name, None) for name in ("config", "cfg", *["hparams"] * has_hparams))
    return next((each for each in found if configs.is_config(each) and each != {}), None)


def read(checkpoint: SavedCheckpoint, part: str) -> Blueprint:
    """Empty for what is not a model, and in a checkpoint of version 0.1."""
    try:
        text = checkpoint.part(OWN_PART)["structure"]["value"][KEY]["value"][part]
    except (LookupError, TypeError):
        return {}
    with contextlib.suppress(ValueError, TypeError):
        if forms.fits(blueprint := limits.parse_json(text), _FORM):
            return blueprint
    raise CorruptCheckpoint(f"{checkpoint.path} is malformed: so is its description of {part!r}. Use another.")


def model_of(checkpoint: SavedCheckpoint, part: str) -> str:
    """The part that says what these weights belong to: an average has no class."""
    blueprint = read(checkpoint, part)
    model = blueprint.get("average_of", "model" if part.startswith("ema") and not blueprint else part)
    return model if model in checkpoint.parts else part
