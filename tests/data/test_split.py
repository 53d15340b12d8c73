import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import pillion
from pillion.frameworks import generators


@given(st.integers(0, 50).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size))), st.integers(0, 99))
def test_each_item_goes_to_one_side_and_the_global_generators_stay(sizes, seed):
    size, count = sizes
    before = generators.global_states()
    train, val = pillion.split(range(size), count, seed=seed)
    assert len(val) == count and sorted(train + val) == list(range(size))
    assert generators.global_states() == before


def test_the_split_is_the_same_for_every_kind_of_data_and_every_version():
    items = torch.arange(10)
    assert pillion.split(items.tolist(), 0.3)[1] == [2, 4, 8] != pillion.split(items.tolist(), 3, seed=1)[1]
    assert pillion.split(items, 3)[1].tolist() == pillion.split(np.arange(10), 3)[1].tolist() == [2, 4, 8]
    val = pillion.split(TensorDataset(items), 3)[1]
    assert [batch.tolist() for (batch,) in DataLoader(val, batch_size=2)] == [[2, 4], [8]]
    assert [int(item) for (item,) in val] == [2, 4, 8]


def test_no_validation_items_keeps_all_and_a_small_share_gives_one():
    assert pillion.split([3, 1, 2], 0) == pillion.split([3, 1, 2], 0.0) == ([3, 1, 2], [])
    assert [len(side) for side in pillion.split(range(10), 0.01)] == [9, 1]


@pytest.mark.parametrize("val", [11, -1, 1.5, float("nan"), True, "2"])
def test_more_than_there_are_is_refused(val):
    with pytest.raises(pillion.PillionError, match="val"):
        pillion.split(range(10), val)
