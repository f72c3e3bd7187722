"""The real architectures with random weights, on a GPU where there is one."""

import shutil

import diffusers
import pytest
import torch
from PIL import Image

from anchorcomp.composition.types import Composition
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.serialization import read_adapter
from benchmarks.speed.random_base import write_random_base
from tests.tensors import compute_relative_error, create_generator

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module", params=["sd15", "sdxl"])
def base_directory(request, shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    write_random_base(shared / "model-configs" / request.param, directory, torch.float16)
    yield directory
    shutil.rmtree(directory)  # up to 7 GB


@pytest.mark.parametrize("variant", ["paper", "attention", "placed"])
def test_an_adapter_trains_and_validates(base_directory, run_stages, tmp_path, variant):
    arguments = f"""
        base={base_directory} out={tmp_path} variant={variant} scenes.count=2 train.width=128 train.height=72
        train.steps=1 train.warmup=0 train.batch=1 train.gradient_checkpointing={variant == "paper"}
        generate.width=136 generate.height=72 generate.prompts=scenes generate.targets=0.333
        generate.validation_seeds=1 variants.{variant}.sampler.steps=1
    """
    settings = run_stages("train", *arguments.split())
    _, weights = read_adapter(settings.get_adapter_directory(settings.models[0]))
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name or name.endswith(".up"))
    assert {Image.open(path).size for path in tmp_path.glob("training/*/validation/*/*.png")} == {(136, 72)}


def test_without_an_adapter_the_latents_are_the_stock_pipelines(base_directory):
    settings = SamplerSettings(steps=2, text_guidance=5, negative_prompt="painting")
    latents = Sampler.load(str(base_directory), precision="fp32").generate_latents(
        ["a desert"], [4], [Composition()], width=136, height=72, settings=settings
    )
    pipe = diffusers.DiffusionPipeline.from_pretrained(base_directory, dtype=torch.float32).to(latents.device)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    options = {"num_inference_steps": 2, "guidance_scale": 5, "generator": create_generator()}
    expected = pipe(
        "a desert", negative_prompt="painting", width=136, height=72, output_type="latent", **options
    )
    assert compute_relative_error(latents, expected.images) < 1e-3
