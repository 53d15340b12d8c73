"""Makes a model file from a run's checkpoint, with no framework and without running the user's code."""

import ast
import math
import os
from pathlib import Path
from typing import Any

from pillion.errors import NotFound, UsageError, listing, warn
from pillion.history.reader import At, History
from pillion.models import files, format, sources
from pillion.models.stored import MODULE, Stored
from pillion.state import masking
from pillion.store import forms, lineage
from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.files import inside, read_json
from pillion.store.folder import RunFolder
from pillion.store.info import saved_behind
from pillion.store.streams import checksum

_WRAPPERS = ("torch.nn.parallel.", "torch._dynamo.", "torch.distributed.", "pillion.")
_ENVIRONMENT = {
    "code": {"files": {str: str}, str: object},
    "packages": {str: str},
    "parameters": {str: {str: object}},
    str: object,
}


def bundle(
    run: sources.Source, path: str | os.PathLike[str], *, at: At, part: str | None, config_key: str | None
) -> tuple[SavedCheckpoint, str]:
    """Returns the checkpoint and the part that were used."""
    history, target = History(sources.path_of(run)), sources.path_of(path)
    folder, checkpoint = RunFolder(history.path), saved_behind(history.checkpoint(at))
    if target.resolve().is_relative_to(folder.checkpoints.resolve()):
        raise UsageError(f"{target} lies among the run's checkpoints, which never change. Choose another place.")
    part = part or _usual_part(checkpoint)
    model = "model" if part.startswith("ema") and "model" in checkpoint.parts else part  # an average has no class
    attempt = folder.attempt(checkpoint.attempt)
    start, environment = lineage.start_of(folder, checkpoint.attempt), _environment(attempt)
    with sources.opened_part(checkpoint, part) as stored:
        if not stored.arrays:
            raise UsageError(f"{stored.label} holds no arrays. Pick one of these: {listing(checkpoint.parts, 30)}.")
        if not checkpoint.healthy:
            warn(f"{checkpoint.path} holds non-finite values, in {listing(checkpoint.manifest['nonfinite'], 4)}.")
        config = _below(start.config if start else history.config, config_key, history.path)
        records = {"run": history.id, "step": checkpoint.step, "epoch": checkpoint.epoch, "metrics": checkpoint.metrics}
        description = {
            "class": _class(checkpoint, model, _sound_copies(attempt / "code", environment)),
            "parameters": _counts(stored, environment.get("parameters", {}).get(model, {})),
            "versions": _versions(stored, environment),
            "bundled": {"part": part, "checkpoint": checkpoint.name, "kind": checkpoint.kind},
            "frozen": stored.frozen,
        }
        format.write(target, stored, description | files.packed(config or None, records))
    return checkpoint, part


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
    return next((name for name in names if name in checkpoint.parts), "model")


def _class(checkpoint: SavedCheckpoint, part: str, code: list[Path]) -> dict[str, Any] | None:
    structure = checkpoint.part(part)["structure"]
    name = Stored("", structure, {}).type
    if name and structure["kind"] == MODULE:
        name = structure["extras"]["value"].get("class", name)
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
