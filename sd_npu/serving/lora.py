"""Loads the LoRAs that a user has named, each whole or not at all."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from ..errors import Error, FallbackWarning, OptionError, one_line

ExpertChoice = Literal["both", "high", "low"]
# Wan 2.2's transformers, by the noise that each removes.
EXPERTS = {"high": "transformer", "low": "transformer_2"}
_DOWN, _UP = re.compile(r"lora[._](A|down)\.weight$"), re.compile(r"lora[._](B|up)\.weight$")
_OF_AN_ADAPTER = re.compile(r"lora|lokr|dora|alpha$")


@dataclass(frozen=True)
class Lora:
    name: str  # a file, a folder or a hub id
    scale: float = 1.0
    expert: ExpertChoice = "both"


def adapter_name(index: int) -> str:
    return f"lora_{index + 1}" if index else "lora"


def expert_in_name(file: str) -> str | None:
    """`high` or `low`, if the file's name says which expert it was made for."""
    found = re.search(r"(high|low)[\W_]?noise", Path(file).name, re.IGNORECASE)
    return found[1].lower() if found else None


def check_lora(name: str) -> None:
    if len(files := sorted(file.name for file in Path(name).glob("*.safetensors"))) > 1:  # diffusers would pick any
        raise OptionError(f"{name} holds several LoRAs: give the path of one of {', '.join(files)}")
    if not Path(name).is_file():
        return
    if not name.endswith(".safetensors"):
        raise OptionError(f"LoRA {name!r} must be a .safetensors file: other formats can run code when loaded")
    try:
        with safe_open(name, "pt"):
            pass
    except (OSError, SafetensorError) as error:
        raise OptionError(f"LoRA {name!r} is damaged or not in safetensors format: {one_line(error)}") from error


def experts_for(lora: Lora, components: Sequence[str]) -> list[str]:
    """The names of the transformers that the LoRA goes into. Empty for a model that has no second one."""
    present = [name for name in EXPERTS.values() if name in components] if EXPERTS["low"] in components else []
    if lora.expert == "both":
        return present
    if EXPERTS[lora.expert] not in present:
        raise OptionError(f"this model has no {lora.expert}-noise expert of two, so it takes no such --lora-expert")
    return [EXPERTS[lora.expert]]


def _experts_in(pipe: Any, lora: Lora) -> list[str]:
    return experts_for(lora, [name for name, part in pipe.components.items() if part is not None])


@contextmanager
def _as_the_transformer(pipe: Any, expert: str | None) -> Iterator[None]:
    """Makes `expert` the pipeline's only transformer, within the context.

    diffusers' loader looks at the first expert even to load the second, and a model may have the second alone.
    """
    before = dict(vars(pipe))
    vars(pipe).update({} if expert is None else dict.fromkeys(EXPERTS.values()) | {"transformer": before[expert]})
    try:
        yield
    finally:
        vars(pipe).update({} if expert is None else {name: before[name] for name in EXPERTS.values()})


def _located(name: str) -> tuple[str, dict[str, Any]]:
    """The LoRA's place, in the arguments that diffusers' loaders take."""
    path = Path(name)
    source, file = (str(path.parent), {"weight_name": path.name}) if path.is_file() else (name, {})
    return source, file | {"use_safetensors": True}


def _state(pipe: Any, name: str) -> dict[str, Any]:
    """The LoRA's tensors, under diffusers' names."""
    source, settings = _located(name)
    state = pipe.lora_state_dict(source, **settings)
    return state[0] if isinstance(state, tuple) else state


@contextmanager
def _naming(lora: Lora) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (OSError, IndexError, KeyError, ValueError, RuntimeError) as error:
        raise Error(f"cannot load LoRA {lora.name!r}: {one_line(error)}") from error


def require_removable(pipe: Any, lora: Lora) -> None:
    """Refuses a LoRA that could not be unloaded, as diffusers would replace norms or widen layers to load it."""
    experts = _experts_in(pipe, lora)
    with _naming(lora), _as_the_transformer(pipe, next(iter(experts), None)):
        for key, x in _state(pipe, lora.name).items():
            if not _OF_AN_ADAPTER.search(key):
                raise OptionError(f"LoRA {lora.name!r} also replaces {key}, so only --lora takes it, for all requests")
            if x.ndim != 2 or not (half := _DOWN.search(key) or _UP.search(key)):
                continue
            component, _, path = key[: half.start() - 1].partition(".")
            with suppress(AttributeError):  # loading tells what it cannot place
                layer = getattr(pipe, component).get_submodule(path)
                if x.shape[1] > layer.in_features if half.re is _DOWN else x.shape[0] > layer.out_features:
                    raise OptionError(f"LoRA {lora.name!r} is for a wider model: it does not fit {path}")


def _load(pipe: Any, name: str, adapter: str) -> None:
    (source, settings), state = _located(name), _state(pipe, name)
    if len({sum(bool(half.search(key)) for key in state) for half in (_DOWN, _UP)}) > 1:
        raise OptionError(f"LoRA {name!r} is incomplete: some layers have only one of their two matrices")
    if any(".lokr_" in key for key in state) and hasattr(pipe, "transformer"):  # most pipelines' loaders refuse it
        pipe.transformer.load_lora_adapter(dict(state), adapter_name=adapter)
    else:
        pipe.load_lora_weights(source, adapter_name=adapter, **settings)
    # diffusers only logs what it has left out.
    models = [x for x in map(vars(pipe).get, pipe.components) if hasattr(x, "named_parameters")]
    taken = sum(x.ndim > 1 and adapter in key.split(".") for model in models for key, x in model.named_parameters())
    if not taken:
        raise OptionError(f"LoRA {name!r} has no weights for any layer of this model")
    if (given := sum(x.ndim > 1 for x in state.values())) > taken:
        raise OptionError(f"LoRA {name!r} fits only in part: the model has layers for {taken} of its {given} matrices")


def load_lora(pipe: Any, lora: Lora, adapter: str) -> None:
    experts = _experts_in(pipe, lora)
    if len(experts) > 1 and (meant := expert_in_name(lora.name)):
        advice = f"--lora-expert {meant} keeps it to one"
        warnings.warn(f"LoRA {lora.name!r} goes into both experts; {advice}", FallbackWarning, stacklevel=2)
    for expert in experts or [None]:  # type: ignore[list-item]
        with _naming(lora), _as_the_transformer(pipe, expert):
            _load(pipe, lora.name, adapter)


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    for index, lora in enumerate(loras):
        load_lora(pipe, lora, adapter_name(index))
    if loras:
        pipe.set_adapters([adapter_name(index) for index in range(len(loras))], [lora.scale for lora in loras])
