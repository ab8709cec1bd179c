"""Checks the compiled CUDA kernels without a GPU, and counts their instructions for sm_90.

    python tools/cuda/inspect_kernels.py build/release [LIBRARY]

LIBRARY is another build of the kernels, such as a wheel's extension.
It needs cuobjdump and nvdisasm, from the toolkit or from NVIDIA's Python packages.

A count is of the hot loop's common path. Narrow rows, as in a column shard, run that loop too if
each is whole 16-byte vectors; ragged rows are set up one by one. The counts leave out:

- a thread's setup, and the table that each block makes in a 16-bit `threefry` kernel;
- the normal's tail, which one element in 500, and so one warp iteration in four, needs;
- one more block of words for each store, where a shard's counter and address disagree on alignment.

The last column is what a finish adds. Its kernel runs every step without a branch, so a short
finish costs as much as the longest. A 16-bit `threefry` kernel has its finish in the table.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import sass

TARGETS = {"philox uniform": 16, "philox central normal": 34, "philox normal": 41}
ALLOWANCES = {"float32": 0, "bfloat16": 2}

PROVEN = "rcp.approx.ftz.f32"
"""It starts each division, whose results tools/numerics/division_proof.cc shows to be exact."""

MOST_FOR_A_FINISH = 6
"""Instructions an element, over the plain kernel's, for the longest finish into a 16-bit dtype."""


class Kernel(NamedTuple):
    mangled: str
    element_size: int
    name: str
    adds_to: str
    """For a finish that has its own kernel, the name of the plain one."""

    @property
    def is_shared(self) -> bool:
        """Such a kernel holds several formulas, so no one count describes it."""
        return "SharedFinishTag" in self.mangled


def listed_kernels(build: Path) -> list[Kernel]:
    lines = subprocess.check_output([build / "tools/cuda/list_kernels"], text=True).splitlines()
    return [
        Kernel(mangled, int(size), *names)
        for mangled, size, *names in (line.split(";") for line in lines)
    ]


def dump(library: Path, *options: str) -> str:
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")
    path = os.pathsep.join([os.environ["PATH"], *map(str, packaged)])
    command = ["cuobjdump", *options, str(library)]
    return subprocess.check_output(command, text=True, env={**os.environ, "PATH": path})


def functions(text: str) -> list[tuple[str, str]]:
    """The name and text of each function in a dump."""
    parts = text.split("Function ")[1:]
    return [(part.splitlines()[0].strip(": "), part) for part in parts]


def texts_of(kernel: Kernel, dumped: list[tuple[str, str]]) -> list[str]:
    return [text for name, text in dumped if re.search(kernel.mangled, name)]


def inexact_instructions(ptx: str) -> set[str]:
    """Float instructions that approximate, flush, or may be fused for want of a rounding mode.

    PTX shows what the program asks for. In machine code an exact square root starts from an
    approximate one, so that would show nothing.
    """
    names = set(re.findall(r"^\s*\{?\s*(?:@\S+\s+)?([a-z0-9]+(?:\.\w+)+)", ptx, re.MULTILINE))
    floats = {name for name in names if re.search(r"\.b?f(16|32|64)", name)}
    if not any(name.startswith("fma.rn") for name in floats):
        return {"(no PTX with float arithmetic was found)"}
    inexact = r"\.(approx|ftz|full|rz|rm|rp)\b|^(add|sub|mul|mad)\.f\d+$"
    return {name for name in floats - {PROVEN} if re.search(inexact, name)}


def spills(usage: str) -> bool:
    return re.search(r"STACK:0 SHARED:\d+ LOCAL:0\b", usage) is None


def target_of(kernel: Kernel) -> int | str:
    formula, _, dtype = kernel.name.partition(", ")
    if formula in TARGETS and dtype in ALLOWANCES:
        return TARGETS[formula] + ALLOWANCES[dtype]
    return ""


def main(build: Path, library: Path | None = None) -> int:
    library = library or build / "libshardinit.a"
    faults = [f"inexact instruction {name}" for name in inexact_instructions(dump(library, "-ptx"))]
    usages = functions(dump(library, "-res-usage"))
    faults += [f"{name} spills" for name, usage in usages if spills(usage)]

    machine_code = functions(dump(library, "-sass", "-arch", "sm_90"))
    usages_on_90 = functions(dump(library, "-res-usage", "-arch", "sm_90"))
    counts: dict[str, float] = {}
    print(f"{'sm_90':56} {'registers':>9} {'instructions an element':>24} {'target':>7} finish")
    for kernel in listed_kernels(build):
        codes = texts_of(kernel, machine_code)
        if len(codes) != 1 or (per_store := sass.instructions_per_store(codes[0])) is None:
            faults.append(f"{kernel.name} has no sm_90 loop of vector stores")
            continue
        registers = re.findall(r"REG:(\d+)", texts_of(kernel, usages_on_90)[0])[0]
        row = f"{kernel.name:56} {registers:>9}"
        if not kernel.is_shared:
            counts[kernel.name] = per_store * kernel.element_size / 16
            row += f" {counts[kernel.name]:24.1f} {target_of(kernel):>7}"
        if kernel.adds_to in counts:
            added = counts[kernel.name] - counts[kernel.adds_to]
            row += f" {added:+6.2f}"
            if kernel.element_size == 2 and added > MOST_FOR_A_FINISH:
                faults.append(f"{kernel.name} adds more than {MOST_FOR_A_FINISH} instructions")
        print(row)
    print(
        *faults or ["No spills, vector stores throughout, exact floats, and no finish too long."],
        sep="\n",
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
