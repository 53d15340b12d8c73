"""All that `pillion show` and the report say about one run, as plain values."""

import dataclasses
import re
from typing import Any

from pillion.errors import warn
from pillion.events import ONLY_ROUNDING, Audit, Notice, Position, RolledBack, Scores, Skip
from pillion.history import goodput, table
from pillion.history.changes import changes
from pillion.history.columns import E
from pillion.history.interest import ranked
from pillion.history.outline import Outline
from pillion.history.table import Mode
from pillion.store.checkpoint import SavedCheckpoint, readable

_FALLS = {"loss", "error", "err", "mse", "mae", "rmse", "nll", "ppl", "perplexity", "bpb", "bpc", "wer", "cer", "fid"}
_RISES = {"acc", "accuracy", "f", "auc", "auroc", "precision", "recall", "bleu", "rouge", "iou", "miou", "reward"}
_NOTICES = 50


def details(outline: Outline) -> dict[str, Any]:
    attempts, checkpoints = goodput.attempts(outline), readable(outline.folder.checkpoints, warn)
    last, metrics = outline.last_values(), []
    modes = score_modes(outline, checkpoints)
    for name, interest in ranked(outline).items():
        if name in last:
            best = None
            if mode := modes.get(name):
                step, value = table.extreme(outline, name, mode)
                best = {"mode": mode, "step": step, "value": value}
            step, value = last[name]
            metrics.append({"name": name, "kind": interest.name.lower(), "step": step, "value": value, "best": best})
    skips, positions = outline.steps_of(Skip), outline.events(Position, last=1)
    return {
        **table.facts(outline, attempts),
        "reason": attempts[-1].reason if attempts else None,
        "position": dataclasses.asdict(positions[0]) if positions else None,
        "time": {part: sum(getattr(each, part) for each in attempts) for part in ("kept", "lost", "saving", "other")},
        "config": outline.config,
        "changes": [each._asdict() for each in changes(outline)],
        "metrics": metrics,
        "history": [dataclasses.asdict(each) for each in attempts],
        "audits": [
            each | {"only_rounding": each["message"].startswith(ONLY_ROUNDING)}
            for each in _of_all_attempts(outline, attempts, Audit)
        ],
        "notices": _of_all_attempts(outline, attempts, Notice)[-_NOTICES:],
        "rollbacks": [dataclasses.asdict(each) for each in outline.events(RolledBack)],
        "skips": {"count": len(skips), "last": [dataclasses.asdict(each) for each in outline.events(Skip, last=5)]},
        "checkpoints": [_checkpoint(each) for each in checkpoints],
    }


def score_modes(outline: Outline, checkpoints: list[SavedCheckpoint]) -> dict[str, Mode | None]:
    """Which way each score gets better: as `KeepBest` was told, or else as its name implies. None if neither says."""
    told = {claim.get("metric"): claim["mode"] for each in checkpoints for claim in each.labels.get("best", ())}
    return {name: told.get(name) or _implied(name) for name, kind in outline.names().items() if kind == Scores.type}


def _implied(name: str) -> Mode | None:
    words = set(re.findall(r"[a-z]+", name.lower()))
    falls, rises = bool(words & _FALLS), bool(words & _RISES)
    return None if falls == rises else "min" if falls else "max"


def _of_all_attempts(outline: Outline, attempts: list[goodput.Attempt], kind: type[E]) -> list[dict[str, Any]]:
    """A verdict or a warning still counts when a kill has cut it from the history."""
    journals = {each.number: outline.columns(each.number) for each in attempts}
    return [
        {"attempt": number, **dataclasses.asdict(event)}
        for number, columns in journals.items()
        for event in columns.events(kind, columns.places(kind)[0])
    ]


def _checkpoint(saved: SavedCheckpoint) -> dict[str, Any]:
    return {
        "name": saved.name,
        "step": saved.step,
        "kind": saved.kind,
        "healthy": saved.healthy,
        "size": sum(file["size"] for file in saved.manifest["files"].values()),
        "metrics": saved.metrics,
    }
