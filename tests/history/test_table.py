import math

import pandas
import pytest

import pillion
from pillion.errors import NotFound, UsageError
from pillion.history.table import differing, flattened


def train(path, lr, scores, **extra):
    with pillion.Run(path, config={"optimizer": {"lr": lr}, **extra}, defaults=False) as run:
        for step in run.steps(len(scores)):
            run.log(loss=lr * step, step=-1)
            run.score(val=scores[step])


def test_a_sweep_goes_straight_into_a_data_frame(tmp_path):
    train(tmp_path / "a", 0.5, [math.nan, 2.0, 1.0, 3.0])
    train(tmp_path / "b", 0.25, [4.0, 5.0], status="mine")
    (tmp_path / "notes.txt").write_text("no run")
    frame = pandas.DataFrame(pillion.table(f"{tmp_path}/*"))
    assert frame["path"].tolist() == [str(tmp_path / "a"), str(tmp_path / "b")]
    columns = ["status", "step", "config.optimizer.lr", "loss", "last.step", "val", "min.val", "max.val"]
    assert frame[columns].values.tolist() == [
        ["finished", 4, 0.5, 1.5, -1, 3.0, 1.0, 3.0],
        ["finished", 2, 0.25, 0.25, -1, 5.0, 4.0, 5.0],
    ]
    assert frame["config.status"].isna().tolist() == [True, False]
    assert frame["goodput"].between(0, 1, inclusive="neither").all()


def test_runs_are_found_by_folder_glob_or_list_and_each_once(tmp_path):
    for name in ("sweep/one", "sweep/deep/two", "[red]"):
        train(tmp_path / name, 0.1, [1.0])
    assert len(pillion.table(tmp_path)) == 3
    assert len(pillion.table([tmp_path / "sweep", f"{tmp_path}/**/one"], tmp_path / "sweep/one/")) == 2
    assert len(pillion.table(tmp_path / "[red]")) == 1
    assert pillion.table(f"{tmp_path}/none-*") == []
    with pytest.raises(NotFound, match="typo holds no run: it does not exist"):
        pillion.table(tmp_path / "typo")
    with pytest.raises(UsageError, match="paths or globs"):
        pillion.table(3)


def test_a_damaged_run_is_left_out_with_a_warning(tmp_path):
    for name in "ab":
        train(tmp_path / name, 0.1, [1.0])
    (tmp_path / "a" / "run.json").write_text("{")
    with pytest.warns(pillion.PillionWarning, match="a/run.json is damaged"):
        assert [row["path"] for row in pillion.table(tmp_path)] == [str(tmp_path / "b")]


def test_config_keys_stay_distinct_and_differ_as_a_resume_would_judge():
    assert flattened({"a": {"b": 1}, "a.b": 2, "c.d": 3, "e": {}}) == {"a.b": 1, '"a.b"': 2, "c.d": 3, "e": {}}
    assert differing([{"same": 1, "flag": 1, "unset": None}, {"same": 1.0, "flag": True}]) == ["flag", "unset"]
