"""ls, show, watch, compare, pause, verify and fork, as a person or a script uses them."""

import csv
import io
import math
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import pillion
from pillion.cli import curves
from pillion.errors import Paused
from pillion.run.checkpoints import find
from pillion.store import index
from pillion.store.folder import RunFolder
from tests.cli.shell import PILLION, call
from tests.harness import Child, flip_byte, folder_state
from tests.history.written import HOSTILE, replace_bytes
from tests.waiting import wait_until

READERS = ("ls", "show", "watch", "compare", "verify", "report")


def train(path, lr=0.5, steps=8):
    plugins = [pillion.Checkpoint(every=2, keep=9)]
    with pillion.Run(path, config={"lr": lr, "model": {"depth": 2}}, plugins=plugins, defaults=False) as run:
        s = run.track(weights=np.ones(2))
        for step in run.steps(steps):
            s.weights *= 1 - lr
            run.log(loss=s.weights[0])
            run.score(val={"loss": abs(step - 5) + lr, "accuracy": step * lr / 10, "other": step})


def train_for_ever(path):
    with pillion.Run(path) as run:
        for step in run.steps(None):
            run.log(loss=1 / (1 + step))
            time.sleep(0.002)


def on_a_terminal(*arguments, until=lambda shown: None, **variables):
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    environment |= {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "30", **variables}
    shown = b""
    with subprocess.Popen([*PILLION, *map(str, arguments)], stdout=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen:
            try:
                while chunk := screen.read(1 << 16):
                    shown += chunk
                    until(shown.decode(errors="ignore"))
            except OSError:  # how Linux says that the other end has closed
                pass
    return process.returncode, shown.decode()


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("runs/a", 0.5)
    train("runs/b", 0.25)


@pytest.fixture
def live(path):
    child = Child(train_for_ever, path)
    wait_until(lambda: RunFolder(path).holds_run() and pillion.open(path).step > 2)
    yield child
    child.process.kill()
    child.process.join()


def test_ls_lists_the_runs_below_here_with_their_latest_numbers(sweep):
    header, first, second = call("ls").rows()
    assert header[:3] + header[-4:] == ["run", "status", "step", "loss", "val/loss", "val/accuracy", "val/other"]
    assert first[:4] + first[-4:] == ["runs/a", "finished", "8", "1", "0.003906", "2.5", "0.35", "7"]
    assert second[0] == "runs/b"
    assert call("ls", "runs/*", "--json").json() == pillion.table("runs")


def test_ls_goes_on_past_a_damaged_run_and_fails(sweep):
    Path("runs/a/run.json").write_text("[]")
    result = call("ls", "runs")
    assert (result.code, [row[0] for row in result.rows()]) == (1, ["run", "runs/b"])
    assert re.fullmatch(r"pillion: warning: \S+runs/a/run.json is damaged.*\n", result.err)


def test_show_tells_how_the_run_did(sweep):
    shown = call("show", "runs/a").out
    for words in (
        "runs/a  finished at step 8 of 8",
        "goodput",
        "min 0.5 at step 6",
        "step-00000008-",
        "model.depth  2",
    ):
        assert words in shown
    found = call("show", "runs/a", "--json").json()
    assert {each["name"]: each["best"] for each in found["metrics"]} == {
        "loss": None,
        "val/loss": {"mode": "min", "step": 6, "value": 0.5},
        "val/accuracy": {"mode": "max", "step": 8, "value": 0.35},
        "val/other": None,
    }
    assert [each["step"] for each in found["checkpoints"]] == [2, 4, 6, 8]
    assert sum(found["time"].values()) == pytest.approx(found["seconds"], abs=1e-3)


def test_compare_puts_only_the_keys_that_differ_beside_the_best_scores(sweep):
    assert call("compare", "runs", "--csv").out == (
        "path,status,step,config.lr,min.val/loss,max.val/accuracy,last.val/other\n"
        "runs/a,finished,8,0.5,0.5,0.35,7.0\n"
        "runs/b,finished,8,0.25,0.25,0.175,7.0\n"
    )
    assert call("compare", "runs/a", "runs/b", "--max", "loss").rows() == [
        ["run", "status", "step", "lr", "max", "loss"],
        ["runs/a", "finished", "8", "0.5", "0.5"],
        ["runs/b", "finished", "8", "0.25", "0.75"],
    ]
    refused = call("compare", "runs", "--min", "val/los")
    assert refused.code == 2 and "Did you mean 'val/loss'" in refused.err


def test_the_direction_that_keep_best_was_given_wins_over_the_name(path):
    with pillion.Run(path, plugins=[pillion.KeepBest(metric="loss", mode="max")]) as run:
        run.track(count=0)
        for step in run.steps(3):
            run.score(loss=[1.0, 3.0, 2.0][step])
    assert call("compare", path, "--json").json()[0]["max.loss"] == 3.0


def test_fork_takes_a_step_or_a_name_and_the_script_goes_on_from_it(sweep):
    assert "at step 4 into runs/c" in call("fork", "runs/a", "runs/c", "--at", "4").out
    assert call("fork", "runs/a", "runs/d", "--at", pillion.open("runs/a").checkpoint(2).path).code == 0
    assert [pillion.open(f"runs/{name}").step for name in "cd"] == [4, 2]
    assert call("verify", "runs").code == 0
    train("runs/c")
    assert call("verify", "runs/c").code == 0
    assert pillion.open("runs/c").metric("loss").values.tolist() == [0.5**step for step in range(1, 9)]
    for arguments, words in (
        (["runs/b"], "already exists"),
        (["e", "--at", "3"], "It has:"),
        (["e", "--at", "x"], "--at"),
    ):
        refused = call("fork", "runs/a", *arguments)
        assert refused.code == 2 and words in refused.err


JOURNAL = "runs/a/attempts/0001/events.jsonl"


def lose_index_and_break_a_line():
    index.path_of(Path(JOURNAL)).unlink()
    replace_bytes(Path(JOURNAL), b'"loss":0.125', b'"loss":0.1x5')


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: flip_byte(next(Path("runs/a").glob("checkpoints/*04-0*/weights*"))), "weights.safetensors is damaged"),
        (lambda: next(Path("runs/a").glob("checkpoints/*04-0*/weights*")).unlink(), "weights.safetensors is missing"),
        (lambda: flip_byte(Path("runs/a/checkpoints/latest/manifest.json")), "manifest.json is damaged"),
        (lambda: shutil.rmtree("runs/a/checkpoints"), "was saved"),
        (lambda: replace_bytes(Path(JOURNAL), b'"loss":0.125', b'"loss":0.725'), "events.jsonl is damaged between"),
        (lambda: os.truncate(JOURNAL, 600), "events.jsonl is cut short"),
        (lambda: os.unlink(JOURNAL), "events.jsonl is missing"),
        (lose_index_and_break_a_line, "events.jsonl has a damaged line"),
        (lambda: flip_byte(index.path_of(Path(JOURNAL))), "events.index is damaged"),
        (lambda: Path("runs/a/run.json").write_text("{"), "run.json is damaged"),
    ],
)
def test_verify_names_the_damaged_file_and_changes_nothing(damage, words, sweep):
    assert call("verify", "runs", "runs/a/checkpoints/latest").code == 0
    damage()
    before = folder_state("runs")
    result = call("verify", "runs")
    assert result.code == 1 and words in result.out
    assert [each["ok"] for each in call("verify", "runs", "--json").json()] == [False, True]
    for command in READERS:
        assert call(command, "runs/a").code in (0, 1, 2)  # and no traceback
    assert folder_state("runs") == before


@pytest.mark.parametrize("command", [*READERS, "pause", "fork"])
def test_a_path_that_holds_no_run_gets_one_clear_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("file").write_text("text")
    Path("loop").symlink_to("loop")
    for path in ("missing", "empty", "file", "file/below", "loop", "none-*", "x" * 300, "~nobody-by-this-name"):
        result = call(command, path, *(["new"] if command == "fork" else []))
        assert (result.code, result.out) == (2, "")
        assert re.fullmatch(r"pillion: .* holds no run: .*\n", result.err)
    assert sorted(os.listdir()) == ["empty", "file", "loop"]


@pytest.mark.parametrize("command", ["ls", "verify", "compare", "report"])
def test_a_url_is_not_taken_for_a_missing_folder(command, tmp_path):
    result = call(command, f"file://{tmp_path}")
    assert result.code == 2 and "not a URL" in result.err and "pillion.open(url)" in result.err


def test_a_run_that_was_killed_before_its_first_event_is_shown_as_such(path, monkeypatch):
    path.mkdir()
    monkeypatch.chdir(path.parent)
    RunFolder(path).create({}, None)
    for _ in ("no attempt", "an empty journal"):
        assert [call(command, path).code for command in READERS] == [0, 0, 1, 0, 0, 0]
        assert call("ls", path).rows()[1][1:3] == ["killed", "0"]
        RunFolder(path).journal(RunFolder(path).claim_attempt()).touch()


def test_a_live_run_is_read_by_every_command_and_pauses_when_asked(live, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    for command in ("ls", "show", "compare", "verify", "report"):
        result = call(command, path)
        assert result.code == 0 and "warning" not in result.err
    assert call("ls", path, "--json").json()[0]["status"] == "running"
    paused = call("pause", path, "--wait")
    assert live.wait().code == 75
    assert (paused.code, paused.out) == (0, f"{path} is paused, at step {pillion.open(path).checkpoint().step}.\n")
    again = call("pause", path)
    assert again.code == 1 and "it is paused" in again.err


def test_a_pause_holds_only_for_the_attempt_that_it_was_meant_for(path):
    with pytest.raises(Paused), pillion.Run(path) as run:
        for step in run.steps(None):
            assert step or call("pause", path).code == 0
            time.sleep(0.01)
    with pillion.Run(path) as run:
        for _ in run.steps(pillion.open(path).step + 3):
            time.sleep(0.15)
    assert pillion.open(path).status == "finished"


def test_a_pause_waits_for_a_run_that_is_still_starting(live, path, monkeypatch):
    live.process.kill()
    live.process.join()
    find_source, results = find.find, []
    pauser = threading.Thread(target=lambda: results.append(call("pause", path).code))

    def find_slowly(*arguments):
        pauser.start()
        pauser.join(0.5)
        return find_source(*arguments)

    monkeypatch.setattr(find, "find", find_slowly)
    with pytest.raises(Paused), pillion.Run(path, defaults=False) as run:
        for _ in run.steps(5000):
            time.sleep(0.01)
    pauser.join()
    assert results == [0]


def test_watch_draws_curves_on_a_terminal_until_the_run_ends(live, path):
    braille = re.compile("[\u2801-\u28ff]")
    code, shown = on_a_terminal("watch", path, until=lambda shown: braille.search(shown) and call("pause", path))
    assert code == 0 and braille.search(shown)
    assert shown.index("running") < shown.rindex("paused") < shown.rindex("loss")


def test_watch_prints_plain_lines_into_a_pipe_and_fails_if_the_run_is_killed(live, path):
    with subprocess.Popen([*PILLION, "watch", path, "--every", "0.1"], stdout=subprocess.PIPE, text=True) as watcher:
        lines = [watcher.stdout.readline(), watcher.stdout.readline()]
        live.process.kill()
        lines += watcher.stdout
    assert all(re.fullmatch(r"running  step [\d,]+ .* loss \S+\n", line) for line in lines[:-1])
    assert lines[-1].startswith("killed") and watcher.returncode == 1
    assert "It has: loss" in call("watch", path, "-m", "los").err


def test_colour_is_for_terminals_that_want_it(sweep):
    assert "\x1b[32mfinished" in on_a_terminal("ls")[1]
    assert "\x1b" not in on_a_terminal("ls", NO_COLOR="1")[1]


def test_a_closed_pipe_ends_a_command_quietly(sweep):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PILLION, "ls"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_no_command_imports_a_framework_and_ls_not_even_numpy(sweep):
    script = """
import contextlib, sys
from pillion.cli import app
for line in ("ls", "show runs/a", "watch runs/a", "compare runs", "verify runs", "report runs", "pause runs/a",
             "fork runs/a runs/c", "--help"):
    sys.argv[1:] = line.split()
    with contextlib.suppress(SystemExit):
        app.main()
    assert not {"torch", "jax", "numpy" if line == "ls" else "flax"} & sys.modules.keys(), line
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert done.returncode == 0, done.stderr.decode()
    assert Path("report.html").exists() and pillion.open("runs/c").step == 8


def test_hostile_text_stays_text_in_the_terminal_the_csv_and_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in (("=[red]\x1b[2J", {text: text for text in HOSTILE}), ("plain", {})):
        with pytest.raises(RuntimeError), pillion.Run(name, config=config) as run:
            for _ in run.steps(2):
                run.score(dict.fromkeys(HOSTILE, -1.0), nan=math.nan)
            raise RuntimeError(HOSTILE[6])
    for command in (
        ["ls"],
        ["compare", "."],
        ["verify", "."],
        *([each, "=[red]\x1b[2J"] for each in ("show", "watch")),
    ):
        shown = call(*command).out
        assert "\\x1b[2J" in shown and "[red]" in shown and not re.search("[\x00-\x09\x0b-\x1f]", shown)
    drawn = on_a_terminal("watch", "plain", "-m", "[red]", "-m", HOSTILE[6], "-m", "[/bold]")[1]
    assert "[red]" in drawn and "[/bold]" in drawn and "\x1b]0;" not in drawn
    header, first, _ = csv.reader(io.StringIO(call("compare", ".", "--csv").out))
    row = dict(zip(header, first, strict=True))
    assert (row["path"], row["config.=1+1"], row["last.=1+1"]) == ("'=[red]\\x1b[2J", "'=1+1", "-1.0")
    assert row['config.a,"b"\\nc'] == 'a,"b"\\nc'
    row = call("ls", "--json").json()[0]
    assert all(row[f"config.{text}"] == text for text in HOSTILE) and row["nan"] == "NaN"
    assert sorted(os.listdir()) == ["=[red]\x1b[2J", "plain"]


def test_curves_show_a_spike_and_a_nan_among_a_hundred_thousand_steps():
    values = np.zeros(100_000)
    values[[25_500, 75_500]] = 9, math.nan
    _, top, *_ = (line.plain for line in curves.chart("loss", np.arange(100_000), values, 51, 8))
    assert re.fullmatch(r" +9│ {10}[\u2801-\u28ff] {19}! {9}", top)
    assert curves.sparkline(np.array_split(values, 7), len(values), width=4) == "▁█▁!"


@pytest.mark.parametrize("values", [[1.0], [math.nan], [2.0, 2.0], [-1.7e308, 1.7e308], [math.inf, -math.inf, 0.0]])
@pytest.mark.filterwarnings("error")
def test_any_values_can_be_drawn(values):
    assert len(curves.chart("x", np.arange(len(values)), values, 40, 7)) == 7
    assert len(curves.sparkline([values], len(values))) == (len(values) if len(values) > 1 else 0)


def test_a_constant_has_a_flat_trend_however_its_sums_round():
    assert len(set(curves.sparkline(np.array_split(np.full(594, 0.01), 7), 594))) == 1
    assert len(set(curves.sparkline([1 + np.arange(594) * 1e-10], 594))) == 8
