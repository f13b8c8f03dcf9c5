"""LoRAs that belong to a request: found by name in the operator's folder, and a few of them kept loaded."""

import itertools
import os
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from diffusers.utils import delete_adapter_layers, set_weights_and_activate_adapters
from torch import nn

from ..errors import Error, OptionError
from ..loading.lora import Lora, adapter_name, check_lora
from ..loading.lora_loading import load_lora, require_removable

MOST_LOADED = 8


def loras_in(folder: Path | None) -> dict[str, Path]:
    """The folder's LoRAs by name. A client's text is only ever looked up here, so it cannot name another path."""
    files = sorted(folder.rglob("*.safetensors")) if folder else []
    return {x.relative_to(folder or "").with_suffix("").as_posix(): x for x in files if x.is_file()}


class LoraCache:
    """Loads, switches and evicts the requests' LoRAs. `fixed` are those that the pipeline came with: they stay on."""

    def __init__(self, pipe: Any, fixed: Sequence[Lora] = (), most_loaded: int = MOST_LOADED) -> None:
        self._pipe, self._most = pipe, most_loaded
        self._fixed = {adapter_name(index): lora.scale for index, lora in enumerate(fixed)}
        self._active: dict[str, float] | None = self._fixed  # None while they are changing
        self._loaded: OrderedDict[Hashable, str] = OrderedDict()  # adapters' names, the longest unused first
        self._names = (f"request_{number}" for number in itertools.count())

    @property
    def _models(self) -> dict[str, nn.Module]:
        return {name: x for name, x in self._pipe.components.items() if isinstance(x, nn.Module)}

    def _delete(self, adapter: str) -> None:
        for model in self._models.values():
            if hasattr(model, "peft_config"):
                delete_adapter_layers(model, adapter)

    def _load(self, lora: Lora) -> str:
        check_lora(lora.name)
        require_removable(self._pipe, lora)
        self._active = None
        while len(self._loaded) >= self._most:
            self._delete(self._loaded.popitem(last=False)[1])
        try:
            load_lora(self._pipe, lora, adapter := next(self._names))
        except BaseException:
            self._delete(adapter)
            raise
        return adapter

    def _adapter_of(self, lora: Lora) -> str:
        try:
            file = os.stat(lora.name)
            if (key := (lora.name, lora.expert, file.st_size, file.st_mtime_ns)) not in self._loaded:
                self._loaded[key] = self._load(lora)
        except (Error, OSError) as error:  # clients are not told the server's paths
            why = str(error) if isinstance(error, Error) else f"cannot read LoRA {lora.name!r}: {error.strerror}"
            raise OptionError(why.replace(f"{Path(lora.name).parent}{os.sep}", "")) from error
        self._loaded.move_to_end(key)
        return self._loaded[key]

    def activate(self, loras: Sequence[Lora]) -> None:
        """Turns these LoRAs on, and other requests' off. They must be no more than are kept loaded."""
        wanted = dict(self._fixed)
        for lora in loras:
            adapter = self._adapter_of(lora)
            wanted[adapter] = wanted.get(adapter, 0) + lora.scale
        if self._active is None or list(wanted.items()) != list(self._active.items()):
            for model in self._models.values():  # the pipeline's own method leaves out a model that has none of them
                set_weights_and_activate_adapters(model, list(wanted), list(wanted.values()))
            self._active = wanted

    def in_text_encoders(self) -> Hashable:
        """The active adapters that change a prompt's embedding, with their scales."""
        encoders = [x for name, x in self._models.items() if not name.startswith(("transformer", "unet"))]
        own = {adapter for model in encoders for adapter in getattr(model, "peft_config", ())}
        return tuple(item for item in (self._active or {}).items() if item[0] in own)
