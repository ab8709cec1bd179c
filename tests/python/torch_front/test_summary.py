"""`st.summary` in one process, and on real ranks."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardinit as si
import shardinit.torch as st
from processes import peak_growth, run_ranks
from wrappers import Quantized, Tagged, wrap_linears


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 8))


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_has_the_digest_of_its_checkpoints_and_its_planned_spreads(tied, tmp_path):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=tied)
    model = st.deferred(transformers.LlamaForCausalLM, config).bfloat16()
    plan = st.plan(model)
    st.save_checkpoint(model, 5, tmp_path / "ours")
    report = st.summary(st.materialize(model, 5), plan=plan)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert report == si.summary(tmp_path / "ours") == si.summary(tmp_path / "theirs")
    assert report == st.summary(model.state_dict())
    assert report.findings == [] and not report.compare(si.summary(tmp_path / "ours"))
    assert report["model.embed_tokens.weight"].planned_std == pytest.approx(0.02)


def test_an_unsaved_buffer_is_checked_but_is_not_in_the_digest():
    model = layers()
    model.register_buffer("table", torch.ones(3), persistent=False)
    before = st.summary(model)
    model.table[0] = torch.nan
    after = st.summary(model)
    assert after == before == st.summary(model.state_dict())
    assert after.findings == ["non-finite values: table (1 of 3)"]
    assert list(after.compare(before)) == ["table"]
    model.register_buffer("saved", model.table)
    assert st.summary(model) == st.summary(model.state_dict()) != before


def test_equal_weights_need_a_look_and_equal_buffers_do_not():
    model = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
    for layer in model:
        layer.register_buffer("table", torch.linspace(0, 1, 8))
    model[2].load_state_dict(model[0].state_dict())
    assert st.summary(model).findings == ["equal to one another: [0,2].weight"]


def test_wrappers_and_memory_formats_change_nothing():
    model = layers().append(nn.Conv2d(3, 4, 3))
    expected = st.summary(model)
    model[0] = checkpoint_wrapper(model[0])
    wrap_linears(model.to(memory_format=torch.channels_last), Tagged)
    assert st.summary(torch.compile(model)) == st.summary(nn.DataParallel(model)) == expected
    assert st.summary(torch.compile(nn.DataParallel(model))) == expected
    assert st.summary(torch.compile(model).state_dict()) == expected


def test_a_quantized_weight_is_its_inner_tensors():
    layer = nn.Linear(4, 4, bias=False)
    wrap_linears(layer, Quantized.of)
    inner = {"weight.integers": layer.weight.integers, "weight.scale": layer.weight.scale}
    assert st.summary(layer) == st.summary(inner)


def test_lazy_conjugates_and_broadcasts_count_as_their_values():
    phases = torch.polar(torch.ones(3), torch.arange(3.0))
    tensors = {"a": phases.conj(), "b": phases.conj().imag, "c": torch.arange(3).expand(2, 3)}
    conjugates = phases.numpy().conj()
    plain = {"a": conjugates, "b": conjugates.imag, "c": np.tile(np.arange(3), (2, 1))}
    assert st.summary(tensors) == si.summary(plain)


def test_a_prefix_and_aliases_give_other_names():
    layer = nn.Linear(2, 2)
    renamed = st.summary(layer, prefix="head", aliases={"head.weight": "embedding"})
    assert renamed == st.summary({"embedding": layer.weight, "head.bias": layer.bias})
    assert st.summary(layer.state_dict(), prefix="head.") == st.summary(layer, prefix="head")
    with pytest.raises(ValueError, match="unused aliases: 'wieght'"):
        st.summary(layer, aliases={"wieght": "embedding"})


class WithExtraState(nn.LayerNorm):
    def get_extra_state(self):
        return {"scales": torch.ones(2)}


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: st.deferred(layers), ValueError, r"'0\.weight' is on the meta device"),
        (lambda: nn.LazyLinear(2), ValueError, "'weight' is lazy"),
        (lambda: {"w": torch.eye(2).to_sparse()}, TypeError, "'w' is sparse"),
        (lambda: {"w": st.mark_shard(torch.ones(2), (4,), 0)}, ValueError, "2 of the 4 elements"),
        (lambda: {"step": 3}, TypeError, "'step' has a value of type int"),
        (lambda: WithExtraState(2), TypeError, "'_extra_state' is saved, but is no parameter"),
        (lambda: [layers()], TypeError, "not list"),
    ],
)
def test_what_cannot_be_read_is_named(make, error, words):
    with pytest.raises(error, match=words):
        st.summary(make())


def test_a_shard_is_not_taken_for_a_whole_array():
    with pytest.raises(ValueError, match="2 of the 4 elements"):
        st.summary({"w": st.mark_shard(torch.ones(2), (4,), 0)})


def test_a_large_weight_is_not_copied():
    weights = {"w": torch.ones(2**13, 2**13).T, "rare": torch.ones(2**26).to(torch.float8_e4m3fnuz)}
    assert peak_growth(lambda: st.summary(weights)) < 32 * 2**20


def test_real_ranks_agree_on_the_digest_and_name_a_planted_difference():
    outputs = run_ranks(Path(__file__).with_name("summary_rank.py"), 4, OMP_NUM_THREADS="1")
    assert [output.splitlines()[-1] for output in outputs] == ["checked"] * 4
