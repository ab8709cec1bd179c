"""Other libraries' models land on the device with the CPU's bits."""

import pytest
import torch

import shardinit.torch as st
from accelerator import CPU, FIRST, TYPE, assert_same_values, devices_of
from zoo import catalog, sample, verdict
from zoo.seeding import seeded

# An offline GPU machine may lack the libraries.
for library in ("diffusers", "peft", "timm", "torchvision", "transformers"):
    pytest.importorskip(library, exc_type=ModuleNotFoundError)

import torch_golden  # noqa: E402


@pytest.mark.parametrize("case", torch_golden.CASES)
def test_a_frozen_model_has_the_cpus_bits(case):
    on_device, on_cpu = (torch_golden.materialized(case, 1, device=d) for d in (TYPE, CPU))
    assert set(devices_of(on_device).values()) == {FIRST}
    assert_same_values(on_device, on_cpu)


@pytest.mark.parametrize("name", sample.MODELS)
def test_a_real_model_lands_on_the_device_with_the_cpus_bits(name):
    library, kind = name.split(":")
    (build, _), _ = verdict.fitting(catalog.models_of(library)[kind])

    def made(record, **options):
        with seeded(0):
            return st.materialize(record(), 7, **options)

    def in_a_context():
        with torch.device(TYPE):
            return build()

    expected = made(lambda: st.deferred(build))
    by_argument = made(lambda: st.deferred(build), device=TYPE)
    assert set(devices_of(by_argument).values()) == {FIRST}
    assert_same_values(by_argument, expected)
    for record in (lambda: st.deferred(in_a_context), lambda: st.deferred(build).to(TYPE)):
        model = made(record)
        assert {each.device for each in model.parameters()} == {FIRST}
        assert_same_values(model, expected)
