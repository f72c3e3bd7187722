from dataclasses import replace

from anchorcomp.sampling.sampler import Sampler
from tests.tensors import compute_relative_error


def test_gain_multiplies_the_strength(base_of, adapter_of):
    sampler = Sampler.load(str(base_of("z-image")), adapter_of("residual", "z-image"))

    def generate_latents(gain, strength):
        options = {"settings": replace(sampler.variant.sampler, gain=gain), "anchor_strength": strength}
        return sampler.generate_latents(
            ["ocean"], [1], [sampler.create_composition(0.3)], width=64, height=32, **options
        )

    expected = generate_latents(1, 1)
    assert compute_relative_error(generate_latents(2, 0.5), expected) < 1e-6
    assert compute_relative_error(generate_latents(2, 1), expected) > 1e-3
