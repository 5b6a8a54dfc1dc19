"""Reads an image, from a data URL, a path, bytes or Pillow, as the RGB pixels that a person would see."""

from __future__ import annotations

import base64
import binascii
import contextlib
import hashlib
import io
import os
import re
import struct
import warnings
from typing import TYPE_CHECKING

import numpy as np

from ggjit.errors import ArgumentError, UnsupportedError, quoted
from ggjit.gguf.files import as_path, unreadable
from ggjit.system import process

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's other decoders start programs
MAX_PIXELS = 1 << 26  # a 64-megapixel camera's photo fits
MAX_SIDE = 1 << 16  # a resize takes memory by the length of a side
MAX_BYTES = 1 << 29
MAX_PATH = 4096
ORIENTATION = 274  # EXIF's tag
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270"}
_TURNS |= {7: "TRANSVERSE", 8: "ROTATE_90"}

_warnings_lock = process.lock()


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def data_of(url: str, name: str) -> bytes:
    """The content of a data URL. Clients often give a wrong media type, so that is not read."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64") or not text.isascii() or "%" in text:
        raise ArgumentError(f"{name} should be in base64, as in data:image/png;base64,...")
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except binascii.Error:
        raise ArgumentError(f"the data URL of {name} is not valid base64") from None


class ImageFile:
    """An image whose header has been checked. `name` is how messages call it."""

    def __init__(self, source: object, name: str) -> None:
        try:
            from PIL import Image, UnidentifiedImageError
        except ImportError:
            raise UnsupportedError('images need Pillow; run `pip install ".[image]"` in ggjit\'s folder') from None
        self.name, self.data, self.digest = name, b"", b""  # of the file, if it is one
        if isinstance(source, Image.Image):
            self._image = source
        else:
            self.data = data = _content(source, name)
            if isinstance(source, os.PathLike) or (isinstance(source, str) and not is_data_url(source)):
                self.name += f" ({quoted(as_path(source))})"
            self.digest = hashlib.sha256(data).digest()
            try:
                with _warnings_lock, warnings.catch_warnings(action="ignore"):  # of a size that is refused below
                    self._image = Image.open(io.BytesIO(data), formats=FORMATS)
            except Image.DecompressionBombError:
                raise ArgumentError(f"{self.name} has over {MAX_PIXELS:,} pixels, the limit; scale it down") from None
            except UnidentifiedImageError:
                kinds = "a JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF image"
                problem = f"is HEIC; save it as {kinds}" if data[4:11] == b"ftyphei" else f"is damaged, or not {kinds}"
                raise ArgumentError(f"{self.name} {problem}") from None
            except Exception as error:  # its parsers raise many kinds
                raise ArgumentError(f"{self.name} cannot be read: {error!s:.200}") from None
        self.size = width, height = self._image.size
        if not 0 < width * height <= MAX_PIXELS or max(self.size) > MAX_SIDE:
            raise ArgumentError(
                f"{self.name} has {width:,} by {height:,} pixels, but the limits are 1 to {MAX_PIXELS:,} in all "
                f"and {MAX_SIDE:,} on a side; scale it down"
            )

    def decode(self) -> Image:
        try:
            return _as_rgb(_upright(self._image))
        except MemoryError:
            raise process.no_memory(f"decode {self.name}") from None
        except Exception as error:
            raise ArgumentError(f"{self.name} is damaged or cut short: {error!s:.200}") from None
        finally:
            del self._image  # its pixels


def _content(source: object, name: str) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and len(source) > MAX_PATH and not is_data_url(source):
        raise ArgumentError(f"{name} is too long for a path; begin base64 with data:image/png;base64,")
    if isinstance(source, str) and is_data_url(source):
        return data_of(source, name)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"{name} should be a data URL, a path, bytes or a PIL image, not {type(source).__name__}")
    if isinstance(source, str) and re.match(r"\w\w+://", source):
        raise ArgumentError(f"{name} is a URL, which ggjit never fetches; give a data URL, a path or its bytes")
    path = as_path(source)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{name} ({quoted(path)}) has over {MAX_BYTES:,} bytes, the limit")
    return data


def _upright(image: Image) -> Image:
    """`ImageOps.exif_transpose` also writes the other tags back, and fails on those that cameras get wrong."""
    from PIL.Image import Transpose

    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers pass over damaged tags
        turn = None
    return image.transpose(Transpose[turn]) if turn else image


def _as_rgb(image: Image) -> Image:
    """Pillow's own conversion would clip deep greys, ignore the inks' profile and show what is transparent."""
    from PIL import Image, ImageCms

    if image.mode.startswith(("I", "F")):
        levels = np.nan_to_num(np.asarray(image), posinf=0)
        # These two modes do not say what white is, and filters leave values a little above it.
        white = next((each for each in (1, 255) if image.mode in "IF" and levels.max() < 2 * each), 65535)
        levels = np.where(levels == image.info.get("transparency"), white, levels.clip(0, white))
        image = Image.fromarray((levels * np.float32(255 / white)).round().astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers too pass over a damaged profile
            image = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )  # type: ignore[assignment]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
