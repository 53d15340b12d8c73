"""Training loops for the crash harness. Each takes `STEPS` steps, on `DEVICE`."""

import os
import time
import types

import torch
from torch import nn

import pillion
from tests.gpu import nets
from tests.gpu.device import DEVICE

STEPS = 24
IS_CUDA = DEVICE == "cuda"


def sharded(model, how):
    from torch.distributed import fsdp

    store = torch.distributed.HashStore()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("nccl" if IS_CUDA else "gloo", store=store, rank=0, world_size=1)
    if how == "fsdp1":
        return fsdp.FullyShardedDataParallel(
            model, use_orig_params=True, device_id=None if IS_CUDA else torch.device("cpu")
        )
    return fsdp.fully_shard(model) if how == "fsdp2" else nn.parallel.DistributedDataParallel(model)


def transformer(run, here, *, half=False, checks=True, mode=None, wrap=None, persistent=False):
    pillion.deterministic(0)
    model = nets.Transformer().to(DEVICE)
    model = sharded(model, wrap) if wrap else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model, mode=mode) if mode else model
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**22, enabled=half)  # so that the first steps overflow
    noise = torch.Generator(DEVICE).manual_seed(1)
    data = nets.Sentences(2 * STEPS, 256 if IS_CUDA else 8)
    loader = torch.utils.data.DataLoader(
        data, 4, True, num_workers=2, pin_memory=IS_CUDA, persistent_workers=persistent
    )
    run.track(model=model, optimizer=optimizer, scaler=scaler, noise=noise)
    for _ in run.epochs(2):
        for tokens in run.batches(loader):
            here(run.step)
            shift = torch.randint(nets.WORDS, (), device=DEVICE, generator=noise)
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16 if half else torch.bfloat16):
                loss = forward((tokens.to(DEVICE, non_blocking=True) + shift) % nets.WORDS)
            scaler.scale(loss).backward()
            if not checks or run.check(loss):
                scaler.step(optimizer)
            scaler.update()
            run.log(loss=loss)
    return [each.to_local() if wrap == "fsdp2" else each for each in model.parameters()]


def fit(run, here, model, batch):
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.05, momentum=0.9)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(STEPS):
        here(step)
        optimizer.zero_grad()
        (loss := model(batch())).backward()
        optimizer.step()
        run.log(loss=loss)
    return model


def lstm(run, here, *, dropout, deterministic=True):
    if deterministic:
        pillion.deterministic(0)
    else:  # repeatable kernels alone, without the reseeding
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    return fit(run, here, nets.Lstm(dropout), lambda: torch.randint(nets.WORDS, (8, 16), device=DEVICE))


def resnet(run, here, *, deterministic=True):
    torch.backends.cudnn.benchmark = True
    if deterministic:
        pillion.deterministic(0)
    size = 64 if IS_CUDA else 10
    model = nets.ResNet(size).to(memory_format=torch.channels_last)
    return fit(run, here, model, lambda: torch.randn(size, 3, size, size, device=DEVICE))


def graphed(run, here, *, captured):
    """One CUDA graph for the whole step. It holds the addresses of the weights, the gradients and the moments."""
    pillion.deterministic(0)
    model = nn.Sequential(nn.Linear(32, 512), nn.Dropout(0.2), nn.Linear(512, 1)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, capturable=IS_CUDA)
    inputs = torch.zeros(16, 32, device=DEVICE)

    def update():
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    output = torch.zeros(())
    on_a_cpu = types.SimpleNamespace(replay=lambda: (optimizer.zero_grad(), output.copy_(update()))), output

    def capture():
        if not IS_CUDA:
            return on_a_cpu
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            time.sleep(1)  # as for a large model, so that each of pillion's threads has a turn
            return graph, update()

    backend = getattr(torch, DEVICE)
    backend.synchronize()
    with backend.stream(backend.Stream()):
        for _ in range(3):
            optimizer.zero_grad()
            update()
    backend.synchronize()

    recorded = capture() if captured == "before track" else None
    run.track(model=model, optimizer=optimizer)
    recorded = capture() if captured == "after track" else recorded
    for step in run.steps(STEPS):
        here(step)
        if captured == "in the loop" and (recorded is None or step in (2, 5)):  # the second is during a save
            recorded = capture()
        inputs.normal_()
        recorded[0].replay()
        run.log(loss=recorded[1])
    return model


def jax_net(run, here):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    pillion.deterministic()
    import jax
    import optax

    assert (jax.default_backend() == "gpu") == IS_CUDA
    adam = pillion.jax.guard(optax.adam(1e-2))

    def loss_of(params, tokens):
        logits = jax.nn.gelu(params["embedding"][tokens]) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1]).mean()

    def update(params, state, step):
        tokens = jax.random.randint(jax.random.key(step), (2048,), 0, nets.WORDS)
        loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
        changes, state = adam.update(gradients, state, params)
        return optax.apply_updates(params, changes), state, loss

    update, shape = jax.jit(update, donate_argnums=(0, 1)), (nets.WORDS, nets.WORDS)
    params = {name: jax.random.normal(jax.random.key(len(name)), shape) / 10 for name in ("embedding", "head")}
    s = run.track(model=params, state=adam.init(params))
    for step in run.steps(STEPS):
        here(step)
        s.model, s.state, loss = update(s.model, s.state, step)
        run.log(loss=loss)
    return s.model
