"""The command line."""

import argparse
import ast
import dataclasses
import importlib.util
import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shardinit
from shardinit._check import report, run
from shardinit._distributions import Distribution

_DISTRIBUTIONS = ("Constant", "Normal", "TruncatedNormal", "Uniform", "VarianceScaling")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def _setting(text: str) -> tuple[tuple[str, ...], Any]:
    name, has_value, value = text.partition("=")
    path = tuple(name.strip().split("."))
    if not has_value or "" in path:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=VALUE, as in num_hidden_layers=2")
    try:
        return path, json.loads(value)
    except (RecursionError, ValueError):
        return path, value


def _rule(text: str) -> tuple[str, Distribution]:
    """The arguments are read as literals, so nothing in the text is run."""
    pattern, _, call = (part.strip() for part in text.partition("="))
    try:
        match ast.parse(call, mode="eval").body:
            case ast.Call(ast.Name(name), args, keywords) if pattern and name in _DISTRIBUTIONS:
                named = {str(word.arg): ast.literal_eval(word.value) for word in keywords}
                if name.endswith("Normal") and len(args) == 1 and "std" not in named:
                    raise ValueError("one number alone would be the mean, so write std= or mean=")
                return pattern, getattr(shardinit, name)(*map(ast.literal_eval, args), **named)
        problem = f"the distributions are {', '.join(_DISTRIBUTIONS)}"
    except (SyntaxError, TypeError, ValueError) as error:
        problem = str(error)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not PATTERN=DISTRIBUTION, as in '*.o_proj.weight=Normal(std=0.02)': {problem}"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardinit", description="Without a command, runs check.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {shardinit.__version__}")
    parser.set_defaults(only=None, timed_elements=None, json=None)
    commands = parser.add_subparsers(title="commands", dest="command")
    _add_check(commands)
    _add_write(commands)
    _add_summary(commands)
    return parser


def _add_check(commands: Any) -> None:
    check = commands.add_parser(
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


def _add_write(commands: Any) -> None:
    write = commands.add_parser(
        "write",
        help="write a model's initial weights as a checkpoint",
        description="Writes a checkpoint of a newly initialized transformers or diffusers model, "
        "without holding the model in memory, and copies its config and its "
        "tokenizer. No weights are downloaded. If it is cut short, the same command finishes the "
        "folder. Under `torchrun -m shardinit write` the ranks share out the files.",
        epilog="example: shardinit write config.json out --set num_hidden_layers=4",
    )
    add = write.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a config file, a folder with a config.json, or a Hub name, OWNER/NAME[/SUBFOLDER]",
    )
    add("folder", metavar="FOLDER", type=Path, help="where to write; it is made if need be")
    add("--seed", type=_count, default=0, metavar="N", help="the weights' key (default: 0)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "float64"],
        help="default: the config's; if it has none, float32, or bfloat16 for a quantized model",
    )
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        dest="settings",
        metavar="FIELD=VALUE",
        help="override a field of the config, such as text_config.num_hidden_layers=2; the value "
        "is JSON, or else text; may be repeated",
    )
    add(
        "--rule",
        type=_rule,
        action="append",
        default=[],
        dest="rules",
        metavar="PATTERN=DISTRIBUTION",
        help="draw the model's matching tensors otherwise, as in '*o_proj.weight=Normal(std=0.002)'"
        "; may be repeated, and the first that matches wins",
    )
    add(
        "--tokenizer", metavar="MODEL", help="copy the tokenizer of this folder or Hub name instead"
    )
    add(
        "--max-shard-size",
        default="5GB",
        metavar="SIZE",
        help="the most in one file, but a larger tensor is not split (default: 5GB)",
    )
    flags = {
        "--no-quantization": "ignore the config's quantization; otherwise FP8, MXFP4, NVFP4 and "
        "compressed-tensors' int4 are written, and any other is an error",
        "--overwrite": "replace the checkpoint that FOLDER has, once the new one is complete",
        "--trust-remote-code": "run the Python files that come with the model",
        "--dry-run": "print the tensors and the size, check FOLDER, and write nothing",
    }
    for flag, text in flags.items():
        add(flag, action="store_true", help=text)


def _add_summary(commands: Any) -> None:
    summary = commands.add_parser(
        "summary",
        help="print a checkpoint's statistics and digest",
        description="Reads a safetensors checkpoint piece by piece, and prints what needs a look, "
        "the statistics of its tensors, and its digest.",
    )
    add = summary.add_argument
    add("folder", metavar="FOLDER", type=Path, help="a folder, its index, or one file")
    add("--plot", type=Path, metavar="FILE", help="also draw the weights, as PNG, SVG or PDF")
    add("--json", type=Path, metavar="FILE", help="also write the summary as JSON")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "summary":
        return _summary(options)
    return _write(options) if options.command == "write" else _check(parser, options)


def _summary(options: argparse.Namespace) -> int:
    try:
        if options.plot and (not options.plot.suffix or options.plot == options.json):
            raise ValueError("--plot needs a file of its own, with a suffix such as .png")
        # A slip such as `--json out/*.json` must not cost the user a file of the model.
        if options.json and options.json.is_file() and options.json.stat().st_size:
            with options.json.open("rb") as file:
                if not re.match(rb'{"digest": "\w{16}", "tensors": \[{', file.read(64)):
                    raise FileExistsError(f"{options.json} exists, and is not a summary")
        found = shardinit.summary(options.folder)
        print(found, flush=True)
        if options.json:
            options.json.write_text(found.to_json())
        if options.plot:
            found.plot().savefig(options.plot)
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"shardinit summary: error: {error}", file=sys.stderr)
        return 1
    return 0


def _write(options: argparse.Namespace) -> int:
    def fail(text: str, status: int = 1) -> int:
        print(f"shardinit write: {text}", file=sys.stderr)
        return status

    def show_warning(message: Warning | str, *details: object, **more: object) -> None:
        print(f"shardinit write: warning: {message}", file=sys.stderr)

    needed = ("torch", "transformers", "tqdm")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        return fail(f"error: it needs {', '.join(missing)}: pip install 'shardinit[write]'")
    try:
        from shardinit.torch._checkpoint import _write_command

        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            _write_command.run(options)
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        return fail("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        return fail("interrupted. The same command will finish the checkpoint.", 130)
    return 0


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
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
