"""Long collections of plain values come back with every type and bit, from a few arrays."""

import collections
import json
import math
import random

import numpy as np
import pytest

import pillion
from tests.harness import assert_exact
from tests.roundtrip import restore, save

N = 1500
Transition = collections.namedtuple("Transition", "state reward done")

REGULAR = {
    "tuples": lambda i: (i, i * 0.5, i % 3 == 0),
    "named tuples": lambda i: Transition((i, -i), -0.0 if i % 2 else math.nan, False),
    "lists": lambda i: [i, [0.5, math.inf]],
    "dicts": lambda i: {"step": i, "at": (1.0, 2.0)},
    "NumPy scalars": lambda i: (np.int8(i % 100), np.float32(i / 3), np.bool_(i % 2), np.float64(i)),
}
IRREGULAR = {
    "mixed columns": lambda i: (f"é{i}\ud800", i if i % 2 else 1.0, None if i % 5 else True, 1 << (i % 70)),
    "ragged": lambda i: (i, list(range(i % 70))),
    "other keys": lambda i: {"a": 1, "b": 2} if i % 2 else {"b": 2, "a": 1},
    "integer keys": lambda i: {1: i},
    "empty rows": lambda i: (),
    "one array": lambda i: (i, np.arange(2) if i == 700 else None),
    "deep": lambda i: (((((i,),),),),),
}


def manifest(path):
    return json.loads((path / "checkpoints/latest/manifest.json").read_text())


@pytest.mark.parametrize("container", [list, lambda rows=(): collections.deque(rows, 2 * N)], ids=["list", "deque"])
@pytest.mark.parametrize("kind", REGULAR | IRREGULAR)
def test_rows_come_back_as_they_were_into_the_same_container(path, kind, container):
    rows, live = container(map((REGULAR | IRREGULAR)[kind], range(N))), container()
    save(path, lambda s: s.buffer.extend(rows), buffer=container())
    assert restore(path, buffer=live).buffer is live and repr(live) == repr(rows)
    assert repr(pillion.open(path).load("buffer")) == repr(rows).replace("Transition", "Record")
    if kind in REGULAR:
        assert manifest(path)["features"] == ["columns"] and len(json.dumps(manifest(path)["parts"]["buffer"])) < 2000


@pytest.mark.parametrize("make", [dict, collections.Counter, lambda: collections.defaultdict(float)])
def test_a_table_with_tuples_for_keys(path, make):
    table = make()
    dict.update(table, {(i % 50, str(i // 50)): i / 7 for i in reversed(range(N))})
    save(path, lambda s: dict.update(s.table, table), table=make())
    assert repr(restore(path, table=make()).table) == repr(table) and manifest(path)["features"] == ["columns"]


def test_a_short_collection_needs_no_newer_reader(path):
    save(path, buffer=[(i, 0.5) for i in range(1000)])
    assert manifest(path)["features"] == []


def rows_that_the_script_refers_to(run, here):
    table, records = [[0, 0] for _ in range(N)], [{"id": i} for i in range(N)]
    s = run.track(table=table, order=list(records), seen=[])
    first = table[0]
    for step in run.steps(4):
        first[0] += 1
        random.shuffle(s.order)
        s.seen += [{"id": each["id"], "first": records[0]["id"]} for each in s.order]
        here(step)
    return table, records, s.seen


def test_rows_that_the_script_still_refers_to_keep_their_identity(path):
    assert_exact(rows_that_the_script_refers_to, path, [2])
