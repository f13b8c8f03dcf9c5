"""Encodes a video's MP4 while its VAE decodes the later frames.

The pipeline is not changed. A hook takes each run of frames from a causal decoder such as Wan's, and the file is used
only if those frames turn out to be the pipeline's result, bit for bit.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from PIL import Image
from torch import Tensor, nn

from ..devices.config import DeviceConfig
from .media import encode_mp4


def in_8_bits(pixels: Tensor) -> Tensor:
    """Turns (..., channels, height, width) in [0, 1] into bytes, with the channels last."""
    return (pixels.float() * 255).round().byte().movedim(-3, -1)


class PendingMp4:
    """Returns the file when called, and waits for its last frames. Another process is sent the finished file."""

    def __init__(self, future: Future[bytes]) -> None:
        self._future = future

    def __call__(self) -> bytes:
        return self._future.result()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bytes, self())


class EarlyMp4:
    def __init__(self, vae: Any, fps: int | None) -> None:
        """With no `fps`, or no VAE, it does nothing."""
        self._vae, self._fps = vae, fps
        self._frames: list[Tensor] = []
        self._queue: SimpleQueue[Image.Image | None] = SimpleQueue()
        self._future: Future[bytes] | None = None

    def _take(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if kwargs.get("feat_cache") is None or self._vae.use_tiling or not DeviceConfig.of(output).has_values:
            return
        clip = unpatchify(output, self._vae.config.get("patch_size") or 1)
        if clip.shape[:2] != (1, 3):
            return
        frames = in_8_bits((clip[0].transpose(0, 1) * 0.5 + 0.5).clamp(0, 1)).contiguous().cpu()
        if self._future is None:
            thread = ThreadPoolExecutor(1, "sd_npu-mp4")
            self._future = thread.submit(encode_mp4, iter(self._queue.get, None), self._fps or 1)
            thread.shutdown(wait=False)
        for frame in frames:
            self._frames.append(frame)
            self._queue.put(Image.fromarray(frame.numpy()))

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._fps is None or not isinstance(decoder := getattr(self._vae, "decoder", None), nn.Module):
            yield
            return
        try:
            with decoder.register_forward_hook(self._take, with_kwargs=True):
                yield
        finally:
            self._queue.put(None)

    def of(self, pixels: Tensor) -> Callable[[], bytes] | None:
        """The MP4 of these (frames, channels, height, width), or None if the decoder's frames were others."""
        if self._future is None or len(pixels) != len(self._frames):
            return None
        return PendingMp4(self._future) if all(map(torch.equal, map(in_8_bits, pixels), self._frames)) else None
