"""How a plan is printed."""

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
