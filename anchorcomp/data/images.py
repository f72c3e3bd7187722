"""Reads an image file of any common format as upright 8-bit sRGB, and recognises anchorcomp's outputs."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from anchorcomp.composition.types import Window
from anchorcomp.data.bars import find_content_box, has_dark_edge
from anchorcomp.data.colour import EXIF_ERRORS, convert_to_8_bits, convert_to_srgb, read_colour_space
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import atomic_write

MAX_PIXELS = 250_000_000
FULL_WINDOW: Window = (0, 0, 1, 1)
PNG_METADATA_KEY = "anchorcomp"  # the text chunk of every generated image and contact sheet
_OVERLAY_SOFTWARE = "anchorcomp overlay"  # the EXIF Software tag of every overlay
_TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MIN_DECODED_SIDE = 128  # at this size the thinnest bar still fills the outermost pixel
_BAR_SEARCH_SIDE = 1024

pillow_heif.register_heif_opener(decode_threads=1)
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write XMP above the default of 1 MiB


class UnreadableImageError(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass(frozen=True, slots=True, eq=False)
class DecodedPhoto:
    rgb: np.ndarray  # uint8 [H, W, 3], possibly downscaled
    width: int  # at the file's resolution
    height: int
    window: Window = FULL_WINDOW  # the part of the upright image inside the bars

    @property
    def is_full_size(self) -> bool:
        return self.rgb.shape[:2] == (self.height, self.width)


def read_image(path: Path, min_side: int | None = None) -> np.ndarray:
    """Return uint8 [H, W, 3]. With `min_side`, downscale a large image to a short side of at least that."""
    return _decode_image(path, min_side).rgb


def read_trimmed_image(path: Path, min_side: int | None = None) -> np.ndarray:
    """Return `read_image` without black bars. Anchors and skylines are relative to this image."""
    return decode_photo(path, min_side).rgb


def read_center_crop(path: Path, size: tuple[int, int]) -> np.ndarray:
    """Return the largest centred crop of `read_trimmed_image` that scales to `size` (width, height)."""
    image = Image.fromarray(read_trimmed_image(path, max(size)))
    return np.array(ImageOps.fit(image, size, Image.Resampling.LANCZOS))


def decode_photo(path: Path, min_side: int | None = None) -> DecodedPhoto:
    """Return `read_trimmed_image` with its size and position in the file.

    Bars are detected at one resolution, so every `min_side` gives the same part of the photo.
    """
    photo = _decode_image(path, min_side)
    if not has_dark_edge(photo.rgb):
        return photo
    is_small = min(photo.width, photo.height) < 2 * _BAR_SEARCH_SIDE
    searched = photo if is_small and photo.is_full_size else _decode_image(path, _BAR_SEARCH_SIDE)
    height, width = searched.rgb.shape[:2]
    box = np.divide(find_content_box(searched.rgb), (width, height, width, height))
    for source in (photo, searched):
        cropped = _crop_photo(source, box)
        if source.is_full_size or (min_side and min(cropped.rgb.shape[:2]) >= min_side):
            return cropped
    return _crop_photo(_decode_image(path, None), box)


def _crop_photo(photo: DecodedPhoto, box: np.ndarray) -> DecodedPhoto:
    """Crop to the pixels that are wholly inside `box`: left, top, right and bottom, as fractions."""
    left, top, right, bottom = (box * (photo.rgb.shape[1::-1] * 2)).round(6)
    rgb = photo.rgb[int(np.ceil(top)) : int(bottom), int(np.ceil(left)) : int(right)]
    width, height = ((box[2:] - box[:2]) * (photo.width, photo.height)).round().astype(int).tolist()
    return DecodedPhoto(np.ascontiguousarray(rgb), width, height, tuple(box.tolist()))


def _decode_image(path: Path, min_side: int | None) -> DecodedPhoto:
    try:
        return _decode_content(path, min_side)
    except UnreadableImageError:
        if content := _restore_jpeg_end(path):
            return _decode_content(path, min_side, content)
        raise


def _restore_jpeg_end(path: Path) -> bytes | None:
    """Return the JPEG at `path` with an end marker, if it lacks nothing else; otherwise None.

    Its image data is complete if bytes that are inserted before the marker change no pixel.
    """
    with suppress(OSError, UnreadableImageError), Path(path).open("rb") as file:
        if file.read(2) == _JPEG_START:
            content = _JPEG_START + file.read()
            restored, padded = content + _JPEG_END, content + bytes(range(1, 255)) + _JPEG_END
            first, second = (_decode_content(path, None, variant).rgb for variant in (restored, padded))
            if np.array_equal(first, second):
                return restored
    return None


def _decode_content(path: Path, min_side: int | None, content: bytes | None = None) -> DecodedPhoto:
    min_side = min_side and max(min_side, _MIN_DECODED_SIDE)
    with open_image(path, content) as image:
        long_side, short_side = sorted(image.size, reverse=True)
        colour_space = read_colour_space(image, Path(path))
        if min_side:
            image.draft(None, (min_side, min_side))
        upright = apply_exif_orientation(image)
        icc_profile = upright.info.get("icc_profile")
        upright = convert_to_8_bits(upright)
        if min_side and (factor := min(upright.size) // min_side) > 1:
            size = round(upright.width / factor), round(upright.height / factor)
            upright = upright.resize(size, Image.Resampling.BOX)
        rgb = np.array(convert_to_srgb(upright, icc_profile, colour_space))
    width, height = (long_side, short_side) if rgb.shape[1] >= rgb.shape[0] else (short_side, long_side)
    return DecodedPhoto(rgb, width, height)


@contextmanager
def open_image(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    """Open `path`, or `content` in its place. Any failure to open or decode raises UnreadableImageError."""
    size_reason = f"it has more than {MAX_PIXELS // 10**6} megapixels; scale it down"
    try:
        with Image.open(io.BytesIO(content) if content else path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImageError(path, size_reason)
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(path, size_reason) from error
    except UnidentifiedImageError as error:
        reason = (
            "it is not an image, or its header is damaged" if Path(path).stat().st_size else "it is empty"
        )
        raise UnreadableImageError(path, reason) from error
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # decoders report damage with exceptions of many types
        reason = getattr(error, "strerror", None) or f"it is damaged or truncated ({str(error).strip()})"
        raise UnreadableImageError(path, reason) from error


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(*EXIF_ERRORS):
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return `image` upright. `ImageOps.exif_transpose` rewrites EXIF, and fails on a malformed tag."""
    image.load()  # loading a TIFF applies its orientation and removes the tag
    transpose = get_exif_transpose(image)
    return image if transpose is None else image.transpose(transpose)


def save_overlay(path: Path, rgb: np.ndarray) -> None:
    """Write `rgb` to the PNG, JPEG or WebP file `path`, tagged so that it is never read as a photo."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _OVERLAY_SOFTWARE
    with atomic_write(path) as temporary_path:
        Image.fromarray(rgb).save(temporary_path, quality=92, exif=exif)


def is_overlay(path: Path) -> bool:
    """Return whether `save_overlay` wrote `path`."""
    return _read_output_tag(path) == _OVERLAY_SOFTWARE


def is_anchorcomp_output(path: Path) -> bool:
    """Return whether `path` is an overlay, a generated image or a contact sheet."""
    return bool(_read_output_tag(path))


def _read_output_tag(path: Path) -> str:
    """Return the tag that anchorcomp wrote in the header of `path`, or "". Decodes no pixels."""
    try:
        with open_image(path) as image:
            if _OVERLAY_SOFTWARE.encode() in (image.info.get("exif") or b""):
                return _OVERLAY_SOFTWARE
            return PNG_METADATA_KEY if PNG_METADATA_KEY in image.info else ""
    except UnreadableImageError:
        return ""
