"""Comparison of arrays by their bytes."""

import numpy as np


def as_numpy(array):
    if hasattr(array, "detach"):
        import torch

        array = array.detach().cpu()
        if array.is_floating_point():  # PyTorch hands NumPy only the floats that NumPy itself has.
            bits = array.view(getattr(torch, f"int{8 * array.itemsize}"))
            return bits.numpy().view(str(array.dtype).removeprefix("torch."))
    return np.asarray(array)


def assert_same_bits(actual, expected):
    actual, expected = as_numpy(actual), as_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(a.view(f"u{a.itemsize}") for a in (actual, expected)))
