"""`shardinit.summary`, its report, and the command."""

import itertools
import json
import math
import re
from xml.etree import ElementTree

import matplotlib
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import shardinit as si
import shardinit.torch as st
from dtypes import FLOATS
from processes import ROOT, peak_growth, run_code
from shardinit import _command
from shardinit._summary import combining, reading

matplotlib.use("agg")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
RARE = ["float8_e4m3fnuz", "float8_e8m0fnu", "complex64", "complex128"]
FROZEN = {
    "wörter.weight": np.arange(-2, 4, dtype="float32").reshape(2, 3),
    "steps": np.array([-1, 7], "int64"),
}


def normal(seed, shape=(64, 64), std=1.0):
    return si.generate(seed, si.Normal(std=std), shape)


def random_bits(seed, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), dtype).reshape(shape)


def defined_digest(model):
    """By the code in the manual."""
    section = (ROOT / "docs/values.md").read_text().partition("## The digest")[2]
    names = {}
    exec(re.search(r"```py\n(.*?)```", section, re.S)[1], names)
    return names["digest"](model)


def test_the_digest_is_frozen():
    assert si.summary(FROZEN).digest == defined_digest(FROZEN) == "df720a9d84c3219f"


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *RARE, "bool"])
def test_each_dtype_has_the_digest_that_the_manual_defines(dtype):
    array = normal(0, (5, 7)) > 0 if dtype == "bool" else random_bits(0, (5, 7), dtype)
    model = {"a": array, "scalar": array[0, 0], "empty": array[:0]}
    assert si.summary(model).digest == defined_digest(model)


@settings(max_examples=150, deadline=None)
@given(some.data(), some.sampled_from([*FLOATS, *INTEGERS, *RARE]), some.integers(0, 2**32))
def test_a_digest_ignores_strides_and_windows_and_sees_any_change(data, dtype, seed):
    shape = tuple(data.draw(some.lists(some.integers(2, 9), min_size=2, max_size=4)))
    array = random_bits(seed, shape, dtype)
    digest = si.summary({"w": array}).digest

    order = data.draw(some.permutations(range(array.ndim)))
    steps = tuple(slice(None, None, data.draw(some.sampled_from([2, -2]))) for _ in shape)
    spread = np.zeros([2 * shape[axis] for axis in order], dtype)[steps].transpose(
        np.argsort(order)
    )
    spread[...] = array
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "WINDOW_ELEMENTS", data.draw(some.integers(5, 200)))
        assert si.summary({"w": spread}).digest == digest

    flipped, swapped = array.copy(), array.copy().ravel()
    bit = data.draw(some.integers(0, 8 * array.nbytes - 1))
    flipped.ravel().view("uint8")[bit // 8] ^= 1 << bit % 8
    i, j = (data.draw(some.integers(0, array.size - 1)) for _ in "ij")
    swapped[[i, j]] = swapped[[j, i]]
    others = [{"w": flipped}, {"v": array}, {"w": array.ravel()}, {"w": array, "x": array[:0]}]
    others += [{"w": swapped.reshape(shape)}] * (swapped.tobytes() != array.tobytes())
    assert all(si.summary(other).digest != digest for other in others)


def test_a_digest_sees_the_dtype_and_which_name_has_which_values():
    a, b = normal(0), normal(1)
    assert si.summary({"a": a, "b": b}) == si.summary({"b": b, "a": a})
    assert si.summary({"a": a, "b": b}) != si.summary({"a": b, "b": a})
    assert si.summary({"a": a}) != si.summary({"a": a.view("int32")})


def test_a_difference_that_passes_the_first_round_of_the_hash_is_seen_in_a_swap():
    first, second = np.zeros((2, 1027), "uint64")
    first[317] = second[1026] = 0x8000000200000008
    assert si.summary({"w": first}) != si.summary({"w": second})


def test_the_spare_bits_of_a_narrow_type_do_not_count():
    wide, narrow = (np.array([code], "uint8").view("int4") for code in (0xFD, 0x0D))
    assert si.summary({"w": wide}).digest == defined_digest({"w": narrow})


def test_broadcast_and_byte_swapped_arrays_count_as_their_values():
    row = normal(0, 8)
    plain = si.summary({"w": np.tile(row, (3, 1))})
    assert si.summary({"w": np.broadcast_to(row, (3, 8))}) == plain
    assert si.summary({"w": np.tile(row, (3, 1)).astype(">f4")}) == plain
    windows = np.lib.stride_tricks.sliding_window_view(row, 3)
    assert si.summary({"w": windows}) == si.summary({"w": windows.copy()})


def assert_statistics(array):
    found = si.summary({"w": array})["w"]
    with np.errstate(invalid="ignore"):
        values = array.astype("float64").ravel()
    finite = values[np.isfinite(values)]
    assert (found.count, found.nonfinite) == (values.size, values.size - finite.size)
    assert (found.zeros, found.min, found.max) == ((finite == 0).sum(), finite.min(), finite.max())
    assert found.std == pytest.approx(finite.std(), rel=1e-9)
    assert found.mean == pytest.approx(finite.mean(), rel=1e-12, abs=1e-12 * finite.std())
    reach = 2.0**found.histogram_exponent
    assert reach / 2 <= abs(finite).max() < reach
    edges = np.linspace(0, reach, 65)
    below, above = (np.histogram(abs(finite[side]), edges)[0] for side in (finite < 0, finite >= 0))
    assert found.histogram == (*below[::-1], *above)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "float8_e4m3fnuz"])
def test_the_statistics_are_those_of_float64(dtype):
    if np.dtype(dtype).itemsize <= 2:
        every_code = np.arange(2**16, dtype="uint16")
        assert_statistics(every_code.astype(f"u{np.dtype(dtype).itemsize}").view(dtype))
    assert_statistics(abs(normal(1, (301, 401), std=20)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_mean_of_50_000_spreads_costs_no_digits(dtype):
    assert_statistics((normal(2, (1500, 1500), std=10).astype("float64") + 500_000).astype(dtype))


def test_a_tensor_without_finite_values_has_no_mean():
    found = si.summary({"w": np.array([np.nan, -np.inf, np.inf])})["w"]
    assert found.nonfinite == 3 and all(map(math.isnan, (found.mean, found.std, found.max)))


def test_equal_layers_share_a_line_and_the_digest_is_last():
    model = {f"layers.{n}.w": normal(n, std=1 + n // 3) for n in range(4)}
    report = si.summary(model | {"norm": np.ones(3, ml_dtypes.bfloat16)})
    _, layers, norm, last = str(report).splitlines()
    assert re.match(r"layers\.\[0-3\]\.w x4 +\(64, 64\) +float32 +\S+ +0\.9\d* to [12]", layers)
    assert norm.split() == ["norm", "(3,)", "bfloat16", "1", "0", "1", "1", "0"]
    assert last == f"tensors: 5, elements: 16,387, digest: {report.digest}"


def test_what_needs_a_look_comes_first():
    model = {f"layers.{n}.w": normal(n) for n in range(5)} | {"a": np.ones(9), "b": np.ones(9)}
    dist = si.Normal()
    plan = si.ModelPlan(si.TensorPlan(n, (64, 64), (64, 64), "float32", 4, dist) for n in model)
    plan = si.ModelPlan(plan[:5])
    assert si.summary(model, plan=plan).findings == []
    model["layers.0.w"][3, 3] = np.nan
    model["layers.1.w"] = model["layers.2.w"].copy()
    model["layers.4.w"] *= 1.2
    assert str(si.summary(model, plan=plan)).splitlines()[:3] == [
        "! non-finite values: layers.0.w (1 of 4,096)",
        "! equal to one another: layers.[1-2].w",
        f"! not the planned spread: layers.4.w (std {model['layers.4.w'].std():.3g}, planned 1)",
    ]
    with pytest.raises(ValueError, match=r"the plan has 'layers\.0\.w'"):
        si.summary({f"layers.{n}.w": normal(n) for n in range(1, 6)}, plan=plan)
    assert si.summary({"layers.3.w": normal(0)}, plan=plan).findings == []


@pytest.mark.parametrize(("rows", "zeroed"), [(1, 1), (2, 1), (4, 1), (4, 3), (64, 8)])
def test_one_row_of_padding_is_within_the_plan_and_more_zeros_are_not(rows, zeroed):
    table = normal(0, (rows, 4096))
    plan = si.ModelPlan([si.TensorPlan("w", table.shape, table.shape, "float32", 4, si.Normal())])
    table[:zeroed] = 0
    is_padding = zeroed == 1 and rows > 1
    assert len(si.summary({"w": table}, plan=plan).findings) == (not is_padding)


def test_a_finding_names_no_sound_expert():
    names = [f"layers.{layer}.experts.{expert}.w" for layer, expert in ((0, 1), (1, 0))]
    (finding,) = si.summary(dict.fromkeys(names, np.array([np.inf]))).findings
    assert all(name in finding for name in names)


def test_comparing_names_the_tensors_that_differ():
    same = {"same": normal(0)}
    first = same | {"a": normal(1), "b": normal(2), "c": np.array([1.0, -1]), "d": normal(3)}
    second = same | {"a": normal(1).T[:8], "b": normal(2).astype("f2"), "c": 2 * first["c"]}
    assert si.summary(first).compare(si.summary(second | {"e": normal(3)})) == {
        "a": "shape (64, 64) against (8, 64)",
        "b": "dtype float32 against float16",
        "c": "other values, with std 1 against 2",
        "d": "only in the first",
        "e": "only in the second",
    }


def test_json_is_strict_and_gives_the_summary_back():
    report = si.summary({"w": normal(0), "nan": np.array([np.nan])})
    json.loads(report.to_json(), parse_constant=pytest.fail)
    restored = si.Summary.from_json(report.to_json())
    assert restored == report and str(restored) == str(report) and not restored.compare(report)
    with pytest.raises(ValueError, match="not a summary's JSON"):
        si.Summary.from_json('{"digest": "0"}')


def test_names_stay_text_in_a_notebook_and_in_a_plot(tmp_path):
    name = r"<script>alert(1)</script> & $\nosuchcommand$"
    weight = normal(0)
    weight[0, 0] = np.inf
    report = si.summary({name: weight})
    page = ElementTree.fromstring(report._repr_html_())
    assert page.find(".//script") is None
    assert page.find(".//td").text == name and name in page.find("p").text
    report.plot().savefig(tmp_path / "plot.png")


def test_a_plot_has_each_kinds_spreads_by_depth_and_all_its_values():
    model = {f"layers.{n}.w": normal(n, std=2.0**-n) for n in (0, 1, 12)}
    report = si.summary(model | {"bias": np.zeros(4), "head": normal(9)})
    spreads, histogram = report.plot("layers.*").axes
    assert spreads.lines[0].get_xydata().tolist() == [
        [n, report[f"layers.{n}.w"].std] for n in (0, 1, 12)
    ]
    counts, edges, _ = histogram.patches[0].get_data()
    assert counts.tolist() == np.histogram(list(model.values()), edges)[0].tolist()
    assert len(report.plot().axes) == 4
    with pytest.raises(ValueError, match="'bias' has a spread"):
        report.plot("bias")


def test_only_plotting_needs_matplotlib():
    code = """
    import sys, numpy as np, pytest, shardinit as si
    sys.modules["matplotlib"] = None
    report = si.summary({"w": np.arange(3.0)})
    with pytest.raises(ModuleNotFoundError, match=r"shardinit\\[plot\\]"):
        report.plot()
    print("torch" in sys.modules, "jax" in sys.modules)
    """
    assert run_code(code) == "False False\n"


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (normal(0), TypeError, "a dict of arrays"),
        ({}, ValueError, "no tensors"),
        ({0: normal(0)}, TypeError, "must be a string"),
        ({"params": {"w": normal(0)}}, TypeError, "'params' is a dict"),
        ({"w": np.array(["text"])}, TypeError, "'w'.*cannot be summarized"),
        ({"w": np.array([None])}, TypeError, "'w'.*cannot be summarized"),
        ({"w": torch.ones(2)}, TypeError, "use shardinit.torch.summary"),
    ],
)
def test_bad_input_is_named(given, error, words):
    with pytest.raises(error, match=words):
        si.summary(given)


def combined(*ranges, exchange=lambda own: [own]):
    values = np.arange(8.0)
    blocks = (reading.Block(values, [taken], taken.start, [1]) for taken in ranges)
    return combining.combine(
        (reading.Held("w", "float64", (8,), [b]) for b in blocks), None, exchange
    )


def test_shards_must_make_up_the_whole():
    assert combined(range(3), range(3, 8), range(3)) == si.summary({"w": np.arange(8.0)})
    with pytest.raises(ValueError, match="have 7 of the 8 elements"):
        combined(range(3), range(4, 8))
    for ranges in ((range(4), range(2, 6)), (range(4), range(8))):
        with pytest.raises(ValueError, match="overlap without being equal"):
            combined(*ranges)


def test_many_tensors_are_exchanged_in_bounded_rounds_and_keep_their_order(monkeypatch):
    model = {f"w{n}": np.full(2, n) for n in range(200)}
    expected, sent = si.summary(model), []
    monkeypatch.setattr(combining, "_PARTS_IN_A_ROUND", 20)
    holdings = (reading.Held(n, "int64", (2,), [reading.Block.whole(a)]) for n, a in model.items())
    found = combining.combine(holdings, None, lambda own: sent.append(own) or [own])
    assert found == expected and list(found) == list(model)
    assert max(map(len, sent[1:])) < 40


TENSORS = {
    "layers.10.w": torch.from_numpy(normal(0)).bfloat16(),
    "layers.2.w": torch.from_numpy(normal(1)).to(torch.float8_e4m3fn),
    "mask": torch.arange(5) > 1,
    "phases": torch.polar(torch.ones(3), torch.arange(3.0)),
    "scalar": torch.tensor(3),
    "empty": torch.ones(0, 2),
}


def save_in_parts(folder):
    files = {}
    for number, names in enumerate((list(TENSORS)[:2], list(TENSORS)[2:]), 1):
        file = f"model-0000{number}-of-00002.safetensors"
        safetensors.torch.save_file({name: TENSORS[name] for name in names}, folder / file)
        files |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_a_checkpoint_has_the_digest_of_its_tensors(tmp_path):
    expected = st.summary(TENSORS)
    safetensors.torch.save_file(TENSORS, tmp_path / "consolidated.safetensors")
    assert (
        si.summary(tmp_path) == si.summary(str(tmp_path / "consolidated.safetensors")) == expected
    )
    save_in_parts(tmp_path)
    assert si.summary(tmp_path / "model.safetensors.index.json") == expected
    with pytest.raises(ValueError, match=r"'consolidated\.safetensors': name one"):
        si.summary(tmp_path)
    (tmp_path / "consolidated.safetensors").unlink()
    assert si.summary(tmp_path) == expected
    assert list(si.summary(tmp_path))[1:3] == ["layers.2.w", "layers.10.w"]


SECOND = "model-00002-of-00002.safetensors"
DAMAGES = {
    "No such file": lambda folder: (folder / SECOND).unlink(),
    "cut short": lambda folder: (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:-1]),
    "no valid header": lambda folder: (folder / SECOND).write_text("version https://git-lfs"),
    "unfinished": lambda folder: (folder / "model.safetensors.index.json").unlink(),
    "weight_map": lambda folder: (folder / "model.safetensors.index.json").write_text("[]"),
    "end to end": lambda folder: (folder / SECOND).write_bytes((folder / SECOND).read_bytes() * 2),
    "name one": lambda folder: (folder / "adapter_model.safetensors").touch(),
    "where 'empty'": lambda folder: safetensors.torch.save_file({}, folder / SECOND),
    "where 'layers.10.w'": lambda folder: safetensors.torch.save_file(TENSORS, folder / SECOND),
    "has no .safetensors": lambda folder: [file.unlink() for file in list(folder.iterdir())],
}


@pytest.mark.parametrize("words", DAMAGES)
def test_a_damaged_checkpoint_has_no_digest(words, tmp_path, capsys):
    save_in_parts(tmp_path)
    DAMAGES[words](tmp_path)
    assert _command.main(["summary", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


def test_the_command_prints_plots_and_stores_and_spares_other_files(tmp_path, capsys, monkeypatch):
    save_in_parts(tmp_path)
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert _command.main(["summary", ".", "--plot", "w.png", "--json", "w.json"]) == 0
        assert capsys.readouterr().out == f"{si.summary('.')}\n"
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
    assert si.Summary.from_json((tmp_path / "w.json").read_text()) == st.summary(TENSORS)
    for option, file in itertools.product(
        ("--json", "--plot"), (SECOND, "model.safetensors.index.json")
    ):
        assert _command.main(["summary", ".", option, file]) == 1
    assert _command.main(["summary", ".", "--plot", "w"]) == 1
    assert _command.main(["summary", ".", "--plot", "both.png", "--json", "both.png"]) == 1
    assert si.summary(".") == st.summary(TENSORS)


def test_a_large_file_is_read_in_little_memory(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2**26)}, tmp_path / "model.safetensors")
    assert peak_growth(lambda: si.summary(tmp_path)) < 32 * 2**20
