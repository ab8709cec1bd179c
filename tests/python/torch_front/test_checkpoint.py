"""`save_checkpoint` writes what `save_pretrained` would, and loses or half-writes nothing."""

import errno
import fcntl
import json
import os
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.torch as st
from checkpoint_models import LLAMA, QWEN_MOE, SIZES, read_files, read_tensors, recorded
from fake_ranks import fake_mesh
from processes import peak_growth, run_ranks
from shardinit.torch._checkpoint import _disk, _values
from torch_models import GPT, Eccentric
from torch_oracle import same_bits
from wrappers import Quantized, wrap_linears
from zoo.checkpoints import difference, loading_fault

LIBRARY_MODELS = {
    "tied": lambda: recorded(LLAMA | {"tie_word_embeddings": True}),
    "experts apart": lambda: recorded(QWEN_MOE),
    "experts renamed": lambda: recorded(SIZES | {"model_type": "mixtral", "num_local_experts": 2}),
    "diffusers": lambda: st.deferred(diffusers.AutoencoderKL, block_out_channels=(32,)),
}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(_values, "PIECE_BYTES", 2000)


def layers(count=4):
    return st.deferred(lambda: nn.Sequential(*[nn.Linear(16, 16) for _ in range(count)]))


def save(folder, model=None, key=1, **options):
    """Four files, unless the options say otherwise."""
    return st.save_checkpoint(model or layers(), key, folder, **{"max_shard_size": 1100} | options)


def damage(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))


def visible_weights(folder):
    return sorted(each.name for each in folder.rglob("*.safetensors*"))


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_the_folder_is_that_of_save_pretrained(name, tmp_path, small_pieces):
    model = LIBRARY_MODELS[name]()
    config = repr(model.config)
    ours = st.save_checkpoint(model, 3, tmp_path / "ours", max_shard_size="60KB")
    assert repr(model.config) == config
    st.materialize(model, 3).save_pretrained(tmp_path / "theirs", max_shard_size="60KB")
    assert difference(ours, tmp_path / "theirs") is None
    assert loading_fault(type(model), ours) is None
    indexes = [json.loads(each.read_text()) for each in tmp_path.glob("*/*.index.json")]
    assert len(indexes) == 2 and indexes[0]["metadata"] == indexes[1]["metadata"]


@pytest.mark.parametrize("build", [GPT, Eccentric])
def test_another_model_is_saved_as_its_state_dict(build, tmp_path, monkeypatch):
    monkeypatch.setattr(_values, "PIECE_BYTES", 400)
    saved = read_tensors(st.save_checkpoint(st.deferred(build), 3, tmp_path))
    wanted = st.materialize(st.deferred(build), 3).state_dict()
    assert saved.keys() == wanted.keys()
    assert all(same_bits(saved[name], wanted[name]) for name in wanted)


def test_sharding_and_wrappers_change_no_tensor(tmp_path):
    model = recorded(QWEN_MOE)
    st.save_checkpoint(model, 3, tmp_path / "plain")
    with fake_mesh(1, 2) as mesh:
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        fully_shard(model, mesh=mesh)
        st.save_checkpoint(model, 3, tmp_path / "sharded", collective=False)
    assert difference(tmp_path / "sharded", tmp_path / "plain") is None


@pytest.mark.parametrize("is_refused", [False, True])
def test_large_tensors_are_right_on_and_off_pages_with_or_without_direct_writes(
    is_refused, tmp_path, monkeypatch
):
    def checking(descriptor, data, position, write=os.pwrite):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            address = np.frombuffer(data, np.uint8).ctypes.data
            assert (address | position | len(data)) % 4096 == 0
            if is_refused:
                raise OSError(errno.EINVAL, "as on a file system without them")
        return write(descriptor, data, position)

    monkeypatch.setattr(os, "pwrite", checking)
    sizes = [(256, 256), (1001, 301), (2048, 1100), (1003, 2111)]
    model = st.deferred(lambda: nn.Sequential(*(nn.Linear(*size) for size in sizes)))
    saved = read_tensors(st.save_checkpoint(model, 1, tmp_path))
    wanted = st.materialize(model, 1).state_dict()
    assert saved.keys() == wanted.keys()
    assert all(torch.equal(saved[name], wanted[name]) for name in wanted)


def test_an_error_of_an_early_flush_is_not_lost(tmp_path, monkeypatch):
    """The system reports it only once, so the final sync would succeed."""

    def failing(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(_disk, "_FLUSHED_BYTES", 1)
    monkeypatch.setattr(os, "fdatasync", failing)
    with pytest.raises(OSError, match="Input/output error"):
        save(tmp_path)
    assert not visible_weights(tmp_path)


def test_a_write_that_outlives_two_interrupts_reaches_no_other_file(tmp_path, monkeypatch):
    has_begun, may_go_on, unawaited = threading.Event(), threading.Event(), []

    def slow(descriptor, data, position, write=os.pwrite):
        has_begun.set()
        may_go_on.wait()
        return write(descriptor, data, position)

    def pieces():
        yield [(0, memoryview(b"weights"))]
        has_begun.wait()
        raise KeyboardInterrupt

    def interrupted_wait(executor, *_):
        unawaited.append(executor)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "pwrite", slow)
    monkeypatch.setattr(ThreadPoolExecutor, "__exit__", interrupted_wait)
    with pytest.raises(KeyboardInterrupt):
        _disk.write_file(tmp_path / "model", 7, pieces(), print)
    with open(tmp_path / "notes", "wb"):
        may_go_on.set()
        for executor in unawaited:
            executor.shutdown()
    assert (tmp_path / "notes").read_bytes() == b""


@pytest.mark.parametrize("quantization", [True, "fp8", {"quant_method": "fp8"}])
def test_asking_for_a_quantization_never_gives_plain_weights(quantization, tmp_path):
    with pytest.raises((TypeError, ValueError), match="quantization_config"):
        st.save_checkpoint(recorded(LLAMA), 0, tmp_path / "out", quantization=quantization)
    assert not (tmp_path / "out").exists()


def test_a_quantization_beside_the_models_config_is_not_passed_over(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    model = st.deferred(transformers.AutoModelForCausalLM.from_config, config)
    with pytest.raises(ValueError, match=r"hf_quant_config\.json declares a quantization"):
        st.save_checkpoint(model, 0, tmp_path / "out")
    assert read_tensors(st.save_checkpoint(model, 0, tmp_path / "out", quantization=False))


def test_a_tie_that_the_config_lacks_is_refused(tmp_path):
    model = recorded(LLAMA | {"tie_word_embeddings": False})
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(ValueError, match="is tied to another tensor, and the config does not say"):
        st.save_checkpoint(model, 0, tmp_path)


def test_memory_does_not_follow_the_largest_tensor(tmp_path):
    save(tmp_path / "warm")
    model = st.deferred(nn.Embedding, 2**14, 2**12)  # 256 MiB
    assert peak_growth(lambda: save(tmp_path / "large", model)) < 2**27
    shutil.rmtree(tmp_path / "large")


def test_what_safetensors_cannot_hold_is_refused_before_any_writing(tmp_path):
    model = nn.Module()
    model.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
    with pytest.raises(TypeError, match="'phase' is complex128"):
        save(tmp_path / "out", model, only_missing=True)
    with pytest.raises(ValueError, match="such as '5GB' or '512MiB', not '5 gigs'"):
        save(tmp_path / "out", max_shard_size="5 gigs")
    assert not list(tmp_path.iterdir())


def test_a_tensor_whose_saved_values_are_not_known_is_refused_by_name(tmp_path):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = [torch.ones(3)]

        def get_extra_state(self):
            return self.scales[0]

    with pytest.raises(ValueError, match="'_extra_state' comes from one that a module keeps in a"):
        st.save_checkpoint(st.deferred(Listed), 1, tmp_path, {"scales.0": si.Normal()})
    with pytest.raises(TypeError, match=r"'0\.weight' is a Quantized"):
        save(tmp_path, wrap_linears(layers(), Quantized.of))
    part = nn.Linear(2, 2)
    part.weight.is_gtp_weight_remat = True
    with pytest.raises(ValueError, match=r"'weight' has values of its own, of which this rank"):
        save(tmp_path, part, only_missing=True)


def test_overwrite_keeps_the_old_weights_until_the_new_are_written(tmp_path, monkeypatch):
    before = read_files(save(tmp_path))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
        fill_the_disk_after(0, patch)
        save(tmp_path, key=2, overwrite=True)
    assert read_files(tmp_path) == before
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=2**20))
    with pytest.raises(OSError, match="beside the old one"):
        save(tmp_path, key=2, overwrite=True)
    assert read_files(tmp_path) == before


def test_a_damaged_file_is_an_error_until_overwrite_repairs_it(tmp_path):
    before = read_files(save(tmp_path))
    damage(tmp_path / "model-00002-of-00004.safetensors")
    damaged = read_files(tmp_path)
    with pytest.raises(FileExistsError, match=r"00002-of-00004\.safetensors has been damaged"):
        save(tmp_path)
    assert read_files(tmp_path) == damaged and len(os.listdir(tmp_path)) == 5
    assert read_files(save(tmp_path, overwrite=True)) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_damaged_unfinished_work_is_written_again(overwrite, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
        fill_the_disk_after(2, patch)
        save(tmp_path / "out")
    damage(min(tmp_path.glob("out/.*/*")))
    wanted = read_files(save(tmp_path / "whole"))
    assert read_files(save(tmp_path / "out", overwrite=overwrite)) == wanted


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00004.safetensors"])
def test_a_model_that_is_saved_during_the_write_is_kept(name, overwrite, tmp_path):
    if overwrite:
        save(tmp_path, key=9)
    pwrite = os.pwrite

    def write(*arguments):
        (tmp_path / name).write_text("trained")
        return pwrite(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(FileExistsError, match=name):
        patch.setattr(os, "pwrite", write)
        save(tmp_path, overwrite=overwrite)
    assert (tmp_path / name).read_text() == "trained"
    (tmp_path / name).unlink()
    assert read_files(save(tmp_path, overwrite=overwrite)) == read_files(save(tmp_path / "new"))


def test_overwrite_removes_what_an_index_names_but_only_in_the_folder(tmp_path):
    folder, names = tmp_path / "out", ["model.safetensors-1-of-1.safetensors", "../mine.bin"]
    folder.mkdir()
    for name in names:
        (folder / name).write_text("trained")
    index = {"weight_map": dict(zip("ab", names, strict=True))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save(folder, max_shard_size="1GB", overwrite=True)
    assert read_files(tmp_path).keys() == {"mine.bin", "out/model.safetensors"}


def edited(edit):
    model = layers()
    with torch.no_grad():
        edit(model[2].weight)
    return {"model": model}


@pytest.mark.parametrize(
    "other",
    [
        lambda: {"key": 2},
        lambda: {"algorithm": "threefry"},
        lambda: {"max_shard_size": "1GB"},
        lambda: {"rules": {"1.bias": si.Constant(0)}},
        lambda: {"aliases": {"1.bias": "0.bias"}},
        lambda: edited(lambda weight: weight[5, 5].mul_(3)),
        lambda: edited(lambda weight: weight[5, 6].mul_(2)),
    ],
)
def test_other_weights_are_replaced_only_with_overwrite(other, tmp_path):
    folder = save(tmp_path / "out", **edited(lambda weight: weight[5, 5].mul_(2)))
    (folder / "notes.txt").write_text("mine")
    before = read_files(folder)
    options = edited(lambda weight: weight[5, 5].mul_(2)) | other()
    with pytest.raises(FileExistsError, match=r"holds other weights.*overwrite=True"):
        save(folder, **options)
    assert read_files(folder) == before
    save(folder, overwrite=True, **options)
    assert read_files(folder) == read_files(save(tmp_path / "new", **options)) | {
        "notes.txt": b"mine"
    }


def test_real_values_in_a_recording_tell_checkpoints_apart(tmp_path):
    save(tmp_path, **edited(lambda weight: weight.copy_(torch.eye(16))))
    save(tmp_path, **edited(lambda weight: weight.copy_(torch.eye(16))))
    with pytest.raises(FileExistsError):
        save(tmp_path, **edited(lambda weight: weight.copy_(2 * torch.eye(16))))


@pytest.mark.parametrize(
    ("name", "stays"),
    [
        ("pytorch_model.bin", False),
        ("model-00007-of-00009.safetensors", False),
        ("adapter_model.safetensors", True),
        ("best_pytorch_model.bin", True),
        ("last.ckpt", True),
    ],
)
def test_overwrite_removes_only_the_checkpoint_that_it_replaces(name, stays, tmp_path):
    (tmp_path / name).write_text("trained")
    with pytest.raises(FileExistsError, match=name):
        save(tmp_path)
    save(tmp_path, overwrite=True)
    assert (tmp_path / name).exists() == stays


def test_a_link_in_the_folder_is_replaced_and_never_written_through(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "out/config.json").symlink_to(tmp_path / "mine")
    with pytest.raises(FileExistsError, match=r"would be replaced, .config\.json"):
        st.save_checkpoint(recorded(LLAMA), 1, tmp_path / "out")
    st.save_checkpoint(recorded(LLAMA), 1, tmp_path / "out", overwrite=True)
    assert (tmp_path / "mine").read_text() == "mine"


def test_too_little_disk_is_an_error_before_anything_changes(tmp_path, monkeypatch):
    before = read_files(save(tmp_path / "old"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    for folder in ("old", "new/inner"):
        with pytest.raises(OSError, match=r"needs 1\.05 MB .* room for 1\.0\d MB"):
            save(tmp_path / folder, key=2, overwrite=True)
    assert os.listdir(tmp_path) == ["old"] and read_files(tmp_path / "old") == before


def fill_the_disk_after(files, monkeypatch):
    pwrite, begun = os.pwrite, []

    def write(descriptor, data, position):
        if position == 0:
            begun.append(descriptor)
        elif len(begun) > files:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data[:100], position)  # A write may be short.

    monkeypatch.setattr(os, "pwrite", write)


@pytest.mark.parametrize(("key", "kept"), [(1, 2), (2, 0)])
def test_a_full_disk_hides_all_and_the_next_run_keeps_its_own_files(key, kept, tmp_path):
    folder = tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
        fill_the_disk_after(2, patch)
        save(folder)
    assert not visible_weights(folder)
    for number, path in enumerate(folder.glob(".*/*")):
        os.link(path, tmp_path / str(number))
    assert read_files(save(folder, key=key)) == read_files(save(tmp_path / "whole", key=key))
    assert sum(each.stat().st_nlink == 2 for each in folder.iterdir()) == kept


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_point_leaves_no_mixture_and_the_same_call_finishes(overwrite, tmp_path):
    """A copy of the folder before each change to it is what a kill there would leave."""
    folder, model, states = tmp_path / "out", layers(2), []
    old = read_files(save(folder, model, key=9)) if overwrite else None
    one_at_a_time = threading.Lock()

    def copying(function):
        def call(*arguments, **options):
            with one_at_a_time:
                states.append(shutil.copytree(folder, tmp_path / str(len(states))))
                return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("pwrite", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        wanted = read_files(save(folder, model, overwrite=overwrite))
    assert len(states) > 10
    for state in states:
        if (state / "model.safetensors.index.json").exists():
            visible = {name: data for name, data in read_files(state).items() if name[0] != "."}
            assert visible in (old, wanted)
        assert read_files(save(state, model, overwrite=overwrite)) == wanted


def test_a_file_that_was_removed_is_written_again(tmp_path):
    wanted = read_files(save(tmp_path))
    (tmp_path / "model-00002-of-00004.safetensors").unlink()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left"):
        fill_the_disk_after(0, patch)
        save(tmp_path)
    assert not visible_weights(tmp_path)
    assert read_files(save(tmp_path)) == wanted


def test_two_ranks_write_the_same_bytes_as_one_and_load_them(tmp_path):
    outputs = run_ranks(Path(__file__).with_name("checkpoint_rank.py"), 2, tmp_path)
    assert [each.split()[-1] for each in outputs] == ["checked"] * 2
    alone = st.save_checkpoint(st.deferred(GPT), 3, tmp_path / "alone", max_shard_size="10KB")
    assert read_files(tmp_path / "shared") == read_files(alone)
