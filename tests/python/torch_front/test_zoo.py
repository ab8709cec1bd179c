"""A quick, varied part of the census, and a check that the census can fail."""

import pytest
import torch
from torch import nn

from torch_models import Holder
from zoo import catalog, verdict

MODELS = [
    "torch.nn:Transformer",
    "torch.nn:utils.spectral_norm",
    "torch.nn:utils.parametrizations.weight_norm",
    "peft:lora",
    "peft:vera",
    "torchvision:mobilenet_v3_small",
    "timm:test_nfnet",
    "timm:eva02_tiny_patch14_224",
    "diffusers:ControlNetModel",
    "transformers:modernbert",
    "transformers:longformer",
    "transformers:mamba",
    "transformers:mixtral",
    "transformers:swin",
    "transformers:t5",
    "transformers:vit_mae",
]


@pytest.mark.parametrize("model", MODELS)
def test_a_real_model_is_right_when_recorded_and_never_silently_wrong(model):
    library, name = model.split(":")
    verdicts = verdict.judge(catalog.models_of(library)[name])
    assert verdicts["deferred"] == (verdict.RIGHT, "")
    assert verdicts["unrecorded"][0] != verdict.WRONG, verdicts["unrecorded"]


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
