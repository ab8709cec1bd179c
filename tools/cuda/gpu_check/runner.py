"""Runs steps against a deadline, and keeps whatever they found, however they end."""

import contextlib
import os
import re
import signal
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ARCHIVE = "gpu-check.tar.gz"


class SkippedError(Exception):
    """Why a step cannot run here."""


def _end(child: subprocess.Popen[bytes]) -> None:
    """Asks first, so that Ninja ends its compilers, which are in groups of their own."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, request)
            child.wait(2)


@dataclass
class Shell:
    """Runs one step's commands. They write straight to its log, so a kill loses nothing."""

    log: Path
    deadline: float

    def seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("no time was left")
        return left

    def run(self, *command: object) -> str:
        """Returns the output. On a timeout it ends the command's children too."""
        seconds = self.seconds_left()
        with self.log.open("a") as log:
            start = log.tell()
            child = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, start_new_session=True
            )
        try:
            status = child.wait(seconds)
            problem = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"ran past {seconds:.0f} s"
        finally:
            _end(child)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if problem:
            last_line = output.strip().rpartition("\n")[2]
            raise RuntimeError(f"{problem}, after: {last_line[:120]}")
        return output


class Step(NamedTuple):
    name: str
    seconds: float
    """Its own limit, which keeps it from using up the time of those after it."""
    action: Callable[[Shell], str]
    """Returns a summary, or raises."""


class Row(NamedTuple):
    name: str
    verdict: str
    detail: str


class Runner:
    """Writes a log for each step into `folder`, and after each, `table.txt` and an archive of
    them all."""

    def __init__(self, folder: Path, seconds: float, more_rows: Callable[[], list[Row]]) -> None:
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.more_rows = more_rows

    def run(self, steps: Iterable[Step]) -> bool:
        """Whether no step failed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        rows, table = [], ""
        for step in steps:
            rows.append(self.attempt(step))
            lines = (f"{a:55} {b:9}{c}\n" for a, b, c in [*rows, *self.more_rows()])
            table = "".join(lines)
            (self.folder / "table.txt").write_text(table)
            self.pack([self.folder / "table.txt", *(self.log_of(row.name) for row in rows)])
        print(f"\n{table}\nThis table and the logs are in {self.folder}, and in {ARCHIVE} there.")
        return all(row.verdict != "FAILED" for row in rows)

    def log_of(self, name: str) -> Path:
        return self.folder / (re.sub(r"\W+", "_", name) + ".log")

    def pack(self, files: Iterable[Path]) -> None:
        with tarfile.open(self.folder / ARCHIVE, "w:gz") as archive:
            for file in files:
                archive.add(file, f"gpu-check/{file.name}")

    def attempt(self, step: Step) -> Row:
        print(f"== {step.name}", flush=True)
        log = self.log_of(step.name)
        log.write_text("")
        start = time.monotonic()
        try:
            shell = Shell(log, min(start + step.seconds, self.deadline))
            verdict, detail = "ok", step.action(shell)
        except SkippedError as reason:
            verdict, detail = "skipped", str(reason)
        except Exception as error:  # One step's failure must not hide the others.
            verdict, detail = "FAILED", str(error)
            print(log.read_text(errors="replace")[-3000:])
        print(f"{verdict}: {detail}", flush=True)
        return Row(step.name, verdict, f"{time.monotonic() - start:4.0f} s  {detail}")
