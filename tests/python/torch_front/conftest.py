import json
import sys

import pytest

from shardinit._command import main


@pytest.fixture
def write(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Gives what it prints, or with `fails` its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    # A model's own code is imported from a cache, which stays in the test's folder.
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.modules.pop("transformers_modules", None)

    def run(model, *arguments, folder="out", fails=False):
        if not isinstance(model, str):
            text = model if isinstance(model, bytes) else json.dumps(model).encode()
            (tmp_path / "model.json").write_bytes(text)
            model = "model.json"
        status = main(["write", model, folder, *arguments])
        printed = capsys.readouterr()
        assert status == int(fails), printed.err
        return printed.err if fails else printed.out

    return run
