"""gpu-check gets one try on a borrowed machine, so no failure may cost it what it has found."""

import importlib
import tarfile

import pytest

from processes import ROOT


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/cuda/gpu_check")
    return importlib.import_module("runner")


def shell_step(runner, name, script, seconds=400):
    return runner.Step(name, seconds, lambda shell: shell.run("sh", "-c", script).strip())


def test_a_step_that_hangs_or_fails_keeps_its_output_and_spares_the_rest(runner, tmp_path, capsys):
    steps = [
        shell_step(runner, "hangs", "echo got this far; sleep 400", seconds=2),
        shell_step(runner, "fails", "echo went wrong >&2; exit 3"),
        shell_step(runner, "works", "echo fine"),
    ]
    assert not runner.Runner(tmp_path, 400, list).run(steps)
    hangs, fails, works = (tmp_path / "table.txt").read_text().splitlines()
    assert "FAILED" in hangs and hangs.endswith("ran past 2 s, after: got this far")
    assert "FAILED" in fails and fails.endswith("exit status 3, after: went wrong")
    assert "ok" in works and works.endswith("fine")
    assert (tmp_path / "hangs.log").read_text() == "got this far\n"
    assert works in capsys.readouterr().out


def test_the_table_so_far_survives_an_interruption(runner, tmp_path):
    def interrupt(shell):
        raise KeyboardInterrupt

    steps = [shell_step(runner, "works", "echo fine"), runner.Step("stopped", 400, interrupt)]
    speeds = [runner.Row("a speed", "", "1.5")]
    with pytest.raises(KeyboardInterrupt):
        runner.Runner(tmp_path, 400, lambda: speeds).run(steps)
    works, speed = (tmp_path / "table.txt").read_text().splitlines()
    assert works.endswith("fine") and speed.endswith("1.5")


def test_the_archive_has_this_runs_results_and_nothing_else_of_the_folder(runner, tmp_path):
    (tmp_path / "older.log").write_text("from another run")
    runner.Runner(tmp_path, 400, list).run([shell_step(runner, "works", "echo fine")])
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert archive.getnames() == ["gpu-check/table.txt", "gpu-check/works.log"]
        assert archive.extractfile("gpu-check/works.log").read() == b"fine\n"


def test_a_step_past_the_deadline_fails_without_running(runner, tmp_path):
    assert not runner.Runner(tmp_path, 0, list).run([shell_step(runner, "late", "echo ran")])
    assert "no time was left" in (tmp_path / "table.txt").read_text()
    assert (tmp_path / "late.log").read_text() == ""
