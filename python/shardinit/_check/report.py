"""The check's findings as Markdown, which reads well in a terminal and in a bug report."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from shardinit._check.findings import ANY_CHECK, Findings, Speed
from shardinit._check.library import DISTRIBUTIONS
from shardinit._info import Info

_SETTINGS = ("SHARDINIT_", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "XLA_FLAGS", "JAX_PLATFORM")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A long text in the last column does not widen the other rows."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    widths[-1] = min(widths[-1], 32)
    lines = []
    for row in [header, ["-" * width for width in widths], *rows]:
        cells = (cell.replace("|", r"\|").ljust(n) for cell, n in zip(row, widths, strict=True))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _first_match(path: str, pattern: str) -> str | None:
    match = Path(path).exists() and re.search(pattern, Path(path).read_text())
    return match[1] if match else None


def describe_machine(machine: Info) -> str:
    processor = _first_match("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    driver = _first_match("/proc/driver/nvidia/version", r"NVRM version:.*?(\d+\.\d+[.\d]*)")
    lines = [
        f"shardinit {machine['version']}, Python {platform.python_version()}",
        platform.platform(),
        f"CPU: {processor}; {machine['instruction_set']} kernels; threads: {machine['threads']}",
        f"GPUs: {machine['cuda_devices']}; {machine['cuda_problem'] or 'CUDA kernels'}",
    ]
    if driver:
        lines.append(f"NVIDIA driver: {driver}")
    lines += [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_SETTINGS)]
    return "".join(f"- {line}\n" for line in lines)


def _speed_table(speeds: Sequence[Speed]) -> str:
    works = ["zero", *DISTRIBUTIONS]
    rates: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for each in speeds:
        rates[each.library, each.device, each.contender][each.work] = f"{each.elements_per_ns:.3g}"
    rows = [[*who, *(found.get(work, "") for work in works)] for who, found in rates.items()]
    return _table(["Library", "Device", "float32 elements a ns", *works], rows)


def _conclusion(findings: Findings) -> str:
    if findings.failures:
        return (
            f"FAILED: {len(findings.failures)} of the checks. Do not rely on those libraries and "
            "devices, and please report this output."
        )
    passed = findings.devices_passed
    if not passed:
        return "FAILED: nothing could be checked."
    missed = [each.device for each in findings.results if each.check == ANY_CHECK]
    caveat = f" NOT CHECKED: {', '.join(missed)}." if missed else ""
    return f"All checks passed on {', '.join(passed)}.{caveat}"


def describe_findings(findings: Findings) -> str:
    rows = [(r.library, r.device, r.check, r.verdict, r.detail) for r in findings.results]
    parts = [_table(["Library", "Device", "Check", "Result", "Detail"], rows)]
    if findings.speeds:
        parts.append(_speed_table(findings.speeds))
    return "\n\n".join([*parts, _conclusion(findings)])
