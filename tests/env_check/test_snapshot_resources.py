"""An env is copied unless its arrays lie in memory that another process can see."""

import mmap
import multiprocessing
import pickle

import numpy as np
import pytest

from upslope.env_experiments.snapshot import EnvSnapshot


class Market:
    def __init__(self, prices):
        self.prices = prices


def test_an_unpickled_array_is_not_shared_memory():
    prices = pickle.loads(pickle.dumps(np.arange(300.0), protocol=5))
    assert EnvSnapshot(Market(prices)).resource is None


@pytest.mark.parametrize(
    "make_buffer", [lambda: mmap.mmap(-1, 64), lambda: multiprocessing.RawArray("d", 8)]
)
def test_an_array_in_shared_memory_is_a_resource(make_buffer):
    prices = np.frombuffer(memoryview(make_buffer()))
    assert EnvSnapshot(Market(prices)).resource is not None
