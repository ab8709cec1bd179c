"""The examples in the manual, the docstrings and examples/ run as they stand."""

import doctest
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest

import shardinit
from processes import ROOT, run_code, run_python

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() and page.name != "recipes.md"  # ./dev stacks runs that one.
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert run_code("\n".join([*blocks, "print('done')"]), XLA_FLAGS="").endswith("done\n")


def test_docstring_examples_give_what_they_show():
    # A module without examples is not imported, because one of those needs CuPy.
    modules = [
        importlib.import_module(each.name)
        for each in pkgutil.walk_packages(shardinit.__path__, "shardinit.")
        if ">>>" in Path(importlib.util.find_spec(each.name).origin).read_text(errors="replace")
    ]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10


@pytest.mark.parametrize(
    ("script", "words"), [("demo.py", "shard 4.0 GiB"), ("llama_nnx.py", "left with JAX: 0")]
)
def test_an_example_runs(script, words):
    assert words in run_python(ROOT / "examples" / script, XLA_FLAGS="")
