"""Runs Python in child processes, for tests of imports, memory and several ranks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.getenv("SHARDINIT_BUILD_DIR", ROOT / "build/release"))


def run_python(*arguments, **environment):
    """Returns the output. The tests' own modules can be imported."""
    environment = {**os.environ, **environment}
    path = [str(Path(__file__).parent), environment.get("PYTHONPATH")]
    child = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**environment, "PYTHONPATH": os.pathsep.join(filter(None, path))},
        capture_output=True,
        text=True,
        timeout=420,
    )
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def run_code(code, **environment):
    return run_python("-c", textwrap.dedent(code), **environment)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(script, world_size, *arguments, **environment):
    """Runs `script RANK WORLD_SIZE PORT ...` once for each rank, with a free loopback port."""
    port = free_port()

    def run(rank):
        return run_python(
            script, rank, world_size, port, *arguments, GLOO_SOCKET_IFNAME="lo", **environment
        )

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))


def memory_bytes(field):
    """VmRSS, or its peak VmHWM, of this process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_growth(action):
    """How far resident memory rises while `action` runs."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_bytes("VmRSS")
    action()
    return memory_bytes("VmHWM") - before


def copy_package(site):
    """A copy of the package in the folder `site`, to be changed. Returns the copy's folder."""
    return shutil.copytree(ROOT / "python/shardinit", site / "shardinit")


def run_check(*arguments, **environment):
    """The exit status and output of `shardinit check`, and rows by library, device and check."""
    with tempfile.NamedTemporaryFile() as report:
        child = subprocess.run(
            [sys.executable, "-m", "shardinit", "check", "--json", report.name, *arguments],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=420,
        )
        assert child.returncode in (0, 1) and "Traceback" not in child.stderr, child.stderr
        results = json.load(report)["results"]
    rows = {
        (each["library"], each["device"], each["check"]): f"{each['verdict']}: {each['detail']}"
        for each in results
    }
    return child.returncode, child.stdout, rows
