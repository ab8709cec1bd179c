"""Checks lists of chunks, rules and aliases against the model of one process."""

import warnings

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from megatron_sweep import KEY, Checkpoint, Layout, on_rank, pieces_of, prepare

EMBEDDING = "embedding.word_embeddings.weight"
WEIGHTS = [f"decoder.layers.{layer}.mlp.linear_fc1.weight" for layer in range(4)]
PIPELINES = (Layout(pipeline=2), Layout(pipeline=2, virtual=2))


def checkpoint_of(make, layout, gather, **options):
    checkpoint = Checkpoint()
    for rank in range(layout.world_size):
        with on_rank(rank, layout):
            chunks = gather(make, layout.chunks, layout.settings(on_cpu=True))
            st.materialize(chunks, KEY, device="cpu", **options)
            for chunk in chunks:
                checkpoint.add(pieces_of(chunk))
    return checkpoint


def recorded_apart(make, chunks, settings):
    return nn.ModuleList(st.deferred(make, chunk, settings) for chunk in chunks)


def recorded_together(make, chunks, settings):
    return st.deferred(lambda: nn.ModuleList(make(chunk, settings) for chunk in chunks))


def as_one_process(make, gather, **options):
    """Every stage is given the same options. Returns the whole tensors."""
    alone = checkpoint_of(make, Layout(), gather, **options)
    for layout in PIPELINES:
        checkpoint_of(make, layout, gather, **options).assert_equals(alone)
    return alone.tensors


def check_rules(make):
    rules = {
        "*layers.2.*proj.weight": si.Constant(2),
        "*layers.0.*proj.weight": si.Constant(3),
        "*final_layernorm.bias": si.Constant(4),
    }
    for gather in (recorded_apart, recorded_together):
        tensors = as_one_process(make, gather, rules=rules)
        projections = tensors["decoder.layers.self_attention.linear_proj.weight"]
        assert (projections[2] == 2).all() and (projections[0] == 3).all()
        assert projections[1].abs().max() < 1 and projections[3].abs().max() < 1
        assert (tensors["decoder.final_layernorm.bias"] == 4).all()
    with pytest.raises(ValueError, match="prj"):
        checkpoint_of(make, Layout(), recorded_apart, rules={"*prj.weight": si.Constant(2)})


def assert_keyed_by(tensors, names):
    for weight, name in zip(tensors["decoder.layers.mlp.linear_fc1.weight"], names, strict=True):
        key = si.key(KEY).fold_in(name)
        assert_same_bits(weight, st.normal_(torch.empty_like(weight), std=0.02, key=key))


def check_aliases(make):
    aliases = {EMBEDDING: "tokens", WEIGHTS[3]: "last"}
    rules = {"*layers.2.*proj.weight": si.Constant(2)}
    tensors = as_one_process(make, recorded_apart, rules=rules, aliases=aliases)
    assert_keyed_by(tensors, [*WEIGHTS[:3], "last"])


def check_aliases_that_two_stages_could_claim(make):
    """Each stage has a layer 0 of its own, so only the first may be given an alias for it."""
    layout, checkpoint = Layout(pipeline=2), Checkpoint()
    with on_rank(0, layout):
        first = st.deferred(make, None, layout.settings(on_cpu=True))
        st.materialize(first, KEY, device="cpu", aliases={WEIGHTS[0]: "first"})
        checkpoint.add(pieces_of(first))
    with on_rank(1, layout):
        second = st.deferred(make, None, layout.settings(on_cpu=True))
        for alias in ("first", WEIGHTS[2]):
            with pytest.raises(ValueError, match=r"aliases.*remove"):
                st.materialize(second, KEY, device="cpu", aliases={WEIGHTS[0]: alias})
        checkpoint.add(pieces_of(st.materialize(second, KEY, device="cpu")))
    assert_keyed_by(checkpoint.tensors, ["first", *WEIGHTS[1:]])


def check_rules_for_experts(make):
    """Without a pipeline, only the numbers of other ranks' experts are unknown."""
    rules = {"*local_experts.3.linear_fc2.weight": si.Constant(2)}
    alone = checkpoint_of(make, Layout(), recorded_apart, rules=rules)
    checkpoint_of(make, Layout(expert=2), recorded_apart, rules=rules).assert_equals(alone)
    with pytest.raises(ValueError, match="prj"):
        checkpoint_of(make, Layout(expert=2), recorded_apart, rules={"*prj*": si.Constant(2)})


def check_init_fn(make):
    """The later stage's copy of a shared embedding would miss what is done to the embedding."""

    def init_fn(module):
        if type(module).__name__ == "VocabParallelEmbedding":
            nn.init.normal_(module.weight, std=2)

    with pytest.raises(ValueError, match=rf"copy of '{EMBEDDING}'.*give that name a rule"):
        checkpoint_of(make, PIPELINES[0], recorded_apart, init_fn=init_fn)
    rules = {EMBEDDING: si.Normal(std=2)}
    tensors = as_one_process(make, recorded_apart, init_fn=init_fn, rules=rules)
    assert abs(tensors[EMBEDDING].float().std() / 2 - 1) < 0.05


def main():
    kinds = prepare("none")
    make = kinds["shared embeddings"]
    warnings.simplefilter("error", si.ShardinitWarning)
    as_one_process(make, recorded_apart, prefix="model")
    check_rules(make)
    check_init_fn(make)
    check_aliases(make)
    check_aliases_that_two_stages_could_claim(make)
    check_rules_for_experts(kinds["experts"])
    print("checked")


if __name__ == "__main__":
    main()
