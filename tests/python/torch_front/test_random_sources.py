"""Randomness that does not come from the key reaches a weight only if the call accepts it."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import manual_seed, nn, set_rng_state
from torch.random import fork_rng

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from checkpoint_models import read_tensors
from torch_models import Holder, assert_same_model, drawn, made, refused

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NORMAL = si.Normal()


def seed_the_host():
    np.random.seed(3)
    random.seed(3)


HOST_WRITES = {
    "an array": ("NumPy's", lambda w: w.copy_(torch.from_numpy(np.random.randn(4, 6)))),
    "new data": (
        "NumPy's",
        lambda w: setattr(w, "data", torch.tensor(np.random.rand(4, 6)).float()),
    ),
    "through numpy()": (
        "NumPy's",
        lambda w: np.copyto(w.zero_().detach().numpy(), np.random.rand(4, 6)),
    ),
    "a NumPy scalar": ("NumPy's", lambda w: w.fill_(np.random.rand())),
    "a list": ("Python's", lambda w: w.copy_(torch.tensor([random.random() for _ in range(6)]))),
    "a scalar": ("Python's", lambda w: w.fill_(random.random())),
    "a factor": ("Python's", lambda w: w.fill_(1).mul_(random.gauss(0, 1))),
    "a row": ("Python's", lambda w: w.zero_()[random.randrange(4)].fill_(1)),
}


def host_case(name):
    owner, write = HOST_WRITES[name]

    @torch.no_grad()
    def initialize(layer):
        write(layer.weight)
        return layer

    seed_the_host()
    expected = initialize(nn.Linear(6, 4)).weight
    return initialize, f"'weight' may have values from {owner} .*PyTorch.*unkeyed=", expected


@pytest.mark.parametrize("name", HOST_WRITES)
def test_a_weight_from_a_host_generator_in_build_is_refused_unless_it_is_named(name):
    initialize, words, expected = host_case(name)
    seed_the_host()
    model = st.deferred(lambda: initialize(nn.Linear(6, 4)))
    with refused(model, words):
        st.materialize(model, 0)
    with refused(model, words):
        st.materialize(model, 0, unkeyed=["bias"])
    st.materialize(model, 0, unkeyed=["weight"])
    assert_same_bits(model.weight, expected)
    assert_same_bits(model.bias, made(lambda: nn.Linear(6, 4)).bias)


@pytest.mark.parametrize("name", HOST_WRITES)
def test_a_weight_from_a_host_generator_in_init_fn_is_refused_unless_it_is_named(name):
    initialize, words, expected = host_case(name)
    model = st.deferred(nn.Linear, 6, 4)
    with refused(model, words):
        st.materialize(model, 0, init_fn=initialize)
    seed_the_host()
    st.materialize(model, 0, init_fn=initialize, unkeyed=["weight"])
    assert_same_bits(model.weight, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(9).normal_(std=random.random()),
        lambda: torch.empty(9).uniform_(0, np.random.rand()),
        lambda: torch.full((9,), random.random()),
        lambda: torch.randn(9, generator=torch.Generator().manual_seed(random.getrandbits(32))),
        lambda: nn.init.xavier_uniform_(torch.empty(1, 9), gain=random.random())[0],
        lambda: torch.randn(4, 9)[random.randrange(4)].clone(),
    ],
    ids=["std", "bound", "full", "seed", "gain", "row"],
)
def test_an_argument_from_a_host_generator_is_refused_and_a_rule_replaces_it(make):
    model = st.deferred(lambda: Holder(w=make()))
    with refused(model, "'w' may have values from .* global generator.*give it a rule"):
        st.materialize(model, 0)
    assert_same_bits(st.materialize(model, 0, {"w": NORMAL}).w, drawn("w", NORMAL, 9))


@pytest.mark.parametrize("use", [random.random, lambda: np.random.permutation(5).tolist()])
def test_a_host_generator_may_be_used_for_what_is_no_weight(use):
    def build(use):
        model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 7))
        model.run_id = use()
        model.extend([nn.Linear(7, 3), nn.LayerNorm(3), nn.BatchNorm1d(3), nn.Conv1d(3, 5, 2)])
        model.extend([nn.Embedding(4, 4, padding_idx=0), nn.LSTM(7, 7)])
        nn.init.trunc_normal_(model[1].weight, std=0.02)
        return model

    assert_same_model(made(lambda: build(use)), made(lambda: build(int)))


def test_a_host_generator_with_a_seed_of_its_own_gives_constants():
    def values():
        return torch.from_numpy(np.random.default_rng(1).random(5)) + random.Random(1).random()

    assert_same_bits(made(lambda: Holder(w=values())).w, values())


@pytest.mark.parametrize("unkeyed", [["a.w", "b.w"], ("?.w",), "*.w"], ids=str)
def test_every_function_takes_unkeyed_as_patterns_or_as_one(unkeyed, tmp_path):
    def build():
        seed_the_host()
        return Holder(**{name: Holder(w=torch.tensor(np.random.rand(3))) for name in "ab"})

    expected, _ = build().b.w, np.random.rand()
    model = st.deferred(build)
    uses = [
        lambda **options: st.plan(model, **options) and expected,
        lambda **options: st.initial_weights(model, 0, **options).get_tensor("b.w"),
        lambda **options: read_tensors(st.save_checkpoint(model, 0, tmp_path, **options))["b.w"],
        lambda **options: st.materialize(model, 0, **options).b.w,
    ]
    for use in uses:
        with refused(model, r"'a.w' may have values from NumPy's.*the same holds for 'b.w'"):
            use()
        with refused(model, "^'b.w' may have values from NumPy's"):
            use(unkeyed="a.w")
        assert_same_bits(use(unkeyed=unkeyed), expected)


def redraw_outliers(weight):
    while (outside := weight.abs() > 1).any():
        weight[outside] = torch.randn(int(outside.sum()))
    return weight


def test_a_draw_that_build_looks_at_is_refused_and_is_fixed_if_it_is_named():
    def build():
        return Holder(w=redraw_outliers(torch.randn(999)), free=torch.randn(4))

    model = st.deferred(build)
    words = r"'w' may be the same for every key.*test_random_sources.py:\d+.*init_fn.*unkeyed="
    with refused(model, words):
        st.materialize(model, 0)
    first, second = (made(build, key, unkeyed="w") for key in (1, 2))
    assert_same_bits(first.w, second.w)
    assert first.w.abs().max() <= 1 and len(first.w.unique()) == 999
    assert not torch.equal(first.free, second.free)


def test_the_same_look_in_init_fn_follows_the_key():
    options = {"init_fn": lambda model: redraw_outliers(model.w)}
    model, first = made(lambda: Holder(w=torch.randn(999)), **options), drawn("w", NORMAL, 999)
    inside = first.abs() <= 1
    assert model.w.abs().max() <= 1
    assert_same_bits(model.w[inside], first[inside])


def test_a_number_from_a_look_does_not_reach_another_weight_unnoticed():
    model = st.deferred(lambda: Holder(w=torch.full((3,), torch.rand(()).item())))
    with refused(model, "'w' may be the same for every key.*unkeyed="):
        st.materialize(model, 0)


def test_a_random_operator_without_a_kernel_follows_the_key_in_silence():
    orders = [made(lambda: Holder(order=torch.randperm(50)), key).order for key in (1, 1, 2)]
    assert orders[0].tolist() == orders[1].tolist() != orders[2].tolist()
    assert sorted(orders[2].tolist()) == list(range(50))


def pair():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def seeded_by(seed):
    def build():
        first = nn.Linear(4, 4)
        seed(7)
        return nn.Sequential(first, nn.Linear(4, 4))

    return build


def forked_by(fork):
    def build():
        with fork(devices=[]):
            first = nn.Linear(4, 4)
        return nn.Sequential(first, nn.Linear(4, 4))

    return build


def rewound_by(set_state):
    def build():
        state = torch.get_rng_state()
        first = nn.Linear(4, 4)
        set_state(state)
        return nn.Sequential(first, nn.Linear(4, 4))

    return build


RESEEDING = {
    "manual_seed": seeded_by(lambda seed: torch.manual_seed(seed)),
    "manual_seed, imported by name": seeded_by(manual_seed),
    "the seed that it has": seeded_by(lambda _: torch.manual_seed(torch.initial_seed())),
    "the generator's method": seeded_by(torch.default_generator.manual_seed),
    "fork_rng": forked_by(lambda **options: torch.random.fork_rng(**options)),
    "fork_rng, imported by name": forked_by(fork_rng),
    "set_rng_state": rewound_by(lambda state: torch.set_rng_state(state)),
    "set_rng_state, imported by name": rewound_by(set_rng_state),
}
RESEEDED = r"'1.weight' was drawn after .*manual_seed.*ignore_generators\(\)"


@pytest.mark.parametrize("name", RESEEDING)
def test_a_draw_after_reseeding_is_refused_unless_generators_are_ignored(name):
    def ignoring():
        with st.ignore_generators():
            return RESEEDING[name]()

    torch.manual_seed(0)
    model = st.deferred(RESEEDING[name])
    with refused(model, RESEEDED):
        st.materialize(model, 0)
    with refused(model, RESEEDED):
        st.materialize(model, 0, unkeyed="*")
    torch.manual_seed(0)
    assert_same_model(made(ignoring), made(pair))


def test_ignoring_the_seeding_alone_covers_the_draws_after_it():
    def seed(number):
        with st.ignore_generators():
            torch.manual_seed(number)

    torch.manual_seed(0)
    assert_same_model(made(seeded_by(seed)), made(pair))


def test_reseeding_in_init_fn_is_refused_unless_generators_are_ignored():
    def init_fn(module, context):
        if module is model[1]:
            with context():
                torch.manual_seed(7)
                nn.init.normal_(module.weight)

    model = st.deferred(pair)
    with refused(model, RESEEDED):
        st.materialize(model, 0, init_fn=lambda module: init_fn(module, contextlib.nullcontext))
    st.materialize(model, 0, init_fn=lambda module: init_fn(module, st.ignore_generators))
    assert_same_bits(model[1].weight, drawn("1.weight", NORMAL, (4, 4)))


def test_a_generator_of_its_own_keeps_the_very_numbers_of_a_seed():
    model = made(lambda: Holder(w=torch.randn(9, generator=torch.Generator().manual_seed(7))))
    torch.manual_seed(7)
    assert_same_bits(model.w, torch.randn(9))


def in_a_fork(work):
    with fork_rng(devices=[]):
        work()


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize(
    "between",
    [
        lambda: in_a_fork(lambda: None),
        lambda: in_a_fork(lambda: nn.Linear(4, 4)(torch.randn(2, 4)).shape),
        lambda: in_a_fork(lambda: (torch.manual_seed(7), torch.randn(3))),
        lambda: in_another_thread(lambda: torch.manual_seed(7)),
    ],
    ids=["an empty fork", "a trial in a fork", "a seed in a fork", "another thread's seed"],
)
def test_reseeding_that_decides_no_weight_is_harmless(between):
    torch.manual_seed(0)
    assert_same_model(made(seeded_by(lambda _: between())), made(pair))


def test_a_seed_after_the_last_draw_is_harmless():
    assert_same_model(made(lambda: (pair(), torch.manual_seed(7))[0]), made(pair))


def test_a_gaussian_that_pythons_generator_had_in_store_is_noticed():
    random.seed(3)
    random.gauss(0, 1)  # It makes two, and the second does not advance the generator.
    model = st.deferred(lambda: nn.ParameterList([torch.full((2,), random.gauss(0, 1))]))
    with refused(model, "may have values from Python's"):
        st.materialize(model, 0)


def test_a_gaussian_that_numpys_generator_had_in_store_is_noticed():
    np.random.seed(3)
    np.random.randn()
    model = st.deferred(lambda: nn.ParameterList([torch.full((2,), np.random.randn())]))
    with refused(model, "may have values from NumPy's"):
        st.materialize(model, 0)


def test_a_stock_layer_is_exempt_unless_it_is_given_a_random_number():
    def layers():
        return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8), nn.PReLU())

    assert_same_model(made(lambda: (random.random(), layers())[1]), made(layers))
    model = st.deferred(lambda: nn.PReLU(init=random.random()))
    with refused(model, "may have values from Python's"):
        st.materialize(model, 0)
