"""The conditions under which a model's own code gives the same bits twice."""

import contextlib
import random
import warnings

import numpy as np
import torch


def reseed(seed):
    """Only PyTorch's generator varies. What the others decide counts as fixed."""
    torch.manual_seed(seed), np.random.seed(0), random.seed(0)


@contextlib.contextmanager
def seeded(seed):
    """Gives the list of the warnings inside."""
    reseed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@contextlib.contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
