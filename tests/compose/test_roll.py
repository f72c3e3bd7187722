"""Every interface generates a level frame for a tilt, and rotates it to the same image."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import anchorcomp
from anchorcomp.composition.roll import LevelFrame
from anchorcomp.sampling.sampler import Sampler
from tests.tensors import create_generator

pytestmark = pytest.mark.usefixtures("change_directory")


def compute_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).max()


def test_draw_rotates_the_image_of_a_level_request(run_draw, base_of, adapter_of):
    sampler = Sampler.load(str(base_of()), adapter_of("residual"))
    level = replace(sampler.create_composition(0.5), outline=np.full(32, 0.5, np.float32))
    requests = [replace(level, tilt=tilt) for tilt in (-10, 3, 0)]
    images = sampler.generate_images(["ocean"] * 3, [1] * 3, requests, width=64, height=32)
    for request, image in zip(requests, images, strict=True):
        frame = LevelFrame.from_tilt(64, 32, request.tilt, sampler.base.downscale)
        [pixels] = sampler.generate_images(["ocean"], [1], [level], width=frame.width, height=frame.height)
        assert compute_difference(image, frame.rotate_image(pixels, request.tilt)) <= 2
    run_draw("--skyline 0.5,0.5 --tilt=-10", "residual")
    assert compute_difference(Image.open("picture.png"), images[0]) <= 2


def test_prompt_file_with_several_tilts_gives_the_images_of_single_commands(
    run_command, run_draw, adapter_of
):
    Path("prompts.csv").write_text("prompt,tilt,seed\nocean,0,1\nocean,-10,1\n")
    run_command(f"--prompts prompts.csv --horizon 0.4 --adapter {adapter_of('residual')} --out images")
    run_draw("--horizon 0.4 --tilt=-10", "residual")
    assert compute_difference(Image.open("images/0002.png"), Image.open("picture.png")) <= 2


@pytest.mark.parametrize("family", ["sd1", "z-image"])
def test_attached_pipeline_rotates_each_output_type(pipe_of, base_of, adapter_of, family):
    pipe = anchorcomp.attach(pipe_of(family), adapter_of("residual", family), recommended=True)
    sampler = Sampler.load(str(base_of(family)), adapter_of("residual", family))
    request = replace(sampler.create_composition(0.4), tilt=12)
    [expected] = sampler.generate_images(["ocean"], [2], [request], width=64, height=32)

    def generate_image(**options):
        return pipe(prompt="ocean", horizon=0.4, tilt=12, generator=create_generator(2), **options)[0][0]

    assert compute_difference(generate_image(), expected) <= 3
    assert compute_difference(generate_image(best_of=1), expected) <= 3
    assert compute_difference(255 * generate_image(output_type="np", return_dict=False), expected) <= 3
    assert compute_difference(255 * torch.movedim(generate_image(output_type="pt"), 0, 2), expected) <= 3
