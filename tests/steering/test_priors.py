import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anchorcomp.composition.types import OUTLINE_POINTS, Anchor, Composition, Layout
from anchorcomp.conditions import get_condition
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.steering.priors import LatentPrior, SkylinePrior
from tests.tensors import encode_compositions

SEA, PEAKS = torch.eye(2)


def sample_outlines(mean_token, horizon, seeds):
    shape, prior = torch.linspace(-1.7, 1.7, OUTLINE_POINTS), SkylinePrior(2)
    prior.fit(torch.stack([SEA, PEAKS] * 20), 0.5 + torch.stack([0.002 * shape, 0.1 * shape] * 20))
    return np.stack([prior.sample_outline(mean_token, horizon, seed) for seed in seeds])


@given(st.floats(0, 1), st.integers(0, 2**63))
def test_a_sampled_outline_stays_in_the_frame_with_its_median_on_the_horizon(horizon, seed):
    heights = sample_outlines(PEAKS, horizon, [seed])
    assert np.median(heights) == pytest.approx(horizon, abs=1e-6)
    assert heights.min() > -1e-5 and heights.max() < 1 + 1e-5


def test_the_prompt_sets_the_relief_and_the_seed_the_shape():
    sea, peaks = sample_outlines(SEA, 0.5, range(8)), sample_outlines(PEAKS, 0.5, range(8))
    assert sea.std(1).max() < 0.01 and peaks.std(1).min() > 0.05
    assert np.abs(peaks[0] - peaks[1]).max() > 0.05


def test_the_latent_prior_generalises_to_an_unseen_horizon():
    condition, prior = get_condition("horizon", AdapterSettings(places=[-0.01, 0.01])), LatentPrior(2, 3)

    def create_example(height):
        is_sky = (torch.arange(10) + 0.5) / 10 < height
        return Composition(Anchor(height, 1, 0, 0)), torch.where(is_sky, 2.0, -1.0)[:, None].expand(3, -1, 4)

    examples = map(create_example, (0.2, 0.5))
    prior.fit(condition, [(condition.encode_composition(entry), latent) for entry, latent in examples])
    composition, expected = create_example(0.8)
    (actual,) = prior(condition, encode_compositions(condition, composition), (10, 4))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_the_latent_prior_follows_a_class_whatever_its_region_index():
    condition = get_condition("layout", AdapterSettings(regions=True), ["sky", "house"])
    regions = np.full((4, 4), 2, np.uint8)
    regions[0, 0] = 1
    original, swapped = (
        Composition(layout=Layout(regions, names)) for names in (("house", "sky"), ("sky", "house"))
    )
    latent, prior = torch.from_numpy(np.where(regions == 1, 2, -1)).float()[None], LatentPrior(3, 1)
    prior.fit(condition, [(condition.encode_composition(original), latent)])
    (actual,) = prior(condition, encode_compositions(condition, swapped), (4, 4))
    torch.testing.assert_close(actual, 1 - latent, atol=0.01, rtol=0)
