"""Ways to track a share of an object."""

from typing import Any

from pillion.errors import UsageError, listing
from pillion.frameworks.base import Adapter, Context, Planner, SavedObject, Thunk


class Trainable:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.saved: set[str] = set()
        self.frozen: dict[str, tuple[Any, str]] = {}
        """Per frozen parameter, a cheap stamp that says when to look again, and its fingerprint."""


def trainable(model: Any) -> Trainable:
    """Track only the parameters of a PyTorch module that train, and its buffers.

    The frozen rest is not saved: the script loads it again, and a resume checks it by fingerprint.
    """
    if not hasattr(model, "named_parameters"):
        raise UsageError(
            f"pillion.trainable takes a PyTorch module, not a {type(model).__name__}. "
            "In JAX, track the tree of trained parameters alone."
        )
    return Trainable(model)


class Attributes:
    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self.owner = owner
        self.names = names


def attrs(obj: Any, /, *names: str) -> Attributes:
    """Track the named attributes of any object. They are restored on the object itself."""
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError('pillion.attrs takes an object and the names to track: pillion.attrs(agent, "epsilon").')
    if absent := [name for name in names if not hasattr(obj, name)]:
        raise UsageError(f"This {type(obj).__name__} has no attribute {listing(absent)}. Set it before pillion.attrs.")
    return Attributes(obj, names)


class AttributesAdapter(Adapter):
    kind = "attributes"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Attributes)

    def state(self, value: Attributes, context: Context) -> Any:
        return {name: getattr(value.owner, name) for name in value.names}

    def plan(self, saved: SavedObject, live: Attributes, planner: Planner) -> Thunk:
        if saved.state.keys() != set(live.names):
            raise planner.mismatch(f"was saved with the attributes {listing(saved.state)}, not {listing(live.names)}")
        values = {name: planner.plan(item, getattr(live.owner, name), name) for name, item in saved.state.items()}

        def restore() -> Attributes:
            for name, value in values.items():
                if (restored := value()) is not getattr(live.owner, name):
                    setattr(live.owner, name, restored)
            return live

        return restore
