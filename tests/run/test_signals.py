"""Signals pause a run at a boundary, whoever else in the process group they hit."""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import queue
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from unittest import mock

import psutil
import pytest
import torch

import pillion
from tests import inside, toys
from tests.harness import assert_exact, attempt, in_child, reference


def hundred_steps(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    here("set-up")
    for step in run.steps(100):
        here(step + 1)
        toys.update(run, model, optimizer, toys.random_batch())
    print("after the loop", flush=True)
    here("after")
    return model


def send(number, run):
    os.kill(os.getpid(), number)


def send_to_group(number, run):
    os.killpg(0, number)
    time.sleep(0.2)  # long enough for a worker to die of it, if it is going to


def steps_saved(path):
    return [(each.kind, each.step) for each in pillion.open(path).checkpoints()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_saves_at_the_next_boundary_and_exits_with_its_status(number, path):
    outcome = attempt(hundred_steps, path, 7, how=functools.partial(send, number), every=1000)
    assert outcome.code == 128 + number
    assert "after the loop" not in outcome.output and "Traceback" not in outcome.output
    assert (pillion.open(path).status, pillion.open(path).step, steps_saved(path)) == ("paused", 7, [("resume", 7)])
    assert "reproduced" not in assert_exact(hundred_steps, path, [], every=1000).output


def test_a_requested_pause_exits_with_75(path):
    assert attempt(hundred_steps, path, 7, how=pillion.Run.pause, every=1000).code == 75
    assert steps_saved(path) == [("resume", 7)]


def test_a_signal_in_the_last_step_saves_the_end_and_skips_the_code_after_the_loop(path):
    outcome = attempt(hundred_steps, path, 100, how=functools.partial(send, signal.SIGTERM), every=1000)
    assert outcome.code == 143 and "after the loop" not in outcome.output
    assert "after the loop" in assert_exact(hundred_steps, path, []).output


@pytest.mark.parametrize(("place", "saved"), [("set-up", []), ("after", [("resume", 100)])])
def test_outside_the_loops_a_signal_pauses_at_once(place, saved, path):
    assert attempt(hundred_steps, path, place, how=functools.partial(send, signal.SIGTERM), every=1000).code == 143
    assert (pillion.open(path).status, steps_saved(path)) == ("paused", saved)


def break_and_evaluate(run, here):
    run.track(total=0)
    for step in run.steps(100):
        here(step + 1)
        if step == 6:
            break
    time.sleep(30)
    print("evaluated")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_a_step_that_ends_in_break_does_not_wait_for_the_code_after_the_loop(number, path):
    outcome = attempt(break_and_evaluate, path, 7, how=functools.partial(send, number), every=5)
    assert outcome.code == 128 + number and "evaluated" not in outcome.output
    assert (pillion.open(path).status, steps_saved(path)) == ("paused", [("resume", 5)])


def send_and_fail(run):
    send(signal.SIGTERM, run)
    raise ZeroDivisionError


def test_an_error_in_a_step_that_got_a_signal_passes_through(path):
    outcome = attempt(hundred_steps, path, 7, how=send_and_fail, every=1000)
    assert outcome.code == 1 and "ZeroDivisionError" in outcome.output
    assert (pillion.open(path).status, steps_saved(path)) == ("failed", [("crash", 6)])


def press_twice(run):
    send(signal.SIGINT, run)
    send(signal.SIGINT, run)
    time.sleep(60)


def test_a_second_ctrl_c_leaves_at_once_and_saves_no_half_step(path):
    assert attempt(hundred_steps, path, 27, how=press_twice, every=1000).code == 130
    assert (pillion.open(path).status, steps_saved(path)) == ("paused", [])


def with_workers(persistent, run, here):
    loader = toys.noisy_loader(12, num_workers=2, persistent_workers=persistent)
    try:
        return toys.over(lambda: loader, run, here)
    finally:
        if not isinstance(run, pillion.Run) or inside.has_ended(run):
            print("children:", len(psutil.Process().children()))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_the_whole_group_spares_the_workers_until_the_pause(number, persistent, path):
    script = functools.partial(with_workers, persistent)
    outcome = attempt(script, path, 8, how=functools.partial(send_to_group, number), every=1000)
    assert outcome.code == 128 + number, outcome.output
    assert "children: 0" in outcome.output and "Traceback" not in outcome.output
    assert steps_saved(path) == [("resume", 9)]
    assert_exact(script, path, [], every=1000)


def signalled_as_workers_start(started, run, here):
    """A resume is not at a boundary yet when it starts them, so the signal pauses it on the spot."""
    start, count = BaseProcess.start, itertools.count(1)

    def start_and_signal(process):
        start(process)
        if next(count) == started:
            send(signal.SIGTERM, run)
            time.sleep(0.2)

    with mock.patch.object(BaseProcess, "start", start_and_signal):
        return with_workers(False, run, here)


@pytest.mark.parametrize("started", [1, 2])
def test_a_signal_while_a_resume_starts_the_workers_leaves_none(started, path):
    script = functools.partial(with_workers, False)
    assert attempt(script, path, 8, how=pillion.Run.pause, every=1000).code == 75
    outcome = attempt(functools.partial(signalled_as_workers_start, started), path, None, every=1000)
    assert outcome.code == 128 + signal.SIGTERM and "children: 0" in outcome.output, outcome.output
    assert_exact(script, path, [], every=1000)


def with_evaluation_workers(run, here):
    model, optimizer = toys.learner()
    loader, validation = toys.noisy_loader(), toys.noisy_loader(40, num_workers=2)
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
        for index, batch in enumerate(validation):
            toys.loss_of(model, batch)
            here((epoch, index))
    return model


def test_a_signal_that_kills_an_evaluation_loader_pauses_on_the_last_resume_point(path):
    how = functools.partial(send_to_group, signal.SIGTERM)
    outcome = attempt(with_evaluation_workers, path, (1, 2), how=how, every=3)
    assert outcome.code == 143, outcome.output
    assert (pillion.open(path).status, steps_saved(path)[-1]) == ("paused", ("resume", 6))
    assert_exact(with_evaluation_workers, path, [], every=3)


def with_own_handler(path, signalled):
    seen = []

    def own(number, frame):
        seen.append((number, pillion.open(path).status, steps_saved(path)))

    signal.signal(signal.SIGTERM, own)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with pillion.Run(path) as run:
            for step in run.steps(5):
                send(signal.SIGHUP, run)
                if signalled and step == 2:
                    send(signal.SIGTERM, run)
    except pillion.Paused as paused:
        seen.append(paused.code)
    return seen, signal.getsignal(signal.SIGTERM) is own, signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_earlier_handler_runs_once_the_save_is_durable_and_is_put_back(path):
    assert in_child(with_own_handler, path, True).value == ([(15, "paused", [("resume", 3)]), 143], True, True)


def test_handlers_are_put_back_after_a_finish_and_nohup_is_respected(path):
    assert in_child(with_own_handler, path, False).value == ([], True, True)


def test_a_run_works_off_the_main_thread(path):
    def train():
        with pillion.Run(path) as run:
            toys.train(run, 5)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert (pillion.open(path).status, steps_saved(path)) == ("finished", [("resume", 5)])


def terminates_own_child(path):
    def idle(started):
        started.set()
        for _ in range(1200):  # a handler waits for the end of a sleep that began just after its signal
            time.sleep(0.05)

    with pillion.Run(path) as run:
        for _ in run.steps(2):
            started = torch.multiprocessing.Event()
            child = torch.multiprocessing.Process(target=idle, args=(started,))
            child.start()
            started.wait()
            child.terminate()
            child.join()
    return child.exitcode


def test_the_script_can_still_terminate_a_child_that_it_forked(path):
    assert in_child(terminates_own_child, path).value == -signal.SIGTERM
    assert pillion.open(path).status == "finished"


def pauses_in_its_head(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        here(epoch)
        for batch in run.batches(toys.noisy_loader()):
            toys.update(run, model, optimizer, batch)
    return model


def test_a_pause_asked_for_in_a_head_is_not_asked_for_again_by_the_resume(path):
    assert attempt(pauses_in_its_head, path, 1, how=pillion.Run.pause).code == 75
    assert attempt(pauses_in_its_head, path, 1, how=pillion.Run.pause).value == reference(pauses_in_its_head).state


class SignalledWhenDropped:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def in_a_finalizer(run):
    SignalledWhenDropped()


def in_a_catch_all(run):
    try:  # noqa: SIM105
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        pass


def caught_by_name(run):
    with contextlib.suppress(pillion.Paused):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("how", [in_a_finalizer, in_a_catch_all])
@pytest.mark.parametrize("where", ["set-up", "after"])
def test_a_swallowed_pause_still_ends_the_script(where, how, path):
    outcome = attempt(hundred_steps, path, where, how=how)
    assert ("after the loop" in outcome.output) == (where == "after")
    assert (outcome.code, pillion.open(path).status) == (128 + signal.SIGTERM, "paused")


def test_a_script_that_catches_a_pause_by_name_goes_on(path):
    assert attempt(hundred_steps, path, "set-up", how=caught_by_name).value == reference(hundred_steps).state
    assert pillion.open(path).status == "finished"


class SubmitsAtItsEnd(pillion.Plugin):
    """As a mirror does, it waits for work that needs a lock which all thread pools share."""

    def on_close(self, run):
        thread = threading.Thread(target=lambda: ThreadPoolExecutor().submit(logging.getLogger, "new"), daemon=True)
        thread.start()
        thread.join(20)
        print("blocked" if thread.is_alive() else "closed", flush=True)


def in_a_fork():
    os.register_at_fork(before=functools.partial(os.kill, os.getpid(), signal.SIGTERM))
    multiprocessing.get_context("fork").Process().start()


def in_a_submit():
    class Signalled(queue.SimpleQueue):
        def put(self, item):
            if item:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(0.2)  # past the first repeats
            super().put(item)

    pool = ThreadPoolExecutor()
    pool._work_queue = Signalled()
    pool.submit(int)


def signalled_in_its_set_up(path, how):
    with pillion.Run(path, plugins=[SubmitsAtItsEnd()]):
        how()
        time.sleep(30)
        print("went on")


@pytest.mark.parametrize("how", [in_a_fork, in_a_submit])
def test_a_pause_waits_until_locks_that_its_end_needs_are_free(how, path):
    outcome = in_child(signalled_in_its_set_up, path, how)
    assert outcome.code == 128 + signal.SIGTERM and pillion.open(path).status == "paused"
    assert "closed" in outcome.output and not re.search("went on|Exception ignored", outcome.output)


def in_a_forked_process(path):
    signal_itself = functools.partial(signal.raise_signal, signal.SIGTERM)
    process = multiprocessing.get_context("fork").Process(target=signalled_in_its_set_up, args=(path, signal_itself))
    process.start()
    process.join()
    return process.exitcode


def test_a_script_that_was_forked_is_not_taken_to_be_forking(path):
    outcome = in_child(in_a_forked_process, path)
    assert outcome.value == 128 + signal.SIGTERM and "went on" not in outcome.output
