import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import shardinit as si
from shardinit._distributions import integer_constant


def read_only(out):
    return as_strided(out, writeable=False)


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (
            ValueError,
            r"exceeds global shape \(4, 4\) in dimension 1",
            {"global_shape": (4, 4), "offset": (0, 1)},
        ),
        (ValueError, "exceeds the 20 elements", {"global_shape": (4, 5), "offset": 5}),
        (ValueError, "offset needs global_shape", {"offset": (0, 0)}),
        (ValueError, "overflows the limit", {"global_shape": (2**32, 2**31)}),
        (ValueError, "global_shape overflows 64 bits", {"global_shape": (2**64, 4)}),
        (ValueError, "the limit is 16", {"global_shape": (4,) * 17}),
        (
            TypeError,
            "offset must be given as integers, not 0.5",
            {"global_shape": (8, 8), "offset": (0.5, 0)},
        ),
        (ValueError, "'philox' or 'threefry', not 'pcg'", {"algorithm": "pcg"}),
        (ValueError, "threads must be at least 1", {"threads": 0}),
        (ValueError, r"seed must be in \[0, 2\^64\), not -1", {"key": -1}),
        (TypeError, "a key must be", {"key": 1.5}),
        (TypeError, "dist must be a distribution", {"dist": si.Normal}),
        (ValueError, "Bits needs dtype uint32", {"dist": si.Bits()}),
        (TypeError, "dtype int32 is not supported", {"out": lambda out: out.view("int32")}),
        (TypeError, "dtype complex64 is not supported", {"out": lambda out: out.view("complex64")}),
        (TypeError, "byte order", {"out": lambda out: out.view(out.dtype.newbyteorder())}),
        (ValueError, "read-only", {"out": read_only}),
        (ValueError, "read-only", {"out": lambda out: memoryview(out).toreadonly()}),
        (ValueError, "overlaps itself", {"out": lambda out: as_strided(out, (4, 4), (0, 4))}),
        (ValueError, "overlaps itself", {"out": lambda out: as_strided(out, (4, 4), (8, 4))}),
        (TypeError, "out must be a writable array", {"out": lambda out: out.tolist()}),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(error, words, change):
    memory = np.full((4, 4), 7, "float32")
    arguments = {
        "key": 0,
        "dist": si.Normal(),
        **change,
        "out": change.get("out", np.asarray)(memory),
    }
    with pytest.raises(error, match=words):
        si.fill(**arguments)
    assert (memory == 7).all()


def test_a_read_only_dlpack_export_is_refused():
    class Exporter:
        values = read_only(np.zeros(4, "float32"))
        __dlpack__ = values.__dlpack__
        __dlpack_device__ = values.__dlpack_device__

    with pytest.raises(ValueError, match="read-only"):
        si.fill(Exporter(), 0, si.Normal())


@pytest.mark.parametrize(
    ("error", "words", "make"),
    [
        (ValueError, "std must not be negative", lambda: si.Normal(std=-1)),
        (ValueError, "std must be finite", lambda: si.TruncatedNormal(std=np.nan)),
        (ValueError, "low 1 is above high 0", lambda: si.Uniform(1, 0)),
        (ValueError, "lower 1 must be below upper 1", lambda: si.TruncatedNormal(lower=1, upper=1)),
        (TypeError, "std must be one real number", lambda: si.Normal(std=np.ones(3))),
        (TypeError, "mean must be one real number", lambda: si.Normal("0")),
        (ValueError, "mode must be one of fan_in", lambda: si.VarianceScaling(1, "fan", "normal")),
        (
            ValueError,
            "needs two dimensions",
            lambda: si.generate(0, si.VarianceScaling(1, "fan_in", "normal"), 4),
        ),
        (ValueError, r"0 <= n < 2\^32", lambda: si.key(0).fold_in(2**32)),
        (ValueError, "two words", lambda: si.Key((1, 2, 3))),
        (ValueError, "negative size", lambda: si.generate(0, si.Normal(), (-1, 2))),
        (IndexError, "index 4 is outside", lambda: si.generate(0, si.Normal(), (4,), index=4)),
        (IndexError, "more entries", lambda: si.generate(0, si.Normal(), (4,), index=(0, 0))),
        (
            TypeError,
            "index takes integers",
            lambda: si.generate(0, si.Normal(), (4,), index=[0, 1]),
        ),
    ],
)
def test_bad_parameters_are_named(error, words, make):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize(("dtype", "value"), [("float16", 65520), ("bfloat16", -3.4e38)])
def test_a_constant_that_would_round_to_infinity_is_refused(dtype, value):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold the constant"):
        si.generate(0, si.Constant(value), 4, dtype)
    assert np.isfinite(si.generate(0, si.Constant(value * 0.99), 4, dtype)).all()
    assert np.isinf(si.generate(0, si.Constant(value * np.inf), 4, dtype)).all()


@pytest.mark.parametrize(
    ("dtype", "held", "refused"),
    [
        ("int8", -128, 128),
        ("uint8", 255, -1),
        ("int32", 2**24 + 1, 0.5),
        ("int64", 2**63 - 1, 2**63),
        ("uint64", 2**64 - 1, np.inf),
        ("bool", True, 2),
    ],
)
def test_an_integer_dtype_holds_a_constant_exactly_or_refuses_it(dtype, held, refused):
    assert integer_constant(si.Constant(held), dtype) == held
    with pytest.raises(ValueError, match=f"{dtype} cannot hold the constant"):
        integer_constant(si.Constant(refused), dtype)
