import csv
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from anchorcomp.data.images import UnreadableImageError, decode_photo, read_image, read_trimmed_image
from anchorcomp.data.measurement import measure_photo
from anchorcomp.data.synthetic.scenes import render_scene

PHOTO = render_scene("desert", 1, (192, 128)).image
Transpose = Image.Transpose
# What a camera stores under each EXIF orientation, given the upright image.
STORED = {
    1: None,
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_90,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_270,
}


def save_image(path, image=PHOTO, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def compute_mean_error(a, b):
    return np.abs(a.astype(float) - b).mean()


def create_wide_gamut_profile():
    """sRGB's profile with Display P3's primaries, and a description that no longer says sRGB."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    p3 = {
        b"rXYZ": (0.5151, 0.2412, -0.001),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, primary in p3.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in primary))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_exif_orientation_gives_the_upright_pixels_and_anchor(tmp_path, orientation, suffix):
    stored, exif = Image.fromarray(PHOTO), Image.Exif()
    exif[0x0112] = orientation
    stored = stored if STORED[orientation] is None else stored.transpose(STORED[orientation])
    path = save_image(tmp_path / f"rotated.{suffix}", stored, exif=exif, lossless=True)
    measurement = measure_photo(path, "skyline")
    assert np.array_equal(read_trimmed_image(path), PHOTO)
    assert (measurement.width, measurement.height) == (192, 128)
    assert measurement.anchor == measure_photo(save_image(tmp_path / "upright.png"), "skyline").anchor


@pytest.mark.parametrize("kind", ["cmyk", "wide gamut", "translucent"])
def test_other_colour_spaces_give_the_srgb_copys_pixels_and_anchor(tmp_path, kind):
    image = Image.fromarray(PHOTO)
    if kind == "cmyk":
        path = save_image(tmp_path / "a.jpg", image.convert("CMYK"), quality=95)
    elif kind == "wide gamut":
        profile = create_wide_gamut_profile()
        (tmp_path / "wide.icc").write_bytes(profile)
        stored = ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), str(tmp_path / "wide.icc"))
        assert compute_mean_error(np.array(stored), PHOTO) > 4
        path = save_image(tmp_path / "a.png", stored, icc_profile=profile)
    else:
        image.putalpha(254)
        path = save_image(tmp_path / "a.png", image)
    assert compute_mean_error(read_image(path), PHOTO) < 2
    expected = measure_photo(save_image(tmp_path / "srgb.png"), "skyline").anchor
    assert measure_photo(path, "skyline").anchor[0] == pytest.approx(expected[0], abs=0.01)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_become_white(tmp_path, mode):
    image = Image.new(mode, (20, 20), 0)
    assert (
        read_image(
            save_image(tmp_path / "a.png", image, **({"transparency": 0} if mode == "P" else {}))
        ).min()
        == 255
    )


def test_a_damaged_colour_profile_is_ignored(tmp_path):
    assert np.array_equal(read_image(save_image(tmp_path / "a.png", icc_profile=b"not a profile")), PHOTO)


@pytest.mark.parametrize("peak", [1023, 4095, 65535])
def test_16_bit_greys_keep_their_tones(tmp_path, peak):
    ramp = np.tile(np.linspace(0, 1, 256), (16, 1))
    rgb = read_image(save_image(tmp_path / "a.png", (ramp * peak).astype(np.uint16)))
    assert np.abs(rgb[..., 0] - ramp * 255).max() <= 1


@pytest.mark.parametrize("min_side", [None, 128])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "avif", "heic"])
def test_a_file_that_is_truncated_is_refused_at_any_size(tmp_path, suffix, min_side):
    path = save_image(tmp_path / f"a.{suffix}", Image.fromarray(PHOTO).resize((384, 256)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    with pytest.raises(UnreadableImageError, match="damaged"):
        read_image(path, min_side)


@pytest.mark.parametrize(
    ("content", "reason"), [(b"", "empty"), (b"<html>", "not an image"), (None, "No such")]
)
def test_a_file_that_is_not_an_image_is_named_with_the_reason(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=rf"a\.jpg: .*{reason}"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = bytearray(save_image(tmp_path / "a.png").read_bytes())
    struct.pack_into(">2I", content, 16, side, side)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableImageError, match="250 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("min_side", [None, 64, 200, 900])
def test_every_decoding_size_shows_the_same_content_without_bars(tmp_path, suffix, min_side):
    inner = Image.fromarray(PHOTO).resize((1200, 800))
    path = save_image(tmp_path / f"a.{suffix}", np.pad(inner, ((96, 96), (0, 0), (0, 0))), compress_level=1)
    photo = decode_photo(path, min_side)
    assert (photo.width, photo.height) == (1200, 800)
    assert min(min_side or 800, 800) <= len(photo.rgb) <= 4 * (min_side or 800)
    assert compute_mean_error(photo.rgb, np.array(inner.resize(photo.rgb.shape[1::-1]))) < 4
    assert min(photo.rgb[0].mean(), photo.rgb[-1].mean()) > 80


def test_ordinary_files_of_every_kind_become_upright_8_bit_rgb(shared):
    directory = shared / "data" / "formats"
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        rgb = read_trimmed_image(directory / row["file"])
        assert rgb.shape == (int(row["upright_height"]), int(row["upright_width"]), 3), row["file"]
        assert rgb.dtype == np.uint8 and rgb.std() > 1, row["file"]
    upright, *rotated = (read_image(directory / f"exif_orientation_{n}.jpg", 128) for n in range(1, 9))
    assert all(compute_mean_error(upright, other) < 4 for other in rotated)


def test_a_malformed_exif_tag_does_not_prevent_rotation(tmp_path):
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert read_image(save_image(tmp_path / "a.jpg", exif=exif)).shape == (192, 128, 3)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_read(tmp_path, progressive):
    path = save_image(tmp_path / "a.jpg", progressive=progressive)
    expected = read_image(path)
    path.write_bytes(path.read_bytes()[:-2])
    assert np.array_equal(read_image(path), expected)


@pytest.mark.parametrize("suffix", ["png", "webp", "jp2", "ppm", "tga"])
def test_unusual_formats_and_metadata_give_the_same_pixels(tmp_path, suffix):
    (info := PngImagePlugin.PngInfo()).add_text("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    path = save_image(tmp_path / f"a.{suffix}", exif=b"Exif\0\0malformed", pnginfo=info, lossless=True)
    assert np.array_equal(read_image(path), PHOTO)


def decode_srgb(rgb):
    return np.where(rgb <= 10, rgb / 255 / 12.92, ((rgb / 255 + 0.055) / 1.055) ** 2.4)


def test_a_png_gamma_is_applied(tmp_path):
    (info := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100_000))
    path = save_image(tmp_path / "a.png", (decode_srgb(PHOTO) * 255).round().astype(np.uint8), pnginfo=info)
    assert compute_mean_error(read_image(path), PHOTO) < 1


def test_a_camera_jpeg_in_adobe_rgb_without_a_profile_is_converted(tmp_path):
    to_adobe_rgb = np.array([[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]])
    stored = ((decode_srgb(PHOTO) @ to_adobe_rgb.T) ** (1 / 2.2) * 255).round().astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    path = save_image(tmp_path / "a.jpg", stored, exif=exif, quality=100, subsampling=0)
    assert compute_mean_error(read_image(path), PHOTO) < 1 < 3 < compute_mean_error(stored, PHOTO)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped_to_the_colours_of_its_srgb_copy(tmp_path, transfer):
    expected = (PHOTO * 0.85).astype(np.uint8)  # below the highlights, which are compressed
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = decode_srgb(expected) @ to_bt2020.T * 203
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((107 + 2413 * power) / (128 + 2392 * power)) ** (2523 / 32)
    else:
        scene = (nits / 1_000) ** (1 / 1.2)
        logarithmic = 0.178833 * np.log((12 * scene).clip(1) - 0.284669) + 0.559911
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    heif = pillow_heif.from_bytes("RGB;16", (192, 128), (signal * 65535).round().astype("<u2").tobytes())
    codes = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    heif.save(tmp_path / "a.hif", quality=95, save_nclx_profile=True, full_range_flag=1, **codes)
    assert compute_mean_error(read_image(tmp_path / "a.hif"), expected) < 4
    (info := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, transfer, 0, 1]))
    path = save_image(tmp_path / "a.png", (signal * 255).round().astype(np.uint8), pnginfo=info)
    assert compute_mean_error(read_image(path), expected) < 4
