"""Environment variables that cost speed or break graph capture."""

import os
from collections.abc import Iterator

from .findings import Finding, Probe, examine, found

_UNCOMPILED = "switches torch.compile off, so nothing is compiled"
# For each: the values that do harm, and what they do.
_HARMFUL = [
    ("TASK_QUEUE_ENABLE", ("2",), "makes a refused shape stop the card for good, and graph='aclgraph' cannot run"),
    ("HCCL_OP_EXPANSION_MODE", ("aiv",), "allows one collective at a time, so shard_weights is refused"),
    ("TASK_QUEUE_ENABLE", ("0",), "makes the host launch each kernel itself"),
    ("ASCEND_LAUNCH_BLOCKING", ("1",), "makes the host wait for every kernel"),
    ("CUDA_LAUNCH_BLOCKING", ("1",), "makes the host wait for every kernel"),
    ("ASCEND_GLOBAL_LOG_LEVEL", ("0", "1"), "has CANN log every step"),
    ("HCCL_DETERMINISTIC", ("true", "strict"), "limits collectives to their reproducible algorithms"),
    ("TORCH_COMPILE_DISABLE", ("1",), _UNCOMPILED),
    ("TORCHDYNAMO_DISABLE", ("1",), _UNCOMPILED),
    ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", ("1",), "has every process compile anew"),
    ("ATEN_CPU_CAPABILITY", ("default", "avx2"), "caps the CPU's vector instructions"),
]
_HELPFUL_ON_ASCEND = [
    ("CPU_AFFINITY_CONF", "1", "pins the threads that launch kernels"),
    ("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True", "lets the memory pool grow as sizes vary"),
]


def examine_settings(has_npu: bool, has_card: bool) -> Iterator[Finding]:
    harmful = list(_HARMFUL)
    if not has_card and (os.cpu_count() or 1) > 1:
        harmful.append(("OMP_NUM_THREADS", ("1",), "leaves all cores but one idle"))
    for name, values, harm in harmful:
        if (value := os.environ.get(name, "").strip().lower()) in values:
            yield Finding(name, "advice", f"{value} {harm}", f"unset {name}")
    for name, value, gain in _HELPFUL_ON_ASCEND if has_npu else ():
        if name not in os.environ:
            yield Finding(name, "advice", f"not set; it {gain}", f"export {name}={value}")


def examine_all(stages: Probe) -> list[Finding]:
    has_npu, has_cuda = (bool(found(stages, name).get("cards")) for name in ("npu", "cuda"))
    return [*examine(stages), *examine_settings(has_npu, has_npu or has_cuda)]
