"""The patches on a pipeline's VAE and text encoders. They run operator by operator, so no size costs a compile."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import VerificationError
from ..families import text_encoders
from ..families.vae import VaeBinder
from ..ops.reference import Kernels
from ..ops.selection import select_spatial_kernels
from ..ops.spatial import SpatialKernels
from .check import NON_FINITE, attempt
from .compare import Reference, is_finite
from .hooks import has_global_hooks, hookless_twin
from .patch import Patch, patch_of
from .session import Setup

_Run = Callable[[Tensor], Tensor]


@dataclass
class _Route:
    kernels: Any
    checked: bool = False
    left_stock: str | None = None


class ComponentPatch(Patch):
    """`last` says in words how the module last ran."""

    yields_to_compilers = True

    def _route(self, key: Hashable, choose: Callable[[], Any]) -> _Route:
        if key not in self.session.component_routes:
            kernels = choose()
            self.session.announce(kernels)
            self.session.component_routes[key] = _Route(kernels)
        return self.session.component_routes[key]

    def _needs_check(self, route: _Route, setup: Setup) -> bool:
        return self.session.options.verify and setup.has_values and not (route.checked or route.left_stock)

    def _check(self, route: _Route, label: str, x: Tensor, ours: _Run, *references: _Run) -> None:
        """Against the first of the references that can run here."""
        dtype = Setup.of(x).dtype
        for run in references:
            trial = lambda run=run: Reference(lambda y: run(y["hidden_states"]), {"hidden_states": x}, (), dtype)  # noqa: E731
            reference, problem = attempt(trial)
            if problem is None:
                break
        else:
            return  # the input is at fault, and the real call will say how
        if not is_finite(reference.output):
            self.session.fall_back("non-finite", f"{label}: stock itself gives {NON_FINITE}")
            return
        output, problem = attempt(lambda: ours(x))
        problem = problem or (f"it gave {output.dtype}" if output.dtype != reference.output.dtype else None)
        if problem := problem or reference.mismatch(output):
            why = f"the {route.kernels.name} kernels failed the first-call check: {problem}"
            self.session.refuse_stock_if_named(label, why, VerificationError)
            self.session.fall_back("check", f"{label}: running stock, because {why}")
            route.left_stock = why
        route.checked = True

    @staticmethod
    def _obstacle(x: Any) -> str | None:
        if not isinstance(x, Tensor):
            return "it was called with unexpected arguments"
        if torch.is_grad_enabled() or has_global_hooks() or Setup.of(x).autocast:
            return "gradients, autocast or global module hooks are on"
        return None


class CoderPatch(ComponentPatch):
    """On a VAE's encoder or decoder."""

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, x = type(module).forward, args[0] if args else None
        why = self._obstacle(x) or ("it is conditioned on more than its input" if len(args) > 1 else None)
        if why is None and x is not None:
            setup, cache = Setup.of(x), kwargs.get("feat_cache")
            # A video's later frames take other kernels than its first.
            key = forward, setup, any(entry is not None for entry in cache or ())
            choice = self.session.kernel_choice if setup.has_values or x.device.type != "cpu" else "torch"
            route = self._route(key, lambda: select_spatial_kernels(choice, setup.device, setup.dtype))
            if self._needs_check(route, setup):
                self._check_on_twins(route, module, x, kwargs)
            if (why := route.left_stock) is None:
                binder = VaeBinder(route.kernels)
                twin = binder.twin(module)
                counts = [f"{count} {name}" for name, count in binder.fused.items()] or ["nothing"]
                self.last = f"{' and '.join(counts)} on {route.kernels.name} kernels"
                self.last += ", checked" if route.checked else ", not checked"
                self.last += f"; {binder.hooked} hooked modules run stock" if binder.hooked else ""
                return forward(twin, route.kernels.arrange(x), **kwargs).contiguous()
        self.last = f"stock, because {why}"
        return forward(module, *args, **kwargs)

    def _check_on_twins(self, route: _Route, module: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> None:
        def on(twin: nn.Module) -> _Run:
            # The causal cache is two lists that a forward edits.
            return lambda x: twin(x, **{name: list(y) if isinstance(y, list) else y for name, y in kwargs.items()})

        stock = hookless_twin(module)
        ours, plain = (on(VaeBinder(kernels).twin(stock)) for kernels in (route.kernels, SpatialKernels()))
        self._check(route, f"The VAE's {type(module).__name__}", x, ours, on(stock), plain)


class TextLayerPatch(ComponentPatch):
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, x = type(module).forward, args[0] if len(args) == 1 and not kwargs else None
        if (why := self._obstacle(x)) is None and x is not None:
            setup = Setup.of(x)
            key = forward, setup, getattr(getattr(module, "weight", None), "dtype", None)
            on_ascend = x.device.type == "npu" or self.session.kernel_choice == "ascend"
            route = self._route(key, lambda: self.session.find_kernels(setup) if on_ascend else Kernels())

            def ours(x: Tensor) -> Tensor:
                return text_encoders.run_layer(module, route.kernels, x)

            helps = text_encoders.helps(module, route.kernels)
            if helps and self._needs_check(route, setup):
                self._check(route, type(module).__name__, x, ours, lambda x: forward(module, x))
            if (why := route.left_stock if helps else "our operator is no faster on this device") is None:
                self.last = f"on {route.kernels.name} kernels" + (", checked" if route.checked else ", not checked")
                return ours(x)
        self.last = f"stock, because {why}"
        return forward(module, *args, **kwargs)


def _how(patch: Patch) -> str:
    return (patch.last or "not run yet") if patch.installed else "stock, because other code replaced its forward"


def describe_components(components: dict[str, nn.Module]) -> dict[str, str]:
    """A line for each half of a VAE and for each text encoder."""
    lines = {}
    for name, component in components.items():
        layers: Counter[tuple[str | None, str]] = Counter()
        for path, module in component.named_modules():
            if isinstance(patch := patch_of(module), CoderPatch):
                lines[f"{name}.{path}"] = _how(patch)
            elif isinstance(patch, TextLayerPatch):
                layers[text_encoders.layer_kind(module), _how(patch)] += 1
        if layers:
            lines[name] = "; ".join(f"{count} x {kind} {how}" for (kind, how), count in layers.items())
        elif name.startswith(("vae", "text_encoder")) and not any(x.startswith(f"{name}.") for x in lines):
            lines[name] = "stock"
    return lines
