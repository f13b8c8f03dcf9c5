"""Images as people have them read like a clean one, and videos play as asked."""

import io
import struct
import zlib

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageCms

import sd_npu
from sd_npu.generation.media import encode, read_image

# Blocks of flat colour, which JPEG keeps, and no symmetry, so that a wrong turn shows.
PIXELS = np.kron(np.random.default_rng(0).integers(0, 256, (3, 4, 3)), np.ones((16, 16, 1))).astype(np.uint8)
CLEAN = Image.fromarray(PIXELS)
GREY = np.asarray(CLEAN.convert("L"))
JPEG = {"format": "JPEG", "quality": 100, "subsampling": 0}


def turned(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return CLEAN.transpose(stored), JPEG | {"exif": exif}, PIXELS


def with_a_hole(mode):
    """What lies under the transparent pixels must not show."""
    hidden = (PIXELS[0, 0] == PIXELS).all(-1)
    want = np.where(hidden[..., None], 255, PIXELS)
    if mode == "P":
        image = CLEAN.quantize(12)
        return image, {"transparency": image.getpixel((0, 0))}, want
    return Image.fromarray(np.dstack([PIXELS, np.where(hidden, 0, 255).astype(np.uint8)])), {}, want


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
VARIANTS = {
    "rotated left": turned(6, Image.Transpose.ROTATE_90),
    "rotated right": turned(8, Image.Transpose.ROTATE_270),
    "mirrored": turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
    "upside down": turned(3, Image.Transpose.ROTATE_180),
    "flipped": turned(4, Image.Transpose.FLIP_TOP_BOTTOM),
    "transposed": turned(5, Image.Transpose.TRANSPOSE),
    "transversed": turned(7, Image.Transpose.TRANSVERSE),
    "rotated, with a tag of the wrong type": (
        CLEAN.transpose(Image.Transpose.ROTATE_90),
        JPEG | {"exif": b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 4, b"abc", 0)},
        PIXELS,
    ),
    "PNG with a broken EXIF block": (CLEAN, {"exif": b"written by some tool"}, PIXELS),
    "WebP with a broken EXIF block": (CLEAN, {"format": "WEBP", "lossless": True, "exif": b"junk"}, PIXELS),
    "opaque RGBA": (CLEAN.convert("RGBA"), {}, PIXELS),
    "RGBA": with_a_hole("RGBA"),
    "palette": (CLEAN.quantize(12), {"format": "GIF"}, PIXELS),
    "transparent palette": with_a_hole("P"),
    "grey": (CLEAN.convert("L"), {}, GREY[..., None]),
    "grey with alpha": (CLEAN.convert("LA"), {}, GREY[..., None]),
    "16-bit": (Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY[..., None]),
    "float": (Image.fromarray(GREY.astype(np.float32) / 255), {"format": "TIFF"}, GREY[..., None]),
    "CMYK": (CLEAN.convert("CMYK"), JPEG, PIXELS),
    "with a profile": (CLEAN, {"icc_profile": SRGB}, PIXELS),
    "with a broken profile": (CLEAN, {"icc_profile": b"junk"}, PIXELS),
    "WebP": (CLEAN, {"format": "WEBP", "lossless": True}, PIXELS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_it_reads_like_a_clean_one(name, tmp_path):
    image, options, want = VARIANTS[name]
    image.save(file := tmp_path / "照片 1.png", **options)
    got = read_image(file)
    assert (got.mode, got.size) == ("RGB", CLEAN.size)
    assert np.abs(np.asarray(got).astype(int) - want).max() <= 2


def png_claiming(side):
    content = bytearray(encode([CLEAN], ".png", 1))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of PNG"),
        (encode([CLEAN], ".png", 1)[:99], "damaged"),
        (encode([CLEAN], ".jpg", 1)[:700], "damaged"),
        (png_claiming(12_000), "too large"),
        (png_claiming(2**30), "too large"),
    ],
    ids=["empty", "PostScript", "half a PNG", "half a JPEG", "large", "absurd"],
)
def test_a_bad_one_is_refused_by_name(content, cause, tmp_path):
    (file := tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(sd_npu.OptionError, match=f"bad.png.*{cause}"):
        read_image(file)


FRAMES = [Image.fromarray(np.roll(PIXELS, 16 * shift, 1)) for shift in range(4)] * 3


def test_an_mp4_has_every_frame_at_its_rate(tmp_path):
    (file := tmp_path / "a.mp4").write_bytes(encode(FRAMES, ".MP4", 24))
    facts, *frames = imageio_ffmpeg.read_frames(str(file))
    assert (facts["fps"], facts["size"], facts["pix_fmt"][:7]) == (24, CLEAN.size, "yuv420p")
    for got, want in zip(frames, FRAMES, strict=True):
        assert np.abs(np.frombuffer(got, np.uint8).astype(int) - np.asarray(want).flatten()).mean() < 6


def test_a_gif_keeps_its_length_at_a_rate_that_it_cannot_name():
    gif, lengths = Image.open(io.BytesIO(encode(FRAMES, ".gif", 24))), []
    for index in range(gif.n_frames):
        gif.seek(index)
        lengths.append(gif.info["duration"])
    assert (len(lengths), sum(lengths)) == (12, 500)
