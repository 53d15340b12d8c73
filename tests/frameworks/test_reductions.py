"""What a device computes in place of sending an array to the host. The same kernels run on the CPU."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from pillion.frameworks import binning, registry
from pillion.frameworks.base import careful_norm
from pillion.frameworks.jax import framework as on_jax
from pillion.frameworks.jax import reductions as jax_reductions
from pillion.frameworks.torch import reductions
from pillion.store import dtypes
from pillion.store.dtypes import Finiteness

KERNELS = {
    "torch": (lambda values, dtype: torch.tensor(values).to(getattr(torch, dtype)), reductions),
    "jax": (jnp.asarray, jax_reductions),
}
FLOATS = ["float32", "bfloat16", "float16"]


def reduced(framework, kernel, values, dtype):
    make, kernels = KERNELS[framework]
    return registry.named(framework).bytes_of(getattr(kernels, kernel)(make(values, dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("framework", KERNELS)
def test_checksums_are_small_and_see_a_changed_element_a_swap_and_flipped_signs(framework, dtype, monkeypatch):
    monkeypatch.setattr(reductions, "_BLOCK", 1000)
    values = np.arange(4096.0).reshape(64, 64) % 251
    swapped, changed = values.copy(), values.copy()
    swapped[0, 1], swapped[0, 2], changed[-1, -1] = 2, 1, 0
    forms = [values, swapped, changed, -values, values.T.copy(), np.roll(values, 1000)]
    found = [reduced(framework, "checksums", each, dtype).tobytes() for each in [*forms, values.copy()]]
    assert len(set(found)) == len(forms) and found[0] == found[-1] and len(found[0]) <= 40


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.complex64, torch.float8_e4m3fn])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1, 1], lambda x: x.T, lambda x: x[1:2, 1]])
def test_torch_checksums_take_any_dtype_and_layout(dtype, view):
    zeros, ones = (reductions.checksums(view(torch.full((3, 5), each).to(dtype))) for each in (0.0, 1.0))
    assert not torch.equal(zeros, ones)
    assert not reductions.checksums(torch.zeros(0, 3).to(dtype)).numel()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("framework", KERNELS)
@pytest.mark.parametrize(
    ("odd", "expected"),
    [([], Finiteness.FINITE), ([-math.inf], Finiteness.INFINITE), ([math.inf, math.nan, -math.inf], Finiteness.NAN)],
)
def test_extremes_are_as_finite_as_the_array(framework, dtype, odd, expected):
    found = reduced(framework, "extremes", np.array([*range(300), *odd, *range(300)], float), dtype)
    assert found.size <= 8 and dtypes.finiteness(found, dtype) == expected


ODD_VALUES = [[0, 0], [3, 3], [1, -2, 7, 0.5], [3e38, -3e38, 3e38], [2e19, 1], [1, math.inf, 2], [math.nan, -math.inf]]


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_jax_norms_are_finite_where_the_values_are(order):
    arrays = [jnp.array(each, jnp.float32) for each in [*ODD_VALUES, []]] + [jnp.array([3e30 + 4e30j])]
    expected = [careful_norm(np.asarray(each), order) for each in arrays]
    np.testing.assert_allclose(registry.named("jax").norms(arrays, order), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_bins_on_a_device_as_the_host_does(dtype, monkeypatch):
    monkeypatch.setattr(on_jax, "_is_usual_on_a_device", lambda _: True)
    for array in (jnp.array(each, dtype) for each in ODD_VALUES):
        assert registry.named("jax").histogram(array, 5).read() == binning.histogram(np.asarray(array), 5)
