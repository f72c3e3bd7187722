import subprocess
import sys
from dataclasses import replace

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image
from torch._dynamo.testing import CompileCounter

import anchorcomp
from anchorcomp.compose.artist import Artist
from anchorcomp.compose.loading import build_composition, load_adapter
from anchorcomp.compose.orders import Order
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.adapter import Adapter
from anchorcomp.utils.errors import UserError
from tests.tensors import compute_relative_error, create_generator

BOXES = [("sky", (0.5, 0.2, 1, 0.4)), ("tree", "lower-left")]


def generate_latents(pipe, prompt="mountain", **options):
    defaults = {
        "generator": create_generator(),
        "num_inference_steps": 3,
        "guidance_scale": 2,
        "output_type": "latent",
    }
    size = {} if "image" in options else {"width": 72, "height": 40}
    return pipe(prompt=prompt, **defaults | size | options).images.float()


@pytest.fixture
def pipe(pipe_of, adapter_of):
    return anchorcomp.attach(pipe_of(), adapter_of())


@pytest.fixture
def settings_without_prior(adapter_of):
    """With prime=0, the horizon affects the latents only through the attention branch."""
    return replace(load_adapter(adapter_of()).config.variant.sampler, prime=0)


@pytest.mark.parametrize(
    ("kind", "family", "request_keywords"),
    [
        ("placed", "sd1", {"horizon": 0.3}),
        ("placed", "sdxl", {"horizon": 0.3}),
        ("residual", "sd1", {"horizon": 0.3}),
        ("residual", "sdxl", {"horizon": 0.3}),
        ("residual-subject", "sd1", {"subject": (0.7, 0.4)}),
        ("residual-layout", "sd1", {"layout": BOXES}),
        ("paper", "sd1", {"horizon": 0.3}),
        ("paper", "sdxl", {"horizon": 0.3}),
        ("concat", "sd1", {"horizon": 0.3}),
        ("lora", "sd1", {}),
        ("subject", "sd1", {"horizon": 0.3, "subject": "lower-left"}),
        ("subject", "sd1", {"subject": (0.7, 0.4)}),
        ("layout", "sd1", {"layout": BOXES}),
    ],
)
def test_a_pipeline_the_artist_and_the_sampler_give_the_same_image(
    pipe_of, base_of, adapter_of, kind, family, request_keywords
):
    directory = adapter_of(kind, family)
    sampler, composition = (
        Sampler.load(str(base_of(family)), directory, precision="fp32"),
        build_composition(load_adapter(directory), **request_keywords),
    )
    expected = sampler.generate_latents(["mountain"], [4], [composition], width=64, height=32)
    pipe = anchorcomp.attach(pipe_of(family), directory, recommended=True)
    assert (
        compute_relative_error(
            pipe("mountain", generator=create_generator(), output_type="latent", **request_keywords).images,
            expected,
        )
        < 1e-5
    )

    (result,) = Artist(directory, precision="fp32").draw(Order(prompt="mountain", seed=4, **request_keywords))
    assert np.abs(result.picture - sampler.base.decode_latents(expected)[0].astype(int)).max() <= 1


def test_guided_share_matches_the_sampler(pipe_of, base_of, adapter_of):
    sampler = Sampler.load(str(base_of()), adapter_of("residual"), precision="fp32")
    settings, size = replace(sampler.variant.sampler, guided_share=0.3), {"width": 64, "height": 32}
    expected, fully_guided = (
        sampler.generate_latents(["ocean"], [4], [sampler.create_composition(0.3)], settings=entry, **size)
        for entry in (settings, None)
    )
    pipe = anchorcomp.attach(pipe_of(), adapter_of("residual"), recommended=True)
    options = {"generator": create_generator(), "output_type": "latent", "sampling": settings}
    actual = pipe("ocean", horizon=0.3, **options).images
    assert compute_relative_error(actual, expected) < 1e-5 < compute_relative_error(actual, fully_guided)


def test_detaching_restores_the_base_and_attaching_twice_does_not_stack(pipe_of, adapter_of):
    pipe = pipe_of()
    kind, scheduler, before = type(pipe), pipe.scheduler, generate_latents(pipe)
    once = generate_latents(anchorcomp.attach(pipe, adapter_of(), recommended=True), horizon=0.3)
    assert compute_relative_error(once, generate_latents(pipe, horizon=0.7)) > 1e-3
    anchorcomp.attach(pipe, adapter_of("paper"))
    assert torch.equal(
        generate_latents(anchorcomp.attach(pipe, adapter_of(), recommended=True), horizon=0.3), once
    )
    anchorcomp.detach(pipe)
    assert (type(pipe), pipe.scheduler) == (kind, scheduler)
    assert torch.equal(generate_latents(pipe), before)


def test_a_pipeline_that_shares_the_unet_is_untouched_even_after_a_failed_call(pipe):
    other = diffusers.StableDiffusionPipeline.from_pipe(pipe)
    before = generate_latents(other)
    with pytest.raises(ZeroDivisionError):
        generate_latents(pipe, horizon=0.3, callback_on_step_end=lambda *_: 1 / 0)
    assert torch.equal(generate_latents(other), before)


def test_the_two_strengths_act_independently(pipe, pipe_of):
    base = generate_latents(pipe_of())
    with pytest.warns(UserWarning, match="Without horizon= the composition is left to the model"):
        lora, neither = generate_latents(pipe), generate_latents(pipe, lora_strength=0)
    assert torch.equal(neither, base)
    assert compute_relative_error(lora, base) > 1e-3
    unsteered = [generate_latents(pipe, horizon=height, anchor_strength=0) for height in (0.3, 0.7)]
    assert torch.equal(*unsteered)
    assert (
        compute_relative_error(
            *(generate_latents(pipe, horizon=height, lora_strength=0) for height in (0.3, 0.7))
        )
        > 1e-3
    )


def test_sigma_scaled_latents_get_the_same_prior_and_projection(pipe):
    """Euler's method in sigma is DDIM, so the two differ only by how their latents are scaled."""
    config, results = pipe.scheduler.config, []
    for kind in (diffusers.DDIMScheduler, diffusers.EulerDiscreteScheduler):
        pipe.scheduler = kind.from_config(config, timestep_spacing="trailing", set_alpha_to_one=True)
        pipe.scheduler.set_timesteps(4)
        scale = pipe.scheduler.init_noise_sigma * pipe.scheduler.scale_model_input(
            torch.ones(1), pipe.scheduler.timesteps[0]
        )
        noise = torch.randn(1, 4, 5, 9, generator=create_generator(1)) / scale
        results.append(generate_latents(pipe, horizon=0.3, num_inference_steps=4, latents=noise))
    assert compute_relative_error(*results) < 1e-4


@pytest.mark.parametrize("name", ["PNDM", "HeunDiscrete", "EulerAncestralDiscrete", "UniPCMultistep", "LCM"])
def test_other_schedulers_are_kept_and_steered(pipe_of, adapter_of, settings_without_prior, name):
    pipe = pipe_of()
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config, skip_prk_steps=True)
    pipe.scheduler = scheduler
    anchorcomp.attach(pipe, adapter_of())
    assert (
        compute_relative_error(
            *(
                generate_latents(pipe, horizon=height, sampling=settings_without_prior)
                for height in (0.3, 0.7)
            )
        )
        > 1e-3
    )
    assert pipe.scheduler is scheduler


@pytest.mark.parametrize(
    "options",
    [{"negative_prompt": "painting"}, {"guidance_scale": 1}, {"guidance_scale": 5, "guidance_rescale": 0.7}],
)
def test_with_no_strength_the_guidance_is_the_stock_pipelines(pipe_of, adapter_of, options):
    pipe = pipe_of()
    plain, stock = generate_latents(pipe), generate_latents(pipe, **options)
    anchorcomp.attach(pipe, adapter_of("paper"))
    assert (
        compute_relative_error(
            generate_latents(pipe, horizon=0.3, anchor_strength=0, lora_strength=0, **options), stock
        )
        < 1e-5
    )
    assert compute_relative_error(stock, plain) > 1e-4


def test_without_guidance_the_unet_runs_once_and_is_still_steered(pipe, settings_without_prior):
    batches = []
    pipe.unet.conv_in.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    options = {"guidance_scale": 1, "sampling": settings_without_prior}
    assert (
        compute_relative_error(*(generate_latents(pipe, horizon=height, **options) for height in (0.3, 0.7)))
        > 1e-3
    )
    assert set(batches) == {1}


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_each_image_of_a_batch_is_the_one_that_its_seed_gives_alone(pipe_of, adapter_of, family):
    pipe = anchorcomp.attach(pipe_of(family), adapter_of("placed", family))
    request_keywords = {"horizon": 0.3, "anchor_guidance": 3}
    generators = [create_generator(seed) for seed in range(4)]
    batch = generate_latents(
        pipe, ["mountain", "ocean"], num_images_per_prompt=2, generator=generators, **request_keywords
    )
    assert (
        compute_relative_error(
            batch[2:3], generate_latents(pipe, "ocean", generator=create_generator(2), **request_keywords)
        )
        < 1e-5
    )


def test_images_that_share_a_generator_get_different_outlines(pipe, monkeypatch):
    recorded_seeds, encode_batch = [], Adapter.encode_batch
    monkeypatch.setattr(
        Adapter, "encode_batch", lambda *args: recorded_seeds.extend(args[-1]) or encode_batch(*args)
    )
    generator = create_generator(7)
    for _ in range(2):
        generate_latents(pipe, horizon=0.3, num_images_per_prompt=2, generator=generator)
    assert recorded_seeds[0] == 7
    assert len(set(recorded_seeds)) == 4


def test_embedded_prompts_give_the_same(pipe):
    text, negative = pipe.encode_prompt("mountain", "cpu", 1, True)
    embedded = generate_latents(pipe, None, prompt_embeds=text, negative_prompt_embeds=negative, horizon=0.3)
    assert torch.equal(embedded, generate_latents(pipe, horizon=0.3))


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_image_to_image_is_steered(pipe_of, adapter_of, family):
    kind = {"sd1": "StableDiffusionImg2ImgPipeline", "sdxl": "StableDiffusionXLImg2ImgPipeline"}[family]
    pipe = getattr(diffusers, kind).from_pipe(pipe_of(family))
    start = {"image": Image.new("RGB", (72, 40), "teal"), "strength": 0.7}
    stock = generate_latents(pipe, **start)
    anchorcomp.attach(pipe, adapter_of("paper", family))
    assert (
        compute_relative_error(
            generate_latents(pipe, horizon=0.3, anchor_strength=0, lora_strength=0, **start), stock
        )
        < 1e-5
    )
    anchorcomp.attach(pipe, adapter_of("placed", family), recommended=True)
    assert (
        compute_relative_error(
            generate_latents(pipe, horizon=0.3, **start), generate_latents(pipe, horizon=0.7, **start)
        )
        > 1e-4
    )


@pytest.mark.parametrize(
    ("start", "size"), [({}, (0.175, 0.35)), ({"image": Image.new("RGB", (32, 64))}, (0.35, 0.175))]
)
def test_a_point_is_square_at_a_size_that_the_pipeline_chooses(pipe_of, adapter_of, start, size):
    pipe = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe_of()) if start else pipe_of()
    anchorcomp.attach(pipe, adapter_of("subject"))
    point, square = (
        pipe(
            "",
            generator=create_generator(),
            num_inference_steps=2,
            output_type="latent",
            subject=entry,
            **start,
        ).images
        for entry in ("centre", (0.5, 0.5, *size))
    )
    assert torch.equal(point, square)


def test_a_scheduler_without_the_trained_timesteps_is_refused(pipe):
    pipe.scheduler = diffusers.EDMEulerScheduler()
    with pytest.raises(UserError, match="cannot guide EDMEulerScheduler"):
        generate_latents(pipe, horizon=0.3)


def test_the_small_base_generates_at_the_adapters_size_and_from_an_image(small_base):
    directory = small_base.parent / "adapters/mixed-placed"
    pipe = diffusers.DiffusionPipeline.from_pretrained(small_base)
    image_to_image = anchorcomp.attach(
        diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe, vae=pipe.vae), directory
    )
    request_keywords = {"horizon": 0.3, "num_inference_steps": 2}
    for sample_size in (pipe.unet.config.sample_size, None):  # released bases have none
        pipe.unet.register_to_config(sample_size=sample_size)
        (image,) = anchorcomp.attach(pipe, directory)(
            "desert", width=None, height=None, **request_keywords
        ).images
        assert image.size == (64, 32)
    assert image_to_image("ocean", image=image, **request_keywords).images[0].size == image.size


def test_another_lora_acts_beside_ours_as_if_it_were_part_of_the_base(pipe):
    alone = generate_latents(pipe, horizon=0.3)
    style = LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False)
    pipe.unet.add_adapter(style, "style")
    both = generate_latents(pipe, horizon=0.3)
    assert compute_relative_error(both, alone) > 1e-3
    assert (
        compute_relative_error(
            generate_latents(pipe, horizon=0.3, cross_attention_kwargs={"scale": 0.0}), alone
        )
        < 1e-5
    )
    pipe.unet.fuse_lora()
    pipe.unload_lora_weights()
    assert compute_relative_error(generate_latents(pipe, horizon=0.3), both) < 1e-5


MEMORY_OPTIONS = {
    "slicing": lambda pipe: pipe.enable_attention_slicing(1),
    "tiling": lambda pipe: pipe.vae.enable_tiling(),
    "model offload": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    # What enable_sequential_cpu_offload does to the UNet. The whole of it needs a device besides the CPU.
    "sequential offload": lambda pipe: accelerate.cpu_offload(pipe.unet, torch.device("cpu")),
}


@pytest.mark.parametrize("option", MEMORY_OPTIONS)
def test_memory_options_work_before_and_after_attaching(pipe, pipe_of, adapter_of, option):
    expected, early = generate_latents(pipe, horizon=0.3), pipe_of()
    MEMORY_OPTIONS[option](early)
    MEMORY_OPTIONS[option](pipe)
    for entry in (pipe, anchorcomp.attach(early, adapter_of())):
        assert compute_relative_error(generate_latents(entry, horizon=0.3), expected) < 1e-5
        assert entry("ocean", 40, 72, 1, horizon=0.3).images[0].size == (72, 40)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_near_single(pipe, pipe_of, adapter_of, dtype):
    noise = torch.randn(1, 4, 5, 9, generator=create_generator())
    half = anchorcomp.attach(pipe_of(dtype=dtype), adapter_of())
    single, other = (generate_latents(pipe, horizon=height, latents=noise) for height in (0.2, 0.8))
    assert (
        compute_relative_error(generate_latents(half, horizon=0.2, latents=noise.to(dtype)), single)
        < compute_relative_error(other, single) / 2
    )


def test_an_attached_pipeline_saves_as_the_stock_one(pipe, base_of, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert type(diffusers.DiffusionPipeline.from_pretrained(tmp_path)) is diffusers.StableDiffusionPipeline
    weights = "unet/diffusion_pytorch_model.safetensors"
    assert (tmp_path / weights).read_bytes() == (base_of() / weights).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizn": 0.3}, r"no horizn=\. Did you mean horizon\?"),
        ({"horizon": 0.3, "negative_promt": "x"}, "Did you mean negative_prompt"),
        ({"subject": "centre"}, "not trained to place a subject. It follows a horizon"),
        ({"horizon": 0.3, "anchor_strength": float("nan")}, "anchor_strength"),
    ],
)
def test_an_invalid_call_is_refused(pipe, options, message):
    with pytest.raises(UserError, match=message):
        generate_latents(pipe, **options)


def test_fused_projections_are_refused(pipe):
    pipe.fuse_qkv_projections()
    with pytest.raises(UserError, match="unfuse_qkv_projections"):
        generate_latents(pipe, horizon=0.3)


def test_an_invalid_pipeline_is_refused_and_left_as_it_was(pipe, pipe_of, adapter_of):
    before = generate_latents(pipe, horizon=0.3)
    with pytest.raises(UserError, match=r"is for Stable Diffusion XL .* this base is Stable Diffusion 1\.x"):
        anchorcomp.attach(pipe, adapter_of("placed", "sdxl"))
    assert torch.equal(generate_latents(pipe, horizon=0.3), before)
    with pytest.raises(UserError, match="StableDiffusionSAGPipeline, which is not supported"):
        anchorcomp.attach(type("StableDiffusionSAGPipeline", (), {})(), adapter_of())
    pipe.unet = diffusers.UNet2DConditionModel.from_config(pipe.unet.config, layers_per_block=2)
    with pytest.raises(UserError, match=r"does not fit this base.* Tensors: 20 missing, 0 unexpected"):
        anchorcomp.attach(pipe, adapter_of())


def test_importing_the_package_and_printing_help_load_nothing_heavy():
    code = "import sys, anchorcomp.cli.draw, anchorcomp.cli.main; print({'torch', 'numpy'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    "derive_pipeline",
    [
        diffusers.StableDiffusionPipeline.from_pipe,
        diffusers.AutoPipelineForImage2Image.from_pipe,
        lambda pipe: diffusers.StableDiffusionPipeline(**pipe.components, requires_safety_checker=False),
    ],
)
def test_a_pipeline_derived_from_an_attached_one_refuses_a_horizon(pipe, derive_pipeline):
    with pytest.raises(UserError, match=r"horizon= has no effect .* anchorcomp.attach"):
        derive_pipeline(pipe)("ocean", horizon=0.3)


def test_the_recommended_scheduler_ignores_the_pipelines_options(pipe_of, adapter_of):
    pipe = pipe_of()
    expected = generate_latents(anchorcomp.attach(pipe_of(), adapter_of(), recommended=True), horizon=0.3)
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        pipe.scheduler.config, use_karras_sigmas=True, solver_order=3
    )
    anchorcomp.attach(pipe, adapter_of(), recommended=True)
    assert torch.equal(generate_latents(pipe, horizon=0.3), expected)


@pytest.mark.parametrize(
    ("kind", "family", "is_compiled_first"),
    [("placed", "sd1", True), ("residual", "flux2", True), ("residual", "flux2", False)],
)
def test_a_compiled_model_is_steered_without_recompiling(
    pipe_of, adapter_of, kind, family, is_compiled_first
):
    def generate(pipe, **options):
        return generate_latents(pipe, width=96, height=64, num_inference_steps=2, **options)

    pipe, counter, name = pipe_of(family), CompileCounter(), "unet" if family == "sd1" else "transformer"
    unsteered = generate(pipe)
    expected = generate(anchorcomp.attach(pipe_of(family), adapter_of(kind, family)), horizon=0.3)
    torch.compiler.reset()
    if is_compiled_first:
        setattr(pipe, name, torch.compile(getattr(pipe, name), fullgraph=True, backend=counter))
        generate(pipe)
    anchorcomp.attach(pipe, adapter_of(kind, family))
    if not is_compiled_first:
        getattr(pipe, name).compile(fullgraph=True, backend=counter)
    assert compute_relative_error(generate(pipe, horizon=0.3), expected) < 1e-5
    frame_count = counter.frame_count
    assert frame_count == 1 + is_compiled_first
    assert compute_relative_error(generate(pipe, horizon=0.7, anchor_strength=2), expected) > 1e-3
    if is_compiled_first:
        assert compute_relative_error(generate(anchorcomp.detach(pipe)), unsteered) < 1e-5
    assert counter.frame_count == frame_count
