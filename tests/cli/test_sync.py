"""What `pillion sync` refuses. What it sends is tested with each tracker."""

import sys

import pytest

from pillion.cli import app
from pillion.events import Media
from pillion.store import journal
from tests import trackers
from tests.harness import folder_state


@pytest.fixture
def sync(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["pillion", "sync", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            app.main()
        return ended.value.code, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere\x1b[2J", "--to", "tensorboard"], r"nowhere\x1b[2J holds no run"),
        (["--to", "excel"], "excel"),
        (["--to", "tensorboard", "--set", "logdir"], "--set takes OPTION=VALUE"),
        (["--to", "tensorboard", "--set", "log_dir=x"], "Did you mean 'logdir'"),
        (["--to", "wandb", "--set", "tags=a,b"], "takes JSON"),
    ],
)
def test_bad_arguments_get_a_message_and_change_nothing(path, sync, arguments, message):
    trackers.log_everything(path)
    before = folder_state(path)
    code, output = sync(path, *arguments)
    assert code == 2 and message in output
    assert folder_state(path) == before


def test_a_tracker_that_fails_is_an_error_without_a_traceback(path, sync):
    trackers.log_everything(path)
    code, output = sync(path, "--to", "tensorboard", "--set", f"logdir={path / 'run.json'}")
    assert code == 2 and f"Could not send {path} to tensorboard: FileExistsError" in output


def test_a_journal_cannot_name_a_file_outside_the_run(path, sync):
    trackers.log_everything(path)
    (path.parent / "private.png").write_text("private content")
    with (path / "attempts/0001/events.jsonl").open("ab") as file:
        data = {"path": "media/../../private.png", "mime": "image/png", "caption": None}
        file.write(journal.encode(Media(step=3, name="x", kind="image", data=data)))
    assert sync(path, "--to", "tensorboard")[0] == 0
    assert not any(b"private content" in each.read_bytes() for each in (path / "tensorboard").iterdir())
