"""Runs clang-tidy on every C++ source, with a build's flags.

    python tools/project/tidy.py build/release

The CUDA sources are left to nvcc's warnings; the thread body that they call is checked through the
tests that compile it for the host.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GCC_ONLY = re.compile(r" -f(no-tree-ter|no-tree-reassoc)\b")


def main(build: Path) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    entries = [entry for entry in entries if entry["file"].endswith(".cc")]
    for entry in entries:
        entry["command"] = GCC_ONLY.sub("", entry["command"])
    # No build has both CUDA back ends. clang-tidy gives this one a neighbour's flags.
    files = {entry["file"] for entry in entries} | {str(Path("cuda/absent.cc").resolve())}

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(entries))

        def check(file: str) -> int:
            run = subprocess.run(
                ["clang-tidy", "--quiet", "-p", folder, file], capture_output=True, text=True
            )
            if run.returncode != 0:
                print(run.stdout + run.stderr, flush=True)
            return run.returncode

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failures = sum(code != 0 for code in pool.map(check, sorted(files)))
    print(f"clang-tidy: {len(files)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
