"""The tokenizer beside a written checkpoint is whole, and fits the model."""

import os

import pytest
import transformers

from checkpoint_models import LLAMA, read_files
from write_command import make_folder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(35))]
# It names no class, so only the config beside it says that it is BERT's.
BERT = {"vocab.txt": "\n".join(WORDS), "config.json": {"model_type": "bert"}}
OWN = {
    "vocab.txt": BERT["vocab.txt"],
    "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.OwnTokenizer", None]}},
    "words.py": "from .base import Base\nclass OwnTokenizer(Base): pass\n",
    "base.py": "from transformers import BertTokenizer as Base\n",
    "train.py": "",
}


def test_another_models_tokenizer_takes_the_place_of_all_of_its_own(write, tmp_path):
    make_folder(tmp_path / "bert", BERT)
    own = dict.fromkeys(["tokenizer.json", "chat_template.jinja", "processor_config.json"], "{}")
    make_folder(tmp_path / "in", {"config.json": LLAMA | {"model_type": "qwen3"}, **own})
    write("in", "--tokenizer", "bert")
    assert read_files("out").keys() & own.keys() == {"processor_config.json"}
    assert transformers.AutoTokenizer.from_pretrained("out").encode("w0 w34") == [2, 5, 39, 3]


def test_a_tokenizer_that_does_not_fit_is_never_copied(write, tmp_path):
    make_folder(tmp_path / "bert", BERT)
    smaller = ["--set", "vocab_size=39"]
    assert "has 40 tokens" in write(LLAMA, "--tokenizer", "bert", *smaller, fails=True)
    assert "has no tokenizer" in write(LLAMA, "--tokenizer", ".", fails=True)
    write(LLAMA, "--tokenizer", "bert", folder="in")
    assert "The tokenizer is left out" in write("in", *smaller)
    assert "vocab.txt" not in os.listdir("out")
    write("in", "--set", "vocab_size=40", "--overwrite")
    assert "vocab.txt" in os.listdir("out")


@pytest.mark.parametrize("arguments", [["in"], [LLAMA, "--tokenizer", "in"]])
def test_its_own_code_is_copied_with_all_that_it_imports(write, tmp_path, arguments):
    make_folder(tmp_path / "in", OWN | {"config.json": LLAMA})
    write(*arguments, "--trust-remote-code")
    assert {name for name in os.listdir("out") if name.endswith(".py")} == {"words.py", "base.py"}
    tokenizer = transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    assert type(tokenizer).__name__ == "OwnTokenizer"


def test_code_that_is_untrusted_or_incomplete_is_not_copied_at_all(write, tmp_path):
    make_folder(tmp_path / "in", OWN | {"config.json": LLAMA})
    assert "pass --trust-remote-code" in write(LLAMA, "--tokenizer", "in", fails=True)
    os.remove("in/base.py")
    assert "needs base.py" in write("in", "--trust-remote-code", fails=True)
    assert "(words.py) is left out" in write("in")
    assert not any(name.endswith(".py") for name in os.listdir("out"))
