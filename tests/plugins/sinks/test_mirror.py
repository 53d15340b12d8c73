"""A mirror in a folder, whose requests the tests watch, delay and fail. `test_mirror_s3.py` has a real server."""

import errno
import functools
import gc
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest

import pillion
from pillion.history import remote
from pillion.history.verify import verify
from pillion.plugins.sinks import mirror as mirror_module
from pillion.store.folder import RunFolder
from pillion.store.remote import layout, storage
from tests import inside, toys
from tests.harness import attempt, flip_byte, folder_state, frozen, history_of, in_child, reference
from tests.mirrors import Watched, assert_whole, expected, steps_in, train
from tests.waiting import wait_until

fsspec.register_implementation("watched", Watched, clobber=True)
HASTY = {"timeout": 0.2}


@pytest.fixture
def far(tmp_path):
    """The mirror's folder."""
    return tmp_path / "far"


@pytest.fixture
def url(far):
    return f"watched://{far}"


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(mirror_module, "_FIRST_RETRY", 0.01)
    return lambda before=Watched.before: monkeypatch.setattr(Watched, "before", before)


@pytest.fixture
def other(tmp_path):
    """The run's folder on another machine."""
    return tmp_path / "other"


def down(*_):
    raise ConnectionError("no route")


def one(folder, pattern):
    (found,) = folder.glob(pattern)
    return found


def arrived(far, step):
    wait_until(lambda: any(far.glob(f"checkpoints/step-{step:08d}-*/manifest.json")))


# Resuming


def two_phases(run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader()
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(3):
        toys.update(run, model, optimizer, toys.random_batch())
        here(run.step)
    offset = model[4].bias.item()
    for x, y in run.batches(loader, steps=12):
        toys.update(run, model, optimizer, (x + offset, y))
        here(run.step)
    return model, optimizer


def die_once_mirrored(far, run):
    arrived(far, run.step - 1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_each_kill_lands_on_an_empty_disk_and_the_run_ends_exact(tmp_path, far):
    wanted, plugins = reference(two_phases), functools.partial(with_mirror, far)
    for place in (7, 11):
        killed = attempt(
            two_phases, tmp_path / f"{place}", place, how=functools.partial(die_once_mirrored, far), plugins=plugins
        )
        assert (killed.code, killed.warnings) == (-signal.SIGKILL, []), killed.output
    last = attempt(two_phases, tmp_path / "last", plugins=plugins)
    assert (last.code, last.warnings) == (0, []), last.output
    assert "at step 10" in last.output
    assert last.value == wanted.state
    assert history_of(tmp_path / "last", ["loss"]) == history_of(far, ["loss"]) == wanted.history


def with_mirror(far):
    return [pillion.Checkpoint(every=2, keep=1), pillion.Mirror(url=far)]


def test_a_pause_reaches_the_mirror_before_it_is_raised(path, other):
    url = f"memory://{other.parent.name}/run"
    with pytest.raises(pillion.Paused):
        train(path, url, 20, every=100, each=lambda run: run.step == 6 and run.pause())
    assert (pillion.open(url).status, steps_in(url)) == ("paused", [7])
    assert train(other, url, 20, resume="must") == expected(20)[-1]
    assert_whole(other, 20)


def test_a_finished_run_is_not_trained_again_elsewhere(path, other, url):
    train(path, url, 6)
    assert train(other, url, 6, each=pytest.fail) == expected(6)[-1]
    assert pillion.open(url).status == "finished"


def test_a_folder_that_is_behind_catches_up_and_one_that_is_ahead_is_sent(path, other, url):
    train(path, url, 4)
    train(other, url, 10)
    steps = []
    train(path, url, 12, each=lambda run: steps.append(run.step))
    assert steps == [10, 11]
    train(path, None, 20)
    train(path, url, 20, each=pytest.fail)
    assert_whole(url, 20)


def test_only_what_a_resume_needs_is_fetched_and_the_mirror_keeps_the_rest(path, other, url):
    def plugins():
        return [pillion.Checkpoint(every=2, keep=2, keep_every=3), Anchor()]

    train(path, url, 14, plugins=plugins())
    assert steps_in(url) == steps_in(path) == [3, 4, 6, 9, 12, 14]
    train(other, url, 14, plugins=plugins())
    assert steps_in(other) == [4, 14]
    train(other, url, 17, plugins=plugins())
    assert steps_in(url) == [3, 4, 6, 9, 12, 15, 16, 17]


class Anchor(pillion.Plugin):
    def retain(self, policy, checkpoints):
        policy.pinned.update(each.name for each in checkpoints if each.step == 4)


def test_the_best_checkpoint_media_and_code_travel(path, other, url):
    def each(run):
        run.score(val=abs(run.step - 2))
        run.log(note=pillion.File(__file__))

    train(path, url, 8, each=each, plugins=[pillion.KeepBest(metric="val", mode="min")])
    train(other, url, 12, each=each, plugins=[pillion.KeepBest(metric="val", mode="min")])
    for place in (other, url):
        assert pillion.open(place).load("w", at="best")[0] == expected(3)[-1]
    assert one(other, "media/*").read_bytes() == Path(__file__).read_bytes()
    assert folder_state(other / "attempts/0001/code") == folder_state(path / "attempts/0001/code") != {}


def killed_at_download(path, url, count):
    counter = itertools.count()
    Watched.before = lambda request, _: request == "get" and next(counter) == count and os.kill(os.getpid(), 9)
    return train(path, url, 8)


def test_a_download_that_is_killed_never_lets_the_run_start_over(path, other, url, watch):
    train(path, url, 6)
    for count in (1, 3):
        assert in_child(killed_at_download, other, url, count).code == -signal.SIGKILL
    watch(lambda request, name: name.endswith("/w.safetensors") and down())
    with pytest.raises(pillion.PillionError, match="does not start"):
        train(other, url, 8)
    watch(down)
    with pytest.raises(pillion.PillionError, match="does not start"):
        train(other, url, 8)
    fetched, steps = [], []
    watch(lambda request, name: request == "get" and fetched.append(Path(name).name))
    train(other, url, 8, each=lambda run: steps.append(run.step))
    assert steps == [6, 7]
    assert "w.safetensors" in fetched and "other.safetensors" in fetched
    assert_whole(other, 8)
    assert not list(other.rglob(".tmp-*"))


def killed_with_a_temporary_folder(folder, *args):
    tempfile.tempdir = str(folder)
    return killed_at_download(*args)


def test_a_first_start_that_is_killed_leaves_nothing_outside_its_folder(tmp_path, path, other, url):
    train(path, url, 6)
    (temporary := tmp_path / "tmp").mkdir()
    assert in_child(killed_with_a_temporary_folder, temporary, other, url, 0).code == -signal.SIGKILL
    train(other, url, 8)
    assert not [*temporary.iterdir(), *other.rglob(".tmp-*")]


def log_a_picture(run):
    run.log(picture=pillion.Image(np.eye(run.step + 1)))


def killed_before_a_rename(path, url, pattern):
    move = Watched.mv
    Watched.mv = lambda fs, old, new: os.kill(os.getpid(), 9) if pattern in new else move(fs, old, new)
    train(path, None, 4, each=log_a_picture)
    train(path, url, 6, each=log_a_picture)


@pytest.mark.filterwarnings("ignore:.*was saved and is gone")
@pytest.mark.parametrize("pattern", ["/events/", "/code/"])
def test_what_a_killed_upload_left_is_cleared_and_never_fetched(pattern, path, other, url, far):
    assert in_child(killed_before_a_rename, path, url, pattern).code == -signal.SIGKILL
    assert list(far.rglob(".tmp-*"))
    train(other, url, 8)
    assert not [*far.rglob(".tmp-*"), *other.rglob(".tmp-*")]


@pytest.mark.parametrize("pattern", ["/media/", "/code/"])
def test_a_killed_upload_leaves_no_record_of_files_that_it_did_not_send(pattern, path, other, url):
    assert in_child(killed_before_a_rename, path, url, pattern).code == -signal.SIGKILL
    with pytest.warns(pillion.PillionWarning, match="was saved and is gone"):
        train(other, url, 8, each=log_a_picture)
    assert verify(RunFolder(other)).problems == []


def test_a_best_that_a_lagging_mirror_still_has_does_not_come_back(tmp_path, path, url, far):
    def until(steps):
        train(path, url, steps, each=lambda run: run.score(val=run.step), plugins=[best])

    best = pillion.KeepBest(metric="val", mode="max")
    until(2)
    lagging = shutil.copytree(far, tmp_path / "lagging")
    until(4)
    shutil.rmtree(far)
    lagging.rename(far)
    until(4)
    assert [each.step for each in pillion.open(path).checkpoints() if each.kind == "best"] == [4]


def test_a_download_that_broke_off_does_not_throw_the_mirrors_lead_away(path, other, url, watch):
    train(path, url, 2)
    train(other, url, 8)
    watch(lambda request, name: name.endswith(".safetensors") and down())
    with pytest.raises(pillion.PillionError, match="does not start"):
        train(path, url, 10)
    assert steps_in(path) == [2]


# Uploading


def test_a_slow_upload_outlives_the_pruning_of_its_checkpoint_and_training_does_not_wait(path, url, far, watch):
    stuck, trained = threading.Event(), threading.Event()

    def before(request, name):
        if request == "put" and name.endswith(".safetensors"):
            stuck.set()
            assert trained.wait(120)

    def each(run):
        if run.step == 2:
            assert stuck.wait(120)
        if run.step == 21:
            wait_until(lambda: [each.name[:13] for each in path.glob("checkpoints/step-*")] == ["step-00000020"])
            trained.set()
            arrived(far, 20)

    sent = []
    watch(lambda request, name: (before(request, name), request == "put" and sent.append(name)))
    train(path, url, 22, keep=1, each=each)
    assert [int(Path(name).parent.name.split("-")[1]) for name in sent if name.endswith("manifest.json")] == [2, 20, 22]
    assert steps_in(url) == [22]
    assert not list(path.rglob(".tmp-*"))


def test_after_every_request_the_mirror_is_fit_to_resume_from(tmp_path, path, url, far, watch):
    copies = []

    def before(request, name):
        if request in ("put", "delete") and (far / "run.json").exists():
            copies.append(shutil.copytree(far, tmp_path / f"copy-{len(copies)}"))

    watch(before)
    train(path, url, 4, keep=1, each=lambda run: run.step == 2 and arrived(far, 2))
    watch()
    reached = []
    for copy in (each for each in copies if any(each.glob("checkpoints/*"))):
        reached.append(max(steps_in(f"file://{copy}"), default=0))
        assert pillion.open(f"file://{copy}").status != "finished" or reached[-1] == 4
        with warnings.catch_warnings():
            if not reached[-1]:
                warnings.filterwarnings("ignore", ".*was saved and is gone")
            train(f"{copy}-resumed", copy, 6, keep=1)
        assert_whole(copy, 6)
        assert {each.parent.name[:13] for each in copy.glob("checkpoints/*/*")} == {"step-00000006"}
    assert reached == sorted(reached) and set(reached) == {0, 2, 4}


def test_a_long_journal_is_not_sent_again_and_again(path, url, far, watch, monkeypatch):
    monkeypatch.setattr(mirror_module, "JOURNAL_EVERY", 0.001)
    monkeypatch.setattr(layout, "PIECE_BYTES", 1500)
    journal, sent = path / "attempts/0001/events.jsonl", []

    def level():
        return any(f"-{journal.stat().st_size:012d}-" in each for each in sent)

    def each(run):
        inside.flush_journal(run)
        wait_until(level)

    watch(lambda request, name: request == "put" and name.endswith(".jsonl") and sent.append(name))
    train(path, url, 80, every=1000, each=each)
    spans = [Path(name).name.split("-")[1:3] for name in sent]
    assert len(spans) >= 80
    assert sum(int(end) - int(start) for start, end in spans) < 6 * journal.stat().st_size  # whole, it would be 40
    assert len(list(far.rglob("*.jsonl"))) < 20
    assert_whole(url, 80)


def test_where_there_are_no_hard_links_it_copies(path, url, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    train(path, url, 6)
    assert_whole(url, 6)


def test_only_what_pillion_wrote_is_deleted_or_moved(path, url, far):
    train(path, url, 2)
    theirs = [far / "README", one(far, "checkpoints/step-*") / "mine.safetensors", far / "attempts/0001/notes"]
    for each in theirs:
        each.write_text("mine")
    train(path, url, 10)
    assert steps_in(url) == [8, 10]
    train(path, url, 2, resume="fresh")
    assert [each.read_text() for each in theirs] == ["mine"] * 3


def test_a_start_that_is_refused_leaves_no_trace_in_the_mirror(path, url, far):
    with pytest.raises(pillion.PillionError), pillion.Run(path, plugins=[pillion.Mirror(url=url)]) as run:
        run.track(lock=threading.Lock())
    assert not path.exists() and folder_state(far) == {}


# A mirror that is away


def test_an_unreachable_mirror_and_an_empty_disk_refuse_to_start(path, url, watch):
    watch(down)
    with pytest.raises(pillion.PillionError, match=r"no route.*may hold a resume point.*leave Mirror out"):
        train(path, url, 4)
    assert not path.exists()


def test_a_mirror_that_cannot_be_listed_does_not_pass_for_an_empty_one(path, other, url, watch):
    train(path, url, 4)
    watch(lambda request, name: request == "list" and "step-" in name and down())
    with pytest.raises(pillion.PillionError, match="does not start"):
        train(other, url, 8)


def test_with_a_resume_point_of_its_own_the_run_goes_on_and_says_what_the_mirror_lacks(path, url, watch):
    train(path, url, 4)
    watch(down)
    with pytest.warns(pillion.PillionWarning) as caught:
        assert train(path, url, 8, mirror=HASTY) == expected(8)[-1]
    assert "goes on from its own folder" in str(caught[0].message)
    assert "The end of the run has not reached the mirror" in str(caught[-1].message)
    watch()
    train(path, url, 8, each=pytest.fail)
    assert_whole(url, 8)


def test_a_mirror_that_hangs_does_not_keep_the_process(path, url, far, watch):
    released = threading.Event()

    def each(run):
        if run.step == 2:
            wait_until(lambda: any(far.glob("attempts/*/environment.json")))
            arrived(far, 2)
            wait_until(lambda: not any(far.glob("checkpoints/*/pending.json")))
            watch(lambda *_: released.wait(120) and down())
            inside.view(run).plugins[-1]._sender._mirror.timeout = 0.2

    with pytest.warns(pillion.PillionWarning) as caught:
        train(path, url, 4, each=each)
    released.set()
    assert "no answer" in str(caught[-1].message) and "its newest resume point is step 2" in str(caught[-1].message)


def test_the_end_of_the_run_waits_for_the_last_upload_longer_than_for_other_sinks(path, url, watch, monkeypatch):
    monkeypatch.setattr("pillion.run.record.sinks.CLOSE_PATIENCE", 0.01)
    watch(lambda request, name: name.endswith("w.safetensors") and time.sleep(0.3))
    train(path, url, 2)
    assert pillion.open(url).status == "finished"


# A mirror that is someone else's


def test_a_mirror_of_another_run_is_refused_and_nothing_changes(path, other, url, far):
    train(path, url, 4)
    train(other, None, 4)
    before = folder_state(far), folder_state(other)
    with pytest.raises(pillion.PillionError, match="mirrors another run"):
        train(other, url, 8)
    assert (folder_state(far), folder_state(other)) == before


@pytest.mark.parametrize("same_disk", [True, False])
def test_fresh_moves_the_mirrors_run_aside(path, other, url, same_disk):
    train(path, url, 8)
    old = pillion.open(url).id
    train(path if same_disk else other, url, 2, resume="fresh")
    assert pillion.open(url).id != old and steps_in(url) == [2]
    assert_whole(url, 2)
    assert_whole(f"{url}/old-{old}", 8)


def test_fresh_needs_the_mirror(path, url, watch):
    train(path, url, 4)
    watch(down)
    with pytest.raises(pillion.PillionError, match="may hold a run to move aside"):
        train(path, url, 2, resume="fresh")
    assert_whole(path, 4)


def test_a_folder_that_has_gone_another_way_is_refused_unless_it_saved_nothing(tmp_path, path, other, url):
    train(path, url, 4)
    idle = shutil.copytree(path, tmp_path / "idle", symlinks=True)
    train(path, None, 6)
    train(idle, None, 4)
    train(other, url, 8)
    with pytest.raises(pillion.PillionError, match="different ways since attempt 2"):
        train(path, url, 10)
    with pytest.warns(pillion.PillionWarning, match="Attempt 2 saved nothing"):
        train(idle, url, 10)
    assert_whole(idle, 10)


def test_a_machine_whose_successor_has_started_stops_writing(path, other, url, far):
    seen = []

    def each(run):
        if run.step == 2:
            arrived(far, 2)
            assert in_child(train, other, far, 6).code == 0
            seen.append(folder_state(far / "checkpoints"))

    with pytest.warns(pillion.PillionWarning, match="Another machine has gone on"):
        train(path, url, 20, each=each)
    assert [folder_state(far / "checkpoints")] == seen
    assert_whole(url, 6)


def test_a_run_folder_is_no_place_for_a_mirror(path, other):
    train(other, None, 2)
    for place, cause in ((other, "a run's own folder"), (path / "mirror", "overlaps"), (path.parent, "overlaps")):
        with pytest.raises(pillion.PillionError, match=cause):
            train(path, place, 2, resume="fresh")
    assert_whole(f"file://{other}", 2)


# Damage


@pytest.mark.parametrize("damage", [flip_byte, Path.unlink])
def test_a_damaged_checkpoint_is_passed_over_and_with_none_left_every_start_is_refused(
    tmp_path, path, url, far, damage
):
    train(path, url, 6)
    damage(one(far, "checkpoints/step-00000006-*/w.safetensors"))
    spare = shutil.copytree(far, tmp_path / "spare")
    with pytest.raises(pillion.CorruptCheckpoint, match=r"watched://.*w.safetensors is"):
        pillion.open(url).load("w")
    with pytest.warns(pillion.PillionWarning, match=r"w.safetensors is (damaged|missing).*from step 4"):
        train(tmp_path / "a", url, 8)
    assert_whole(url, 8)
    flip_byte(one(spare, "checkpoints/step-00000004-*/manifest.json"))
    for _ in range(2):
        with pytest.raises(pillion.CorruptCheckpoint, match="No resume point of .*spare verifies"):
            train(tmp_path / "b", spare, 8)


def test_each_side_mends_the_other(path, url, far):
    train(path, url, 2)  # so that a journal is left to know the run by, however few pieces were sent
    train(path, url, 6)
    flip_byte(one(path, "checkpoints/step-00000006-*/w.safetensors"))
    one(far, "checkpoints/step-00000004-*/w.safetensors").write_bytes(b"short")
    min(far.rglob("*.jsonl")).unlink()
    (far / "run.json").write_text("{")
    with pytest.warns(pillion.PillionWarning, match="fetched again"):
        train(path, url, 6, each=pytest.fail)
    assert steps_in(url) == steps_in(path) == [4, 6]
    assert_whole(url, 6)


def test_a_checkpoint_that_is_damaged_on_disk_displaces_none_in_the_mirror(path, url):
    train(path, url, 2)
    train(path, None, 6)
    flip_byte(one(path, "checkpoints/step-00000004-*/w.safetensors"))
    with pytest.warns(pillion.PillionWarning, match="is damaged, so it is not sent"):
        train(path, url, 6)
    assert steps_in(url) == [2, 6]


def test_a_damaged_journal_is_reported_and_the_weights_stay_exact(path, other, url, far):
    train(path, url, 6)
    flip_byte(max(far.rglob("*.jsonl"), key=lambda each: each.stat().st_size))
    with pytest.warns(match="has a damaged line"), pytest.warns(match="jsonl is damaged: its checksum is wrong"):
        assert train(other, url, 8) == expected(8)[-1]


def test_a_mirror_that_has_lost_its_record_is_not_taken_for_empty(path, other, url, far):
    train(path, url, 4)
    (far / "run.json").unlink()
    with pytest.raises(pillion.CorruptCheckpoint, match="run.json is missing or damaged"):
        train(other, url, 8)


def test_listed_names_never_lead_outside_the_folder(tmp_path, path, url):
    url = f"memory://{tmp_path.name}/run"
    train(path, url, 4)
    for name in ("attempts/0001/code/../../../../escaped", "media/../../escaped", "checkpoints/../../escaped"):
        fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/run/{name}", b"x")
    train(tmp_path / "deep" / "other", url, 6)
    assert list(tmp_path.rglob("escaped")) == []


# Options


def test_credentials_are_never_shown_or_recorded(path, far, watch, capfd):
    url, options = f"watched://me:hunter2/x@{far}", {"storage_options": {"secret": "opensesame"}, **HASTY}

    def refuse(message, *_):
        raise PermissionError(message)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(path, url, 2, mirror={"storage_options": {"secret": "opensesame"}})
        said = [repr(pillion.open(url)), repr(pillion.Mirror(url=url, **options))]
        watch(functools.partial(refuse, "hunter2/x is wrong, and so is opensesame"))
        train(path, url, 4, mirror=options)
    watch(functools.partial(refuse, "hunter2/x is wrong"))
    for call in (lambda: pillion.open(url), lambda: pillion.Mirror(url=url.replace("watched", "wotched"))):
        with pytest.raises(pillion.PillionError) as error:
            call()
        said.append(str(error.value))
    said += [str(each.message) for each in caught] + list(capfd.readouterr())
    said += [each.read_text() for each in path.parent.rglob("*.json*")]
    assert any(": *** is wrong, and so is ***" in text for text in said)
    assert [text for text in said if "hunter2" in text or "opensesame" in text] == []


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/run", "s3://***@bucket/run"),
        ("s3://KEY:12/cr+et@bucket/run", "s3://***@bucket/run"),
        ("https://token@host/run?sig=abc&x=1", "https://***@host/run?***"),
        ("s3://bucket/me@work/run", "s3://bucket/me@work/run"),
    ],
)
def test_how_a_url_is_shown(url, shown):
    assert storage.shown(url) == shown


def test_bad_options_and_missing_packages_say_what_to_do(path, monkeypatch):
    for options, cause in (
        ({"url": " "}, "must name a place"),
        ({"url": "s3://"}, "must name a place"),
        ({"url": "s4://bucket"}, "no file system for s4://bucket"),
        ({"url": "memory://a", "storage_options": {"session": object()}}, "only text"),
        ({"url": "memory://a", "timeout": 0}, "timeout=0"),
    ):
        with pytest.raises(pillion.PillionError, match=cause):
            pillion.Mirror(**options)
    lacking = {"class": "pillion_lacks_this.FileSystem", "err": "Please install somefs to access it"}
    monkeypatch.setitem(sys.modules["fsspec.registry"].known_implementations, "some", lacking)
    with pytest.raises(pillion.PillionError, match="pip install somefs"):
        pillion.open("some://bucket/run")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    for call in (lambda: pillion.Mirror(url="s3://bucket/run"), lambda: pillion.open("s3://bucket/run")):
        with pytest.raises(pillion.PillionError, match=r'pip install "pillion\[mirror\]"'):
            call()


# Reading


def test_a_reader_downloads_only_what_it_is_asked_for_and_cleans_up(path, url, far, watch):
    train(path, url, 2, config={"lr": 1})
    train(path, url, 4, config={"lr": 1})
    before, got = folder_state(far), []
    watch(lambda request, name: request == "get" and got.append(os.path.relpath(name, far)))
    run = pillion.open(url)
    assert (run.status, run.step, run.config, run.id) == ("finished", 4, {"lr": 1}, pillion.open(path).id)
    assert all(name == "run.json" or name.startswith("attempts/0002/events/") for name in got)
    assert list(run.events()) == list(pillion.open(path).events())
    np.testing.assert_array_equal(run.load("w", at=2), pillion.open(path).load("w", at=2))
    assert [Path(name).name for name in got if name.endswith(".safetensors")] == ["w.safetensors"]
    assert len(set(got) - {"run.json"}) == len([name for name in got if name != "run.json"])
    with pytest.raises(pillion.PillionError, match=f"{url} has no metric 'v'"):
        run.metric("v")
    cache = run.checkpoint().path
    del run
    wait_until(lambda: gc.collect() >= 0 and not cache.exists())
    assert folder_state(far) == before


def test_weights_load_from_a_mirrors_checkpoint(path, url):
    with pillion.Run(path, plugins=[pillion.Mirror(url=url)]) as run:
        trained = toys.train(run, 2)
    pillion.load_weights(model := toys.net(), pillion.open(url).checkpoint())
    assert frozen(model) == frozen(trained)


def test_a_reader_follows_a_live_run(path, url, far, monkeypatch):
    monkeypatch.setattr(remote, "_FOLLOW_EVERY", 0.01)
    events, readers = [], []

    def each(run):
        if run.step == 2:
            arrived(far, 2)
            reader = pillion.open(url)
            assert reader.status == "running"
            with monkeypatch.context() as patch:
                patch.setattr(remote, "SILENCE", 0)
                assert reader.status == "killed"
            readers.append(threading.Thread(target=events.extend, args=(reader.events(follow=True),)))
            readers[0].start()

    train(path, url, 10, each=each)
    readers[0].join()
    assert events == list(pillion.open(path).events())


def test_a_reader_moves_on_when_its_checkpoint_is_pruned(path, url, watch):
    train(path, url, 2, keep=1)

    def overtake(request, name):
        if name.endswith(".safetensors"):
            watch()
            train(path, url, 4, keep=1)

    watch(overtake)
    assert pillion.open(url).load("w")[0] == expected(4)[-1]


def test_a_url_without_a_run_or_with_a_newer_one(path, url, far):
    with pytest.raises(pillion.PillionError, match="holds no run"):
        pillion.open(url)
    train(path, url, 2)
    (far / "run.json").write_text(json.dumps(json.loads((far / "run.json").read_text()) | {"format": 99}))
    with pytest.raises(pillion.PillionError, match="newer pillion"):
        pillion.open(url)
