"""The real W&B client: offline, and against a loopback stand-in for resuming and tags, which offline lacks."""

import functools
import gzip
import http.server
import json
import struct
import threading
import time

import pytest
import torch

import pillion
from tests import toys, trackers
from tests.harness import Child, in_child
from tests.history.written import Written
from tests.waiting import wait_until

_BLOCK, _HEADER = 32768, 7


def records(folder):
    """Offline runs, oldest first. A .wandb file is a LevelDB log of the client's own protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, record = path.read_bytes(), _HEADER, b""
        while at + _HEADER <= len(data):
            if (room := _BLOCK - at % _BLOCK) < _HEADER:
                at += room
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            record, at = record + data[at + _HEADER : at + _HEADER + length], at + _HEADER + length
            if kind in (1, 4):  # a whole record, or the last piece of one
                yield Record.FromString(record)
                record = b""


def of_kind(found, kind):
    return [getattr(each, kind) for each in found if each.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def curve(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def test_after_three_kills_there_is_one_run_with_the_references_values(path):
    expected = trackers.killed_three_times(path, pillion.Wandb)
    found = list(records(path))
    rows = [as_dict(each.item) for each in of_kind(found, "history")]
    assert {each.run_id for each in of_kind(found, "run")} == {pillion.open(path).id}
    assert {name: curve(rows, name) for name in expected} == expected
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert {each.step_metric for each in of_kind(found, "metric") if each.glob_name == "*"} == {"step"}
    assert [each.exit_code for each in of_kind(found, "exit")] == [1, 1, 1, 0]


def test_sync_sends_config_media_and_odd_names(path):
    trackers.log_everything(path)
    before = set(path.parent.iterdir())
    outcome = trackers.sync(path.parent, path, "--to", "wandb", "--set", 'tags=["a"]', "--set", "project=vision")
    assert (outcome.returncode, "sent 10 events to" in outcome.stdout) == (0, True), outcome.stderr
    found = list(records(path))
    (run,), rows = of_kind(found, "run"), [as_dict(each.item) for each in of_kind(found, "history")]
    assert (run.project, run.display_name, run.tags) == ("vision", "run", ["a"])
    assert trackers.CONFIG.items() <= as_dict(item for each in of_kind(found, "config") for item in each.update).items()
    assert [curve(rows, name)[0] for name in ("recall@5", "logged/step", "logged/_step")] == [(1, 1), (1, 5), (1, 6)]
    assert (rows[-1]["spread.values"], rows[-1]["spread.bins"]) == ([1, 2, 0, 1], [0, 1, 2, 3, 4])
    stored = {each.suffix: each for each in path.glob("wandb/offline-run-*/files/media/**/*") if each.is_file()}
    assert stored.keys() == {".png", ".gif", ".html", ".txt"}
    assert "&lt;/script&gt; =1+1 [red]" in stored[".html"].read_text()
    assert {each.name for each in set(path.parent.iterdir()) - before} <= {"wandb-home"}


def _keeping_the_best(path):
    trackers.settle_in(path.parent)
    model, optimizer = toys.learner()
    with pillion.Run(path, plugins=[pillion.Wandb(), pillion.KeepBest(metric="val", mode="min")]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(3):
            toys.update(run, model, optimizer, toys.random_batch())
            run.score(val=(step - 1) ** 2)


def test_the_best_weights_are_uploaded_without_the_optimizer(path):
    from safetensors.torch import load_file

    outcome = in_child(_keeping_the_best, path)
    assert (outcome.code, outcome.warnings) == (0, []), outcome.output
    (artifact,) = of_kind(records(path), "artifact")
    (entry,) = artifact.manifest.contents
    assert (entry.path, "best" in artifact.aliases) == ("model.safetensors", True)
    assert json.loads(artifact.metadata) == {"step": 2, "scores": {"val": 0}}
    assert torch.equal(load_file(entry.local_path)["0.weight"], pillion.open(path).load("model", 2)["0.weight"])


class StandIn(http.server.ThreadingHTTPServer):
    """As much of W&B's server as holds one run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.names, self.rows, self.tags, self.summary, self.tags_are_down = set(), [], [], "{}", False
        self.refusals, self.refuses_files = 0, False

    def query(self, text, variables):
        owner = {"id": "1", "name": "team"}
        run = {"id": "1", "name": next(iter(self.names), ""), "displayName": "run", "tags": self.tags, "config": "{}"}
        if "upsertBucket" in text:
            self.names.add(variables["name"])
            self.tags = self.tags if variables.get("tags") is None else variables["tags"]
            project = {"id": "1", "name": "pillion", "entity": owner}
            return {"upsertBucket": {"bucket": run | {"name": variables["name"], "project": project}}}
        if "RunResumeStatus" in text:
            counts = {"historyLineCount": len(self.rows), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]), "eventsTail": "[]"}
            held = run | counts | tails | {"summaryMetrics": self.summary, "wandbConfig": '{"t": {}}'}
            return {"model": {"id": "1", "name": "pillion", "entity": owner, "bucket": held if self.names else None}}
        if "createRunFiles" in text:
            places = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": places}}
        if "query Run(" in text and not self.tags_are_down:
            more = {"state": "running", "sweepName": None, "projectId": "1", "historyLineCount": len(self.rows)}
            return {"project": {"run": run | more}}
        return {"viewer": {"id": "1", "entity": "team", "username": "someone"}} if "viewer" in text else {}

    def stream(self, files):
        """Returns whether it took them."""
        rows = files.get("wandb-history.jsonl", {}).get("content", ())
        if rows and self.refusals:
            self.refusals -= 1
            return False
        self.rows += map(json.loads, rows)
        self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]
        return True


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, data = self.rfile.read(int(self.headers["Content-Length"])), {}
        is_taken = self.command == "POST" or not self.server.refuses_files
        if self.command == "POST":
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            if "query" in request:
                data = {"data": self.server.query(request["query"], request.get("variables"))}
            else:
                is_taken = self.server.stream(request.get("files") or {})
        self.send_response(200 if is_taken else 403)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass


def online(url):
    return {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}


@pytest.fixture
def server():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def _training(path, url, steps):
    trackers.settle_in(path.parent, **online(url))
    with pillion.Run(path, plugins=[pillion.Wandb(poll=0.2, tags=["mine"])], defaults=False) as run:
        for step in run.steps(steps):
            run.log(loss=step)
            time.sleep(0.05 if steps is None else 0)


def test_the_stop_tag_pauses_and_the_resume_goes_on_in_the_same_run(path, server):
    child = Child(_training, path, server.url, None)
    wait_until(lambda: server.tags == ["mine"])
    server.tags = ["mine", "stop"]
    outcome = child.wait()
    assert (outcome.code, outcome.warnings, pillion.open(path).status) == (75, [], "paused"), outcome.output
    assert server.tags == ["mine"]
    steps = pillion.open(path).step + 5
    assert in_child(_training, path, server.url, steps).warnings == []
    assert server.names == {pillion.open(path).id}
    assert curve(server.rows, "loss") == [(step + 1, step) for step in range(steps)]


def _training_until(path, url, told):
    trackers.settle_in(path.parent, **online(url), WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL="1")
    with pillion.Run(path, plugins=[pillion.Wandb()], defaults=False) as run:
        for step in run.steps(None):
            run.log(loss=step)
            time.sleep(0.02)
            if told.exists():
                run.finish()


@pytest.mark.usefixtures("only_long")
def test_after_a_refusal_the_run_warns_and_catches_up_while_it_trains(path, server, tmp_path):
    server.refusals = 1
    child = Child(_training_until, path, server.url, tmp_path / "enough")
    try:
        wait_until(lambda: server.rows)
    finally:
        (tmp_path / "enough").touch()
    (warning,) = child.wait().warnings
    assert "Wandb failed" in warning and "403" in warning
    assert curve(server.rows, "loss") == [(step + 1, step) for step in range(pillion.open(path).step)]
    assert len(list(path.glob("wandb/run-*"))) == 1


def test_a_refusal_of_the_last_rows_is_made_up_for_before_the_run_ends(path, server):
    server.refusals = 1
    (warning,) = in_child(_training, path, server.url, 3).warnings
    assert "403" in warning and curve(server.rows, "loss") == [(1, 0), (2, 1), (3, 2)]


@pytest.mark.usefixtures("only_long")
def test_sync_fails_when_refused_and_then_sends_what_did_not_arrive(path, server):

    def sync():
        return trackers.sync(path.parent, path, "--to", "wandb", **online(server.url))

    with Written(path) as attempt:
        for step in range(1, 1201):
            attempt.log(step, loss=step)
    server.refusals = 1
    assert (outcome := sync()).returncode == 2 and "403" in outcome.stderr
    server.refuses_files = True
    assert (outcome := sync()).returncode == 1 and "a file could not be sent" in outcome.stderr
    del server.rows[700:]  # as when the summary comes with the first part of an upload, and the second is refused
    sync()
    assert sorted(set(curve(server.rows, "loss"))) == [(step, step) for step in range(1, 1201)]
    assert len(server.rows) < 1500


def test_training_goes_on_when_the_tags_cannot_be_polled(path, server):
    server.tags_are_down = True
    outcome = in_child(
        trackers.train_while_it_hangs, path, functools.partial(pillion.Wandb, poll=0.1), online(server.url)
    )
    assert len(outcome.warnings) == 1 and "Wandb failed" in outcome.warnings[0]
    assert pillion.open(path).status == "finished"


def test_training_goes_on_while_the_server_hangs(path):
    with trackers.silent_server() as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        outcome = in_child(trackers.train_while_it_hangs, path, pillion.Wandb, online(url))
    (warning,), (steps, children) = outcome.warnings, outcome.value
    assert "Wandb failed: it has not answered" in warning and steps > 10 and children == 0


def test_a_tag_that_wandb_would_refuse_is_refused_at_once():
    with pytest.raises(pillion.PillionError, match="at most 64 characters"):
        pillion.Wandb(tags=["x" * 65])
