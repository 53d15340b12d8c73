"""`start()` and `close()` across the cells of a real IPython kernel."""

import pytest
from jupyter_client.manager import start_new_kernel

import pillion

SET_UP = """
import os, time, numpy as np, pillion
np.random.seed(0)
run = pillion.Run({path!r}, plugins=[pillion.Checkpoint(every=4)]).start()
s = run.track(weights=np.zeros(2), steps=[])
trouble = {{}}
"""
TRAIN = """
for step in run.steps({budget}):
    s.weights += np.random.rand(2)
    trouble.pop(step, lambda: None)()
    s.steps.append(step)
print("trained")
"""
CHECK = """
np.random.seed(0)
assert s.steps == list(range({budget})), s.steps
assert (s.weights == sum(np.random.rand(2) for _ in s.steps)).all()
"""


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(extra_arguments=["--HistoryManager.enabled=False"])
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def cell(kernel, path):
    manager, client = kernel

    def run(source, budget=10, error=None):
        output = []

        def collect(message):
            output.append(text := message["content"].get("text", ""))
            if "interrupt me" in text:
                manager.interrupt_kernel()

        source = source.format(path=str(path), budget=budget)
        reply = client.execute_interactive(source, output_hook=collect, timeout=120, stop_on_error=False)["content"]
        assert reply.get("ename") == error, "\n".join(reply.get("traceback", ()))
        assert "PillionWarning" not in "".join(output)
        return "".join(output)

    run(SET_UP)
    yield run
    run("run.close()")


WAIT_FOR_INTERRUPT = """
from tests import inside
def wait():
    print("interrupt me", flush=True)
    while not inside.signal_received(run):
        time.sleep(0.01)
trouble[5] = wait
"""


@pytest.mark.parametrize("from_the_top", [False, True])
def test_interrupting_a_cell_pauses_and_running_it_again_goes_on(cell, path, from_the_top):
    cell(WAIT_FOR_INTERRUPT)
    assert "trained" not in cell(TRAIN, error="KeyboardInterrupt")
    assert (pillion.open(path).status, pillion.open(path).step) == ("paused", 6)
    cell("np.random.rand(), s.weights.sum()")
    if from_the_top:
        cell(SET_UP)
    assert "trained" in cell(TRAIN)
    cell(CHECK)
    cell("run.close()")
    assert pillion.open(path).status == "finished"


def test_after_an_error_in_a_step_the_cell_goes_on_from_the_last_resume_point(cell, path):
    cell("trouble[5] = lambda: 1 / 0")
    cell(TRAIN, error="ZeroDivisionError")
    assert (pillion.open(path).status, pillion.open(path).checkpoints()[-1].kind) == ("failed", "crash")
    cell(TRAIN)
    cell(CHECK)


def test_running_a_finished_cell_again_does_nothing_and_a_larger_budget_goes_on(cell):
    cell(TRAIN)
    assert "already finished" in cell(TRAIN)
    cell(TRAIN, budget=15)
    cell(CHECK, budget=15)


def test_running_the_first_cell_again_takes_over_the_open_run(cell):
    cell(TRAIN)
    cell(SET_UP)
    cell(CHECK)


def test_an_error_before_any_checkpoint_asks_for_a_new_start(cell):
    cell("trouble[2] = lambda: 1 / 0")
    cell(TRAIN, error="ZeroDivisionError")
    cell(TRAIN, error="UsageError")
    cell(SET_UP)
    cell(TRAIN)
    cell(CHECK)
