"""Image files, read as upright (H, W, 3) uint8 BGR arrays whatever they store."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from PIL import ExifTags, Image

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_file
from edgedet.yuv import is_bgr

# HEIC cannot be read. It is listed so that a folder of phone photos is reported, not passed over.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif"}
    | {".gif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"}
)
MAX_PIXELS = 175_000_000  # Just under the size at which Pillow refuses a file by itself.
JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"

# One JPEG's end, and any padding, right before another's start.
_JPEG_JOINT = re.compile(rb"\xff\xd9[\x00\xff\r\n]{0,4096}?(?=\xff\xd8\xff)")
_HAS_SIMPLEJPEG = find_spec("simplejpeg") is not None  # Only where it has wheels.
_BAND_PIXELS = 1 << 16
_MAX_PREVIEWS = 8  # Small JPEGs that may come before the end of the first frame.
_WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_ENOUGH_CONTRAST = 0.8  # Samples that span less of their white level than this are stretched.
_OUTLIERS = 1e-4  # The share of samples, at each end, that may be dead or hot pixels.
_PREVIEW_OR_MASK = 0b101  # In a TIFF page's NewSubfileType.

# For the EXIF orientations 2 to 8, the steps through the stored rows and columns.
_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}
_TURNED_ROWS = 256  # Turned into columns at a time, so that they stay in the cache.
_SAVING: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "PNG": {"compress_level": 1},
    "WEBP": {"quality": 95},
}


def read_image(path: PathLike) -> np.ndarray:
    """Return the image as (H, W, 3) uint8 BGR, turned upright by its EXIF orientation.

    Alpha is dropped, as in `cv2.imread`. Samples of more than 8 bits go through `to_8_bits`.
    """
    data = require_file(path, "image").read_bytes()
    if data.startswith(JPEG_START) and not data.endswith(_JPEG_END):
        # Some cameras leave out a JPEG's end marker, and libjpeg reads 8 bytes ahead. Adding the
        # marker itself would also pass a cut file, with the rest in grey.
        data += bytes(8)
    with _open(io.BytesIO(data), path) as image:
        return _decode(image, data)


def count_pages(path: PathLike) -> int:
    """Return the number of frames of an animated image, or of pages of a TIFF. A photo has 1."""
    with open(path, "rb") as file, _open(file, path) as image:
        return sum(1 for _ in _pages(image)) if image.format == "TIFF" else _length(image)


def read_pages(path: PathLike) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each frame or page as `read_image` would, with its seconds on show, or 0."""
    with open(path, "rb") as file, _open(file, path) as image:
        for page in _pages(image):
            yield _decode(page, b""), page.info.get("duration", 0) / 1000


def to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Return integer or float `samples` of any shape as uint8, by the range that they use.

    A file does not say how many of its 16 bits the sensor filled, or where a thermal band lies.
    """
    if samples.dtype.kind != "f" and samples.min() >= 0 and samples.max() < 2**16:
        for factor in (1, 256, 257):  # An 8-bit image that was only saved with more.
            if samples.max() <= 255 * factor and not (samples % factor).any():
                return (samples // factor).astype(np.uint8)
    values = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    white = next((level for level in _WHITE_LEVELS if level >= high), None)
    if white and low >= 0 and (low == high or high - low >= white * _ENOUGH_CONTRAST):
        low, high = 0, white
    gain = 255 / (high - low or 1)
    return np.rint((values - low) * gain).clip(0, 255).astype(np.uint8)


def image_size(path: PathLike) -> tuple[int, int]:
    """Return the (height, width) that `read_image` would give, without decoding the pixels."""
    with require_file(path, "image").open("rb") as file, _open(file, path) as image:
        width, height = image.size
        if image.format == "TIFF":  # Only some versions of Pillow swap a turned TIFF's size.
            tags = image.getexif()
            width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        return upright_size(height, width, _orientation(image, file))


def upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    """Return the (height, width) after `orient`. The orientations 5 to 8 swap the sides."""
    return (width, height) if orientation >= 5 else (height, width)


def has_more_frames(path: PathLike) -> bool:
    """Whether a JPEG goes on with another of the same size, as Motion JPEG does.

    A photo's previews and depth maps have other sizes, or are listed in its header.
    """
    with open(path, "rb") as file:
        if file.read(2) != JPEG_START:
            return False
        data = JPEG_START + file.read()
    for joint in islice(_JPEG_JOINT.finditer(data), _MAX_PREVIEWS):
        with (
            suppress(EdgedetError),
            _open(io.BytesIO(data), path) as first,
            _open(io.BytesIO(data[joint.end() :]), path) as second,
        ):
            if second.size == first.size and "mp" not in first.info:
                return True
    return False


def list_folder(folder: PathLike) -> list[Path]:
    """Return all that the folder holds, in natural order (2 before 10)."""
    return sorted(Path(folder).iterdir(), key=lambda entry: _natural_key(entry.name))


def writable_format(suffix: str) -> str | None:
    """Return Pillow's name for the format of a lower-case suffix, if it can write it."""
    name = Image.registered_extensions().get(".jpg" if suffix == ".mpo" else suffix)
    return name if suffix in IMAGE_SUFFIXES and name in Image.SAVE else None


def write_image(path: PathLike, image: np.ndarray) -> None:
    """Write a BGR image atomically, in the format that the suffix names."""
    name = writable_format(Path(path).suffix.lower())
    if name is None:
        raise EdgedetError(f"Cannot write {path} in that format. End the name with .png or .jpg.")
    if not is_bgr(image.shape, image.dtype):
        raise EdgedetError(f"An image must be (H, W, 3) uint8, not {image.shape} {image.dtype}.")
    with atomic_write(path) as temporary:
        to_pillow(image).save(temporary, name, **_SAVING.get(name, {}))


def to_pillow(image: np.ndarray) -> Image.Image:
    """Return a copy of a BGR image, as Pillow's RGB."""
    size = image.shape[1], image.shape[0]
    return Image.frombytes("RGB", size, np.ascontiguousarray(image).data, "raw", "BGR")


def orient(image: np.ndarray, orientation: int) -> np.ndarray:
    """Return `image` as it is meant to be seen, given its EXIF orientation from 1 to 8."""
    if orientation == 1:
        return image
    down, across = _STEPS[orientation]
    pixels = np.ascontiguousarray(image).view("V3")[::down, ::across, 0]  # One item each.
    if orientation < 5:
        return pixels.copy()[..., None].view(np.uint8)
    upright = np.empty(pixels.shape[::-1], pixels.dtype)
    for top in range(0, len(pixels), _TURNED_ROWS):
        upright[:, top : top + _TURNED_ROWS] = pixels[top : top + _TURNED_ROWS].T
    return upright[..., None].view(np.uint8)


def _bgr(image: Image.Image) -> np.ndarray:
    """Copy in bands that fit the cache. Pillow's own way copies the whole image three times."""
    width, height = image.size
    pixels, rows = np.empty((height, width, 3), np.uint8), max(_BAND_PIXELS // width, 1)
    for top in range(0, height, rows):
        band = image.crop((0, top, width, min(top + rows, height))).tobytes("raw", "BGR")
        pixels[top : top + rows] = np.frombuffer(band, np.uint8).reshape(-1, width, 3)
    return pixels


def check_size(height: int, width: int, name: object) -> None:
    """Refuse a picture of more than `MAX_PIXELS`."""
    if height * width > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: object) -> EdgedetError:
    return EdgedetError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Shrink or tile it.")


@contextmanager
def _open(file: IO[bytes], path: PathLike) -> Iterator[Image.Image]:
    """Read the header, and name `path` in whatever goes wrong with the image afterwards."""
    compression = None
    try:
        with Image.open(file) as image:
            compression = image.info.get("compression")
            check_size(image.height, image.width, path)
            if image.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it.
                raise Image.UnidentifiedImageError
            yield image
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except Image.UnidentifiedImageError:
        raise EdgedetError(
            f"{path} is not an image that edgedet can read. Save it as JPEG or PNG."
        ) from None
    except (EdgedetError, MemoryError):
        raise
    except Exception as problem:  # Pillow's decoders raise many types on damaged data.
        if compression == "webp":  # Only some builds of libtiff have it.
            raise EdgedetError(
                f"{path} is a TIFF with WebP compression, which is unsupported. Save it as PNG."
            ) from None
        raise EdgedetError(
            f"The image {path} is cut or damaged ({problem}). Copy or save it again."
        ) from None


def _length(image: Image.Image) -> int:
    # In other formats, such as a phone's JPEG, further pictures are previews, maps or layers.
    animated = image.format in ("GIF", "PNG", "WEBP", "AVIF", "TIFF")
    return getattr(image, "n_frames", 1) if animated else 1


def _pages(image: Image.Image) -> Iterator[Image.Image]:
    for index in range(_length(image)):
        image.seek(index)
        check_size(image.height, image.width, "A page")
        role = image.getexif().get(ExifTags.Base.NewSubfileType, 0) if image.format == "TIFF" else 0
        if index == 0 or not role & _PREVIEW_OR_MASK:
            yield image


def _decode(image: Image.Image, data: bytes) -> np.ndarray:
    """Return the current page as upright BGR. `data` is the file, if that page is its first."""
    pixels = _stored_pixels(image, data)
    return orient(pixels, _orientation(image, io.BytesIO(data)))


def _stored_pixels(image: Image.Image, data: bytes) -> np.ndarray:
    # Pillow keeps only the high byte of 16-bit colour, which is black for a 10-bit sensor.
    layout = str(getattr(image, "tile", ""))
    is_deep_colour = image.mode in ("RGB", "RGBA") and re.search(";16[BLN]|, 65535", layout)
    if data and is_deep_colour and image.format in ("PNG", "TIFF", "PPM"):
        import av

        codec = cast("av.VideoCodecContext", av.CodecContext.create(image.format.lower(), "r"))
        with suppress(av.FFmpegError):  # It lacks some of TIFF's layouts.
            for frame in codec.decode(av.Packet(data)):
                colours = to_8_bits(frame.to_ndarray(format="rgb48le"))
                return np.ascontiguousarray(colours[..., ::-1])
    # libjpeg's same bytes, with no copy. A damaged file is left for Pillow to judge.
    if data.startswith(JPEG_START) and image.mode in ("RGB", "L") and _HAS_SIMPLEJPEG:
        import simplejpeg

        room = np.empty((image.height, image.width, 3), np.uint8)  # This size has been checked.
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(data, "BGR", buffer=room)
    image.load()  # This turns a TIFF upright, and clears its orientation.
    return _bgr(_to_rgb(image))


def _orientation(image: Image.Image, file: IO[bytes]) -> int:
    if image.format == "PNG" and "exif" not in image.info and (exif := _png_exif(file)):
        image.info["exif"] = exif
    try:  # The base method, since the PNG one decodes the pixels to look behind them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore damaged EXIF too.
        return 1
    return int(value) if value and value in range(1, 9) else 1


def _png_exif(file: IO[bytes]) -> bytes | None:
    """Find the EXIF chunk, which may come after the pixels."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        if kind == b"eXIf":
            return file.read(min(length, 1 << 20))
        file.seek(length + 4, os.SEEK_CUR)
    return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Deep grey, which Pillow would clip to white.
        return Image.fromarray(to_8_bits(np.asarray(image))).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGBA").convert("RGB")


def _natural_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    # The split puts the numbers at the odd places.
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
