"""PyTorch state as people really have it."""

import collections
import functools
import inspect
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import pillion
from pillion.state import encode
from pillion.state.tracked import Tracked
from tests import toys
from tests.harness import PlainRun, assert_exact, frozen, seed_everything
from tests.roundtrip import restore, save


def assert_resumes(script, path, at=(3,), steps=7):
    """In one process, to walk many cases quickly: a smaller budget stands in for the kill."""
    seed_everything()
    expected = frozen(script(PlainRun(), steps))
    for budget in (*at, steps):
        seed_everything()
        with pillion.Run(path, defaults=False) as run:
            result = script(run, budget)
    assert frozen(result) == expected


def classes(module, base):
    found = [kind for name, kind in vars(module).items() if inspect.isclass(kind) and not name.startswith("_")]
    return [kind for kind in found if issubclass(kind, base) and kind is not base]


def optimize(make, dtype, run, steps):
    sparse = getattr(make, "func", make) is torch.optim.SparseAdam
    model = nn.Sequential(nn.Embedding(6, 4, sparse=sparse), *([] if sparse else [nn.Linear(4, 2, bias=False)])).to(
        dtype
    )
    optimizer = make(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(steps):
        x = torch.randint(6, (5,))

        def closure(x=x):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    return model, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", classes(torch.optim, torch.optim.Optimizer))
def test_every_optimizer_that_torch_ships(kind, dtype, path):
    options = {torch.optim.SGD: {"momentum": 0.9}, torch.optim.LBFGS: {"max_iter": 2, "lr": 0.1}}.get(kind, {})
    assert_resumes(functools.partial(optimize, functools.partial(kind, **options), dtype), path)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"amsgrad": True}, {"lr": 0.1}])
def test_optimizer_variants(options, path):
    def make(parameters):
        return torch.optim.Adam(parameters, **{**options, "lr": torch.tensor(0.1)} if "lr" in options else options)

    assert_resumes(functools.partial(optimize, make, torch.float32), path)


class Decay:
    def __init__(self):
        self.rate = 0.9

    def __call__(self, step):
        return self.rate**step


def warm_up_then_decay(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.8)]


SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda optimizer: [Decay()],
    "MultiplicativeLR": lambda optimizer: [lambda step: 0.9],
    "StepLR": lambda optimizer: [2],
    "MultiStepLR": lambda optimizer: [[2, 5, 5]],
    "ExponentialLR": lambda optimizer: [0.9],
    "SequentialLR": lambda optimizer: [warm_up_then_decay(optimizer), [4]],
    "CosineAnnealingLR": lambda optimizer: [7],
    "ReduceLROnPlateau": lambda optimizer: ["min", 0.5, 1],
    "CyclicLR": lambda optimizer: [0.01, 0.1, 2],
    "CosineAnnealingWarmRestarts": lambda optimizer: [2, 2],
    "OneCycleLR": lambda optimizer: [0.1, 8],
    "SWALR": lambda optimizer: [0.01],
}


@pytest.mark.parametrize("after_track", [False, True])
@pytest.mark.parametrize("kind", [*classes(lr_scheduler, lr_scheduler.LRScheduler), swa_utils.SWALR])
def test_every_scheduler_that_torch_ships(kind, after_track, path):
    def script(run, steps):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        things = {"model": model, "optimizer": optimizer}
        if after_track:
            run.track(**things)
        if kind is lr_scheduler.ChainedScheduler:
            scheduler = kind(warm_up_then_decay(optimizer))
        else:
            scheduler = kind(optimizer, *SCHEDULER_ARGUMENTS.get(kind.__name__, lambda _: [])(optimizer))
        run.track(scheduler=scheduler, **{} if after_track else things)
        for _ in run.steps(steps):
            toys.update(run, model, optimizer, toys.random_batch())
            scheduler.step(*[1.0] if kind is lr_scheduler.ReduceLROnPlateau else [])
        return model, optimizer

    assert_resumes(script, path, at=(3, 5))


def test_optimizer_state_follows_names_and_the_group_dicts_stay_the_same_objects(path):
    with pillion.Run(path) as run:
        toys.train(run, 2)
    saved = pillion.open(path).load("optimizer")["state"]
    model = toys.net()
    optimizer = torch.optim.AdamW(reversed(list(model.parameters())), lr=0.02)
    group = optimizer.param_groups[0]
    restore(path, model=model, optimizer=optimizer)
    assert frozen(optimizer.state[model[1].bias]) == frozen(saved["model.1.bias"])
    assert optimizer.param_groups[0] is group


class Odd(nn.Module):
    """Most of what a state dict gets wrong or leaves out."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.lazy = nn.LazyLinear(3)
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.rare = nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("cache", None)
        self.register_buffer("mask", torch.tensor([0, -torch.inf, 0]))
        self.note = "start"

    def forward(self, x):
        self.calls += 1
        self.note += "."
        self.cache = x.mean().detach().expand(1).clone() if self.cache is None else self.cache
        y = self.normed(self.lazy(self.conv(x).flatten(1))) * self.calls + self.cache * len(self.note)
        return (y * (self.rare if self.calls == 2 else 1) + self.mask).softmax(1)[:, 0].sum()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_lazy_parametrized_and_buffered_modules_and_a_parameter_outside_any_module(path):
    def script(run, steps):
        model, temperature = Odd(), torch.ones((), requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.1)
        run.track(optimizer=optimizer, model=model)
        for _ in run.steps(steps):
            optimizer.zero_grad(set_to_none=False)
            (model(torch.randn(2, 2, 3, 3)) * temperature).backward()
            optimizer.step()
        assert optimizer.state[model.conv.weight]["exp_avg"].stride() == model.conv.weight.stride()
        return model, optimizer, temperature

    assert_resumes(script, path)


def test_buffers_can_still_be_resized_as_quantisation_observers_do(path):
    def script(run, steps):
        model = nn.Linear(2, 2)
        model.register_buffer("seen", torch.zeros(1))
        run.track(model=model)
        for step in run.steps(steps):
            model.seen.resize_(100 * (step + 1)).normal_()
        return model

    assert_resumes(script, path)


def test_a_dict_of_many_tensors_is_encoded_as_its_members_are_one_by_one(monkeypatch):
    usual = {f"w{index}": torch.rand(index, 2) for index in range(20)}
    odd = [torch.rand(2, 3).T, torch.ones(2, requires_grad=True), torch.eye(2).to_sparse(), 3]
    state = {"a.w1": torch.ones(1), "a": usual, "b": usual, "ü": usual, "odd": [usual | {"x": each} for each in odd]}

    def encoded():
        parts = [
            encode.encode(each, "state", Tracked()) for each in (state, usual, usual | {"__metadata__": usual["w1"]})
        ]
        arrays = [(key, each.path, each.spec, each.role) for part in parts for key, each in part.arrays.items()]
        return arrays, [part.structure for part in parts], parts[1].ids

    together = encoded()
    monkeypatch.setattr(encode.Encoder, "many_arrays", lambda *_: None)
    assert together == encoded()


def test_bare_tensors_with_gradients_that_accumulate(path):
    def script(run, steps):
        weights = {"w": torch.randn(3, requires_grad=True)}
        run.track(weights=weights)
        for step in run.steps(steps):
            (weights["w"] * torch.randn(3)).sum().backward()
            if step % 2:
                weights["w"].data -= weights["w"].grad
                weights["w"].grad = None
        return weights

    assert_resumes(script, path)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        lambda model: nn.Sequential(torch.compile(nn.DataParallel(model[0]), backend="eager"), *model[1:]),
    ],
)
def test_wrappers_leave_no_trace_in_the_names(wrap, path, tmp_path):
    model = toys.net()
    save(path, model=wrap(model))
    assert frozen(safetensors.torch.load_file(path / "checkpoints/latest/model.safetensors")) == frozen(model)
    assert frozen(restore(path, model=toys.net()).model) == frozen(model)
    save(tmp_path / "plain", model=model)
    restore(tmp_path / "plain", model=wrap(fresh := toys.net()))
    assert frozen(fresh) == frozen(model)


def test_a_submodule_that_is_really_called_module_keeps_its_name(path):
    save(path, average=swa_utils.AveragedModel(nn.Linear(1, 1)))
    assert list(pillion.open(path).load("average")) == ["n_averaged", "module.weight", "module.bias"]


def tied(tie=True):
    model = nn.ModuleDict({"embed": nn.Embedding(100, 8), "head": nn.Linear(8, 100, bias=False)})
    if tie:
        model.head.weight = model.embed.weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(path, tmp_path):
    save(path, model=(model := tied()))
    assert list(safetensors.torch.load_file(path / "checkpoints/latest/model.safetensors")) == ["embed.weight"]
    loaded, restored = pillion.open(path).load("model"), restore(path, model=tied()).model
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    assert restored.head.weight is restored.embed.weight and frozen(loaded) == frozen(restored) == frozen(model)
    save(tmp_path / "apart", model=tied(False))
    with pytest.raises(pillion.StateMismatch, match="model.head.weight is tied"):
        restore(tmp_path / "apart", model=tied())


DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz),
    *(torch.bool, torch.int8, torch.uint16, torch.int64, torch.complex64, torch.complex128),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout(dtype, path):
    def layouts(grid):
        grid = grid.to(dtype)
        found = [
            grid,
            grid.clone().T,
            grid.clone()[::2, 1:],
            grid[0, 0].clone(),
            grid[:0],
            grid[0].clone().expand(2, 4),
        ]
        return [*found, grid.clone().conj()]

    values = layouts(torch.rand(4, 4) * (9 + 2j if dtype.is_complex else 9))
    save(path, values=values)
    assert frozen(restore(path, values=layouts(torch.zeros(4, 4))).values) == frozen(values)
    assert frozen(pillion.open(path).load("values")) == frozen(values)
    as_numpy = pillion.open(path).load("values", framework="numpy")
    assert [frozen(each)[1:] for each in as_numpy] == [frozen(each)[1:] for each in values]
    assert as_numpy[0].dtype.name == str(dtype).removeprefix("torch.")


def test_sparse_buffers(path):
    def graph(value):
        module = nn.Module()
        module.register_buffer("edges", (torch.eye(3) * value).to_sparse())
        return module

    save(path, model=graph(2))
    assert frozen(restore(path, model=graph(0)).model) == frozen(graph(2))


def adapted(seed=0):
    torch.manual_seed(seed)
    model = toys.net()
    model[0].requires_grad_(False)
    return model


def test_trainable_saves_what_trains_and_checks_the_rest(path):
    def script(run, steps):
        model = adapted()
        optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
        run.track(model=pillion.trainable(model), optimizer=optimizer)
        for step in run.steps(steps):
            toys.update(run, model, optimizer, toys.random_batch())
            if step == 1:
                model[4].requires_grad_(False)
                model[0].bias.add_(1)
        return model

    assert_resumes(script, path)
    assert set(toys.net().state_dict()) - set(pillion.open(path).load("model")) == {"0.weight"}
    with pytest.raises(pillion.StateMismatch, match="model.0.weight is frozen"):
        restore(path, model=pillion.trainable(adapted(seed=1)))


def test_a_hugging_face_model_with_its_scheduler(path):
    import transformers

    def script(run, steps):
        config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config).train()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 7)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.steps(steps):
            tokens = torch.randint(16, (2, 8))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return model

    assert_resumes(script, path)


Transition = collections.namedtuple("Transition", "state reward")


class ReplayBuffer:
    def __init__(self):
        self.items = []

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def reinforcement(run, here):
    model, optimizer = toys.learner()
    buffer = ReplayBuffer()
    s = run.track(model=model, optimizer=optimizer, buffer=buffer, best=None)
    for step in run.steps(6):
        buffer.items += [Transition(torch.randn(4), random.random()) for _ in range(2)]
        sample = random.sample(buffer.items, 2)
        batch = torch.stack([each.state for each in sample]), torch.tensor([[each.reward] for each in sample])
        toys.update(run, model, optimizer, batch)
        if step == 1:
            s.best = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        here(step)
    return model, buffer, s.best


def test_a_replay_buffer_that_grows(path):
    assert_exact(reinforcement, path, [1, 3, 5])


def test_a_module_assigned_inside_the_loop_is_reported_while_there_is_time(path):
    with pytest.warns(pillion.PillionWarning, match="teacher.*only the script can build"), pillion.Run(path) as run:
        s = run.track(teacher=None)
        for _ in run.steps(1):
            s.teacher = toys.net()
