import array
import copy
import pickle

import numpy as np
import pytest

import golden
import shardinit as si
from bitwise import assert_same_bits
from dtypes import FLOATS

KEY = si.key(42).fold_in("layers.0.wq")
DIST = si.TruncatedNormal(std=0.02)


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


class OnlyOldDLPack(OnlyDLPack):
    def __init__(self, values):
        super().__init__(values)
        self.__dlpack__ = lambda stream=None: values.__dlpack__()


def test_golden_digests_hold():
    for row in golden.ROWS:
        near = si.generate(golden.KEY, row.dist, golden.SHAPE, row.dtype, algorithm=row.algorithm)
        far = np.empty(4096, row.dtype)
        si.fill(
            far,
            golden.KEY,
            row.dist,
            global_shape=(2**20, 2**20),
            offset=2**34 - 2001,
            algorithm=row.algorithm,
        )
        assert (golden.digest(near), golden.digest(far)) == (row.near, row.far), row


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("axis", [0, 1])
def test_shards_on_either_axis_equal_one_process(axis, ranks):
    whole = si.generate(KEY, DIST, (16, 24))
    for rank, expected in enumerate(np.split(whole, ranks, axis)):
        offset = [rank * expected.shape[axis] if d == axis else 0 for d in range(2)]
        out = np.empty(expected.shape, "float32")
        assert si.fill(out, KEY, DIST, global_shape=(16, 24), offset=offset) is out
        assert_same_bits(out, expected)


def test_a_flat_range_takes_its_fans_from_the_global_shape():
    dist = si.VarianceScaling(1, "fan_in", "normal")
    part = si.fill(np.empty(50, "float32"), KEY, dist, global_shape=(16, 24), offset=np.int64(33))
    assert_same_bits(part, si.generate(KEY, dist, (16, 24)).ravel()[33:83])


def test_transposed_and_stepped_views_follow_the_logical_index_and_spare_the_gaps():
    memory = np.full((300, 140), 7, "float32")
    si.fill(memory.T[::2, ::-3], KEY, DIST)
    expected = np.full_like(memory, 7)
    expected.T[::2, ::-3] = si.generate(KEY, DIST, (70, 100))
    assert_same_bits(memory, expected)


def test_an_unaligned_field_of_a_record_array_is_filled():
    records = np.zeros(1000, [("tag", "u1"), ("weight", "f4")])
    si.fill(records["weight"], KEY, DIST)
    assert_same_bits(records["weight"].copy(), si.generate(KEY, DIST, 1000))
    assert not records["tag"].any()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyOldDLPack, memoryview])
def test_other_array_protocols_are_filled_in_place(wrap):
    out = np.zeros((6, 10), "float32").T
    si.fill(wrap(out), KEY, DIST)
    assert_same_bits(out, si.generate(KEY, DIST, (10, 6)))


def test_a_standard_library_array_is_filled():
    assert_same_bits(
        si.fill(array.array("d", [0] * 9), KEY, DIST), si.generate(KEY, DIST, 9, "float64")
    )


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 2**40)])
def test_empty_and_scalar_shapes_work(shape):
    out = si.generate(KEY, DIST, shape)
    assert_same_bits(out, si.generate(KEY, DIST, out.size).reshape(shape))


def test_variance_scaling_of_an_empty_shape_is_empty():
    assert si.generate(KEY, si.VarianceScaling(1, "fan_in", "normal"), (0, 4)).shape == (0, 4)


def test_an_integer_serves_as_a_key_and_bits_default_to_uint32():
    assert_same_bits(si.generate(0, si.Bits(), 1), np.array([0x6627E8D5], "uint32"))


def test_keys_and_distributions_are_values():
    for value in (
        KEY,
        DIST,
        si.Bits(),
        si.VarianceScaling(2, "fan_avg", "uniform", in_axis=[0, 1]),
    ):
        assert {pickle.loads(pickle.dumps(value)), copy.deepcopy(value)} == {value}
    assert_same_bits(
        si.generate(si.Key(KEY.words), pickle.loads(pickle.dumps(DIST)), 9),
        si.generate(KEY, DIST, 9),
    )


def test_a_name_is_hashed_as_utf8():
    state = int(golden.digest(np.frombuffer("größe".encode(), "u1")), 16)
    assert KEY.fold_in("größe") == KEY.fold_in(state >> 32).fold_in(state & 0xFFFFFFFF)


def test_minus_zero_is_a_constant_of_its_own():
    assert len({si.Constant(0), si.Constant(0.0), si.Constant(-0.0)}) == 2
    for dtype in FLOATS:
        assert np.signbit(si.generate(0, si.Constant(-0.0), 70, dtype)).all()


def test_a_batch_equals_its_fills_one_by_one():
    matrix, flat = np.zeros((6, 8), "float16"), np.zeros(5, "uint32")
    batch = [
        si.Fill(matrix[:, :3], 1, si.Normal(), global_shape=(9, 9), offset=(2, 4)),
        (matrix[:, 3:], si.key(2), si.Uniform()),
        (flat, 3, si.Bits(), (4, 4), 7),
    ]
    si.fill_batch(iter(batch), algorithm="threefry", threads=2)

    def whole(*arguments):
        return si.generate(*arguments, algorithm="threefry")

    assert np.array_equal(matrix[:, :3], whole(1, si.Normal(), (9, 9), "float16")[2:8, 4:7])
    assert np.array_equal(matrix[:, 3:], whole(2, si.Uniform(), (6, 5), "float16"))
    assert np.array_equal(flat, whole(3, si.Bits(), (4, 4)).ravel()[7:12])
    si.fill_batch([])


@pytest.mark.parametrize(
    ("second", "kind", "message"),
    [
        (lambda out: (out[3:], 1, si.Normal()), ValueError, "fills 0 and 1 .* same memory"),
        (lambda out: (out[4:], 1, si.Normal(), 3), ValueError, "fill 1 of the batch: .*exceeds"),
        (lambda out: (np.zeros(2, int), 1, si.Normal()), TypeError, "fill 1 of the batch: "),
        (lambda out: (out[4:], -1, si.Normal()), ValueError, "in fill 1 of the batch"),
    ],
)
def test_a_bad_fill_in_a_batch_is_named_before_any_is_written(second, kind, message):
    out = np.zeros(8, "float32")
    with pytest.raises(kind, match=message):
        si.fill_batch([(out[:4], 0, si.Normal()), second(out)])
    assert not out.any()
