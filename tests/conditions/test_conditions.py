from dataclasses import replace

import numpy as np
import pytest
import torch

from anchorcomp.composition.types import OUTLINE_POINTS, Anchor, Box, Composition, Layout
from anchorcomp.conditions import get_condition
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.model.encoders import compute_fourier_features
from anchorcomp.steering.adapter import list_grids
from anchorcomp.utils.errors import UserError
from tests.tensors import encode_compositions

ANCHOR, BOX = Anchor(0.667, 0.9, 0.3, 0.15), Box(0.667, 0.333, 0.2, 0.3)
CLASSES = ["sky", "house", "ocean"]


def create_condition(name, **options):
    return get_condition(name, AdapterSettings(frequencies=4, **options), CLASSES)


def rasterize(condition, grid, *compositions):
    return condition.rasterize_regions(encode_compositions(condition, *compositions), grid)


def compute_tokens(condition, composition):
    torch.manual_seed(0)
    return condition.create_encoder(16)(encode_compositions(condition, composition))[0]


def create_horizon(height):
    return Composition(replace(ANCHOR, horizon_y=height))


def create_corner_layout(name="house", background="sky", rows=25):
    regions = np.full((100, 200), 2, np.uint8)
    regions[:rows, :50] = 1
    return Composition(layout=Layout(regions, (name, background)))


def test_an_unknown_condition_is_named_with_the_nearest():
    with pytest.raises(UserError, match=r"condition=layuot .*Did you mean layout"):
        get_condition("layuot")


def test_fourier_features_are_the_values_then_each_ones_sines_and_cosines():
    features = compute_fourier_features(torch.tensor([0.125, 0.9, 0.3, 0.15]), 16)
    assert len(features) == 132
    assert features[:6].tolist() == pytest.approx([0.125, 0.9, 0.3, 0.15, 0.5**0.5, 1])
    assert features[20].item() == pytest.approx(0.5**0.5)


def test_lowering_the_horizon_lowers_the_bands_by_as_many_rows():
    condition = create_condition("horizon", places=[-0.3, -0.05, 0.05, 0.3])
    high, low, shifted = rasterize(condition, (16, 3), *map(create_horizon, (0.25, 0.5, 0.51)))
    torch.testing.assert_close(low[4:], high[:-4])
    torch.testing.assert_close(high.sum(-1), torch.ones(16, 3))
    assert low[:, 0].argmax(-1)[[0, 7, 8, 15]].tolist() == [0, 1, 2, 3]
    assert (shifted - low).abs().max() > 0.03  # a shift smaller than a row


@pytest.mark.parametrize(("follows_outline", "expected"), [(True, [6, 6, 2, 2]), (False, [4, 4, 4, 4])])
def test_the_bands_follow_the_outline_if_the_adapter_does(follows_outline, expected):
    composition = replace(create_horizon(0.5), outline=np.repeat([0.25, 0.75], OUTLINE_POINTS // 2))
    condition = create_condition("horizon", places=[-0.01, 0.01], outline=follows_outline)
    assert rasterize(condition, (8, 4), composition)[0, ..., 1].sum(0).tolist() == expected


def test_the_boxs_regions_have_its_centre_and_area_and_the_bands_have_the_rest():
    (weights,) = rasterize(
        create_condition("subject", places=[-0.1, 0.1]), (17, 32), Composition(ANCHOR, BOX)
    )
    inside = weights[..., :9].sum(-1)
    centre = [
        inside.sum(axis) @ (torch.arange(size) + 0.5) / size / inside.sum()
        for axis, size in enumerate((32, 17))
    ]
    assert centre == pytest.approx([BOX.x, BOX.y], abs=0.003)
    assert inside.mean().item() == pytest.approx(BOX.width * BOX.height, abs=1e-5)
    torch.testing.assert_close(weights.sum(-1), torch.ones(17, 32))
    assert weights[[0, -1, 3, 7], [0, 0, 18, 24]].argmax(-1).tolist() == [9, 10, 0, 8]


@pytest.mark.parametrize(("offsets", "box_token_count"), [([-0.1, 0.1], 9), ([], 1)])
def test_an_omitted_part_has_zero_tokens_and_the_other_is_unchanged(offsets, box_token_count):
    both, no_subject, no_horizon = (
        compute_tokens(create_condition("subject", places=offsets), Composition(*parts))
        for parts in ((ANCHOR, BOX), (ANCHOR, None), (None, BOX))
    )
    assert both.any(1).all()
    assert not no_subject[:box_token_count].any() and not no_horizon[box_token_count:].any()
    torch.testing.assert_close(no_subject + no_horizon, both)


def test_the_skyline_keeps_its_median_with_a_subject_standing_on_it():
    outline = ANCHOR.horizon_y + np.linspace(-0.1, 0.1, OUTLINE_POINTS)[::-1]
    composition = Composition(ANCHOR, Box(0.375, 0.65, 0.25, 0.5), outline=outline)
    silhouette = create_condition("subject").adjust_outline(composition).outline.copy()
    silhouette[8:16] = 0.4
    assert np.median(silhouette) == pytest.approx(ANCHOR.horizon_y, abs=1e-6)


@pytest.mark.parametrize(
    "grids", [[(67, 128), (34, 64), (17, 32), (9, 16)], [(50, 96), (25, 48), (13, 24), (7, 12)]]
)
def test_a_top_left_region_stays_top_left_where_halving_rounds_up(grids):
    assert list_grids(grids[0], 4) == grids
    for grid in grids:
        (weights,) = rasterize(create_condition("layout", regions=True), grid, create_corner_layout())
        vertical, horizontal = ((0.25 * size - torch.arange(size)).clamp(0, 1) for size in grid)
        torch.testing.assert_close(weights[..., 2], vertical[:, None] * horizontal, atol=0.13, rtol=0)
        torch.testing.assert_close(weights.sum(-1), torch.ones(grid), atol=1e-3, rtol=0)


def test_a_regions_token_depends_on_its_class_and_its_box_alone():
    house, ocean, taller, other_background = (
        compute_tokens(create_condition("layout"), create_corner_layout(**change))[2]
        for change in ({}, {"name": "ocean"}, {"rows": 40}, {"background": "ocean"})
    )
    assert not torch.allclose(house, ocean, atol=0.1)
    assert not torch.allclose(house, taller, atol=0.01)
    torch.testing.assert_close(house, other_background)


def test_past_max_regions_the_smallest_count_as_unlabelled():
    condition = create_condition("layout", regions=True, max_regions=1)
    inputs = encode_compositions(condition, create_corner_layout())
    assert condition.get_region_types(inputs).tolist() == [[0, 1 + CLASSES.index("sky")]]
    assert condition.rasterize_regions(inputs, (4, 4))[0, 0, :2].tolist() == [[1, 0], [0, 1]]


def test_an_unknown_class_is_named_with_the_nearest():
    with pytest.raises(UserError, match=r"'hous'\. Did you mean house"):
        create_condition("layout").encode_composition(create_corner_layout(name="hous"))
