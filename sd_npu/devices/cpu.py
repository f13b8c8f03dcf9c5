"""What this host's CPU and toolchain can do."""

import functools
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import torch


def has_avx2_alone() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def has_avx512() -> bool:
    # Asked of torch rather than the CPU, so that ATEN_CPU_CAPABILITY caps our kernels along with torch's.
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_avx512_bf16() -> bool:
    return has_avx512() and torch.cpu._is_avx512_bf16_supported()


def has_vnni() -> bool:
    """Whether torch has a fast int8 product on x86."""
    return has_avx512() and torch.cpu._is_vnni_supported() and torch.backends.mkldnn.is_available()


def has_amx() -> bool:
    return has_avx512() and torch.cpu._is_amx_tile_supported()


@functools.cache
def blas_uses_avx512() -> bool:
    """Whether torch's BLAS uses AVX-512. MKL does so on Intel's CPUs alone: on AMD's it reaches half the rate."""
    return has_avx512() and torch.backends.mkl.is_available() and "Intel" in cpu_name()


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies the dtype natively. An emulated half type is several times slower than fp32."""
    if dtype not in (torch.bfloat16, torch.float16):
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    if platform.machine().lower() in ("x86_64", "amd64"):
        return has_avx512_bf16()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cxx_compiler() -> str | None:
    """The C++ compiler that Inductor would use."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or default)


def instruction_sets() -> list[str]:
    """The instruction sets that a compiler may use when it builds for this very CPU."""
    cpuinfo = Path("/proc/cpuinfo")
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    used = r"avx|amx|sse|ssse|fma|f16c|bmi|abm|adx|movbe|gfni|asimd|sve|sme\d|bf16|i8mm|fphp|atomics"
    return sorted(name for name in (listed[1].split() if listed else ()) if re.match(used, name))


def cpu_name() -> str:
    name = platform.processor() or platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        models = (line.partition(":")[2] for line in cpuinfo.read_text().splitlines() if line.startswith("model name"))
        name = next(models, name).strip()
    extras = " + AMX" if has_amx() else " + BF16" if has_avx512_bf16() else ""
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}{extras}, {torch.get_num_threads()} threads)"
