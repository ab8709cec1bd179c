import inspect

import pytest
import torch

import golden
import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from shardinit.torch._sharding import _placements


def test_golden_digests_hold():
    for row in golden.ROWS:
        tensor = torch.empty(golden.SHAPE, dtype=getattr(torch, row.dtype))
        is_narrow = row.algorithm == "threefry" and tensor.itemsize == 2
        if is_narrow and getattr(row.dist, "lower", 0) in (-100, 8):
            with pytest.raises(ValueError, match="threefry gives a wrong distribution"):
                st.fill_(tensor, golden.KEY, row.dist, algorithm=row.algorithm)
            si.fill(tensor, golden.KEY, row.dist, algorithm=row.algorithm)
        else:
            st.fill_(tensor, golden.KEY, row.dist, algorithm=row.algorithm)
        assert golden.digest(tensor) == row.near, row


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 0.5)),
        ("trunc_normal_", (1, 0.5, 0.8, 2)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (5**0.5,)),
        ("kaiming_normal_", (0, "fan_out", "relu")),
    ],
)
def test_signatures_and_units_are_pytorchs(name, arguments):
    ours, theirs = getattr(st, name), getattr(torch.nn.init, name)
    signatures = [
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (ours, theirs)
    ]
    assert signatures[0][:-2] == signatures[1][:-1]

    torch.manual_seed(0)
    shape, levels = (256, 128, 3, 3), torch.linspace(0.01, 0.99, 21)
    actual, expected = (
        ours(torch.empty(shape), *arguments, key=0),
        theirs(torch.empty(shape), *arguments),
    )
    torch.testing.assert_close(
        actual.quantile(levels), expected.quantile(levels), rtol=0, atol=0.03 * expected.std()
    )


def test_bfloat16_trunc_normal_with_the_default_bounds_has_its_std_and_no_outliers():
    weight = st.trunc_normal_(
        torch.empty(4096, 4096, dtype=torch.bfloat16), std=0.02, key=0
    ).double()
    assert weight.std() == pytest.approx(0.02, rel=1e-3)
    assert 5 * 0.02 < weight.abs().max() < 6.4 * 0.02


def test_bounds_are_absolute_here_and_sigmas_in_a_distribution():
    absolute = st.trunc_normal_(torch.empty(999), std=0.02, a=-0.04, b=0.04, key=0)
    assert_same_bits(absolute, si.generate(0, si.TruncatedNormal(std=0.02, lower=-2, upper=2), 999))


@pytest.mark.parametrize("shape", [(), (0, 3), (70, 90)])
def test_views_scalars_and_empty_tensors_follow_the_logical_index(shape):
    tensor = torch.empty(shape[::-1]).permute(tuple(reversed(range(len(shape)))))
    assert st.normal_(tensor, key=4) is tensor
    assert_same_bits(tensor.contiguous(), si.generate(4, si.Normal(), shape))


@pytest.mark.parametrize("fill", [st.fill_, si.fill])
def test_autograd_notices_the_write(fill):
    weight = torch.nn.Parameter(torch.ones(4))
    loss = (weight * weight).sum()
    fill(weight, 0, si.Normal())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_storage_of(size):
    tensor = torch.empty(6)[2:]
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (
            ValueError,
            r"shardinit\.torch\.materialize",
            lambda: st.normal_(torch.empty(4, device="meta"), key=0),
        ),
        (ValueError, "overlaps itself", lambda: st.normal_(torch.empty(4).expand(2, 4), key=0)),
        (
            TypeError,
            "int64 is not supported",
            lambda: st.normal_(torch.zeros(4, dtype=torch.long), key=0),
        ),
        (TypeError, "sparse", lambda: st.normal_(torch.eye(2).to_sparse(), key=0)),
        (
            ValueError,
            "a must be below b",
            lambda: st.trunc_normal_(torch.empty(4), a=1, b=0, key=0),
        ),
        (ValueError, "two dimensions", lambda: st.xavier_uniform_(torch.empty(4), key=0)),
        (
            ValueError,
            "mode must be",
            lambda: st.kaiming_normal_(torch.empty(4, 4), mode="fan_avg", key=0),
        ),
        (ValueError, "freed", lambda: st.normal_(with_storage_of(0), key=0)),
        (ValueError, "shrunk", lambda: st.normal_(with_storage_of(23), key=0)),
    ],
)
def test_bad_input_is_named(error, words, call):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("length", range(20))
def test_fsdp_over_tensor_parallelism_cuts_what_the_latter_left(length):
    def chunk(values, count, index):
        size = -(-len(values) // count)
        return values[index * size : (index + 1) * size]

    for data in range(4):
        for model in range(2):
            segments = _placements._as_fsdp_cuts(length, [(4, data, 2), (2, model, 1)])
            assert [i for each in segments for i in each] == list(
                chunk(chunk(range(length), 2, model), 4, data)
            )
