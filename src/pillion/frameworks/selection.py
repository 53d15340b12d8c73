"""Ways to track a share of an object."""

import contextlib
import types
from typing import Any

from pillion.errors import UsageError, listing


class Trainable:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.saved: set[str] = set()
        self.frozen: dict[str, tuple[Any, str]] = {}
        """Per frozen parameter, a cheap stamp that says when to look again, and a fingerprint of this rank's share."""
        self.fingerprints: dict[str, str] = {}
        """Of each frozen parameter as a whole."""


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
    """Some attributes of an object, or with no names all that can be saved. `state/attributes.py` saves them."""

    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self.owner = owner
        self.names = names
        """With `takes_all`, those that the last save took."""
        self.takes_all = not names
        self.approved: dict[str, Any] = {}
        """Models and the like, which need not be tried again at each save."""
        self.configs: dict[Any, str] = {}
        self.reported: set[str] = set()
        self.is_being_read = False


def attrs(obj: Any, /, *names: str) -> Attributes:
    """Track the named attributes of any object. They are restored on the object itself.

    With no names, it takes every attribute that can be saved, also a later one, and says which it leaves out.
    """
    if not all(isinstance(name, str) for name in names):
        raise UsageError('pillion.attrs takes an object and the names to track: pillion.attrs(agent, "epsilon").')
    if absent := [name for name in names if not hasattr(obj, name)]:
        raise UsageError(f"This {type(obj).__name__} has no attribute {listing(absent)}. Set it before pillion.attrs.")
    if not names and isinstance(obj, type):
        raise UsageError(f'pillion.attrs takes an instance, or a class and names: pillion.attrs({obj.__name__}, "a").')
    if not names and not (hasattr(obj, "__dict__") or declared_slots(type(obj))):
        raise UsageError(f"A {type(obj).__name__} has no attributes for pillion.attrs. Pass it to run.track as it is.")
    return Attributes(obj, names)


def attributes_of(owner: Any) -> dict[str, Any]:
    """What the object itself stores, in its `__dict__` and its `__slots__`. No property is run."""
    found = dict(getattr(owner, "__dict__", {}))
    for name, slot in declared_slots(type(owner)).items():
        with contextlib.suppress(AttributeError):  # it has not been assigned yet
            found[name] = slot.__get__(owner)
    return found


def declared_slots(kind: type) -> dict[str, Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return {name: each for name, each in members if isinstance(each, types.MemberDescriptorType)}
