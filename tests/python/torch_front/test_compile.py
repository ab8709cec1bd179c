import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from shardinit.torch._fill import _compiled

KEY = si.key(5)
FILLS = {
    "normal_": lambda x: st.normal_(x, std=0.02, key=3),
    "a key made inside": lambda x: st.uniform_(x, key=si.key(3).fold_in("w").fold_in(2)),
    "trunc_normal_": lambda x: st.trunc_normal_(x, 1, 0.5, 0.8, 2, key=KEY, algorithm="threefry"),
    "kaiming_uniform_": lambda x: st.kaiming_uniform_(x, a=5**0.5, key=KEY),
    "xavier_normal_": lambda x: st.xavier_normal_(x, key=KEY),
    "an open bound": lambda x: st.fill_(x, KEY, si.TruncatedNormal(lower=0, upper=float("inf"))),
    "a view": lambda x: st.fill_(x.T[::2], KEY, si.Normal()),
    "a temporary": lambda x: x + st.normal_(torch.empty_like(x), key=KEY),
}


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("case", FILLS)
def test_a_fill_compiles_into_one_graph_and_writes_the_eager_bits(case):
    ours, eager = torch.zeros(6, 8), torch.zeros(6, 8)
    assert_same_bits(compiled(FILLS[case])(ours).contiguous(), FILLS[case](eager).contiguous())
    assert_same_bits(ours, eager)


@pytest.mark.parametrize("case", ["plain", "with axes", "a view", "a shard"])
def test_the_operator_passes_pytorchs_own_checks(case, monkeypatch):
    calls = []
    monkeypatch.setattr(_compiled, "_fill", lambda *arguments: calls.append(arguments))
    tensor = torch.zeros(6, 8, dtype=torch.bfloat16)
    if case == "a shard":
        st.mark_shard(tensor, (24, 8), ([slice(3), slice(12, 15)],))
    dist = si.VarianceScaling(1, "fan_in", "normal", 1, 0) if case == "with axes" else si.Normal()
    _compiled.fill(tensor.T[::2] if case == "a view" else tensor, KEY, dist, "philox")
    (arguments,) = calls
    results = torch.library.opcheck(torch.ops.shardinit.fill_.default, arguments)
    assert len(results) >= 4 and set(results.values()) == {"SUCCESS"}


def test_inductor_follows_seeds_deviations_and_shapes_that_change():
    def noise(x, seed, std):
        return st.normal_(torch.empty_like(x), std=std, key=si.key(seed).fold_in(seed)) * 2

    fast = compiled(noise, "inductor")
    for size, seed, std in ((4, 1, 0.5), (6, 2, 0.25), (9, 3, 2.0)):
        assert_same_bits(fast(torch.ones(size), seed, std), noise(torch.ones(size), seed, std))


def test_parameters_and_shards_get_their_values_in_a_graph():
    fill, whole = FILLS["xavier_normal_"], FILLS["xavier_normal_"](torch.empty(24, 8))
    assert_same_bits(compiled(fill)(torch.nn.Parameter(torch.empty(24, 8))), whole)
    marked = st.mark_shard(torch.empty(12, 8), (24, 8), ([slice(6), slice(12, 18)],))
    assert_same_bits(compiled(fill)(marked), torch.cat([whole[:6], whole[12:18]]))
    with fake_mesh(1, 2) as mesh:
        tensor = distribute_tensor(torch.zeros(24, 8), mesh, [Shard(1)], src_data_rank=None)
        compiled(fill)(tensor)
        assert_same_bits(tensor.to_local(), whole[:, 4:].contiguous())


def test_compiled_code_inside_a_recording_is_recorded():
    @torch.compile
    @torch.no_grad()
    def initialize(layer):
        st.normal_(layer.weight, key=KEY).mul_(2)
        return layer

    layer = st.materialize(st.deferred(lambda: initialize(torch.nn.Linear(8, 6))), 0)
    assert_same_bits(layer.weight, si.generate(KEY, si.Normal(), (6, 8)) * 2)
