"""The examples in the manual, the docstrings and examples/ run as they stand."""

import ast
import doctest
import importlib.util
import json
import pkgutil
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
import transformers

import shardinit
from processes import ROOT, free_port, run_code, run_python
from shardinit import _command

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() and page.name != "recipes.md"  # ./dev stacks runs that one.
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_examples_run_and_print_what_it_shows(page):
    output = run_code("\n".join([*blocks(page, "python"), "print('done')"]), XLA_FLAGS="")
    assert output.endswith("done\n")
    for shown in blocks(page, "text") if page.name in ("README.md", "summaries.md") else ():
        assert shown in output


def test_the_pytorch_tutorial_trains_and_resumes_on_another_number_of_ranks(tmp_path):
    def run(ranks, folder):
        launch = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launch += [f"--nproc-per-node={ranks}", ROOT / "examples/train_fsdp.py", folder]
        output = run_python("-m", "torch.distributed.run", *launch, GLOO_SOCKET_IFNAME="lo")
        return output[output.index("rank 0 will hold") :]  # Gloo in PyTorch 2.10 prints first.

    first, second = blocks("docs/tutorial-pytorch.md", "text")
    assert run(2, tmp_path / "two") == first
    assert run(1, tmp_path / "two").splitlines()[1:] == second.splitlines()[1:]
    assert run(1, tmp_path / "one").splitlines()[1:] == first.splitlines()[1:]


def test_the_jax_tutorial_resumes_on_another_mesh_and_has_the_losses_of_plain_jax(tmp_path):
    program = ROOT / "examples/flax_train_state.py"
    first, second = blocks("docs/tutorial-jax.md", "text")
    assert run_python(program, tmp_path, XLA_FLAGS="") == first
    assert run_python(program, tmp_path, "--tensor", 4, XLA_FLAGS="") == second
    plain = program.read_text().replace("jax.jit(accelerated,", "jax.jit(create_state,")
    assert plain != program.read_text()
    *steps, digest = first.splitlines()
    ran = run_code(plain.replace("range(2)", "range(4)"), XLA_FLAGS="")
    assert ran.splitlines()[:-1] == steps + second.splitlines()
    assert run_python(program, "--tensor", 4, XLA_FLAGS="").splitlines()[-1] == digest


@pytest.mark.parametrize(
    ("page", "program"),
    [("tutorial-pytorch.md", "train_fsdp.py"), ("tutorial-jax.md", "flax_train_state.py")],
)
def test_a_tutorial_quotes_its_program(page, program):
    quotations = blocks(f"docs/{page}", "py")
    assert quotations
    for quotation in quotations:
        assert textwrap.indent(quotation, "    ") in (ROOT / "examples" / program).read_text()


def test_the_checkpoint_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    page = "docs/tutorial-checkpoint.md"
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(*blocks(page, "json"))
    for command, shown in zip(blocks(page, "sh"), blocks(page, "text"), strict=True):
        assert _command.main(command.split()[1:]) == 0
        assert capsys.readouterr().out.endswith(shown)
    assert transformers.AutoModelForCausalLM.from_pretrained("small").config.vocab_size == 1024


def test_the_serving_recipe_leaves_no_expert_idle(tmp_path, monkeypatch):
    def idle_experts(arguments):
        assert _command.main([*arguments, "--overwrite"]) == 0
        model = transformers.AutoModelForCausalLM.from_pretrained("out")
        with torch.no_grad():
            scores = model(torch.arange(512)[None], output_router_logits=True).router_logits[-1]
        return 48 - len(scores.topk(2).indices.unique())

    fields = {"model_type": "qwen3_moe", "vocab_size": 512, "num_hidden_layers": 3}
    fields |= {"hidden_size": 256, "num_attention_heads": 4, "moe_intermediate_size": 4}
    fields |= {"num_experts": 48, "num_experts_per_tok": 2}
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(fields))
    (recipe,) = blocks("docs/engines.md", "sh")
    arguments = shlex.split(recipe.replace("\\\n", ""))[1:]
    assert idle_experts(arguments[:3]) > 16
    assert idle_experts(arguments) == 0


def test_troubleshooting_has_each_kind_of_warning_and_quotes_real_messages():
    errors, _, warned = (ROOT / "docs/troubleshooting.md").read_text().partition("## Warnings")
    kinds = shardinit.ShardinitWarning.__subclasses__()
    assert set(re.findall(r"^\| `(\w+)`", warned, re.M)) == {kind.__name__ for kind in kinds}
    texts = [
        node.value
        for path in Path(shardinit.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    first_column = "".join(re.findall(r"^\| (`.+?`) \|", errors, re.M))
    assert first_column
    for words in re.findall(r"`(.+?)`", first_column):
        assert any(words in text for text in texts), words


@pytest.mark.parametrize("command", ["check", "write", "summary"])
def test_the_reference_has_each_option_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        _command.main([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out.partition("\n\n")[0]))
    section = (ROOT / "docs/reference-command.md").read_text().split(f"## `shardinit {command}`")[1]
    assert set(re.findall(r"^\| `(--[a-z-]+)", section.partition("\n## ")[0], re.M)) == options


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
