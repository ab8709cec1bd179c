import pytest

import torch_golden
from processes import ROOT

LINES = (ROOT / "tests/golden_torch.txt").read_text().splitlines()
DIGESTS = {case: digest for digest, case in (line.split() for line in LINES if line[0] != "#")}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", torch_golden.CASES)
def test_a_released_models_weights_stay(case):
    assert torch_golden.digest(case) == DIGESTS[case]
