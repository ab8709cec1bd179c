"""Steps on fixed blocks, and whole steps side by side, have bits that no mesh or thread decides."""

import json
import threading

import pytest
import torch
from torch import nn

import block_steps
import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from block_steps import SAMPLERS, STEPS
from processes import run_python
from replay_steps import recorded
from shardinit.torch._compat._modes import one_thread
from shardinit.torch._tape import _arena, _blocks, _shared, _team
from torch_models import assert_same_model, drawn, made, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")

SHAPE = (45, 52)
SHARDS = [
    (slice(0, 23), slice(None)),
    (slice(44, 45), slice(None)),
    (slice(None), slice(13, 26)),
    (slice(7, 30), slice(3, None, 5)),
]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", STEPS | SAMPLERS)
def test_every_mesh_and_thread_count_gives_the_same_bits(name, set_threads, monkeypatch):
    monkeypatch.setattr(_blocks, "BLOCK", 211)  # So each block ends in PyTorch's scalar code.

    def compute():
        return (STEPS | SAMPLERS)[name](torch.randn(SHAPE))

    set_threads(1)
    whole = st.materialize(recorded(compute), 0).w
    assert_same_bits(st.initial_weights(recorded(compute), 0).get_slice("w")[9:11], whole[9:11])
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(st.materialize(recorded(compute), 0).w, whole)
        for index in SHARDS:
            assert_same_bits(st.materialize(recorded(compute, index), 0).w, whole[index])


@pytest.mark.parametrize("name", STEPS)
def test_a_weight_of_several_blocks_has_the_values_of_eager_code(name):
    shape = (2100, 1024)
    with one_thread():
        expected = STEPS[name](drawn("w", si.Normal(), shape))
    model = recorded(lambda: STEPS[name](torch.randn(shape)))
    assert st.plan(model).peak_bytes < 1.01 * expected.nbytes
    torch.testing.assert_close(st.materialize(model, 0).w, expected, rtol=1e-6, atol=1e-7)


def test_a_rank_of_64_needs_two_shards_and_64_mib_at_most():
    measured = json.loads(run_python(block_steps.__file__).splitlines()[-1])
    assert measured.keys() == {*STEPS, *SAMPLERS}
    assert not {name: peak for name, (peak, shard) in measured.items() if peak > 2 * shard + 2**26}


def orthogonal(count):
    return nn.ParameterList(nn.init.orthogonal_(torch.empty(64, 48)) for _ in range(count))


@pytest.fixture
def decompositions(monkeypatch):
    """The thread of each QR decomposition so far. Small ones too may run side by side."""
    threads, run, has_company = [], _arena.run, threading.Event()

    def noting(step, *rest):
        if "qr" in str(getattr(step, "invocation", [""])[0]):
            threads.append(threading.current_thread())
            if len(set(threads)) > 1:
                has_company.set()
            elif any("assist" in thread.name for thread in threading.enumerate()):
                has_company.wait(10)  # Or else one thread might do them all.
        run(step, *rest)

    monkeypatch.setattr(_arena, "run", noting)
    monkeypatch.setattr(_shared, "_WORTH_A_THREAD_BYTES", 1)
    return threads


def test_whole_steps_side_by_side_run_once_and_have_the_bits_of_one_thread(
    set_threads, decompositions
):
    set_threads(1)
    expected = made(lambda: orthogonal(20))
    set_threads(3)
    assert_same_model(made(lambda: orthogonal(20)), expected)
    assert len(decompositions) == 40 and len(set(decompositions)) > 1


@pytest.mark.parametrize("at_once", [1, 3])
def test_whole_steps_side_by_side_stay_within_their_memory(at_once, set_threads, monkeypatch):
    model, teams, run = st.deferred(orthogonal, 6), [1], _team.run

    def noting(tasks):
        tasks = list(tasks)
        teams.append(len(tasks))
        run(tasks)

    each = st.plan(model)[0].peak_bytes
    monkeypatch.setattr(_shared, "_WORTH_A_THREAD_BYTES", 1)
    monkeypatch.setattr(_shared, "_SIDE_BY_SIDE_BYTES", (at_once + 0.5) * each)
    monkeypatch.setattr(_team, "run", noting)
    set_threads(4)
    st.materialize(model, 0)
    assert max(teams) == at_once


def test_an_error_among_steps_side_by_side_names_its_own_tensor(set_threads, decompositions):
    def build():
        return orthogonal(2).append(torch.linalg.cholesky(torch.randn(8, 8) - 9 * torch.eye(8)))

    set_threads(3)
    model, threads = st.deferred(build), threading.active_count()
    with refused(model, "while computing '2'", torch.linalg.LinAlgError):
        st.materialize(model, 0)
    assert len(set(decompositions)) > 1 and threading.active_count() == threads


def test_slices_of_an_orthogonal_weight_decompose_it_once(decompositions):
    weight = st.initial_weights(st.deferred(orthogonal, 2), 0).get_slice("1")
    slices = [weight[row : row + 8] for row in range(0, 64, 8)]
    assert len(decompositions) == 1
    assert_same_bits(torch.cat(slices), made(lambda: orthogonal(2))[1])
