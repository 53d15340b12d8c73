"""`capture`, `scope` and `capturing`. While capture is off, the first two cost next to nothing and compile away."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, cast

from pillion import console, globs
from pillion.activations.recorder import Recorder, Selection
from pillion.errors import UsageError, listing, warn
from pillion.frameworks import registry
from pillion.state.adapters import adapter_for
from pillion.state.values import encode_values
from pillion.store import files

P = ParamSpec("P")

_RECORDERS: list[Recorder] = []
"""One for each open block, shared by all threads: backward passes and JAX's callbacks run on their own."""
os.register_at_fork(after_in_child=_RECORDERS.clear)  # a loader's worker would never see the block end


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.prefix = ""
        self.outer: list[tuple[str, contextlib.ExitStack | None]] = []
        self.blocks: dict[contextlib.ExitStack, bool] = {}
        """What each `capturing` block has to undo, and whether it is still open."""


_THREAD = _PerThread()


def _dropped_by_torchscript(function: Callable[Concatenate[type, P], None]) -> Callable[P, None]:
    """Make a function callable from TorchScript, where it does nothing, without importing torch.

    TorchScript refuses `**kwargs` in any function, ignored ones too. The one call whose keywords it does not look at
    is that of an exception class, and it drops an exception that is never raised. So the function becomes the
    `__new__` of such a class, and since it returns None, no instance is ever made.
    """
    members = {"__new__": function, "__doc__": function.__doc__, "__module__": function.__module__}
    return cast(Callable[P, None], type(function.__name__, (Exception,), members))


@_dropped_by_torchscript
def capture(_: type, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
    """Record arrays, or trees of them, as `scope/name`. A function is called only if its name is wanted.

    Does nothing outside `capturing` and the steps that the `Capture` plugin picks, so it can stay in a model.

    - A value keeps its dtype. A tree stays one value and comes back as a tree; a dataclass or a module in it comes back
      as a dict.
    - Capturing from a GPU waits for the device. Capture is off in forked children, such as loader workers.
    - Under activation checkpointing, a recomputed value is recorded again. `jax.vmap` records one value for each item,
      and `torch.vmap` one for the batch.
    - A JAX function that was compiled ahead of time with `.lower().compile()` records nothing.
    - In a process with several JAX devices, the calls inside one jitted function are recorded in any order. A name that
      is used twice there gets a warning.
    """
    if not _RECORDERS:
        return
    if mapping is not None and not isinstance(mapping, Mapping):
        raise UsageError(f"capture needs names, as in capture(hidden=x), and got a bare {type(mapping).__name__}.")
    for name, value in (*mapping.items(), *values.items()) if mapping else values.items():
        _offer(None, f"{_THREAD.prefix}{name}", value)


class scope:
    """Inside this block, captured names start with `name/`. Scopes nest."""

    # TorchScript compiles this class, does not see class attributes, and skips a branch that `hasattr` rules out.
    _in_python = True

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        if hasattr(self, "_in_python"):
            _enter_scope(self.name)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if hasattr(self, "_in_python"):
            _leave_scope()


def _enter_scope(name: str) -> None:
    if not _dynamo_is_tracing():
        outer, _THREAD.prefix = _THREAD.prefix, f"{_THREAD.prefix}{name}/"
        reach = None
        if _RECORDERS and sys.modules.get("jax") is not None:
            reach = contextlib.ExitStack()
            reach.enter_context(_extension("jax").reaching_compiled_code(_cache_key()))
        _THREAD.outer.append((outer, reach))


def _leave_scope() -> None:
    if not _dynamo_is_tracing():
        _THREAD.prefix, reach = _THREAD.outer.pop()
        if reach:
            reach.close()


def _dynamo_is_tracing() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


@contextlib.contextmanager
def capturing(
    path: str | os.PathLike[str],
    *,
    include: Iterable[str] | str = ("*",),
    exclude: Iterable[str] | str = (),
    model: Any = None,
) -> Iterator[None]:
    """Turn capture on for a block, adding to the folder `path`. Read it with `open_captures`.

    `include` and `exclude` are globs on the full name. With `model`, the outputs of its submodules are recorded too,
    under their dotted names.

    In the globs, `*` crosses `/` and `.`. Each thread has its own scopes. Blocks can nest. One that records nothing
    says so, and lists the names that it saw.

    A submodule's name takes no scope, and no `module.` or `_orig_mod.` from a wrapper. Parts of an output that cannot
    be stored, such as a cache object, become `None`.

    PyTorch modules get forward hooks, and Flax Linen modules an interceptor. For Flax NNX and Equinox, `__call__` is
    wrapped on the model's classes until the block ends. Under `jit`, any model of the same class then counts as that
    model.
    """
    folder = files.local(path)
    models = {} if model is None else {"": model}
    wanted = 'names or globs, such as ["encoder/*"]'
    include, exclude = globs.checked("include", include, wanted), globs.checked("exclude", exclude, wanted)
    with recording(folder, include, exclude, models, {}) as recorder:
        yield
    if not recorder.count:
        (console.say if recorder.asked else warn)(why_nothing(recorder))


def why_nothing(recorder: Recorder) -> str:
    if recorder.asked:
        reason = f"no value that was computed passed the filters. The names on offer: {listing(recorder.asked)}"
    else:
        reason = "no pillion.capture call ran. TorchScript drops these calls, so capture from the Python model"
    return f"Nothing was captured in {recorder.folder}: {reason}."


@contextlib.contextmanager
def recording(
    folder: Path, include: tuple[str, ...], exclude: tuple[str, ...], models: Mapping[str, Any], header: dict[str, Any]
) -> Iterator[Recorder]:
    """`models` are keyed by the prefix that their submodules' names get."""
    watchers = {prefix: _watcher(model) for prefix, model in models.items()}
    source = tuple((prefix, watchers[prefix].source(model)) for prefix, model in models.items()) or None
    with _undone_in_order() as stack:
        watched = any(each.selection.model == source for each in _RECORDERS)
        for prefix, model in () if watched else models.items():
            stack.enter_context(watchers[prefix].watching(model, functools.partial(_offer_output, source, prefix)))
        _wait_for_compiled_code()
        recorder = Recorder(folder, Selection(include, exclude, source), header)
        _RECORDERS.append(recorder)
        try:
            for each in _extensions():
                stack.enter_context(each.reaching_compiled_code(_cache_key()))
            yield recorder
        finally:
            try:
                _wait_for_compiled_code()
            finally:
                _RECORDERS[:] = [each for each in _RECORDERS if each is not recorder]
                recorder.close()


@contextlib.contextmanager
def _undone_in_order() -> Iterator[contextlib.ExitStack]:
    """Two plugins end their blocks in the order in which they began them, and settings have to unwind in reverse."""
    stack, blocks = contextlib.ExitStack(), _THREAD.blocks
    blocks[stack] = True
    try:
        yield stack
    finally:
        blocks[stack] = False
        while blocks and not next(reversed(blocks.values())):
            blocks.popitem()[0].close()


def has_submodules(model: Any) -> bool:
    return any(each.is_model(model) for each in _extensions())


def is_compiled(model: Any) -> bool:
    """Whether capturing makes this model run uncompiled."""
    return any(each.is_compiled(model) for each in _extensions())


def _watcher(model: Any) -> Any:
    if watcher := next((each for each in _extensions() if each.is_model(model)), None):
        return watcher
    raise UsageError(
        f"model must be a PyTorch, Flax or Equinox module, not a {type(model).__name__}. "
        "In a plain function, call pillion.capture on the values that you want."
    )


def _extensions() -> list[Any]:
    return [_extension(name) for name in ("torch", "jax") if sys.modules.get(name) is not None]


@functools.cache
def _extension(framework: str) -> Any:
    return registry.extension(framework, "capturing")


def _cache_key() -> Hashable:
    """What was traced under other selections, or in another scope, must not be used."""
    return tuple(recorder.selection for recorder in _RECORDERS), _THREAD.prefix


def _wait_for_compiled_code() -> None:
    if sys.modules.get("jax") is not None:
        _extension("jax").wait()


def _offer_output(source: Hashable, prefix: str, name: str, value: Any) -> None:
    _offer(source, prefix + name, value)


def _offer(source: Hashable, name: str, value: Any) -> None:
    """`source` is None for a `capture` call, and otherwise stands for the models whose submodule gave the value."""
    if not _takers(source, name):
        return
    if source is None and callable(value) and (not (adapter := adapter_for(value)) or adapter.kind == "code"):
        value = value()
    if sys.modules.get("jax") is not None:
        _extension("jax").when_computed(name, value, functools.partial(_record, source, name))
    else:
        _record(source, name, value)


def _takers(source: Hashable, name: str) -> list[Recorder]:
    """One for each folder, should two open blocks name the same."""
    wanting = (each for each in _RECORDERS if source in (None, each.selection.model) and each.wants(name))
    return list({each.folder: each for each in wanting}.values())


def _record(source: Hashable, name: str, value: Any) -> None:
    readable = contextlib.nullcontext if sys.modules.get("torch") is None else _extension("torch").readable
    with readable(value) as plain:
        part = encode_values(plain, name, lenient=source is not None)  # an output may hold a cache or a distribution
        for recorder in _takers(source, name):
            recorder.write(name, part)
