import os
import platform

flags = ["--xla_force_host_platform_device_count=8"]
if platform.machine() == "x86_64":
    # With AVX512-FP16, XLA rounds float16 arithmetic otherwise than `threefry` defines it.
    flags.append("--xla_cpu_max_isa=AVX2")
os.environ["XLA_FLAGS"] = " ".join([*flags, os.getenv("XLA_FLAGS", "")])
# The tests that need a GPU ask for it by name, and share it with PyTorch.
os.environ.setdefault("JAX_PLATFORM_NAME", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
