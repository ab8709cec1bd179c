"""The short ways for a small tensor give what the long ways give, with less work."""

import itertools
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import shardinit as si
import shardinit.torch as st
from shardinit import _core
from shardinit.torch._compat._process import Lock
from shardinit.torch._fill import _kernels
from shardinit.torch._model._names import Names
from shardinit.torch._record import _published
from shardinit.torch._sharding import _layouts


def layers(count, width=4):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


@pytest.fixture
def spy(monkeypatch):
    """Gives the list to which each call of a function adds its arguments."""

    def watch(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), function(*a, **k))[1])
        return calls

    return watch


def test_stock_layers_and_their_edits_need_neither_the_compiler_nor_dtensor():
    code = """if True:
    import sys, torch, shardinit.torch as st
    from torch import nn
    torch.arange(4, device="meta")  # In PyTorch 2.10, this imports sympy.
    unwanted = {"torch._dynamo", "torch.distributed.tensor"} | ({"sympy"} - sys.modules.keys())
    def build():
        scale = nn.ParameterList([0.02 * torch.randn(4), 1 / 1e4 ** (torch.arange(4) / 4)])
        return nn.Sequential(nn.Embedding(5, 4, 0), nn.Linear(4, 4), nn.BatchNorm1d(4), scale)
    model = st.deferred(build)
    model[1].weight.data[0].mul_(2)
    st.materialize(model.half(), 0)
    print(unwanted & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def operands():
    return [
        torch.ones(2, 3), torch.ones(3, 2).T, torch.ones(3, dtype=torch.float16),
        torch.ones(2, 1, dtype=torch.int32), torch.ones((), dtype=torch.float64),
        torch.ones(1, 3, dtype=torch.bool), torch.ones(4, 6)[::2, ::2], 2, 2.0, True,
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["mul", "div", "lt", "pow", "add_", "new_ones", "full_like"])
def test_recorded_results_have_the_eager_geometry_each_time(name):
    def call(first, second):
        if name == "new_ones":
            return first.new_ones(2, 1)
        return (getattr(torch.Tensor, name, None) or getattr(torch, name))(first.clone(), second)

    def geometries(pairs):
        given = operands()
        results = [call(given[first], given[second]) for first, second in pairs]
        return [(tuple(result.shape), result.stride(), result.dtype) for result in results]

    def works_eagerly(pair):
        try:
            return bool(geometries([pair]))
        except (RuntimeError, TypeError):
            return False

    seconds = range(7, 10) if name == "full_like" else range(10)
    pairs = 2 * list(filter(works_eagerly, itertools.product(range(7), seconds)))
    found = []
    st.deferred(lambda: (found.extend(geometries(pairs)), nn.Identity())[1])
    assert pairs and found == geometries(pairs)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: 2**x,
        lambda x, y: nn.functional.logsigmoid(x),
        lambda x, y: x.div(y, rounding_mode="floor"),
        torch.xlogy,
        torch.copysign,
        torch.floor_divide,
        torch.add,
    ],
)
def test_a_step_on_a_permuted_tensor_has_the_eager_strides(step):
    def strides():
        y = torch.ones(3, 4, 5)
        permuted = [torch.ones(5, 4, 3).permute(2, 1, 0), torch.ones(3, 5, 8).mT[:, ::2]]
        return [step(*pair).stride() for x in permuted for pair in ((x, y), (y, x), (x, y[0, 0]))]

    found = []
    st.deferred(lambda: (found.extend(strides()), nn.Identity())[1])
    assert found == strides()


def test_a_remembered_result_follows_the_default_dtype():
    def build():
        return nn.ParameterList([torch.arange(4) / 3])

    assert st.deferred(build)[0].dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(st.materialize(st.deferred(build), 0)[0], build()[0])
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_mode_round_deferred_still_decides_how_tensors_are_made():
    class Halving(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            extra = {"dtype": torch.float16} if func is torch.empty else {}
            return func(*args, **(kwargs or {}) | extra)

    with Halving():
        assert st.deferred(nn.Linear, 2, 2).weight.dtype == torch.float16


def test_a_fill_tells_minus_zero_from_the_zero_of_an_earlier_fill():
    signs = [st.normal_(torch.empty(1), mean, 0.0, key=0).signbit().item() for mean in (0.0, -0.0)]
    assert signs == [False, True]


def test_plain_draws_go_to_the_kernels_in_batches_of_bounded_size(spy, monkeypatch):
    singles, batches = spy(_core, "fill"), spy(_core, "fill_batch")
    models = [st.deferred(layers, 10, 16).bfloat16() for _ in range(2)]
    st.materialize(models[0], 7)
    assert not singles and [len(fills) for fills, *_ in batches] == [20]

    batches.clear()
    monkeypatch.setattr(_kernels, "_MOST_BATCH_BYTES", 2**10)
    st.materialize(models[1], 7)
    assert [len(fills) for fills, *_ in batches] == [3, 4, 4, 4, 4, 1]
    for name, weight in itertools.chain(*(model.named_parameters() for model in models)):
        drawn = si.generate(si.key(7).fold_in(name), si.Uniform(-0.25, 0.25), weight.shape)
        assert torch.equal(weight, torch.from_numpy(drawn).bfloat16())


def test_a_rule_has_the_last_word_where_it_overlaps_a_plain_draw():
    def build():
        layer = nn.Linear(4, 4, bias=False)
        layer.row = nn.Parameter(layer.weight.data[1])
        return layer

    layer = st.materialize(st.deferred(build), 0, {"row": si.Constant(5)})
    assert (layer.weight == 5).sum(1).tolist() == [0, 4, 0, 0]


def test_one_layer_is_materialized_without_a_look_at_the_other_tensors(spy):
    loaded = st.deferred(nn.Linear, 1024, 1024, bias=False)
    loaded.weight.data.copy_(torch.ones(1024, 1024))
    model = st.deferred(lambda: nn.Sequential(*layers(50), nn.Embedding(2, 2)))
    rules = {"50.weight": si.Constant(1)}
    st.materialize(model[0], 0, rules)

    searches, names = spy(_published, "all_memories"), spy(Names, "unaliased")
    st.materialize(model[1], 0, rules)
    assert not searches and len(names) < 10
    assert st.materialize(loaded, 0).weight.eq(1).all() and len(searches) == 1


def test_a_write_to_each_column_is_not_compared_with_every_other(spy):
    def build():
        return nn.ParameterList([nn.init.sparse_(torch.empty(8, 200), 0.5)])

    divisions = spy(_layouts, "divide")
    (weight,) = st.materialize(st.deferred(build), 0)
    assert (weight == 0).sum(0).tolist() == [4] * 200
    assert len(divisions) < 10 * 200


@pytest.mark.parametrize("line", range(1, 7))
def test_ctrl_c_never_leaves_a_lock_held(line):
    lock, lines = Lock(), itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    with pytest.raises(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            lock.run(lambda: None)
        finally:
            sys.settrace(None)
    other = threading.Thread(target=lock.run, args=[int], daemon=True)
    other.start()
    other.join(10)
    assert not other.is_alive()
