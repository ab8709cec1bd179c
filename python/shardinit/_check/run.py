"""Checks each library in turn, and notes the GPUs that none of them reached."""

import importlib.util
import multiprocessing
from collections.abc import Sequence

from shardinit._check import worker
from shardinit._check.findings import ANY_CHECK, Findings, Result, Speed, Verdict
from shardinit._check.library import gpu
from shardinit._info import Info, has_gpu_driver

LIBRARIES = ("numpy", "torch", "jax", "cupy")
SECONDS_FOR_A_STEP = 180


def _check_library(name: str, timed_elements: int | None, findings: Findings) -> None:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=worker.work, args=(name, timed_elements, writer), daemon=True)
    child.start()
    writer.close()
    step = worker.Starting("", "start")
    try:
        while reader.poll(SECONDS_FOR_A_STEP):
            match reader.recv():
                case worker.Starting() as step:
                    pass
                case Result() as result:
                    findings.results.append(result)
                case Speed() as speed:
                    findings.speeds.append(speed)
                case None:
                    child.join(SECONDS_FOR_A_STEP)
                    return
        problem = f"it did not finish in {SECONDS_FOR_A_STEP} seconds"
    except EOFError:
        child.join()
        problem = f"the process crashed, with exit status {child.exitcode}"
    finally:
        child.kill()
    findings.results.append(Result(name, step.device, step.check, Verdict.FAILED, problem))


def _unchecked_gpus(machine: Info, findings: Findings) -> list[Result]:
    reached = {result.device for result in findings.results}
    if machine["cuda_problem"] and has_gpu_driver() and gpu(0) not in reached:
        return [Result("", "cuda", ANY_CHECK, Verdict.SKIPPED, machine["cuda_problem"])]
    reason = "no library got as far as this GPU; that takes PyTorch, JAX or CuPy, built for CUDA"
    gpus = map(gpu, range(machine["cuda_devices"]))
    return [
        Result("", each, ANY_CHECK, Verdict.SKIPPED, reason) for each in gpus if each not in reached
    ]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def check(machine: Info, only: Sequence[str] | None, timed_elements: int | None) -> Findings:
    """`only` names the libraries, by default all that are installed."""
    findings = Findings()
    for name in LIBRARIES:
        if name in (only or LIBRARIES) and is_installed(name):
            _check_library(name, timed_elements, findings)
    findings.results += _unchecked_gpus(machine, findings)
    return findings
