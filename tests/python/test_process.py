"""The package as one tenant of a process."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardinit as si
from bitwise import assert_same_bits
from processes import run_code

DIGEST = """
import hashlib, shardinit as si
print(si.info()["instruction_set"], hashlib.md5(si.generate(0, si.Normal(), 10**6)).hexdigest())
"""


def test_importing_imports_neither_framework():
    assert (
        run_code("import sys, shardinit; print({'jax', 'torch'} & set(sys.modules))") == "set()\n"
    )


def test_the_instruction_set_can_be_capped_and_changes_no_bit():
    results = {cap: run_code(DIGEST, SHARDINIT_ISA=cap).split() for cap in ("", "avx2", "scalar")}
    assert results["scalar"][0] == "scalar"
    assert results["avx2"][0] != "avx512"
    assert len({digest for _, digest in results.values()}) == 1
    with pytest.raises(AssertionError, match="SHARDINIT_ISA must be"):
        run_code(DIGEST, SHARDINIT_ISA="sse9")


@pytest.mark.parametrize(
    ("prelude", "environment", "expected"),
    [
        ("pass", {"OMP_NUM_THREADS": "1"}, 1),
        ("pass", {"OMP_NUM_THREADS": "2"}, min(2, len(os.sched_getaffinity(0)))),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, 1),
    ],
)
def test_thread_limits_are_respected(prelude, environment, expected):
    code = f"""
    import os, shardinit as si
    {prelude}
    before = len(os.listdir("/proc/self/task"))
    si.generate(0, si.Normal(), 10**7)
    print(si.info()["threads"], len(os.listdir("/proc/self/task")) - before + 1)
    """
    assert run_code(code, **environment).split() == [str(expected)] * 2


def test_a_child_forked_after_a_threaded_fill_finishes_with_equal_values():
    code = """
    import os, signal, shardinit as si
    weights = lambda: si.generate(0, si.Normal(), 10**6, threads=2).tobytes()
    before = weights()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(weights() != before)
    print(os.waitpid(child, 0)[1], weights() == before, "omp" in open("/proc/self/maps").read())
    """
    assert run_code(code) == "0 True True\n"


def test_a_child_that_imports_after_pytorch_used_openmp_finishes_on_all_threads():
    code = """
    import hashlib, os, signal, torch
    torch.set_num_threads(2)
    torch.ones(2**22).sin().sum()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        import shardinit as si
        digest = hashlib.md5(si.generate(0, si.Normal(), 10**6, threads=2)).hexdigest()
        print(si.info()["threads"], digest, flush=True)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
    """
    digest = hashlib.md5(si.generate(0, si.Normal(), 10**6)).hexdigest()
    assert run_code(code).split() == [str(min(2, len(os.sched_getaffinity(0)))), digest, "0"]


def test_many_threads_may_fill_at_once():
    def weights(seed):
        return si.generate(seed % 4, si.TruncatedNormal(), 300_000)

    with ThreadPoolExecutor(16) as pool:
        for seed, values in enumerate(pool.map(weights, range(64))):
            assert_same_bits(values, weights(seed))


def test_other_threads_run_during_a_fill():
    out = np.zeros(2**26, "float32")
    filler = threading.Thread(target=si.fill, args=(out, 0, si.Normal(9, 1)), kwargs={"threads": 1})
    seen_half_done = False
    filler.start()
    while filler.is_alive():
        seen_half_done |= out.take([0, -1]).astype(bool).tolist() == [True, False]
    assert seen_half_done


def test_a_fill_needs_no_memory_but_its_output():
    code = """
    import processes, shardinit as si
    print(processes.peak_growth(lambda: si.generate(0, si.TruncatedNormal(), 2**28, "bfloat16")))
    """
    assert 2**29 <= int(run_code(code)) <= 1.02 * 2**29


@pytest.mark.parametrize(("setting", "advised"), [("1", True), ("0", False)])
def test_huge_pages_are_advised_for_large_outputs_unless_turned_off(setting, advised):
    code = """
    import mmap, shardinit as si
    advised = lambda: sum("hg" in line.split() for line in open("/proc/self/smaps"))
    for size in (2**21, 2**24):
        memory, before = mmap.mmap(-1, size, mmap.MAP_PRIVATE), advised()
        si.fill(memoryview(memory).cast("f"), 0, si.Normal())
        print(advised() > before)
    """
    kernel_has_them = os.path.exists("/sys/kernel/mm/transparent_hugepage")
    assert run_code(code, SHARDINIT_HUGE_PAGES=setting).split() == [
        "False",
        str(advised and kernel_has_them),
    ]


@pytest.mark.parametrize("order", ["torch, jax, shardinit", "shardinit, jax, torch"])
def test_both_frameworks_may_be_imported_in_either_order(order):
    code = f"""
    import {order}, numpy as np, shardinit.jax as sj, shardinit.torch as st
    torch.ones(512, 512) @ torch.ones(512, 512)
    tensor = st.normal_(torch.empty(10**6), key=3)
    print(np.array_equal(tensor, sj.normal(3, (10**6,))))
    """
    assert run_code(code) == "True\n"
