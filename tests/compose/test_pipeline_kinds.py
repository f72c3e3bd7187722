"""`attach` on pipelines with further inputs, and with a request for each image."""

import inspect

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import anchorcomp
from anchorcomp.compose.call_request import CallRequest
from anchorcomp.compose.loading import load_adapter
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.steering.injection import ResidualInterceptor
from anchorcomp.utils.errors import UserError
from tests.tensors import compute_relative_error, create_generator

PHOTO, MASK = Image.new("RGB", (64, 64), "teal"), Image.new("L", (64, 64), 255)
START, INPAINT = {"image": PHOTO, "strength": 0.7}, {"image": PHOTO, "mask_image": MASK, "strength": 1.0}
KONTEXT = {"image": PHOTO, "max_area": 64**2, "_auto_resize": False}


def derive_pipeline(pipe, name, **components):
    pipeline_class = getattr(diffusers, f"{name}Pipeline")
    parameters = inspect.signature(pipeline_class).parameters
    available = pipe.components | {"requires_safety_checker": False} | components
    derived = pipeline_class(**{key: value for key, value in available.items() if key in parameters})
    derived.set_progress_bar_config(disable=True)
    return derived


def create_controlnet(unet):
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4, 4, 4))
    torch.nn.init.normal_(controlnet.controlnet_mid_block.weight, std=0.1)
    return controlnet.eval()


def generate_latents(pipe, prompt="ocean", **options):
    defaults = {"generator": create_generator(), "num_inference_steps": 3, "output_type": "latent"}
    return pipe(prompt=prompt, **defaults | {"width": 64, "height": 64} | options).images.float()


def assert_steered(pipe, adapter, **options):
    """With no strength the result is the stock pipeline's, and otherwise it depends on the horizon."""
    stock = generate_latents(pipe, **options)
    anchorcomp.attach(pipe, adapter)
    settings = SamplerSettings(text_guidance=2, anchor_guidance=2)
    unsteered = generate_latents(
        pipe, horizon=0.3, anchor_strength=0, lora_strength=0, sampling=settings, anchor_guidance=3, **options
    )
    assert compute_relative_error(unsteered, stock) < 1e-4
    assert (
        compute_relative_error(*(generate_latents(pipe, horizon=height, **options) for height in (0.2, 0.8)))
        > 1e-3
    )


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("sd1", "StableDiffusionInpaint", INPAINT),
        (
            "sd1",
            "StableDiffusionControlNet",
            {"image": PHOTO, "control_guidance_end": 0.4, "guess_mode": True},
        ),
        ("sd1", "StableDiffusionPAG", {"guidance_scale": 1}),
        ("sd1", "StableDiffusionControlNetPAGInpaint", INPAINT | {"control_image": PHOTO}),
        ("sdxl", "StableDiffusionXLControlNetInpaint", INPAINT | {"control_image": PHOTO}),
        ("sdxl", "StableDiffusionXLPAG", {}),
        ("flux1", "FluxImg2Img", START),
        ("flux2", "Flux2KleinInpaint", INPAINT | {"max_sequence_length": 4}),
        ("z-image", "ZImageImg2Img", START),
        ("qwen-image", "QwenImageImg2Img", START | {"negative_prompt": "painting"}),
    ],
)
def test_pipeline_is_steered(pipe_of, adapter_of, family, name, options):
    pipe = pipe_of(family)
    components = {"controlnet": create_controlnet(pipe.unet)} if "ControlNet" in name else {}
    assert_steered(derive_pipeline(pipe, name, **components), adapter_of("residual", family), **options)


def test_unet_with_mask_channels_is_steered(pipe_of, adapter_of):
    pipe = pipe_of()
    unet = diffusers.UNet2DConditionModel.from_config(
        {**pipe.unet.config, "in_channels": 9, "_use_default_values": []}
    )
    assert_steered(derive_pipeline(pipe, "StableDiffusionInpaint", unet=unet), adapter_of(), **INPAINT)


@pytest.mark.parametrize("kind", ["placed", "concat"])
def test_ip_adapter_acts_beside_the_adapter(pipe_of, adapter_of, kind):
    pipe, width = pipe_of(), pipe_of().unet.config.cross_attention_dim
    projection = {"proj.weight": torch.randn(4 * width, 8), "proj.bias": torch.zeros(4 * width)}
    projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    layer_count = sum(name.endswith("attn2.processor") for name in pipe.unet.attn_processors)
    layers = {
        f"{2 * index + 1}.to_{part}_ip.weight": torch.randn(16, width) / 8
        for index in range(layer_count)
        for part in "kv"
    }
    anchorcomp.attach(pipe, adapter_of(kind))
    pipe.load_ip_adapter({"image_proj": projection, "ip_adapter": layers}, "", "", image_encoder_folder=None)
    first, second = ({"ip_adapter_image_embeds": [embedding]} for embedding in torch.randn(2, 2, 1, 8))
    expected = generate_latents(pipe, horizon=0.2, **first)
    assert compute_relative_error(generate_latents(pipe, horizon=0.8, **first), expected) > 1e-5
    assert compute_relative_error(generate_latents(pipe, horizon=0.2, **second), expected) > 1e-3


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("flux2", "Flux2Klein", {"image": PHOTO}),
        ("flux2", "Flux2KleinKV", {"image": PHOTO}),
        ("flux1", "FluxKontext", KONTEXT),
    ],
)
def test_reference_tokens_are_not_steered(pipe_of, adapter_of, monkeypatch, family, name, options):
    changed_indices, add_residual = [], ResidualInterceptor.add_residual

    def record_changes(interceptor, hidden_states):
        steered = add_residual(interceptor, hidden_states)
        changed_indices.append((steered != hidden_states)[0, -32:].any(-1).nonzero().flatten().tolist())
        return steered

    monkeypatch.setattr(ResidualInterceptor, "add_residual", record_changes)
    pipe = anchorcomp.attach(derive_pipeline(pipe_of(family), name), adapter_of("residual", family))
    generate_latents(pipe, horizon=0.3, max_sequence_length=4, **options)
    start = 16 if name.endswith("KV") else 0  # of the image's 16 tokens, beside the reference's 16
    assert changed_indices[:3] == [[*range(start, start + 16)]] * 3


def test_tilt_rotates_the_whole_image_of_a_pipeline_that_scales_the_size(pipe_of, adapter_of):
    pipe = anchorcomp.attach(
        derive_pipeline(pipe_of("flux1"), "FluxKontext"), adapter_of("residual", "flux1")
    )
    options = {"horizon": 0.4, "tilt": 10, "num_inference_steps": 1, "max_sequence_length": 4}
    [image] = pipe(prompt="ocean", width=64, height=32, max_area=160 * 96, **options).images
    assert image.size == (128, 64)  # the level frame of 80x48 was generated at twice that size


def test_latents_need_no_vae(pipe_of, adapter_of):
    pipe = anchorcomp.attach(
        derive_pipeline(pipe_of("flux1"), "Flux", vae=None), adapter_of("residual", "flux1")
    )
    assert generate_latents(pipe, horizon=0.4, tilt=10, max_sequence_length=4).isfinite().all()


@pytest.mark.parametrize("family", ["sd1", "z-image"])
def test_each_image_follows_its_own_request(pipe_of, adapter_of, family):
    pipe = anchorcomp.attach(pipe_of(family), adapter_of("residual", family))
    generators = [create_generator(seed) for seed in range(4)]
    requests = {"horizon": torch.tensor([0.25, 0.75]), "tilt": [0, 0, -5, 5]}
    batch = generate_latents(
        pipe, ["forest", "ocean"], num_images_per_prompt=2, generator=generators, **requests
    )
    alone, level = (
        generate_latents(pipe, generator=create_generator(2), horizon=0.75, tilt=tilt) for tilt in (-5, 0)
    )
    assert compute_relative_error(batch[2:3], alone) < 1e-5 < compute_relative_error(level, alone)


@pytest.mark.parametrize(
    ("name", "value", "is_per_image"),
    [
        ("skyline", np.array([0.3, 0.6]), False),
        ("skyline", ["0.3,0.6", [0.5, 0.2]], True),
        ("subject", ("1/3", 0.6), False),
        ("subject", ["centre", "upper-left"], True),
        ("subject", torch.tensor([[0.2, 0.5], [0.7, 0.5]]), True),
        ("layout", [("sky", "centre"), ("sea", (0.5, 0.9))], False),
        ("layout", [[("sky", "centre")], "mask.png"], True),
    ],
)
def test_sequences_are_split_only_if_they_hold_whole_requests(adapter_of, name, value, is_per_image):
    arguments = {"prompt": ["forest", "ocean"], "num_images_per_prompt": 1}
    first, second = CallRequest.from_keywords(
        load_adapter(adapter_of()), {name: value}, arguments
    ).image_keywords
    assert (first != second) == is_per_image


def test_like_takes_the_horizon_of_each_photo(pipe_of, adapter_of, render_horizon):
    photos = [render_horizon(horizon, 128, 128) for horizon in (0.3, 0.6)]
    pipe = anchorcomp.attach(pipe_of(), adapter_of())
    output = pipe(["", ""], 64, 64, 1, like=[photos[0], Image.fromarray(photos[1])], best_of=1)
    assert [result.requested_horizon for result in output.results] == pytest.approx([0.3, 0.6], abs=0.03)


def test_composition_acts_only_within_the_interval(pipe_of, adapter_of):
    pipe = anchorcomp.attach(pipe_of(), adapter_of("residual"))

    def list_steps(**options):
        steps = []
        generate_latents(
            pipe,
            horizon=0.3,
            callback_on_step_end=lambda *args: steps.append(args[3]["latents"].clone()) or {},
            **options,
        )
        return steps

    for options, reference, expected in (
        ({"control_guidance_start": 0.5}, {"anchor_strength": 0}, [True, True, False]),
        ({"control_guidance_end": 0.5}, {}, [True, False, False]),
    ):
        assert [*map(torch.equal, list_steps(**options), list_steps(**reference))] == expected


def test_controlnet_and_adapter_have_separate_intervals(pipe_of, adapter_of):
    pipe = pipe_of()
    pipe = derive_pipeline(pipe, "StableDiffusionControlNet", controlnet=create_controlnet(pipe.unet))
    options = {"image": PHOTO, "num_inference_steps": 1, "horizon": 0.3}
    anchorcomp.attach(pipe, adapter_of("residual"))
    for limited, reference in (
        ({"anchor_guidance_end": 0.5}, {"anchor_strength": 0}),
        ({"control_guidance_end": 0.5}, {"controlnet_conditioning_scale": 0.0}),
    ):
        actual, expected = (generate_latents(pipe, **options, **entry) for entry in (limited, reference))
        assert compute_relative_error(actual, expected) < 1e-4


def test_inpainting_a_crop_is_rejected(pipe_of, adapter_of):
    pipe = anchorcomp.attach(derive_pipeline(pipe_of(), "StableDiffusionInpaint"), adapter_of())
    with pytest.raises(UserError, match="padding_mask_crop= generates only a crop"):
        generate_latents(pipe, horizon=0.3, padding_mask_crop=8, **INPAINT)


def test_best_of_ranks_each_images_seeds_and_exact_uses_later_ones(
    pipe_of, adapter_of, render_horizon, monkeypatch
):
    pipe, horizons = anchorcomp.attach(pipe_of(), adapter_of()), iter([0.7, 0.42, 0.48, None, None, 0.53])

    def render_images(pixels, **_):
        return [Image.fromarray(render_horizon(next(horizons), *pixels.shape[:1:-1])) for _ in pixels]

    monkeypatch.setattr(pipe.image_processor, "postprocess", render_images)
    output = pipe(["forest", "ocean"], 64, 96, 1, horizon=0.5, best_of=2, generator=create_generator(10))
    assert [[result.request.seed for result in ranked] for ranked in output.candidates] == [
        [12, 10],
        [11, 13],
    ]
    assert [result.request.prompt for result in output.results] == ["forest", "ocean"]
    assert np.array_equal(output.images[0], render_horizon(0.48, 96, 64))
    output = pipe("ocean", 64, 96, 1, horizon=0.5, exact=True, generator=create_generator(10))
    assert (output.results[0].request.seed, output.images[0].size) == (11, (96, 64))
    assert anchorcomp.measure_image(output.images[0]).horizon == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize(
    ("family", "scheduler"),
    [
        ("sd1", "EulerAncestralDiscrete"),
        ("sd1", "HeunDiscrete"),
        ("sdxl", None),
        ("z-image", None),
        ("flux1", None),
    ],
)
def test_saved_result_of_a_pipeline_is_reproduced(
    pipe_of, adapter_of, run_command, change_directory, family, scheduler
):
    pipe = anchorcomp.attach(pipe_of(family), adapter_of("residual", family))
    if scheduler:
        pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(pipe.scheduler.config)
    output = pipe(prompt="ocean", horizon=0.3, num_inference_steps=3, guidance_scale=3, best_of=1)
    output.results[0].save("saved.png")
    assert run_command("--again saved.png")[0] == 0
    assert np.abs(np.array(Image.open("picture.png"), int) - output.images[0]).max() <= 1


def test_exact_pads_input_images_and_such_a_result_is_not_replayed(
    pipe_of, adapter_of, run_command, change_directory, monkeypatch
):
    monkeypatch.setattr("anchorcomp.compose.best_of.SPARE_SEED_COUNT", 0)
    pipe = anchorcomp.attach(derive_pipeline(pipe_of(), "StableDiffusionImg2Img"), adapter_of())
    output = pipe("ocean", horizon=0.3, num_inference_steps=2, exact=True, **START)
    output.results[0].save("saved.png")
    assert output.images[0].size == PHOTO.size
    assert "inputs that a record cannot hold" in run_command("--again saved.png")[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": [0.3, 0.7]}, "horizon= has 2 values, and the call generates 1"),
        (
            {"horizon": [0.3, None], "num_images_per_prompt": 2},
            "Some images of this batch have no composition",
        ),
        ({"horizon": 0.3, "control_guidance_start": 0.6, "control_guidance_end": 0.5}, "must increase"),
        ({"horizon": 0.3, "anchor_guidance_start": 0.2, "control_guidance_end": 0.5}, "not both"),
        ({"horizon": 0.3, "best_of": 2}, "need output_type='pil'"),
        ({"horizon": 0.3, "best_of": 0}, "best_of=0"),
        ({"horizon": 0.3, "like": PHOTO}, "not both"),
    ],
)
def test_invalid_call_is_rejected(pipe_of, adapter_of, options, message):
    with pytest.raises(UserError, match=message):
        generate_latents(anchorcomp.attach(pipe_of(), adapter_of()), **options)
