"""`shardinit check` on the CPU. tests/ptx has its GPU half."""

import re
import sys

import jax
import numpy as np
import pytest

import golden
from processes import copy_package, run_check
from shardinit import _command, _core, _info
from shardinit._check import with_jax, with_numpy, with_torch, worker

UNTIMED = ("--timed-elements", "0")
DIGESTS = "formulas and dtypes"


def test_it_checks_and_times_every_library_whatever_jaxs_settings():
    status, output, rows = run_check(
        "--timed-elements",
        "4096",
        JAX_DEFAULT_PRNG_IMPL="rbg",
        JAX_THREEFRY_PARTITIONABLE="0",
        JAX_ENABLE_X64="1",
        JAX_DISABLE_JIT="1",
        JAX_TRANSFER_GUARD="disallow",
        JAX_DEBUG_INFS="1",
        JAX_DEBUG_KEY_REUSE="1",
    )
    assert status == 0, output
    count = len(golden.ROWS)
    assert rows["numpy", "cpu", DIGESTS] == f"ok: {2 * count} of {2 * count} digests match"
    assert rows["torch", "cpu", DIGESTS] == rows["numpy", "cpu", DIGESTS]
    assert rows["jax", "cpu", DIGESTS] == f"ok: {count} of {count} digests match"
    assert rows["torch", "cpu", "recorded model"].startswith("ok")
    assert rows["jax", "cpu", "accelerated model"].startswith("ok")
    for library, own in {"numpy": "numpy.random", "torch": "torch.nn", "jax": "jax.random"}.items():
        for contender in ("zeroing", "shardinit philox", "shardinit threefry", own):
            assert re.search(rf"\| {library} +\| cpu +\| {contender}.*\| \d", output)


@pytest.mark.skipif(_info.has_gpu_driver(), reason="this machine has an NVIDIA driver")
@pytest.mark.parametrize("has_kernels", [True, False], ids=["this build", "a build for CPUs"])
def test_a_machine_without_a_gpu_is_said_to_have_none(has_kernels, monkeypatch, capsys):
    if not has_kernels:
        monkeypatch.setattr(_core, "cuda_is_built", lambda: False)
    assert _command.main(["check", "--only", "numpy", *UNTIMED]) == 0
    output = capsys.readouterr().out
    assert "- GPUs: 0; there is no GPU" in output and "insufficient" not in output


def test_wrong_digests_fail_each_check_that_uses_them(tmp_path):
    folder = copy_package(tmp_path) / "_check"
    row = golden.ROWS[-5]
    for file, digest in {
        "golden.txt": row.near,
        "with_jax.py": with_jax.MODEL_DIGEST,
        "with_torch.py": next(iter(with_torch.MODEL_DIGESTS.values())),
    }.items():
        (folder / file).write_text((folder / file).read_text().replace(digest, "0" * 16))
    status, output, rows = run_check(*UNTIMED, PYTHONPATH=str(tmp_path))
    assert status == 1
    assert output.splitlines()[-1].startswith("FAILED")
    for library in ("numpy", "torch", "jax"):
        assert rows[library, "cpu", DIGESTS].startswith("FAILED: 1 of")
        assert rows[library, "cpu", DIGESTS].endswith(f"{row} gave {row.near}, not {'0' * 16}")
    assert rows["torch", "cpu", "recorded model"].startswith("FAILED: 1 of 2")
    assert rows["jax", "cpu", "accelerated model"].startswith("FAILED: 1 of 1")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise OSError('no libcudart')", "OSError: no libcudart"),
        ("import os; os.abort()", "the process crashed"),
    ],
)
def test_a_broken_library_fails_and_spares_the_others(tmp_path, source, words):
    (tmp_path / "torch.py").write_text(source)
    status, _, rows = run_check("--only", "torch", "NumPy", *UNTIMED, PYTHONPATH=str(tmp_path))
    assert status == 1
    assert rows["torch", "", "start"].startswith(f"FAILED: {words}")
    assert rows["numpy", "cpu", DIGESTS].startswith("ok")


def test_an_error_while_timing_fails_only_if_it_is_ours():
    def fail():
        raise RuntimeError("illegal address")

    def verdicts(failing):
        library = with_numpy.Checker()
        contenders = library.contenders("cpu", 8) | {failing: fail}
        library.contenders = lambda device, elements: contenders
        found = worker._time("numpy", library, "cpu", 8)
        return [each.verdict for each in found if isinstance(each, worker.Result)]

    assert verdicts(("shardinit philox", "normal")) == ["FAILED"]
    assert verdicts(("numpy.random", "normal")) == verdicts(("zeroing", "zero")) == ["skipped"]


def test_one_jax_program_serves_several_devices():
    with jax.enable_x64():
        made = with_jax._run_on_each(tuple(jax.devices("cpu")[:2]), with_jax._draw_golden_rows)
    digests = [
        [golden.digest(np.frombuffer(data, "u1")) for data in each] for each in made.values()
    ]
    assert digests == [[row.near for row in golden.ROWS]] * 2


def test_a_library_that_hangs_fails(tmp_path, monkeypatch, capsys):
    (tmp_path / "cupy.py").write_text("import time; time.sleep(400)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_command.run, "SECONDS_FOR_A_STEP", 1)
    assert _command.main(["check", "--only", "cupy"]) == 1
    assert "did not finish in 1 seconds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "tensorflow"], "invalid choice"),
        (["--only", "cupy"], "which this Python does not have"),
        (["--timed-elements", "-1"], "not a whole number"),
        (["--json", "/no/such/folder/report.json"], "No such file"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(arguments, words, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(SystemExit, match="2"):
        _command.main(["check", *arguments])
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="this JAX has other normals")
def test_the_accelerated_models_digest_is_that_of_plain_jax():
    key = jax.random.wrap_key_data(np.array(golden.KEY.words, np.uint32))
    data = b"".join(np.asarray(each).tobytes() for each in with_jax.init_model(key))
    assert golden.digest(np.frombuffer(data, np.uint8)) == with_jax.MODEL_DIGEST
