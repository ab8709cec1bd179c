"""Puts a checkpoint in a folder, so that nothing there is lost and no loader sees a part of it.

Files of weights are written in a hidden folder that is named after the checkpoint's fingerprint,
under names that no loader looks for. Only when all are on the disk do they move up, the index last.
"""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardinit import _rules
from shardinit.torch._checkpoint._files import Checkpoint, describe_size
from shardinit.torch._checkpoint._safetensors import WeightsFile

_STAGING = ".shardinit-unfinished-"

# A loader would take these for the checkpoint, or for a part of it. The indexes are removed first.
_RIVALS = (
    "*.safetensors.index*.json",
    "*pytorch_model*.index*.json",
    "*.safetensors",
    "*pytorch_model*.bin",
)
# These too show that a folder is in use, but they are never removed.
_OTHER_WEIGHTS = ("bin", "pt", "pth", "ckpt", "distcp", "gguf", "h5", "msgpack", "onnx", "npz")

# For the file system's own records.
_SPARE_BYTES = 2**20


class Work(NamedTuple):
    """What it takes to turn the folder into the checkpoint."""

    missing: list[WeightsFile]
    removed_first: list[Path]
    removed_last: list[Path]
    """An old checkpoint stays until the new one is written, unless its room is needed."""


class Folder:
    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path, self._checkpoint = path, checkpoint
        self._staging = path / f"{_STAGING}{checkpoint.fingerprint}"
        self._replaced: list[Path] = []

    def survey(self, overwrite: bool) -> Work:
        """Raises if the folder has other weights or too little room. It changes nothing."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is a file, and a checkpoint needs a folder")
        checkpoint = self._checkpoint
        small = checkpoint.small_files | checkpoint.index_files
        for name in [*small, *(file.name for file in checkpoint.weights)]:
            if (self.path / name).is_dir():
                raise IsADirectoryError(f"{self.path / name} is a folder, where a file must go")

        ours: set[str] = set()
        if not overwrite:
            ours = {file.name for file in checkpoint.weights if file.is_at(self.path / file.name)}
            ours |= {name for name, data in small.items() if _holds(self.path / name, data)}
            self._refuse_others(ours, small)
        missing = [
            file
            for file in checkpoint.weights
            if file.name not in ours and not file.is_at(self._finished(file))
        ]
        old = [path for path in self._matching(_RIVALS) if path.name not in ours]
        stale = [path for path in self.path.glob(f"{_STAGING}*") if path != self._staging]
        stale += self._staging.glob("*.partial")

        needed = sum(file.nbytes for file in missing)
        needed += sum(len(data) for name, data in small.items() if name not in ours)
        free = shutil.disk_usage(nearest).free + sum(map(_freed_by, stale))
        if not needed or needed + _SPARE_BYTES <= free:
            return Work(missing, stale, old)
        free += sum(map(_freed_by, old))
        if needed + _SPARE_BYTES > free:
            raise OSError(
                errno.ENOSPC,
                f"the checkpoint needs {describe_size(needed + _SPARE_BYTES)} in {self.path}, and "
                f"its disk has room for {describe_size(free)}: free some, or choose another folder",
            )
        return Work(missing, old + stale, [])

    def _refuse_others(self, ours: set[str], small: Iterable[str]) -> None:
        has_our_weights = any(file.name in ours for file in self._checkpoint.weights)
        is_begun = has_our_weights or self._staging.exists()
        patterns = [*_RIVALS, *(f"*.{suffix}" for suffix in _OTHER_WEIGHTS if not is_begun)]
        weights = [path.name for path in self._matching(patterns) if path.name not in ours]
        files = [name for name in small if name not in ours and os.path.lexists(self.path / name)]
        if weights or files:
            what = "other weights" if weights else "files that would be replaced"
            raise FileExistsError(
                f"{self.path} holds {what}, {_rules.listed(weights or files, 3)}: choose another "
                "folder, or pass --overwrite to the command, or overwrite=True to save_checkpoint"
            )

    def _matching(self, patterns: Iterable[str]) -> list[Path]:
        found = (path for pattern in patterns for path in sorted(self.path.glob(pattern)))
        return [path for path in dict.fromkeys(found) if not path.is_dir()]

    def _finished(self, file: WeightsFile) -> Path:
        return self._staging / f"{Path(file.name).stem}.finished"

    @contextlib.contextmanager
    def claimed(self, overwrite: bool) -> Iterator[list[WeightsFile]]:
        """Keeps other runs out, clears the way, and gives the files that are still to write."""
        if not self.path.is_dir():
            self.survey(overwrite)  # A refusal must leave no empty folder.
            self.path.mkdir(parents=True, exist_ok=True)
        with _opened(self.path) as descriptor:
            _lock(descriptor, self.path)
            work = self.survey(overwrite)
            self._replaced = work.removed_last
            for path in work.removed_first:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            self._staging.mkdir(exist_ok=True)
            if work.missing and not overwrite:
                self._withdraw()
            os.fsync(descriptor)
            yield work.missing

    def _withdraw(self) -> None:
        """Hides the rest of a checkpoint that has lost a file."""
        for name in self._checkpoint.index_files:
            (self.path / name).unlink(missing_ok=True)
        for file in self._checkpoint.weights:
            if (self.path / file.name).exists():
                (self.path / file.name).replace(self._finished(file))

    def check_shared(self) -> None:
        if not self._staging.is_dir():
            raise FileNotFoundError(
                f"{self.path} is not the folder that rank 0 writes to: give every rank the same "
                "folder, on a file system that they share"
            )

    def write(self, file: WeightsFile, advance: Callable[[int], object]) -> None:
        partial = self._finished(file).with_suffix(".partial")
        try:
            file.write(partial, advance)
            partial.replace(self._finished(file))
        except OSError as error:
            error.add_note(
                f"while writing {self.path / file.name}. The files that are finished are kept, "
                "and the same command will write the rest"
            )
            raise
        finally:
            partial.unlink(missing_ok=True)

    def commit(self) -> None:
        checkpoint = self._checkpoint
        staged = [
            file
            for file in checkpoint.weights
            if self._replaced or not file.is_at(self.path / file.name)
        ]
        if lost := [file.name for file in staged if not file.is_at(self._finished(file))]:
            raise FileNotFoundError(
                f"{_rules.listed(lost, 3)} were written, but are not in {self._staging}: see that "
                "every rank has the same folder and nothing else changes it, and run this again"
            )
        # All that needs room on the disk is done before a loader can see anything.
        small = {
            name: self._stage(number, data)
            for number, (name, data) in enumerate(
                (checkpoint.small_files | checkpoint.index_files).items()
            )
            if self.path / name in self._replaced or not _holds(self.path / name, data)
        }
        for path in self._replaced:
            path.unlink(missing_ok=True)
        configs = {name: path for name, path in small.items() if name not in checkpoint.index_files}
        index = {name: path for name, path in small.items() if name in checkpoint.index_files}
        for moves in (configs, {file.name: self._finished(file) for file in staged}, index):
            for name, source in moves.items():
                (self.path / name).parent.mkdir(exist_ok=True)
                source.replace(self.path / name)
            with _opened(self.path) as descriptor:
                os.fsync(descriptor)
        shutil.rmtree(self._staging)

    def _stage(self, number: int, data: bytes) -> Path:
        path = self._staging / f"{number}.partial"
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return path


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


def _freed_by(path: Path) -> int:
    """A link frees nothing."""
    if path.is_symlink():
        return 0
    if path.is_dir():
        return sum(map(_freed_by, path.iterdir()))
    status = path.stat()
    return status.st_blocks * 512 if status.st_nlink == 1 else 0


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: Path) -> None:
    """Until the descriptor is closed, or the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logging.getLogger("shardinit").warning("Waiting for another process that writes %s", path)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        # Some cluster file systems are mounted without locks.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
