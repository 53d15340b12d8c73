"""Makes a model file from a run's checkpoint, without running the user's code. Only `--format hf` needs a framework."""

import ast
import contextlib
import math
import os
from pathlib import Path
from typing import Any

from pillion.errors import NotFound, UsageError, listing, warn
from pillion.history.reader import At, History
from pillion.models import blueprints, files, format, hugging_face, settings, sources
from pillion.models.stored import Stored, module_extra
from pillion.state import masking, per_rank
from pillion.store import forms, lineage
from pillion.store.checkpoint import SavedCheckpoint, despite_pruning
from pillion.store.files import inside, read_json
from pillion.store.folder import RunFolder
from pillion.store.info import saved_behind
from pillion.store.manifest import PartRecord
from pillion.store.streams import checksum

_WRAPPERS = ("torch.nn.parallel.", "torch._dynamo.", "torch.distributed.", "pillion.")
_ENVIRONMENT = {
    "code": {"files": {str: str}, str: object},
    "packages": {str: str},
    "parameters": {str: {str: object}},
    str: object,
}


def bundle(
    run: sources.Source,
    path: str | os.PathLike[str],
    *,
    at: At,
    part: str | None,
    config_key: str | None,
    for_hugging_face: bool = False,
) -> tuple[SavedCheckpoint, str]:
    """Returns the checkpoint and the part that were used."""
    history, target = History(sources.path_of(run)), sources.path_of(path)
    if target.resolve().is_relative_to(RunFolder(history.path).checkpoints.resolve()):
        raise UsageError(f"{target} lies among the run's checkpoints, which never change. Choose another place.")
    with contextlib.ExitStack() as stack:

        def open_part() -> tuple[SavedCheckpoint, str, Stored]:
            checkpoint = saved_behind(history.checkpoint(at))
            chosen = part or _usual_part(checkpoint)
            return checkpoint, chosen, stack.enter_context(sources.opened_part(checkpoint, chosen))

        checkpoint, part, stored = despite_pruning(open_part)
        if not stored.arrays:
            raise UsageError(
                f"{stored.label} holds no arrays. Pass one of these as --part: {listing(checkpoint.parts, 30)}."
            )
        if not checkpoint.healthy:
            warn(f"{checkpoint.path} holds non-finite values, in {listing(checkpoint.manifest['nonfinite'], 4)}.")
        if for_hugging_face:
            _write_folder(target, stored, checkpoint, blueprints.model_of(checkpoint, part))
        else:
            format.write(target, stored, _description(history, checkpoint, part, stored, config_key))
    return checkpoint, part


def _write_folder(target: Path, stored: Stored, checkpoint: SavedCheckpoint, model: str) -> None:
    if per_rank.weights(checkpoint, model):
        raise UsageError(f"No rank had all of {stored.label}. Resume the job, and call save_pretrained there.")
    record = checkpoint.part(model)
    dtypes = {key: array["dtype"] for key, array in record["arrays"].items()}
    described = blueprints.read(checkpoint, model).get("hugging_face")
    hugging_face.write(target, stored, described, dtypes, module_extra(record, "frozen", [str], []))


def _description(
    history: History, checkpoint: SavedCheckpoint, part: str, stored: Stored, config_key: str | None
) -> dict[str, Any]:
    folder, model = RunFolder(history.path), blueprints.model_of(checkpoint, part)
    attempt, blueprint = folder.attempt(checkpoint.attempt), blueprints.read(checkpoint, model)
    start, environment = lineage.start_of(folder, checkpoint.attempt), _environment(attempt)
    of_run = _below(start.config if start else history.config, config_key, history.path) or None
    records = {"run": history.id, "step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": checkpoint.metrics}
    description = {
        "class": _class(checkpoint, model, blueprint, _sound_copies(attempt / "code", environment)),
        "parameters": _counts(stored, environment.get("parameters", {}).get(model, {})),
        "versions": _versions(stored, environment),
        "bundled": {"part": part, "checkpoint": checkpoint.name, "kind": checkpoint.kind},
        "frozen": stored.frozen,
        "settings": settings.without(blueprint.get("settings", []), _changed_attributes(checkpoint.part(model))),
        **files.packed(of_run, records),
    }
    inner = blueprint.get("hugging_face", {})
    is_pretrained = inner.get("prefix") == ""  # then the run's config can only mislead
    if own := inner["config"] if is_pretrained else blueprint.get("config"):
        description |= {"config": own[0], "run_config": None if is_pretrained else of_run}
        description["exact"]["config"] = own[1]
    return description


def _changed_attributes(record: PartRecord) -> set[str]:
    """By their names alone, since their values may be arrays in other files."""
    try:
        extras = record["structure"]["extras"]["value"]
        layers = extras["attributes"]["value"].items()
        changed = {f"{layer}.{name}".removeprefix(".") for layer, each in layers for name in each["value"]}
        return changed | set(extras["withheld"]["value"])
    except (LookupError, TypeError, AttributeError):
        return set()


def _environment(attempt: Path) -> dict[str, Any]:
    record = read_json(path := attempt / "environment.json")
    if record and forms.fits(record, _ENVIRONMENT):
        return record
    if path.exists():
        warn(f"{path} is damaged, so the model file lacks the versions and the source of its class.")
    return {}


def _sound_copies(code: Path, environment: dict[str, Any]) -> list[Path]:
    found = []
    for name, expected in environment.get("code", {}).get("files", {}).items():
        if (path := inside(code, name)) and checksum(path) == expected:
            found.append(path)
        else:
            warn(f"{code}/{name} is missing or damaged, so the model file may lack the source of its class.")
    return found


def _below(config: dict[str, Any], key: str | None, run: Path) -> dict[str, Any]:
    for name in key.split(".") if key else ():
        if not isinstance(config.get(name), dict):
            groups = [each for each, value in config.items() if isinstance(value, dict)]
            raise NotFound(f"The config of {run} has no group {key!r}. The groups at that level: {listing(groups)}.")
        config = config[name]
    return config


def _counts(stored: Stored, recorded: dict[str, int]) -> dict[str, int | None]:
    total = sum({array.identity: math.prod(array.spec.shape) for array in stored.arrays.values()}.values())
    return {"total": recorded.get("total", total), "trainable": recorded.get("trainable")}


def _versions(stored: Stored, environment: dict[str, Any]) -> dict[str, str]:
    """Those that trained the model, not those that bundle it."""
    trained = {"python": environment.get("python"), **environment.get("packages", {})}
    names = ("python", "pillion", *sorted({array.framework for array in stored.arrays.values()}))
    return {name: trained[name] for name in names if trained.get(name)}


def _usual_part(checkpoint: SavedCheckpoint) -> str:
    """The weights that earned the checkpoint's score."""
    names = (checkpoint.labels.get("scored"), "model", "params")
    if found := next((name for name in names if name in checkpoint.parts), None):
        return found
    raise NotFound(
        f"{checkpoint.path} has no part called `model` or `params`. Say which to bundle with --part: "
        f"{listing(checkpoint.parts, 30)}."
    )


def _class(checkpoint: SavedCheckpoint, part: str, blueprint: blueprints.Blueprint, code: list[Path]) -> Any:
    record = checkpoint.part(part)
    name = blueprint.get("class") or module_extra(record, "class", str, Stored("", record["structure"], {}).type)
    if name is None or name.startswith(_WRAPPERS):
        return None
    described: dict[str, Any] = {"name": name, "doc": None, "source": None, "bases": []}
    module, _, qualified = name.partition(":")
    candidates = sorted(code, key=lambda file: file.stem != module.rpartition(".")[2])
    found = [(file, each) for file in candidates for each in _definitions(file, qualified.rpartition(".")[2])]
    if len(found) == 1 or (found and found[0][0].stem == module.rpartition(".")[2]):
        described |= found[0][1]
    return described


def _definitions(file: Path, name: str) -> list[dict[str, Any]]:
    """From the run's copy of the user's code, which is parsed and never run."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        nodes = ast.walk(ast.parse(text)) if f"class {name}" in text else ()
    except (OSError, ValueError, SyntaxError, RecursionError):
        return []
    return [
        {
            "doc": ast.get_docstring(node),
            "source": masking.mask_text(ast.get_source_segment(text, node) or ""),
            "bases": [ast.unparse(base) for base in node.bases],
        }
        for node in nodes
        if isinstance(node, ast.ClassDef) and node.name == name
    ]
