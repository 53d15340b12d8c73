"""Captures from JAX: callbacks out of traced code, and the outputs of Flax and Equinox submodules."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.extend

from pillion.errors import warn
from pillion.frameworks.adapter import dotted
from pillion.frameworks.jax import arrays
from pillion.frameworks.jax.trees import children_of

Offer = Callable[[str, Any], None]

_LAST_TRACE: dict[str, Any] = {}
_NUMBERS: dict[Hashable, int] = {}
_CACHE_KEY = jax.make_user_context(default_value=None) if hasattr(jax, "make_user_context") else None
_HOME_OF_TRACE_STATE: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
_current_trace = functools.partial(_HOME_OF_TRACE_STATE.get_opaque_trace_state, None)
with jax.core.eval_context():
    _NOT_TRACING = _current_trace()


def reaching_compiled_code(key: Hashable) -> contextlib.AbstractContextManager[Any]:
    """`jit` traces again under each key, so a function has callbacks only in the versions that capture."""
    if _CACHE_KEY is None:  # before JAX 0.8, a label on the operations has that effect
        from jax.experimental.xla_metadata import set_xla_metadata

        return set_xla_metadata(pillion_capture=_NUMBERS.setdefault(key, len(_NUMBERS)))
    return _CACHE_KEY(key)


def wait() -> None:
    jax.effects_barrier()


def when_computed(name: str, value: Any, record: Callable[[Any], None]) -> None:
    if (trace := _current_trace()) == _NOT_TRACING:
        wait()  # for what earlier calls of jitted functions have yet to record
        record(value)
        return
    leaves, structure = jax.tree.flatten(value)
    traced = {index: arrays.raw(leaf) for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    static = [None if index in traced else leaf for index, leaf in enumerate(leaves)]

    def deliver(computed: dict[int, Any]) -> None:
        record(jax.tree.unflatten(structure, [computed.get(index, leaf) for index, leaf in enumerate(static)]))

    # JAX refuses ordered callbacks in a computation on several devices, and a trace does not know where it will run.
    ordered = jax.device_count() == 1
    if not ordered and _LAST_TRACE.get(name) == trace:
        warn(
            f"{name!r} is captured more than once in one jitted function. In a process with several devices, those "
            "values arrive in any order. Give each call its own name, as with pillion.scope(f'layer{number}')."
        )
    _LAST_TRACE[name] = trace
    jax.debug.callback(deliver, traced, ordered=ordered)


def is_model(value: Any) -> bool:
    return any(_is_module(value, library) for library in ("flax.nnx", "flax.linen", "equinox"))


def is_compiled(value: Any) -> bool:
    return False


def source(model: Any) -> type:
    """Under `jit` a model is rebuilt, so its class is all that it has in common with the script's."""
    return type(model)


def _is_module(value: Any, library: str) -> bool:
    return library in sys.modules and isinstance(value, sys.modules[library].Module)


def watching(model: Any, offer: Offer) -> contextlib.AbstractContextManager[Any]:
    if not _is_module(model, "flax.linen"):
        return _Watcher(model, offer).patched()

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        if context.method_name == "__call__" and context.module.scope is not None and context.module.path:
            offer(dotted(context.module.path), output)
        return output

    return sys.modules["flax.linen"].intercept_methods(intercept)


class _Watcher(threading.local):
    """NNX and Equinox have no hooks, so `__call__` is wrapped on the model's classes while the block is open."""

    def __init__(self, model: Any, offer: Offer) -> None:
        self._model, self._offer = model, offer
        self._names = {id(module): name for name, module in _submodules(model)}
        self._running: set[int] = set()

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        kinds = {type(module) for _, module in _submodules(self._model) if callable(module)}
        calls = {kind: inspect.getattr_static(kind, "__call__") for kind in kinds}
        with contextlib.ExitStack() as stack:
            for kind, call in calls.items():
                if "__call__" in vars(kind):
                    stack.callback(type.__setattr__, kind, "__call__", call)
                else:
                    stack.callback(type.__delattr__, kind, "__call__")
                type.__setattr__(kind, "__call__", self._wrapped(call))
            yield

    def _wrapped(self, call: Any) -> Callable[..., Any]:
        @functools.wraps(call)
        def watched(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if id(module) in self._running:  # through `super()`
                return call.__get__(module, type(module))(*args, **kwargs)
            names = self._names
            if id(module) not in names and type(module) is type(self._model):  # the model, as `jit` has rebuilt it
                self._names = {id(each): name for name, each in _submodules(module)}
            self._running.add(id(module))
            try:
                output = call.__get__(module, type(module))(*args, **kwargs)
            finally:
                self._running.discard(id(module))
                self._names = names
            if name := names.get(id(module)):
                self._offer(name, output)
            return output

        return watched


def _submodules(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    if _is_module(node, "flax.nnx"):
        found = sys.modules["flax.nnx"].iter_graph(node)
        yield from ((dotted((*path, *inner)), each) for inner, each in found if _is_module(each, "flax.nnx"))
    elif not jax.tree_util.all_leaves([node]):
        if _is_module(node, "equinox"):
            yield dotted(path), node
        for key, child in children_of(node)[0].items():
            yield from _submodules(child, (*path, key))
