"""The tiny Flux's world: one or two coloured shapes on a dark ground, with their captions."""

import random

import numpy as np
import torch
from PIL import Image, ImageDraw

SIZE = 64
GROUND = (24, 26, 34)
COLOURS = {
    "red": (230, 50, 50),
    "green": (50, 200, 80),
    "blue": (55, 110, 245),
    "yellow": (245, 220, 50),
    "purple": (190, 70, 225),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle")
# The axis along which two shapes stand, and whether the one named first comes first on it.
RELATIONS = {"left of": (0, True), "right of": (0, False), "above": (1, True), "below": (1, False)}
WORDS = ("a", *COLOURS, *SHAPES, "left", "right", "of", "above", "below")
_OVERSAMPLING = 4


def _generate(canvas: ImageDraw.ImageDraw, rng: random.Random, centre: list[float], radius: float) -> str:
    colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
    x, y, r = (value * _OVERSAMPLING for value in (*centre, radius))
    if shape == "circle":
        canvas.ellipse((x - r, y - r, x + r, y + r), fill=COLOURS[colour])
    elif shape == "square":
        r *= 0.9
        canvas.rectangle((x - r, y - r, x + r, y + r), fill=COLOURS[colour])
    else:
        canvas.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill=COLOURS[colour])
    return f"a {colour} {shape}"


def scene(rng: random.Random, polish: bool = False) -> tuple[Image.Image, str]:
    """With `polish`, mostly lone shapes of middling size: their long outlines are the slowest to come right."""
    image = Image.new("RGB", (SIZE * _OVERSAMPLING,) * 2, GROUND)
    canvas = ImageDraw.Draw(image)
    if rng.random() < (0.65 if polish else 0.3):
        radius = rng.uniform(13, 17 if polish else 21)
        caption = _generate(canvas, rng, [rng.uniform(radius + 3, SIZE - radius - 3) for _ in "xy"], radius)
    else:
        relation = rng.choice(list(RELATIONS))
        axis, named_first_leads = RELATIONS[relation]
        names = []
        for middle in (16, 48) if named_first_leads else (48, 16):
            radius = rng.uniform(10, 13)
            along, across = middle + rng.uniform(-1, 1) * (14.5 - radius), rng.uniform(22, 42)
            names.append(_generate(canvas, rng, [along, across] if axis == 0 else [across, along], radius))
        caption = f" {relation} ".join(names)
    return image.reduce(_OVERSAMPLING), caption


def batch(rng: random.Random, count: int, polish: bool = False) -> tuple[torch.Tensor, list[str]]:
    """Images in [-1, 1], shaped (count, 3, SIZE, SIZE), and their captions."""
    images, captions = zip(*(scene(rng, polish) for _ in range(count)), strict=True)
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1, list(captions)
