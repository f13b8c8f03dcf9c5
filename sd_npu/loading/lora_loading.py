"""Loads the LoRAs that a user has named, each whole or not at all."""

import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from ..checkpoint.skeletons import some
from ..errors import Error, FallbackWarning, OptionError, one_line
from .dropped_tensors import converted
from .hubs import locate_lora
from .lora import EXPERTS, Lora, adapter_name, check_lora, expert_in_name, experts_for

_DOWN, _UP = re.compile(r"lora[._](A|down)\.weight$"), re.compile(r"lora[._](B|up)\.weight$")
_OF_AN_ADAPTER = re.compile(r"lora|lokr|dora|alpha$")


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


def _refuse_unapplied(name: str, keys: Collection[str]) -> None:
    if keys:
        raise OptionError(f"LoRA {name!r} has tensors that diffusers does not apply, and that matter: {some(keys)}")


def _require_whole_conversion(pipe: Any, name: str) -> None:
    """Refuses a LoRA of which diffusers' converter would drop anything but zeros. It must have been fetched."""
    check_lora(str(found := locate_lora(name, "huggingface")))
    settings = {"return_alphas": True} if "return_alphas" in inspect.signature(pipe.lora_state_dict).parameters else {}
    for file in [found] if found.is_file() else found.glob("*.safetensors"):
        _, dropped = converted(lambda x: pipe.lora_state_dict(x, **settings), given := load_file(file))
        _refuse_unapplied(name, [key for key in dropped if _matters(key, given)])


def _matters(key: str, state: dict[str, Any]) -> bool:
    """Whether the result would differ without this tensor. An alpha matters only beside a rank that differs."""
    if not key.endswith("alpha") or state[key].numel() != 1:
        return bool(state[key].float().any())
    layer = key.removesuffix("alpha").removesuffix("lora_")
    return any(len(x) != state[key] for other, x in state.items() if other.startswith(layer) and _DOWN.search(other))


def _require_whole_load(pipe: Any, name: str, adapter: str, state: dict[str, Any]) -> None:
    """Refuses a LoRA that has not arrived whole in the models. diffusers only logs what it has left out."""
    models = {part: x for part in pipe.components if hasattr(x := vars(pipe).get(part), "named_parameters")}
    weights = {f"{part}.{key}": x for part, model in models.items() for key, x in model.named_parameters()}
    taken = [x for key, x in weights.items() if adapter in key.split(".")]
    if not (matrices := sum(x.ndim > 1 for x in taken)):
        raise OptionError(f"LoRA {name!r} has no weights for any layer of this model")
    if (given := sum(x.ndim > 1 for x in state.values())) > matrices:
        raise OptionError(f"LoRA {name!r} fits only in part: the model takes {matrices} of its {given} matrices")
    small = [key for key, x in state.items() if x.ndim < 2 and _matters(key, state)]
    vectors = [key for key in small if _OF_AN_ADAPTER.search(key)]  # such as a bias of `lora_B`
    _refuse_unapplied(name, vectors if len(vectors) > len(taken) - matrices else [])
    replacing = {key: weights.get(key) for key in small if key not in vectors}  # such as a norm of Flux
    _refuse_unapplied(name, [key for key, x in replacing.items() if x is None or not x.equal(state[key].to(x))])


def _load(pipe: Any, name: str, adapter: str) -> None:
    (source, settings), state = _located(name), _state(pipe, name)
    if len({sum(bool(half.search(key)) for key in state) for half in (_DOWN, _UP)}) > 1:
        raise OptionError(f"LoRA {name!r} is incomplete: some layers have only one of their two matrices")
    _require_whole_conversion(pipe, name)
    if any(".lokr_" in key for key in state) and hasattr(pipe, "transformer"):  # most pipelines' loaders refuse it
        pipe.transformer.load_lora_adapter(dict(state), adapter_name=adapter)
    else:
        pipe.load_lora_weights(source, adapter_name=adapter, **settings)
    _require_whole_load(pipe, name, adapter, state)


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
