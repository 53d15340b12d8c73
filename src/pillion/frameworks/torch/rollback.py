"""What a rollback takes from a saved PyTorch object, and what stays as it is now."""

from dataclasses import replace
from typing import Any

from pillion.frameworks.base import SavedObject


def select(saved: SavedObject, live: SavedObject) -> SavedObject | None:
    """`live` is the object as it would be saved now. None where all of it goes on, as a scheduler does."""
    if saved.kind in ("torch.module", "torch.leaf"):
        return replace(saved, extras=saved.extras | _training_state(live.extras))
    if saved.kind == "torch.optimizer":
        if isinstance(live.state, dict) and "param_groups" in live.state:  # the learning rate is in these
            saved = replace(saved, state={**saved.state, "param_groups": live.state["param_groups"]})
        return saved
    return saved if saved.kind == "torch.scaler" else None  # a divergence drives its scale down


def _training_state(extras: dict[str, Any]) -> dict[str, Any]:
    """Modes go on. Gradients that were being accumulated came from the ruined weights, and are dropped."""
    return {key: extras[key] for key in ("evaluating", "frozen", "spent") if key in extras} | {"gradients": {}}
