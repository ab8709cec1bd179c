"""What a user is told on a machine that cannot run the kernels, and that asking does no harm."""

import re

import pytest
from stand_in import FOLDER, run_tests

from processes import run_code


@pytest.fixture(scope="module")
def run_with_package(site):
    return lambda code, **more: run_code(code, PYTHONPATH=str(site), **more)


REPORT = "import shardinit as si; print(si.info()['cuda_devices'], si.info()['cuda_problem'])"


@pytest.mark.parametrize(
    ("machine", "report"),
    [
        ("", r"2 None"),
        ("no-driver", r"0 .*No NVIDIA driver is installed"),
        ("old-driver", r"0 .*driver is for CUDA 11\.8, and this build needs 1\d\.0: update"),
        ("no-gpu", r"0 .*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_info_says_why_there_are_no_devices(run_with_package, machine, report):
    assert re.match(report, run_with_package(REPORT, SHARDINIT_PTX_MACHINE=machine))


@pytest.mark.parametrize("executable", [None, "/bin/true", "/gone/python"])
def test_info_works_in_a_program_that_embeds_python(run_with_package, executable):
    assert run_with_package(f"import sys; sys.executable = {executable!r}; {REPORT}") == "2 None\n"


def test_a_child_forked_after_info_can_use_cuda(run_with_package):
    code = """
        import os
        import shardinit as si

        def report_from_a_child():
            if os.fork() == 0:
                print(si._core.cuda_device_count(), si._core.why_no_cuda_devices(), flush=True)
                os._exit(0)
            os.wait()

        si.info()
        report_from_a_child()
        si._core.cuda_device_count()
        report_from_a_child()
    """
    after_info, after_use = run_with_package(code).splitlines()
    assert after_info == "2 "
    assert re.match("0 .*forked after its parent used CUDA", after_use)


@pytest.mark.parametrize(
    ("machine", "advice"),
    [("old-gpu", "compute capability 8.0 or later"), ("new-gpu", "update the driver")],
)
def test_a_fill_says_why_the_gpu_cannot_run_it(machine, advice):
    assert advice in run_tests("*RawWords*/gpu", machine=machine).stdout


@pytest.mark.parametrize(
    ("reason", "has_driver", "warns"),
    [("no nvcc was found", True, True), ("no nvcc was found", False, False), ("", True, False)],
)
def test_a_build_that_fell_back_to_cpus_warns_where_there_is_a_driver(reason, has_driver, warns):
    """The checkout's own extension, told that it has fallen back, and the stand-in as a driver."""
    code = f"""
        import ctypes, importlib, warnings
        import shardinit as si

        si._core.cuda_fallback_reason = {reason!r}
        if {has_driver}:
            ctypes.CDLL({str(FOLDER / "libcuda.so.1")!r})
        else:
            real = ctypes.CDLL
            ctypes.CDLL = lambda name: real("/nowhere/" + name)
        with warnings.catch_warnings(record=True) as caught:
            importlib.reload(si)
        print(*(f"{{each.category.__name__}}: {{each.message}}" for each in caught))
    """
    said = run_code(code).strip()
    assert re.fullmatch("NoKernelsWarning: .*because no nvcc was found.*" if warns else "", said)
