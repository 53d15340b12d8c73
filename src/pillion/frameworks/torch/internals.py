"""All that pillion uses of the private side of PyTorch. That of the libraries on top of it is in `libraries/`.

Each function says why no public way serves. Where a release has dropped the name, it takes a slower way or raises
`Unsupported`. `tests/frameworks/test_internals.py` takes each name away to prove that.
"""

import contextlib
import copy
import functools
import importlib
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, dataloader

from pillion.errors import warn
from pillion.frameworks.versions import needed_to

COMPILED_CHILD = "_orig_mod"
"""Where `torch.compile` keeps the module that it wraps. Under another name, it would just stay in the saved keys."""

CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"
"""The same for activation checkpointing, which takes it out of the keys by itself."""


# Tensors


def write_count(tensor: torch.Tensor) -> int | None:
    """Rises with each write in place; nothing public does. With None, assume that the tensor has changed."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):  # an inference tensor keeps no count
        return None


def viewed(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this is a view of. It only lets a doubt be raised before the data's fingerprint would."""
    return getattr(tensor, "_base", None)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values. The public methods insist on coalescing, which changes the order of later sums."""
    if tensor.is_coalesced():
        return tensor.indices(), tensor.values()
    with needed_to(torch, "save a sparse tensor that is not coalesced"):
        return tensor._indices(), tensor._values()


def norm_of_each(tensors: list[torch.Tensor], order: float, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """One kernel for all. The public `get_total_norm` gives only the total."""
    if hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(tensors, order, dtype=dtype))
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors]


def lerp_each(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """In place, with one kernel for all."""
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(tensors, ends, weight)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)


def pytree() -> Any:
    """The tree walk that libraries register their containers with, and that `torch.export` flattens by."""
    with needed_to(torch, "walk through a tree of tensors"):
        return importlib.import_module("torch.utils._pytree")


@contextlib.contextmanager
def outside_transforms(value: Any) -> Iterator[Any]:
    """Under `torch.func`, a tensor wraps the one that has the values: those of the whole batch, for `vmap`.

    In doubt, a transform is active.
    """
    if not getattr(torch._C, "_are_functorch_transforms_active", lambda: True)():
        yield value
        return
    with needed_to(torch, "capture inside a torch.func transform"):
        disabled, functorch = torch._C._DisableFuncTorch, torch._C._functorch
        is_wrapper, inner = functorch.is_functorch_wrapped_tensor, functorch.get_unwrapped

    def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
        return unwrapped(inner(tensor)) if is_wrapper(tensor) else tensor

    with disabled():
        yield pytree().tree_map_only(torch.Tensor, unwrapped, value)


# Modules


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """`named_children` builds a set and a generator for each module."""
    try:
        return vars(module)["_modules"]
    except KeyError:
        return dict(module.named_children())


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`. Nothing public tells; in doubt, it is."""
    return COMPILED_CHILD in children(module) or getattr(module, "_compiled_call_impl", True) is not None


def has_buffer(module: nn.Module, name: str) -> bool:
    """`named_buffers` leaves out one that is None for now."""
    try:
        return name in module._buffers
    except AttributeError:
        return name in dict(module.named_buffers(recurse=False)) or getattr(module, name, False) is None


def set_buffer(module: nn.Module, name: str, buffer: torch.Tensor) -> None:
    """Assigning runs the registration hooks again, which may replace the tensor."""
    try:
        module._buffers[name] = buffer
    except AttributeError:
        setattr(module, name, buffer)


DERIVED_ATTRIBUTES = frozenset(
    {"_flat_weights", "_flat_weight_refs", "_compiled_call_impl", "_metric_attributes", "_current_fx_name"}
)
"""Plain attributes that torch or Lightning makes anew by itself. Saved, they would be stale or of no use."""


def hook_count(module: nn.Module) -> int:
    """Of the script's hooks, which can be registered but not listed. It only lets a doubt be raised."""
    tables = (vars(module).get(name, {}) for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks"))
    homes = (getattr(getattr(hook, "func", hook), "__module__", "") for table in tables for hook in table.values())
    return sum(not str(home).startswith("pillion.") for home in homes)


@contextlib.contextmanager
def calling_before(module: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    """A forward pre-hook that has the same key each time. The public way counts up, and compiled code guards on it."""
    if (table := vars(module).get("_forward_pre_hooks")) is None:
        with module.register_forward_pre_hook(hook):
            yield
        return
    table[-1] = hook
    try:
        yield
    finally:
        table.pop(-1, None)


def versions_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the submodules' format versions, which ride on a state dict as an attribute."""
    return copy.copy(getattr(state, "_metadata", {}))


def set_versions(state: Any, versions: Mapping[str, Any]) -> None:
    """Without them, `load_state_dict` treats the state as it does that of any safetensors file."""
    state._metadata = versions


def has_load_hooks(module: nn.Module) -> bool:
    """Beside those of torch's lazy modules and parallel wrappers, which keep the saved names. In doubt, it has."""
    try:
        hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
        is_overridden = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    except AttributeError:
        return True
    functions = (getattr(hook, "hook", hook) for hook in hooks)
    homes = (str(getattr(getattr(each, "func", each), "__module__", "")) for each in functions)
    return is_overridden or any(not home.startswith(("torch.distributed.", "torch.nn.modules.lazy")) for home in homes)


def drop_example(program: Any) -> None:
    """Takes the example inputs out of an exported program. In older releases, the public setter refuses None."""
    try:
        program.example_inputs = None
    except ValueError:
        with needed_to(torch, "export a model without its example"):
            del program._example_inputs  # raises if it has another name
        program._example_inputs = None


# Optimizers, schedulers and the loss scaler

_STATE_HOOKS = frozenset(
    f"_optimizer_{way}state_dict_{when}_hooks" for way in ("", "load_") for when in ("pre", "post")
)


def has_state_hooks(optimizer: Optimizer) -> bool:
    """Hooks can be registered, but not listed. In doubt there are some, and the optimizer saves itself."""
    if _names_in(Optimizer).issuperset(_STATE_HOOKS):
        return any(getattr(optimizer, name, None) for name in _STATE_HOOKS)
    warn(
        f"With torch {torch.__version__}, pillion restores optimizers by their own load_state_dict. That is not exact "
        "for state of another dtype than its parameter's. Upgrade pillion."
    )
    return True


def inner_schedules(state: Mapping[str, Any]) -> Sequence[Any]:
    """The states in that of a `SequentialLR` or a `ChainedScheduler`, or the schedulers in its `vars`."""
    return state.get("_schedulers", ())


def hidden_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a scheduler keeps under private names. Without them, a change to one goes unseen."""
    found = {
        "milestones": state.get("_milestones"),
        "anneal_strategy": state.get("_anneal_strategy", state.get("_anneal_func_type")),
        "phase_ends": [each.get("end_step") for each in state.get("_schedule_phases", ())],
        "scale_fn": state.get("_scale_fn_custom"),
    }
    return {key: value for key, value in found.items() if value}


def scale_function(scheduler: Any) -> Any:
    """The script's own, in a `CyclicLR`."""
    return getattr(scheduler, "_scale_fn_custom", None)


def call_count(state: Mapping[str, Any]) -> dict[str, Any]:
    """The entry of a scheduler's state that Accelerate also raises for each batch that it accumulates."""
    return {key: state[key] for key in state.keys() & {"_step_count"}}


def derived_state(built: Mapping[str, Any], changed: Collection[str], rates: list[Any]) -> dict[str, Any]:
    """What a scheduler that follows a metric has computed from its rates and its settings, once those have changed."""
    stale = {"_init_lrs", *(["_streaming_avg"] if {"smooth", "window_size"} & {*changed} else [])}
    return {"_last_lr": rates} | {key: built[key] for key in built.keys() & stale}


def scaler_stage(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> str | None:
    """READY, UNSCALED or STEPPED, once the scaler has looked at the optimizer since its last update.

    Nothing public tells whether the gradients are still scaled.
    """
    with needed_to(torch, "judge gradients under a GradScaler"):
        record = scaler._per_optimizer_states.get(id(optimizer))
        return record["stage"].name if record and record["found_inf_per_device"] else None


def scale_tensor(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The public `get_scale` waits for the device. With None, as before the scaler's first use, that has to do."""
    return getattr(scaler, "_scale", None)


def forget_scaler_stages(scaler: torch.amp.GradScaler) -> None:
    """`load_state_dict` leaves them. One that stays makes the scaler raise at its next `unscale_` or `step`."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def record_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
    """Let `scaler.update()` work without a step. `unscale_` would too, but the script could then not call it."""
    with needed_to(torch, "skip an update under a GradScaler"):
        if scaler._scale is not None and scaler_stage(scaler, optimizer) is None:
            scaler._check_inf_per_device(optimizer)


# Loaders. torch has no public way to start a pass in the middle, or to see into workers.

_LOADER_NAMES = {
    "DataLoader": "_auto_collation _get_iterator _index_sampler _iterator _reset",
    "_MultiProcessingDataLoaderIter": "_base_seed _get_data _shutdown_workers _task_info _tasks_outstanding _workers",
    "_DatasetKind": "Iterable Map create_fetcher",
    "_utils.fetch._IterableDatasetFetcher": "dataset_iter ended fetch",
    "ExceptionWrapper": "reraise",
}


def can_drive_loaders() -> bool:
    """Whether the functions below will work. If not, loaders are replayed like any other iterable."""
    for path, names in _LOADER_NAMES.items():
        kind: Any = dataloader
        for name in path.split("."):
            kind = getattr(kind, name, None)
        if not isinstance(kind, type) or not _names_in(kind).issuperset(names.split()):
            return False
    return True


def iterator_home(loader: DataLoader[Any]) -> str:
    """The module that says how this kind of loader makes its iterators."""
    return type(loader)._get_iterator.__module__


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def fetcher(dataset: Any, collate: Any, *, streamed: bool, batched: bool, drop_last: bool) -> Any:
    """What a worker turns indices into a batch with. A stream's has its `dataset_iter`, and knows if that `ended`."""
    kind = dataloader._DatasetKind
    return kind.create_fetcher(kind.Iterable if streamed else kind.Map, dataset, batched, collate, drop_last)


def wrapped_error(worker: int) -> Any:
    """The exception being handled, in the form whose `reraise` gives torch's usual message."""
    return vars(dataloader)["ExceptionWrapper"](where=f"in DataLoader worker process {worker}")


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """The one that a loader with persistent workers resets for each pass, or None before the first."""
    return getattr(loader, "_iterator", None)


def is_being_read(loader: DataLoader[Any]) -> bool:
    """Whether anything but the loader refers to its kept iterator. The other reference is this call's argument."""
    return kept_iterator(loader) is not None and sys.getrefcount(loader._iterator) > 2


def is_passing(iterator: Any) -> bool:
    """Whether it is a loader's iterator that is good for one pass. This too only lets a doubt be raised early."""
    return getattr(iterator, "_persistent_workers", None) is False


def is_in_pass(stateful_loader: Any) -> bool:
    """Of torchdata's loader, whose `state_dict` at another time would start or spoil the next pass."""
    with needed_to(torch, "save a tracked StatefulDataLoader"):
        return stateful_loader._iterator is not None and not stateful_loader._iterator._finished


class KeptIterator:
    """What torch and torchdata expect of the iterator that a loader keeps."""

    _finished = False

    def _reset(self, *_: Any) -> None:
        self.restart()

    def restart(self) -> None:
        raise NotImplementedError


def replace_iterator(loader: DataLoader[Any], make: Callable[[], KeptIterator] | None) -> None:
    """Have a loader get its iterator from `make`, or with None, make its own again."""
    loader._iterator = None
    if make:
        vars(loader)["_get_iterator"] = make
    else:
        vars(loader).pop("_get_iterator", None)


def own_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """The one that it would make, had `replace_iterator` not been called."""
    return type(loader)._get_iterator(loader)


def base_seed(iterator: Any) -> int:
    return int(iterator._base_seed)


def worker_processes(iterator: Any) -> Sequence[Any]:
    return getattr(iterator, "_workers", ())


def shut_down(iterator: Any) -> None:
    iterator._shutdown_workers()


def prefetched(iterator: Any) -> list[Any]:
    """Waits for the batches that were asked for, and leaves them to be received."""
    while iterator._tasks_outstanding:  # as torch does with batches that arrive early
        number, delivery = iterator._get_data()
        iterator._tasks_outstanding -= 1
        iterator._task_info[number] += (delivery,)
    return [delivery for _, (_, delivery) in sorted(iterator._task_info.items())]


@functools.cache
def _names_in(kind: type) -> frozenset[str]:
    """A class's members, and the attributes that its methods use: those show without an instance."""
    methods = (each for base in kind.__mro__ for each in vars(base).values() if isinstance(each, types.FunctionType))
    return frozenset(dir(kind)).union(*(method.__code__.co_names for method in methods))
