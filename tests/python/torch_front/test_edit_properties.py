"""A part of `./dev edits`, and a check that it can fail."""

import pytest
import torch

from edits import compare
from shardinit.torch._record import _plain_code
from shardinit.torch._tape import _labels, _steps, _unshard


def test_random_programs_have_the_eager_values_however_they_are_cut_and_sharded():
    threads = torch.get_num_threads()
    try:
        assert compare.main(400)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", [497, 512, 1382, 2104, 4385, 5020, 7215, 7251, 9168, 9563])
def test_programs_with_rare_mixtures_of_shards_aliases_and_threads(seed):
    assert "Warning" not in compare.verdict(seed)


def zeros_for_a_copy(mode, view, *_):
    mode.storages.commit(_steps.Fill(view, 0))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (_plain_code.PlainOperators, "_copy", zeros_for_a_copy, "other values"),
        (_labels._Claims, "repeat_of", lambda *_: 0, "other elements are equal"),
        (_unshard._Unsharded, "_on_whole", lambda self, *_: _steps.Fill(self.whole, 0), "rank"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, fault, words):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=words):
        for seed in range(400):
            compare.verdict(seed)
