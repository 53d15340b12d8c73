"""What each kind of saved object and array holds, so that no adapter or framework meets anything else."""

from collections import deque
from typing import Any, Literal

from pillion.frameworks.adapter import ArraySpec, SavedArray, SavedObject
from pillion.store import dtypes
from pillion.store.forms import Either, Malformed, require

Share = Literal["whole", "values", "epoch start"]
"""Of an object: all that a resume needs, its state alone, or what an epoch's head may depend on."""

_NAMED: dict[Any, Any] = {str: object}
_TENSOR = Either(SavedArray, SavedObject)
_TRAINING = {"frozen": [str], "gradients": {str: _TENSOR}, "spent": [str], **_NAMED}
_SPARSE = {"size": [int], "values": SavedArray}

_ATTRIBUTES = {str: (Either("in place", "refilled", "assigned", "generator"), object)}
_OPTIMIZER = {"state": dict, "param_groups": [{"params": [str], object: object}]}
_BY_NAME = {"shapes": {str: str}, "parameters": {str: _TENSOR}}

_STATES: dict[str, Any] = {
    **dict.fromkeys(("namedtuple", "dataclass", "attributes", "torch.module", "torch.loader"), _NAMED),
    **dict.fromkeys(("enum", "path", "torch.constant"), str),
    **dict.fromkeys(("namespace", "jax.pytree", "jax.nnx"), dict),
    "torch.leaf": _TENSOR,
    "torch.sparse": Either(
        {**_SPARSE, "indices": SavedArray, "coalesced": bool}, {**_SPARSE, "rows": SavedArray, "columns": SavedArray}
    ),
}
_EXTRAS: dict[str, Any] = {
    "jax.nnx": Either(None, {str: bool}),
    "torch.leaf": {"parameter": bool, "trained?": _TENSOR, **_TRAINING},
    "torch.module": {
        "evaluating": [str],
        "buffers": {str: _TENSOR},
        "fingerprints": {str: str},
        "lazy": [str],
        "class": str,
        "attributes?": {str: _ATTRIBUTES},
        "withheld?": {str: object},
        "reset?": {str: [str]},
        "trained?": {str: _TENSOR},
        **_TRAINING,
    },
    "torch.optimizer": Either(
        None,
        {
            "own_format?": bool,
            "inner?": {str: SavedObject},
            "written?": [str],
            "attributes?": _ATTRIBUTES,
            "tables?": {str: {str: object}},
            "reset?": [str],
            **_NAMED,
        },
    ),
}

_MESH = {"axes": [(object, int, str)], "devices": Either(None, [int]), **_NAMED}
_TRAITS = {
    "scalar?": bool,
    "order?": str,
    "device?": str,
    "dim_order?": [int],
    "mesh?": int,
    "partial?": [Either(None, "sum", "avg", "min", "max", "product")],
    "key_impl?": str,
    "weak_type?": bool,
    "sharding?": {"device?": int, "mesh?": _MESH, "spec?": list, "memory?": Either(None, str), **_NAMED},
    **_NAMED,
}


def check_object(saved: SavedObject, share: Share) -> None:
    form = _STATES.get(saved.kind, object)
    if saved.kind == "torch.optimizer":
        form = [dict] if share == "epoch start" else _optimizer_form(saved.extras)
    elif saved.kind in ("torch.leaf", "torch.sparse") and share == "values":
        form = object  # a capture has None for a tensor that cannot be stored
    require(saved.state, form, saved.kind)
    if share != "values":
        require(saved.extras, _EXTRAS.get(saved.kind, object), saved.kind, "extras")


def _optimizer_form(extras: Any) -> Any:
    """One in a format of its own has any state. If it is a wrapper, its extras have the state by name as well."""
    if not isinstance(extras, dict) or (extras.get("own_format") and extras.keys().isdisjoint(("named", "shapes"))):
        return object
    named = {"named" if extras.get("own_format") else "named?": _OPTIMIZER}
    require(extras, {**_BY_NAME, **named, **_NAMED}, "torch.optimizer", "extras")
    return object if extras.get("own_format") else _OPTIMIZER


def check_array(spec: ArraySpec, sound_traits: deque[dict[str, Any]]) -> None:
    """Most arrays of a part share a few traits, so those that have passed are kept in `sound_traits`."""
    if not dtypes.is_shape(spec.shape):
        raise Malformed("is one that no array can have", "shape")
    if spec.traits != {}:
        if spec.traits not in sound_traits:
            require(spec.traits, _TRAITS, "traits")
            sound_traits.appendleft(spec.traits)
        if sorted(spec.traits.get("dim_order", dimensions := list(range(len(spec.shape))))) != dimensions:
            raise Malformed("does not fit the shape", "traits", "dim_order")
