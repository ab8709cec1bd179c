"""Models whose weights are frozen in tests/golden_torch.txt.

`python tests/python/torch_golden.py` prints the lines, for adding a case.
"""

import hashlib
import warnings

import timm.layers
import torch
import transformers
from torch import nn

import shardinit.torch as st
import transformer
from torch_models import GPT, Holder

KEY = 2026


def layers(dtype=None):
    return nn.Sequential(
        nn.Embedding(11, 8, padding_idx=2, dtype=dtype),
        nn.Linear(8, 12, dtype=dtype),
        nn.Conv2d(4, 6, 3, dtype=dtype),
        nn.BatchNorm2d(6, dtype=dtype),
        nn.LSTM(8, 8, dtype=dtype),
        nn.MultiheadAttention(8, 2, add_bias_kv=True, dtype=dtype),
    )


def tied():
    model = transformer.Transformer()
    model.head.weight = model.embed.weight
    return model


def hugging_face(kind, head=transformers.AutoModelForCausalLM, **options):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return lambda: head.from_config(transformers.AutoConfig.for_model(kind, **sizes, **options))


def on_weight(write, dtype=None):
    return lambda: nn.Linear(24, 16, dtype=dtype), {"init_fn": lambda layer: write(layer.weight)}


def parts(weight):
    nn.init.trunc_normal_(weight[2:15:3], std=0.1)
    weight.data[7] = torch.arange(24.0)
    weight.T[3::5].normal_(1, 2)
    weight[:, :4].mul_(3)


def inverse_cdf(weight):
    weight.uniform_(-0.9544997361036416, 0.9544997361036416).erfinv_().mul_(2**0.5)
    # Coarse steps, because the last bit of erfinv_ depends on PyTorch's build.
    weight.add_(0).clamp_(-2, 2).mul_(16).round_()


def arithmetic(weight):
    weight.normal_().div_(3).add_(0.1).mul_(0.7).clamp_(-0.4, 0.5)


def temporaries():
    first = torch.randn(4, 8)
    model = Holder(fused=torch.cat([first, torch.rand(4, 8), torch.randn(4, 8)]), copy=first.T * 2)
    model.truncated = nn.Parameter(timm.layers.trunc_normal_(torch.empty(9), std=0.02))
    return model


def sampled(*samplers):
    """Each writes a weight. The last weight has several blocks."""
    shapes = [(4, 6)] * (len(samplers) - 1) + [(1100, 500)]
    pairs = list(zip(samplers, shapes, strict=True))
    return lambda: nn.ParameterList(
        nn.Parameter(sample(torch.empty(shape)), requires_grad=False) for sample, shape in pairs
    ), {}


CASES = {
    "layers": (layers, {}),
    "layers/threefry": (layers, {"algorithm": "threefry"}),
    "layers/bfloat16": (lambda: layers(torch.bfloat16), {}),
    "layers/float64": (lambda: layers(torch.float64), {}),
    "layers/cast": (lambda: layers().half(), {}),
    "nn.Transformer": (lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True), {}),
    "rules": (transformer.Transformer, {"rules": transformer.RULES}),
    "tied": (tied, {}),
    "stage": (
        lambda: transformer.Layer(32),
        {"prefix": "layers.1", "aliases": {"layers.1.wq.weight": "embed.weight"}},
    ),
    "llama": (hugging_face("llama", intermediate_size=48, tie_word_embeddings=True), {}),
    "gpt2": (hugging_face("gpt2"), {}),
    "bert": (hugging_face("bert", transformers.AutoModel, intermediate_size=48), {}),
    "init_fn/parts": on_weight(parts),
    "init_fn/arithmetic": on_weight(arithmetic),
    "init_fn/arithmetic/bfloat16": on_weight(arithmetic, torch.bfloat16),
    "init_fn/inverse_cdf": on_weight(inverse_cdf),
    "init_fn/reshaped": on_weight(lambda w: w.view(-1).normal_()),
    "init_fn/generator": on_weight(lambda w: w.normal_(generator=torch.Generator())),
    "init_fn/assigned": on_weight(lambda w: setattr(w, "data", w.data * 2)),
    "init_fn/looked_at": on_weight(lambda w: w.normal_(0, w.abs().max().item())),
    "init_fn/rescaled": on_weight(lambda w: (s := w.abs().max(), w.normal_().mul_(s))),
    "recorded/gpt": (GPT, {}),
    "recorded/temporaries": (temporaries, {}),
    "recorded/redrawn": (temporaries, {"init_fn": lambda m: m.fused.add_(torch.randn(12, 8))}),
    "recorded/bernoulli": sampled(
        lambda w: w.uniform_().bernoulli(),
        lambda w: (w[1:].bernoulli_(), w[0].normal_(), w)[2],
        lambda w: w.bernoulli_(0.3),
    ),
    "recorded/integers": sampled(
        lambda w: w.random_(-3, 4),
        lambda w: torch.randint_like(w.T, 2**28, dtype=torch.int32).contiguous(),
        lambda w: torch.randint(5, 1000, w.shape),
    ),
    # In 16 bits, because the last bit in float64 depends on PyTorch's build.
    "recorded/quantiles": sampled(
        lambda w: w.bfloat16().cauchy_(1, 2),
        lambda w: w.bfloat16().log_normal_(0, 0.5),
        lambda w: w.bfloat16().geometric_(0.1),
        lambda w: w.bfloat16().exponential_(3),
    ),
}


def materialized(name, key=KEY, **extra):
    build, options = CASES[name]
    if name.startswith("recorded/"):
        return st.materialize(st.deferred(build), key, **options, **extra)
    model = transformer.on_meta(build)
    return st.materialize(model, key, reset_parameters=True, **options, **extra)


def digest(name):
    model = materialized(name)
    state = hashlib.sha256()
    for path, weight in sorted(model.state_dict().items()):
        state.update(path.encode() + weight.reshape(-1).view(torch.uint8).numpy().tobytes())
    return state.hexdigest()[:16]


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    for case in CASES:
        print(digest(case), case)
