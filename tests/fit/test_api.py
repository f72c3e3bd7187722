import numpy as np
import pytest
import torch
from PIL import Image

import anchorcomp
from anchorcomp.cli.main import main
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.fit import api, sources
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.serialization import read_adapter
from anchorcomp.training.validation import Validator
from anchorcomp.utils.errors import Interrupted, UserError

SETTINGS = {
    "train.width": 64,
    "train.height": 32,
    "train.steps": 4,
    "train.batch": 2,
    "train.warmup": 1,
    "train.validate_every": 2,
    "train.checkpoint_every": 2,
    "generate.seeds": 1,
    "generate.validation_seeds": 1,
    "generate.targets": [0.3, 0.7],
    "variants.placed.sampler.steps": 2,
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Three photos without captions."""
    directory = tmp_path_factory.mktemp("input")
    for seed in range(3):
        Image.fromarray(render_scene("desert", seed, (128, 128)).image).save(directory / f"{seed}.jpg")
    return directory


@pytest.mark.parametrize("family", ["sd1", "sdxl", "flux2-distilled", "z-image", "qwen-image", "flux1"])
def test_a_loaded_pipeline_is_unchanged_and_follows_its_fitted_adapter(pipe_of, photos, tmp_path, family):
    pipe = pipe_of(family)

    def generate_latents(**request):
        options = {"num_inference_steps": 2, "width": 64, "height": 32, "output_type": "latent"}
        return pipe(prompt="desert", generator=torch.Generator().manual_seed(0), **options, **request).images

    before = generate_latents()
    path = anchorcomp.fit_adapter(pipe, photos, tmp_path / "adapter", settings=SETTINGS)
    assert torch.equal(generate_latents(), before)
    assert [entry.name for entry in tmp_path.iterdir()] == ["adapter"]
    anchorcomp.attach(pipe, path)
    assert not torch.equal(generate_latents(horizon=0.3), generate_latents(horizon=0.7))
    assert not torch.equal(generate_latents(horizon=0.5), generate_latents(horizon=0.5, tilt=10))


def test_an_interrupted_fit_resumes_to_the_same_weights(small_base, photos, tmp_path, monkeypatch, capsys):
    expected = anchorcomp.fit_adapter(small_base, photos, tmp_path / "whole", settings=SETTINGS)
    assert "for the bare base" in capsys.readouterr().out
    assert Image.open(expected / "samples.png").width > 300

    def interrupt_validation(*_):
        raise Interrupted("Stopped.")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Validator, "validate_step", interrupt_validation)
        anchorcomp.fit_adapter(small_base, photos, tmp_path / "resumed", settings=SETTINGS)
    assert not (tmp_path / "resumed").exists()
    capsys.readouterr()
    resumed = anchorcomp.fit_adapter(small_base, photos, tmp_path / "resumed", settings=SETTINGS)
    assert "step 2" in capsys.readouterr().err.split("Validation")[0]
    torch.testing.assert_close(read_adapter(resumed)[1], read_adapter(expected)[1])

    monkeypatch.setattr(api, "train_adapter", None)
    assert anchorcomp.fit_adapter(small_base, photos, resumed, settings=SETTINGS) == resumed
    with pytest.raises(UserError, match="resumed exists, and is not the result of this fit"):
        anchorcomp.fit_adapter(small_base, photos, resumed, settings=SETTINGS | {"train.seed": 1})


def test_without_photos_it_trains_on_generated_images(small_base, tmp_path, monkeypatch):
    def render_images(_, prompts, seeds, *__, width, height, **___):
        return np.stack([render_scene("desert", seed, (width, height)).image for seed in seeds])

    monkeypatch.setattr(Sampler, "generate_images", render_images)  # the test base generates no horizon
    monkeypatch.setattr(sources, "IMAGE_COUNT", 6)
    arguments = [f"{key}={value}" for key, value in SETTINGS.items() if key != "generate.targets"]
    with pytest.raises(SystemExit) as exit_info:
        main(["fit", f"--base={small_base}", f"--out={tmp_path}/self.safetensors", *arguments])
    assert exit_info.value.code == 0
    assert anchorcomp.compose.loading.load_adapter(tmp_path / "self.safetensors").config.photos >= 4


def test_a_base_without_horizons_is_refused_with_the_alternative(small_base, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "IMAGE_COUNT", 2)
    monkeypatch.setattr(Sampler, "generate_images", lambda *_, **__: np.zeros((2, 32, 64, 3), np.uint8))
    with pytest.raises(UserError, match=r"of 2 images .* Give --photos"):
        anchorcomp.fit_adapter(small_base, out=tmp_path / "adapter", settings=SETTINGS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"condition": "layout"}, "fit does not take condition="), ({"train.seed": [0, 1]}, "one adapter")],
)
def test_invalid_settings_are_refused_before_anything_is_written(small_base, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        anchorcomp.fit_adapter(small_base, out=tmp_path / "adapter", settings=settings)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("photos_name", "message"), [("adapter.work/images", "which fit deletes"), (".", "outside it")]
)
def test_photos_and_outputs_may_not_overlap(small_base, tmp_path, photos_name, message):
    (tmp_path / photos_name).mkdir(parents=True, exist_ok=True)
    with pytest.raises(UserError, match=message):
        anchorcomp.fit_adapter(small_base, tmp_path / photos_name, tmp_path / "adapter", settings=SETTINGS)


def test_a_directory_of_the_user_is_never_taken_as_the_work_directory(small_base, photos, tmp_path):
    (notes := tmp_path / "adapter.work" / "notes.txt").parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(UserError, match="was not written by fit"):
        anchorcomp.fit_adapter(small_base, photos, tmp_path / "adapter", settings=SETTINGS)
    assert notes.read_text() == "mine"
