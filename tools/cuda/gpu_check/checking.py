"""The steps that compare the GPU's bits with the CPU's."""

import importlib.util
import json
import re
import shutil
import sys

import building
from machine import capabilities, need_gpu
from runner import Shell, SkippedError
from speed import Speeds


def _gtest(only: str, shell: Shell, *wrapper: str) -> str:
    output = shell.run(*wrapper, building.tests(shell), f"--gtest_filter={only}")
    counts = dict(re.findall(r"\[\s+(PASSED|SKIPPED)\s+\] (\d+) test", output))
    if counts.get("PASSED", "0") == "0":
        if too_small := re.search(r"needs a GPU with .*", output):
            raise SkippedError(too_small[0])
        raise RuntimeError("no test ran")
    return ", ".join(f"{count} {verdict.lower()}" for verdict, count in counts.items())


def cpp(only: str, shell: Shell) -> str:
    need_gpu()
    return _gtest(only, shell)


def sanitizer(shell: Shell) -> str:
    need_gpu()
    if shutil.which("compute-sanitizer") is None:
        raise SkippedError("compute-sanitizer is not on PATH")
    only = "*AnyShard*/gpu:*Carries*/gpu:Gpu.Keys*"
    return _gtest(only, shell, "compute-sanitizer", "--error-exitcode=1")


def thread_body(shell: Shell) -> str:
    return _gtest("Cuda*", shell)


def package(speeds: Speeds, shell: Shell) -> str:
    """The check that users run. Here a GPU that it leaves unchecked is a failure."""
    building.install_package(shell)
    report = building.WORK / "check.json"
    report.unlink(missing_ok=True)
    try:
        output = shell.run(sys.executable, "-m", "shardinit", "check", "--json", report)
    finally:
        # One mismatch must not cost the other libraries' timings.
        if report.exists() and report.stat().st_size:
            speeds.keep_from_check(json.loads(report.read_text())["speeds"])
    findings = json.loads(report.read_text())
    checked = {each["device"] for each in findings["results"] if each["verdict"] == "ok"}
    gpus = {f"cuda:{i}" for i in range(findings["info"]["cuda_devices"])}
    if capabilities() and not (gpus and gpus <= checked):
        raise RuntimeError(findings["info"]["cuda_problem"] or "no framework can use every GPU")
    return output.strip().splitlines()[-1]


def python(only: str, shell: Shell) -> str:
    return _pytest(shell, str(building.ROOT / "tests/python/test_gpu.py"), "-k", only)


def placement(shell: Shell) -> str:
    """Without a GPU these tests use a stand-in."""
    if importlib.util.find_spec("torch") is None:
        raise SkippedError("PyTorch is not installed")
    folders = "pythonpath=tests/python tests/devices"
    return _pytest(shell, "-o", folders, str(building.ROOT / "tests/devices"))


def _pytest(shell: Shell, *arguments: str) -> str:
    building.install_package(shell)
    if capabilities():
        # Else every test would skip, and the step would pass.
        find = "import shardinit; raise SystemExit(shardinit.info()['cuda_problem'])"
        shell.run(sys.executable, "-c", find)
    output = shell.run(sys.executable, "-m", "pytest", "-v", "--tb=short", *arguments)
    summary = output.strip().splitlines()[-1].strip("= ")
    if "passed" not in summary:
        raise SkippedError(summary)
    return summary
