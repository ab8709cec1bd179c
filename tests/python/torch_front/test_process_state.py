"""Threads that record at once disturb neither each other nor the process."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from processes import run_code
from torch_models import Holder, drawn

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")
PATIENCE = 60  # seconds


def layers():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    nn.init.trunc_normal_(model[1].weight)
    return model


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(params=[True, False], ids=["collecting", "not collecting"])
def is_collecting(request):
    gc.enable() if request.param else gc.disable()
    yield request.param
    gc.enable()


@pytest.mark.usefixtures("frequent_switches")
def test_many_threads_get_the_weights_that_one_gets():
    def weights(key):
        model = st.deferred(layers)
        nn.init.normal_(model[0].weight)
        init_fn = (lambda module: module is model[2] and module.weight.mul_(2)) if key % 2 else None
        return nn.utils.parameters_to_vector(
            st.materialize(model, key, init_fn=init_fn).parameters()
        )

    expected = [weights(key) for key in range(4)]
    with ThreadPoolExecutor(12) as pool:
        for number, actual in enumerate(pool.map(weights, [0, 1, 2, 3] * 15)):
            assert_same_bits(actual, expected[number % 4])
    assert gc.isenabled()


@pytest.mark.usefixtures("frequent_switches")
def test_threads_may_materialize_the_layers_of_one_model():
    def build():
        return nn.Sequential(*(nn.Embedding(4, 4) for _ in range(60)))

    with ThreadPoolExecutor(6) as pool:
        tables = list(pool.map(lambda table: st.materialize(table, 0), st.deferred(build)))
    for number, table in enumerate(tables):
        assert_same_bits(table.weight, drawn(f"{number}.weight", si.Normal(), (4, 4)))


def elsewhere(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_thread_that_does_not_record_makes_eager_layers_meanwhile():
    def eager():
        generator = torch.Generator().manual_seed(1)
        return nn.init.trunc_normal_(nn.Linear(4, 4).weight, generator=generator).data

    def build():
        seen.append(elsewhere(eager))
        return nn.Embedding(4, 4)

    seen, expected = [], eager()
    table = st.materialize(st.deferred(build), 0)
    assert_same_bits(seen[0], expected)
    assert_same_bits(table.weight, drawn("weight", si.Normal(), (4, 4)))


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_the_collector_is_as_it_was_after_calls_that_overlap(is_collecting, first_to_end):
    entered, may_end = ([threading.Event(), threading.Event()] for _ in range(2))

    def work(number):
        def wait(module):
            entered[number].set()
            assert may_end[number].wait(PATIENCE)

        st.materialize(st.deferred(nn.Linear, 2, 2), 0, init_fn=wait)

    with ThreadPoolExecutor(2) as pool:
        calls = []
        for number in range(2):
            calls.append(pool.submit(work, number))
            assert entered[number].wait(PATIENCE)
        for number in (first_to_end, 1 - first_to_end):
            may_end[number].set()
            calls[number].result()
    assert gc.isenabled() == is_collecting


def test_the_collector_is_as_it_was_after_an_error(is_collecting):
    with pytest.raises(ZeroDivisionError):
        st.deferred(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        st.materialize(st.deferred(layers), 0, init_fn=lambda module: 1 / 0)
    with pytest.raises(ValueError, match="not recorded"):
        st.plan(nn.Linear(2, 2, device="meta"))
    assert gc.isenabled() == is_collecting


thread_counts = []


@torch.library.custom_op("shardinit_tests::count_threads", mutates_args=())
def count_threads(tensor: torch.Tensor) -> torch.Tensor:
    thread_counts.append((torch.get_num_threads(), elsewhere(torch.get_num_threads)))
    return tensor.flip(0)


count_threads.register_fake(torch.empty_like)


def test_a_step_that_is_computed_whole_changes_no_other_threads_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        st.materialize(st.deferred(lambda: Holder(a=count_threads(torch.randn(4, 4)))), 0)
        assert set(thread_counts) == {(1, 3)}
        assert torch.get_num_threads() == elsewhere(torch.get_num_threads) == 3
    finally:
        torch.set_num_threads(before)


def test_the_default_generator_is_untouched():
    def build():
        model = layers()
        nn.init.orthogonal_(model[2].weight)
        model.register_buffer("order", torch.randperm(9))
        return model

    before = torch.get_rng_state()
    model = st.deferred(build)
    assert torch.equal(torch.get_rng_state(), before)
    nn.init.trunc_normal_(model[0].weight), nn.init.orthogonal_(model[3].weight)
    st.plan(model, init_fn=lambda module: module is model[4] and module.reset_parameters())
    st.materialize(model, 0, init_fn=lambda module: module is model[4] and module.bias.normal_())
    assert torch.equal(torch.get_rng_state(), before)


# In a new process, since other tests leave models deferred.
WATCH_PYTORCH = """
    import gc, inspect, pickle, torch
    from torch import nn

    def functions():
        owners = nn.init, torch.random
        found = [value for owner in owners for value in vars(owner).values()]
        return [f for f in found if inspect.isfunction(f) and f.__module__.startswith("torch.")]

    def state():
        classes = torch.Tensor, nn.Parameter, nn.Module, torch.UntypedStorage, torch.TypedStorage
        bodies = [(f, f.__code__, f.__kwdefaults__, dict(vars(f))) for f in functions()]
        return bodies, [dict(vars(kind)) for kind in classes]

    def public_face():
        public = [f for f in functions() if f.__name__.endswith(("_", "seed", "_state"))]
        assert all(pickle.loads(pickle.dumps(f)) is f for f in public)
        return [(f, f.__name__, f.__doc__, inspect.signature(f)) for f in public]

    import shardinit.torch as st
    before, face = state(), public_face()
"""


def test_pytorchs_functions_stay_themselves_and_are_restored_once_no_model_is_deferred():
    steps = """
    def build():
        assert public_face() == face
        return nn.Linear(2, 2)

    first, second = st.deferred(build), st.deferred(build)
    assert public_face() == face and state() != before
    st.materialize(first, 0)
    assert state() != before
    st.materialize(second, 0, init_fn=nn.Linear.reset_parameters)
    print("materialized", state() == before)

    st.materialize(second, 1, only_missing=False)
    print("drawn again", state() == before)

    try:
        st.deferred(lambda: 1 / 0)
    except ZeroDivisionError:
        pass
    print("failed", state() == before)

    st.deferred(build)
    gc.collect()
    print("dropped", state() == before)
    """
    said = run_code(WATCH_PYTORCH + steps).splitlines()
    assert said == ["materialized True", "drawn again True", "failed True", "dropped True"]


@pytest.mark.parametrize("set_by_build", [None, 123])
def test_the_collectors_thresholds_stay_as_the_program_sets_them(set_by_build):
    def build():
        if set_by_build:
            gc.set_threshold(set_by_build)
        return layers()

    before = gc.get_threshold()
    try:
        st.deferred(build)
        assert gc.get_threshold() == (set_by_build or before[0], *before[1:])
    finally:
        gc.set_threshold(*before)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_collector_is_as_it_was_after_a_build_that_fails(error):
    def build():
        layers()
        raise error

    before = gc.isenabled(), gc.get_threshold()
    with pytest.raises(error):
        st.deferred(build)
    assert (gc.isenabled(), gc.get_threshold()) == before
