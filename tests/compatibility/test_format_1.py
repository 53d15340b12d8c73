"""Files keep opening. If a test here fails, mend the code: `format-1/` and `programs.py` never change."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import pillion
from tests.cli.shell import call
from tests.compatibility import programs
from tests.compatibility.programs import RESUME_POINT, Witness, described
from tests.harness import in_child
from tests.ranks import on_ranks, values

FILES = Path(__file__).with_name("format-1")
EXPECTED = json.loads((FILES / "expected.json").read_text())
KILLED = {
    "torch": [(0, "resume"), (4, "best"), (7, "resume")],
    "jax": [(7, "resume")],
    "phases": [(3, "resume"), (5, "crash"), (7, "resume")],
    "sharded-torch": [(7, "resume")],
    "sharded-jax": [(7, "resume")],
}


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        return [array for each in (value.values() if isinstance(value, dict) else value) for array in arrays_in(each)]
    return [described(value)] if isinstance(value, np.ndarray | np.generic) else []


def test_every_checksum_holds(copy):
    result = call("verify", *map(copy, [*KILLED, "values"]), FILES / "net.safetensors", FILES / "tree.safetensors")
    assert (result.code, result.err) == (0, ""), result.out


@pytest.mark.parametrize("name", KILLED)
def test_a_run_opens_whole_and_as_the_format_says(copy, reader, name):
    run = pillion.open(path := copy(name))
    assert (run.status, [(each.step, each.kind) for each in run.checkpoints()]) == ("killed", KILLED[name])
    for checkpoint in run.checkpoints():
        for part in set(checkpoint.parts) - {"generator", "rng"}:  # these load as objects
            loaded = run.load(part, checkpoint, framework="numpy")
            assert arrays_in(loaded) == arrays_in(reader["read_part"](checkpoint.path, part)), part

    metrics = {metric for event in run.events() for metric in getattr(event, "values", ())}
    assert {"loss", "x", "total", "index"} & metrics
    for metric in metrics:
        steps, numbers = zip(*reader["read_metric"](path, metric), strict=True)
        np.testing.assert_array_equal(run.metric(metric), (steps, numbers), metric)


def test_the_history_media_and_captures_of_a_run_are_there(copy, tmp_path):
    run = pillion.open(path := copy("torch"))
    assert (run.step, run.config, run.checkpoint("best").metrics) == (7, {"width": 3, "shape": [1, 2]}, {"val": 0})
    assert run.metric("loss").steps.tolist() == [1, 2, 3, 4, 5, 6, 7]  # without the steps that the first kill undid
    assert described(run.load("model")) == EXPECTED["torch"]["state"]["model"]
    media = {each.kind: each.data for each in run.events() if each.type == "media"}
    assert (media["text"], sum(media["histogram"]["counts"])) == ({"text": "epoch 0"}, 3)
    assert (path / media["image"]["path"]).read_bytes().startswith(b"\x89PNG")
    assert [each.shape for each in pillion.open_captures(path).at(4)["norm"]] == [(2, 3)]
    assert call("report", path, "-o", tmp_path / "report.html").code == 0
    assert call("fork", path, tmp_path / "fork").code == 0


@pytest.mark.parametrize(
    ("name", "program"),
    [("torch", programs.with_torch), ("jax", programs.with_jax), ("phases", programs.in_two_phases)],
)
def test_a_killed_run_resumes(copy, name, program):
    outcome = in_child(program, copy(name), Witness())
    assert (values([outcome]), outcome.warnings) == ([EXPECTED[name]], [])
    assert f"at step {RESUME_POINT}" in outcome.output
    assert name != "phases" or "3 steps reproduced exactly" in outcome.output


def test_an_empty_disk_resumes_from_a_mirror(copy, path):
    outcome = in_child(programs.in_two_phases, path, Witness(), mirror=str(copy("mirror")))
    assert (values([outcome]), outcome.warnings) == ([EXPECTED["phases"]], [])
    assert f"at step {RESUME_POINT}" in outcome.output


def on_a_rank(rank, program, path):
    return program(path, Witness())


@pytest.mark.parametrize(
    ("framework", "program", "size"),
    [("torch", programs.sharded_torch, 2), ("torch", programs.sharded_torch, 1), ("jax", programs.sharded_jax, 1)],
)
def test_a_sharded_run_resumes(copy, framework, program, size):
    name = f"sharded-{framework}"
    outcomes = on_ranks(on_a_rank, program, copy(name), size=size, join=framework)
    assert f"at step {RESUME_POINT}" in outcomes[0].output
    if size == 2:
        assert (values(outcomes), outcomes[0].warnings) == (EXPECTED[name], [])
    else:
        assert values(outcomes)[0]["state"] == EXPECTED[name][0]["state"]


def restore_every_value(path):
    s = programs.with_every_value(path)
    assert described(s.values) == described(programs.plain_values())
    assert s.objects == programs.objects()
    assert described(s.arrays) == described(programs.arrays())
    assert s.arrays["numpy"]["fortran"].flags.f_contiguous and s.arrays["torch"]["transposed"].stride() == (1, 3)
    assert s.arrays["jax"]["weak"].weak_type and np.flatnonzero(s.large).tolist() == [(1 << 20) - 1]
    assert s.sparse[0].is_sparse and torch.equal(s.sparse[0].to_dense(), torch.eye(2))


def test_every_kind_of_value_comes_back(copy):
    values([in_child(restore_every_value, path := copy("values"))])
    logged = [pillion.open(path).metric(name).values.tolist() for name in ("nan", "inf", "nested/ü")]
    assert str(logged) == "[[nan], [inf], [0.1]]"


def test_captures_open():
    captures = pillion.open_captures(FILES / "captures")
    found = {name: described(list(each)) for name, each in captures.items()}
    arrays = {f"all/{framework}": [each] for framework, each in programs.arrays().items()}
    assert found == described({**arrays, "all/values": [programs.plain_values(), [1]]})


def test_model_files_load():
    model = pillion.load_model(FILES / "net.safetensors", programs.Net)
    assert described(model.state_dict()) == described(programs.filled_net().state_dict())
    assert model.tied.weight is model.first.weight and model.given == programs.Config(width=2, shape=(3, 4))
    info = pillion.model_info(FILES / "net.safetensors")
    assert (info["format"], info["config"]) == (1, {"width": 2, "shape": [3, 4]})
    assert info["records"] == {"best": float("inf"), "sizes": (1, 2)}
    assert described(pillion.load_model(FILES / "tree.safetensors")) == described(programs.arrays()["jax"])


@pytest.mark.parametrize(("name", "least"), [("format-1", 100), ("format-1-additions", 70), ("format-1-stages", 20)])
def test_the_files_name_no_place_on_any_machine(name, least):
    files = [each for each in FILES.with_name(name).rglob("*") if each.is_file()]
    assert len(files) > least
    place = rb"""["' ]/[a-z]{3,}/|"host": ?"(?!host")"""
    assert [each for each in files if re.search(place, each.read_bytes())] == []
