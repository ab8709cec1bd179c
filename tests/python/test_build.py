"""How the build finds what it needs, what it says when it cannot, and what it exports."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardinit
from processes import ROOT

BUILD = ROOT / "build/release"


def cmake(*arguments, **environment):
    run = subprocess.run(
        ["cmake", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return run.returncode, " ".join(run.stderr.split())


def configure(folder, *options, **environment):
    export = "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
    return cmake("-S", ROOT, "-B", folder / "build", "-GNinja", export, *options, **environment)


def compile_commands(folder):
    """By the name of the source."""
    entries = json.loads((folder / "build/compile_commands.json").read_text())
    return {Path(entry["file"]).name: entry["command"] for entry in entries}


def check_layers(tree):
    return cmake(f"-DROOT={tree}", "-P", ROOT / "cmake/check_layers.cmake")


@pytest.mark.parametrize(
    ("source", "header", "message"),
    [
        ("cuda/launch.h", '"cpu/rows.h"', "cuda/launch.h includes cpu/rows.h"),
        ("cpu/rows.h", "<cuda/status.h>", "cpu/rows.h includes cuda/status.h"),
        ("core/plan.cc", '"../cpu/rows.h"', "core/plan.cc includes ../cpu/rows.h"),
        ("include/shardinit/key.h", '"core/quad.h"', "key.h includes core/quad.h"),
        ("core/layout.h", '"core/plan.h"', "circle of includes"),
    ],
)
def test_an_include_against_the_direction_stops_the_build(tmp_path, source, header, message):
    for layer in ("include", "core", "cpu", "cuda"):
        shutil.copytree(ROOT / layer, tmp_path / layer)
    assert check_layers(tmp_path) == (0, "")
    with (tmp_path / source).open("a") as file:
        file.write(f"#include {header}\n")
    status, errors = check_layers(tmp_path)
    assert status != 0
    assert message in errors


def configure_without_libraries(folder, *options):
    # Searching only under an empty root hides the system's packages.
    hidden = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "PACKAGE")]
    return configure(
        folder,
        *(f"-DCMAKE_FIND_ROOT_PATH={folder}/empty", *hidden, "-DSHARDINIT_CUDA=OFF", *options),
    )


def test_without_downloads_all_missing_packages_are_named_in_one_command(tmp_path):
    python = ("-DSHARDINIT_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}")
    status, errors = configure_without_libraries(tmp_path, "-DSHARDINIT_DOWNLOAD=OFF", *python)
    assert status != 0
    assert errors.count("apt-get install") == 1
    command = errors.partition("apt-get install")[2]
    for package in ("libhwy-dev", "librandom123-dev", "libdlpack-dev"):
        assert package in command
    assert not (tmp_path / "build/_deps").exists()


def test_a_missing_library_is_fetched_from_a_pinned_archive(tmp_path):
    # This provider stands in for the network.
    (tmp_path / "provider.cmake").write_text("""
        function(provide method name)
          message(NOTICE "fetching ${name}: ${ARGN}.")
          FetchContent_SetPopulated(${name} SOURCE_DIR /fetched/${name})
        endfunction()
        cmake_language(SET_DEPENDENCY_PROVIDER provide
                       SUPPORTED_METHODS FETCHCONTENT_MAKEAVAILABLE_SERIAL)
    """)
    provider = f"-DCMAKE_PROJECT_TOP_LEVEL_INCLUDES={tmp_path}/provider.cmake"
    status, errors = configure_without_libraries(tmp_path, provider)
    assert status == 0, errors
    for name in ("highway", "random123"):
        pinned = rf"fetching shardinit_{name}: \S*URL;https://\S*/{name}/\S*;URL_HASH;SHA256=[0-9a-f]{{64}}"
        assert re.search(pinned, errors)
        assert (
            f"-isystem /fetched/shardinit_{name}" in compile_commands(tmp_path)["vector_kernels.cc"]
        )


def test_local_copies_serve_without_downloads(tmp_path):
    """The copies have the layout of the releases, and the headers of the checkout's own build."""
    command = next(
        entry["command"]
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
        if entry["file"].endswith("vector_kernels.cc")
    )
    folders = [*map(Path, re.findall(r"-isystem (\S+)", command)), Path("/usr/include")]
    for name, headers in {"highway": "hwy", "random123": "include/Random123"}.items():
        found = next(path for each in folders if (path := each / Path(headers).name).exists())
        shutil.copytree(found, tmp_path / name / headers)
    status, errors = configure_without_libraries(
        tmp_path,
        "-DSHARDINIT_DOWNLOAD=OFF",
        f"-DFETCHCONTENT_SOURCE_DIR_SHARDINIT_HIGHWAY={tmp_path}/highway",
        f"-DFETCHCONTENT_SOURCE_DIR_SHARDINIT_RANDOM123={tmp_path}/random123",
    )
    assert (status, errors) == (0, "")
    command = compile_commands(tmp_path)["vector_kernels.cc"]
    compiling = command[: command.index(" -o ")]
    list_headers = f"{compiling} -M {ROOT}/cpu/vector_kernels.cc {ROOT}/cpu/scalar_kernels.cc"
    included = subprocess.check_output(list_headers, shell=True, text=True)
    assert f"{tmp_path}/highway/hwy/highway.h" in included
    assert f"{tmp_path}/random123/include/Random123/philox.h" in included


def fake_nvcc(folder, version):
    """It tells its version, and compiles nothing."""
    nvcc = folder / "toolkit/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f'#!/bin/sh\necho "Cuda compilation tools, release {version}"; exit 1\n')
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize(
    ("version", "reason"), [("11.8", "CUDA 11.8, and 12 or later"), ("12.4", "cannot compile")]
)
def test_an_unusable_toolkit_is_a_warning_under_auto_and_an_error_under_on(
    tmp_path, version, reason
):
    named = {"CUDACXX": str(fake_nvcc(tmp_path, version))}
    status, errors = configure(tmp_path, "-DSHARDINIT_CUDA=", **named)
    assert status == 0
    assert "CMake Warning" in errors and "for CPUs alone" in errors and reason in errors
    assert "absent.cc" in compile_commands(tmp_path)

    status, errors = configure(tmp_path, "-DSHARDINIT_CUDA=ON", **named)
    assert status != 0 and reason in errors
    assert configure(tmp_path, "-DSHARDINIT_CUDA=OFF", **named) == (0, "")


@pytest.mark.skipif(not Path("/usr/local/cuda/bin/nvcc").exists(), reason="needs the CUDA Toolkit")
def test_the_usual_folder_serves_where_the_path_has_only_an_old_toolkit(tmp_path):
    others = [each for each in os.get_exec_path() if not Path(each, "nvcc").exists()]
    path = os.pathsep.join([str(fake_nvcc(tmp_path, "11.5").parent), *others])
    only_path = "-DCMAKE_IGNORE_PATH=/usr/local/bin"
    assert configure(tmp_path, only_path, PATH=path, CUDA_HOME="", CUDA_PATH="") == (0, "")
    assert "/usr/local/cuda/bin/nvcc" in compile_commands(tmp_path)["launch.cu"]

    def architectures():
        return set(re.findall(r"sm_(\d+)", compile_commands(tmp_path)["launch.cu"]))

    assert {"80", "90"} <= architectures()
    assert configure(tmp_path, "-DCMAKE_CUDA_ARCHITECTURES=89") == (0, "")
    assert architectures() == {"89"}


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA Toolkit")
def test_nvcc_gets_the_chosen_compiler_where_the_default_one_fails(tmp_path):
    chosen = tmp_path / "new/g++"
    chosen.parent.mkdir()
    chosen.symlink_to(shutil.which("g++"))
    (tmp_path / "gcc").symlink_to("/bin/false")
    path = os.pathsep.join([str(tmp_path), *os.get_exec_path()])
    assert configure(tmp_path, PATH=path, CXX=str(chosen)) == (0, "")
    assert f"-ccbin={chosen}" in compile_commands(tmp_path)["launch.cu"]


def exported(library):
    listing = subprocess.check_output(["nm", "-DC", "--defined-only", library], text=True)
    return [line.split(maxsplit=2)[2] for line in listing.splitlines()]


def test_the_shared_library_exports_the_public_functions_and_nothing_else():
    headers = "".join(each.read_text() for each in ROOT.glob("include/shardinit/*.h"))
    code = re.sub(r"//.*", "", headers)
    # A declaration with no body, which the library must therefore define.
    declared = re.findall(
        r"(?:void|\[\[nodiscard\]\]|&(?= operator))[^;{(]*?([\w+=]+)\((?:[^;{]|\{\})*;", code
    )
    # A template's name comes with its result and its argument.
    symbols = [re.sub("^void |<void>", "", each) for each in exported(BUILD / "libshardinit.so")]
    assert all(symbol.startswith("shardinit::") for symbol in symbols)
    names = [re.search(r"([\w+=]+)(\[.*?\])?\(", each)[1] for each in symbols]
    assert sorted(names) == sorted(declared)


def test_the_extension_exports_only_its_entry_point():
    assert exported(shardinit._core.__file__) == ["PyInit__core"]


def test_the_package_cmake_and_pkg_config_have_the_headers_version():
    macros = "SHARDINIT_VERSION_MAJOR SHARDINIT_VERSION_MINOR SHARDINIT_VERSION_PATCH"
    expanded = subprocess.check_output(
        ["c++", "-E", "-P", "-include", ROOT / "include/shardinit/version.h", "-"],
        input=macros,
        text=True,
    )
    version = ".".join(expanded.split())
    assert shardinit.__version__ == version
    assert f"Version: {version}\n" in (BUILD / "shardinit.pc").read_text()
    assert f'"{version}"' in (BUILD / "shardinit-config-version.cmake").read_text()
