"""Images in the forms that people have them in, as the sRGB pixels that a viewer would show."""

import base64
import contextlib
import hashlib
import importlib.util
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from megaroll.base.errors import InvalidInputError
from megaroll.base.extras import install_hint

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # processors enlarge the short side, and the long one with it
MAX_FILE_BYTES = 512 << 20
# Pillow would also hand PostScript to Ghostscript, which runs it.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "ICO", "PSD", "QOI", "TGA")

_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_SRGB_GAMMA = 1 / 2.2
_PLAIN_SRGB = ("sRGB IEC61966", "sRGB built-in")  # converting from these would only add rounding


@dataclass(frozen=True)
class Picture:
    """A private copy of an image. A file stays compressed until its pixels are wanted."""

    digest: bytes
    content: bytes | Image.Image

    @property
    def num_bytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else 4 * self.content.width * self.content.height

    def as_file(self) -> bytes:
        """A file with the same pixels."""
        if isinstance(self.content, bytes):
            return self.content
        file = io.BytesIO()
        self.content.save(file, "PNG", compress_level=1, exif=b"")
        return file.getvalue()

    def rgb(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        with _decoding():
            return _as_viewed(_opened(self.content))


def read(image: Any) -> Picture:
    """From a Pillow image, a path, a data URL, bytes, an open file, an array, or an image of a `datasets` row."""
    if isinstance(image, Mapping) and image.keys() & {"bytes", "path"}:
        image = image.get("bytes") or image.get("path")
    if isinstance(image, Image.Image | np.ndarray | torch.Tensor):
        with _decoding():
            viewed = _as_viewed(image if isinstance(image, Image.Image) else _from_array(image))
        return Picture(hashlib.sha256(b"%d %d " % viewed.size + viewed.tobytes()).digest(), viewed)
    content = file_content(image)
    return Picture(hashlib.sha256(b"file " + content).digest(), content)


def is_file(value: Any) -> bool:
    return isinstance(value, io.IOBase | bytes | bytearray | memoryview | str | PathLike)


def file_content(file: Any) -> bytes:
    content = _content(file)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInputError(f"it has more than {MAX_FILE_BYTES:,} bytes; shrink it.")
    return content


def label(image: Any) -> str:
    """What to call an image in a message, if it has a name."""
    name = image if isinstance(image, str | PathLike) else getattr(image, "filename", "")
    return f" ({name!s:.200})" if name and not str(name).startswith("data:") else ""


def _content(image: Any) -> bytes:
    if isinstance(image, io.IOBase) and image.readable() and not image.closed:
        start = image.tell() if image.seekable() else None
        file: Any = image
        if start is not None:  # as Pillow does, since a buffer that was just saved to stands at its end
            file.seek(0)
        image = file.read(MAX_FILE_BYTES + 1)
        if start is not None:  # several prompts may name it
            file.seek(start)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | PathLike):
        raise InvalidInputError(f"it is a {type(image).__name__}; pass a Pillow image, a path, bytes or an array.")
    name = str(image)
    if name[:5].lower() == "data:":
        try:
            return base64.b64decode(name.partition(";base64,")[2] + "==")
        except ValueError:
            raise InvalidInputError("its data URL is not valid base64; encode it again.") from None
    if name.lower().startswith(("http://", "https://")):
        raise InvalidInputError("megaroll does not fetch URLs; download it, and pass the file or its bytes.")
    try:
        path = Path(url2pathname(urlparse(name).path) if name.startswith("file://") else name).expanduser()
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise InvalidInputError(f"it is not a file of at most {MAX_FILE_BYTES:,} bytes; name one.")
        return path.read_bytes()
    except InvalidInputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"it cannot be read ({getattr(error, 'strerror', error)}); check the path.") from None


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except InvalidInputError:
        raise
    except Image.DecompressionBombError:
        raise InvalidInputError(f"it has more than {MAX_PIXELS:,} pixels; shrink it.") from None
    except Exception as error:  # decoders of damaged bytes can raise anything
        raise InvalidInputError(f"it is damaged or cut short ({error!s:.100}); save it again.") from error


def _opened(content: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        if content[4:8] != b"ftyp" or content[8:12] not in _HEIF_BRANDS:
            raise InvalidInputError("it is not an image, or is damaged; save it as JPEG, PNG or WebP.") from None
    if importlib.util.find_spec("pillow_heif") is None:
        raise InvalidInputError(f"it is a HEIC file; {install_hint('heic')}, or save it as JPEG.")
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(content))


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidInputError(f"it is {width:,} x {height:,}, which is more than {MAX_PIXELS:,} pixels; shrink it.")
    if not width * height or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidInputError(
            f"it is {width:,} x {height:,}, and a side may be at most {MAX_ASPECT_RATIO} times the other; crop it."
        )


def _from_array(array: Any) -> Image.Image:
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 3 and array.shape[2] > 4 >= array.shape[0]:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or array.dtype.kind not in "buif":
        raise InvalidInputError(
            f"it is an array of shape {list(array.shape)} and type {array.dtype}; "
            "pass numbers of shape [height, width], with 1 to 4 channels first or last."
        )
    check_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        low = array.min()
        high = array.max()
        is_fraction = array.dtype.kind in "bf" and high <= 1.001
        white = 1 if is_fraction else 65535 if array.dtype == np.uint16 else 255
        if not (low >= -0.001 and high <= white + 0.001):
            raise InvalidInputError(
                f"its values run from {low} to {high}; give them from 0 to 255, or from 0.0 to 1.0."
            )
        array = _eight_bits(array, white)
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)


def _eight_bits(values: np.ndarray, white: float) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float32) * (255 / white)).clip(0, 255).round().astype(np.uint8)


def _as_viewed(image: Image.Image) -> Image.Image:
    """A copy of the image's current frame: upright, in sRGB, and on a white background."""
    check_size(*image.size)
    image.load()
    orientation = 1
    with contextlib.suppress(Exception):  # a viewer shows an image whose metadata is damaged
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    colors, alpha = _split_alpha(image)
    viewed = _in_srgb(colors, image.info)
    if alpha is not None:
        viewed = Image.composite(viewed, Image.new("RGB", viewed.size, "white"), alpha)
    # Only the orientation is passed on: exif_transpose rewrites all other EXIF tags, and raises on a damaged one.
    viewed.info = {}
    viewed.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(viewed, in_place=True)
    return viewed


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colors in 8 bits, and the opacity if there is any."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        key = image.info.get("transparency")
        colors = Image.fromarray(_eight_bits(values, _white_level(image, np.nanmax(values))))
        return colors, None if key is None else Image.fromarray(values != key)
    if not image.has_transparency_data:
        return image, None
    image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
    return image.convert(image.mode[:-1]), image.getchannel("A")


def _white_level(image: Image.Image, high: float) -> float:
    """The value of white in an image of wide integers or floats: from its format, or else from its maximum, `high`."""
    if image.mode == "F":
        if high <= 1.001:
            return 1
    elif image.mode.startswith("I;16") or image.format in ("PNG", "PPM"):
        return 65535
    return 255 if high <= 255 else max(65535, high)


def _in_srgb(colors: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """The colors converted to sRGB, always as a new image."""
    if info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # a viewer passes over a profile that does not fit
            profile = ImageCms.ImageCmsProfile(io.BytesIO(info["icc_profile"]))
            if not ImageCms.getProfileDescription(profile).startswith(_PLAIN_SRGB):
                source = colors if colors.mode in ("L", "RGB", "CMYK") else colors.convert("RGB")
                converted = ImageCms.profileToProfile(source, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
                assert converted is not None
                return converted
    elif "srgb" not in info and info.get("gamma", 0) > 0 and abs(info["gamma"] - _SRGB_GAMMA) > 0.01:  # a PNG's
        return colors.convert("RGB").point(lambda level: round(255 * (level / 255) ** (_SRGB_GAMMA / info["gamma"])))
    return colors.convert("RGB")
