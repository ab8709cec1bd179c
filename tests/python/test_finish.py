"""A draw with a finish has the bits of NumPy's separate steps, or is refused."""

import math
import random

import numpy as np
import pytest

import shardinit as si
from bitwise import assert_same_bits
from dtypes import FLOATS, THREEFRY_FLOATS
from shardinit import _core
from shardinit._fill import fill_block
from shardinit._finish import Finish

KEY = si.key(11)
SHAPE = (67, 131)
INF = math.inf

OPERATIONS = {"times": np.multiply, "divided_by": np.divide, "plus": np.add, "clamped": np.clip}


def finish_of(drawn, steps):
    finish = Finish(drawn)
    for name, *operands in steps:
        finish = finish and getattr(finish, name)(*operands)
    return finish


def finished(dist, finish, algorithm="philox", shape=SHAPE):
    out = np.empty(shape, finish.dtype)
    fill_block(out, KEY, dist, shape, [range(size) for size in shape], algorithm, finish=finish)
    return out


def in_steps(dist, drawn, steps, algorithm="philox", shape=SHAPE):
    values = si.generate(KEY, dist, shape, drawn, algorithm=algorithm)
    for name, *operands in steps:
        single = values.astype("float32")
        if name == "cast":
            values = single.astype(*operands)
        else:
            values = OPERATIONS[name](single, *map(np.float32, operands)).astype(values.dtype)
    return values


def check(dist, drawn, steps, algorithm="philox", shape=SHAPE):
    finish = finish_of(drawn, steps)
    assert finish is not None
    assert finish.is_safe_for(dist, shape, algorithm)
    expected = in_steps(dist, drawn, steps, algorithm, shape)
    assert_same_bits(finished(dist, finish, algorithm, shape), expected)


CLAMP = ("clamped", -0.3, 0.7)
LONGEST = [("times", 0.37), ("divided_by", 1.7), ("plus", 0.11), CLAMP]
COMMON = {
    "a factor, a quotient, a sum and a clamp": ("float32", LONGEST),
    "the same, to bfloat16": ("float32", [*LONGEST, ("cast", "bfloat16")]),
    "the same, to float8": ("float32", [*LONGEST, ("cast", "float8_e4m3fn")]),
    "centred and scaled": ("float32", [("times", 2), ("plus", -1), ("times", 0.03)]),
    "a quotient and a factor": ("float32", [("divided_by", 48**0.5), ("times", 0.1)]),
    "a negative divisor": ("float32", [("divided_by", -3)]),
    "a clamp and then a factor": ("float32", [("clamped", -2, 2), ("times", -0.02)]),
    "one bound": ("float32", [("clamped", 0.1, INF)]),
    "two factors": ("bfloat16", [("times", 0.02), ("times", 0.3)]),
    "a quotient in bfloat16": ("bfloat16", [("divided_by", 768**0.5)]),
    "a quotient among float16's subnormals": ("float16", [("divided_by", 30000)]),
    "in place, then to float8": (
        "bfloat16",
        [("times", 0.37), ("plus", 0.11), CLAMP, ("cast", "float8_e5m2")],
    ),
    "from one 16-bit dtype to the other": ("bfloat16", [("cast", "float16")]),
}


@pytest.mark.parametrize("algorithm", ["philox", "threefry"])
@pytest.mark.parametrize("dist", [si.Normal(), si.Uniform(), si.TruncatedNormal()], ids=repr)
@pytest.mark.parametrize("name", COMMON)
def test_common_steps_fit_and_have_the_bits_of_separate_ones(name, dist, algorithm):
    check(dist, *COMMON[name], algorithm)


@pytest.mark.parametrize("drawn", ["float32", "float64"])
def test_a_factor_may_follow_a_cast_of_philox_alone(drawn):
    steps = [("cast", "bfloat16"), ("times", 0.3)]
    check(si.Uniform(0.1, 0.9), drawn, steps)
    assert not finish_of("float32", steps).is_safe_for(si.Uniform(), SHAPE, "threefry")


@pytest.mark.parametrize("drawn", THREEFRY_FLOATS)
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_zero_gets_the_sign_that_the_separate_steps_give_it(drawn, zero):
    choices = [("times", 3), ("times", -3), ("divided_by", 3), ("divided_by", -4)]
    choices += [("plus", 0.0), ("plus", -0.0)]
    for first in [("times", 5), ("times", -5), ("plus", -0.0)]:
        for second in choices:
            check(si.Constant(zero), drawn, [first, second], shape=(3,))


def random_step(draw):
    def constant():
        return draw.choice([-1, 1, 1]) * draw.choice([2.0, 3.0, 10 ** draw.uniform(-4, 3)])

    name = draw.choice([*OPERATIONS, "cast"])
    if name == "clamped":
        return (name, *sorted(draw.choice([constant(), constant(), end]) for end in (-INF, INF)))
    return (name, draw.choice(FLOATS) if name == "cast" else constant())


DISTRIBUTIONS = [
    *(si.Uniform(*ends) for ends in [(0, 1), (-0.02, 0.02), (95.1, 97.3), (-1, 0)]),
    *(si.Normal(*given) for given in [(0, 1), (0.5, 0.02), (0, 3000), (0, 1e-25)]),
    *(si.TruncatedNormal(0, 0.5, *ends) for ends in [(-2, 2), (-3, 3), (0, INF), (4, 9)]),
    si.Constant(0.3),
]


@pytest.mark.parametrize("algorithm", ["philox", "threefry"])
def test_whatever_fits_and_is_safe_is_finite_and_has_the_bits_of_separate_steps(algorithm):
    draw, accepted = random.Random(5), 0
    for _ in range(6000):
        dist, drawn = draw.choice(DISTRIBUTIONS), draw.choice(THREEFRY_FLOATS)
        steps = [random_step(draw) for _ in range(draw.randint(1, 5))]
        finish = finish_of(drawn, steps)
        if finish is None or not finish.is_safe_for(dist, (1500,), algorithm):
            continue
        accepted += 1
        with np.errstate(over="raise", invalid="raise"):
            expected = in_steps(dist, drawn, steps, algorithm, (1500,))
        assert np.isfinite(expected.astype("float32")).all(), (dist, drawn, steps)
        ours = finished(dist, finish, algorithm, (1500,))
        assert ours.tobytes() == expected.tobytes(), (dist, drawn, steps)
    assert accepted > 1000


def test_a_stepped_transposed_block_equals_its_part_of_the_whole():
    steps = [*LONGEST, ("cast", "float16")]
    out = np.empty((40, 64), "float16").T
    ranges = [range(3, 67), range(5, 125, 3)]
    fill_block(out, KEY, si.Normal(), SHAPE, ranges, "philox", finish=finish_of("float32", steps))
    assert_same_bits(out, in_steps(si.Normal(), "float32", steps)[3:, 5:125:3])


def test_an_output_that_bypasses_the_caches_has_the_same_bits():
    check(si.Normal(), "float32", [("divided_by", 4096**0.25 + 1)], shape=(2**23 + 77,))


@pytest.mark.parametrize(
    ("drawn", "steps"),
    [
        ("float32", [("times", math.nan)]),
        ("float32", [("times", 0)]),
        ("float32", [("divided_by", 0)]),
        ("float32", [("plus", 1e39)]),
        ("float32", [("clamped", 0, 1)]),
        ("float32", [("clamped", 1, -1)]),
        ("float32", [("clamped", math.nan, 1)]),
        ("float32", [("clamped", -1, 1), ("plus", 1)]),
        ("float16", [("clamped", 1e-9, 1)]),
        ("float32", [("divided_by", 3), ("divided_by", 3)]),
        ("float32", [("times", 3)] * 4),
        ("float32", [("times", 3), ("cast", "bfloat16"), ("times", 3)]),
        ("float32", [("cast", "float8_e5m2"), ("cast", "float32")]),
        ("float32", [("cast", "int32")]),
        ("bfloat16", [("cast", "float32"), ("times", 3)]),
        ("float64", [("times", 3)]),
        ("float8_e4m3fn", [("cast", "float32")]),
        ("uint32", [("plus", 1)]),
    ],
)
def test_a_step_that_the_kernels_cannot_do_gives_none(drawn, steps):
    assert finish_of(drawn, steps[:-1]) is not None
    assert finish_of(drawn, steps) is None


@pytest.mark.parametrize(
    ("dist", "drawn", "steps"),
    [
        (si.Normal(0, 100), "float32", [("cast", "float8_e4m3fn")]),
        (si.Uniform(0, 1e5), "float32", [("cast", "float16")]),
        (si.Uniform(0, 65500), "float32", [("cast", "bfloat16"), ("cast", "float16")]),
        (si.Normal(), "float16", [("times", 2e4), ("times", 1e-3)]),
        (si.Normal(), "float32", [("clamped", 500, 600), ("cast", "float8_e4m3fn")]),
        (si.Normal(0, 1e30), "float32", [("times", 1e20), ("clamped", -1, 1)]),
        (si.Normal(0, 1e-30), "float32", [("divided_by", 3)]),
        (si.Uniform(-1, 0), "float32", [("divided_by", 3)]),  # Its greatest value is subnormal.
        (si.Constant(INF), "float32", [("times", 2)]),
    ],
)
def test_a_finish_that_could_overflow_or_underflow_is_unsafe_and_writes_nothing(dist, drawn, steps):
    finish = finish_of(drawn, steps)
    assert not finish.is_safe_for(dist, (8,), "philox")
    out = np.ones(8, finish.dtype)
    with pytest.raises(ValueError, match="do its steps separately"):
        fill_block(out, KEY, dist, (8,), [range(8)], "philox", finish=finish)
    assert (out == 1).all()


def test_a_clamp_makes_a_wide_draw_safe_for_float8():
    check(si.Normal(0, 300), "float32", [("clamped", -448, 448), ("cast", "float8_e4m3fn")])


def test_an_output_of_another_dtype_is_refused():
    out, finish = np.empty(8, "float32"), Finish("float32").cast("bfloat16")
    with pytest.raises(ValueError, match="ends in bfloat16, but the output is float32"):
        fill_block(out, KEY, si.Normal(), (8,), [range(8)], "philox", finish=finish)


@pytest.mark.parametrize("text", ["", "float32 times", "float32 times 1.5", "float32 cubed"])
def test_a_malformed_finish_is_refused(text):
    with pytest.raises(ValueError, match=r"finish|dtype"):
        _core.finish_fits(text)


def test_finishes_are_equal_by_their_bits():
    plus = Finish("float32").plus
    assert len({plus(0.0), plus(-0.0), plus(0.1), plus(float(np.float32(0.1)))}) == 3
