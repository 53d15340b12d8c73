import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import pillion
from pillion import EMA, Evaluate, KeepBest
from tests.harness import frozen
from tests.plugins.scripts import INF, NAN, backward, regressor, saved, train


def by_hand(weights, decays):
    """`decays` is by the step at which the average moves."""
    average = {name: value.double() for name, value in weights[0].items()}
    for step, decay in decays.items():
        average = {name: decay * value + (1 - decay) * weights[step][name] for name, value in average.items()}
    return {name: value.float() for name, value in average.items()}


@pytest.mark.parametrize(
    ("options", "decays"),
    [
        ({}, dict.fromkeys([1, 2, 4, 5, 6, 7], 0.9)),
        ({"every": 3, "offload": True}, {4: 0.9, 7: 0.9}),
        ({"warmup": True, "every": 2}, {2: 1 / 10, 5: 2 / 11, 7: 3 / 12}),
    ],
)
def test_it_starts_from_the_first_weights_and_moves_with_real_updates(path, options, decays):
    weights = train(path, [ema := EMA(decay=0.9, **options)], 7, {3: NAN})
    torch.testing.assert_close(pillion.open(path).load("ema"), by_hand(weights, decays))
    assert ema.updates == len(decays)


def test_accumulation_of_4_over_40_batches_with_one_skip_makes_9_updates(path):
    model, optimizer = regressor()
    with pillion.Run(path, plugins=[ema := EMA()]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(40):
            (model(torch.randn(2, 4)).sum() * (NAN if step == 13 else 1)).backward()
            if step % 4 == 3:
                if run.check():
                    optimizer.step()
                optimizer.zero_grad()
    assert ema.updates == 9


def test_it_follows_the_optimizers_of_its_own_model_through_each_of_their_steps(path):
    (model, _), (critic, other) = regressor(), regressor()
    first, second = (torch.optim.SGD(model[layer].parameters(), lr=0.1) for layer in (0, 2))
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    peer.update_parameters(model)
    with pillion.Run(path, plugins=[ema := EMA(decay=0.5), pillion.ForgottenState(ignore="peer")]) as run:
        run.track(model=model, critic=critic, first=first, second=second, other=other)
        for step in run.steps(4):
            backward(critic)
            other.step()
            for _ in range(step):
                backward(model)
                first.step()
                second.step()
                peer.update_parameters(model)
    assert ema.updates == 6
    assert frozen(pillion.open(path).load("ema")) == frozen(peer.module)


def test_without_an_optimizer_a_change_of_the_parameters_is_an_update(path):
    weights = {"layers": [torch.ones(2)], "scale": torch.tensor(1.0)}
    with pillion.Run(path, plugins=[ema := EMA(of="weights", decay=0.5)]) as run:
        run.track(weights=weights)
        for step in run.steps(4):
            weights["layers"][0] += 4 * (step % 2)
    assert ema.updates == 2
    assert frozen(pillion.open(path).load("ema")) == frozen(
        {"layers": [torch.full((2,), 6.0)], "scale": torch.ones(())}
    )


def test_float_buffers_are_averaged_in_float32_and_the_others_copied(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).bfloat16()
    model[2].weight = model[0].weight
    model.register_buffer("flags", torch.tensor([True, False]))
    model.register_buffer("mask", torch.tensor([0.0, -INF]))
    optimizer, weights = torch.optim.SGD(model.parameters(), lr=0.1), {0: copy.deepcopy(model.state_dict())}
    with pillion.Run(path, plugins=[EMA(decay=0.75)]) as run:
        run.track(model=torch.compile(model), optimizer=optimizer)
        for step in run.steps(3):
            model(torch.randn(8, 4).bfloat16()).square().mean().backward()
            optimizer.step()
            model.flags = ~model.flags
            weights[step + 1] = {name: value.double() for name, value in model.state_dict().items()}
    copied = {"flags": torch.tensor([False, True]), "1.num_batches_tracked": torch.tensor(3)}
    average = pillion.open(path).load("ema")
    torch.testing.assert_close(average, by_hand(weights, dict.fromkeys([1, 2, 3], 0.75)) | copied)
    assert average["0.weight"] is average["2.weight"]


def test_applied_swaps_the_average_in_and_the_weights_back_even_on_an_error(path):
    model, optimizer = regressor()
    with pillion.Run(path, plugins=[ema := EMA(decay=0.5)]) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(2):
            backward(model)
            optimizer.step()
            live = frozen(model)
            with ema.applied(), ema.applied():
                inside = frozen(model)
            with pytest.raises(KeyError), ema.applied():
                raise KeyError
            assert frozen(model) == live != inside
    with ema.applied():
        assert frozen(model) == inside == frozen(pillion.open(path).load("ema"))


def test_a_best_checkpoint_says_whose_score_it_holds(path):
    def averaged():
        with ema.applied():
            return 1

    ema, ranks = EMA(decay=0.5), [KeepBest(metric=name, mode="min") for name in ("inside", "after", "live")]

    def inside(run, model, optimizer):
        with ema.applied():
            run.score(inside=1)

    evaluations = [Evaluate(fn=averaged, every=1, prefix="after"), Evaluate(fn=lambda: 1, every=1, prefix="live")]
    weights = train(path, [ema, *ranks, *evaluations], 1, after=inside)
    history, checkpoints = pillion.open(path), saved(path, "best")
    assert [each.labels["scored"] for each in checkpoints] == ["ema", "ema", "live"]
    assert frozen(history.load("model", checkpoints[0])) == frozen(history.load("ema", checkpoints[0]))
    assert frozen(history.load("model", checkpoints[2])) == frozen(weights[1])


def test_one_added_to_a_resumed_run_starts_there_and_two_have_a_part_each(path):
    start = train(path, [], 2)[2]
    weights = train(path, [EMA(decay=0.5), EMA(decay=0.9)], 3) | {0: start}
    torch.testing.assert_close(pillion.open(path).load("ema"), by_hand(weights, {3: 0.5}))
    torch.testing.assert_close(pillion.open(path).load("ema2"), by_hand(weights, {3: 0.9}))


def test_the_average_warm_starts_a_model(path):
    train(path, [EMA(decay=0.5)], 2)
    model, _ = regressor()
    pillion.load_weights(model, path, part="ema")
    assert frozen(model) == frozen(pillion.open(path).load("ema"))


def test_a_model_that_is_not_tracked_is_named(path):
    with pytest.raises(pillion.PillionError, match="tracks: model, optimizer. Did you mean 'model'"):
        train(path, [EMA(of="modle")], 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_offloaded_average_stays_off_the_gpu(path):
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pillion.Run(path, plugins=[EMA(offload=True), EMA()]) as run:
        s = run.track(model=model, optimizer=optimizer)
        for _ in run.steps(3):
            model(torch.randn(2, 4, device="cuda")).sum().backward()
            optimizer.step()
    assert all(each.is_cpu for each in s.ema.state_dict().values())
    torch.testing.assert_close(s.ema.state_dict(), s.ema2.state_dict(), check_device=False)


def test_before_its_first_loop_a_resumed_run_applies_the_saved_average(tmp_path):
    def script(path, steps):
        model, optimizer = regressor()
        with pillion.Run(path, plugins=[ema := EMA(decay=0.5)]) as run:
            run.track(model=model, optimizer=optimizer)
            with ema.applied():
                before = frozen(model)
            for _ in run.steps(steps):
                optimizer.zero_grad()
                model(torch.ones(2, 4)).sum().backward()
                optimizer.step()
            with ema.applied():
                after = frozen(model)
        return before, after, frozen(model)

    _, average, live = script(tmp_path / "resumed", 3)
    before, *end = script(tmp_path / "resumed", 6)
    assert before == average != live
    assert tuple(end) == script(tmp_path / "whole", 6)[1:]
