"""Data that ships in the wheel."""

from pathlib import Path


def tiny_flux_path() -> Path:
    """The folder of the bundled Flux, for `FluxPipeline.from_pretrained`.

    It is a toy for trying and testing: it draws one or two coloured shapes at 64 x 64 pixels, and nothing else.
    """
    return Path(__file__).parent / "tiny-flux"
