"""What `deferred` records, and the values that `materialize` makes of it."""

import copy
import functools
import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm.layers
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
import torch_oracle
from bitwise import assert_same_bits
from dtypes import FLOATS
from processes import peak_growth
from shardinit.torch._fill import _kernels
from torch_models import GPT, Eccentric, Holder, assert_same_model, drawn, made, refused
from transformer import Transformer, on_meta

# PyTorch 2.11 warns of its own setting when it makes a sparse tensor.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Sparse invariant checks are implicitly disabled"
)
NORMAL = si.Normal()


def weight_of(make):
    return made(lambda: Holder(w=make())).w


def test_a_gpt_starts_at_the_loss_of_the_eager_one():
    tokens, labels = torch.randint(512, (2, 8, 64), generator=torch.Generator().manual_seed(0))

    def loss(model):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).item()

    torch.manual_seed(0)
    eager = torch.tensor([loss(GPT()) for _ in range(8)])
    assert abs(loss(made(GPT)) - eager.mean()) < 4 * eager.std() < 0.05
    unrecorded = on_meta(GPT)
    with refused(unrecorded, r"'embed.weight'.*not recorded.*deferred"):
        st.materialize(unrecorded, 0)
    assert loss(st.materialize(unrecorded, 0, reset_parameters=True)) > 2 * eager.mean()


def test_a_model_is_on_meta_until_it_is_an_ordinary_one():
    model = st.deferred(Eccentric)
    assert all(each.is_meta for each in torch_oracle.tensors(model).values())
    assert all(isinstance(each, nn.Parameter) for each in model.parameters())
    assert st.materialize(model, 0) is model
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert (type(model.mask), vars(model.mask)) == (torch.Tensor, {})
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"shardinit.torch" not in saved.getvalue()


@pytest.mark.parametrize("build", [GPT, Eccentric])
def test_replay_with_pytorchs_generator_is_the_eager_model(build):
    _, replay = torch_oracle.record(build)
    torch.manual_seed(3)
    replayed = replay()
    torch.manual_seed(3)
    torch.testing.assert_close(replayed, torch_oracle.tensors(build()), rtol=0, atol=0)


def test_where_reset_parameters_is_all_of_the_initialization_a_recording_has_its_bits():
    assert_same_model(made(Transformer), st.materialize(on_meta(), 0, reset_parameters=True))


def test_draws_take_the_name_of_the_first_tensor_that_they_reach():
    assert_same_bits(weight_of(lambda: torch.randn(6, 8)), drawn("w", NORMAL, (6, 8)))
    assert_same_bits(weight_of(lambda: torch.rand(6, 8) * 2), drawn("w", si.Uniform(), (6, 8)) * 2)
    assert_same_bits(
        weight_of(lambda: torch.randn(8, 6).T).contiguous(), drawn("w", NORMAL, (6, 8))
    )
    shifted = weight_of(lambda: torch.normal(torch.ones(5), torch.full((5,), 2.0)))
    assert_same_bits(shifted, drawn("w", NORMAL, 5) * 2 + 1)


def test_the_parts_of_a_fused_weight_fold_their_numbers_into_the_key():
    fused = weight_of(lambda: torch.cat([torch.randn(4, 8) for _ in "qkv"]))
    parts = [drawn("w", NORMAL, (4, 8), *repeats) for repeats in ((), (1,), (2,))]
    assert_same_bits(fused, torch.cat(parts))


def test_disjoint_slices_share_the_key_and_an_overwritten_draw_takes_none(monkeypatch):
    def make():
        weight = torch.empty(6, 8).uniform_()
        weight[:, :3].normal_(), weight[:, 3:].normal_()
        return weight

    fills, fill = [], _kernels.fill
    monkeypatch.setattr(_kernels, "fill", lambda *a: (fills.append(a[4]), fill(*a)))
    assert_same_bits(weight_of(make), drawn("w", NORMAL, (6, 8)))
    assert set(fills) == {NORMAL}


@pytest.mark.parametrize("std", [0.02, 0.1, 0.3, 1 / 7])
def test_timms_truncated_normal_is_one_draw(std):
    def build(truncate):
        return lambda: Holder(w=truncate(torch.empty(40, 50), std=std, a=-2 * std, b=2 * std))

    model = st.deferred(build(timm.layers.trunc_normal_))
    assert st.plan(model)[0].distribution == si.TruncatedNormal(std=std)
    assert_same_model(st.materialize(model, 0), made(build(nn.init.trunc_normal_)))


def test_a_chain_that_only_resembles_it_runs_as_written():
    def make():
        return torch.empty(999).uniform_(-0.5, 0.5).erfinv_().mul_(2).add_(0).clamp_(-2, 2)

    expected = drawn("w", si.Uniform(-0.5, 0.5), 999).erfinv() * 2
    torch.testing.assert_close(weight_of(make), expected)


def test_ties_copies_aliases_and_requires_grad_are_the_eager_ones():
    def build():
        model = Holder(a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4))
        model.b.weight, model.c.weight.data = model.a.weight, model.a.weight.data
        model.copied = copy.deepcopy(model.a).requires_grad_(False)
        model.rows = {"first": [model.a.weight.detach()[0]]}
        model.register_buffer("steps", torch.arange(3).expand(2**40, 3))
        return model

    model = made(build)
    assert model.b.weight is model.a.weight
    assert_same_bits(model.copied.weight, model.a.weight)
    assert model.a.bias.requires_grad and not model.copied.bias.requires_grad
    nn.init.ones_(model.a.weight)
    assert model.c.weight.eq(1).all() and model.rows["first"][0].eq(1).all()
    assert not model.copied.weight.eq(1).any()
    assert model.steps[-1].tolist() == [0, 1, 2]


def in_place(write):
    def make():
        tensor = torch.arange(12.0).reshape(3, 4)
        write(tensor)
        return tensor

    return make


def through_a_file():
    saved = io.BytesIO()
    torch.save(torch.arange(4.0) * 2, saved)
    return torch.load(io.BytesIO(saved.getvalue()))[1:]


def quantized_and_back():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        return torch.quantize_per_tensor(torch.arange(4.0), 0.3, 0, torch.qint8).dequantize()


def with_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return torch.arange(7) / 3 + torch.linspace(0, 1, 7)
    finally:
        torch.set_default_dtype(torch.float32)


def batch_statistics():
    norm = nn.BatchNorm1d(4)
    norm(torch.arange(12.0).reshape(3, 4))
    return norm.running_var


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.linspace(1, 6, 6).log(),
        lambda: torch.tensor([x.item() for x in torch.linspace(0, 1, 4)]),
        lambda: torch.tensor([torch.ones(()) * 3, torch.zeros(())]),
        lambda: torch.Tensor([1, 2]) + torch.ones(2).new_tensor([3, 4]) + torch.ones(1).new([5]),
        lambda: torch.from_numpy(np.arange(4.0)),
        lambda: torch.arange(9.0)[torch.arange(9) % 2 == 0],
        lambda: torch.arange(6.0).reshape(2, 3)[:, [2, 0]],
        lambda: torch.view_as_real(torch.polar(torch.ones(4), torch.arange(4.0)).conj() * 2),
        lambda: (torch.ones(3).view(torch.int32) + 1).view(torch.float32),
        lambda: torch.stack([torch.ones(2, 3), torch.zeros(2, 3)], -1),
        lambda: torch.eye(3).to_sparse().to_dense(),
        lambda: torch.ones(2).type(torch.ones(1).double().type()),
        lambda: functools.reduce(lambda x, _: x + x * 0.5, range(200), torch.ones(3) / 1e30),
        lambda: nn.init.dirac_(torch.empty(4, 4, 3)),
        lambda: torch.randn(5, generator=torch.Generator().manual_seed(1)),
        lambda: nn.init.trunc_normal_(torch.empty(99), generator=torch.Generator().manual_seed(1)),
        in_place(lambda t: t.to(t.device).cpu().mul_(2)),
        in_place(lambda t: t.to("cpu", copy=True).mul_(2)),
        in_place(lambda t: t.__setitem__(([0, 2], np.array([1, 1])), 7)),
        in_place(lambda t: t.__setitem__(t > 5, 0)),
        in_place(lambda t: t.numpy().fill(7)),
        in_place(lambda t: (a := t.numpy(), t.mul_(2), np.add(a, 1, out=a))),
        in_place(lambda t: t.apply_(lambda x: x * x)),
        in_place(lambda t: t.fill_diagonal_(9).t_()),
        in_place(lambda t: torch.mul(t.flip(0), 2, out=t)),
        in_place(lambda t: torch._foreach_mul_([t[0], t[2]], 3)),
        in_place(lambda t: t.as_strided((2, 3), (3, 2)).fill_(1)),
        in_place(lambda t: torch._foreach_mul_([t], 2)),
        in_place(lambda t: torch._foreach_zero_([t[1]])),
        in_place(lambda t: t.map2_(t + 1, t + 2, lambda x, y, z: x * y + z)),
        in_place(lambda t: torch.batch_norm_update_stats(t + 1, t[0], t[1], 0.1)),
        lambda: torch.quasirandom.SobolEngine(3).draw(8),
        lambda: torch.quasirandom.SobolEngine(3, scramble=True, seed=1).fast_forward(2).draw(8),
        lambda: torch.tensor_split(torch.arange(6.0), torch.tensor([1, 3]))[1],
        lambda: torch.sparse_coo_tensor(
            [[0, 1]], [1.0, 2.0], (3,), check_invariants=True
        ).to_dense(),
        lambda: nn.functional.pad(torch.arange(6.0).view(2, 3), (1, 2, 0, 1), value=7),
        quantized_and_back,
        through_a_file,
        with_default_dtype,
        batch_statistics,
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_does_not_depend_on_the_key_is_what_pytorch_computes(make, mode):
    with mode():
        assert_same_bits(weight_of(make).contiguous(), make().contiguous())


def test_values_that_are_computed_whole_do_not_depend_on_the_thread_count():
    def weight(threads):
        torch.set_num_threads(threads)
        result = weight_of(lambda: (x := torch.randn(300_001)).exp() / x.sum())
        assert torch.get_num_threads() == threads
        return result

    before = torch.get_num_threads()
    assert_same_bits(weight(1), weight(3))
    torch.set_num_threads(before)


def test_a_plan_shows_which_tensors_are_computed_whole_and_at_what_cost():
    rows = {each.name: each for each in st.plan(st.deferred(Eccentric))}
    assert rows["layers.0.up.weight"].peak_bytes == rows["layers.0.wv.weight"].peak_bytes == 0
    assert rows["layers.0.wq.weight"].peak_bytes >= 2 * 32 * 32 * 4
    assert rows["mask"].global_shape == (5, 5)
    assert "whole on the CPU" in str(si.ModelPlan(rows.values()))


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in FLOATS], ids=str)
def test_a_cast_afterwards_gives_the_cast_of_the_values(dtype):
    assert_same_model(
        st.materialize(st.deferred(Eccentric).to(dtype), 0), made(Eccentric).to(dtype)
    )


def test_the_meta_device_is_harmless_outside_build():
    with torch.device("meta"):
        model = st.deferred(GPT)
    assert_same_model(st.materialize(model, 0), made(GPT))


@pytest.mark.parametrize(
    "build",
    [
        lambda: on_meta(nn.Linear, 4, 6),
        lambda: on_meta(nn.Linear, 4, 6).double(),
        lambda: nn.Linear(4, 6, device="meta"),
    ],
    ids=["context", "context and cast", "argument"],
)
def test_a_build_that_asks_for_meta_is_refused(build):
    model = st.deferred(build)
    with refused(model, r"'weight' was made on the meta device.*remove that request.*'bias'"):
        st.materialize(model, 0)


class InitializedByItsTrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 4, bias=False)
        self.register_buffer("positions", torch.empty(8), persistent=False)

    def init_weights(self):
        nn.init.normal_(self.body.weight, std=0.5)
        nn.init.zeros_(self.head.weight)
        self.positions = torch.arange(8.0)


def test_meta_then_to_empty_then_init_weights_inside_build_is_right():
    def build():
        model = on_meta(InitializedByItsTrainer).to_empty(device="cpu")
        model.init_weights()
        return model

    model = made(build)
    assert_same_bits(model.body.weight, drawn("body.weight", si.Normal(std=0.5), (8, 8)))
    assert not model.head.weight.any() and model.positions.tolist() == list(range(8))


def test_what_init_weights_leaves_out_after_to_empty_is_refused():
    def build():
        layer = on_meta(nn.Linear, 4, 4).to_empty(device="cpu")
        nn.init.normal_(layer.weight)
        return layer

    model = st.deferred(build)
    with refused(model, "nothing initializes all of 'bias':.* a rule"):
        st.materialize(model, 0)
    assert st.materialize(model, 0, {"bias": si.Constant(2)}).bias.tolist() == [2] * 4


class SkippingInit(torch.overrides.TorchFunctionMode):
    """As the contexts do in which trainers build a model that a checkpoint will fill."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def test_a_context_inside_build_that_skips_initialization_is_refused():
    def build():
        with SkippingInit():
            return nn.Linear(4, 6)

    model = st.deferred(build)
    with refused(model, "nothing initializes all of 'weight', 'bias'"):
        st.materialize(model, 0)
    st.materialize(model, 0, init_fn=nn.Linear.reset_parameters)
    assert_same_model(model, made(lambda: nn.Linear(4, 6)))


def test_a_context_round_deferred_that_skips_initialization_is_named():
    words = "makes torch.nn.init do nothing.*empty_init=True.*call deferred outside that context"
    with SkippingInit(), pytest.raises(RuntimeError, match=words):
        st.deferred(nn.Linear, 4, 6)
    assert_same_bits(made(lambda: nn.Embedding(4, 6)).weight, drawn("weight", NORMAL, (4, 6)))


@pytest.mark.parametrize("is_alone", [False, True], ids=["beside a recorded one", "alone"])
def test_a_layer_that_another_thread_constructs_for_build_is_refused(is_alone):
    def build():
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(nn.Linear, 4, 4).result()
        return nn.Sequential(nn.Identity() if is_alone else nn.Linear(4, 4), second)

    model = st.deferred(build)
    with refused(model, r"'1.weight', '1.bias' .*only_missing=.*True"):
        st.materialize(model, 0)
    theirs = model[1].weight.clone()
    assert_same_bits(st.materialize(model, 0, only_missing=True)[1].weight, theirs)


def test_what_a_constructor_leaves_in_a_cache_is_real():
    table = functools.cache(lambda: torch.arange(4.0) + 1)
    for _ in range(2):
        assert weight_of(lambda: table() * 2).tolist() == [2, 4, 6, 8]
    assert table().tolist() == [1, 2, 3, 4]


def test_a_random_tensor_that_build_keeps_outside_the_model_is_refused():
    def build(as_buffer):
        model = nn.Identity()
        kept.append(torch.randn(3))
        if as_buffer:
            model.register_buffer("noise", kept[-1])
        return model

    kept = []
    with pytest.raises(
        ValueError, match=r"outside the model.*\(shapes \(3,\)\): make them its buf"
    ):
        st.deferred(build, as_buffer=False)
    kept.clear()
    st.materialize(st.deferred(build, as_buffer=True), 0)
    assert_same_bits(kept[0], drawn("noise", NORMAL, 3))


def test_a_draw_into_a_real_tensor_is_refused_and_leaves_it_alone():
    layer = nn.Linear(4, 6)
    table = torch.zeros(5)

    def build():
        table.normal_()
        return nn.Identity()

    with pytest.raises(ValueError, match=r"real tensor of shape \(5,\).*inside build.*init_fn"):
        st.deferred(build)
    assert not table.any()
    st.materialize(
        layer, 0, init_fn=lambda m: (m.weight.normal_(), m.bias.zero_()), only_missing=False
    )
    assert_same_bits(layer.weight, drawn("weight", NORMAL, (6, 4)))


def test_memory_that_the_constructor_never_writes_is_named():
    with pytest.raises(ValueError, match="nothing initializes all of 'w'"):
        weight_of(lambda: torch.empty(3))
    with pytest.raises(ValueError, match=r"reads an empty tensor .* to compute 'w'"):
        weight_of(lambda: torch.empty(3) * 2)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool, torch.bfloat16], ids=str)
@pytest.mark.parametrize("persistent", [True, False])
def test_an_empty_buffer_is_refused_until_it_has_a_rule(dtype, persistent):
    def build():
        cache = nn.Buffer(torch.empty(3, dtype=dtype), persistent=persistent)
        return Holder(cache=cache, nothing=nn.Buffer(torch.empty(0)), w=torch.randn(3))

    model = st.deferred(build)
    with refused(model, r"nothing initializes all of 'cache':.*Constant\(0\)"):
        st.materialize(model, 0)
    st.materialize(model, 0, {"cache": si.Constant(0)})
    assert_same_bits(model.cache, torch.zeros(3, dtype=dtype))
    assert_same_bits(model.w, drawn("w", NORMAL, 3))
    assert not model.nothing.is_meta


def test_statistics_of_draws_into_one_scratch_tensor_are_independent():
    def norms():
        scratch = torch.empty(64)
        return torch.stack([scratch.normal_().norm() for _ in range(5)])

    expected = [drawn("w", NORMAL, 64, *repeats).norm() for repeats in ((), (1,), (2,), (3,), (4,))]
    torch.testing.assert_close(weight_of(norms), torch.stack(expected))


def test_a_mask_times_a_number_keeps_its_dtype_when_the_default_changes():
    model = st.deferred(lambda: Holder(w=(torch.arange(4) > 1) * 0.1))
    torch.set_default_dtype(torch.bfloat16)
    try:
        st.materialize(model, 0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(model.w, (torch.arange(4) > 1) * 0.1)


def test_shared_memory_stays_shared():
    model = made(lambda: nn.Linear(2, 2).share_memory())
    assert model.weight.is_shared() and not made(lambda: nn.Linear(2, 2)).weight.is_shared()


def test_many_copies_of_one_real_tensor_keep_one_snapshot_of_it():
    real = torch.randn(2048, 2048)

    def build():
        return nn.ParameterList([real.clone() for _ in range(32)])

    st.deferred(build)
    assert peak_growth(lambda: st.deferred(build)) < 3 * real.nbytes

    def changes_it_between_reads():
        first = real.clone()
        real.numpy()[0, 0] = 7
        return Holder(first=first, second=real.clone())

    model = made(changes_it_between_reads)
    assert model.first[0, 0] != 7 and model.second[0, 0] == 7


def test_an_error_inside_build_leaves_pytorch_as_it_was():
    def build():
        nn.Linear(4, 4)
        raise KeyError("no such layer")

    before, state = dict(vars(nn.init)), torch.get_rng_state()
    with pytest.raises(KeyError, match="no such layer"):
        st.deferred(build)
    with pytest.raises(TypeError, match=r"must return a torch.nn.Module, not tuple"):
        st.deferred(lambda: (nn.Linear(2, 2),))
    assert vars(nn.init) == before and torch.equal(state, torch.get_rng_state())
    assert nn.init.trunc_normal_(torch.full((9,), 9.0)).max() <= 2
    assert torch.empty(1, device="meta").is_meta


def test_other_threads_are_not_affected_while_one_records():
    results = {}

    def elsewhere():
        results["eager"] = nn.init.trunc_normal_(torch.full((9,), 9.0))
        results["recorded"] = made(GPT)

    def build():
        thread = threading.Thread(target=elsewhere)
        thread.start(), thread.join()
        return Holder(w=nn.init.trunc_normal_(torch.empty(9)))

    assert_same_bits(made(build).w, drawn("w", si.TruncatedNormal(), 9))
    assert results["eager"].max() <= 2
    assert_same_model(results["recorded"], made(GPT))


@pytest.mark.parametrize("draw", [nn.init.normal_, nn.init.trunc_normal_, nn.init.orthogonal_])
def test_a_generator_that_is_ignored_gives_the_values_of_a_draw_without_one(draw):
    def build(generator):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        with st.ignore_generators():
            draw(model[0].weight, generator=generator)
        nn.init.normal_(model[1].weight, generator=torch.Generator().manual_seed(1))
        return model

    model, plain = (
        st.materialize(st.deferred(build, each), 0) for each in (torch.Generator(), None)
    )
    assert_same_bits(model[0].weight, plain[0].weight)
    own = torch.empty(4, 4).normal_(generator=torch.Generator().manual_seed(1))
    assert_same_bits(model[1].weight, own)


def test_generators_cannot_be_ignored_outside_a_recording():
    with pytest.raises(RuntimeError, match="inside the function"), st.ignore_generators():
        pass
