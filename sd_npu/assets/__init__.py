"""Data that ships in the wheel."""

from pathlib import Path

TINY_FLUX_SIZE = (64, 64)
TINY_FLUX_PROMPTS = ("a red circle", "a blue square left of a yellow triangle", "a green circle above a purple square")
TINY_FLUX_NOTICE = (
    "The bundled model is a toy for trying and testing. At 64 px it draws a red, green, blue, yellow, purple or white "
    "circle, square or triangle, alone or left of, right of, above or below another. --model loads a real one."
)


def tiny_flux_path() -> Path:
    """The folder of the bundled Flux, for `FluxPipeline.from_pretrained`.

    It is a toy for trying and testing: it draws one or two coloured shapes at 64 x 64 pixels, and nothing else.
    """
    return Path(__file__).parent / "tiny-flux"
