"""What is past a limit is refused under a cap on memory and time, and what is just within one comes back whole."""

import collections
import dataclasses
import functools
import math
import resource
import time
from pathlib import Path

import numpy as np
import pytest

import pillion
from pillion.store import documents, limits
from tests.chaos.fuzzing import sealing
from tests.chaos.fuzzing.driver import cap_memory
from tests.chaos.fuzzing.haste import quick_runs
from tests.harness import folder_state, in_child

SECONDS, BYTES = 5, 600_000_000
HUGE = 8 << 30
"""Of a sparse file, which takes no room."""


@pytest.fixture(autouse=True)
def _quick():
    with quick_runs():
        yield


def nested(depth, wrap=lambda each: {"x": each}):
    return functools.reduce(lambda each, _: wrap(each), range(depth), 0.5)


def wide(width, value):
    return dict.fromkeys(range(width), value)


@dataclasses.dataclass
class Holder:
    rows: list


def train(path, *, state=0, metrics=None, plugins=(), steps=1, **options):
    with pillion.Run(path, plugins=plugins, defaults=False, **options) as run:
        s = run.track(state=state)
        for _ in run.steps(steps):
            run.log(metrics or {"loss": 1.0})
    return s.state


class Labelling(pillion.Plugin):
    def checkpoint_labels(self, run, kind):
        return self.labels


def labelling(labels):
    plugin = Labelling()
    plugin.labels = labels
    return [plugin]


def swollen(path, name):
    """A run in which one file goes on with gigabytes of zeros."""
    train(path)
    with next(path.glob(name)).open("r+b") as file:
        file.truncate(HUGE)
    return path


def written(path, suffix, data, size=None):
    with (path := path.with_suffix(suffix)).open("wb") as file:
        file.write(data.encode() if isinstance(data, str) else data)
        file.truncate(size)
    return path


def load_deep_structure(path):
    train(path)
    checkpoint = pillion.open(path).checkpoint().path
    document = sealing.read_manifest(checkpoint)
    document["parts"]["state"]["structure"] = nested(150, lambda each: [each])
    sealing.write_manifest(checkpoint, document)
    pillion.open(path).load("state")


def endless(path):
    (link := path.with_suffix(".yaml")).symlink_to("/dev/zero")
    return link


ALIASES = "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
MERGES = f"a: &a {dict.fromkeys(range(1000), 0)}\nb: {{<<: [{'*a, ' * 2000}]}}"
DEEP, TOO_DEEP = limits.DEPTH + 1, f"{limits.DEPTH} levels"

PAST = {
    "deep config": (lambda path: train(path, config=nested(DEEP)), TOO_DEEP),
    "config that holds a dataset": (lambda path: train(path, config={"x": np.broadcast_to(0, HUGE)}), "1,000,000"),
    "config of long text": (lambda path: train(path, config={"x": ["x" * 1_000_000] * 10_000}), "20 MB"),
    "deep state": (lambda path: train(path, state=nested(DEEP)), TOO_DEEP),
    "deep key": (lambda path: train(path, state={nested(500, lambda each: (each,)): 0}), TOO_DEEP),
    "shared lists": (lambda path: train(path, state=nested(29, lambda each: [each] * 2)), "500,000,000"),
    "wide shared lists in an object": (
        lambda path: train(path, state=[pillion.attrs(Holder(nested(3, lambda each: [each] * 2000)), "rows")]),
        "500,000,000",
    ),
    "shared metrics": (lambda path: train(path, metrics=nested(3, lambda each: wide(2000, each))), "1,000,000"),
    "deep metric": (lambda path: train(path, metrics=nested(DEEP + 1)), TOO_DEEP),
    "long text": (lambda path: train(path, metrics={"x": "x" * (limits.TEXT_LENGTH + 1)}), "10,000,000"),
    "deep labels": (lambda path: train(path, plugins=labelling(nested(DEEP))), TOO_DEEP),
    "labels that are no JSON": (lambda path: train(path, plugins=labelling({"x": object()})), "plain JSON"),
    "labels under a reserved name": (lambda path: train(path, plugins=labelling({"best": True})), "labels.best"),
    "huge manifest": (lambda path: train(swollen(path, "checkpoints/step*/manifest.json")), "1,000 MB"),
    "huge record": (lambda path: pillion.open(swollen(path, "run.json")).config, "100 MB"),
    "huge line, forwards": (lambda path: list(pillion.open(swollen(path, "attempts/*/*.jsonl")).events()), "100 MB"),
    "huge line, backwards": (lambda path: train(swollen(path, "attempts/*/*.jsonl")), "100 MB"),
    "deep structure": (load_deep_structure, TOO_DEEP),
    "huge header": (
        lambda path: pillion.model_info(written(path, ".safetensors", (HUGE // 2).to_bytes(8, "little") + b"{", HUGE)),
        "header",
    ),
    "huge plugin file": (lambda path: pillion.load_plugins(written(path, ".toml", "", HUGE)), "1 MB"),
    "endless plugin file": (lambda path: pillion.load_plugins(endless(path)), "1 MB"),
    "aliases": (lambda path: pillion.load_plugins(written(path, ".yaml", ALIASES)), "100,000 values"),
    "wide YAML": (lambda path: pillion.load_plugins(written(path, ".yaml", f"[{'1,' * 400_000}]")), "100,000 values"),
    "merges": (lambda path: pillion.load_plugins(written(path, ".yaml", MERGES)), "1,000,000 values"),
    "deep YAML": (lambda path: pillion.load_plugins(written(path, ".yaml", "[" * 500_000)), TOO_DEEP),
    "deep TOML": (lambda path: pillion.load_plugins(written(path, ".toml", "a = " + "[" * 150_000)), TOO_DEEP),
    "long dotted key": (lambda path: pillion.load_plugins(written(path, ".toml", "a." * 400_000 + "a = 1")), TOO_DEEP),
    "huge config file": (lambda path: pillion.diff(written(path, ".json", "", HUGE), {}), "20 MB"),
    "aliases in a config file": (lambda path: pillion.diff(written(path, ".yaml", ALIASES), {}), "1,000,000 values"),
    "wide TOML": (lambda path: pillion.diff(written(path, ".toml", f"a = [{'1,' * 5_000_000}]"), {}), "1,000,000"),
    "wide JSON": (lambda path: pillion.diff(written(path, ".json", f"[{'{},' * 6_000_000}]"), {}), "1,000,000"),
}
SLOW = {"shared metrics", "wide TOML", "wide JSON"}


def refusal(name, path):
    cap_memory(BYTES)
    resource.setrlimit(resource.RLIMIT_CPU, (limit := math.ceil(time.process_time()) + SECONDS, limit))
    with quick_runs(), pytest.raises(pillion.PillionError) as caught:
        PAST[name][0](path)
    return str(caught.value)


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit_it_is_refused_under_a_cap_on_memory_and_time(name, path, long):
    if name in SLOW and not long:
        pytest.skip("part of `make chaos`")
    outcome = in_child(refusal, name, path)
    assert outcome.code == 0, outcome.output
    assert PAST[name][1] in outcome.value
    assert len(outcome.value) < 1000


Box = collections.namedtuple("Box", "inside")


@pytest.mark.parametrize("wrap", [lambda each: {0: each}, lambda each: (each,), Box])
def test_the_deepest_state_resumes(wrap, path):
    train(path, state=(state := nested(limits.DEPTH, wrap)))
    assert train(path, state=None, steps=2) == state


def test_the_deepest_key_config_metric_and_labels_are_read_back(path):
    deepest, state = nested(limits.DEPTH), {nested(limits.DEPTH - 1, lambda each: (each,)): 0}
    train(path, state=state, config=deepest, metrics=deepest, plugins=labelling(deepest))
    run = pillion.open(path)
    assert (run.load("state"), run.config, run.checkpoint().labels) == (state, deepest, deepest)
    assert run.metric("/".join("x" * limits.DEPTH)).values.tolist() == [0.5]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".yaml", "a: [1, 2,] # ,,,,,,\nb: {c: ',,,,,,'}"),
        (".json", '{"a": [1, 2,], /* ,,,,,, */ "b": {"c": ",,,,,,"}} // ,,,,,,'),
        (".toml", "a = [1, 2,] # ,,,,,,\n[b]\nc = '''\n,,,,,,'''"),
        (".toml", 'a = [1, 2,]\nb.c = """\\\n,,,,,,"""'),
    ],
)
def test_a_file_with_as_many_values_as_are_allowed_is_read(suffix, text, path):
    assert documents.read(written(path, suffix, text), most_values=5) == {"a": [1, 2], "b": {"c": ",,,,,,"}}
    with pytest.raises(pillion.UsageError, match="more than 4 values"):
        documents.read(written(path, suffix, text), most_values=4)


def _attributes_taken(path):
    cap_memory(BYTES)
    train(path, state=pillion.attrs(Holder(nested(29, lambda each: [each] * 2))))
    return pillion.open(path).load("state")


def test_shared_lists_are_left_out_where_all_attributes_are_asked_for(path):
    outcome = in_child(_attributes_taken, path)
    assert outcome.value == {} and "leaves out rows (list)" in outcome.output


def test_an_integer_that_json_parsers_refuse_does_not_spoil_the_run(path):
    train(path, config={"seed": 10**5000}, state=10**5000)
    assert train(path, config={"seed": 10**5000}, steps=2) == 10**5000


def test_an_event_that_readers_would_refuse_becomes_a_notice(path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_BYTES", 10_000)
    train(path, metrics={"x" * 10_000: 1.0})
    notices = [each.message for each in pillion.open(path).events() if each.type == "notice"]
    assert len(notices) == 1 and "A metrics event was left out" in notices[0]
    assert pillion.open(path).status == "finished"


def test_a_manifest_that_readers_would_refuse_is_not_written(path, monkeypatch):
    monkeypatch.setattr(limits, "MANIFEST_BYTES", 100_000)
    train(path, state=(state := []))
    before = folder_state(path / "checkpoints")
    with pytest.raises(pillion.StorageError, match="Keep large data in arrays"), pillion.Run(path) as run:
        run.track(state=state)
        for _ in run.steps(2):
            state.append("x" * 100_000)
    assert folder_state(path / "checkpoints") == before


def test_the_manual_states_each_limit():
    table = (Path(__file__).parents[2] / "docs/format.md").read_text().partition("## Limits")[2]
    for name, value in vars(limits).items():
        if name.isupper():
            assert (f"{value // 1_000_000:,} MB" if name.endswith("BYTES") else f"{value:,} ") in table, name
