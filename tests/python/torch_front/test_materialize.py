import copy
import signal

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.init import trunc_normal_

import shardinit as si
import shardinit.torch as st
import transformer
from bitwise import assert_same_bits
from processes import run_code
from shardinit.torch._fill import _kernels
from torch_models import refused
from transformer import on_meta

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def named(name, dist, shape, seed=0):
    return si.generate(si.key(seed).fold_in(name), dist, shape)


def with_resets(model, key=0, rules=None, **options):
    return st.materialize(model, key, rules, reset_parameters=True, **options)


class Custom(nn.Module):
    def __init__(self, reset):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(6, 8))
        self.other = nn.Parameter(torch.empty(6, 8))
        self.reset = reset

    def reset_parameters(self):
        self.reset(self)
        nn.init.ones_(self.other)


def custom(reset):
    return with_resets(on_meta(Custom, reset)).weight


def test_modules_keep_their_own_initialization_keyed_by_name():
    def layers():
        return nn.Sequential(nn.Linear(16, 8), nn.Embedding(5, 4, padding_idx=2), nn.BatchNorm1d(3))

    state = torch.get_rng_state()
    model = with_resets(on_meta(layers))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_bits(model[0].bias, named("0.bias", si.Uniform(-0.25, 0.25), 8))
    embedding = named("1.weight", si.Normal(), (5, 4))
    embedding[2] = 0
    assert_same_bits(model[1].weight, embedding)
    torch.testing.assert_close(model[2].state_dict(), nn.BatchNorm1d(3).state_dict())
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(64, 4, 256),
        lambda: nn.LSTM(64, 64),
        lambda: nn.Conv2d(32, 64, 3),
    ],
)
def test_stock_modules_get_their_stock_distributions(make):
    torch.manual_seed(0)
    for ours, theirs in zip(
        with_resets(on_meta(make)).parameters(), make().parameters(), strict=True
    ):
        torch.testing.assert_close(ours.aminmax()[:], theirs.aminmax()[:], rtol=0.15, atol=0)


def test_a_channels_last_weight_keeps_its_format_and_its_values():
    conv = on_meta(nn.Conv2d, 4, 6, 3).to(memory_format=torch.channels_last)
    st.materialize(conv, 0, {"*": si.Normal()})
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert_same_bits(conv.weight, named("weight", si.Normal(), (6, 4, 3, 3)))


def test_init_fn_follows_the_defaults_and_only_the_last_fill_is_computed(monkeypatch):
    fills = []
    fill = _kernels.fill
    monkeypatch.setattr(_kernels, "fill", lambda *a: (fills.append(a), fill(*a)))

    def init_fn(module):
        if isinstance(module, nn.Linear):
            trunc_normal_(module.weight, std=0.5, a=-1, b=1)

    model = with_resets(
        on_meta(lambda: nn.Sequential(nn.Linear(4, 6, bias=False), nn.LayerNorm(6))),
        0,
        init_fn=init_fn,
    )
    assert_same_bits(model[0].weight, named("0.weight", si.TruncatedNormal(std=0.5), (6, 4)))
    assert (model[1].weight == 1).all()
    assert len(fills) == 1


def test_fills_of_parts_and_later_arithmetic_follow_the_global_index():
    def reset(self):
        self.weight.data[:, ::2].normal_()
        self.weight.T[1::2].uniform_(2, 3)
        self.weight[0].mul_(2)

    expected = named("weight", si.Normal(), (6, 8))
    expected[:, 1::2] = named("weight", si.Uniform(2, 3), (6, 8))[:, 1::2]
    expected[0] *= 2
    assert_same_bits(custom(reset), expected)


@pytest.mark.parametrize(
    "reset",
    [
        lambda self: nn.init.eye_(self.weight),
        lambda self: self.weight.copy_(torch.eye(6, 8, device=self.weight.device)),
        lambda self: setattr(self.weight, "data", torch.eye(6, 8)),
        lambda self: setattr(self, "weight", nn.Parameter(torch.eye(6, 8))),
        lambda self: self.weight.zero_().diagonal().fill_(1),
    ],
)
def test_values_that_the_model_computes_are_kept(reset):
    assert_same_bits(custom(reset), torch.eye(6, 8))


@pytest.mark.parametrize(
    ("words", "reset"),
    [
        ("nothing initializes all of 'weight':", lambda self: None),
        ("nothing initializes all of 'weight':", lambda self: self.weight[:5].normal_()),
        ("nothing initializes all of 'weight':", lambda self: self.weight.mul_(2)),
        ("reads 'other' before", lambda self: self.weight.copy_(self.other)),
        (
            "parameter 'weight': a must be below b",
            lambda self: trunc_normal_(self.weight, a=1, b=0),
        ),
    ],
)
def test_a_parameter_left_without_values_is_an_error_that_names_it(words, reset):
    with pytest.raises(ValueError, match=words):
        custom(reset)
    with pytest.raises(ValueError, match=words):
        st.plan(on_meta(Custom, reset), reset_parameters=True)


@pytest.mark.parametrize(
    "reset",
    [
        lambda self: self.weight.exponential_(),
        lambda self: self.weight.copy_(torch.randint(9, (6, 8)) * 0.1),
        lambda self: self.weight.copy_(torch.randint_like(self.weight, 9)),
        lambda self: setattr(self.weight, "data", torch.randperm(48).view(6, 8).float()),
    ],
)
def test_a_fill_that_has_no_kernel_follows_the_key(reset):
    assert_same_bits(custom(reset), custom(reset))
    assert not torch.equal(custom(reset), with_resets(on_meta(Custom, reset), 1).weight)


@pytest.mark.parametrize(
    ("reset", "scale"),
    [
        (lambda self: self.weight.copy_(torch.randn(6, 8) * 0.5), 0.5),
        (lambda self: setattr(self.weight, "data", torch.randn(6, 8)), 1),
        (lambda self: setattr(self, "weight", nn.Parameter(torch.randn_like(self.other))), 1),
    ],
)
def test_a_draw_into_a_temporary_has_the_key_of_the_tensor_that_it_reaches(reset, scale):
    assert_same_bits(custom(reset), named("weight", si.Normal(), (6, 8)) * scale)


def test_parameters_that_share_one_flat_storage_keep_their_own_names():
    layer, flat = nn.Linear(16, 4), torch.empty(68)
    layer.weight.data, layer.bias.data = flat[4:].view(4, 16), flat[:4]
    with_resets(checkpoint_wrapper(layer), only_missing=False)
    torch.testing.assert_close(
        layer.state_dict(),
        with_resets(on_meta(nn.Linear, 16, 4)).state_dict(),
        rtol=0,
        atol=0,
    )


def tied_transformer():
    model = transformer.Transformer()
    model.head.weight = model.embed.weight
    model.embed.weight.tag = "kept"
    return model


def test_tied_weights_stay_tied_and_take_their_first_owners_values():
    model = with_resets(on_meta(tied_transformer))
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.tag == "kept"
    assert_same_bits(model.head.weight, with_resets(on_meta()).embed.weight)


def test_a_pipeline_stage_built_alone_has_its_weights_of_the_whole():
    whole = with_resets(on_meta())
    pruned = on_meta()
    del pruned.embed, pruned.layers["0"]
    pruned.layers["1"] = checkpoint_wrapper(pruned.layers["1"])
    alone = with_resets(on_meta(transformer.Layer, 32), prefix="layers.1")
    for stage in (with_resets(pruned).layers["1"], alone):
        torch.testing.assert_close(
            stage.state_dict(), whole.layers["1"].state_dict(), rtol=0, atol=0
        )


def test_an_alias_ties_a_weight_to_one_in_another_stage():
    head = on_meta(nn.Linear, 32, 101, bias=False)
    st.materialize(
        head, 42, {"embed.*": si.Normal()}, prefix="head", aliases={"head.weight": "embed.weight"}
    )
    assert_same_bits(head.weight, transformer.numpy_weights()["embed.weight"])


def test_rules_cover_parameters_and_leave_buffers_to_the_modules():
    model = with_resets(
        on_meta(nn.BatchNorm1d, 3),
        0,
        {"weight": si.Uniform(), "bias": si.Constant(2), "num_*": si.Constant(7)},
    )
    assert_same_bits(model.weight, named("weight", si.Uniform(), 3))
    assert (model.bias.sum(), model.running_var.sum(), model.num_batches_tracked) == (6, 3, 7)


def test_bad_rules_fail_before_anything_is_allocated():
    model = on_meta(nn.Linear, 4, 4)
    with refused(model, "nothing initializes all of 'bias':.* a rule"):
        st.materialize(model, 0, {"weight": si.Normal()})
    with refused(model, "parameter 'bias': in_axis"):
        st.materialize(model, 0, {"*": si.VarianceScaling(1, "fan_in", "normal")})
    with refused(model, "unused rules: 'scale'.*the names that plan prints"):
        st.materialize(model, 0, {"scale": si.Constant(1), "*": si.Normal()})
    assert_same_bits(
        st.materialize(model, 0, {"*": si.Normal()}).bias, named("bias", si.Normal(), 4)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hugging_face_llama_has_its_own_deviations_and_rotary_buffers(dtype):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.05,
        pad_token_id=3,
        tie_word_embeddings=True,
    )
    build = transformers.AutoModelForCausalLM.from_config
    model, stock = (
        with_resets(on_meta(build, copy.copy(config), dtype=dtype)),
        build(config, dtype=dtype),
    )
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0
    )
    assert "model.rotary_emb.inv_freq" in dict(model.named_buffers())
    for name, weight in model.named_parameters():
        dist = si.Constant(1) if "norm" in name else si.Normal(std=0.05)
        expected = torch.from_numpy(named(name, dist, weight.shape)).to(dtype)
        if "embed" in name:
            expected[3] = 0
        assert_same_bits(weight, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model(torch.arange(8)[None]).logits.isfinite().all()


def test_a_plan_shows_the_modules_own_distributions_and_allocates_nothing():
    model = on_meta(nn.Linear, 2**20, 2**20, dtype=torch.bfloat16)
    plan = st.plan(model, reset_parameters=True)
    assert plan[1] == si.TensorPlan(
        "bias", (2**20,), (2**20,), "bfloat16", 2, si.Uniform(-(2**-10), 2**-10)
    )
    assert str(plan).endswith(f"{2**41 + 2**21:,}")
    assert model.weight.is_meta


def test_a_plans_standard_deviation_has_the_fans_of_the_draw():
    scaling = si.VarianceScaling(1, "fan_in", "normal", in_axis=1, out_axis=0)

    def build():
        drawn = st.fill_(torch.empty(64, 256), si.key(0), scaling)
        return nn.ParameterDict({"ruled": torch.empty(256, 64), "turned": drawn.T.contiguous()})

    model = st.deferred(build)
    plan = st.plan(model, {"ruled": scaling})
    assert [tensor.std for tensor in plan] == [1 / 8, 1 / 16]
    st.materialize(model, 0, {"ruled": scaling})
    for tensor in plan:
        assert model[tensor.name].std().item() == pytest.approx(tensor.std, rel=0.03)


def test_a_plan_leaves_a_real_model_as_it_is():
    model = Custom(lambda self: setattr(self.weight, "data", torch.eye(6, 8)))
    nn.init.zeros_(model.weight), nn.init.zeros_(model.other)
    assert len(st.plan(model, only_missing=False, reset_parameters=True)) == 2
    assert not model.weight.any() and not model.other.any()


def test_progress_is_shown_and_ctrl_c_acts_between_tensors(capsys, monkeypatch):
    with_resets(on_meta(nn.Linear, 15, 16), progress=True)
    assert "1.00k/1.00k" in capsys.readouterr().err

    fills = []
    monkeypatch.setattr(
        _kernels, "fill", lambda *a: (fills.append(a), signal.raise_signal(signal.SIGINT))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        with_resets(on_meta())
    signal.signal(signal.SIGINT, previous)
    assert len(fills) == 1


def test_memory_peaks_at_the_weights_and_stays_flat_over_fifty_rounds():
    code = """
    import processes, transformer, shardinit.torch as st
    sizes = []
    for seed in range(55):
        st.materialize(transformer.on_meta(width=256), seed, reset_parameters=True)
        sizes.append(processes.memory_bytes("VmRSS"))
    model = transformer.on_meta(layers=8, width=1024)
    peak = processes.peak_growth(lambda: st.materialize(model, 0, reset_parameters=True))
    print(max(sizes[-5:]) - min(sizes[5:10]), peak / sum(p.nbytes for p in model.parameters()))
    """
    # Fixing glibc's threshold makes it give freed tensors back, so that only a leak remains.
    growth, peak = map(float, run_code(code, MALLOC_MMAP_THRESHOLD_="131072").split())
    assert growth < 4 * 2**20
    assert 0.9 < peak <= 1.02
