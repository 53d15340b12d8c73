import dataclasses
import importlib.metadata
import subprocess
import sys

import jax.numpy as jnp
import pytest
import torch

import pillion
from tests.cli.shell import call
from tests.harness import folder_state, frozen
from tests.models.nets import Config, Net, trained_run


def test_a_bundle_is_a_model_file_made_without_a_framework(path, tmp_path):
    model, file = trained_run(path), tmp_path / "model.safetensors"
    before = folder_state(path)
    code = "import sys; sys.modules['torch'] = None; from pillion.cli.app import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "bundle", path, "-o", file], text=True)
    assert "'model' at step 4" in printed and folder_state(path) == before
    loaded, info = pillion.load_model(file), pillion.model_info(file)
    assert type(loaded) is Net and loaded.config == Config(width=4) and frozen(loaded) == frozen(model)
    assert info["parameters"] == {"total": 33, "trainable": 33}
    assert (info["records"]["step"], info["records"]["metrics"]) == (4, {"val": 1})
    assert info["class"]["doc"] == "A tiny language model." and info["class"]["source"].startswith("class Net(")
    assert info["versions"]["torch"] == importlib.metadata.version("torch")
    assert call("diff", file, path).code == 0


def test_a_step_and_a_config_group_are_picked(path, tmp_path):
    trained_run(path)
    file = tmp_path / "model.safetensors"
    assert call("bundle", path, "--at", 2, "--config-key", "model", "-o", file).code == 0
    assert frozen(pillion.load_model(file)) == frozen(pillion.open(path).load("model", 2))
    assert pillion.model_info(file)["config"] == dataclasses.asdict(Config(width=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--at", "best"], "KeepBest"), (["--part", "modle"], "Did you mean"), (["--config-key", "lr"], "level: model")],
)
def test_what_is_not_in_the_run_is_refused(path, tmp_path, options, message):
    trained_run(path)
    result = call("bundle", path, "-o", tmp_path / "file", *options)
    assert result.code == 2 and message in result.err and not (tmp_path / "file").exists()


def test_a_run_with_no_usual_part_asks_for_one(path, tmp_path):
    with pillion.Run(path) as run:
        s = run.track(actor=torch.zeros(1), critic=torch.zeros(1))
        for _ in run.steps(1):
            s.actor += 1
    assert "--part: actor, critic" in " ".join(call("bundle", path, "-o", tmp_path / "file").err.split())


def test_a_jax_tree_is_bundled_from_the_part_params(path, tmp_path):
    with pillion.Run(path) as run:
        s = run.track(params={"w": jnp.ones(2, jnp.bfloat16)})
        for _ in run.steps(2):
            s.params = {"w": s.params["w"] * 2}
    assert call("bundle", path, "-o", tmp_path / "file").code == 0
    assert frozen(pillion.load_model(tmp_path / "file")) == frozen(s.params)


def test_diff_says_by_its_status_whether_anything_differs(tmp_path):
    trained_run(tmp_path / "a")
    trained_run(tmp_path / "b", lr=0.2)
    same, different = call("diff", tmp_path / "a", tmp_path / "a"), call("diff", tmp_path / "a", tmp_path / "b")
    assert (same.code, same.out) == (0, "no differences\n")
    assert different.code == 1 and different.rows()[0] == ["config.lr", "0.1", "->", "0.2"]
    first = call("diff", tmp_path / "a", tmp_path / "b", "--part", "model", "--at", 2, "--json").json()[0]
    assert (first["name"], first["kind"], first["count"]) == ("embed.weight", "bits", 20)
    absent = call("diff", tmp_path / "a", tmp_path / "absent")
    assert absent.code == 2 and "does not exist" in absent.err


def test_the_best_checkpoint_of_a_compiled_model_and_its_average(path, tmp_path):
    plugins = [pillion.KeepBest(metric="val", mode="min"), pillion.EMA(decay=0.5)]
    trained_run(path, plugins=plugins, wrap=lambda model: torch.compile(model, backend="eager"))
    file, run = tmp_path / "model.safetensors", pillion.open(path)
    assert "'model' at step 3 (best)" in call("bundle", path, "--at", "best", "-o", file).out
    assert frozen(pillion.load_model(file)) == frozen(run.load("model", "best"))
    assert call("bundle", path, "--part", "ema", "-o", file).code == 0
    average = frozen(run.load("ema"))
    assert frozen(pillion.load_model(file)) == average != frozen(run.load("model"))
    assert frozen(pillion.load_weights(Net(Config(width=4)), path, part="ema").value) == average
