"""Gets a model from Hugging Face, a mirror of it or ModelScope: its diffusers layout, and nothing else."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from ..assets import tiny_flux_path
from ..errors import Error, OptionError, UnsupportedError, one_line

HubChoice = Literal["huggingface", "modelscope"]
_INDEX = "model_index.json"
_SMALL_FILES = [
    _INDEX,
    "config.json",
    "scheduler_config.json",
    *(f"*/*.{suffix}" for suffix in ("json", "txt", "model", "jinja")),
]
_VARIANTS = ["*/*[.]*.safetensors"]  # such as model.fp16.safetensors. ModelScope would read ".*" as a regex


def local_or_hub(name: str, what: str) -> str:
    """A path that exists, or something shaped like a hub id."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or name.endswith(".safetensors"):
        raise OptionError(f"{what} {name!r} was not found: no such path, and a hub id looks like owner/name")
    return name


def model_or_toy(name: str | None) -> str:
    return str(tiny_flux_path()) if name is None else local_or_hub(name, "model")


def _from_hugging_face(name: str, **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    return Path(str(snapshot_download(name, **options)))


def _from_modelscope(name: str, **options: Any) -> Path:
    from modelscope_hub import HubApi

    return HubApi().download_repo(name, "model", **options)


@dataclass(frozen=True)
class _Hub:
    title: str
    download: Callable[..., Path]
    login: str
    elsewhere: str


_HUBS = {
    "huggingface": _Hub(
        "Hugging Face",
        _from_hugging_face,
        "run `hf auth login`",
        "In China, set HF_ENDPOINT to a mirror such as https://hf-mirror.com, or use --hub modelscope",
    ),
    "modelscope": _Hub("ModelScope", _from_modelscope, "set MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT names another"),
}


def _advice(name: str, hub: _Hub, problem: Exception | None, lacking: str | None) -> str:
    """What to tell the user of a failed download. `lacking` is None where nothing has arrived."""
    causes = [problem, *getattr(problem, "failed_files", {}).values()]
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if kinds & {"GatedRepoError", "AuthenticationError", "PermissionDeniedError"}:
        return f"{name} is gated. Accept its licence on its {hub.title} page, then {hub.login}"
    if kinds & {"RepositoryNotFoundError", "NotExistError"}:
        return (
            f"{hub.title} has no {name}. Check the name, which may differ between hubs; if it is private, {hub.login}"
        )
    if problem is None:
        return f"{name} on {hub.title} cannot be used: {lacking}"
    if lacking is None:
        return f"cannot reach {hub.title} to get {name} ({one_line(problem)}). Check the network. {hub.elsewhere}"
    return (
        f"the download of {name} is half finished: {lacking} ({one_line(problem)}). "
        "Check the network and the free disk space, and run this again: the finished files are kept"
    )


def _fetch(name: str, choice: HubChoice, patterns: list[str], lacking_in: Callable[[Path], str | None]) -> Path:
    """The folder with those files of the model. What is in the cache serves if the hub does not."""
    if os.path.exists(name):
        if lacking := lacking_in(Path(name)):
            raise OptionError(f"{name} cannot be used: {lacking}")
        return Path(name)
    if choice == "modelscope" and not find_spec("modelscope_hub"):
        raise UnsupportedError("--hub modelscope needs its client: pip install modelscope-hub")
    hub, problem = _HUBS[choice], None
    try:
        folder = hub.download(name, allow_patterns=patterns, ignore_patterns=_VARIANTS)
    except Exception as error:  # the clients pass on whatever their HTTP library raises
        problem = error
        try:
            folder = hub.download(name, allow_patterns=[_INDEX], local_files_only=True)
        except Exception:
            raise Error(_advice(name, hub, problem, None)) from error
    if lacking := lacking_in(folder):
        raise Error(_advice(name, hub, problem, lacking if problem is None or any(folder.iterdir()) else None))
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Error(f"cannot read model file {path}: {one_line(error)}") from error
    return content if isinstance(content, dict) else {}


def _names(folder: Path) -> list[str]:
    index = read_json(folder / _INDEX)
    return [name for name, x in index.items() if name.isidentifier() and isinstance(x, list) and all(x)]


def folder_of(folder: Path, component: str) -> Path:
    """Where a component's files are. Early checkpoints keep a UNet's and its scheduler's beside the index."""
    is_flat = (folder / "scheduler_config.json").is_file() and not (folder / component).is_dir()
    return folder if is_flat else folder / component


def _components(folder: Path) -> list[Path]:
    return list(dict.fromkeys(folder_of(folder, name) for name in _names(folder)))


def _models(folder: Path) -> list[Path]:
    return [part for part in _components(folder) if (part / "config.json").is_file()]


def _lacking_config(folder: Path) -> str | None:
    if not (folder / _INDEX).is_file():
        return None if (folder / "config.json").is_file() else f"it has no {_INDEX}, so it is not a diffusers folder"
    return next((f"{part.name} is missing" for part in _components(folder) if not any(part.glob("*.json"))), None)


def _lacking_weights(folder: Path) -> str | None:
    for part in _models(folder):
        shards = {x for index in part.glob("*.safetensors.index.json") for x in read_json(index)["weight_map"].values()}
        files = [part / x for x in sorted(shards)] or [x for x in part.glob("*.safetensors") if len(x.suffixes) == 1]
        if not files:
            return f"{part.name} has no safetensors weights"
        for file in files:
            try:
                with safe_open(file, "np"):
                    pass
            except FileNotFoundError:
                return f"{part.name}/{file.name} is missing"
            except (OSError, SafetensorError):
                return f"{file.resolve()} is cut short or damaged. Delete it, and download it again"
    return None


def fetch_configs(name: str, hub: HubChoice) -> Path:
    """A folder with the configs and tokenizers, from which a model can be refused before its weights are fetched."""
    return _fetch(name, hub, _SMALL_FILES, _lacking_config)


def fetch_weights(name: str, hub: HubChoice, configs: Path) -> Path:
    weights = [
        "diffusion_pytorch_model.safetensors" if x == configs else f"{x.name}/*.safetensors" for x in _models(configs)
    ]
    return _fetch(name, hub, [*_SMALL_FILES, *weights], _lacking_weights)


def fetch_lora(name: str, hub: HubChoice) -> str:
    """What `load_lora_weights` takes. It picks its one file from Hugging Face itself."""
    if os.path.exists(name):
        return name
    if hub == "huggingface":
        _fetch(name, hub, ["README.md"], lambda _: None)  # a wrong name is then found before the model loads
        return name
    lacking = "it has no safetensors file"
    return str(_fetch(name, hub, ["*.safetensors"], lambda x: None if any(x.glob("*.safetensors")) else lacking))
