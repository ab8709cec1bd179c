"""Writes a model's initial weights as a checkpoint, without ever holding them."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from torch.nn import Module

import shardinit
from shardinit import Algorithm, _rules
from shardinit._key import KeyLike
from shardinit._model_plan import progress_bar
from shardinit.torch._checkpoint import _contents, _files, _writers
from shardinit.torch._checkpoint._encodings import Unquantized
from shardinit.torch._checkpoint._files import Checkpoint
from shardinit.torch._checkpoint._folder import Folder
from shardinit.torch._checkpoint._writers import Writers
from shardinit.torch._compat import _modes
from shardinit.torch._compat._process import paused_collector
from shardinit.torch._model._job import Patterns, Request
from shardinit.torch._model._reinit import InitFn


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    holder = object()
    paused_collector.hold(holder)
    try:
        yield
    finally:
        paused_collector.release(holder)


def save_checkpoint(
    model: Module,
    key: KeyLike,
    folder: str | os.PathLike[str],
    rules: _rules.Rules | None = None,
    *,
    init_fn: InitFn | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    only_missing: bool | None = None,
    reset_parameters: bool = False,
    unkeyed: Patterns = (),
    algorithm: Algorithm = "philox",
    max_shard_size: int | str = "5GB",
    quantization: bool | None = None,
    overwrite: bool = False,
    collective: bool = True,
    progress: bool = False,
) -> Path:
    """Writes the weights that `materialize` gives a model as safetensors, piece by piece.

    A transformers or diffusers model gets the folder that `save_pretrained` would write, but with
    its makers' names and shapes where those differ. Any other gets its state dict. The model is
    left as it is. If the call is cut short, no loader sees a checkpoint, and the same call finishes
    it.

    It takes the arguments of `materialize`, without `device`, and these. As there, a tensor that
    has values keeps them, so a model that may have been trained needs `only_missing`.

    Args:
        model: The model, sharded or not.
        folder: Where to write. It is made if need be.
        max_shard_size: The most bytes of tensors in a file, as a number or a text such as "5GB". A
            larger tensor has a file of its own.
        quantization: By default, as the config's `quantization_config` says. True requires the
            config to have one. False ignores it, and leaves it out.
        overwrite: Whether to replace another checkpoint in the folder, once this one is complete.
        collective: Whether the ranks of `torch.distributed`, if it is initialized, share out the
            files. All must then make this call, with the same model and a folder that they share.
        progress: Whether to show a progress bar, which needs tqdm.

    Returns:
        The folder.

    Raises:
        FileExistsError: The folder has other weights, damaged ones, or files that would be
            replaced.
        OSError: The disk has too little room, or writing fails.
        ValueError: As for `materialize`; or the config's quantization cannot be written; or the
            ranks have different models, keys or options.
        TypeError: As for `materialize`; or safetensors cannot hold something in the state dict.
        RuntimeError: As for `materialize`; or another rank has failed.

    Examples:
        >>> import tempfile
        >>> from torch import nn
        >>> from shardinit.torch import deferred
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     os.listdir(save_checkpoint(deferred(nn.Linear, 4, 2), 42, folder))
        ['model.safetensors']
    """

    @without_collecting()
    def describe() -> Checkpoint:
        most_bytes, root = _files.parse_size(max_shard_size), shardinit.key(key)
        if not isinstance(quantization, bool | None):
            raise TypeError(
                f"quantization must be True, False or None, not {quantization!r}: to choose a "
                "format, give the model's config a quantization_config"
            )
        if progress and importlib.util.find_spec("tqdm") is None:
            raise ImportError("progress=True needs tqdm: pip install tqdm")
        options = rules, init_fn, prefix, aliases, only_missing, reset_parameters, unkeyed
        request = Request(root, *options, algorithm)
        contents = _contents.contents_of(model, request, quantization is not False, {})
        if quantization and all(isinstance(t.encoding, Unquantized) for t in contents.tensors):
            raise ValueError(
                "quantization=True, but the model has no config that names a format: give it a "
                "quantization_config, or leave the argument out"
            )
        return _files.lay_out(contents, most_bytes, {})

    path = Path(folder)
    with _writers.joined(collective) as writers:
        write(describe, path, writers, overwrite, progress)
    return path


def write(
    describe: Callable[[], Checkpoint],
    path: Path,
    writers: Writers,
    overwrite: bool,
    progress: bool,
) -> int:
    """Every rank describes the checkpoint for itself. Returns how many of its files were there."""
    described = functools.cache(describe)
    fingerprints = writers.gather(lambda: described().fingerprint)
    if others := [rank for rank, other in enumerate(fingerprints) if other != fingerprints[0]]:
        raise ValueError(
            f"rank {others[0]} has another model, key or option than rank 0: give every rank "
            "the whole model, or pass collective=False and a folder for each"
        )
    checkpoint = described()
    folder = Folder(path, checkpoint, overwrite)

    with contextlib.ExitStack() as stack:
        writers.from_first(lambda: stack.enter_context(folder.claimed()))
        writers.gather(folder.check_shared)

        def find_missing() -> list[str]:
            with _modes.without_modes():
                own = writers.share(checkpoint.weights)
                return [file.name for file in own if not folder.is_written(file)]

        missing = {name for names in writers.gather(find_missing) for name in names}
        if missing:
            writers.from_first(folder.withdraw)
        own = writers.share([file for file in checkpoint.weights if file.name in missing])

        def write_own() -> None:
            shows = progress and writers.rank == 0 and bool(own)
            total = sum(file.nbytes for file in own)
            with progress_bar(total, shows) as advance, _modes.without_modes():
                for file in own:
                    folder.write(file, advance)

        writers.gather(write_own)
        writers.from_first(folder.commit)
    return len(checkpoint.weights) - len(missing)
