"""Where a constructor that we did not see may have initialized a model otherwise than we do.

The evidence is the constructor's code, and autograd's count of the writes to each meta tensor.
"""

import dis
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn import Module

from shardinit import _rules
from shardinit.torch import _compat, _hugging_face, _slots
from shardinit.torch._slots import Kind
from shardinit.torch._targets import Target

# We run these ourselves.
_RUN_BY_US = frozenset({"reset_parameters", "_reset_parameters", "post_init"})
_SIGNS = frozenset({"apply", "data", "no_grad", "load_state_dict", "deepcopy"})
_DEEPEST_CALL = 4


def _package(thing: Any) -> str:
    return (thing.__module__ or "").partition(".")[0]


def _is_sign(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_in_place or name in _SIGNS


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _may_write(function: Any, kind: type, seen: set[Any], depth: int) -> bool:
    """Whether a function, or one that it names, looks as if it sets a tensor's values."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, types.FunctionType) or function in seen:
        return False
    if _package(function) == "torch":
        return False
    seen.add(function)
    on_self = False
    for instruction in _instructions(function.__code__):
        name, loads = instruction.argval, instruction.opname.startswith("LOAD")
        if (
            instruction.opname == "STORE_ATTR"
            and not on_self
            and name in ("weight", "bias", "data")
        ):
            return True
        if loads and instruction.opcode in dis.hasname and name not in _RUN_BY_US:
            is_global = instruction.opname == "LOAD_GLOBAL"
            callee = function.__globals__.get(name) if is_global else getattr(kind, name, None)
            if _is_sign(name) or (callee is None and not on_self and _is_initializer(name)):
                return True
            if depth and callable(callee) and _may_write(callee, kind, seen, depth - 1):
                return True
        on_self = loads and "self" in (name, name[-1] if isinstance(name, tuple) and name else None)
    return False


def _is_initializer(name: str) -> bool:
    """For a method of another object, which we cannot follow."""
    words = name.strip("_").split("_")
    return words[0] in ("init", "initialize", "reset") and words[-1].startswith(("weight", "param"))


@functools.cache
def _may_initialize(kind: type) -> bool:
    constructors = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    seen: set[Any] = set()
    return any(_may_write(each, kind, seen, _DEEPEST_CALL) for each in constructors)


def _was_written_more(target: Target) -> bool:
    assert target.recipe is not None
    if target.is_real or target.shard is not None:
        return False
    return _compat.version(target.tensor) > len(target.recipe.view.memory.writes)


def _is_doubtful(module: Module, model: Module | None) -> bool:
    kind: Any = type(module)
    if model is None:
        return _may_initialize(kind) or _hugging_face.is_part_of_a_model(module)
    # A scheme is written for its library's own layers, and not for one such as an adapter.
    if _package(kind) in ("torch", "transformers"):
        return False
    return _package(kind) != _package(type(model)) or _may_initialize(kind)


def warning(named: Sequence[tuple[str, Module]], targets: Sequence[Target]) -> str | None:
    guessed = [each for each in targets if each.is_guessed and each.kind is Kind.PARAMETER]
    holders = _slots.with_ancestors(named, {slot.module for each in guessed for slot in each.slots})
    rewritten = {each.slots[0].module for each in guessed if _was_written_more(each)}
    schemes: dict[Module, Module] = {}  # the Hugging Face model round each module
    suspects: dict[Module, str] = {}
    for path, module in named:
        if module not in holders:
            continue
        if _hugging_face.scheme_of(module) is not None:
            schemes[module] = module
        if (model := schemes.get(module)) is not None:
            schemes.update(dict.fromkeys(module.children(), model))
        record = _slots.record_of(module)
        was_seen = record is not None and record.was_seen
        has_lost_its_record = record is None and _slots.RECORD in vars(module)
        if (
            module in rewritten
            or has_lost_its_record
            or (not was_seen and _is_doubtful(module, model))
        ):
            suspects.setdefault(module, f"{path or 'the model'} ({type(module).__name__})")
    if not suspects:
        return None
    return (
        "code that materialize cannot see may have initialized "
        f"{_rules.listed(suspects.values(), 8)} otherwise than reset_parameters does, and the "
        "weights would then be wrong: build the model with shardinit.torch.deferred(build), or "
        "pass init_fn or rules"
    )
