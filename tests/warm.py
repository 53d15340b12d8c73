"""What the harness's fork server imports once, so that its children need not. It starts no thread and no backend."""

import contextlib
import gc
import importlib

import pillion
from pillion.store import lineage, manifest

for name in (
    *(
        "pytest",
        "hypothesis",
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.profiler._cupti_monitor",
        "jax",
        "optax",
        "tests.harness",
    ),
    *("pillion.frameworks.numpy", "pillion.frameworks.torch", "pillion.frameworks.jax"),
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

pillion.Run("unused")  # builds the default plugins' validators
manifest._validator()
for kind in lineage.EVENT_TYPES:
    lineage._validator(kind)
gc.freeze()
