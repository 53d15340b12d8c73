"""On a GPU, a loop that is killed twice ends with the bits of the plain loop."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import pillion
from tests import harness
from tests.gpu import loops
from tests.gpu.device import needs_cuda, needs_device

pytestmark = needs_device

KILLS = (7, 16)


def saves():
    return [pillion.Checkpoint(every=5)]


def observers():
    return [
        *saves(),
        *(pillion.Norms(every=2), pillion.Histograms(every=5), pillion.EMA(decay=0.9)),
        *(pillion.Evaluate(fn=lambda: {"loss": 1.0}, every=5), pillion.KeepBest(metric="val/loss", mode="min")),
    ]


def rolling_back():
    return [*saves(), pillion.EMA(offload=True), pillion.Rollback(every=8), pillion.SkipSpikes(threshold=1e9)]


CASES = {
    "compiled": (partial(loops.transformer, mode="default"), saves),
    "reduce-overhead": (partial(loops.transformer, mode="reduce-overhead"), saves),
    "bfloat16": (loops.transformer, saves),
    "float16": (partial(loops.transformer, half=True), saves),
    "float16, unchecked and observed": (partial(loops.transformer, half=True, checks=False), observers),
    "persistent workers": (partial(loops.transformer, persistent=True), saves),
    "observed": (loops.transformer, observers),
    "offloaded": (loops.transformer, rolling_back),
    **{wrap: (partial(loops.transformer, wrap=wrap), saves) for wrap in ("ddp", "fsdp2", "fsdp1")},
    "lstm": (partial(loops.lstm, dropout=0.0), saves),
    "resnet": (loops.resnet, saves),
    **{
        f"graph {when}": (partial(loops.graphed, captured=when), saves)
        for when in ("before track", "after track", "in the loop")
    },
    "jax": (loops.jax_net, observers),
}
MARKS = {
    "reduce-overhead": needs_cuda,
    "jax": pytest.mark.skipif(not importlib.util.find_spec("optax"), reason="needs JAX and optax"),
}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The chosen cases run side by side, since most of their time goes into starting CUDA."""
    tests = [each for each in request.session.items if each.originalname == "test_two_kills_change_nothing"]
    names = [each.callspec.params["name"] for each in tests if not any(x.args[0] for x in each.iter_markers("skipif"))]

    def check(name, path):
        harness.assert_exact(CASES[name][0], path, KILLS, plugins=CASES[name][1])

    with ThreadPoolExecutor(max(min(os.cpu_count() // 2, 8), 1)) as pool:
        yield {name: pool.submit(check, name, tmp_path_factory.mktemp("case") / "run") for name in names}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in CASES])
def test_two_kills_change_nothing(outcomes, name):
    outcomes[name].result()


def test_recurrent_dropout_resumes_exactly_under_deterministic(tmp_path):
    """Beside a whole run, since the plain loop does not reseed it."""
    script = partial(loops.lstm, dropout=0.3)
    whole = harness.attempt(script, tmp_path / "whole", plugins=saves)
    assert whole.code == 0, whole.output
    expected = harness.Reference(whole.value, harness.history_of(tmp_path / "whole", ["loss"]), [])
    harness.assert_exact(script, tmp_path / "killed", KILLS, expected, plugins=observers)


def test_without_it_the_run_warns_and_an_evaluation_changes_nothing(tmp_path):
    script = partial(loops.lstm, dropout=0.3, deterministic=False)
    outcome = harness.attempt(script, tmp_path / "run", plugins=observers)
    assert outcome.value == harness.reference(script).state, outcome.output
    assert ["cuDNN keeps the dropout state" in each for each in outcome.warnings] == [True] * loops.IS_CUDA


def test_default_kernels_give_no_warning_and_at_most_one_line_about_rounding(tmp_path):
    script = partial(loops.resnet, deterministic=False)
    starts = [harness.attempt(script, tmp_path / "run", place, plugins=saves) for place in (9, 19, None)]
    assert starts[-1].code == 0 and [each.warnings for each in starts] == [[]] * 3
    assert sum(each.output.count("rounding") for each in starts) <= 1
