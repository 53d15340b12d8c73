"""Registered pytrees, which are rebuilt, and Flax NNX objects, which are restored in place."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import jax

from pillion.errors import StateMismatch, listing
from pillion.frameworks.adapter import Adapter, Context, Planner, SavedObject, Thunk, dotted
from pillion.frameworks.versions import require_supported

_MODE_FLAGS = ("deterministic", "use_running_average")


class PytreeAdapter(Adapter):
    """Static fields are not state: they come from the live object."""

    kind = "jax.pytree"
    in_place = False

    def accepts(self, value: Any) -> bool:
        return not jax.tree_util.all_leaves([value])

    def state(self, value: Any, context: Context) -> Any:
        return children_of(value)[0]

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        if self.accepts(live) and type(live).__qualname__ == saved.type.rpartition(":")[2]:
            return self._plan_like(saved, live, planner, planner.plan)
        for example in planner.examples(saved):  # such as `s.best = s.model`, where `best` began as None
            with contextlib.suppress(StateMismatch):
                return self._plan_like(saved, example, planner, planner.plan_anew)
        raise planner.mismatch(f"was saved as a {saved.type}, and nothing tracked is a pattern for one")

    def _plan_like(self, saved: SavedObject, live: Any, planner: Planner, plan: Callable[..., Thunk]) -> Thunk:
        children, structure = children_of(live)
        if children.keys() != saved.state.keys():
            raise planner.mismatch(f"has the fields {listing(children)}, and was saved with {listing(saved.state)}")
        restored = [plan(saved.state[key], child, key) for key, child in children.items()]

        def restore() -> Any:
            values = [child() for child in restored]
            try:
                return structure.unflatten(values)
            except (TypeError, ValueError) as error:
                raise planner.mismatch(f"cannot be built from its saved fields ({error})") from error

        return restore


def children_of(node: Any) -> tuple[dict[Any, Any], Any]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    named = {key_name(path[0]): child for path, child in pairs}
    return named if len(named) == len(pairs) else dict(enumerate(child for _, child in pairs)), structure


def key_name(key: Any) -> Any:
    name = next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), key)
    return name if isinstance(name, str | int) else str(name)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_nnx(value: Any, kind: str) -> bool:
    if found := bool(_nnx()) and isinstance(value, getattr(_nnx(), kind)):
        require_supported(sys.modules["flax"])
    return found


def raw_value(variable: Any) -> Any:
    """Without its hooks. Flax 0.12 has turned the attribute into methods."""
    return variable.get_raw_value() if hasattr(type(variable), "get_raw_value") else variable.raw_value


def _set_raw_value(variable: Any, value: Any) -> None:
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


class NnxAdapter(Adapter):
    kind = "jax.nnx"

    def accepts(self, value: Any) -> bool:
        return _is_nnx(value, "Pytree" if hasattr(_nnx(), "Pytree") else "Object")

    def state(self, value: Any, context: Context) -> Any:
        return _nnx().to_pure_dict(_nnx().state(value))

    def with_extras(self, value: Any, context: Context) -> tuple[Any, Any]:
        modes = {name: getattr(node, flag) for name, (node, flag) in mode_flags(value).items()}
        return self.state(value, context), modes

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        nnx = _nnx()
        state = nnx.state(live)
        before, wanted = _flat(nnx.to_pure_dict(state)), _flat(saved.state)
        if differing := before.keys() ^ wanted.keys():  # `nnx.update` would accept anything
            raise planner.mismatch(f"has other variables than were saved ({listing(sorted(map(dotted, differing)))})")
        values = planner.plan(saved.state, nnx.to_pure_dict(state))

        def restore() -> Any:
            nnx.replace_by_pure_dict(state, values())
            nnx.update(live, state)
            for name, (node, flag) in mode_flags(live).items():
                setattr(node, flag, (saved.extras or {}).get(name, getattr(node, flag)))
            return live

        return restore


class NnxVariableAdapter(Adapter):
    kind = "jax.variable"

    def accepts(self, value: Any) -> bool:
        return _is_nnx(value, "Variable")

    def state(self, value: Any, context: Context) -> Any:
        return raw_value(value)

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        value = planner.plan(saved.state, raw_value(live))
        if planner.anew:
            live = live.copy()

        def restore() -> Any:
            _set_raw_value(live, value())
            return live

        return restore


def _flat(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    if not isinstance(tree, dict):
        return {path: tree}
    return {inner: leaf for key, child in tree.items() for inner, leaf in _flat(child, (*path, key)).items()}


def mode_flags(root: Any) -> dict[str, tuple[Any, str]]:
    """What `train()` and `eval()` set. `nnx.state` leaves it out."""
    return {
        dotted((*path, flag)): (node, flag)
        for path, node in _nnx().iter_graph(root)
        if isinstance(node, _nnx().Module)
        for flag in _MODE_FLAGS
        if isinstance(getattr(node, flag, None), bool)
    }
