"""diffusers' attention backends."""

from typing import Any

from diffusers.models import attention_dispatch

BACKEND_REGISTRY = attention_dispatch._AttentionBackendRegistry
NATIVE_BACKEND = attention_dispatch.AttentionBackendName.NATIVE


def attention_backend(processor: Any) -> str:
    """The backend that a processor would dispatch to. One that calls SDPA itself counts as "native"."""
    if not hasattr(processor, "_attention_backend"):
        return "native"
    backend = processor._attention_backend or BACKEND_REGISTRY._active_backend
    return getattr(backend, "value", backend)
