"""Runs programs that ./dev ptx has linked with the stand-in for CUDA."""

import os
import re
import subprocess

from processes import ROOT

FOLDER = ROOT / "build/release/tools/ptx"


def run_tests(only, **settings):
    """The C++ tests that match. Each setting is a SHARDINIT_PTX_ variable."""
    environment = {f"SHARDINIT_PTX_{name.upper()}": str(value) for name, value in settings.items()}
    return subprocess.run(
        [FOLDER / "ptx_tests", f"--gtest_filter={only}"],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=420,
    )


def plant(ptx, pattern, replacement):
    faulty, count = re.subn(pattern, replacement, ptx)
    assert count > 0, f"the PTX no longer has {pattern}: plant this fault elsewhere"
    return faulty
