import torch
from torch.nn.functional import avg_pool2d, interpolate

from anchorcomp.refine.model import compute_haar_bands
from anchorcomp.training.refiner import compute_wavelet_losses

UNIFORM_WEIGHTS = torch.ones(4, 1, 64, 64)


def create_noise(seed):
    return 0.1 * torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(seed))


def test_haar_bands_hold_the_block_means_and_all_the_energy():
    low, high = compute_haar_bands(create_noise(0))
    torch.testing.assert_close(low, avg_pool2d(create_noise(0), 2))
    torch.testing.assert_close(4 * (low.square().sum() + high.square().sum()), create_noise(0).square().sum())


def test_texture_loss_prefers_other_noise_to_blur_and_to_a_checkerboard():
    target, other = create_noise(0), create_noise(1)
    blur = interpolate(avg_pool2d(target, 4), scale_factor=4, mode="bilinear")
    checkerboard = 0.1 * (-1.0) ** (torch.arange(64)[:, None] + torch.arange(64)).expand_as(target)
    assert (blur - target).square().mean() < (other - target).square().mean()
    texture = [
        compute_wavelet_losses(prediction, target, UNIFORM_WEIGHTS, 0)[1]
        for prediction in (target, other, blur, checkerboard)
    ]
    assert 0 == texture[0] < texture[1] < 0.7 * min(texture[2:])


def test_brightness_offset_costs_weighted_fidelity_and_no_texture():
    fidelity, texture = compute_wavelet_losses(create_noise(0) + 0.2, create_noise(0), 3 * UNIFORM_WEIGHTS, 0)
    assert abs(fidelity - 0.6) < 1e-5 and texture < 1e-6
