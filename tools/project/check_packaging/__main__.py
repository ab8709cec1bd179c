"""Installs the committed project in each supported way, outside the checkout, and runs it there.

    python tools/project/check_packaging [wheel | source | cpp ...]

The wheel is the one that `./dev wheel` has made for this Python.
"""

import sys
import tempfile
from pathlib import Path

import cpp_installs
import python_installs
from commands import ROOT, run

CHECKS = {
    "wheel": python_installs.check_wheel,
    "source": python_installs.check_source,
    "cpp": cpp_installs.check,
}


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        run("git", "clone", ROOT, "source", cwd=work)
        for name in names:
            CHECKS[name](work)
    print("Every way of installing works.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHECKS))
