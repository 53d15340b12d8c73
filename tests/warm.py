"""What the harness's fork server does once, so that its children need not. It starts no thread and no backend."""

import contextlib
import gc
import importlib

import pillion
from pillion.run.record import environment, sources
from pillion.store import forms, lineage, manifest
from tests import inside

gc.disable()  # each hole that a collection leaves is a page that every child would fill, and so copy
for name in (
    *("pytest", "hypothesis", "pynvml", "fsspec.implementations.local", "PIL.PngImagePlugin"),
    *("jax", "optax", "equinox", "flax.nnx"),
    *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *("torch.profiler._cupti_monitor", "tests.harness"),
    *("pillion.frameworks.numpy", "pillion.frameworks.torch", "pillion.frameworks.jax"),
    *("pillion.cli.app", *pillion._HOMES.values()),  # the modules alone, so that a name can still have its first use
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

pillion.Run("unused")  # builds the default plugins' validators
for kind in (manifest.Manifest, *lineage.EVENT_TYPES.values()):
    forms.validator(kind)
inside.overlook_this_checkout()
environment._variables()
sources.own_modules()
gc.freeze()
gc.enable()
