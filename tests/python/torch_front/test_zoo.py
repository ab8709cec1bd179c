"""A quick, varied part of the census, and a check that the census can fail."""

import tomllib
import warnings

import pytest
import torch
from torch import nn

import shardinit
import shardinit.torch as st
from processes import ROOT
from torch_models import Holder
from zoo import census, gradients, pinned, sample, verdict

CANNOT_RUN = {"transformers:swin"}  # Its heads do not divide the shrunken width.


@pytest.mark.parametrize("model", sample.MODELS)
def test_a_real_model_is_right_when_recorded_and_has_its_released_bits(model):
    row = verdict.judge(model)
    assert row["deferred"] == (verdict.RIGHT, "")
    assert row["unrecorded"][0] == verdict.REFUSED, row["unrecorded"]
    assert row["reset"][0] != verdict.CRASHED, row["reset"]
    assert row["gradients"] == verdict.COMPARED or model in CANNOT_RUN, row["gradients"]
    assert row["bits"] == (pinned.SAME, "")


def test_the_tests_install_the_releases_whose_models_are_pinned():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    assert dict(each.split("==") for each in groups["census"]) == pinned.read()[0]
    assert {"include-group": "census"} in groups["test"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: model.a.mul_(1.1), "another distribution"),
        (lambda model: model.a[1:].uniform_(-(3**0.5), 3**0.5), "another distribution"),
        (lambda model: model.a[0].normal_(), "do not depend on the seed"),
        (lambda model: model.b.copy_(model.a), "equal draws"),
        (lambda model: model.c.normal_(), "no copies"),
        (lambda model: setattr(model, "c", model.b), "other ties"),
    ],
)
def test_the_census_notices_a_wrong_weight(spoil, words):
    @torch.no_grad()
    def build():
        model = Holder(a=torch.randn(200, 100), b=torch.randn(200, 100))
        model.a[0] = 0
        model.c = nn.Parameter(model.b.clone())
        return model

    first, second = (verdict.eager(build, seed)[0] for seed in range(2))
    model = build()
    assert not list(verdict.faults(model, first, second, keeps_copies=True))
    with torch.no_grad():
        spoil(model)
    assert words in str(list(verdict.faults(model, first, second, keeps_copies=True)))


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


def hooked_layers():
    model = layers()
    model[0].weight.register_hook(lambda gradient: gradient.triu())
    return model


def a_bad_input_and_a_good_one(model):
    return [{"input": torch.randn(8, 5)}, {"input": torch.randn(8, 4)}]


def test_gradients_agree_whatever_values_the_eager_model_began_with():
    found = gradients.compare(hooked_layers(), hooked_layers, a_bad_input_and_a_good_one)
    assert found == gradients.Comparison([])


def test_the_census_notices_a_lost_hook():
    found = gradients.compare(layers(), hooked_layers, a_bad_input_and_a_good_one)
    assert found.faults == ["0.weight has another gradient"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: model[3].bias.requires_grad_(False), "a gradient for ['3.bias']"),
        (lambda model: model.register_forward_hook(lambda *_: 1 / 0), "eager model runs"),
        (lambda model: model.eval(), "another gradient"),
    ],
)
def test_the_census_notices_a_model_that_steps_otherwise(spoil, words):
    model = layers()
    spoil(model)
    assert words in gradients.compare(model, layers, a_bad_input_and_a_good_one).faults[0]


def test_a_model_that_does_not_run_eagerly_is_not_counted_as_compared():
    found = gradients.compare(layers(), layers, lambda model: [{"input": torch.randn(8, 5)}])
    assert not found.faults
    assert "cannot be multiplied" in found.why_not


def refuse():
    st.materialize("no module", 0)


def fail_in_a_constructor():
    def build():
        raise ValueError("the model's own")

    st.deferred(build)


def fail_in_shardinit_without_a_raise():
    str(shardinit.ModelPlan([shardinit.TensorPlan("a", (1,), None, "float32", 4, None)]))


def raise_another_type():
    st.deferred(lambda: st.materialize(nn.Linear(2, 2), 0))


def warn():
    warnings.warn("ours", shardinit.ShardinitWarning, stacklevel=1)


def warn_as_the_eager_build_did():
    warnings.warn("the model's own", stacklevel=1)


@pytest.mark.parametrize(
    ("action", "faults", "expected"),
    [
        (refuse, [], verdict.REFUSED),
        (refuse, ["a fault"], verdict.WRONG),
        (fail_in_a_constructor, [], verdict.CRASHED),
        (fail_in_shardinit_without_a_raise, [], verdict.CRASHED),
        (raise_another_type, [], verdict.CRASHED),
        (warn, [], verdict.RIGHT_WARNED),
        (warn, ["a fault"], verdict.WRONG),
        (warn_as_the_eager_build_did, [], verdict.RIGHT),
        (warn_as_the_eager_build_did, ["a fault"], verdict.WRONG),
    ],
)
def test_refusals_crashes_and_warnings_are_told_apart(action, faults, expected):
    def check(findings):
        findings.faults += faults
        action()

    (found, _), _ = verdict.outcome(check, {"the model's own"})
    assert found == expected


@pytest.mark.parametrize(
    ("count", "change", "passes"),
    [
        (1, {"deferred": (verdict.RIGHT_WARNED, "")}, True),
        (2, {"deferred": (verdict.RIGHT_WARNED, "")}, False),
        (9, {"reset": (verdict.WRONG, "")}, True),
        (1, {"reset": (verdict.CRASHED, "")}, False),
        (1, {"deferred": (verdict.WRONG, "")}, False),
        (1, {"unrecorded": (verdict.WRONG, "")}, False),
        (1, {"unrecorded": (verdict.CRASHED, "")}, False),
        (1, {"bits": (pinned.CHANGED, "")}, False),
        (9, {"bits": (pinned.NOT_PINNED, "")}, True),
        (1, {"model": "torch.nn:LSTM", "left out": "too large"}, False),
    ],
)
def test_what_fails_a_census_of_a_hundred(count, change, passes):
    good = dict.fromkeys(verdict.FAILURES, (verdict.RIGHT, ""))
    good |= {"model": "timm:any", "gradients": verdict.COMPARED, "bits": (pinned.SAME, "")}
    assert census.summarize([good | change] * count + [good] * (100 - count)) is passes


@pytest.fixture
def pin(monkeypatch, tmp_path):
    """Puts one line, and a version of PyTorch, in place of the golden file."""

    def write(line, version=torch.__version__):
        pinned.FILE.write_text(f"# Versions: torch=={version.partition('+')[0]}\n{line}\n")
        pinned.read.cache_clear()

    monkeypatch.setattr(pinned, "FILE", tmp_path / "golden.txt")
    yield write
    pinned.read.cache_clear()


def partly_frozen():
    model = nn.Linear(4, 4)
    model.whole = model.tied = nn.Parameter(torch.linalg.qr(torch.randn(4, 4)).Q)
    model.register_buffer("table", torch.tensor([0.1, 0.2]))
    return model


@pytest.mark.parametrize(
    ("name", "expected"),
    [("bias", pinned.CHANGED), *[(name, pinned.SAME) for name in ("whole", "tied", "table")]],
)
def test_a_digest_covers_the_frozen_tensors_and_no_others(pin, name, expected):
    pin(pinned.new_line("torch.nn:any", partly_frozen, ["deferred"]))
    model = st.materialize(st.deferred(partly_frozen), pinned.KEY)
    getattr(model, name).data.add_(1)
    by_route = dict.fromkeys(pinned.ROUTES, pinned.tensor_digests(model))
    assert pinned.compare("torch.nn:any", by_route)[0] == expected


def test_refusing_a_pinned_model_changes_its_bits_in_any_version(pin):
    line, refused = "torch.nn:any 0123456789abcdef -", dict.fromkeys(pinned.ROUTES)
    pin(line)
    assert pinned.compare("torch.nn:any", refused)[0] == pinned.CHANGED
    pin(line, version="1.0")
    bits, reason = pinned.compare("torch.nn:any", refused)
    assert bits == pinned.CHANGED
    assert "digests are of 1.0" in reason


def test_a_new_line_is_the_one_that_the_release_gave(capsys, monkeypatch):
    model = "torch.nn:Transformer"
    monkeypatch.setattr(pinned, "other_versions", lambda library: ())  # for ./dev older-torch
    census.print_new_line(model)
    assert capsys.readouterr().out in pinned.FILE.read_text().splitlines(keepends=True)
