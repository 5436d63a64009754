"""Gets the bytes of an image that a row gives, and decodes them into the picture that a viewer would show."""

import base64
import io
import urllib.request
import warnings
from http.client import HTTPException

from PIL import Image, ImageMath, ImageOps

from treadle.data.readers.rows import BadRow

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow runs no other program for these
_MAX_DOWNLOAD_MIB = 256
_THUMBNAIL_SIZE = (160, 160)


def embedded_bytes(given: object) -> bytes | None:
    """Return the file of an image that stands in the row itself, or None for a path or a web address."""
    if isinstance(given, Image.Image):
        file = io.BytesIO()
        _as_displayed(given).save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(given, str) and given.startswith("data:"):
        _, _, payload = given.partition(",")
        try:
            return base64.b64decode(payload)
        except ValueError:
            raise BadRow("an image's data URL is not base64") from None
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    return None


def download(url: str) -> bytes:
    """Return the file at a web address, or raise `BadRow` if it cannot be fetched or is too large."""
    max_bytes = _MAX_DOWNLOAD_MIB << 20
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            data: bytes = response.read(max_bytes + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise BadRow(f"the image {url[:200]} cannot be fetched: {error}") from None
    if len(data) > max_bytes:
        raise BadRow(f"the image {url[:200]} is larger than {_MAX_DOWNLOAD_MIB} MiB")
    return data


def decode(data: bytes, name: str, max_pixels: int) -> Image.Image:
    """Return an image file as an upright RGB picture. `name` is what an error calls the image.

    The size is checked from the header, before any pixel is decoded.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_available_formats())
        if image.width * image.height > max_pixels:
            raise BadRow(f"{name} has more than {max_pixels:,} pixels", "Shrink it, or raise --data.max_image_pixels.")
        return _as_displayed(image)
    except Image.DecompressionBombError:
        raise BadRow(f"{name} has more pixels than Pillow reads", "Shrink it.") from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"{name} is in none of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f"{name} is broken: {error}") from None


def _available_formats() -> list[str]:
    """Return those of `_FORMATS` that this build of Pillow can read."""
    registered = set(Image.registered_extensions().values())
    return [name for name in _FORMATS if name in registered]


def _as_displayed(image: Image.Image) -> Image.Image:
    """Return the image turned as its EXIF data says, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # this is 16-bit grey, which `convert` would clip to white
        image = ImageMath.lambda_eval(lambda operands: operands["grey"] / 257, grey=image.convert("I"))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(image: Image.Image) -> str:
    """Return a small copy of the image as a data URL."""
    small = image.copy()
    small.thumbnail(_THUMBNAIL_SIZE)
    file = io.BytesIO()
    small.save(file, "JPEG", quality=60)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
