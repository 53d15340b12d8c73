"""MLflow's own client reads a real SQLite store."""

import functools
import json
import math
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pillion
from pillion.plugins.sinks.tracker import safe_name
from tests import trackers
from tests.harness import in_child


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with mock.patch.dict(os.environ, trackers.OFFLINE):
        yield tmp_path_factory.mktemp("mlflow")


@pytest.fixture
def uri(home):
    return f"sqlite:///{home}/mlflow.db"


def only_run(uri, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run, lambda name: sorted(
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)
    )


def test_after_three_kills_there_is_one_run_with_the_references_values(home, uri):
    make = functools.partial(pillion.MLflow, tracking_uri=uri, experiment="kills")
    expected = trackers.killed_three_times(home / "killed", make)
    run, curve = only_run(uri, "kills")
    assert {name: curve(name) for name in expected} == expected
    assert [step for step, _ in curve("time/step_p50")] == list(range(1, trackers.STEPS + 1))
    assert (run.info.status, run.info.run_name) == ("FINISHED", "killed")


@pytest.mark.usefixtures("only_long")
def test_sync_sends_odd_names_media_and_a_changed_config(home, uri):
    path, variables = home / "synced", {"MLFLOW_TRACKING_URI": uri, "MLFLOW_EXPERIMENT_NAME": "sync"}
    trackers.log_everything(path)
    assert "sent 10 events to MLflow run" in trackers.sync(home, path, "--to", "mlflow", **variables).stdout
    config = trackers.CONFIG | {"optimizer": {"lr": 0.01}}
    with pillion.Run(path, config=config, allow_change="optimizer", defaults=False) as more:
        for _ in more.steps(4):
            more.log({"recall@5": 7})
    assert "sent 1 event to MLflow run" in trackers.sync(home, path, "--to", "mlflow", **variables).stdout
    run, curve = only_run(uri, "sync")
    assert curve("recall_5-5c9e3628") == [(1, 1), (2, 1), (3, 1), (4, 7)]
    assert (curve("recall_5")[0], curve("mem___-b228abcc")[0]) == ((1, 2), (1, 3))
    assert math.isnan(curve("nan")[0][1])
    lr = {"optimizer.lr": "0.02", "optimizer.lr.2": "0.01"}
    assert run.data.params == {**lr, "note": trackers.HOSTILE, safe_name("../x"): "[1, 2]"}
    artifacts = next(home.glob(f"mlruns/*/{run.info.run_id}/artifacts"))
    assert (artifacts / "sample/step-00000003.txt").read_text() == trackers.HOSTILE
    assert json.loads((artifacts / "spread/step-00000003.json").read_text())["counts"] == [1, 2, 0, 1]
    assert sorted(each.suffix for each in artifacts.rglob("step-*/*")) == [".gif", ".png", ".txt"]


def connect(folder, dies_at=None):
    import sqlalchemy

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def die(connection, cursor, statement, *_):
        if dies_at and dies_at in statement:
            os._exit(9)

    trackers.settle_in(folder)
    return pillion.MLflow(tracking_uri="sqlite:///mlflow.db").connect(pillion.open("run"), None).where


def test_a_kill_while_the_database_is_made_leaves_none_that_is_half_made(path):
    trackers.log_everything(path)
    assert in_child(connect, path.parent, "CREATE TABLE evaluation_datasets").code == 9
    outcome = in_child(connect, path.parent)
    assert outcome.code == 0 and outcome.value.startswith("MLflow run"), outcome.output
    assert [each.name for each in path.parent.glob("*mlflow.db*")] == ["mlflow.db"]


@given(name=st.text(max_size=400) | st.text("a./ @", max_size=8), other=st.text("a./ @", max_size=8))
def test_every_name_becomes_one_that_mlflow_takes_and_stays_distinct(home, name, other):
    from mlflow.utils.validation import _validate_metric_name

    _validate_metric_name(safe_name(name))
    assert (safe_name(name) == safe_name(other)) == (name == other)


@pytest.mark.usefixtures("only_long")
def test_training_goes_on_while_the_server_hangs(path):
    with trackers.silent_server() as server:
        make = functools.partial(pillion.MLflow, tracking_uri=f"http://127.0.0.1:{server.getsockname()[1]}")
        outcome = in_child(trackers.train_while_it_hangs, path, make, {})
    (warning,), (steps, children) = outcome.warnings, outcome.value
    assert "MLflow failed: it has not answered for 2 seconds" in warning
    assert steps > 10 and children == 0 and pillion.open(path).status == "finished"
