"""Converts decoded images of any bit depth, colour profile and dynamic range to 8-bit sRGB."""

import io
import re
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

BACKGROUND = (255, 255, 255)  # the colour of transparent pixels
EXIF_ERRORS = (SyntaxError, ValueError, TypeError, struct.error)  # Pillow's, for malformed EXIF
_ADOBE_RGB = -1  # primaries that H.273 does not number
_PQ, _HLG = 16, 18  # transfer characteristics, as numbered by ITU-T H.273
_TO_SRGB_PRIMARIES = {  # matrices in linear light, by H.273 colour primaries: BT.2020 and Display P3
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
    _ADOBE_RGB: ((1.3984, -0.3984, 0.0), (0.0, 1.0, 0.0), (0.0, -0.0429, 1.0429)),
}
_HIGHLIGHT_KNEE = 0.8  # HDR luminance above this fraction of reference white is compressed
_CODE_PATTERNS = {  # the primaries and transfer in a header; Pillow exposes neither
    "AVIF": re.compile(rb"colrnclx(..)(..)", re.DOTALL),
    "PNG": re.compile(rb"\x00\x00\x00\x04cICP(.)(.)", re.DOTALL),
}
_HEADER_BYTES = 1 << 16
_ROWS_PER_BLOCK = 256  # bounds the memory of the floating-point conversion


class ColourSpace(NamedTuple):
    """A colour space that a file declares without an ICC profile. The default is sRGB."""

    primaries: int = 1  # this and `transfer` as numbered by ITU-T H.273
    transfer: int = 13
    gamma: float = 0  # above 0, the exponent that replaces `transfer`


def read_colour_space(image: Image.Image, path: Path) -> ColourSpace:
    if profile := image.info.get("nclx_profile"):
        return ColourSpace(profile["color_primaries"], profile["transfer_characteristics"])
    if image.format in _CODE_PATTERNS:
        with path.open("rb") as file:
            if match := _CODE_PATTERNS[image.format].search(file.read(_HEADER_BYTES)):
                return ColourSpace(*map(int.from_bytes, match.groups()))
    if (gamma := image.info.get("gamma")) and abs(1 / gamma - 2.2) > 0.1 and "srgb" not in image.info:
        return ColourSpace(gamma=1 / gamma)
    if image.format in ("JPEG", "MPO"):
        with suppress(KeyError, *EXIF_ERRORS):  # cameras mark Adobe RGB by this index of the DCF standard
            if image.getexif().get_ifd(ExifTags.IFD.Interop)[ExifTags.Interop.InteropIndex] == "R03":
                return ColourSpace(_ADOBE_RGB, gamma=2.2)
    return ColourSpace()


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Convert `image` to the mode L, LA, RGB, RGBA or CMYK."""
    if image.mode == "F":
        return Image.fromarray((np.nan_to_num(np.asarray(image)).clip(0, 1) * 255).round().astype(np.uint8))
    if image.mode.startswith("I"):
        values = np.asarray(image).clip(0)
        bits = max(int(values.max()).bit_length(), 8)
        # Cameras and scanners store 10 or 12 bits in 16 without scaling them, which would read as black.
        return Image.fromarray((values >> ((bits if bits <= 12 else max(bits, 16)) - 8)).astype(np.uint8))
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("1", "L", "LA") else "RGBA"
    else:
        mode = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    return image if image.mode == mode else image.convert(mode)


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None, space: ColourSpace) -> Image.Image:
    """Convert the 8-bit `image` to opaque sRGB. An HDR `space` takes precedence over `icc_profile`."""
    alpha = image.getchannel("A") if "A" in image.mode else None
    if alpha:
        image = image.convert(image.mode.removesuffix("A"))
    if space.transfer in (_PQ, _HLG) or (
        not icc_profile and (space.primaries in _TO_SRGB_PRIMARIES or space.gamma)
    ):
        image = Image.fromarray(_tone_map(np.array(image.convert("RGB")), space))
    elif icc_profile and (transform := _build_transform(icc_profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha) if alpha else image


def _tone_map(rgb: np.ndarray, space: ColourSpace) -> np.ndarray:
    """Convert uint8 `rgb` to sRGB in place, compressing HDR highlights without changing their hue."""
    signal = np.linspace(0, 1, 256)
    lookup = (signal**space.gamma if space.gamma else _decode_transfer(signal, space.transfer)).astype(
        np.float32
    )
    matrix = np.array(_TO_SRGB_PRIMARIES.get(space.primaries, np.eye(3)), np.float32)
    for start in range(0, len(rgb), _ROWS_PER_BLOCK):
        block = rgb[start : start + _ROWS_PER_BLOCK]
        linear = (lookup[block] @ matrix.T).clip(0)
        if space.transfer in (_PQ, _HLG):
            peak = linear.max(axis=2, keepdims=True).clip(_HIGHLIGHT_KNEE)
            excess, headroom = peak - _HIGHLIGHT_KNEE, 1 - _HIGHLIGHT_KNEE
            linear *= (_HIGHLIGHT_KNEE + headroom * excess / (excess + headroom)) / peak
        encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        block[:] = (encoded.clip(0, 1) * 255).round()
    return rgb


def _decode_transfer(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the linear light of `signal`, where 1 is reference white (ITU-R BT.2100 and BT.2408)."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        relative = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return np.asarray(relative * 10_000 / 203)
    if transfer == _HLG:
        scene = np.where(
            signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.559911) / 0.178833) + 0.284669) / 12
        )
        return np.asarray(scene**1.2 * 1_000 / 203)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


@lru_cache(maxsize=16)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB, and for a profile that is damaged or does not fit `mode`, as viewers do."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
