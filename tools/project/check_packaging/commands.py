"""Runs a command, and shows its output only if it fails."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def run(*command: object, cwd: Path, environment: dict[str, str] | None = None) -> str:
    """`environment` takes the place of ours."""
    words = list(map(str, command))
    print("+", *(word.partition("\n")[0] for word in words), flush=True)
    # The compiler cache then serves the copies of the source in this folder.
    environment = environment or os.environ | {"CCACHE_BASEDIR": str(cwd)}
    child = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    if child.returncode != 0:
        sys.exit(child.stdout + child.stderr)
    return child.stdout


def expect(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(problem)
