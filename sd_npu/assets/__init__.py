"""Data that ships in the wheel."""

import re
import unicodedata
from pathlib import Path

TINY_FLUX_SIZE = (64, 64)
TINY_FLUX_PROMPTS = ("a red circle", "a blue square left of a yellow triangle", "a green circle above a purple square")
TINY_FLUX_SUBJECTS = (
    "a red, green, blue, yellow, purple or white circle, square or triangle, "
    "alone or left of, right of, above or below another"
)
TINY_FLUX_NOTICE = (
    f"The bundled model is a toy for trying and testing. At 64 px it generates {TINY_FLUX_SUBJECTS}. "
    "--model loads a real one."
)
_SHAPE = "(?:an? |the )?(red|green|blue|yellow|purple|white) (circle|square|triangle)"
_SCENE = re.compile(f"{_SHAPE}(?: (?:to the )?(left of|right of|above|below) {_SHAPE})?")


def tiny_flux_prompt(text: str) -> str | None:
    """The text as the toy has learnt it, which is in lower case and with no stop. None if it means nothing to it."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower())
    if (scene := _SCENE.fullmatch(" ".join(words))) is None:
        return None
    return "a {} {}".format(*scene.groups()) + (" {2} a {3} {4}".format(*scene.groups()) if scene[3] else "")


def tiny_flux_path() -> Path:
    """The folder of the bundled Flux, for `FluxPipeline.from_pretrained`.

    It is a toy for trying and testing: it generates one or two coloured shapes at 64 x 64 pixels, and nothing else.
    """
    return Path(__file__).parent / "tiny-flux"
