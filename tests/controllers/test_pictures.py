"""Whatever a camera or an editor made of an image, it reads as a viewer shows it."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import pictures

COLORS = np.array(
    [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[250, 250, 0], [0, 0, 0], [128, 128, 128]]], np.uint8
)
RGB = COLORS.repeat(16, 0).repeat(16, 1)
GRAY = RGB[:, :, 0]
IMAGE = Image.fromarray(RGB)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def viewed(image):
    found = pictures.read(image).rgb()
    assert found.mode == "RGB"
    return np.asarray(found)


def assert_looks_like(image, wanted, tolerance=0):
    wanted = wanted if wanted.ndim == 3 else np.dstack([wanted] * 3)
    forms = [image, Image.open(io.BytesIO(image))] if isinstance(image, bytes) else [image]
    for found in map(viewed, forms):
        assert found.shape == wanted.shape
        assert np.abs(found.astype(int) - wanted)[8::16, 8::16].max() <= tolerance


def test_a_buffer_that_was_just_saved_to_is_read_from_its_start():
    IMAGE.save(file := io.BytesIO(), "PNG")
    assert_looks_like(file, RGB)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_photo_is_upright(kind, orientation):
    (exif := Image.Exif())[274] = orientation
    wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(IMAGE, "PNG", exif=exif))))
    assert_looks_like(saved(IMAGE, kind, exif=exif.tobytes()), np.asarray(wanted), 8)


def test_a_photo_with_a_damaged_exif_tag_is_still_upright():
    orientation = struct.pack(">HHIHH", 274, 3, 1, 6, 0)
    resolution_as_text = struct.pack(">HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert_looks_like(saved(IMAGE, "JPEG", exif=exif), np.rot90(RGB, -1), 8)


def test_a_phones_heic_photo_is_upright():
    pillow_heif = pytest.importorskip("pillow_heif")
    (exif := Image.Exif())[274] = 6
    pillow_heif.from_bytes("RGB", IMAGE.size, IMAGE.tobytes()).save(file := io.BytesIO(), exif=exif.tobytes())
    assert np.abs(viewed(file.getvalue()).astype(int) - np.rot90(RGB, -1))[8::16, 8::16].max() <= 8


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "BMP"), ("P", "GIF"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("RGBA", "TGA")],
)
def test_every_color_mode(mode, kind):
    assert_looks_like(
        saved(IMAGE.quantize() if mode == "P" else IMAGE.convert(mode), kind), RGB, 16 if mode == "LAB" else 8
    )


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("dimming", [1, 300])
def test_sixteen_bits_are_scaled(kind, dimming):
    assert_looks_like(saved(Image.fromarray(GRAY.astype(np.uint16) * 257 // dimming), kind), GRAY / dimming, 1)


def test_floats_and_bits():
    assert_looks_like(saved(Image.fromarray(GRAY.astype(np.float32) / 255), "TIFF"), GRAY)
    assert_looks_like(saved(Image.fromarray(GRAY > 100), "PNG"), (GRAY > 100) * 255)


def test_what_is_transparent_is_white():
    is_black = (RGB == 0).all(2)
    cut_out, palette = np.where(is_black[:, :, None], 255, RGB), IMAGE.quantize()
    assert_looks_like(
        saved(Image.fromarray(np.dstack([RGB, ~is_black * np.uint8(255)])), "WEBP", lossless=True), cut_out
    )
    assert_looks_like(saved(IMAGE, "PNG", transparency=(0, 0, 0)), cut_out)
    assert_looks_like(saved(palette, "GIF", transparency=palette.getpixel((24, 24))), cut_out)
    assert_looks_like(
        saved(Image.fromarray(GRAY * np.uint16(257)), "PNG", transparency=0), np.where(is_black, 255, GRAY)
    )
    assert_looks_like(Image.fromarray(np.dstack([GRAY, np.full_like(GRAY, 128)])), GRAY / 2 + 127.5, 1)


def test_a_color_profile_is_applied():
    """This profile is sRGB with its red and blue primaries swapped."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_looks_like(saved(IMAGE, "PNG", icc_profile=swapped), RGB[:, :, ::-1], 2)
    assert_looks_like(saved(IMAGE, "PNG", icc_profile=profile), RGB)


def test_a_linear_png_is_brightened():
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100000))
    assert_looks_like(saved(IMAGE, "PNG", pnginfo=chunks), 255 * (RGB / 255) ** (1 / 2.2), 1)


def test_damaged_metadata_and_later_frames_are_passed_over():
    assert_looks_like(saved(IMAGE, "PNG", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense"), RGB)
    for kind in ("GIF", "PNG", "TIFF", "MPO"):
        assert_looks_like(saved(IMAGE, kind, save_all=True, append_images=[ImageOps.invert(IMAGE)]), RGB, 8)


def test_arrays():
    tensor = torch.tensor(RGB).permute(2, 0, 1)
    for array in (RGB, RGB / 255, RGB.astype(np.float32), RGB.astype(int), RGB * np.uint16(257), tensor, tensor / 255):
        assert_looks_like(array, RGB)
    for array in (GRAY, GRAY[None], GRAY[:, :, None]):
        assert_looks_like(array, GRAY)


def test_the_picture_is_a_copy():
    image = IMAGE.copy()
    image.getexif()[274], image.info["note"] = 1, "kept"
    picture = pictures.read(image)
    image.paste(0, (0, 0, 48, 32))
    assert np.array_equal(picture.rgb(), RGB) and image.info["note"] == "kept"
    assert picture.digest == pictures.read(RGB).digest != pictures.read(RGB.reshape(48, 32, 3)).digest


def claiming(width, height):
    """A PNG whose header gives this size."""
    data, header = saved(IMAGE, "PNG"), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "empty": (b"", "not an image"),
    "a web page": (b"<html></html>", "not an image"),
    "PostScript": (saved(IMAGE, "EPS"), "not an image"),
    "cut short": (saved(IMAGE, "PNG")[:80], "damaged or cut short"),
    "large": (claiming(10000, 9000), "more than 80,000,000 pixels"),
    "huge": (claiming(90000, 90000), "more than 80,000,000 pixels"),
    "thin": (Image.new("L", (1, 300)), "at most 200 times"),
    "normalized": (RGB / 128 - 1, "from 0.0 to 1.0"),
    "NaN": (RGB * np.nan, "from 0.0 to 1.0"),
    "many channels": (np.zeros((9, 9, 9)), "1 to 4 channels"),
    "a folder": (".", "not a file"),
    "a URL": ("https://example.invalid/a.png", "does not fetch"),
    "a number": (7, "pass a Pillow image"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_cannot_be_shown_is_refused(name):
    with pytest.raises(InvalidInputError, match=BAD[name][1]):
        viewed(BAD[name][0])


def test_decoding_leaves_the_warning_filters_of_other_threads_alone(monkeypatch):
    filters = list(warnings.filters)
    seen = []
    load = PngImagePlugin.PngImageFile.load_end
    monkeypatch.setattr(
        PngImagePlugin.PngImageFile, "load_end", lambda image: (seen.append(list(warnings.filters)), load(image))
    )
    viewed(saved(IMAGE, "PNG"))
    assert seen == [filters]
