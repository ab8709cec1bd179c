"""What needs a JAX process of its own."""

from pathlib import Path

from processes import run_code, run_ranks

PRELUDE = """
import jax, meshes, processes, shardinit as si, shardinit.jax as sj
from bitwise import assert_same_bits
sharding = jax.NamedSharding(meshes.mesh_of(), jax.P("y", "x"))
"""


def test_two_processes_fill_their_own_shards_and_find_a_planted_difference():
    flags = "--xla_force_host_platform_device_count=2"
    outputs = run_ranks(
        Path(__file__).with_name("distributed_rank.py"), 2, XLA_FLAGS=flags, JAX_PLATFORMS="cpu"
    )
    assert [output.count("checked") for output in outputs] == [6, 6]


def test_a_second_process_finds_the_program_in_the_persistent_cache(tmp_path):
    code = f"""{PRELUDE}
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
values = jax.jit(lambda: sj.normal(1, (64, 64)), out_shardings=sharding)()
assert_same_bits(values, si.generate(1, si.Normal(), (64, 64)))
print("cache_hits" in events, "cache_misses" in events)
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [run_code(code, **cache) for _ in range(2)] == ["False True\n", "True False\n"]


def test_a_sharded_fill_needs_no_memory_but_its_output():
    code = f"""{PRELUDE}
init = sj.initializers.lecun_normal()
jitted = jax.jit(lambda: init(0, (2**14, 2**15), "bfloat16"), out_shardings=sharding)
compiled = jitted.lower().compile()
print(processes.peak_growth(lambda: compiled().block_until_ready()))
"""
    assert 2**30 <= int(run_code(code)) <= 1.02 * 2**30


def test_fifty_rounds_of_initializing_and_dropping_leave_memory_flat():
    code = f"""{PRELUDE}
tree = [jax.ShapeDtypeStruct((2048, 2048), "float32", sharding=sharding)] * 4
sizes = []
for seed in range(55):
    sj.materialize(tree, seed, {{"*": si.Normal()}})
    sizes.append(processes.memory_bytes("VmRSS"))
print(min(sizes[-5:]) - min(sizes[5:10]))
"""
    # Fixing glibc's threshold makes it give freed arrays back, so that only a leak remains.
    assert int(run_code(code, MALLOC_MMAP_THRESHOLD_="131072")) < 4 * 2**20


def test_without_the_partitioner_hook_out_sharding_still_fills_in_place():
    code = f"""
import jax, pytest, shardinit
from jaxlib import xla_client
del xla_client.register_custom_call_partitioner
with pytest.warns(shardinit.JaxVersionWarning, match="no usable hook"):
    import shardinit.jax
{PRELUDE}
expected = si.generate(1, si.Normal(), (512, 512))
told = jax.jit(lambda: sj.normal(1, (512, 512), out_sharding=sharding))
meshes.assert_in_place(told)
assert_same_bits(told(), expected)
assert_same_bits(jax.jit(lambda: sj.normal(1, (512, 512)), out_shardings=sharding)(), expected)
print("checked")
"""
    assert run_code(code) == "checked\n"
