import numpy as np
import pytest

from anchorcomp.compose.framing import Frame
from anchorcomp.composition.types import Anchor, Box, Composition, Layout


def render_sky(frame, row, scale=1):
    rows = (row * scale - np.arange(frame.rendered_height * scale)).clip(0, 1) * 255
    return np.tile(rows.round().astype(np.uint8)[:, None, None], (1, frame.rendered_width * scale, 3))


def compute_sky_fraction(rgb):
    return rgb.mean() / 255


def test_expanded_composition_matches_the_request_after_cropping():
    frame, regions = Frame(50, 30, has_margin=True), np.zeros((30, 50), np.uint8)
    regions[3:12, 20:] = 1
    requested = Composition(
        Anchor(0.3, 1, 0, 0), Box(0.2, 0.7, 0.1, 0.2), Layout(regions, ("sky",)), np.full(32, 0.3)
    )
    expanded = frame.expand_composition(requested)
    assert (frame.rendered_width, frame.rendered_height) == (56, 40)
    assert compute_sky_fraction(
        frame.crop_image(render_sky(frame, expanded.anchor.horizon_y * 40))
    ) == pytest.approx(0.3)
    assert expanded.outline == pytest.approx(expanded.anchor.horizon_y)
    assert expanded.subject.crop((3 / 56, 5 / 40, 53 / 56, 35 / 40)).edges == pytest.approx(
        requested.subject.edges
    )
    assert np.array_equal(frame.crop_image(expanded.layout.regions), regions)


@pytest.mark.parametrize(
    ("height", "scale", "is_whole_row"), [(400, 1, True), (40, 1, False), (40, 2, False)]
)
def test_crop_search_prefers_a_whole_row(height, scale, is_whole_row):
    frame = Frame(16, height, has_margin=True)
    rendered = render_sky(frame, frame.top + 0.3 * height + 2.25, scale)
    top = frame.find_crop_top(rendered, 0.3, compute_sky_fraction)
    assert frame.crop_image(rendered, top).shape == (height * scale, 16 * scale, 3)
    assert compute_sky_fraction(frame.crop_image(rendered, top)) == pytest.approx(0.3, abs=0.004)
    assert (top * scale % 1 == 0) == is_whole_row


def test_crop_search_stays_inside_and_centres_without_a_horizon():
    frame = Frame(16, 40, has_margin=True)
    assert frame.find_crop_top(render_sky(frame, 45), 0.3, compute_sky_fraction) == 8
    assert frame.find_crop_top(render_sky(frame, 45), 0.3, lambda rgb: None) == 4
