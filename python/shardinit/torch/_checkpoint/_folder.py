"""Puts a checkpoint in a folder, so that nothing there is lost and no loader sees a part of it.

Files of weights are written in a hidden folder that is named after the checkpoint's fingerprint,
under names that no loader looks for. Only when all are on the disk do they move up, the index last.
The old checkpoint is removed just before, and only if the folder is still as it was at the start.
"""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardinit import _rules
from shardinit.torch._checkpoint import _replaced
from shardinit.torch._checkpoint._files import Checkpoint, describe_size
from shardinit.torch._checkpoint._safetensors import WeightsFile

_STAGING = ".shardinit-unfinished-"

# A loader would take these for the checkpoint, or for a part of it.
_RIVALS = (
    "*.safetensors.index*.json",
    "*pytorch_model*.index*.json",
    "*.safetensors",
    "*pytorch_model*.bin",
)
# These too show that a folder is in use.
_OTHER_WEIGHTS = ("bin", "pt", "pth", "ckpt", "distcp", "gguf", "h5", "msgpack", "onnx", "npz")

# For the file system's own records.
_SPARE_BYTES = 2**20

_HOW_TO_OVERWRITE = "pass --overwrite to the command, or overwrite=True to save_checkpoint"


class Version(NamedTuple):
    """Tells a file from one that has taken its place, or from itself after an edit."""

    inode: int
    size: int
    modified: int


class Folder:
    """Rank 0 claims it and commits. In between, each rank checks and writes its own files."""

    def __init__(self, path: Path, checkpoint: Checkpoint, overwrite: bool) -> None:
        self.path, self._checkpoint, self._overwrite = path, checkpoint, overwrite
        self._staging = path / f"{_STAGING}{checkpoint.fingerprint}"
        self._small = checkpoint.small_files | checkpoint.index_files
        self._names = [*self._small, *(file.name for file in checkpoint.weights)]
        self._as_claimed: dict[Path, Version] = {}

    def survey(self) -> None:
        """Raises if the checkpoint cannot be put here. It changes nothing."""
        nearest = next(filter(os.path.lexists, (self.path, *self.path.absolute().parents)))
        self._refuse_obstacles(nearest)
        ours = self._ours()
        self._refuse_others(ours)
        needed = sum(len(data) for name, data in self._small.items() if name not in ours)
        needed += sum(file.nbytes for file in self._checkpoint.weights if not self._copy_of(file))
        free = shutil.disk_usage(nearest).free + sum(map(_freed_by, self._stale()))
        if needed and needed + _SPARE_BYTES > free:
            old = " beside the old one, which stays until the new one is complete"
            raise OSError(
                errno.ENOSPC,
                f"the checkpoint needs {describe_size(needed + _SPARE_BYTES)} in {self.path}"
                f"{old if self._old() else ''}, and its disk has room for {describe_size(free)}: "
                "free some, or choose another folder",
            )

    def _refuse_obstacles(self, nearest: Path) -> None:
        if not nearest.is_dir():
            what = "a file" if nearest.exists() else "a broken link"
            raise NotADirectoryError(f"{nearest} is {what}, and a checkpoint needs a folder")
        if not os.access(nearest, os.W_OK | os.X_OK | (os.R_OK if nearest == self.path else 0)):
            raise PermissionError(f"{nearest} cannot be written to: choose another folder")
        longest = os.pathconf(nearest, "PC_NAME_MAX")
        if any(len(os.fsencode(part)) > longest for part in self.path.parts):
            raise OSError(f"{self.path} has a name of over {longest} bytes: choose a shorter one")
        for path in (self.path / name for name in self._names):
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, where a file must go: move it")
            is_inner = path.parent != self.path
            if is_inner and (path.parent.is_symlink() or path.parent.is_file()):
                raise NotADirectoryError(f"{path.parent} is where a folder must go: move it")

    def _ours(self) -> set[str]:
        """The files that an earlier run of this checkpoint has put in place, and that stay."""
        if self._overwrite:
            return set()
        ours = {file.name for file in self._checkpoint.weights if file.is_at(self.path / file.name)}
        return ours | {name for name, data in self._small.items() if _holds(self.path / name, data)}

    def _old(self) -> list[Path]:
        return _replaced.files_in(self.path, self._names) if self._overwrite else []

    def lost_names(self) -> list[str]:
        """The files that a commit would remove or replace."""
        paths = self._versions() if self._overwrite else ()
        return sorted(str(path.relative_to(self.path)) for path in paths)

    def _stale(self) -> list[Path]:
        others = [path for path in self.path.glob(f"{_STAGING}*") if path != self._staging]
        return [*others, *self._staging.glob("*.partial")]

    def _refuse_others(self, ours: set[str]) -> None:
        has_our_weights = any(file.name in ours for file in self._checkpoint.weights)
        if not self._overwrite:
            self._refuse_rivals(ours, has_our_weights)
        if has_our_weights:  # What the user has added to this checkpoint is meant for it.
            return
        old = self._old()
        if strays := [p for p in _replaced.strays_in(self.path, self._names) if p not in old]:
            raise FileExistsError(
                f"{self.path} holds {_rules.listed([path.name for path in strays], 3)}, which a "
                "loader would take for a part of the new checkpoint: move that away, or choose "
                "another folder"
            )

    def _refuse_rivals(self, ours: set[str], has_our_weights: bool) -> None:
        is_begun = has_our_weights or self._staging.exists()
        patterns = [*_RIVALS, *(f"*.{suffix}" for suffix in _OTHER_WEIGHTS if not is_begun)]
        found = (path for pattern in patterns for path in sorted(self.path.glob(pattern)))
        weights = [path.name for path in dict.fromkeys(found) if not path.is_dir()]
        weights = [name for name in weights if name not in ours]
        files = [name for name in self._small if os.path.lexists(self.path / name)]
        files = [name for name in files if name not in ours]
        if weights or files:
            what = "other weights" if weights else "files that would be replaced"
            raise FileExistsError(
                f"{self.path} holds {what}, {_rules.listed(weights or files, 3)}: choose another "
                f"folder, or {_HOW_TO_OVERWRITE}"
            )

    def _versions(self) -> dict[Path, Version]:
        """Of each file that a commit would remove or replace."""
        paths = filter(os.path.lexists, [*self._old(), *(self.path / n for n in self._names)])
        statuses = {path: path.lstat() for path in paths}
        return {
            path: Version(status.st_ino, status.st_size, status.st_mtime_ns)
            for path, status in statuses.items()
        }

    def _finished(self, file: WeightsFile) -> Path:
        return self._staging / f"{Path(file.name).stem}.finished"

    def _copy_of(self, file: WeightsFile) -> Path | None:
        """Where an earlier run has left a file with this one's header and length."""
        places = [] if self._overwrite else [self.path / file.name]
        return next(filter(file.is_at, [*places, self._finished(file)]), None)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out, and clears away their unfinished work."""
        if not os.path.isdir(self.path):
            self.survey()  # A refusal must leave no empty folder.
            self.path.mkdir(parents=True, exist_ok=True)
        with _opened(self.path) as descriptor:
            _lock(descriptor, self.path)
            self.survey()
            self._as_claimed = self._versions()
            for path in self._stale():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            self._staging.mkdir(exist_ok=True)
            os.fsync(descriptor)
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # It stays if it has finished files.
                    self._staging.rmdir()

    def is_written(self, file: WeightsFile) -> bool:
        """Whether an earlier run has left every byte of it. A damaged hidden copy is deleted."""
        if (path := self._copy_of(file)) is None:
            return False
        if file.is_intact_at(path):
            return True
        if path != self._finished(file):
            raise FileExistsError(
                f"{path} has been damaged or edited since it was written: choose another folder, "
                f"or to repair it {_HOW_TO_OVERWRITE}"
            )
        path.unlink()
        return False

    def withdraw(self) -> None:
        """Hides the rest of a checkpoint that has lost a file."""
        self._refuse_changes()
        ours = self._ours()
        for name in ours & self._checkpoint.index_files.keys():
            (self.path / name).unlink()
        for file in self._checkpoint.weights:
            if file.name in ours:
                (self.path / file.name).replace(self._finished(file))

    def _refuse_changes(self) -> None:
        """A write may take hours, and what was saved here meanwhile was never meant to go."""
        versions = self._versions().items()
        if new := [path.name for path, now in versions if self._as_claimed.get(path) != now]:
            raise FileExistsError(
                f"{self.path} has got {_rules.listed(new, 3)} from another program during the "
                "write: move that away, and the same command will finish the checkpoint"
            )
        self._refuse_others(self._ours())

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
        checkpoint, ours = self._checkpoint, self._ours()
        staged = [file for file in checkpoint.weights if file.name not in ours]
        if lost := [file.name for file in staged if not file.is_at(self._finished(file))]:
            raise FileNotFoundError(
                f"{_rules.listed(lost, 3)} were written, but are not in {self._staging}: see that "
                "every rank has the same folder and nothing else changes it, and run this again"
            )
        # All that needs room on the disk is done before a loader can see anything.
        small = {
            name: self._stage(number, data)
            for number, (name, data) in enumerate(self._small.items())
            if name not in ours
        }
        self._refuse_obstacles(self.path)
        self._refuse_changes()
        for path in self._old():
            path.unlink()
            if path.parent != self.path and not any(path.parent.iterdir()):
                path.parent.rmdir()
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
