"""Installs the committed project in each supported way, outside the checkout, and runs it there."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

CONSUMER = """cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
{}
add_executable(consumer transformer_rank.cc)
target_link_libraries(consumer PRIVATE shardinit::shardinit)
"""


def run(*command: object, cwd: Path, **environment: str) -> str:
    words = list(map(str, command))
    print("+", *words, flush=True)
    child = subprocess.run(
        words, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    if child.returncode != 0:
        sys.exit(child.stdout + child.stderr)
    return child.stdout


def run_main_job(work: Path, name: str, requirement: str, *pip_options: str) -> Path:
    """Installs into a new environment, runs the demo, and returns the extension's path."""
    python = work / name / "bin/python"
    run(sys.executable, "-m", "venv", work / name, cwd=work)
    run("uv", "pip", "install", "--python", python, "flax", cwd=work)
    run(python, "-m", "pip", "install", *pip_options, requirement, cwd=work)
    print(run(python, "-c", "import shardinit; print(shardinit.info())", cwd=work), end="")
    print(run(python, work / "source/examples/demo.py", cwd=work).splitlines()[-1])
    return next((work / name).glob("lib/*/site-packages/shardinit/_core*.so"))


def check_git_url(work: Path) -> None:
    run_main_job(
        work,
        "from-git",
        f"shardinit[jax] @ git+file://localhost{work}/source",
        "--no-cache-dir",
        "-Ccmake.define.SHARDINIT_CUDA=OFF",
    )


def check_sdist_and_wheel(work: Path) -> None:
    # `build` makes the sdist, and then the wheel out of that.
    run(sys.executable, "-m", "build", "--outdir", work / "dist", work / "source", cwd=work)
    run(
        "auditwheel", "repair", "--wheel-dir", work / "repaired", *work.glob("dist/*.whl"), cwd=work
    )
    (wheel,) = work.glob("repaired/*.whl")
    libraries = run("ldd", run_main_job(work, "from-wheel", f"{wheel}[jax]"), cwd=work)
    found = [line for line in libraries.splitlines() if "hwy" in line or "gomp" in line]
    if len(found) != 2 or not all("shardinit.libs" in line for line in found):
        sys.exit(f"the wheel does not bring its own Highway and OpenMP:\n{libraries}")
    print(wheel.name, f"{wheel.stat().st_size / 2**20:.1f} MiB")


def build_consumer(work: Path, name: str, line: str, *options: str) -> None:
    project = work / name
    project.mkdir()
    (project / "CMakeLists.txt").write_text(CONSUMER.format(line))
    (project / "transformer_rank.cc").write_text(
        (work / "source/examples/transformer_rank.cc").read_text()
    )
    run("cmake", "-B", "build", "-G", "Ninja", *options, cwd=project)
    run("cmake", "--build", "build", cwd=project)
    print(run(project / "build/consumer", 2, 2, 3, cwd=project).splitlines()[-1])


def check_cmake(work: Path) -> None:
    run("cmake", "-S", "source", "-B", "library", "-G", "Ninja", cwd=work)
    run("cmake", "--build", "library", cwd=work)
    run("cmake", "--install", "library", "--prefix", work / "prefix", cwd=work)
    build_consumer(
        work, "finds", "find_package(shardinit 0.1 REQUIRED)", f"-DCMAKE_PREFIX_PATH={work}/prefix"
    )
    build_consumer(work, "includes", f"add_subdirectory({work}/source shardinit)")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        run("git", "clone", ROOT, "source", cwd=work)
        for check in (check_git_url, check_sdist_and_wheel, check_cmake):
            check(work)
    print("Every way of installing works.")


if __name__ == "__main__":
    main()
