"""The C++ library, static and shared, through CMake and pkg-config, from C++ and from CUDA."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from commands import expect, run

CONSUMER = """cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
{}
add_executable(consumer transformer_rank.cc)
target_link_libraries(consumer PRIVATE shardinit::shardinit)
"""

# As for a C++ file, it names neither a standard nor the libraries that shardinit needs.
CUDA_CONSUMER = """cmake_minimum_required(VERSION 3.25)
project(consumer {languages})
{line}
add_executable(consumer {source})
target_link_libraries(consumer PRIVATE shardinit::shardinit)
"""


def example(work: Path) -> Path:
    return work / "source/examples/transformer_rank.cc"


def run_consumer(program: Path, is_shared: bool) -> None:
    print(run(program, 2, 2, 3, cwd=program.parent).splitlines()[-1])
    expect_kind(program, is_shared)


def expect_kind(program: Path, is_shared: bool) -> None:
    libraries = run("ldd", program, cwd=program.parent)
    expect(("libshardinit.so" in libraries) == is_shared, f"the wrong kind is linked:\n{libraries}")


def build_with_cmake(work: Path, name: str, line: str, *options: str) -> Path:
    project = work / name
    project.mkdir()
    (project / "CMakeLists.txt").write_text(CONSUMER.format(line))
    shutil.copy(example(work), project)
    run("cmake", "-B", "build", "-G", "Ninja", *options, cwd=project)
    run("cmake", "--build", "build", cwd=project)
    return project / "build/consumer"


def pkg_config_flags(work: Path, prefix: Path) -> list[str]:
    (folder,) = prefix.glob("lib*/pkgconfig")
    environment = os.environ | {"PKG_CONFIG_PATH": str(folder)}
    query = ("pkg-config", "--cflags", "--libs", "shardinit >= 0.2")
    flags = run(*query, cwd=work, environment=environment).split()
    return [*flags, "-Xlinker", f"-rpath={folder.parent}"]


def build_with_pkg_config(work: Path, prefix: Path, compiler: str, source: Path) -> Path:
    program = prefix / f"consumer-{compiler}"
    run(compiler, "-std=c++20", source, *pkg_config_flags(work, prefix), "-o", program, cwd=work)
    return program


def cuda_example(work: Path) -> Path:
    return work / "source/examples/llama_rank.cu"


def run_cuda_consumer(program: Path, is_shared: bool) -> None:
    """Without a GPU, it must get as far as the real kernels' library saying so."""
    child = subprocess.run([program, "1", "1", "1", "0", program.parent], capture_output=True)
    expect(child.returncode == 0 or b"there is no GPU" in child.stderr, child.stderr.decode())
    expect_kind(program, is_shared)


def build_cuda_with_cmake(
    work: Path, cmake: Path, line: str, languages: str, *options: str
) -> Path:
    project = Path(tempfile.mkdtemp(dir=work))
    text = CUDA_CONSUMER.format(languages=languages, line=line, source=cuda_example(work))
    (project / "CMakeLists.txt").write_text(text)
    run(cmake, "-B", "build", "-G", "Ninja", "-DCMAKE_CUDA_ARCHITECTURES=90", *options, cwd=project)
    run(cmake, "--build", "build", cwd=project)
    return project / "build/consumer"


def oldest_cmake(work: Path) -> Path:
    """The first release that the manual names. It does not know that nvcc has C++20."""
    run("uv", "pip", "install", "--target", work / "oldest", "cmake==3.25.0", cwd=work)
    return work / "oldest/cmake/data/bin/cmake"


def check(work: Path) -> None:
    oldest = oldest_cmake(work)
    for kind, is_shared in (("static", False), ("shared", True)):
        options = (f"-DSHARDINIT_SHARED={is_shared}", "-DSHARDINIT_CUDA=ON")
        run("cmake", "-S", "source", "-B", "library", "-G", "Ninja", *options, cwd=work)
        run("cmake", "--build", "library", cwd=work)
        run("cmake", "--install", "library", "--prefix", work / kind, cwd=work)
        # Projects that ask for the first release must go on finding later ones.
        line, prefix = "find_package(shardinit 0.1 REQUIRED)", f"-DCMAKE_PREFIX_PATH={work / kind}"
        run_consumer(build_with_cmake(work, f"finds-{kind}", line, prefix), is_shared)
        run_consumer(build_with_pkg_config(work, work / kind, "c++", example(work)), is_shared)

        for cmake, languages in ((oldest, "CXX CUDA"), (oldest, "CUDA"), (Path("cmake"), "CUDA")):
            run_cuda_consumer(
                build_cuda_with_cmake(work, cmake, line, languages, prefix), is_shared
            )
        program = build_with_pkg_config(work, work / kind, "nvcc", cuda_example(work))
        run_cuda_consumer(program, is_shared)

    # A debug build keeps calls that others optimize away, and none may need Highway's library.
    options = ("-DCMAKE_BUILD_TYPE=Debug", "-DBUILD_SHARED_LIBS=ON", "-DSHARDINIT_CUDA=OFF")
    line = f"add_subdirectory({work}/source shardinit)"
    run_consumer(build_with_cmake(work, "includes", line, *options), is_shared=False)
    run_cuda_consumer(build_cuda_with_cmake(work, oldest, line, "CXX CUDA"), is_shared=False)
