"""Megatron-Core on fake process groups, with stand-ins for what needs a GPU."""

import json
import os
from pathlib import Path

import pytest

from processes import ROOT, run_python

HERE = Path(__file__).parent
NEWEST = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "build/newest-megatron"), str(ROOT / "python")])
}
RELEASES = {"0.16": {}, "newest": NEWEST}


@pytest.mark.parametrize(
    ("release", "engine"),
    [("0.16", "none"), ("0.16", "2.11"), ("0.16", "2.13"), ("newest", "none"), ("newest", "2.21")],
)
def test_every_layout_has_the_weights_of_one_process(release, engine):
    output = run_python(HERE / "megatron_sweep.py", engine, **RELEASES[release])
    results = [json.loads(line) for line in output.splitlines() if line.startswith('{"kind"')]
    assert len(results) >= 4
    for result in results:
        assert not result["faults"] and result["passed"] >= 8, result


def test_programs_that_drop_their_renumbering_aliases_keep_their_bits():
    lines = (ROOT / "tests/golden_megatron.txt").read_text().splitlines()
    made = run_python(HERE / "megatron_released.py").splitlines()
    assert set(made) == {line for line in lines if not line.startswith("#")}


def test_lists_of_chunks_rules_and_aliases_give_the_weights_of_one_process():
    assert run_python(HERE / "megatron_names.py").endswith("checked\n")
