import io
import random
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from media.clips import difference
from PIL import ExifTags, Image, ImageOps
from support.toy import BLUE, RED, toy_scene

from edgedet.errors import EdgedetError
from edgedet.media import images
from edgedet.media.images import image_size, list_folder, orient, read_image, write_image

BGR = toy_scene(40, 100, [(0, 0, 32, 16), (64, 16, 96, 32)], [RED, BLUE])
PICTURE = Image.fromarray(BGR[..., ::-1].copy())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_exif_orientation_is_applied(suffix, orientation):
    path = f"turned.{suffix}"
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip("this Pillow lacks the format")
    turned = PICTURE.copy()
    turned.getexif()[ExifTags.Base.Orientation] = orientation
    upright = np.asarray(ImageOps.exif_transpose(turned))[..., ::-1]
    PICTURE.save(path, exif=turned.getexif(), **({} if suffix == "tif" else {"quality": 98}))
    assert difference(read_image(path), upright) < 4
    assert image_size(path) == upright.shape[:2]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(1, 1), (1, 7), (600, 1), (515, 70)])
def test_turning_gives_pillows_pixels(size, orientation):
    stored = np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)[..., :3]
    picture = Image.fromarray(stored)
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    upright = orient(stored, orientation)
    np.testing.assert_array_equal(upright, ImageOps.exif_transpose(picture), strict=True)
    assert orientation == 1 or upright.flags.c_contiguous


@pytest.mark.parametrize(
    "options",
    [
        *({"subsampling": kind} for kind in ("4:4:4", "4:2:2", "4:2:0")),
        {"progressive": True},
        {"keep_rgb": True},
        {"mode": "L"},
        {"mode": "CMYK"},
    ],
    ids=str,
)
def test_a_jpeg_has_the_same_bytes_from_either_library(options, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (45, 67, 3), np.uint8)
    mode = options.get("mode", "RGB")
    Image.fromarray(noise).convert(mode).save("a.jpg", **options)
    with monkeypatch.context() as patch:
        if mode != "CMYK":
            patch.setattr(images, "_bgr", None)  # Pillow must not be what decodes it.
        fast = read_image("a.jpg")
    monkeypatch.setattr(images, "_HAS_SIMPLEJPEG", False)
    np.testing.assert_array_equal(fast, read_image("a.jpg"), strict=True)
    assert fast.flags.writeable and fast.flags.c_contiguous


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def test_exif_after_the_pixels_of_a_png():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = cv2.imencode(".png", BGR)[1].tobytes()
    Path("a.png").write_bytes(data[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:])
    assert np.array_equal(read_image("a.png"), np.rot90(BGR, -1))
    assert image_size("a.png") == (100, 40)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *(("RGBA", suffix) for suffix in ("png", "tif", "webp")),
        *(("P", suffix) for suffix in ("png", "gif", "bmp")),
        *(("CMYK", suffix) for suffix in ("jpg", "tif")),
        *(("L", suffix) for suffix in ("jpg", "png", "pgm")),
        ("LA", "png"),
    ],
)
def test_colour_modes_give_the_clean_image(mode, suffix):
    (PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)).save(f"a.{suffix}")
    expected = np.asarray(PICTURE.convert("L").convert("RGB")) if mode[0] == "L" else BGR
    assert difference(read_image(f"a.{suffix}"), expected) < (5 if suffix == "webp" else 1)


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("grey", [False, True])
def test_sixteen_bit_images_give_the_clean_image(suffix, grey):
    clean = np.dstack([BGR[..., 0]] * 3) if grey else BGR
    cv2.imwrite(f"a.{suffix}", (clean[..., 0] if grey else clean).astype(np.uint16) * 257)
    assert np.array_equal(read_image(f"a.{suffix}"), clean)


def test_content_counts_rather_than_the_suffix():
    PICTURE.save("a.jpg", format="PNG")
    assert np.array_equal(read_image("a.jpg"), BGR)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
def test_a_cut_image_is_an_error(suffix):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    data = cv2.imencode(f".{suffix}", noise)[1].tobytes()
    Path(f"a.{suffix}").write_bytes(data[: len(data) // 2])
    with pytest.raises(EdgedetError, match=f"a.{suffix} is cut"):
        read_image(f"a.{suffix}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "GIF"])
def test_damaged_images_give_an_image_or_an_error(kind):
    chance, buffer = random.Random(0), io.BytesIO()
    PICTURE.save(buffer, kind)
    for _ in range(60):
        data = bytearray(buffer.getvalue())
        data[chance.randrange(min(len(data), 300))] = chance.randrange(256)
        Path("a").write_bytes(data)
        try:
            assert read_image("a").shape == (*image_size("a"), 3)
        except EdgedetError as error:
            assert len(str(error).splitlines()) == 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_an_image_over_the_limit_is_refused_from_its_header(side):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    rest = png_chunk(b"IDAT", b"") + png_chunk(b"IEND", b"")
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + rest)
    for read in (read_image, image_size):
        with pytest.raises(EdgedetError, match="over the limit of 175,000,000 pixels"):
            read("a.png")


def test_listing_is_in_natural_order():
    for name in ("10.jpg", "2.JPG", "b [1].Png"):
        Path(name).touch()
    assert [path.name for path in list_folder(".")] == ["2.JPG", "10.jpg", "b [1].Png"]


def test_writing():
    write_image("new/写真 [1].PNG", BGR)
    assert np.array_equal(read_image("new/写真 [1].PNG"), BGR)
    with pytest.raises(EdgedetError, match="format"):
        write_image("a.xyz", BGR)


@pytest.mark.parametrize("image", [BGR / 255, BGR[..., 0], BGR[:0], np.dstack([BGR, BGR[..., 0]])])
def test_only_bgr_bytes_are_written(image):
    with pytest.raises(EdgedetError, match=r"must be \(H, W, 3\) uint8"):
        write_image("a.png", image)
    assert not Path("a.png").exists()


def test_a_jpeg_without_its_end_marker_is_whole():
    for seed in range(20):
        noise = np.random.default_rng(seed).integers(0, 256, (40, 56, 3), np.uint8)
        data = cv2.imencode(".jpg", noise)[1].tobytes()
        Path("whole.jpg").write_bytes(data)
        Path("a.jpg").write_bytes(data[:-2])
        assert np.array_equal(read_image("a.jpg"), read_image("whole.jpg"))


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(("black", "white"), [(0, 1023), (0, 4095), (7000, 9000), (29000, 29510)])
def test_a_sensors_range_in_16_bits_gives_the_clean_image(suffix, grey, black, white):
    clean = np.random.default_rng(0).integers(0, 256, (150, 200, 1 if grey else 3))
    deep = np.rint(black + clean * (white - black) / 255).astype(np.uint16)
    deep[0, 0], deep[0, 1] = 65535, 0  # A hot pixel and a dead one.
    cv2.imwrite(f"a.{suffix}", deep)
    assert (read_image(f"a.{suffix}") == clean)[1:].all()


@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (18.5, 36.5), (-20, 40)])
def test_float_images_give_the_clean_image(black, white):
    clean = np.arange(256).reshape(16, 16)
    Image.fromarray((black + clean * (white - black) / 255).astype(np.float32)).save("a.tif")
    assert np.array_equal(read_image("a.tif")[..., 0], clean)


def test_a_tiff_with_webp_compression_is_read_or_called_unsupported():
    webp = io.BytesIO()
    PICTURE.save(webp, "WEBP", lossless=True)
    strip = webp.getvalue()
    tags = {256: 100, 257: 40, 258: 8, 259: 50001, 262: 2, 273: 8, 277: 3, 278: 40, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(strip))
    Path("a.tif").write_bytes(header + strip + struct.pack("<H", len(tags)) + entries + bytes(4))
    try:
        assert np.array_equal(read_image("a.tif"), BGR)
    except EdgedetError as error:
        assert "WebP compression, which is unsupported" in str(error)
