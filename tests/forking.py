"""Spares slow imports. A Python that starts cold takes seconds to import what a training script needs."""

import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import pillion
from tests import harness

_SHOW_WARNING, _START = warnings.showwarning, subprocess.Popen.__init__


def forking(function, *args, imports=(), **kwargs):
    """Calls it in a child, in this folder and environment. Each Python or harness child that it starts is its fork."""
    child = harness.Child(_call, os.getcwd(), dict(os.environ), imports, function, args, kwargs)
    outcome = child.wait(timeout=280)
    assert outcome.code == 0, outcome.output
    return outcome.value


def python(*arguments, imports=()):
    """`subprocess.run`, for a Python command."""
    command = [sys.executable, *map(str, arguments)]
    return forking(subprocess.run, command, imports=imports, capture_output=True, text=True)


class Server:
    """Imports slow libraries once. `call` then runs a function there, whose harness children are its forks."""

    def __init__(self, *imports):
        start = (os.getcwd(), dict(os.environ), imports, int, (), {})
        self._pool = ProcessPoolExecutor(1, harness._CONTEXT, initializer=_call, initargs=start)

    def call(self, function, *args, **kwargs):
        return self._pool.submit(function, *args, **kwargs).result()

    def close(self):
        self._pool.shutdown()


def _call(folder, environment, imports, function, args, kwargs):
    os.chdir(folder)
    _set_environment(environment | {"CUDA_VISIBLE_DEVICES": ""})  # CUDA does not survive a fork
    for name in imports:
        importlib.import_module(name)
    gc.freeze()
    subprocess.Popen.__init__, harness._CONTEXT = _start, multiprocessing.get_context("fork")
    return function(*args, **kwargs)


def _start(process, args, *more, **options):
    """Pipes, sessions and signals are as usual. But where Python would be executed, the fork acts as it."""
    if args[0] == sys.executable:
        options["preexec_fn"] = functools.partial(_act_as_python, list(map(str, args)), options.get("env"))
    _START(process, args, *more, **options)


def _act_as_python(command, environment):
    status = 1
    try:
        _forget_the_parent(environment)
        status = _interpret(command)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)


def _forget_the_parent(environment):
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # also the pipe on which the parent waits for the exec
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    gc.freeze()
    gc.enable()
    atexit._clear()
    _set_environment(dict(os.environ) if environment is None else environment)
    warnings.simplefilter("default", pillion.PillionWarning)
    warnings.showwarning = _SHOW_WARNING
    np.random.seed()
    torch.default_generator.seed()


def _set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None


def _interpret(command):
    sys.orig_argv, arguments = command, command[2:] if command[1] in ("-u", "-P") else command[1:]
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0
