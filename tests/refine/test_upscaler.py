import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import default_collate

from anchorcomp.composition.types import SKYLINE_COLUMNS, Anchor, Detection
from anchorcomp.data.images import read_image
from anchorcomp.evaluation.refiner_baselines import ImageToImage, upscale_bicubic
from anchorcomp.model.base import Base
from anchorcomp.refine import tiles as tiles_module
from anchorcomp.refine.tiles import Tile, iter_tiles
from anchorcomp.refine.upscaler import Upscaler
from anchorcomp.utils.errors import UserError

SLOPE = Detection(Anchor(0.5, 0.9, 0.3, 0.1), np.linspace(0.3, 0.7, SKYLINE_COLUMNS, dtype=np.float32))


def load_upscaler(settings, name="refiner"):
    return Upscaler.load(Base(settings.base_source), settings.output_directory / "adapters" / name)


@pytest.fixture(scope="module")
def upscaler(refined):
    return load_upscaler(refined)


@pytest.fixture(scope="module")
def scene(refined):
    return read_image(next(refined.photo_directory.glob("desert/*")))[::2, ::2]


def patch_detector(monkeypatch, detection):
    monkeypatch.setattr(tiles_module, "load_detector", lambda name: lambda rgb: detection)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (5, 40), (37, 23)])
def test_any_size_is_doubled_with_or_without_a_horizon(upscaler, height, width):
    output = upscaler.upscale(np.full((height, width, 3), 90, np.uint8), "", 0)
    assert (output.shape, output.dtype) == ((2 * height, 2 * width, 3), np.uint8)
    assert abs(output.mean() - 90) < 10


def test_content_is_preserved_and_the_seed_determines_the_detail(upscaler, scene):
    first, again, other = (upscaler.upscale(scene, "desert", seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert not np.array_equal(first, upscaler.upscale(scene, "desert", 1, generated=False))
    assert 0 < np.abs(first.astype(int) - upscale_bicubic(scene)).mean() < 8


@pytest.mark.parametrize(("name", "uses_horizon"), [("refiner", True), ("refiner-no-anchor", False)])
def test_skyline_changes_the_output_unless_ablated(refined, scene, monkeypatch, name, uses_horizon):
    upscaler, results = load_upscaler(refined, name), []
    for detection in (SLOPE, Detection(SLOPE.anchor, SLOPE.skyline - 0.2)):
        patch_detector(monkeypatch, detection)
        results.append(upscaler.upscale(scene, "", 0))
    assert np.array_equal(*results) != uses_horizon


def test_each_tile_receives_its_crop_of_the_regions_and_the_noise(upscaler, monkeypatch):
    patch_detector(monkeypatch, SLOPE)
    source, side = (
        tiles_module.TileSource(np.zeros((60, 90, 3), np.uint8), 0, is_generated=True),
        upscaler.tile_size // 2,
    )
    skyline = 60 * np.interp(
        (np.arange(90) + 0.5) / 90 * SKYLINE_COLUMNS - 0.5, np.arange(SKYLINE_COLUMNS), SLOPE.skyline
    )
    offsets = np.array(upscaler.refiner.adapter.settings.places) * side
    below = np.arange(60)[:, None] + 0.5 - skyline
    whole = np.stack([np.interp(below, offsets, one_hot) for one_hot in np.eye(len(offsets))], axis=-1)
    unet_regions = []
    adapter = upscaler.refiner.adapter
    hook = upscaler.refiner.model.register_forward_pre_hook(
        lambda _, args: unet_regions.append(adapter.condition.rasterize_regions(args[3], (side, side)))
    )
    upscaler.upscale(source.rgb, "", 0)
    hook.remove()
    tiles = [tile for tile, _ in iter_tiles(90, 60, side)]
    expected = np.stack([tile.crop_array(whole) for tile in tiles])
    head_regions = upscaler.refiner.rasterize_regions(
        default_collate([*map(source.create_inputs, tiles)])
    ).movedim(1, -1)
    for actual in (torch.cat(unet_regions), head_regions):
        np.testing.assert_allclose(actual, expected, atol=0.02)
    first, second = (source.create_inputs(Tile(left, 3, side)).noise for left in (0, 5))
    assert torch.equal(first[..., 5:], second[..., :-5])


def test_no_seam_when_the_head_output_differs_between_tiles(refined):
    upscaler, generator = load_upscaler(refined), torch.Generator().manual_seed(0)
    upscaler.refiner.adapter.head.register_forward_hook(
        lambda _, __, added: 0.3 * torch.rand(len(added), 1, 1, 1, generator=generator).expand_as(added)
    )
    output = upscaler.upscale(np.full((50, 70, 3), 90, np.uint8), "", 0).astype(int)
    steps = max(np.abs(np.diff(output, axis=axis)).max() for axis in (0, 1))
    assert steps < np.ptp(output) / 3


def test_memory_depends_on_the_tile_size_and_not_the_image_size(refined, monkeypatch):
    monkeypatch.setattr("anchorcomp.refine.upscaler.MAX_BATCH_PIXELS", 32 * 32 * 16)
    monkeypatch.setattr(tiles_module, "NOISE_PERIOD", 31)
    upscaler, largest = load_upscaler(refined), {}

    def record_size(layer, _, output):
        if isinstance(output, torch.Tensor):
            largest[layer] = max(largest.get(layer, 0), output.numel())

    for layer in (*upscaler.refiner.model.modules(), *upscaler.refiner.vae.modules()):
        layer.register_forward_hook(record_size)
    measurements = []
    for side in (64, 64, 192):  # the first warms the caches
        rgb = np.zeros((side, side, 3), np.uint8)
        tracemalloc.start()  # it sees NumPy's arrays, and the hooks see torch's
        output = upscaler.upscale(rgb, "", 0)
        measurements.append((dict(largest), tracemalloc.get_traced_memory()[1] - output.nbytes))
        tracemalloc.stop()
    _, (small_layers, small_peak), (large_layers, large_peak) = measurements
    assert large_layers == small_layers and upscaler.refiner.vae.decoder in large_layers
    assert large_peak - small_peak < output.nbytes / 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absent", "has no refiner.json"),
        ("newer", "format version 9"),
        ("cut", "damaged"),
        ("other", "1 missing"),
    ],
)
def test_invalid_refiner_directory_is_named(refined, tmp_path, fault, message):
    directory = shutil.copytree(refined.output_directory / "adapters/refiner", tmp_path / "copy")
    config_path, weights = directory / "refiner.json", directory / "refiner.safetensors"
    if fault == "absent":
        config_path.unlink()
        weights.unlink()  # which holds the configuration too
    elif fault == "newer":
        config_path.write_text(json.dumps({"version": 9}))
    elif fault == "cut":
        weights.write_bytes(weights.read_bytes()[:100])
    else:
        save_file({k: v.clone() for k, v in load_file(weights).items() if k != "head.last.bias"}, weights)
    with pytest.raises(UserError, match=f"copy.*{message}"):
        Upscaler.load(Base(refined.base_source), directory)


def test_requested_horizon_is_used_only_when_none_is_detected(upscaler, scene, monkeypatch):
    def depends_on_horizon():
        high, low = (upscaler.upscale(scene, "desert", 0, horizon=height) for height in (0.2, 0.8))
        return not np.array_equal(high, low)

    patch_detector(monkeypatch, SLOPE)
    assert not depends_on_horizon()
    patch_detector(
        monkeypatch, Detection(Anchor(0.5, 0, 0.3, 0.1), np.full(SKYLINE_COLUMNS, np.nan, np.float32))
    )
    assert depends_on_horizon()


def test_different_base_gives_a_warning(refined, tmp_path):
    other = shutil.copytree(refined.base_source, tmp_path / "base")
    (other / "unet/notes.txt").write_text("fine-tuned")
    with pytest.warns(UserWarning, match="trained on another base"):
        Upscaler.load(Base(str(other)), refined.output_directory / "adapters/refiner")


def test_image_to_image_loads_without_the_components_that_are_not_downloaded(base_of, tmp_path):
    base = shutil.copytree(base_of(), tmp_path / "base")
    index = json.loads((base / "model_index.json").read_bytes())
    index["feature_extractor"] = ["transformers", "CLIPImageProcessor"]
    (base / "model_index.json").write_text(json.dumps(index))
    assert ImageToImage(str(base), 0.1, 2).upscale(np.zeros((16, 16, 3), np.uint8), "", 0).shape == (
        32,
        32,
        3,
    )


def test_flow_matching_base_is_refused_by_name(refined, base_of):
    base = Base(str(base_of("flux2")))
    with pytest.raises(UserError, match=f"needs a UNet base.*{base.family.title}"):
        Upscaler.load(base, refined.output_directory / "adapters/refiner")


def test_tensor_names_are_those_of_release_0_2():
    experiment = Path(__file__).parents[1] / "stored/version-0.2.0/experiment"
    upscaler = Upscaler.load(
        Base(str(experiment / "base"), torch.device("cpu")), experiment / "adapters/refiner"
    )
    expected = load_file(experiment / "adapters/refiner/refiner.safetensors")
    torch.testing.assert_close(upscaler.refiner.adapter.export_weights(), expected, atol=0, rtol=0)
