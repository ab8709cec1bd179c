"""Writes checkpoints beside as many zeros and beside `save_pretrained`, and prints three tables.

python bench/checkpoint.py [--folder FOLDER] [--rounds N] [--only time|formats|memory]

It needs 23 GB in the folder, on the disk in question. For the times, which need 3 GB, a tmpfs
such as /dev/shm stands for a very fast disk.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import resident
import torch
import transformers
from torch_llama import SIZES, TINY, builder

import shardinit.torch as st

# gpt-oss saves its experts as one tensor, here of 453 x 2880 x 5760 elements.
ONE_LARGE_TENSOR = {"model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 453}
ONE_LARGE_TENSOR |= {"vocab_size": 1024}
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 32}
GPT_OSS |= {"vocab_size": 16384}
LLAMA = {"model_type": "llama", **SIZES}


def compressed(format: str, **weights: object) -> dict[str, Any]:
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MXFP4 = {"quant_method": "mxfp4"}
FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "FP8 in blocks": (LLAMA, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "FP8 by channel": (LLAMA, compressed("float-quantized", type="float", strategy="channel")),
    "FP8 by tensor": (LLAMA, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "NVFP4": (LLAMA, NVFP4),
    "int4 in groups": (LLAMA, compressed("pack-quantized", num_bits=4, group_size=32)),
    "MXFP4": (GPT_OSS, MXFP4),
}
TEN_TIMES = SIZES | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 51}
MODELS: dict[str, dict[str, Any]] = {
    "a tiny Llama": {"model_type": "llama", **TINY, "vocab_size": 256},
    "a Llama of 1.1B": LLAMA,
    "a Llama of 11B": {"model_type": "llama", **TEN_TIMES},
    "that in NVFP4": {"model_type": "llama", **TEN_TIMES, "quantization_config": NVFP4},
    "a 15 GB tensor of experts": ONE_LARGE_TENSOR,
    "that in MXFP4": ONE_LARGE_TENSOR | {"quantization_config": MXFP4},
}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def sync(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def ours(fields: Mapping[str, Any], folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**fields, dtype=torch.bfloat16)
    model = st.deferred(transformers.AutoModelForCausalLM.from_config, config)
    st.save_checkpoint(model, 0, folder)


def save_pretrained(sizes: Mapping[str, Any], folder: Path) -> None:
    builder(sizes, "bfloat16")().save_pretrained(folder)
    sync(folder)


def zeros(count: int, folder: Path) -> None:
    block = memoryview(bytearray(2**22))
    with (folder / "zeros").open("wb") as file:
        for start in range(0, count, len(block)):
            file.write(block[: count - start])
    sync(folder)


def timed(write: Callable[[Path], object], root: Path) -> tuple[float, int]:
    """Seconds, and the bytes written."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        os.sync()  # The last round's deletion is no part of this one.
        start = time.perf_counter()
        write(Path(folder))
        return time.perf_counter() - start, size_of(Path(folder))


def print_times(root: Path, rounds: int) -> None:
    timed(lambda folder: save_pretrained(TINY, folder), root)  # Lazy imports are start-up.
    _, count = timed(lambda folder: ours(LLAMA, folder), root)
    routes: dict[str, Callable[[Path], None]] = {
        "zeros": lambda folder: zeros(count, folder),
        "`deferred` and `save_checkpoint`": lambda folder: ours(LLAMA, folder),
        "`from_config` and `save_pretrained`": lambda folder: save_pretrained(SIZES, folder),
    }
    seconds: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(rounds):
        for name, write in routes.items():
            # The host of a virtual machine takes idle memory back, and is slow to supply it again.
            timed(routes["zeros"], root)
            seconds[name].append(timed(write, root)[0])
    print(f"| {count / 1e9:.1f} GB, written and synced | Seconds | Times zeros | Range |")
    print("| --- | ---: | ---: | ---: |")
    for name, times in seconds.items():
        ratios = compared(times, seconds["zeros"])
        print(f"| {name} | {statistics.median(times):.2f} | {ratios} |", flush=True)


def compared(times: list[float], peers: list[float]) -> str:
    """Two cells: the median of the rounds' own ratios, and their range."""
    ratios = [seconds / peer for seconds, peer in zip(times, peers, strict=True)]
    return f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"


def print_formats(root: Path, rounds: int) -> None:
    print("| Format | GB | Seconds | The plain one's | Times as fast | Range |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, (fields, options) in FORMATS.items():
        plain = functools.partial(ours, fields)
        quantized = functools.partial(ours, fields | {"quantization_config": options})
        _, count = timed(quantized, root)  # with any lazy imports
        pairs = [(timed(plain, root)[0], timed(quantized, root)[0]) for _ in range(rounds)]
        peers, times = map(list, zip(*pairs, strict=True))
        print(
            f"| {name} | {count / 1e9:.2f} | {statistics.median(times):.2f} "
            f"| {statistics.median(peers):.2f} | {compared(peers, times)} |",
            flush=True,
        )


def peak_of(fields: dict[str, Any], root: Path) -> tuple[int, int]:
    """The peak of this process's resident memory, and the bytes written."""
    _, count = timed(lambda folder: ours(fields, folder), root)
    return resident.resident_bytes("VmHWM"), count


def print_memory(root: Path) -> None:
    print("| Model | GB written | Peak, MiB | Above the tiny one's |")
    print("| --- | ---: | ---: | ---: |")
    peaks = []
    for name, fields in MODELS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak, count = fresh.submit(peak_of, fields, root).result()
        peaks.append(peak / 2**20)
        above = peaks[-1] - peaks[0]
        print(f"| {name} | {count / 1e9:.1f} | {peaks[-1]:.0f} | {above:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["time", "formats", "memory"])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"With {torch.get_num_threads()} threads:\n")
    if options.only in (None, "time"):
        print_times(options.folder, options.rounds)
        print()
    if options.only in (None, "formats"):
        print_formats(options.folder, options.rounds)
        print()
    if options.only in (None, "memory"):
        print_memory(options.folder)


if __name__ == "__main__":
    main()
