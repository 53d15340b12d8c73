"""What the files have gained since 0.1 keeps opening. If a test here fails, mend the code.

`format-1-additions/`, `added_programs.py` and `added_trainers.py` never change. A later addition gets a set of its own.
"""

import collections
import importlib
import json
import shutil
from pathlib import Path

import pytest

import pillion
from pillion.data.feeds import FEEDS
from pillion.store import manifest
from pillion.store.checkpoint import SavedCheckpoint
from tests.cli.shell import call
from tests.compatibility import added_programs
from tests.compatibility.programs import RESUME_POINT, Witness, described
from tests.compatibility.test_format_1 import arrays_in, on_a_rank
from tests.harness import in_child
from tests.ranks import on_ranks, values

FILES = Path(__file__).with_name("format-1-additions")
EXPECTED = json.loads((FILES / "expected.json").read_text())
TRAINERS = "tests.compatibility.added_trainers"


def assert_resumed(outcomes, expected):
    assert (values(outcomes), [each.warnings for each in outcomes]) == (expected, [[]] * len(expected))
    assert f"at step {RESUME_POINT}" in outcomes[0].output


def changes(path):
    return [(each.step, each.settings) for each in pillion.open(path).events() if each.type == "changed"]


def test_every_feature_and_every_way_back_into_the_data_is_in_some_file():
    found = set()
    for path in FILES.parent.glob("format-*/*/checkpoints/step-*/manifest.json"):
        record = json.loads(path.read_text())
        found.update(record["features"])
        # The methods of version 0.1 are no features. With `tables`, the structure is in another file.
        if (own := record["parts"]["_pillion"]["structure"]) and (position := own["value"]["pass"]):
            found.add(manifest.FEED + position["value"]["method"])
    missing = {*manifest.FEATURES, *(manifest.FEED + each.method for each in FEEDS)} - found
    assert not missing, "Add a set of files that has these, beside the others."


def test_every_checksum_holds(copy):
    result = call("verify", *map(copy, EXPECTED), FILES / "bundle.safetensors")
    assert (result.code, result.err) == (0, ""), result.out


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_opens_whole_and_as_the_format_says(copy, reader, name):
    run = pillion.open(copy(name))
    assert (run.status, run.checkpoint().step) == ("killed", RESUME_POINT)
    for checkpoint in run.checkpoints():
        for part in set(checkpoint.parts) - {"flat"}:  # no rank had all of that one
            loaded = run.load(part, checkpoint, framework="numpy")
            if name != "ranks" and part != "rows":  # the printed reader knows no tables, and no types of rows
                assert arrays_in(loaded) == arrays_in(reader["read_part"](checkpoint.path, part)), part
    state = (EXPECTED[name][0] if name == "ranks" else EXPECTED[name])["state"]
    assert described(run.load("model")) == state["model"]


def as_lists(value):
    if isinstance(value, dict):
        return as_lists(list(value.values() if type(next(iter(value))) is str else value.items()))
    return list(map(as_lists, value)) if isinstance(value, list | tuple | collections.deque) else value


def test_columns_open_as_the_rows_that_they_were(copy, reader):
    run, rows = pillion.open(copy("loop")), added_programs.long_collections()
    assert repr(run.load("rows")) == repr(rows).replace("Point", "Record")
    assert as_lists(reader["read_part"](run.checkpoint().path, "rows")) == as_lists(rows)


def test_tables_open_as_whole_arrays(copy):
    run = pillion.open(copy("ranks"))
    assert described(run.load("stage")) == EXPECTED["ranks"][0]["state"]["stage"]
    # Only `mesh` tells the three terms of the sum apart.
    assert any("gradients" in key for key in SavedCheckpoint(run.checkpoint().path).of_single_ranks("norm"))
    with pytest.warns(pillion.PillionWarning, match="Each rank had its own"):
        assert arrays_in(run.load("flat", framework="numpy"))


def test_a_killed_loop_resumes_with_the_setting_that_it_had_taken(copy):
    outcome = in_child(added_programs.with_a_loop, path := copy("loop"), Witness())
    assert_resumed([outcome], [EXPECTED["loop"]])
    assert "replayed" not in outcome.output  # which would hide a misread mark in the prefetcher's loader
    assert changes(path) == [(1, {"optimizer.lr": (1.0, 2.0)})]


def test_an_edited_script_is_compared_with_the_saved_settings_and_samples(copy):
    outcome = in_child(added_programs.with_a_loop, path := copy("loop"), Witness(), rate=4.0, scale=5)
    assert values([outcome])[0]["state"] == EXPECTED["loop"]["state"]
    assert changes(path)[1:] == [(RESUME_POINT, {"optimizer.lr": (2.0, 4.0)})]
    (warning,) = outcome.warnings
    assert "scales" in warning


def test_a_best_checkpoint_gives_the_scored_weights_and_goes_on_with_the_trained_ones(copy, tmp_path):
    run = pillion.open(path := copy("swapped"))
    assert [run.load("model", at)["weight"].tolist() for at in ("latest", "best")] == [[[5, 6]], [[10, 12]]]
    shutil.copytree(path, source := tmp_path / "source", symlinks=True)
    shutil.rmtree(pillion.open(source).checkpoint().path)  # or the fork would start from this resume point
    assert call("fork", source, tmp_path / "fork", "--at", "best").code == 0
    for each in (path, tmp_path / "fork"):
        assert_resumed([in_child(added_programs.with_swapped_weights, each, Witness())], [EXPECTED["swapped"]])


def test_three_ranks_resume_from_tables(copy):
    assert_resumed(on_ranks(on_a_rank, added_programs.on_three_ranks, copy("ranks"), size=3), EXPECTED["ranks"])


def resume_under(name, path):
    return in_child(getattr(importlib.import_module(TRAINERS), f"with_{name}"), path, Witness())


@pytest.mark.parametrize("name", ["accelerate", "lightning", "transformers"])
def test_a_killed_trainer_resumes(copy, with_trainers, name):
    assert_resumed([with_trainers.call(resume_under, name, copy(name))], [EXPECTED[name]])


class Doubled(added_programs.Counter):
    def __init__(self, config: added_programs.Shape):
        super().__init__(config, gain=2)

    @classmethod
    def adapt_saved(cls, config, weights, info):
        assert config == {"width": 2, "name": "loop"}  # the model's own, over the run's
        return info["config"], weights


def weights_of_the_counter(file):
    with pytest.raises(pillion.StateMismatch, match=r"trained: gain \(1, trained with 2\)\."):
        pillion.load_model(file, added_programs.Counter)
    model = pillion.load_model(file, Doubled)
    assert model.config == added_programs.Shape(2)
    return described(model.state_dict())


def test_a_bundle_loads_with_its_config_and_settings():
    assert weights_of_the_counter(FILES / "bundle.safetensors") == EXPECTED["loop"]["state"]["model"]


def bundled(path, *options):
    result = call("bundle", path, "-o", target := path.with_name(f"bundle{''.join(options)}"), *options)
    assert (result.code, result.err) == (0, ""), result.err
    return target


@pytest.mark.parametrize("part", ["model", "ema"])
def test_a_run_is_bundled_by_its_blueprints(copy, part):
    weights = weights_of_the_counter(bundled(copy("loop"), "--part", part))
    assert (weights if part == "model" else described(weights)) == EXPECTED["loop"]["state"][part]


def from_pretrained(path):
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(bundled(path, "--format", "hf"))
    weights, folder = described(model.state_dict()), bundled(path, "--format", "hf", "--part", "adapted")
    adapters = importlib.import_module(TRAINERS).adapters_of(peft.PeftModel.from_pretrained(model, folder))
    return model.config.n_head, {"model": weights, "adapters": described(adapters)}


def test_a_run_is_bundled_for_transformers_and_peft(copy, with_trainers):
    outcome = with_trainers.call(in_child, from_pretrained, copy("transformers"))
    assert values([outcome]) == [(2, EXPECTED["transformers"]["state"])]
