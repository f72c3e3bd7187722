from dataclasses import replace

import pytest

from anchorcomp.fit.recipe import create_fit_settings
from anchorcomp.model.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("family", "source", "preset", "steps"),
    [
        ("z-image", "Tongyi-MAI/Z-Image", "z-image", 20),
        ("z-image", "models/z_image_turbo_bf16.safetensors", "z-image-turbo", 8),
        ("flux2-distilled", "my-finetune", "flux2-klein-distilled", 4),
        ("sd1", "my-finetune", "sd15", 12),
    ],
)
def test_the_base_selects_the_preset_and_its_sampler(base_of, tmp_path, family, source, preset, steps):
    checkpoint = replace(Checkpoint.find(str(base_of(family))), source=source)
    settings = create_fit_settings(checkpoint, tmp_path / "photos", tmp_path / "run", [])
    assert (settings.preset, settings.variants["placed"].sampler.steps) == (preset, steps)
