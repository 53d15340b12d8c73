"""The CUDA paths: device generators, pinned staging on a side stream, numbers that arrive later."""

import pytest
import torch

import pillion
from tests import inside, toys
from tests.harness import assert_exact_everywhere, frozen

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_cuda(run, here):
    model = toys.net().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=True)
    scaler, noise = torch.amp.GradScaler(init_scale=2.0**19), torch.Generator("cuda").manual_seed(1)
    run.track(model=model, optimizer=optimizer, scaler=scaler, noise=noise)
    for x, y in run.batches(toys.noisy_loader(pin_memory=True), epochs=2):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = toys.loss_of(model, (x.cuda() + torch.randn(4, device="cuda", generator=noise), y.cuda()))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.log(loss=loss)
        here(run.step)
    return model, optimizer, scaler


def test_a_kill_at_every_step_changes_nothing(tmp_path):
    assert_exact_everywhere(on_cuda, tmp_path)


def test_a_save_waits_for_queued_work_and_uses_pinned_memory(path):
    weights = torch.zeros(1 << 22, device="cuda")
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=1)]) as run:
        run.track(weights=weights)
        for _ in run.steps(3):
            torch.cuda._sleep(200_000_000)
            weights += 1
        assert torch.from_numpy(inside.staging_memory(run)).is_pinned()
    for step in (1, 2, 3):
        assert frozen(pillion.open(path).load("weights", at=step)) == frozen(torch.full_like(weights, step))


def test_logging_does_not_wait_for_the_device(path):
    total = torch.zeros((), device="cuda")
    with pillion.Run(path) as run:
        for _ in run.steps(3):
            total += 1
            torch.cuda.set_sync_debug_mode("error")
            try:
                run.log(loss=total)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert pillion.open(path).metric("loss").values.tolist() == [1, 2, 3]
