"""How a plan is printed."""

import math

import pytest
from scipy import stats

import shardinit as si


def tensor(name, width=4, peak_bytes=0):
    return si.TensorPlan(name, (width,), (width,), "float32", 4, si.Normal(), peak_bytes)


def first_and_last_cells(*tensors):
    rows = [line.split("  ") for line in str(si.ModelPlan(tensors)).splitlines()[1:]]
    return [(row[0], row[-1].strip()) for row in rows]


def test_equal_layers_share_a_line():
    layers = [
        tensor(f"layers.{i}.experts.{j}.w1", 8 if i == 3 else 4) for i in range(6) for j in range(2)
    ]
    others = [tensor(name) for name in ("Dense_0.bias", "Dense_1.bias", "w1", "w2")]
    assert first_and_last_cells(*layers, *others) == [
        ("layers.[0-2,4-5].experts.[0-1].w1 x10", "160"),
        ("layers.3.experts.[0-1].w1 x2", "64"),
        ("Dense_[0-1].bias x2", "32"),
        ("w1", "16"),
        ("w2", "16"),
        ("total", "288"),
    ]


def test_the_total_shows_the_peak():
    plan = si.ModelPlan([tensor("a", peak_bytes=1000), tensor("b", peak_bytes=3000), tensor("c")])
    assert plan.peak_bytes == 3048 and "at the peak, 3,048" in str(plan).splitlines()[-1]
    assert "peak" not in str(si.ModelPlan([tensor("c")]))


@pytest.mark.parametrize(
    ("dist", "reference"),
    [
        (si.Normal(1, 0.5), stats.norm(1, 0.5)),
        (si.Uniform(-1, 3), stats.uniform(-1, 4)),
        (si.TruncatedNormal(1, 0.02), stats.truncnorm(-2, 2, 1, 0.02)),
        (si.TruncatedNormal(0, 0.02, -100, 100), stats.truncnorm(-100, 100, 0, 0.02)),
        (si.TruncatedNormal(0, 1, 9, math.inf), stats.truncnorm(9, math.inf)),
        (si.TruncatedNormal(0, 1, 3, 3 + 1e-6), stats.uniform(3, 1e-6)),
        (si.VarianceScaling(3, "fan_out", "normal"), stats.norm(0, 0.5)),
        (si.VarianceScaling(1, "fan_in", "uniform"), stats.uniform(-1, 2)),
        (
            si.VarianceScaling(3, "fan_in", "truncated_normal"),
            stats.truncnorm(-2, 2, 0, 1 / stats.truncnorm(-2, 2).std()),
        ),
    ],
)
def test_the_standard_deviation_and_the_bounds_are_scipys(dist, reference):
    planned = si.TensorPlan("w", (3, 12), (1, 12), "bfloat16", 2, dist)
    assert planned.std == pytest.approx(reference.std(), rel=1e-6)
    assert planned.bounds == pytest.approx(reference.support())


def test_only_a_random_distribution_shows_its_spread():
    dists = [si.Uniform(-1, 1), si.Normal(2, 0), si.Constant(3), si.Bits(), None]
    plan = si.ModelPlan(si.TensorPlan("w", (1,), (1,), "float32", 4, dist) for dist in dists)
    assert [entry.bounds for entry in plan] == [(-1, 1), (2, 2), (3, 3), None, None]
    header, *rows = str(plan).splitlines()
    cells = [row[header.index("std") : header.index("local bytes")].split() for row in rows]
    assert cells == [["0.5774", "[-1,", "1]"], ["0", "[2,", "2]"], [], [], [], []]
