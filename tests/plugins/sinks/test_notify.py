"""`Notify`, with Apprise and a server on the loopback interface."""

import contextlib
import http.server
import json
import random
import subprocess
import sys
import threading
import traceback

import pytest

import pillion
from pillion.plugins.sinks import notify

SECRET = "s3cr" + "3t-path"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.received.set()
        self.server.may_answer.wait()
        with contextlib.suppress(OSError):
            self.send_response(self.server.status)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.status = [], 200
        server.received, server.may_answer = threading.Event(), threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}/{SECRET}"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def train(path, *plugins, step=lambda: None):
    with pillion.Run(path, plugins=plugins, defaults=False) as run:
        run.track(value=0)
        for _ in run.steps(3):
            step()


def test_it_tells_once_that_a_run_has_finished_and_only_what_was_asked_for(path, server):
    with pytest.raises(ZeroDivisionError):
        train(path, pillion.Notify(to=server.url, on="finished"), step=lambda: 1 / 0)
    for _ in range(2):
        train(path, pillion.Notify(server.url))
    ((title, tone, body),) = [(each["title"], each["type"], each["message"]) for each in server.messages]
    assert (title, tone) == ("run finished", "success") and body.startswith(f"{path} finished at step 3")


def test_a_failure_is_told_and_the_url_is_recorded_nowhere(tmp_path, server):
    (tmp_path / "train.py").write_text(f"""
import sys, pillion
url = {server.url!r}
plugin = pillion.Notify(to=[url])
print(plugin)
with pillion.Run("run", config={{"tell": sys.argv[1]}}, plugins=[plugin]) as run:
    run.track(value=0)
    for step in run.steps(3):
        run.save()
        if step == 2:
            raise OSError(f"no way to {{url}}")
""")
    done = subprocess.run([sys.executable, "train.py", server.url], cwd=tmp_path, capture_output=True, text=True)
    (message,) = server.messages
    assert message["type"] == "failure" and message["message"].endswith("OSError: no way to ***")
    assert "Notify(" in done.stdout and SECRET not in done.stdout
    files = [each for each in (tmp_path / "run").rglob("*") if each.is_file()]
    assert "train.py" in [each.name for each in files]
    assert [each for each in files if SECRET.encode() in each.read_bytes()] == []


def test_a_stall_is_told_and_a_refusal_costs_one_warning_and_no_random_number(path, server):
    server.status = 500
    before = random.getstate()
    plugins = pillion.Notify(to=server.url, on=["stalled"]), pillion.Watchdog(after="0.1 s")
    with pytest.warns(pillion.PillionWarning, match="Notify could not send the message that the run stalled") as caught:
        train(path, *plugins, step=server.received.wait)
    assert len(caught) == 1 and SECRET not in str(caught[0].message)
    assert "No step has ended" in server.messages[0]["message"] and "File" not in server.messages[0]["message"]
    assert (pillion.open(path).status, random.getstate()) == ("finished", before)


def test_a_service_that_hangs_is_given_up(path, server, monkeypatch):
    monkeypatch.setattr(notify, "PATIENCE", 1)
    server.may_answer.clear()
    with pytest.warns(pillion.PillionWarning, match="gave up the message that the run finished"):
        train(path, pillion.Notify(to=server.url))
    assert pillion.open(path).status == "finished"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"to": f"nothing://{SECRET}"}, "cannot use URL 1 of 1"),
        ({"to": {"url": SECRET}}, "takes a URL"),
        ({"to": []}, "takes a URL"),
        ({"to": f"json://127.0.0.1/{SECRET}", "on": ["done"]}, "'diverged', 'failed'"),
    ],
)
def test_bad_options_are_refused_without_quoting_the_url(options, problem, caplog):
    with pytest.raises(pillion.UsageError, match=problem) as refusal:
        pillion.Notify(**options)
    assert SECRET not in "".join(traceback.format_exception(refusal.value)) + caplog.text
