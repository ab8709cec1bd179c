"""What the checks of several recipes share.

A recipe's check prepares the names that the manual's code uses, runs it, checks what is particular
to it, and returns this rank's weights, gathered.
"""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits

KEY = 11
SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
LLAMA = transformers.LlamaConfig(**SIZES, num_hidden_layers=4, tie_word_embeddings=True)
TOKENS = torch.arange(32).view(2, 16)


def key_of(name):
    return si.key(KEY).fold_in(name)


def gathered(model):
    weights = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        weights[name] = whole.detach().clone()
    return weights


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def saved(build, folder):
    """The weights of a pretrained model, and its checkpoint."""
    torch.manual_seed(0)
    model = build()
    model.save_pretrained(folder / str(dist.get_rank()), is_main_process=True)
    dist.barrier()
    return gathered(model), folder / "0"


def assert_same_weights(weights, expected):
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        assert_same_bits(weight, expected[name])


def as_the_plain_llama(weights):
    expected = gathered(st.materialize(st.deferred(LlamaForCausalLM, LLAMA), KEY))
    for name, weight in weights.items():
        assert_same_bits(weight, expected[name])
    return weights


def language_loss(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def trains(model, loss_of=language_loss, optimizer=None):
    """Takes a step, which must lower the loss. Returns the loss before it."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=False)
    before = loss_of(model)
    before.backward()
    optimizer.step()
    optimizer.zero_grad()
    after = loss_of(model)
    after.backward()  # FSDP2 shards the outermost module again only now.
    optimizer.zero_grad()
    assert after < before, (before, after)
    return before.item()


def as_one_process_and_trains(model, config=LLAMA, tolerance=1e-5, **options):
    plain = st.materialize(st.deferred(AutoModelForCausalLM.from_config, config), KEY)
    weights = gathered(model)
    assert_same_weights(weights, gathered(plain))
    assert abs(trains(model, **options) - language_loss(plain).item()) < tolerance
    return weights
