"""Recognizes code that swaps a layer, and hands the parameters over only if they are not on meta:

    if old.weight.device != torch.device("meta"):
        new.weight = old.weight

It takes a meta tensor to have no values. A recorded one has, so the code is told the real device.
"""

import ast
import functools
import inspect
import linecache
import re
import textwrap
from types import CodeType, FrameType

_IS_NOT_ON_META = re.compile(
    r"[\w.]+\.device != torch\.device\('meta'\)|[\w.]+\.device\.type != 'meta'|not [\w.]+\.is_meta"
)


def is_asking(frame: FrameType) -> bool:
    return _guards_a_handover(frame.f_code, frame.f_lineno)


@functools.lru_cache(maxsize=1024)
def _guards_a_handover(code: CodeType, line: int) -> bool:
    text = linecache.getline(code.co_filename, line).strip()
    if not text.startswith("if ") or "meta" not in text:
        return False
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return False  # `materialize` then warns that the new layer was not recorded.
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and node.lineno + max(first, 1) - 1 == line:
            asks = _IS_NOT_ON_META.fullmatch(ast.unparse(node.test)) is not None
            return asks and not node.orelse and all(map(_hands_over, node.body))
    return False


def _hands_over(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign):
        return False
    return all(isinstance(each, ast.Attribute) for each in (*statement.targets, statement.value))
