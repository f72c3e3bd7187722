import torch

from anchorcomp.detectors.skyline import ROWS
from anchorcomp.training.detector.augment import augment_batch, augment_geometry


def render_white_over_black(count, skyline):
    sky = (skyline * 64 - torch.arange(64)[:, None]).clamp(0, 1)
    return sky.expand(count, 3, -1, -1), skyline.expand(count, 1, -1)


def test_label_follows_the_image_to_every_height():
    torch.manual_seed(0)
    pixels, skylines = augment_geometry(
        *render_white_over_black(200, torch.linspace(0.35, 0.45, 64)), size=64
    )
    measured = (pixels[:, 0] > 0.5).cumprod(1).float().mean(1)  # the white that is connected to the top
    errors = (measured - skylines[:, 0]).abs().median(1).values
    assert errors.quantile(0.98) < 0.015
    assert (skylines[:, 0].median(1).values.histc(8, 0.1, 0.9) >= 5).all()


def test_all_ground_and_all_sky_labels_are_preserved():
    torch.manual_seed(0)
    for edge in (0.0, 1.0):
        pixels, skylines = render_white_over_black(16, torch.full((64,), edge))
        pixels, sky = augment_batch((pixels * 255).byte(), skylines, size=32)
        assert (sky == edge).all()
        assert 0 <= pixels.min() <= pixels.max() <= 1


def test_teacher_uncertainty_becomes_a_soft_target():
    skylines = torch.tensor([0.0, 0, 0, 1, 1])[None, :, None].expand(2, -1, 64)
    _, sky = augment_batch(torch.zeros(2, 3, 64, 64, dtype=torch.uint8), skylines, size=32)
    torch.testing.assert_close(sky, torch.full((2, ROWS, 64), 0.4))
