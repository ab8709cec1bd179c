"""`bernoulli_`, `randint` and their like, against their definitions in docs/values.md."""

import numpy as np
import pytest
import torch
from scipy import stats

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from replay_steps import recorded
from torch_models import Holder, drawn, refused

SHAPE = (30, 40)


def words(*repeats):
    return drawn("w", si.Bits(), SHAPE, *repeats).numpy().astype(np.int64)


def units(*repeats):
    return (words(*repeats) + 0.5) / 2**32


def values_of(compute, **options):
    return st.materialize(recorded(compute), 0, **options).w


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_bernoulli_is_one_where_the_unit_is_below_p(p, dtype):
    expected = torch.from_numpy(units() < p).to(dtype)
    assert_same_bits(values_of(lambda: torch.empty(SHAPE, dtype=dtype).bernoulli_(p)), expected)


@pytest.mark.parametrize(
    "sample", [lambda p: torch.empty(SHAPE).bernoulli_(p), lambda p: p.expand(SHAPE).bernoulli()]
)
def test_bernoulli_takes_a_tensor_of_probabilities(sample):
    expected = torch.from_numpy(units() < np.arange(40) / 64).float()
    assert_same_bits(values_of(lambda: sample(torch.arange(40) / 64)), expected)


@pytest.mark.parametrize(("towards", "expected"), [(0, 0.0), (None, 0.0), (1, 1.0)])
def test_bernoulli_tells_a_probability_from_the_next_float64(towards, expected):
    p = units() if towards is None else np.nextafter(units(), towards)
    values = values_of(lambda: torch.empty(SHAPE).bernoulli_(torch.tensor(p.tolist(), dtype=float)))
    assert_same_bits(values, torch.full(SHAPE, expected))


@pytest.mark.parametrize("p", [0.0, 1.0])
@pytest.mark.parametrize("form", [float, torch.tensor])
def test_bernoulli_takes_a_tensor_of_no_dimensions(form, p):
    assert_same_bits(values_of(lambda: torch.empty(()).bernoulli_(form(p))), torch.tensor(p))


@pytest.mark.parametrize(
    ("sample", "low", "high"),
    [
        (lambda: torch.randint(10, SHAPE), 0, 10),
        (lambda: torch.randint(2**28, SHAPE), 0, 2**28),
        (lambda: torch.randint(-(2**40), 7 - 2**40, SHAPE), -(2**40), 7 - 2**40),
        (lambda: torch.randint(2**31 - 3, 2**31, SHAPE), 2**31 - 3, 2**31),
        (lambda: torch.randint(2**31 - 3, 2**31 + 1, SHAPE), 2**31 - 3, 2**31 + 1),
        (lambda: torch.randint(-(2**31), 3 - 2**31, SHAPE), -(2**31), 3 - 2**31),
        (lambda: torch.randint(-(2**31) - 1, 3 - 2**31, SHAPE), -(2**31) - 1, 3 - 2**31),
        (lambda: torch.randint(-128, 128, SHAPE, dtype=torch.int8), -128, 128),
        (lambda: torch.randint_like(torch.empty(SHAPE[::-1]).T, 3, 9), 3, 9),
        (lambda: torch.empty(SHAPE).T.random_(3, 9).T, 3, 9),
        (lambda: torch.empty(SHAPE, dtype=torch.bool).random_(2), 0, 2),
        (lambda: torch.empty(SHAPE, dtype=torch.bfloat16).random_(-256, 257), -256, 257),
    ],
)
def test_an_integer_is_the_upper_half_of_a_product(sample, low, high):
    expected = torch.from_numpy(low + (words() * (high - low) >> 32)).to(sample().dtype)
    assert_same_bits(values_of(sample).contiguous(), expected)
    assert_same_bits(values_of(lambda: sample().flip(0)).contiguous(), expected.flip(0))


@pytest.mark.parametrize(
    ("sample", "reference"),
    [
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: x.geometric_(0.2), stats.geom(0.2)),
        (lambda x: x.cauchy_(1, 3), stats.cauchy(1, 3)),
        (lambda x: x.log_normal_(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    ],
)
def test_the_others_are_quantiles(sample, reference):
    values = values_of(lambda: sample(torch.empty(SHAPE, dtype=torch.float64)))
    np.testing.assert_allclose(values, reference.ppf(units()), rtol=1e-10)


@pytest.mark.parametrize(("dtype", "digits"), [(torch.bfloat16, 8), (torch.float16, 11)], ids=str)
def test_a_quantile_is_rounded_once_to_16_bits(dtype, digits):
    def sample(dtype):
        return values_of(lambda: torch.empty(2**20, dtype=dtype).log_normal_())

    exact = sample(torch.float64)
    mantissas, exponents = np.frexp(exact.numpy())
    nearest = torch.from_numpy(np.ldexp(np.rint(mantissas * 2**digits), exponents - digits))
    assert not torch.equal(exact.float().to(dtype), nearest.to(dtype))
    assert_same_bits(sample(dtype), nearest.to(dtype))


def test_the_algorithm_does_not_decide_the_words():
    def sample():
        return torch.randint(1000, SHAPE)

    assert_same_bits(values_of(sample, algorithm="threefry"), values_of(sample))


def test_a_mask_has_other_words_than_the_draw_that_it_thins():
    values = values_of(lambda: torch.randn(SHAPE) * torch.empty(SHAPE).bernoulli_(0.5))
    assert_same_bits(values, drawn("w", si.Normal(), SHAPE) * torch.from_numpy(units(1) < 0.5))


def test_a_shard_of_a_billion_rows_is_sampled_alone():
    model = recorded(lambda: torch.randint(1000, (10**9, 40)), (slice(1, 5), slice(None)))
    assert_same_bits(st.materialize(model, 0).w, torch.from_numpy(words() * 1000 >> 32)[1:5])


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8], ids=str
)
@pytest.mark.parametrize("index", [np.s_[:, :], np.s_[3:, :], np.s_[:, 5:]], ids=str)
def test_large_shards_of_integers_have_their_definition(dtype, index):
    shape, low = (1100, 1001), -7 if dtype.is_signed else 7
    model = recorded(lambda: torch.randint(low, 100, shape, dtype=dtype), index)
    all_words = drawn("w", si.Bits(), shape).numpy().astype(np.int64)
    expected = torch.from_numpy(low + (all_words * (100 - low) >> 32)).to(dtype)
    assert_same_bits(st.materialize(model, 0).w, expected[index].contiguous())


def lower_half(sample):
    """Recorded on the shard alone."""
    index = slice(15, 30), slice(None)
    return st.deferred(lambda: Holder(w=st.mark_shard(torch.nn.Buffer(sample()), SHAPE, index)))


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w.view(-1)])
def test_a_marked_shard_gets_its_slice_through_any_view(view):
    def sample():
        shard = torch.empty(15, 40, dtype=torch.int64)
        view(shard).random_(0, 100)
        return shard

    expected = torch.from_numpy(words() * 100 >> 32)[15:]
    assert_same_bits(st.materialize(lower_half(sample), 0).w, expected)


def test_a_sample_that_is_neither_the_whole_nor_the_shard_is_an_error():
    model = lower_half(lambda: torch.randint(100, (40,)).repeat(15, 1))
    with refused(model, r"'w' is a shard of \(30, 40\), and its draw of shape \(40,\)"):
        st.materialize(model, 0)


def test_a_range_that_is_too_wide_for_one_word_is_pytorchs_with_a_seed_from_the_key():
    high, low = si.key(0).fold_in("w").words
    expected = torch.randint(
        2**40, SHAPE, generator=torch.Generator().manual_seed(high << 32 | low)
    )
    assert_same_bits(values_of(lambda: torch.randint(2**40, SHAPE)), expected)


@pytest.mark.parametrize(
    "sample",
    [
        lambda x: x.bernoulli_(1.5),
        lambda x: x.bernoulli_(torch.rand(30, 41)),
        lambda x: x[0].bernoulli_(torch.rand(1, 40)),
        lambda x: x.add(2).bernoulli(),
        lambda x: x.to(torch.int8).random_(0, 300),
        lambda x: x.random_(5, 5),
        lambda x: x.exponential_(-1),
    ],
)
def test_what_pytorch_refuses_is_an_error(sample):
    model = recorded(lambda: sample(torch.zeros(SHAPE)))
    with refused(model, "while computing 'w'", RuntimeError):
        st.materialize(model, 0)


def test_bernoulli_with_a_number_needs_only_the_shape_of_its_tensor():
    expected = torch.from_numpy(units() < 0.2).float()
    assert_same_bits(values_of(lambda: torch.bernoulli(torch.empty(SHAPE), 0.2)), expected)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("training", "slopes"), [(True, (0.25, 0.5)), (False, (0.375, 0.375))])
def test_rrelu_does_not_read_the_noise_that_it_writes(training, slopes, inplace):
    def compute():
        return torch.nn.functional.rrelu(-torch.ones(SHAPE), 0.25, 0.5, training, inplace)

    assert [bound.item() for bound in (-values_of(compute)).aminmax()] == pytest.approx(
        slopes, 0.02
    )


def test_a_buffer_of_integers_can_still_be_offloaded():
    model = st.deferred(
        lambda: torch.nn.ParameterList([torch.nn.Parameter(torch.randint(9, (40,)), False)])
    )
    assert st.materialize(model, 0)[0].untyped_storage().resizable()
