"""Checks lists of chunks, rules and aliases against the model of one process."""

import warnings

import pytest
from torch import nn

import shardinit as si
import shardinit.torch as st
from megatron_sweep import KEY, Checkpoint, Layout, on_rank, pieces_of, prepare

FIRST_WEIGHT = "decoder.layers.0.mlp.linear_fc1.weight"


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


def main():
    make = prepare("none")["shared embeddings"]
    warnings.simplefilter("error", si.ShardinitWarning)
    warnings.simplefilter("ignore", si.UnusedRuleWarning)  # A stage lacks the others' tensors.
    aliases = {"embedding.word_embeddings.weight": "tokens", FIRST_WEIGHT.replace("0", "3"): "last"}
    rules = {"*layers.2.*proj.weight": si.Constant(2)}
    for gather, options in [
        (recorded_apart, {"rules": rules, "aliases": aliases}),
        (recorded_apart, {"prefix": "model"}),
        (recorded_together, {"rules": rules}),
    ]:
        alone = checkpoint_of(make, Layout(), gather, **options)
        for layout in (Layout(pipeline=2), Layout(pipeline=2, virtual=2)):
            checkpoint_of(make, layout, gather, **options).assert_equals(alone)
    with pytest.raises(si.ShardingWarning, match="their aliases lack those of the whole model"):
        checkpoint_of(make, Layout(pipeline=2), recorded_apart, aliases={FIRST_WEIGHT: "first"})
    print("checked")


if __name__ == "__main__":
    main()
