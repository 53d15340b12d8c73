import pytest
import torch

import pillion
from pillion import SkipSpikes, StopIf
from pillion.frameworks.torch import norms
from tests.harness import frozen
from tests.plugins.scripts import INF, NAN, backward, events, regressor, train


def skipped(path, gradients, **options):
    with pillion.Run(path, plugins=[SkipSpikes(**options)], defaults=False) as run:
        return [step + 1 for step in run.steps(len(gradients)) if not run.check(of=torch.tensor(gradients[step]))]


def test_a_spike_is_skipped_counted_and_does_not_hide_the_next(path):
    weights = train(path, [SkipSpikes()], 30, {20: 1e8, 22: 30.0})
    assert [each.step for each in events(path, "skip")] == [20, 22]
    assert frozen(weights[19]) == frozen(weights[20]) != frozen(weights[21])
    assert pillion.open(path).metric("guard/skips").values.tolist() == [0] * 19 + [1] * 2 + [2] * 9


@pytest.mark.parametrize(("norm", "expected"), [(1, [1, 2]), (2, [2]), (3, []), (INF, [])])
def test_a_fixed_bound_holds_in_any_norm(path, norm, expected):
    assert skipped(path, [[3.0, 3.0], [4.0, -4.0], [1.0, 1.0]], threshold=5.5, norm=norm) == expected


@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, 1e30), (torch.float16, 60000.0)])
def test_the_norm_of_finite_values_is_finite(dtype, value):
    gradients = [torch.full((size,), value, dtype=dtype) for size in (4, 40_000)] + [
        torch.tensor([1, INF], dtype=dtype)
    ]
    assert norms.norms(gradients, 2).tolist() == pytest.approx([2 * value, 200 * value, INF])


def test_before_start_after_only_what_is_not_finite_is_skipped(path):
    assert skipped(path, [9.0, NAN, 9.0, 9.0], threshold=1, start_after=3) == [2, 4]


def test_a_lasting_rise_is_not_skipped_for_good(path):
    steps = skipped(path, [1.0] * 40 + [1.1] + [20.0] * 100, window=32)
    assert steps == list(range(42, 42 + len(steps)))
    assert 1 < len(steps) < 20


def test_each_set_of_gradients_has_its_own_bound(path):
    with pillion.Run(path, plugins=[SkipSpikes()]) as run:
        for step in run.steps(40):
            assert run.check(of={"critic": torch.tensor(100.0 + step % 3)})
            assert run.check(of={"actor": torch.tensor(50.0 if step == 30 else 1.0)}) == (step != 30)


def test_a_loop_that_never_checks_is_told_so(path):
    model, optimizer = regressor()

    def script(run):
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(3):
            backward(model)
            optimizer.step()

    with pytest.warns(pillion.PillionWarning, match="run.check"), pillion.Run(path, plugins=[SkipSpikes()]) as run:
        script(run)


class Seen(pillion.Plugin):
    def on_update(self, run, check, optimizer):
        self.norm = check.norm()


def test_the_norm_is_computed_once_for_a_check_and_the_update_sees_the_clipping(path, monkeypatch):
    calls, measure, seen = [], norms.norms, Seen()
    monkeypatch.setattr(norms, "norms", lambda arrays, order: calls.append(order) or measure(arrays, order))
    model, optimizer = regressor()
    with pillion.Run(path, plugins=[SkipSpikes(), StopIf(metric="grad/norm", above=1e6), seen]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(5):
            calls.clear()
            assert run.check(backward(model))
            assert len(calls) == 1
            if step == 4:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
    assert seen.norm == pytest.approx(0.01, rel=1e-3)
