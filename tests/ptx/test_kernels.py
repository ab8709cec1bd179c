"""The PTX that ships, run on the host by the C++ GPU tests; and faults planted in it."""

import os
import re
import subprocess

import pytest
from instructions import UnknownInstructionError
from stand_in import FOLDER, plant, run_tests
from translate import compile_for_host, entries, translate

from processes import BUILD

GOLDEN = "*GoldenDigests.Hold/gpu"


def test_the_gpu_tests_pass_and_launch_every_kernel(ptx, kernels):
    run = run_tests("Gpu*:*/gpu", kernels=kernels)
    assert run.returncode == 0, run.stdout
    skipped = set(re.findall(r"\[  SKIPPED \] (\w+\.\S+)", run.stdout))
    assert skipped == {"Gpu.ThirtyTwoGibibytesEqualTheCpus"}
    assert set(re.findall(r"^launched (\w+)", run.stdout, re.MULTILINE)) == entries(ptx)


@pytest.mark.parametrize("phase", [1, 2])
def test_the_digests_hold_whichever_way_an_approximation_errs(kernels, phase):
    run = run_tests(GOLDEN, kernels=kernels, phase=phase)
    assert run.returncode == 0, run.stdout
    assert "[  PASSED  ] 1 test." in run.stdout


@pytest.mark.parametrize("rank", [0, 11])
def test_the_cuda_example_writes_the_cpu_examples_bytes(kernels, rank, tmp_path):
    def files_of(program):
        (folder := tmp_path / program.name).mkdir()
        environment = os.environ | {"SHARDINIT_PTX_KERNELS": str(kernels)}
        subprocess.run([program, "3", "2", "2", str(rank), folder], env=environment, check=True)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    on_cpu = files_of(BUILD / "examples/llama_rank")
    assert on_cpu["master"] and files_of(FOLDER / "ptx_llama_rank") == on_cpu


WRONG_DIGEST = r"digest_of\(golden"
VECTOR_STORE = r"(st\.global\.v4\.\w+ \[%\w+)\]"
FAULTS = {
    "bfloat16 is truncated": (r"cvt\.rn\.bf16", "cvt.rz.bf16", WRONG_DIGEST),
    "a result is approximate": (r"\b(div|sqrt)\.rn\.f32", r"\1.approx.f32", WRONG_DIGEST),
    "a reciprocal is of the wrong kind": (r"rcp\.approx", "rsqrt.approx", WRONG_DIGEST),
    "a store is misaligned": (VECTOR_STORE, r"\1+4]", "misaligned access of 16 bytes"),
    "a store runs over": (VECTOR_STORE, r"\1+1024]", "out-of-bounds access of 16 bytes"),
    "a table is read too soon": (r"bar\.sync\s+0;", "", WRONG_DIGEST),
    "a block is too large": (r"\.maxntid \d+", ".maxntid 16", "failed to launch a kernel"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(ptx, tmp_path, fault):
    pattern, replacement, symptom = FAULTS[fault]
    compile_for_host(plant(ptx, pattern, replacement), tmp_path / "faulty.so")
    run = run_tests(GOLDEN, kernels=tmp_path / "faulty.so")
    assert run.returncode != 0
    assert re.search(symptom, run.stdout), run.stdout


def test_a_finish_that_clamps_wrongly_is_caught(ptx, tmp_path):
    compile_for_host(plant(ptx, r"max\.bf16x2", "min.bf16x2"), tmp_path / "faulty.so")
    run = run_tests("*FinishesIntoEvery*/gpu", kernels=tmp_path / "faulty.so")
    assert run.returncode != 0
    assert "should become" in run.stdout, run.stdout


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"fma\.rn\.f32", "fma.rn.ftz.f32"),
        (r"mul\.rn\.f32", "mul.f32"),
        (r"st\.global", "st.local"),
        (r"ret;", "bar.arrive 0, 32;"),
        (r"ret;", "trap;"),
        (r"(xor\.b32 [^;]*);", r"\1, 1;"),
        (r"\.reg \.pred", ".local .pred"),
    ],
)
def test_an_unknown_instruction_is_an_error(ptx, pattern, replacement):
    with pytest.raises(UnknownInstructionError):
        translate(plant(ptx, pattern, replacement))
