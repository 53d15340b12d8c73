"""`load_weights`: a warm start, matched by name."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np

from pillion import console
from pillion.errors import StateMismatch, UsageError, listing, warn
from pillion.frameworks import registry
from pillion.frameworks.base import ArraySpec, Path, SavedArray, SavedObject, dotted
from pillion.history.reader import At
from pillion.models import sources
from pillion.models.stored import MODULE, Stored, children, is_module, leaves, objects_of, of_part
from pillion.state import restore
from pillion.state.decode import KEEP, reader_of
from pillion.state.values import NoRun, encode_values
from pillion.store import dtypes

_EXTRA_STATE = "_extra_state"


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What `load_weights` returns."""

    missing: list[str]
    """In the target and not in the source."""
    unexpected: list[str]
    """In the source and not in the target."""
    mismatched: list[str]
    """In both, with another shape or kind of dtype, and so left as they were."""
    value: Any = dataclasses.field(repr=False)
    """The new tree for JAX, whose arrays cannot change; otherwise the target."""


def load_weights(
    target: Any, source: sources.Source, *, part: str = "model", at: At = "latest", strict: bool = True
) -> Loaded:
    """Warm start a module or a tree from a run, a checkpoint, a safetensors file or a Hugging Face folder.

    Call it before `run.track`, so that a resume wins. The target keeps its devices and floating-point types. With
    `strict`, any name or shape that differs is an error. After an error the target is unchanged.
    """
    with sources.opened(source, part, at) as stored:
        return load(target, stored, strict=strict, way_out="Pass strict=False to load what fits.")


def load(target: Any, stored: Stored, *, strict: bool, way_out: str, convert: bool = True) -> Loaded:
    """Without `convert`, the arrays of a tree take the saved dtypes."""
    destination = _Destination(target)
    match = _Match(stored, destination, convert)
    missing, unexpected = destination.excuse(match.missing, match.unexpected, stored.frozen)
    if strict and (missing or unexpected or match.mismatched):
        rows = {"missing": missing, "unexpected": unexpected, "mismatched": list(match.mismatched.values())}
        table = "".join(f"  {title:<10}   {listing(names, 6)}\n" for title, names in rows.items() if names)
        raise StateMismatch(f"{stored.label} does not fit this {type(target).__name__}.\n{table}{way_out}")
    if not match.found:
        warn(f"Nothing in {stored.label} fits this {type(target).__name__}, so nothing was loaded. Check the names.")
    if match.rounded:
        console.say(f"rounded {console.plural(match.rounded, 'array')} of {stored.label} to the target's dtype")
    return Loaded(missing, unexpected, list(match.mismatched), destination.fill(match.found, stored.label))


class _Destination:
    """The places that take a value: the entries of PyTorch modules, and all other arrays."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.places: dict[Path, tuple[ArraySpec | None, Hashable]] = {}
        """What each holds, or None where anything will do, and an identity that tied places share."""
        modules: dict[Path, Any] = {(): target}
        self._tree, self._leaves = KEEP, dict[Path, Any]()
        if not is_module(target):
            part = encode_values(target, "target")
            modules, self._leaves = objects_of(part, MODULE), objects_of(part, "torch.leaf")
            self._tree = of_part(part, "").tree()
            for path, leaf in leaves(self._tree):
                if isinstance(leaf, SavedArray) and not any(path[: len(prefix)] == prefix for prefix in modules):
                    self.places[path] = leaf.spec, leaf.identity if leaf.framework == "torch" else path
        self._modules = {path: registry.extension("torch", "weights").Entries(each) for path, each in modules.items()}
        for prefix, entries in self._modules.items():
            self.places.update(((*prefix, name), place) for name, place in entries.places().items())
        if not self.places and not modules:
            raise UsageError(f"This {type(target).__name__} holds no arrays to load into. Pass a model or its tree.")

    def excuse(self, missing: list[str], unexpected: list[str], frozen: dict[str, str]) -> tuple[list[str], list[str]]:
        if entries := self._modules.get(()):
            missing = [name for name in missing if not entries.is_as_saved(name, frozen)]
            unexpected = [name for name in unexpected if not entries.ignores(name)]
        return missing, unexpected

    def fill(self, found: dict[Path, Any], label: str) -> Any:
        immutable = any(getattr(leaf, "framework", None) == "jax" for _, leaf in leaves(self._tree))
        planner = restore.Restorer(NoRun(), restore.Restoration(label), ("target",), lenient=True, anew=immutable)
        rebuild = planner.plan(self._with(found, self._tree, ()), self._target)
        for prefix, entries in self._modules.items():
            values = {
                path[-1]: value if isinstance(value, SavedArray) else restore.build(value, "torch")
                for path, value in found.items()
                if path[:-1] == prefix
            }
            entries.load(values)
        for path in self._leaves.keys() & found.keys():
            registry.named("torch").overwrite(found[path], self._leaves[path].detach())
        return rebuild()

    def _with(self, found: dict[Path, Any], node: Any, path: Path) -> Any:
        """The target's tree with the saved arrays in it. All else stays as it is."""
        if path in self._modules or path in self._leaves:
            return KEEP
        if isinstance(node, SavedArray):
            return dataclasses.replace(found[path], framework=node.framework) if path in found else KEEP
        if not any(isinstance(leaf, SavedArray) for _, leaf in leaves(node)):
            return KEEP
        if isinstance(node, SavedObject):
            return dataclasses.replace(node, state=self._with(found, node.state, path))
        below = {key: self._with(found, child, (*path, key)) for key, child in (children(node) or {}).items()}
        return type(node)(below.values()) if isinstance(node, list | tuple) else below


class _Match:
    def __init__(self, stored: Stored, destination: _Destination, convert: bool) -> None:
        self.found: dict[Path, Any] = {}
        self.mismatched: dict[str, str] = {}
        self.rounded = 0
        self._convert = convert
        offered = _offered(stored.tree())
        # A path tells "a.b" from {"a": {"b": ...}}; a name lets a flat file into a nested tree.
        named = {dotted(path): path for path in offered if path not in destination.places}
        named = _without_wrappers(named, {dotted(path) for path in destination.places})
        tied: dict[Hashable, Any] = {}
        absent = {}
        for path, (spec, identity) in destination.places.items():
            key = path if path in offered else named.pop(dotted(path), None)
            if key is None:
                absent[dotted(path)] = identity
            elif problem := self._problem(offered[key], spec, tied.get(identity)):
                self.mismatched[dotted(path)] = f"{dotted(path)} ({problem})"
            else:
                tied[identity] = offered[key]
                self.found[path] = self._fitted(offered[key], spec)
        self.missing = [name for name, identity in absent.items() if identity not in tied]
        self.unexpected = list(named)

    def _problem(self, saved: Any, spec: ArraySpec | None, twin: Any) -> str | None:
        if spec is None:
            return None
        if not isinstance(saved, SavedArray):
            return f"{spec} here, not an array there"
        old, new = saved.spec.dtype, spec.dtype
        fits = old == new or (_is_float(old) and _is_float(new)) or _is_wider_integer(new, old)
        if saved.spec.shape != spec.shape or not fits:
            return f"{spec} here, {saved.spec} there"
        if twin is not None and twin.identity != saved.identity and twin.read().tobytes() != saved.read().tobytes():
            return "tied to another tensor here, with values of its own there"
        return None

    def _fitted(self, saved: Any, spec: ArraySpec | None) -> Any:
        """As if it had been saved from the target: with that array's dtype, layout and devices."""
        if spec is None:
            return saved
        if spec.dtype == saved.spec.dtype or not self._convert:
            return dataclasses.replace(saved, spec=dataclasses.replace(spec, dtype=saved.spec.dtype))
        if _is_float(spec.dtype):
            old, new = (ml_dtypes.finfo(dtypes.numpy_dtype(each.dtype)) for each in (saved.spec, spec))
            self.rounded += new.nmant < old.nmant or new.nexp < old.nexp
        return dataclasses.replace(saved, spec=spec, read_into=reader_of(saved.read))


def _offered(node: Any, path: Path = ()) -> dict[Path, Any]:
    """Each array, and whole what a module holds that is not one: its extra state, a sparse buffer."""
    if isinstance(node, SavedArray) or (path and str(path[-1]).endswith(_EXTRA_STATE)):
        return {path: node}
    if isinstance(node, SavedObject) and node.kind == MODULE:
        return {(*path, name): entry for name, entry in node.state.items()}
    if isinstance(node, SavedObject) and isinstance(node.state, SavedArray):
        return {path: node.state}
    found: dict[Path, Any] = {}
    for key, child in (children(node) or {}).items():
        found.update(_offered(child, (*path, key)))
    return found


def _without_wrappers(named: dict[str, Path], wanted: set[str]) -> dict[str, Path]:
    """Other tools save the names that DDP and `torch.compile` give."""

    def plain(name: str) -> str:
        inner = name.replace("_orig_mod.", "")
        return next((each for each in (name, inner, inner.removeprefix("module.")) if each in wanted), name)

    renamed = {plain(name): path for name, path in named.items()}
    return renamed if len(renamed) == len(named) else named


def _is_float(dtype: str) -> bool:
    return "float" in dtype and dtypes.numpy_dtype(dtype).name == dtype


def _is_wider_integer(new: str, old: str) -> bool:
    return "int" in new and "int" in old and bool(np.can_cast(dtypes.numpy_dtype(old), dtypes.numpy_dtype(new)))
