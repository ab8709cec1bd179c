"""Builds one manylinux wheel into dist/. `./dev wheel` runs this.

    python tools/project/build_wheel.py TOOLCHAIN RANDOM123 PYTHON

TOOLCHAIN is a conda-forge environment with GCC, an old glibc, nvcc, Highway and DLPack. RANDOM123
is a folder that holds that library's headers and no others.
"""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MACHINE = platform.machine()

# Each library whose code is in the wheel, and the package that has its licence.
FROM_CONDA = {"cuda-runtime": "cuda-cudart-static", "dlpack": "dlpack", "highway": "libhwy"}
FROM_PYPI = {"pybind11": "pybind11", "xla": "jax"}


def run(*command: object, **environment: str) -> None:
    subprocess.run(list(map(str, command)), env=os.environ | environment, check=True)


def compile_wheel(toolchain: Path, random123: Path, python: Path, folder: Path) -> Path:
    compiler = str(toolchain / f"bin/{MACHINE}-conda-linux-gnu-g++")
    definitions = {
        "SHARDINIT_CUDA": "ON",
        "SHARDINIT_DOWNLOAD": "OFF",
        "SHARDINIT_RANDOM123_DIR": random123,
        "CMAKE_PREFIX_PATH": toolchain,
        # The libstdc++ of manylinux_2_28 is too old for C++20.
        "CMAKE_MODULE_LINKER_FLAGS": "-static-libstdc++",
    }
    run(
        *("uv", "build", "--wheel", "--python", python, "--out-dir", folder, ROOT),
        # With one build folder, a second Python's wheel finds the kernels in the compiler cache.
        f"-Cbuild-dir={toolchain.parent / 'cmake'}",
        *(f"-Ccmake.define.{name}={value}" for name, value in definitions.items()),
        CXX=compiler,
        CUDAHOSTCXX=compiler,
        CUDACXX=str(toolchain / "bin/nvcc"),
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def bundle_openmp(toolchain: Path, package: Path) -> None:
    """Keeps the name libgomp.so.1, as PyTorch does, so that a process loads only one of the two.

    auditwheel would rename it. A fill would then ignore `torch.set_num_threads`, and its threads
    would compete with PyTorch's, which spin after each operator.
    """
    (package / "lib").mkdir()
    openmp = shutil.copy(toolchain / "lib/libgomp.so.1", package / "lib")
    run("patchelf", "--remove-rpath", openmp)
    run("patchelf", "--set-rpath", "$ORIGIN/lib", *package.glob("_core.*.so"))


def licences(toolchain: Path) -> dict[str, list[Path]]:
    """The licence files of each library in the wheel. The GCC runtime is libgomp and libstdc++."""
    records = (json.loads(path.read_text()) for path in toolchain.glob("conda-meta/*.json"))
    unpacked = {record["name"]: Path(record["extracted_package_dir"]) for record in records}
    files = {
        "gcc-runtime": [
            Path("/usr/share/common-licenses/GPL-3"),
            toolchain / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION",
        ],
        "random123": [Path("/usr/share/doc/librandom123-dev/copyright")],
    }
    for library, package in FROM_CONDA.items():
        files[library] = [unpacked[package] / "info/licenses/LICENSE"]
    for library, package in FROM_PYPI.items():
        own = next(each for each in importlib.metadata.files(package) if each.name == "LICENSE")
        files[library] = [Path(own.locate())]
    return files


def bundle_licences(toolchain: Path, dist_info: Path) -> None:
    own_line = "License-File: LICENSE\n"
    lines = [own_line]
    for library, files in licences(toolchain).items():
        (dist_info / "licenses" / library).mkdir()
        for file in files:
            shutil.copy(file, dist_info / "licenses" / library)
            lines.append(f"License-File: {library}/{file.name}\n")
    metadata = dist_info / "METADATA"
    metadata.write_bytes(metadata.read_bytes().replace(own_line.encode(), "".join(lines).encode()))


def main(toolchain: Path, random123: Path, python: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        wheel = compile_wheel(toolchain, random123, python, work)
        run("wheel", "unpack", "--dest", work / "unpacked", wheel)
        (contents,) = (work / "unpacked").iterdir()
        bundle_openmp(toolchain, contents / "shardinit")
        bundle_licences(toolchain, next(contents.glob("*.dist-info")))
        run("wheel", "pack", "--dest-dir", work, contents)
        # This fails if the wheel needs anything newer than the tag allows.
        tag = f"manylinux_2_28_{MACHINE}"
        run("auditwheel", "repair", "--plat", tag, "--only-plat", "-w", ROOT / "dist", wheel)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
