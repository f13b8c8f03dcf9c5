"""The time that a step spends outside its products and attention: `python -m benchmarks.between_products`.

That time decides the speed on a matrix unit, where products are cheap. This takes the code paths of a CPU with AMX and
of CUDA on any x86 CPU. torch's products and attention are replaced by a copy of a random result, which leaves their
output in memory as they would, and their time is subtracted.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import typer
from torch import Tensor

import sd_npu
from sd_npu.devices import cpu
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.step_inputs import step_inputs
from sd_npu.interop.copies import hookless_copy
from sd_npu.models.spec import blocks_of
from sd_npu.ops import reference

_VARIANTS: dict[str, dict[str, Any]] = {
    f"{path}, {mode or 'exact'}": {"kernels": kernels, "quantize": mode}
    for path, kernels in {"AMX": "auto", "CUDA": "torch"}.items()
    for mode in (None, "int8", "int8-weights", "int4-weights")
}


@cache
def _noise(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 5e4)).to(dtype)


class _StandIns:
    """Replaces the CPU kernels of torch's products and attention, and adds up the time spent in them."""

    def __init__(self) -> None:
        self.seconds, self._library = 0.0, torch.library.Library("aten", "IMPL")
        for name, dtype in {"mm": None, "addmm": None, "_int_mm": torch.int32}.items():
            for overload in (name, f"{name}.out"):
                self._library.impl(overload, partial(self._product, dtype), "CPU")
        self._library.impl("_scaled_dot_product_flash_attention_for_cpu", self._attention, "CPU")

    def _fill(self, out: Tensor) -> Tensor:
        start = time.perf_counter()
        out.copy_(_noise(tuple(out.shape), out.dtype))
        self.seconds += time.perf_counter() - start
        return out

    def _product(self, dtype: torch.dtype | None, *operands: Tensor, out: Tensor | None = None, **_: Any) -> Tensor:
        left, right = operands[-2:]
        return self._fill(left.new_empty(len(left), right.shape[1], dtype=dtype) if out is None else out)

    def _attention(self, query: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        out = self._fill(query.new_empty(query.transpose(1, 2).shape))
        return out.transpose(1, 2), out.new_empty(out.shape[:3], dtype=torch.float32).transpose(1, 2)

    def time_outside(self, run: Callable[[], Any]) -> float:
        self.seconds, start = 0.0, time.perf_counter()
        run()
        return time.perf_counter() - start - self.seconds


@torch.no_grad()
def main(family: str = "flux", size: int = 512, rounds: int = 25, only: str = "", profile: bool = False) -> None:
    print(f"Measured on {cpu.cpu_name()}, in bfloat16, with stand-ins for the products")
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    vars(cpu).update(has_amx=lambda: True, multiplies_natively=lambda dtype: True)
    vars(reference).update(_MULTIPLIES_INT8=("cpu",))
    stock = workloads.real_width_model(family, torch.device("cpu"), torch.bfloat16)
    inputs = step_inputs(stock, size // 16, size // 16, 2 if family.startswith("wan") else 1)
    models = {"eager diffusers": stock, "torch.compile": hookless_copy(stock)}
    for block in blocks_of(models["torch.compile"]):
        block.compile(dynamic=False)
    for name, options in _VARIANTS.items():
        if only in name:  # the check would fail on the stand-ins
            models[name] = sd_npu.accelerate(hookless_copy(stock), verify=False, pin={}, **options)
    stand_ins, steps = _StandIns(), {name: partial(model, **inputs) for name, model in models.items()}
    times = [{name: stand_ins.time_outside(step) for name, step in steps.items()} for _ in range(rounds + 1)][1:]
    for name, step in steps.items():
        exact = f"{name.partition(',')[0]}, exact"
        ratio = statistics.median(x[name] / x.get(exact, x[name]) for x in times)
        print(f"{name:22}{1000 * statistics.median(x[name] for x in times):6.0f} ms {ratio:5.2f}x exact")
        if profile:
            with torch.profiler.profile() as profiler:
                step()
            for event in sorted(profiler.key_averages(), key=lambda x: -x.self_cpu_time_total)[:8]:
                print(f"{event.self_cpu_time_total / 1000:28.0f} ms  {event.count} x {event.key[:80]}")


if __name__ == "__main__":
    typer.run(main)
