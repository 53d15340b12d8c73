"""`load_weights`: a warm start, matched by name."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np

from pillion import console
from pillion.errors import StateMismatch, UsageError, listing, warn
from pillion.frameworks import registry
from pillion.frameworks.adapter import ArraySpec, Path, SavedArray, SavedObject, dotted
from pillion.history.reader import At
from pillion.models import adapters, renaming, sources
from pillion.models.stored import MODULE, Stored, children, is_module, leaves, objects_of, of_part
from pillion.state import restore
from pillion.state.decode import KEEP, reader_of
from pillion.state.values import NoRun, encode_values
from pillion.store import dtypes
from pillion.store.checkpoint import despite_pruning

_EXTRA_STATE = "_extra_state"

_Places = dict[Path, tuple[ArraySpec | None, Hashable]]
"""What each holds, or None where anything will do, and an identity that tied places share."""


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What `load_weights` returns."""

    missing: list[str]
    """In the target and not in the source, and so left as they were."""
    unexpected: list[str]
    """In the source and not in the target."""
    mismatched: list[str]
    """In both, with another shape or kind of dtype, and so left as they were."""
    value: Any = dataclasses.field(repr=False)
    """The new tree for JAX, whose arrays cannot change; otherwise the target."""


def load_weights(
    target: Any,
    source: sources.Source,
    *,
    part: str = "model",
    at: At = "latest",
    strict: bool = True,
    rename: renaming.Rename | None = None,
) -> Loaded:
    """Warm start a module or a tree from a run, a checkpoint, a safetensors file or a Hugging Face folder.

    Call it before `run.track`, so that a resume wins. The target keeps its devices and floating-point types. With
    `strict`, a name or shape that differs is an error, unless the model itself accepts it. After an error the target is
    unchanged.

    `rename` turns the source's names into the target's: a mapping of prefixes, or a function of a name. None in place
    of the new one leaves the weight out. Of several prefixes, the longest counts.

    - A damaged, truncated or newer file is an error, and so is a pickle. Files of other tools have no checksum, so only
      their size is checked.
    - What the model itself accepts is listed in the result: a name that its load hook does without, and the head in a
      file for its base model.
    - A module's load hooks see the saved names, so older files load as they do in PyTorch. Where the names or shapes
      differ, the hooks first run on a copy of that module, on the CPU.
    - The target keeps its sharding too. Where its types round the weights, a line says so. Meta-device and lazy
      parameters are materialised on the CPU.
    - A line names the buffers that no state dict has, which stay as they are. On the meta device, such a buffer is
      filled from a checkpoint. From other sources it is missing, as is a meta tensor in a plain attribute.
    - A tied weight needs only one of its names in the source. Different values for tied names are a mismatch.

    By source:

    - Of a run or a checkpoint, only the files of `part` are read. If a live run prunes the checkpoint meanwhile, the
      next one is taken.
    - What `save_pretrained` wrote (the folder, its file or its index) is converted as `from_pretrained` converts it. A
      folder with both one file and shards is refused, since one of them is stale.
    - A PEFT adapter's folder fills the model's active adapter, and the base stays. Another `lora_alpha` or the like
      gets a warning.
    - A folder of `torch.distributed.checkpoint` or Orbax is refused by name. Restore it with its own library, and pass
      the result to `save_model`.
    """
    with contextlib.ExitStack() as stack:
        stored = despite_pruning(lambda: stack.enter_context(sources.opened(source, part, at)))
        return load(target, stored, strict=strict, way_out="Pass strict=False to load what fits.", rename=rename)


def load(
    target: Any,
    stored: Stored,
    *,
    strict: bool,
    way_out: str,
    convert: bool = True,
    rename: renaming.Rename | None = None,
) -> Loaded:
    """Without `convert`, the arrays of a tree take the saved dtypes."""
    offered = _offered(stored.tree())
    if rename is not None:
        named = renaming.renamed({dotted(path): value for path, value in offered.items()}, rename)
        offered = {(name,): value for name, value in named.items()}
        # A function may know only the names of the state dict.
        buffers = {} if callable(rename) else renaming.renamed(stored.buffers, rename)
        stored = dataclasses.replace(stored, frozen=renaming.renamed(stored.frozen, rename), buffers=buffers)
    destination, kind = _Destination(target, stored), type(target).__name__
    match = _Match(destination.translate(offered), destination.places, convert)
    missing, unexpected = destination.missing(match.missing), destination.unexpected(match.unexpected)
    rows = {
        "missing": [name for name in missing if name not in destination.may_differ],
        "unexpected": [name for name in unexpected if name not in destination.may_differ],
        "mismatched": list(match.mismatched.values()),
    }
    if strict and any(rows.values()):
        table = "".join(f"  {title:<10}   {listing(names, 6)}\n" for title, names in rows.items() if names)
        if hollow := [name for name in destination.hollow if name in missing]:
            table += f"No state dict has {listing(hollow, 3)}. Make such tensors outside the meta device. "
        raise StateMismatch(f"{stored.label} does not fit this {kind}.\n{table}{way_out}")
    if not match.found:
        warn(f"Nothing in {stored.label} fits this {kind}, so nothing was loaded. Check the names.")
    if match.rounded:
        console.say(f"rounded {console.plural(match.rounded, 'array')} of {stored.label} to the target's dtype")
    if stored.adapter is not None:
        console.say(f"{stored.label} is an adapter, so the base model's weights stay as they were")
    elif destination.unsaved:  # nothing tells whether they have values: after `to_empty`, they have not
        console.say(f"left as they were, since no state dict has them: {listing(destination.unsaved, 4)}")
    return Loaded(missing, unexpected, list(match.mismatched), destination.fill(match.found))


class _Destination:
    """The places that take a value from one source: the entries of PyTorch modules, and all other arrays."""

    def __init__(self, target: Any, stored: Stored) -> None:
        self._target, self._stored = target, stored
        self.places: _Places = {}
        self.may_differ: set[str] = set()
        """Names on one side only that the model itself accepts. They are reported, and are no error."""
        self._of_base: set[str] = set()
        """What an adapter's file is not meant to have."""
        modules: dict[Path, Any] = {(): target}
        self._tree, self._leaves = KEEP, dict[Path, Any]()
        if not is_module(target):
            part = encode_values(target, "target")
            modules, self._leaves = objects_of(part, MODULE), objects_of(part, "torch.leaf")
            self._tree = of_part(part, "").tree()
            for path, leaf in leaves(self._tree):
                if isinstance(leaf, SavedArray) and not any(path[: len(prefix)] == prefix for prefix in modules):
                    self.places[path] = leaf.spec, leaf.identity if leaf.framework == "torch" else path
        if not self.places and not modules:
            raise UsageError(f"This {type(target).__name__} holds no arrays to load into. Pass a model or its tree.")
        self._modules = {at: _entries(each) for at, each in modules.items()}
        self.hollow = [dotted((*at, name)) for at, entries in self._modules.items() for name in entries.hollow]
        self.unsaved = [dotted((*at, name)) for at, entries in self._modules.items() for name in entries.unsaved]

    def translate(self, offered: dict[Path, Any]) -> dict[Path, Any]:
        """Gives each module's share the names and values that the module will take. Only then are its places known."""
        names = {dotted((*at, name)) for at, entries in self._modules.items() for name in entries.places}
        # A path tells "a.b" from {"a": {"b": ...}}; a name lets a flat file into a nested tree.
        result = {path: value for path, value in offered.items() if path in self.places}
        nested = {path: value for path, value in offered.items() if len(path) > 1 and path[:-1] in self._modules}
        named = {dotted(path): value for path, value in offered.items() if path not in result and path not in nested}
        others = set(map(dotted, self.places))
        named = renaming.without_wrappers(named, names | others)
        for at, entries in sorted(self._modules.items(), key=lambda pair: -len(dotted(pair[0]))):
            prefix = dotted((*at, ""))
            share = [name for name in named if name.startswith(prefix) and name not in others]
            own = {name.removeprefix(prefix): named.pop(name) for name in share}
            own |= {str(path[-1]): value for path, value in nested.items() if path[:-1] == at}
            own = self._for_module(entries, prefix, own)
            result.update(((*at, name), value) for name, value in own.items())
            self.places.update(((*at, name), place) for name, place in entries.places.items())
        paths = {dotted(path): path for path in self.places if path not in result}
        return result | {paths.get(name, (name,)): value for name, value in named.items()}

    def _for_module(self, entries: Any, prefix: str, saved: dict[str, Any]) -> dict[str, Any]:
        stored, aliases = self._stored, {}
        if stored.adapter is not None:
            aliases = renaming.adapter_places(entries.module, entries.places, stored)
            saved, own = adapters.without_doubles(saved), set(aliases.values())
            self._of_base |= {prefix + name for name in entries.places if name not in own and entries.has_values(name)}
            if not any(name.startswith(adapters.WRAPPED) for name in entries.places):  # it was added in place
                saved, aliases = (renaming.renamed(each, {adapters.WRAPPED: ""}) for each in (saved, aliases))
        saved, heads = renaming.with_module_names(
            saved, entries.pretrained, {*entries.places, *aliases}, is_their_file=stored.has_config_file
        )
        saved = renaming.renamed(saved, lambda name: aliases.get(name, name))
        saved = saved if aliases else entries.through_hooks(saved, stored.versions)
        optional = [name for name in entries.optional if name in entries.places and entries.has_values(name)]
        self.may_differ |= {prefix + name for name in (*heads, *optional)}
        hollow = {name: stored.buffers.get(prefix + name) for name in entries.hollow if name in entries.places}
        return {name: value for name, value in hollow.items() if value is not None} | saved

    def missing(self, paths: list[Path]) -> list[str]:
        root = self._modules.get(())
        names = [name for name in map(dotted, paths) if name not in self._of_base]
        names = [name for name in names if not (root and root.is_as_saved(name, self._stored.frozen))]
        fillable = set(map(dotted, self.places))
        return names + [name for name in self.hollow if name not in fillable]

    def unexpected(self, paths: list[Path]) -> list[str]:
        owners = ((path, self._modules.get(path[:-1])) for path in paths)
        return [dotted(path) for path, entries in owners if not (entries and entries.ignores(path[-1]))]

    def fill(self, found: dict[Path, Any]) -> Any:
        immutable = any(getattr(leaf, "framework", None) == "jax" for _, leaf in leaves(self._tree))
        restoration = restore.Restoration(self._stored.label)
        planner = restore.Restorer(NoRun(), restoration, ("target",), lenient=True, anew=immutable)
        rebuild = planner.plan(self._with(found, self._tree, ()), self._target)
        for prefix, entries in self._modules.items():
            entries.load({path[-1]: each for path, each in found.items() if path[:-1] == prefix}, self._stored.versions)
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
    def __init__(self, offered: dict[Path, Any], places: _Places, convert: bool) -> None:
        self.found: dict[Path, Any] = {}
        self.mismatched: dict[str, str] = {}
        self.rounded = 0
        self._convert = convert
        tied: dict[Hashable, Any] = {}
        for path, (spec, identity) in places.items():
            if path not in offered:
                continue
            if problem := self._problem(offered[path], spec, tied.get(identity)):
                self.mismatched[dotted(path)] = f"{dotted(path)} ({problem})"
            else:
                tied[identity] = offered[path]
                self.found[path] = self._fitted(offered[path], spec)
        self.missing = [path for path, (_, identity) in places.items() if path not in offered and identity not in tied]
        self.unexpected = [path for path in offered if path not in places]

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


def _entries(module: Any) -> Any:
    return registry.extension("torch", "entries").Entries(module, functools.partial(restore.build, framework="torch"))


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


def _is_float(dtype: str) -> bool:
    return "float" in dtype and dtypes.numpy_dtype(dtype).name == dtype


def _is_wider_integer(new: str, old: str) -> bool:
    return "int" in new and "int" in old and bool(np.can_cast(dtypes.numpy_dtype(old), dtypes.numpy_dtype(new)))
