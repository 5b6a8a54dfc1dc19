"""Files as cameras and programs save them give what a person sees."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.smolvlm import noise, saved

import ggjit as gg
from ggjit.engine.image_files import ImageFile

PICTURE = noise(17 * 16, 12 * 16)
PIXELS, GREY = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))


def read(source):
    return np.asarray(ImageFile(source, "the image").decode()).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(6, np.rot90(PIXELS)), (3, PIXELS[::-1, ::-1]), (2, PIXELS[:, ::-1])]
)
def test_exif_rotation(kind, orientation, stored):
    exif = Image.Exif()
    exif[274] = orientation
    options = {"JPEG": {"quality": 95, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    assert np.abs(read(saved(Image.fromarray(stored), kind, exif=exif, **options)) - PIXELS).mean() < 1


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_as_pillows(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(PICTURE, exif=exif)
    assert np.array_equal(read(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_damaged_exif():
    assert np.array_equal(read(saved(PICTURE, exif=b"Exif\0\0damaged tags")), PIXELS)


def test_transparency_is_on_white():
    alpha = GREY[..., None] / 255
    assert (
        np.abs(read(saved(Image.fromarray(np.dstack([PIXELS, GREY])))) - (PIXELS * alpha + 255 * (1 - alpha))).max()
        <= 1
    )
    assert (read(saved(Image.new("LA", (2, 2), (0, 0)))) == 255).all()
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 200, 0, 0])
    for kind in ("PNG", "GIF"):
        assert read(saved(palette, kind, transparency=0)).tolist() == [[[255, 255, 255], [200, 0, 0]]]


@pytest.mark.parametrize("levels", [GREY, GREY.astype(np.uint16) * 257])
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_grey(levels, kind):
    assert (read(saved(Image.fromarray(levels), kind)) == GREY[..., None]).all()


def test_floats_that_overshoot_or_are_missing():
    assert read(Image.fromarray(np.float32([[0.2, 1.02, np.nan]])))[0, :, 0].tolist() == [51, 255, 0]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert np.abs(read(saved(red, kind, save_all=True, append_images=[blue])) - [255, 0, 0]).max() < 4


@pytest.mark.parametrize("extra", [{}, {"icc_profile": b"damaged"}])
def test_cmyk(extra):
    assert np.abs(read(saved(PICTURE.convert("CMYK"), "JPEG", quality=95, **extra)) - PIXELS).mean() < 1


def test_base64_as_programs_write_it():
    data = saved(PICTURE)
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert (read(f"DATA:image/jpeg;charset=utf-8;BASE64,{text.decode()}") == PIXELS).all()


def claiming(width, height):
    """A PNG file with that size in its header."""
    data, header = saved(PICTURE), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (claiming(9000, 9000), "9,000 by 9,000"),
        (claiming(12000, 12000), "scale it down"),
        (claiming(60000, 60000), "scale it down"),
        (claiming(1 << 20, 1), "on a side"),
        (saved(PICTURE, "JPEG")[:2000], "cut short"),
        (saved(PICTURE, "EPS"), "not a JPEG"),
        (b"", "not a JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png,abc", "in base64"),
        ("A" * 5000, "begin base64 with"),
        ("https://127.0.0.1:0/a.png", "never fetches"),
        ("absent.png", "absent.png"),
        (".", "'.'"),
        (None, "not NoneType"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_refusals(source, words):
    with pytest.raises(gg.Error, match=words):
        read(source)
