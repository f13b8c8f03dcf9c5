"""`--scheduler`: another solver for the same model."""

import inspect
from typing import TYPE_CHECKING, Any, Literal

from ..checkpoint.folders import read_json
from ..errors import OptionError

if TYPE_CHECKING:
    from .source import ModelSource

SchedulerChoice = Literal["ddim", "ddpm", "euler", "euler-a", "dpm++", "unipc"]
_DPM, _UNIPC = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler"
_FOR_FLOWS = {"euler": "FlowMatchEulerDiscreteScheduler", "dpm++": _DPM, "unipc": _UNIPC}
_FOR_NOISE = {"ddim": "DDIMScheduler", "ddpm": "DDPMScheduler", "euler": "EulerDiscreteScheduler"}
_FOR_NOISE |= {"euler-a": "EulerAncestralDiscreteScheduler", "dpm++": _DPM, "unipc": _UNIPC}


def _config_of(source: "ModelSource") -> dict[str, Any]:
    return read_json(source.folder("scheduler") / "scheduler_config.json")


def _is_flow(config: dict[str, Any]) -> bool:
    return str(config.get("_class_name")).startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction"


def choose_scheduler(source: "ModelSource", choice: SchedulerChoice) -> tuple[str, dict[str, Any]]:
    """The name of diffusers' class, and what to change in the config of the model's own scheduler."""
    config, name = _config_of(source), source.pipeline.__name__
    own = str(config.get("_class_name"))
    if _is_flow(config):
        if choice not in _FOR_FLOWS:
            raise OptionError(f"{name} is a flow model, which {choice} cannot solve: choose {', '.join(_FOR_FLOWS)}")
        shift = config.get("flow_shift" if "flow_shift" in config else "shift", 1.0)
        as_flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
        return _FOR_FLOWS[choice], {"shift": shift} if choice == "euler" else as_flow
    if "beta_schedule" not in config:
        raise OptionError(f"--scheduler {choice} cannot follow the noise levels of this model's {own}")
    # Euler's latents are on another scale. A pipeline that does not ask for it would return noise.
    if choice.startswith("euler") and "scale_model_input" not in inspect.getsource(source.pipeline):
        raise OptionError(f"{name} cannot use {choice}: choose ddim, dpm++ or unipc")
    return _FOR_NOISE[choice], {}


def require_shift(source: "ModelSource") -> None:
    config = _config_of(source)
    if config.get("use_dynamic_shifting") or not _is_flow(config):
        raise OptionError("this model takes no flow_shift: it is no flow model, or sets its shift by the size")


def shifted(scheduler: Any, shift: float) -> Any:
    """A copy of the scheduler with that flow shift. Each class reads whichever of the two names it knows."""
    return scheduler.from_config(scheduler.config, shift=shift, flow_shift=shift)
