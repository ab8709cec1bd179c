"""What `shardinit write` does, once its arguments are read."""

import argparse
import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

import shardinit
from shardinit import _model_plan, _rules
from shardinit.torch._checkpoint import (
    _architectures,
    _contents,
    _fields,
    _files,
    _rule_checks,
    _save,
    _source,
    _tokenizers,
    _writers,
    _written_configs,
)
from shardinit.torch._checkpoint._files import Checkpoint, describe_size
from shardinit.torch._checkpoint._folder import Folder
from shardinit.torch._checkpoint._schemes._declarations import FIELD
from shardinit.torch._checkpoint._settings import Setting
from shardinit.torch._checkpoint._source import CONFIG, GENERATION_CONFIG, Source
from shardinit.torch._fill._kernels import dtype_name
from shardinit.torch._model._job import Request


class Description(NamedTuple):
    model_name: str
    checkpoint: Checkpoint
    notes: list[str]
    """How it differs from its source."""


def run(options: argparse.Namespace) -> None:
    describe = functools.cache(lambda: _describe(options))
    if options.dry_run:
        if os.environ.get("RANK", "0") == "0":
            name, checkpoint, notes = describe()
            print(_table(checkpoint), *notes, sep="\n")
            print(f"{name} would take {_summary(checkpoint)}.", flush=True)
            Folder(options.folder, checkpoint, options.overwrite).survey()
        return

    with _ranks_of_torchrun(), _writers.joined(True) as writers, warnings.catch_warnings():
        if writers.rank:
            warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
        kept = _save.write(
            lambda: describe().checkpoint, options.folder, writers, options.overwrite, True
        )
    if writers.rank == 0:
        name, checkpoint, notes = describe()
        earlier = f" An earlier run had written {kept} of those files." if kept else ""
        print(*notes, f"{options.folder} has {name}: {_summary(checkpoint)}.{earlier}", sep="\n")


@_save.without_collecting()
def _describe(options: argparse.Namespace) -> Description:
    most_bytes, key = _files.parse_size(options.max_shard_size), shardinit.key(options.seed)
    trusts_code = options.trust_remote_code
    source, tokenizer = _source.read_source(options.model, trusts_code), None
    if options.tokenizer is not None:
        tokenizer = _source.read_tokenizer(options.tokenizer, trusts_code)
    _refuse_writing_over(source, tokenizer, options)

    settings = [Setting(*pair) for pair in options.settings]
    quantizes = not options.no_quantization
    if quantizes and source.declarations and source.path.name != CONFIG:
        raise ValueError(
            f"{min(source.declarations)} lies beside {source.path}, and may or may not be its "
            f"quantization: name the config {CONFIG} if it is, or else move it to another folder"
        )
    if quantizes:
        _refuse_setting_options_of_a_file(source, settings)
    built = _architectures.record(source, settings, options.dtype, trusts_code)
    copied, notes = _tokenizers.files_for(source, tokenizer, built.vocabulary, trusts_code)
    _rule_checks.refuse_unused(options.rules, built.model)
    request = Request(key, options.rules or None, only_missing=True)
    contents = _contents.contents_of(built.model, request, quantizes, source.declarations)
    _rule_checks.refuse_missed(options.rules, contents.tensors)

    config = _written_configs.config_for(built, contents.config_files[CONFIG])
    _written_configs.check_settings(built.settings, config, contents.config_files)
    files = contents.config_files | {CONFIG: _fields.as_json(config)}
    notes += _written_configs.describe(CONFIG, source.config, config)
    for name, declared in source.declarations.items():
        if name in files:
            notes += _written_configs.describe(name, declared, json.loads(files[name]))
        else:
            notes.append(f"{name} is left out.")
    if (generation := copied.get(GENERATION_CONFIG)) is not None:
        copied[GENERATION_CONFIG], more = _written_configs.generation_config_for(built, generation)
        notes += more
    checkpoint = _files.lay_out(contents._replace(config_files=files), most_bytes, copied)
    if lost := Folder(options.folder, checkpoint, options.overwrite).lost_names():
        notes.append(f"--overwrite removes or replaces {_rules.listed(lost, 20)}.")
    return Description(type(built.model).__name__, checkpoint, notes)


def _refuse_setting_options_of_a_file(source: Source, settings: list[Setting]) -> None:
    if source.declarations and not source.config.get(FIELD):
        for setting in settings:
            if setting.name.startswith(f"{FIELD}."):
                raise ValueError(
                    f"--set {setting.name} reaches only {CONFIG}, and this model's quantization is "
                    f"in {min(source.declarations)}: edit that file, in a copy of the folder"
                )


def _refuse_writing_over(
    source: Source, tokenizer: Source | None, options: argparse.Namespace
) -> None:
    """Without --overwrite, only a config.json is in the way: the others are never replaced."""
    paths = [source.path] if options.overwrite or source.path.name == CONFIG else []
    paths += [tokenizer.path] if tokenizer and options.overwrite else []
    folder = Path(os.path.realpath(options.folder))
    for path in paths:
        homes = (path.parent, path.resolve().parent)
        if os.path.isdir(folder) and any(map(folder.samefile, homes)):
            raise FileExistsError(
                f"{options.folder} is the folder that a source is read from, and the model there "
                "would be lost: choose another folder"
            )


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


@_save.without_collecting()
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
