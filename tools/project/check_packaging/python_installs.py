"""The Python package, from the wheel and from source."""

import json
import platform
import re
import statistics
import sys
import zipfile
from pathlib import Path

from commands import ROOT, expect, run

import shardinit

# What every system has, by the manylinux standard, and what the wheel brings.
MAY_LINK = r"lib(c|m|dl|rt|pthread|gcc_s|gomp)\.so\..*|ld-linux.*"
LICENSED = {"cuda-runtime", "dlpack", "gcc-runtime", "highway", "pybind11", "random123", "xla"}
ARCHITECTURES = {"sm_80", "sm_90", "sm_100", "sm_120"}

AFTER_THE_README = """
import pytest, torch
import shardinit as si
from shardinit._check import golden

for row in golden.ROWS:
    made = si.generate(golden.KEY, row.dist, golden.SHAPE, row.dtype, algorithm=row.algorithm)
    assert golden.digest(made.tobytes()) == row.near, row

# These errors are C++ exceptions, from our runtime and from PyTorch's.
pytest.raises(ValueError, si.generate, 0, si.Normal(), (-1,))
pytest.raises(RuntimeError, torch.ones(2).view, 3)

torch.set_num_threads(1)
assert si.info()["threads"] == 1, "shardinit and PyTorch have an OpenMP each"
print(si.info()["instruction_set"])
"""


def new_environment(work: Path, name: str, *packages: object) -> Path:
    """Returns its Python."""
    python = work / name / "bin/python"
    run(sys.executable, "-m", "venv", work / name, cwd=work)
    run("uv", "pip", "install", "--python", python, *packages, cwd=work)
    return python


def check_contents(work: Path, wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(work / "unpacked")
    (extension,) = work.glob("unpacked/shardinit/_core*.so")
    needed = run("patchelf", "--print-needed", extension, cwd=work).split()
    expect(all(re.fullmatch(MAY_LINK, each) for each in needed), f"the wheel needs {needed}")
    licensed = {file.parent.name for file in work.glob("unpacked/*.dist-info/licenses/*/*")}
    expect(licensed == LICENSED, f"the wheel has the licences of {licensed}")

    cuobjdump = next(Path(sys.prefix).glob("lib/*/site-packages/nvidia/*/bin/cuobjdump"))
    compiled = set(re.findall(r"sm_\d+", run(cuobjdump, "--list-elf", extension, cwd=work)))
    expect(compiled == ARCHITECTURES, f"the wheel has machine code for {compiled}")
    inspect = ROOT / "tools/cuda/inspect_kernels.py"
    print(run(sys.executable, inspect, ROOT / "build/release", extension, cwd=work))


def compare_speed(work: Path, python: Path) -> None:
    """Prints the wheel's speed over that of the checkout's build. They take turns."""
    report = work / "speeds.json"

    def speeds(interpreter: object) -> dict[str, float]:
        check = ("-m", "shardinit", "check", "--only", "numpy", "--json", report)
        run(interpreter, *check, cwd=work)
        found = json.loads(report.read_text())["speeds"]
        return {f"{each['contender']} {each['work']}": each["elements_per_ns"] for each in found}

    rounds = [(speeds(python), speeds(sys.executable)) for _ in range(9)]
    for case in rounds[0][0]:
        ratio = statistics.median(wheel[case] / source[case] for wheel, source in rounds)
        print(f"{case:30} {ratio:.2f} times the source build")


def check_wheel(work: Path) -> None:
    tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
    name = f"shardinit-{shardinit.__version__}-{tag}-{tag}-manylinux_2_28_{platform.machine()}.whl"
    wheel = ROOT / "dist" / name
    print(name, f"{wheel.stat().st_size / 2**20:.1f} MiB")
    check_contents(work, wheel)

    python = new_environment(work, "from-wheel", "flax", "torch", "transformers", "pytest")
    no_compiler = {"PATH": str(python.parent), "HOME": str(work)}
    run(python, "-m", "pip", "install", "--no-index", wheel, cwd=work, environment=no_compiler)
    print(run("shardinit", "check", cwd=work, environment=no_compiler))

    readme = (ROOT / "README.md").read_text()
    example = "".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    for first in ("shardinit", "torch, jax", "jax, shardinit, torch"):
        code = f"import {first}\n{example}{AFTER_THE_README}"
        used = run(python, "-c", code, cwd=work, environment=no_compiler).split()[-1]
        expect(used == shardinit.info()["instruction_set"], f"the wheel's kernels are {used}")
    compare_speed(work, python)


def check_source(work: Path) -> None:
    run(sys.executable, "-m", "build", "--sdist", "--outdir", work, work / "source", cwd=work)
    sources = {
        "from-sdist": next(work.glob("shardinit-*.tar.gz")),
        "from-git": f"shardinit[jax] @ git+file://localhost{work}/source",
    }
    for name, requirement in sources.items():
        python = new_environment(work, name, "flax")
        options = ("--no-cache-dir", "-Ccmake.define.SHARDINIT_CUDA=OFF")
        run(python, "-m", "pip", "install", *options, requirement, cwd=work)
        print(run(python, "-m", "shardinit", cwd=work).splitlines()[-1])
        print(run(python, work / "source/examples/demo.py", cwd=work).splitlines()[-1])
