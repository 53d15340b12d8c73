"""Builds the model of a bundle. Nobody has said that its config is what the constructor took, so that is checked."""

import contextlib
from typing import Any

from pillion.errors import StateMismatch, listing, warn
from pillion.models import blueprints, classes, configs, settings
from pillion.state.config import changes


def from_bundle(kind: type, config: Any, description: dict[str, Any], label: str) -> Any:
    """`config` is the model's own if the description has a `run_config` beside it, and else the run's."""
    is_own = "run_config" in description
    is_saved_class = kind.__qualname__ == (description.get("class") or {"name": ""})["name"].rpartition(":")[2]
    trained = description.get("settings", []) if is_saved_class else []  # a subclass is free to differ
    expected = [] if is_own and classes.takes_only_a_config(kind) else trained
    if _is_pretrained(kind):
        if not is_own and _whole_config(config) is None:
            warn(
                f"{label} has the config of its run and not that of its {kind.__name__}, whose defaults stand in for "
                "the rest. If the script set others, this is another architecture: build the model as the script did, "
                "and use pillion.load_weights."
            )
        return _checked(unchecked(kind, config), expected, label)
    try:
        return _checked(unchecked(kind, config), expected, label)
    except Exception:  # what a model keeps as its config need not be what its constructor takes
        with contextlib.suppress(Exception):
            model = unchecked(kind, description["run_config"])
            if not changes(configs.pack(blueprints.own_config(model))[0], description["config"]):
                return _checked(model, trained, label)
        raise


def unchecked(kind: type, config: Any) -> Any:
    """From a config that may hold more than the model's."""
    if _is_pretrained(kind) and (whole := _whole_config(config)) is not None:
        return classes.construct(kind, whole, of_a_run=False)
    return classes.construct(kind, config, of_a_run=True)


def _is_pretrained(kind: type) -> bool:
    return hasattr(getattr(kind, "config_class", None), "model_type")


def _whole_config(config: Any) -> dict[str, Any] | None:
    """What a config of transformers has made of itself, at the top or as the group `model`."""
    groups = (config, config.get("model")) if isinstance(config, dict) else ()
    return next((each for each in groups if isinstance(each, dict) and "transformers_version" in each), None)


def _checked(model: Any, trained: settings.Settings, label: str) -> Any:
    if differences := trained and settings.differences(trained, model):
        raise StateMismatch(
            f"The config in {label} builds another {type(model).__name__} than the one that was trained: "
            f"{listing(differences, 4)}. Build the model as the script did, and use pillion.load_weights. A class "
            "that keeps all its arguments in self.config is built from those."
        )
    return model
