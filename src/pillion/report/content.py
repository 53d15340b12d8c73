"""Gathers what the page shows, as plain values."""

import base64
import json
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pillion.events import Media
from pillion.history import media, table
from pillion.history.changes import timelines
from pillion.history.details import details
from pillion.history.outline import Outline
from pillion.report import downsample, marks
from pillion.store import files

BUCKETS, FEWEST_BUCKETS, MOST_BUCKETS = 40_000, 60, 4000
"""For all curves together, and for each."""
HISTOGRAMS, MOST_HISTOGRAMS = 4000, 100
MEDIA_BYTES, MOST_MEDIA, MOST_TEXT = 8 << 20, 24, 20_000

_SHOWN = {"image/png", "image/jpeg", "image/gif", "image/webp", "video/mp4", "video/webm"}
"""Any other file is only offered for download, so that the browser never interprets it."""

Reel = tuple[dict[str, Any], Path, str, list[Media]]
"""The media of one name: the run's entry, its folder, the name and the events."""


def content(outlines: list[Outline]) -> dict[str, Any]:
    runs: list[dict[str, Any]] = [details(each) | marks.of(each) | {"histograms": [], "media": []} for each in outlines]
    _add_curves(runs, outlines)
    reels: list[Reel] = []
    for run, outline in zip(runs, outlines, strict=True):
        named: dict[tuple[str, bool], list[Media]] = defaultdict(list)
        for event in outline.events(Media):
            named[event.name, event.kind == "histogram"].append(event)
        reels += [(run, outline.folder.path, name, events) for (name, _), events in named.items()]
    _add_histograms([reel for reel in reels if reel[3][0].kind == "histogram"])
    _add_media([reel for reel in reels if reel[3][0].kind != "histogram"])
    for run in runs:
        run["extent"] = _extent(run)
    configs = [table.flattened(run.pop("config")) for run in runs]
    return {"made": time.time(), "runs": runs, "config": _settings(configs, list(map(timelines, outlines)))}


def _settings(configs: list[dict[str, Any]], held: list[dict[tuple[str, str], Any]]) -> list[dict[str, Any]]:
    """A row for each config key, and for each setting that has changed. It has each run's first and later values."""
    differing, rows = set(table.differing(configs)), []
    keys = [*(("config", key) for config in configs for key in config), *(key for each in held for key in each)]
    for of, key in dict.fromkeys(keys):
        lines = [each.get((of, key), []) for each in held]
        firsts = [
            _setting(line[0][1]) if line else _setting(config[key]) if of == "config" and key in config else None
            for line, config in zip(lines, configs, strict=True)
        ]
        later = [[{"step": step, "value": _setting(value)} for step, value in line[1:]] for line in lines]
        rows.append({"key": key, "of": of, "differs": key in differing or any(lines), "values": firsts, "later": later})
    return rows


def _setting(value: Any) -> str:
    return _cut(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 2000)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def _add_curves(runs: list[dict[str, Any]], outlines: list[Outline]) -> None:
    curves = [
        (metric, outline, counts[metric["name"]])
        for run, outline, counts in zip(runs, outlines, map(Outline.counts, outlines), strict=True)
        for metric in run["metrics"]
    ]
    budgets = downsample.shares([count for *_, count in curves], BUCKETS, FEWEST_BUCKETS, MOST_BUCKETS)
    for (metric, outline, _), buckets in zip(curves, budgets, strict=True):
        steps, values = outline.series(metric["name"])
        metric.update(downsample.curve(np.asarray(steps), np.asarray(values), buckets))


def _extent(run: dict[str, Any]) -> int:
    """The last step that has anything to draw. One that raised is not counted, but what it logged is there."""
    steps = [run["step"], *(each["last_step"] for each in run["history"]), *(each["last"] for each in run["skips"])]
    steps += [each["step"] for each in (*run["metrics"], *run["rollbacks"])]
    return max(*steps, *(item["step"] for each in run["histograms"] for item in each["items"]), 0)


def _add_histograms(reels: list[Reel]) -> None:
    for run, _, name, events in reels:
        sound = [event for event in events if _is_histogram(event.data)]
        chosen = downsample.spread(len(sound), min(max(HISTOGRAMS // len(reels), 4), MOST_HISTOGRAMS))
        if chosen:
            items = [{**sound[at].data, "step": sound[at].step} for at in chosen]
            run["histograms"].append({"name": name, "count": len(sound), "items": items})


def _is_histogram(data: dict[str, Any]) -> bool:
    counts = data.get("counts")
    numbers = [data.get("min"), data.get("max"), *counts] if isinstance(counts, list) and counts else [None]
    return all(isinstance(each, int) or (isinstance(each, float) and math.isfinite(each)) for each in numbers)


def _add_media(reels: list[Reel]) -> None:
    """Each name gets its newest item before any gets a second, until the budget is spent."""
    queue = []
    for run, folder, name, events in reels:
        items: list[dict[str, Any]] = []
        run["media"].append({"name": name, "count": len(events), "items": items})
        chosen = downsample.spread(len(events), MOST_MEDIA)[::-1]
        queue += [(rank, items, folder, events[at]) for rank, at in enumerate(chosen)]
    left = MEDIA_BYTES
    for rank, items, folder, event in sorted(queue, key=lambda each: each[0]):
        item = _item(folder, event, left)
        size = len(item.get("base64") or item.get("text") or "")
        if rank == 0 or (0 < size <= left):
            items.insert(0, item)
            left -= size


def _item(folder: Path, event: Media, room: int) -> dict[str, Any]:
    item: dict[str, Any] = {"step": event.step, "caption": _cut(str(event.data.get("caption") or ""), 500)}
    if "path" not in event.data:
        return {**item, "text": _cut(str(event.data.get("text", "")), MOST_TEXT)}
    if (path := media.file_of(folder, event)) is None:
        return {**item, "note": "The file is not in the run's media folder."}
    with files.explained("read", path):
        if (size := path.stat().st_size) * 4 / 3 > room:
            return {**item, "note": f"Too large for the report ({size:,} bytes): {path.relative_to(folder)}"}
        mime = str(event.data.get("mime"))
        shown = {"mime": mime if mime in _SHOWN else None, "name": path.name, "size": size}
        return {**item, **shown, "base64": base64.b64encode(path.read_bytes()).decode()}
