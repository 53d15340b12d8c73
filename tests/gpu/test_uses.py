"""Everyday uses on a GPU: host waits, memory, faults, other devices, the drill and model files."""

import contextlib
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import pillion
from pillion.frameworks import binning
from pillion.frameworks.torch import FRAMEWORK, cuda, mailbox
from tests import inside
from tests.gpu import nets
from tests.gpu.device import DEVICE, needs_cuda, needs_device, python
from tests.harness import PlainRun, frozen, in_child
from tests.waiting import wait_until

pytestmark = needs_device

TRAIN = Path(__file__).with_name("train.py")


def succeeds(folder, *arguments, **variables):
    done = python(folder, *arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("checks", [False, True])
def test_only_a_check_waits_for_the_device(tmp_path, checks, scaled):
    """torch reports its own waits. pillion's are polls of the stream, and those of one step count as one."""
    model, scaler = nets.Transformer().to(DEVICE), torch.amp.GradScaler(DEVICE, 2.0, enabled=scaled)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE == "cuda" else lambda mode: None
    plugins, polled, query = (
        [pillion.EMA(), pillion.Norms(every=1), pillion.Histograms(every=5)],
        set(),
        torch.cuda.Stream.query,
    )
    with (
        pillion.Run(tmp_path, plugins=plugins) as run,
        mock.patch.object(torch.cuda.Stream, "query", lambda stream: polled.add(run.step) or query(stream)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        try:
            for tokens in run.batches(torch.randint(nets.WORDS, (4, 16), device=DEVICE) for _ in range(56)):
                set_mode("warn" if 40 <= run.step < 55 else "default")
                optimizer.zero_grad()
                scaler.scale(loss := model(tokens)).backward()
                if not checks or run.check(loss):
                    scaler.step(optimizer)
                scaler.update()
                run.log(loss=loss)
        finally:
            set_mode("default")
    assert [each for each in caught if "called a synchronizing" in str(each.message)] == []
    assert checks or polled.isdisjoint(range(41, 55))
    assert len(pillion.open(tmp_path).metric("grad/norm").steps) == 56


@needs_cuda
def test_values_arrive_in_stream_order_and_are_seen_in_plain_memory():
    total = torch.zeros(3, device="cuda")
    sent = []
    for _ in range(3):
        torch.cuda._sleep(50_000_000)
        sent.append(mailbox.send(total.add_(1)))
    torch.cuda.synchronize()
    assert all(each.ready() for each in sent)
    assert [each.read().tolist() for each in sent] == [[1] * 3, [2] * 3, [3] * 3]


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_norms_and_histograms_are_the_hosts(dtype):
    values = torch.randn(3_000_000, device="cuda").to(dtype)
    large = torch.full((9,), torch.finfo(dtype).max, dtype=dtype, device="cuda")
    expected = [torch.linalg.vector_norm(each.double().cpu()).item() for each in (values, large)]
    np.testing.assert_allclose(FRAMEWORK.norms_later([values, large], 2).read(), expected, rtol=1e-9)
    values[:2] = torch.tensor([torch.nan, torch.inf])
    assert FRAMEWORK.histogram(values, 64).read() == binning.histogram(FRAMEWORK.to_numpy(values), 64)


@needs_cuda
def test_a_save_waits_for_queued_work_and_uses_pinned_memory(tmp_path):
    weights = torch.zeros(1 << 22, device="cuda")
    with pillion.Run(tmp_path, plugins=[pillion.Checkpoint(every=1)]) as run:
        run.track(weights=weights)
        for _ in run.steps(3):
            torch.cuda._sleep(200_000_000)
            weights += 1
        assert torch.from_numpy(inside.staging_memory(run)).is_pinned()
    for step in (1, 2, 3):
        assert frozen(pillion.open(tmp_path).load("weights", at=step)) == frozen(torch.full_like(weights, step))


@needs_cuda
def test_a_failed_pin_does_not_raise_in_the_next_kernel():
    memory, ones = np.zeros(1 << 22, np.uint8), torch.ones(3, device="cuda")
    unpins = [cuda.pin(ones.device, memory) for _ in range(2)]  # the second finds it registered
    assert (ones * 2).sum().item() == 6
    for unpin in unpins:
        unpin()


def peak_in_weights(path, steps):
    model = nets.Transformer(width=1024, layers=8).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with pillion.Run(path) if path else contextlib.nullcontext(PlainRun()) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(steps):
            optimizer.zero_grad()
            model(torch.randint(nets.WORDS, (4, 16), device="cuda")).backward()
            optimizer.step()
    return torch.cuda.max_memory_allocated() / sum(each.nbytes for each in model.parameters())


@needs_cuda
def test_neither_a_run_nor_its_resume_keeps_a_second_copy_on_the_device(tmp_path):
    plain, fresh, resumed = (
        in_child(peak_in_weights, *each).value for each in ((None, 3), (tmp_path, 3), (tmp_path, 6))
    )
    assert max(fresh, resumed) < plain + 0.5


@needs_cuda
def test_after_a_device_side_assert_the_scripts_error_is_the_last_thing_printed(tmp_path):
    done = python(tmp_path, TRAIN, 9, "assert")
    last = done.stderr.rpartition("Traceback")[2]
    assert done.returncode == 1 and "device-side assert" in last, done.stderr
    assert "terminate called" not in done.stderr and "During handling" not in done.stderr
    run = pillion.open(tmp_path / "run")
    assert run.status == "failed" and run.metric("loss").steps.tolist() == [1, 2, 3, 4, 5, 6]


def test_running_out_of_memory_leaves_a_crash_checkpoint(tmp_path):
    done = python(tmp_path, TRAIN, 9, "out-of-memory")
    assert done.returncode == 1 and "allocate" in done.stderr.rpartition("Traceback")[2]
    assert [each.kind for each in pillion.open(tmp_path / "run").checkpoints()] == ["resume", "crash"]


def test_a_run_moves_to_the_cpu_and_back_says_so_and_is_read_there(tmp_path):
    no_gpu, moves = {"CUDA_VISIBLE_DEVICES": ""}, DEVICE == "cuda"
    succeeds(tmp_path, TRAIN, 5)
    succeeds(tmp_path, "-c", "import pillion; assert pillion.open('run').load('model')['head.bias'].is_cpu", **no_gpu)
    assert ("to the CPU" in succeeds(tmp_path, TRAIN, 6, **no_gpu).stderr) == moves
    assert ("moved from the CPU" in succeeds(tmp_path, TRAIN, 9).stderr) == moves


def test_the_drill_passes_with_default_kernels(tmp_path):
    done = succeeds(tmp_path, "-m", "pillion", "drill", "--", sys.executable, TRAIN, 12)
    assert done.stdout.startswith(("exact", "the resume is exact; your kernels are not repeatable"))


def test_a_step_is_replayed(tmp_path):
    succeeds(tmp_path, TRAIN, 7)
    done = succeeds(tmp_path, "-m", "pillion", "replay", "run", "--step", 6, "--", sys.executable, TRAIN, 7)
    assert "step 6 reproduced the journal" in done.stdout


def test_two_ranks_share_one_gpu(tmp_path):
    for steps in (6, 9):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node 2"
        done = succeeds(tmp_path, *launch.split(), TRAIN, steps, GLOO_SOCKET_IFNAME="lo")
        assert "PillionWarning" not in done.stderr
    assert pillion.open(tmp_path / "run").metric("loss").steps.tolist() == list(range(1, 10))


def test_captures_model_files_and_media(tmp_path):
    model, other = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).to(DEVICE) for _ in range(2))
    inputs = torch.randn(4, 8, device=DEVICE)
    with pillion.capturing(tmp_path / "captured", model=model):
        outputs = model(inputs)
    assert frozen(pillion.open_captures(tmp_path / "captured")["1"][0]) == frozen(outputs)
    pillion.save_model(tmp_path / "model.safetensors", model)
    pillion.load_weights(other, tmp_path / "model.safetensors")
    assert frozen(other) == frozen(model)
    with pillion.Run(tmp_path / "run") as run:
        for _ in run.steps(1):
            run.log(spread=pillion.Histogram(inputs), mean=pillion.Mean(inputs[0, 0], inputs.abs().sum()))
    assert pillion.open(tmp_path / "run").metric("mean").values.tolist() == [inputs[0, 0].item()]


@pytest.mark.parametrize(("name", "needs"), [("model.pt2", "torch"), ("model.onnx", "onnxruntime")])
def test_a_convolution_passes_the_exports_check(tmp_path, name, needs):
    pytest.importorskip(needs)
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.Conv2d(64, 64, 3)).to(DEVICE)
    assert pillion.export(model, tmp_path / name, example=torch.randn(4, 64, 16, 16, device=DEVICE)).exists()


@needs_cuda
def test_the_gpus_figures_are_recorded(tmp_path):
    pytest.importorskip("pynvml")
    with pillion.Run(tmp_path, plugins=[pillion.SystemStats(every="0.1 s")]):
        wait_until(
            lambda: any(
                "system/gpu0/memory_gib" in getattr(each, "values", ()) for each in pillion.open(tmp_path).events()
            )
        )
