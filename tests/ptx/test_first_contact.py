"""JAX loads and checks every kernel on a GPU before a program runs there."""

import os
import re
import subprocess
import sys
import textwrap

import pytest
from stand_in import plant
from translate import compile_for_host, entries

LOWERING = """
    import jax
    import shardinit.jax as sj
    from shardinit.jax._primitive import _platforms

    _platforms._local_gpus = lambda: [1]  # JAX's own plugin cannot run on the stand-in.

    def lower(size, algorithm):
        init = sj.accelerate(lambda key: jax.random.normal(key, (size,)), algorithm=algorithm)
        traced = jax.jit(init).trace(jax.random.key(0))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        print("ours" if "@shardinit" in text else "JAX's")

    lower(4096, "threefry")
    try:
        lower(8192, "philox")
    except RuntimeError as error:
        print(error)
"""

# Calls each handler's stage before a program, as XLA does. The frame has its size, the API and the
# stage's number, and the API has only the function that makes an error.
INITIALIZING = """
    import ctypes
    from shardinit import _core

    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)

    @Function
    def create_error(arguments):
        print(ctypes.c_char_p.from_address(arguments + 16).value.decode())
        return 1

    api = (ctypes.c_void_p * 32)()
    api[6] = ctypes.cast(create_error, ctypes.c_void_p)
    frame = (ctypes.c_void_p * 21)(21 * 8, None, ctypes.addressof(api), None, 2)
    ctypes.CDLL("libcuda.so.1").cudaSetDevice(1)
    for stages in _core.cuda_handlers().values():
        print(Function(address_of(stages["initialize"], None))(ctypes.addressof(frame)))
"""


@pytest.fixture
def run(site, kernels):
    def run(code, machine="", kernels=kernels):
        settings = {"SHARDINIT_PTX_KERNELS": str(kernels), "SHARDINIT_PTX_MACHINE": machine}
        child = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code)],
            env=os.environ | settings | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
            timeout=420,
        )
        assert child.returncode == 0, child.stderr
        return child.stdout, child.stderr

    return run


def test_the_stage_before_a_program_loads_every_kernel_and_runs_none(run, ptx):
    output, log = run(INITIALIZING)
    assert output == "None\n" * 3 and "launched" not in log
    assert set(re.findall(r"^loaded (\w+) on GPU 1", log, re.MULTILINE)) == entries(ptx)
    output, _ = run(INITIALIZING, "old-gpu")
    assert re.fullmatch("(shardinit: .*compute capability 8.0.*\n1\n){3}", output)


def test_lowering_loads_every_kernel_on_jaxs_gpus_alone_and_then_tries_each(run, ptx):
    output, log = run(LOWERING)
    assert output == "ours\nours\n"
    loading, _, trying = log.partition("launched ")
    assert set(re.findall(r"^loaded (\w+) on GPU 1", loading, re.MULTILINE)) == entries(ptx)
    assert set(re.findall(r"^(?:launched )?(\w+)$", trying, re.MULTILINE)) == entries(ptx)
    assert "GPU 0" not in log and "loaded" not in trying


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ("old-gpu", "compute capability 8.0"),
        ("new-gpu", "update the driver"),
        ("old-driver", "update the driver"),
    ],
)
def test_a_gpu_that_cannot_run_them_leaves_threefry_to_jax_and_refuses_philox(run, machine, advice):
    output, log = run(LOWERING, machine)
    assert re.fullmatch(f"JAX's\n.*GPU 1: .*{advice}.*use algorithm 'threefry'\n", output)
    assert re.search(f"NoKernelsWarning: JAX itself .*{advice}", log)


def test_a_kernel_with_other_bits_is_never_used(run, ptx, tmp_path):
    compile_for_host(plant(ptx, r"cvt\.rn\.bf16", "cvt.rz.bf16"), tmp_path / "faulty.so")
    mismatch = "GPU 1: the kernel for .* in bfloat16.* gave other values than the CPU"
    assert re.match(f"JAX's\n.*{mismatch}", run(LOWERING, kernels=tmp_path / "faulty.so")[0])
