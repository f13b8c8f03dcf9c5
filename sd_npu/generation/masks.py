"""Reads a mask as paint programs save it. The result is white where the image is to be repainted."""

from PIL import Image, ImageChops, ImageOps

from ..errors import OptionError

_HALF = 128  # pipelines repaint where a mask is at least this bright
_NEARLY = 24  # levels from black or white


def _has_bright(image: Image.Image) -> bool:
    return any(image.histogram()[_HALF:])


def has_hole(alpha: Image.Image | None) -> bool:
    """Whether part of an image is more transparent than not. A soft edge or a stray pixel of 254 is no hole."""
    return alpha is not None and _has_bright(ImageOps.invert(alpha))


def require_selection(mask: Image.Image, name: str, advice: str) -> Image.Image:
    if not _has_bright(mask.convert("L")):
        raise OptionError(f"the mask {name} selects nothing: {advice}")
    return mask.convert("RGB")


def white_part(colours: Image.Image, alpha: Image.Image | None, name: str) -> Image.Image:
    """diffusers' meaning: what was painted white is repainted. A transparent ground was not painted.

    Where other colours stand beside a hole, either part may be meant: OpenAI's masks look just so.
    """
    grey, advice = colours.convert("L"), "paint the part to repaint in white, on black or on a transparent ground"
    if alpha is not None and has_hole(alpha):
        painted = grey.histogram(alpha.point(lambda x: 255 * (x >= _HALF)))
        if 2 * sum(painted[_NEARLY : 256 - _NEARLY]) > sum(painted):
            raise OptionError(f"the mask {name} may mean its painted part or its transparent one: {advice}")
    return require_selection(grey if alpha is None else ImageChops.multiply(grey, alpha), name, advice)


def transparent_part(colours: Image.Image, alpha: Image.Image | None, name: str) -> Image.Image:
    """OpenAI's meaning: what is transparent is repainted. In a mask with no hole, what is white."""
    mask = ImageOps.invert(alpha) if alpha is not None and has_hole(alpha) else colours
    return require_selection(mask, name, "make the part to repaint transparent, or white on black")
