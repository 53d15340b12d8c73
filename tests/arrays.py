"""Arrays of every kind that has to keep its dtype, shape and bits."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch


def awkward(framework):
    base = np.array([[0.5, -0.0, 3.0], [np.nan, -2.0, 448.0]])
    if framework == "torch":
        values = torch.tensor(base)
        kinds = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "float64", "bool", "complex64", "complex128")
        return {
            **{kind: values.to(getattr(torch, kind)) for kind in kinds},
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "transposed": values.T,
            "sliced": values[:, ::2],
            "scalar": torch.tensor(2**40 + 3),
            "empty": torch.zeros(0, 3),
        }
    make = jnp.asarray if framework == "jax" else np.asarray
    kinds = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16, np.bool_, np.complex64]
    kinds += [np.float64, np.complex128] if framework == "numpy" else []
    return {
        **{np.dtype(kind).name: make(base.astype(kind)) for kind in kinds},
        "int4": make(np.array([-3, 7], ml_dtypes.int4)),
        "transposed": make(base.astype(np.float32)).T,
        "sliced": make(base.astype(np.float32))[:, ::2],
        "scalar": make(np.int32(7)),
        "empty": make(np.zeros((0, 3), np.float32)),
    }
