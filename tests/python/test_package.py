"""The shape of the Python package."""

import ast
import graphlib
import inspect
import os
import re
import typing
from pathlib import Path

import pytest

import shardinit
import shardinit.jax
import shardinit.torch
from processes import run_python
from shardinit import _core, _distributions

PACKAGE = Path(shardinit.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(path):
    """The package's modules that a file imports, at any depth in it."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                is_module = member in SOURCES or member == "shardinit._core"
                found.add(member if is_module else node.module)
    return found & SOURCES.keys()


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: imports_of(path) for name, path in SOURCES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("shardinit.torch._tape._steps") < order.index(
        "shardinit.torch._record._operator_mode"
    )


def test_the_annotated_choices_are_the_extensions():
    assert set(typing.get_args(_distributions.Mode)) == _core.scaling_modes.keys()
    assert set(typing.get_args(_distributions.Base)) == _core.scaling_bases.keys()


def test_the_stub_has_what_the_extension_has(tmp_path):
    """The stub stands alone here, or mypy would first check the whole package."""
    (tmp_path / "_core.pyi").write_text((PACKAGE / "_core.pyi").read_text())
    (tmp_path / Path(_core.__file__).name).symlink_to(_core.__file__)
    paths = {"PYTHONPATH": str(tmp_path), "MYPYPATH": str(tmp_path)}
    output = run_python("-m", "mypy.stubtest", "--mypy-config-file", os.devnull, "_core", **paths)
    assert output.startswith("Success")


def public_objects():
    """By name, the classes, functions and methods that the four public modules define."""
    found = {}
    for module in (shardinit, shardinit.jax, shardinit.jax.initializers, shardinit.torch):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = member = getattr(module, name)
            for method, function in vars(member).items() if inspect.isclass(member) else ():
                if method == "__call__" or not method.startswith("_"):
                    found[f"{module.__name__}.{name}.{method}"] = function
    return {
        name: each
        for name, each in found.items()
        if (inspect.isclass(each) or inspect.isfunction(each))
        and each.__module__.startswith("shardinit")
    }


PUBLIC = public_objects()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_that_explains_only_arguments_that_exist(name):
    thing = PUBLIC[name]
    assert thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.getdoc(thing), re.MULTILINE)
    if section:
        explained = re.findall(r"^ {4}\**(\w+): ", section[1], re.MULTILINE)
        assert set(explained) <= inspect.signature(thing).parameters.keys()


def test_every_warning_has_a_public_kind():
    kinds = {kind.__name__ for kind in shardinit.ShardinitWarning.__subclasses__()}
    assert kinds <= set(shardinit.__all__)
    for name, path in SOURCES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            is_warning = isinstance(node, ast.Call) and ast.unparse(node.func) == "warnings.warn"
            if is_warning and name != "shardinit._warnings":
                assert node.args[1:] and ast.unparse(node.args[1]) in kinds, name


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_knows_our_narrow_dtypes_by_name(name):
    code = f"import numpy, shardinit; print(numpy.empty(1, {name!r}).dtype)"
    assert run_python("-W", "error", "-c", code).strip() == name


def test_numpys_table_of_types_has_only_real_ones():
    kinds = "{issubclass(kind, np.generic) for kind in np.sctypeDict.values()}"
    code = f"import numpy as np, shardinit; print({kinds})"
    assert run_python("-c", code).strip() == "{True}"
