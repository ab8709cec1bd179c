"""The GPU half of `shardinit check`: the shipped PTX on two GPUs, through a stand-in for CuPy."""

import os
import re
from pathlib import Path

import pytest
from stand_in import plant
from translate import compile_for_host

from processes import run_check

UNTIMED = ("--timed-elements", "0")
DIGESTS = "formulas and dtypes"
STEPS = "steps after a draw"


@pytest.fixture
def check(site):
    def run(*arguments, kernels="", machine=""):
        return run_check(
            *arguments,
            PYTHONPATH=os.pathsep.join([str(site), str(Path(__file__).with_name("packages"))]),
            SHARDINIT_PTX_KERNELS=str(kernels),
            SHARDINIT_PTX_MACHINE=machine,
        )

    return run


def test_each_gpu_is_checked_and_one_of_each_model_is_timed(check, kernels):
    status, output, rows = check("--only", "cupy", "--timed-elements", "4096", kernels=kernels)
    assert status == 0, output
    for device in ("cuda:0", "cuda:1"):
        assert re.fullmatch(r"ok: (\d{3}) of \1 digests match", rows["cupy", device, DIGESTS])
        assert rows["cupy", device, "shards"].startswith("ok")
        assert rows["cupy", device, STEPS].startswith("ok")
    assert re.findall(r"(cuda:\d) +\| shardinit philox +\| +\| \d", output) == ["cuda:0"]
    assert output.endswith("All checks passed on cuda:0, cuda:1.\n")


def test_a_kernel_that_rounds_wrongly_fails(check, ptx, tmp_path):
    compile_for_host(plant(ptx, r"cvt\.rn\.f16", "cvt.rz.f16"), tmp_path / "faulty.so")
    status, _, rows = check("--only", "cupy", *UNTIMED, kernels=tmp_path / "faulty.so")
    assert status == 1
    for device in ("cuda:0", "cuda:1"):
        assert re.match("FAILED: .* digests differ: philox float16", rows["cupy", device, DIGESTS])
        assert rows["cupy", device, "shards"].startswith("FAILED")


def test_a_finish_that_clamps_wrongly_fails(check, ptx, tmp_path):
    compile_for_host(plant(ptx, r"min\.f16x2", "max.f16x2"), tmp_path / "faulty.so")
    status, _, rows = check("--only", "cupy", *UNTIMED, kernels=tmp_path / "faulty.so")
    assert status == 1
    assert rows["cupy", "cuda:0", DIGESTS].startswith("ok")
    assert re.match("FAILED: .* differ from separate steps", rows["cupy", "cuda:0", STEPS])


def test_a_kernel_that_ends_the_process_fails_and_spares_the_report(check, ptx, tmp_path):
    compile_for_host(plant(ptx, r"(st\.global\.v4\.\w+ \[%\w+)\]", r"\1+4]"), tmp_path / "bad.so")
    status, _, rows = check("--only", "numpy", "cupy", *UNTIMED, kernels=tmp_path / "bad.so")
    assert status == 1
    assert rows["cupy", "cuda:0", DIGESTS].startswith("FAILED: the process crashed")
    assert rows["numpy", "cpu", DIGESTS].startswith("ok")


def test_a_gpu_that_cannot_run_the_kernels_fails_with_the_reason(check):
    status, _, rows = check("--only", "cupy", machine="old-gpu")
    assert status == 1
    assert re.match("FAILED: .*compute capability 8.0", rows["cupy", "cuda:1", DIGESTS])


@pytest.mark.parametrize(
    ("machine", "devices", "reason"),
    [("", "cuda:0, cuda:1", "built for CUDA"), ("old-driver", "cuda", "update the driver")],
)
def test_gpus_that_were_not_checked_are_named(check, machine, devices, reason):
    status, output, _ = check("--only", "numpy", *UNTIMED, machine=machine)
    assert status == 0
    assert output.endswith(f"All checks passed on cpu. NOT CHECKED: {devices}.\n")
    assert re.search(rf"skipped \| .*{reason}", output)
