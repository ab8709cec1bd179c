"""Translates PTX into C, a statement for each instruction, and compiles that for the host."""

import functools
import re
import subprocess
from pathlib import Path

from instructions import UnknownInstructionError, assign, compute

FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s+(?:\((?P<result>[^)]*)\)\s*)?(?P<name>\w+)\s*"
    r"\((?P<parameters>[^)]*)\)(?P<directives>[^{;]*)(?P<end>[{;])"
)
STATEMENT = re.compile(r"[{}]|[$\w]+:|[^\s;][^;]*;")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s]+")
TRANSFER = re.compile(
    r"(ld|st)(?:\.(global|param|shared))?(?:\.nc|\.cs)?(?:\.v[24])?\.([bsuf](\d+))"
)


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)


def register(operand: str) -> str:
    """Every operand is a `Register`. A literal's is named after its bits."""
    if operand.startswith(("0f", "0d")):
        return f"literal_{int(operand[2:], 16):x}"
    if re.fullmatch(r"-?\d\w*", operand):
        return f"literal_{int(operand.rstrip('U'), 0) % 2**64:x}"
    return identifier(operand)


def registers(group: str) -> list[str]:
    return [register(each) for each in re.findall(r"[^,\s{}()]+", group)]


def declare(declaration: str) -> str:
    """A parameter is a register that holds the address of its bytes."""
    if numbered := re.fullmatch(r"\.reg\s*\.\w+\s+(\S+)<(\d+)>", declaration):
        names = [identifier(numbered[1]) + str(i) for i in range(int(numbered[2]))]
        return f"Register {', '.join(names)};"
    if named := re.fullmatch(r"\.reg\s*\.\w+\s+(.*)", declaration):
        return f"Register {', '.join(registers(named[1]))};"
    if sized := re.fullmatch(r"\.param (?:\.align \d+ )?\.\w+ (\w+)(?:\[(\d+)\])?", declaration):
        name, size = sized[1], sized[2] or 8
        return f"u8 {name}_bytes[{size}]; Register {name}; {name}.u64 = (u64){name}_bytes;"
    if declaration.startswith((".pragma", ".shared")):
        return ""
    raise UnknownInstructionError(f"{declaration} is not in tools/ptx/translate.py")


def transfer(opcode: re.Match[str], operands: list[str]) -> str:
    """A load or a store. The runtime checks each one that may reach global memory."""
    operation, space, type, bits = opcode.groups()
    values, place = operands if operation == "ld" else reversed(operands)
    base, _, offset = place.strip("[]").partition("+")
    address = f"{register(base)}.u64 + {offset or 0}"
    moved = registers(values)
    if space == "shared":
        address = f"in_shared({register(base)}.u32 + {offset or 0}, {len(moved) * int(bits) // 8})"
    elif space != "param":
        address = f"checked({address}, {len(moved) * int(bits) // 8})"
    steps = [
        assign(each, type, f"at[{i}]") if operation == "ld" else f"at[{i}] = {each}.{type};"
        for i, each in enumerate(moved)
    ]
    return f"{{ {type}* at = ({type}*)({address}); {' '.join(steps)} }}"


def repack(bits: int, destination: str, source: str) -> str:
    """A `mov` between one register and its parts, lowest first."""
    if source.startswith("{"):
        parts = registers(source)
        width = bits // len(parts)
        shifted = (f"(u64){part}.u{width} << {i * width}" for i, part in enumerate(parts))
        return assign(register(destination), "u64", " | ".join(shifted))
    parts = registers(destination)
    width = bits // len(parts)
    whole = f"{register(source)}.u64"
    steps = (assign(part, "u64", f"{whole} >> {i * width}") for i, part in enumerate(parts))
    return f"{{ Register _; {' '.join(steps)} }}"  # PTX discards a part named _.


def execute(opcode: str, operands: list[str]) -> str:
    if opcode == "ret":
        return "return;"
    if (opcode, operands) == ("bar.sync", ["0"]):
        return "if (stops_at_barrier) { has_met_barrier = 1; return; }"
    if opcode in ("bra", "bra.uni"):
        return f"goto {identifier(operands[0])};"
    if opcode in ("call", "call.uni"):
        *result, function, arguments = operands
        return f"{function}({', '.join(registers(' '.join([*result, arguments])))});"
    if match := TRANSFER.fullmatch(opcode):
        return transfer(match, operands)
    if opcode in ("mov.b32", "mov.b64") and "{" in "".join(operands):
        return repack(int(opcode[-2:]), *operands)
    return compute(opcode, [register(operand) for operand in operands])


@functools.cache
def translate_statement(statement: str) -> str:
    if statement in ("{", "}"):
        return statement
    if statement.endswith(":"):
        return f"{identifier(statement[:-1])}:;"
    statement = statement.removesuffix(";").strip()
    if statement.startswith("."):
        return declare(statement)
    negation, guard, opcode, operands = INSTRUCTION.fullmatch(statement).groups()
    action = execute(opcode, OPERAND.findall(operands))
    return f"if ({negation}{register(guard)}.pred) {action}" if guard else action


def translate_body(ptx: str, start: int) -> list[str]:
    lines, depth = [], 0
    for statement in STATEMENT.finditer(ptx, start):
        lines.append(translate_statement(statement[0]))
        depth += {"{": 1, "}": -1}.get(statement[0], 0)
        if depth == 0:
            break
    return lines


def translate_function(ptx: str, header: re.Match[str]) -> list[str]:
    """An entry is exported as a `Kernel` under its own name."""
    name, is_entry = header["name"], header["kind"] == "entry"
    declared = f"{header['result'] or ''}, {header['parameters']}"
    parameters = re.findall(r"(\w+)(?:\[(\d+)\])?\s*(?:,|$)", declared)
    signature = ", ".join(f"Register {parameter}" for parameter, _ in parameters)
    lines = [f"static void {name}{'_thread' if is_entry else ''}({signature})"]
    lines += [";"] if header["end"] == ";" else translate_body(ptx, header.start("end"))
    if is_entry:
        [(_, size)] = parameters  # Every kernel takes one struct.
        limit = re.search(r"\.maxntid (\d+), 1, 1", header["directives"])
        lines += [
            f"const Kernel {name} = {{{name}_thread, {size}, {limit[1] if limit else 1024}}};"
        ]
    return lines


def translate(ptx: str) -> str:
    ptx = re.sub(r"//.*", "", ptx)
    code = "\n".join(
        line for header in FUNCTION.finditer(ptx) for line in translate_function(ptx, header)
    )
    literals = sorted(set(re.findall(r"literal_(\w+)", code)))
    definitions = (f"static const Register literal_{bits} = {{0x{bits}ull}};" for bits in literals)
    # A kernel has at most one shared array, which starts its block's shared memory.
    arrays = set(re.findall(r"\.shared [^;]*?(\w+)\[\d+\];", ptx))
    addresses = (f"static const Register {name};" for name in arrays)
    return "\n".join(['#include "prelude.c"', *definitions, *addresses, code, ""])


def entries(ptx: str) -> set[str]:
    return set(re.findall(r"\.entry\s+(\w+)", ptx))


def compile_for_host(ptx: str, library: Path) -> None:
    """TinyCC, because it compiles this much code in under a second."""
    source = library.with_suffix(".c")
    source.write_text(translate(ptx))
    options = ["-shared", "-Wall", "-Werror", "-I", Path(__file__).parent, "-lm"]
    subprocess.run(["tcc", source, *options, "-o", library], check=True)
