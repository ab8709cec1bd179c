"""Replay's work is in proportion to the shard. It is counted, and never timed."""

import copy

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from replay_steps import by_pytorch, recorded
from shardinit.torch._fill import _kernels
from shardinit.torch._record._published import recorded_view
from shardinit.torch._sharding import _layouts
from shardinit.torch._tape import _arena, _block_cache, _blocks, _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Values

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")

EDITS = {
    "a slice of rows": lambda w: w.__setitem__(slice(2), 0.0),
    "a number through a mask": lambda w: w.__setitem__(w < 0, 0.0),
    "index_put_ with a mask": lambda w: w.index_put_((w < 0,), torch.tensor(0.5)),
    "where": lambda w: w.copy_(torch.where(w < 0, 0, w)),
    "a mask": lambda w: w.masked_fill_(w < 0, 0),
    "a computed divisor": lambda w: w.div_(torch.sqrt(torch.tensor(64.0))),
    "scaled noise": lambda w: w.add_(torch.randn_like(w) * 0.1),
    "a factor for each column": lambda w: w.mul_(torch.linspace(1, 2, 64)),
}


def table(edit, rows):
    layer = nn.Embedding(rows, 64)
    edit(layer.weight.data)
    return layer.weight.detach()


@pytest.mark.parametrize("edit", EDITS)
def test_a_shard_of_a_billion_rows_is_computed_alone(edit):
    model = recorded(lambda: table(EDITS[edit], 10**9), (slice(1, 5), slice(None)))
    assert st.plan(model).peak_bytes < 2**20
    assert_same_bits(st.materialize(model, 0).w, by_pytorch(lambda: table(EDITS[edit], 8))[1:5])


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.__setitem__([0, 1], 0.0),
        lambda w: w.__setitem__(torch.arange(len(w)) % 2 == 0, torch.arange(64.0)),
        lambda w: w.index_put_((w < 0,), torch.tensor(0.5), accumulate=True),
        lambda w: w.add_(torch.randn_like(w), alpha=0.1),
    ],
    ids=["listed rows", "through a mask", "a sum through a mask", "alpha"],
)
def test_a_step_that_is_computed_whole_shows_in_the_plan_and_gives_a_shard_its_slice(edit):
    model = recorded(lambda: table(edit, 1000), (slice(1, 5), slice(None)))
    assert st.plan(model).peak_bytes >= 1000 * 64 * 4
    assert_same_bits(st.materialize(model, 0).w, by_pytorch(lambda: table(edit, 1000))[1:5])


def test_computing_more_than_a_gibibyte_whole_warns_first_and_names_the_step():
    model = st.deferred(lambda: nn.ParameterDict({"big": torch.randn(2**15, 2**14).cumsum_(0)}))
    with pytest.raises(si.WholeTensorWarning, match=r"'cumsum_?'.*'big'.* 2\.0 GiB"):
        st.materialize(model, 0)
    assert model["big"].is_meta
    st.plan(model, {"big": si.Normal()})
    st.plan(st.deferred(lambda: nn.ParameterList([torch.randn(2**14, 2**14).cumsum_(0)])))


@pytest.fixture
def work(monkeypatch):
    """Materializes a model, and counts the searches of the tape, the fills and the whole steps."""
    calls = []

    def count(module, name):
        function = getattr(module, name)

        def counted(*args, **kwargs):
            calls.append(name)
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(_steps, "history")
    count(_kernels, "fill")
    count(_arena, "run")
    count(_arena, "run_block")

    def measure(build, size):
        model = st.deferred(build, size)
        calls.clear()
        st.materialize(model, 0)
        return calls

    return measure


def hadamard(levels):
    matrix = torch.ones(1, 1)
    for _ in range(levels):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return nn.ParameterList([matrix])


def slices_of_a_whole(count):
    return nn.ParameterList([each.clone() for each in torch.randn(count, 4096).tanh()])


def copies_of_copies(count):
    layers = [nn.Linear(4, 4)]
    for _ in range(count):
        layers.append(copy.deepcopy(layers[-1]))
    return nn.ModuleList(layers)


def reshaped_transpose(side):
    return nn.ParameterList([torch.randn(side, side + 1).T.reshape(side, side + 1)])


@pytest.mark.parametrize(
    ("build", "size"),
    [(hadamard, 4), (slices_of_a_whole, 20), (copies_of_copies, 20), (reshaped_transpose, 256)],
)
def test_twice_the_size_is_about_twice_the_work_at_most(build, size, work):
    small = len(work(build, size))
    assert len(work(build, 2 * size)) <= 2.5 * small


def test_slices_of_one_whole_tensor_share_its_computation(work):
    assert work(slices_of_a_whole, 20).count("run") == 1


@pytest.mark.parametrize("dim", [0, 1])
def test_slices_of_one_tensor_share_its_blocks(dim, work, monkeypatch):
    def slices(side):
        return nn.ParameterList(part.clone() for part in torch.randn(side, side).tanh().unbind(dim))

    monkeypatch.setattr(_blocks, "BLOCK", 32 * 8)
    monkeypatch.setattr(_block_cache, "MOST_BYTES", 0)
    assert work(slices, 32).count("run_block") == 4


@pytest.mark.parametrize(
    "read", [lambda x: x + x.T, lambda x: (x * 2).T.softmax(1), lambda x: x.T.contiguous()]
)
def test_a_step_that_is_read_across_its_blocks_is_whole_and_the_plan_says_so(read):
    (weight,) = st.plan(recorded(lambda: read(torch.randn(4096, 4096).tanh())))
    assert weight.peak_bytes >= 4096 * 4096 * 4


def test_reading_a_real_tensor_again_keeps_no_further_copy():
    real = torch.randn(64, 32)
    model = st.deferred(lambda: nn.ParameterList([real[[row, row + 1]] for row in range(5)]))
    recipes = [Recipe(recorded_view(each), _steps.now()) for each in model]
    kept = [step.values for each in recipes for step in each.steps if isinstance(step, Values)]
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in kept}
    assert sum(sizes.values()) < 2 * real.nbytes
    assert_same_bits(st.materialize(model, 0)[3], real[3:5])


def test_the_least_and_the_greatest_of_each_row_come_from_one_draw(work):
    def build(summaries):
        table = torch.randn(4096, 512)
        return nn.ParameterList([sum(summary(table, 1) for summary in summaries)])

    one = work(build, [torch.amin]).count("fill")
    assert work(build, [torch.amin, torch.amax]).count("fill") == one


def test_summaries_from_before_and_after_an_edit_have_their_own_operands():
    def compute(table):
        least = table.amin(1)
        return least + table.add_(1).amax(1)

    model = st.deferred(lambda: nn.ParameterList([compute(torch.randn(4096, 512))]))
    table = si.generate(si.key(0).fold_in("0"), si.Normal(), (4096, 512))
    assert torch.equal(st.materialize(model, 0)[0], compute(torch.from_numpy(table)))


def test_a_recipe_is_traced_once_unless_its_tensor_is_edited(work):
    def build(count):
        return nn.ParameterList([nn.init.sparse_(torch.empty(8, count), 0.5)])

    assert work(build, 100).count("history") < 10
    model, expected = st.deferred(build, 100), st.materialize(st.deferred(build, 100), 0)[0] * 2
    model[0].data.mul_(2)
    assert torch.equal(st.materialize(model, 0)[0], expected)


def test_writes_that_read_their_own_columns_are_traced_without_dividing_the_tensor(monkeypatch):
    def build():
        table = torch.randn(8, 100)
        for column in range(100):
            table[torch.tensor([column % 8]), column] = 0
        return nn.ParameterList([table])

    with monkeypatch.context() as patch:
        patch.setattr(_layouts, "_divide", None)
        patch.setattr(_layouts, "_divide_in_few", None)
        model = st.deferred(build)
    expected = torch.from_numpy(si.generate(si.key(0).fold_in("0"), si.Normal(), (8, 100)))
    expected[torch.arange(100) % 8, torch.arange(100)] = 0
    assert_same_bits(st.materialize(model, 0)[0], expected)
