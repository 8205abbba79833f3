"""Decodes an image to upright 8-bit RGB, as transformers does, within limits."""

import io
import os
import warnings
from binascii import a2b_base64
from pathlib import Path
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantkit.errors import ArgumentError, StorageError

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
# Pillow knows dozens more, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_KINDS = "a JPEG, PNG, WebP, GIF or BMP image"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # ours is lower


def read_picture(source: object, name: str, *, paths: bool = False) -> Image.Image:
    """From bytes, a data: URL, a Pillow image or, with `paths`, a file. `name` is for messages."""
    if isinstance(source, str) and source[:5].lower() == "data:":
        source = _from_data_url(source, name)
    elif paths and (isinstance(source, os.PathLike) or (isinstance(source, str) and "://" not in source)):
        name = os.fspath(source)
        source = picture_bytes(name)
    if not isinstance(source, bytes | bytearray | memoryview | Image.Image):
        forms = "a file's path, its bytes or a Pillow image" if paths else "data:image/png;base64,..."
        raise ArgumentError(f"{name} does not hold an image, and no address is fetched. Give it as {forms}")
    if not isinstance(source, Image.Image) and len(source) > MAX_BYTES:
        raise ArgumentError(f"{name} has more than {MAX_BYTES >> 20} MiB. Scale it down, or save it as JPEG.")
    try:
        image = (
            source if isinstance(source, Image.Image) else Image.open(io.BytesIO(source), formats=_FORMATS)
        )
        if 0 < image.width * image.height <= MAX_PIXELS:
            return _as_rgb(ImageOps.exif_transpose(image) or image)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise ArgumentError(f"{name} is not {_KINDS}. Save it as one of those.") from None
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise ArgumentError(f"{name} is a damaged image ({str(error)[:100]}). Save it again.") from error
    raise ArgumentError(f"{name} must have 1 to {MAX_PIXELS:,} pixels. Scale it to that.")


def _from_data_url(url: str, name: str) -> bytes:
    """The type that it states is often wrong, so the bytes decide."""
    kind, _, body = url.partition(",")
    try:
        data = unquote_to_bytes(body)
        if not kind.lower().endswith(";base64"):
            return data
        return a2b_base64(data.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
    except ValueError as error:
        raise ArgumentError(f"{name} is not valid base64. Give data:image/png;base64,...") from error


def picture_bytes(path: str | Path) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"Cannot read the image {str(path)[:200]}: {cause}. Check the path.") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and leave it nearly all white
        values = np.asarray(image)
        values = np.where(values == image.info.get("transparency"), 0xFFFF, values.clip(0, 0xFFFF))
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
