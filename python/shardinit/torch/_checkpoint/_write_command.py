"""What `shardinit write` does, once its arguments are read."""

import argparse
import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

import torch.distributed as dist

import shardinit
from shardinit import _model_plan
from shardinit.torch._checkpoint import _architectures, _contents, _files, _save, _source, _writers
from shardinit.torch._checkpoint._files import Checkpoint, describe_size
from shardinit.torch._checkpoint._folder import Folder
from shardinit.torch._checkpoint._settings import Setting
from shardinit.torch._fill._kernels import dtype_name
from shardinit.torch._model._job import Request


def run(options: argparse.Namespace) -> None:
    @functools.cache
    def describe() -> tuple[str, Checkpoint]:
        most_bytes, key = _files.parse_size(options.max_shard_size), shardinit.key(options.seed)
        source = _source.read_source(options.model, options.trust_remote_code)
        settings = [Setting(*pair) for pair in options.settings]
        model = _architectures.record(source, settings, options.dtype, options.trust_remote_code)
        request = Request(key, only_missing=True)
        contents = _contents.contents_of(model, request, not options.no_quantization)
        return type(model).__name__, _files.lay_out(contents, most_bytes, source.copied)

    if options.dry_run:
        if os.environ.get("RANK", "0") == "0":
            name, checkpoint = describe()
            print(_table(checkpoint))
            print(f"{name} would take {_summary(checkpoint)}.", flush=True)
            Folder(options.folder, checkpoint).survey(options.overwrite)
        return

    with _ranks_of_torchrun(), _writers.joined(True) as writers, warnings.catch_warnings():
        if writers.rank:
            warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
        kept = _save.write(lambda: describe()[1], options.folder, writers, options.overwrite, True)
    if writers.rank == 0:
        name, checkpoint = describe()
        earlier = f" An earlier run had written {kept} of those files." if kept else ""
        print(f"{options.folder} has {name}: {_summary(checkpoint)}.{earlier}")


@contextlib.contextmanager
def _ranks_of_torchrun() -> Iterator[None]:
    """A job's scheduler may set RANK for a command that only one rank runs, so that is no sign."""
    if not dist.is_available() or not dist.is_torchelastic_launched() or dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def _summary(checkpoint: Checkpoint) -> str:
    tensors = sum(len(file.tensors) for file in checkpoint.weights)
    files = len(checkpoint.weights)
    others = ", ".join([*sorted(checkpoint.small_files), *checkpoint.index_files])
    return (
        f"{describe_size(checkpoint.nbytes)}, with {tensors:,} tensors in {files} "
        f"{'file' if files == 1 else 'files'}, beside {others}"
    )


def _table(checkpoint: Checkpoint) -> str:
    """Equal layers share a line, as in a printed plan."""
    tensors = [
        shardinit.TensorPlan(name, shape, shape, dtype_name(dtype), dtype.itemsize, None)
        for file in checkpoint.weights
        for name, dtype, shape in file.tensors
    ]
    rows = [["name", "shape", "dtype", "bytes"]]
    for group in _model_plan.equal_layers(tensors):
        first, size = group[0], f"{group[0].nbytes * len(group):,}"
        rows.append([_model_plan.name_of_layers(group), str(first.global_shape), first.dtype, size])
    rows.append(["total", "", "", f"{sum(tensor.nbytes for tensor in tensors):,}"])
    return _model_plan.aligned(rows)
