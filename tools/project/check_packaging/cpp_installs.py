"""The C++ library, static and shared, through CMake and pkg-config."""

import os
import shutil
from pathlib import Path

from commands import expect, run

CONSUMER = """cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
{}
add_executable(consumer transformer_rank.cc)
target_link_libraries(consumer PRIVATE shardinit::shardinit)
"""


def example(work: Path) -> Path:
    return work / "source/examples/transformer_rank.cc"


def run_consumer(program: Path, is_shared: bool) -> None:
    print(run(program, 2, 2, 3, cwd=program.parent).splitlines()[-1])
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


def build_with_pkg_config(work: Path, prefix: Path) -> Path:
    (folder,) = prefix.glob("lib*/pkgconfig")
    environment = os.environ | {"PKG_CONFIG_PATH": str(folder)}
    query = ("pkg-config", "--cflags", "--libs", "shardinit >= 0.2")
    flags = run(*query, cwd=work, environment=environment).split()
    program = prefix / "consumer"
    rpath = f"-Wl,-rpath,{folder.parent}"
    run("c++", "-std=c++20", example(work), *flags, rpath, "-o", program, cwd=work)
    return program


def check(work: Path) -> None:
    for kind, is_shared in (("static", False), ("shared", True)):
        option = f"-DSHARDINIT_SHARED={is_shared}"
        run("cmake", "-S", "source", "-B", "library", "-G", "Ninja", option, cwd=work)
        run("cmake", "--build", "library", cwd=work)
        run("cmake", "--install", "library", "--prefix", work / kind, cwd=work)
        # Projects that ask for the first release must go on finding later ones.
        line, prefix = "find_package(shardinit 0.1 REQUIRED)", f"-DCMAKE_PREFIX_PATH={work / kind}"
        run_consumer(build_with_cmake(work, f"finds-{kind}", line, prefix), is_shared)
        run_consumer(build_with_pkg_config(work, work / kind), is_shared)

    # A debug build keeps calls that others optimize away, and none may need Highway's library.
    options = ("-DCMAKE_BUILD_TYPE=Debug", "-DBUILD_SHARED_LIBS=ON", "-DSHARDINIT_CUDA=OFF")
    line = f"add_subdirectory({work}/source shardinit)"
    run_consumer(build_with_cmake(work, "includes", line, *options), is_shared=False)
    one_architecture = "-DCMAKE_CUDA_ARCHITECTURES=90"
    run_consumer(build_with_cmake(work, "includes-cuda", line, one_architecture), is_shared=False)
