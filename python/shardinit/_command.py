"""The command line."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import shardinit
from shardinit._check import report, run


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardinit", description="Without a command, runs check.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {shardinit.__version__}")
    parser.set_defaults(only=None, timed_elements=None, json=None)
    check = parser.add_subparsers(title="commands").add_parser(
        "check",
        help="check this installation's values and speed",
        description="Checks every formula and dtype against frozen digests, on the CPU and on each "
        "GPU, through NumPy and whichever of PyTorch, JAX and CuPy are installed, and then times "
        "the kernels. The exit status is 1 if a check fails, or if none could run.",
    )
    check.add_argument(
        "--only",
        nargs="+",
        action="extend",
        type=str.lower,
        choices=list(run.LIBRARIES),
        help="check through these libraries alone; each must be installed",
    )
    check.add_argument(
        "--timed-elements",
        type=_count,
        metavar="N",
        help="the size of the timed arrays (default: 2^23 on the CPU, 2^27 on a GPU); "
        "0 skips the timings",
    )
    check.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if missing := [name for name in options.only or () if not run.is_installed(name)]:
        parser.error(f"--only names {', '.join(missing)}, which this Python does not have")
    try:
        machine = shardinit.info()
        if options.json:
            options.json.write_text("")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(report.describe_machine(machine), flush=True)
    findings = run.check(machine, options.only, options.timed_elements)
    print(report.describe_findings(findings))
    if options.json:
        options.json.write_text(json.dumps({"info": machine, **dataclasses.asdict(findings)}))
    return 0 if findings.devices_passed else 1
