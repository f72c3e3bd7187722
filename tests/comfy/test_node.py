"""The node inside the real ComfyUI, on UNets with random weights. All but one are narrowed."""

import asyncio
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, UNet2DConditionModel
from PIL import Image

from anchorcomp.comfy.__main__ import WORKFLOW_PATH
from anchorcomp.composition.types import Box, Layout
from anchorcomp.conditions import get_condition
from anchorcomp.config.variants import AdapterSettings, SamplerSettings, Variant
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.model.base import Base
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from anchorcomp.steering.serialization import AdapterConfig, write_adapter
from anchorcomp.utils.errors import UserError
from benchmarks.speed.random_base import write_random_base
from tests.comfy.comparison import compute_relative_error, record_predictions

pytestmark = pytest.mark.full_size

ROWS, COLUMNS = 9, 12  # of the latent; halving rounds up
TIMESTEPS = [999, 499]
SAMPLING = SamplerSettings(
    spacing="trailing", steps=2, text_guidance=3, anchor_guidance=2, prime=1.5, tone_share=0.5
)
PLACED = AdapterSettings(
    branch="decoupled", frequencies=4, places=[-0.2, 0, 0.2], outline=True, blocks=["up"], lora_alpha=8
)
ADAPTERS = {
    "mixed-placed": (PLACED, "horizon"),
    "residual": (replace(PLACED, branch="residual", lora_rank=0, sites=[0.0, 0.5, 1.0]), "horizon"),
    "concat": (AdapterSettings(branch="concat", lora_rank=0), "horizon"),
    "subject": (replace(PLACED, blocks=["down", "mid", "up"]), "subject"),
    "layout": (AdapterSettings(branch="decoupled", regions=True, rank=0, lora_rank=0), "layout"),
}
CLASSES = ["sky", "sea"]


def create_narrow_model(comfy, model_class, config, **narrow_options):
    """Return a diffusers UNet with `config` and a fifth of its channels, and ComfyUI's copy of it."""
    torch.manual_seed(0)
    narrow_options["block_out_channels"] = [channels // 5 for channels in config["block_out_channels"]]
    unet = UNet2DConditionModel.from_config(config | narrow_options)
    with torch.device("meta"):
        full_weights = UNet2DConditionModel.from_config(config).state_dict()
    detected = comfy.model_detection.unet_config_from_diffusers_unet(full_weights, torch.float32)
    model_config = model_class(
        detected | {"model_channels": 64, "context_dim": unet.config.cross_attention_dim}
    )
    keys = comfy.utils.unet_to_diffusers(model_config.unet_config)
    comfy_model = model_config.get_model({})
    comfy_model.diffusion_model.load_state_dict(
        {keys[key]: weight for key, weight in unet.state_dict().items()}
    )
    return unet, comfy.model_patcher.ModelPatcher(comfy_model, torch.device("cpu"), torch.device("cpu"))


@pytest.fixture(scope="module")
def narrow_sd15(comfy, shared, base_of, tmp_path_factory):
    """The tiny base with a narrowed Stable Diffusion 1.5 UNet and its schedule, and ComfyUI's model."""
    directory, configs = (
        shutil.copytree(base_of(), tmp_path_factory.mktemp("sd15") / "base"),
        shared / "model-configs/sd15",
    )
    text_width = UNet2DConditionModel.load_config(directory / "unet")["cross_attention_dim"]
    config = UNet2DConditionModel.load_config(configs / "unet")
    unet, model = create_narrow_model(
        comfy, comfy.supported_models.SD15, config, cross_attention_dim=text_width
    )
    unet.save_pretrained(directory / "unet")
    shutil.copyfile(
        configs / "scheduler/scheduler_config.json", directory / "scheduler/scheduler_config.json"
    )
    return Base(str(directory), torch.device("cpu")), model


@pytest.fixture(scope="module")
def base(narrow_sd15):
    return narrow_sd15[0]


@pytest.fixture(scope="module")
def model(narrow_sd15, create_sampler):
    return narrow_sd15[1]


@pytest.fixture(scope="module")
def create_sampler(base, comfy_directory):
    """Write an adapter of `ADAPTERS` with random weights, and return a `Sampler` with it."""

    def write_and_load(name, unet=None, family="sd1"):
        settings, condition = ADAPTERS[name.removesuffix("-xl")]
        unet = unet or base.load_denoiser()
        torch.manual_seed(1)
        shapes = AdapterShapes.from_denoiser(base.family, unet, settings)
        module = Adapter(get_condition(condition, settings, CLASSES), shapes)
        for key, weight in module.get_weights().items():
            if key.startswith("latent_prior."):
                weight.normal_(std=0.5)
            elif key.startswith("layers.") and "lora_A" not in key:
                weight.normal_(std=0.1)
        variant = Variant(adapter=settings, sampler=SAMPLING)
        fields = {
            "width": 8 * COLUMNS,
            "height": 8 * ROWS,
            "photos": 1,
            "steps": 1,
            "step": 1,
            "keep": "last",
        }
        fields |= {"family": family, "base": "sd15", "base_digest": ""}
        config = AdapterConfig(variant=variant, condition=condition, classes=CLASSES, **fields)
        write_adapter(comfy_directory / "models/anchorcomp" / name, config, module.get_weights())
        return Sampler(base, AdaptedDenoiser(base.family, unet, module, base.device).eval(), variant)

    write_and_load("mixed-placed")
    return write_and_load


@pytest.fixture(scope="module")
def predict_noise(comfy, base):
    """The guided noise at each step of ComfyUI's Euler sampler, which is DDIM: [steps, B, C, h, w]."""
    with torch.no_grad():
        texts = base.encode_prompt(["a desert", ""]).tokens

    def run_sampler(model, count=1, steps=1, cfg=SAMPLING.text_guidance, **extra):
        generators = [torch.Generator().manual_seed(5 + row) for row in range(count)]
        noise = torch.stack([torch.randn(4, ROWS, COLUMNS, generator=entry) for entry in generators])
        sigmas = model.get_model_object("model_sampling").sigmas[[*TIMESTEPS[:steps], 0]]
        conds, predictions = ([[texts[None, 0], extra]], [[texts[None, 1], extra]]), []
        with torch.inference_mode():
            comfy.sample.sample_custom(
                *(model, noise, cfg, comfy.samplers.sampler_object("euler"), sigmas, *conds, noise * 0),
                callback=lambda step, clean, noisy, steps: predictions.append((noisy - clean) / sigmas[step]),
                seed=5,
            )
        return torch.stack(predictions)

    return run_sampler


def create_band_images(*heights):
    """A batch of images, blue above each height and green below."""
    images = torch.zeros(len(heights), 64, 64, 3)
    for image, height in zip(images, heights, strict=True):
        image[:height, :, 2] = image[height:, :, 1] = 1
    return images


@pytest.mark.parametrize("name", ADAPTERS)
def test_guided_noise_matches_the_sampler(
    name, create_sampler, apply_node, model, predict_noise, monkeypatch
):
    sampler = create_sampler(name)
    inputs, compositions = {}, [sampler.create_composition(0.3)]
    if name == "subject":
        inputs = {"subject_image": torch.zeros(1, 8, 8, 3)}
        inputs["subject_image"][0, 2:6, 4:7] = 1
        compositions = [sampler.create_composition(0.3, Box.from_edges(4 / 8, 2 / 8, 7 / 8, 6 / 8))]
    if name == "layout":
        inputs = {"layout": create_band_images(16, 40), "legend": "blue sky\n#00ff00 sea"}
        maps = [1 + (np.arange(64)[:, None] >= height).astype(np.uint8) for height in (16, 40)]
        compositions = [
            sampler.create_composition(layout=Layout(regions, ("sky", "sea"))) for regions in maps
        ]
    count, expected = len(compositions), record_predictions(monkeypatch, DDIMScheduler)
    sampler.generate_latents(
        ["a desert"] * count, [5, 6][:count], compositions, width=8 * COLUMNS, height=8 * ROWS
    )
    error = compute_relative_error(
        predict_noise(apply_node(model, adapter=name, **inputs), count, steps=2), torch.stack(expected)
    )
    assert error < 1e-4


def test_sdxl_adapter_matches_on_a_narrow_unet(
    comfy, shared, base, create_sampler, apply_node, predict_noise
):
    config = UNet2DConditionModel.load_config(shared / "model-configs/sdxl/unet")
    options = {
        "attention_head_dim": [1, 2, 4],
        "cross_attention_dim": base.load_denoiser().config.cross_attention_dim,
    }
    unet, model = create_narrow_model(comfy, comfy.supported_models.SDXL, config, **options)

    sampler, pooled = create_sampler("subject-xl", unet, "sdxl"), torch.randn(1, 1280)
    with torch.no_grad():
        embeddings, grid = base.encode_prompt(["a desert"]), (ROWS, COLUMNS)
        composition = sampler.create_composition(0.3, Box(0.6, 0.4, 0.3, 0.5))
        inputs = sampler.model.adapter.encode_batch([composition], embeddings.compute_mean_tokens(), [5])
        noise = torch.randn(1, 4, *grid, generator=torch.Generator().manual_seed(5))
        signal_scale = (1 + model.model.model_sampling.sigma_max**2) ** -0.5
        noise += SAMPLING.prime * signal_scale * sampler.model.adapter.compute_prior_latents(inputs, grid)
        sampler.model.set_control(inputs, torch.tensor([True]), grid)
        size = [8.0 * ROWS, 8.0 * COLUMNS]
        xl_inputs = {"text_embeds": pooled, "time_ids": torch.tensor([[*size, 0, 0, *size]])}
        expected = unet(noise, 999, embeddings.tokens, added_cond_kwargs=xl_inputs).sample
    patched = apply_node(model, adapter="subject-xl", subject="0.6,0.4,0.3,0.5", anchor_guidance=1)
    assert compute_relative_error(predict_noise(patched, cfg=1, pooled_output=pooled)[0], expected) < 1e-4


def test_original_model_is_unchanged_and_a_second_node_replaces_the_first(apply_node, model, predict_noise):
    before = predict_noise(model, cfg=1)
    high = apply_node(model)
    steered = predict_noise(high, cfg=1)
    low = apply_node(high, horizon=0.7)
    assert (
        compute_relative_error(steered, before) > 0.01
        and compute_relative_error(predict_noise(low, cfg=1), steered) > 0.01
    )
    assert torch.equal(predict_noise(apply_node(low), cfg=1), steered)
    assert (
        compute_relative_error(predict_noise(apply_node(model, strength=0, lora_strength=0), cfg=1), before)
        < 1e-4
    )
    assert torch.equal(predict_noise(model, cfg=1), before)
    assert (model.patches, model.model_options) == ({}, {"transformer_options": {}})


def test_second_node_removes_the_merged_lora_of_the_first(create_sampler, apply_node, model, predict_noise):
    create_sampler("residual")
    expected, with_lora = predict_noise(apply_node(model, adapter="residual")), apply_node(model)
    predict_noise(with_lora)
    assert torch.equal(predict_noise(apply_node(with_lora, adapter="residual")), expected)


def test_result_is_independent_of_prompt_batching(comfy, apply_node, model, predict_noise, monkeypatch):
    patched = apply_node(model, anchor_guidance=SAMPLING.text_guidance)
    together = predict_noise(patched)
    monkeypatch.setattr(comfy.samplers, "can_concat_cond", lambda first, second: first is second)
    assert compute_relative_error(predict_noise(patched), together) < 1e-4


def test_other_loras_and_attention_patches_still_apply(comfy, apply_node, model, predict_noise):
    key, calls = "diffusion_model.output_blocks.3.1.transformer_blocks.0.attn2.to_q.weight", []

    def record_attention(query, keys, values, options):
        calls.append(options["block"])
        return query

    styled = model.clone()
    styled.add_patches({key: (torch.zeros(256, 256),)})
    patched = apply_node(apply_node(styled))
    patched.set_model_attn2_replace(record_attention, "output", 3)
    predict_noise(patched, cfg=1, steps=1)
    assert set(calls) == {("output", 3)} and len(patched.patches[key]) == 2


def test_unsupported_models_and_conditioning_are_rejected(
    apply_node, model, predict_noise, comfy_directory, adapter_of
):
    with pytest.raises(UserError, match="area conditioning"):
        predict_noise(apply_node(model), area=(8, 8, 0, 0))
    shutil.copytree(adapter_of(), comfy_directory / "models/anchorcomp/small")
    with pytest.raises(UserError, match="does not fit this model"):
        apply_node(model, adapter="small")
    config_path = comfy_directory / "models/anchorcomp/small/adapter.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"family": "sdxl"}))
    with pytest.raises(UserError, match="is for Stable Diffusion XL"):
        apply_node(model, adapter="small")


def test_references_are_previewed_and_must_match_the_latents(
    apply_node, model, predict_noise, comfy_directory
):
    photos = torch.from_numpy(np.stack([render_scene("desert", 3, (256, 192)).image] * 2)) / 255
    with pytest.raises(UserError, match="batch_size to 2"):
        predict_noise(apply_node(model, reference=photos), count=3)
    assert [read_metadata(path)["kind"] for path in comfy_directory.glob("temp/*.png")] == ["other"] * 2


def test_example_workflow_saves_an_image(comfy, shared, create_sampler, comfy_directory):
    import execution
    import nodes
    from safetensors.torch import load_file

    write_random_base(shared / "model-configs/sd15", comfy_directory / "base")
    base = Base(str(comfy_directory / "base"), torch.device("cpu"))
    create_sampler("mixed-placed", base.load_denoiser())
    model = comfy.sd.load_diffusion_model(str(base.directory / "unet/diffusion_pytorch_model.safetensors"))
    workflow, prompt = json.loads(WORKFLOW_PATH.read_text()), {}
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    for entry in workflow["nodes"]:
        inputs = {socket["name"]: sources[socket["link"]] for socket in entry["inputs"] if socket["link"]}
        values, sockets = iter(entry["widgets_values"]), {socket["name"] for socket in entry["inputs"]}
        input_types = nodes.NODE_CLASS_MAPPINGS[entry["type"]].INPUT_TYPES()
        for name in input_types["required"] | input_types.get("optional", {}):
            if name not in sockets:
                inputs[name] = next(values)
            if name == "seed":
                next(values)  # control_after_generate
        prompt[str(entry["id"])] = {"class_type": entry["type"], "inputs": inputs}
    prompt["5"]["inputs"] |= {"width": 64, "height": 32}
    prompt["6"]["inputs"] |= {"steps": 2}
    text = load_file(base.directory / "text_encoder/model.safetensors")
    clip = comfy.sd.load_text_encoder_state_dicts(
        [{f"text_model.{key.removeprefix('text_model.')}": weight for key, weight in text.items()}]
    )
    vae = comfy.sd.VAE(load_file(base.directory / "vae/diffusion_pytorch_model.safetensors"))
    checkpoint = Path(comfy_directory, "models/checkpoints", prompt["1"]["inputs"]["ckpt_name"])
    checkpoint.parent.mkdir()
    with torch.inference_mode():
        comfy.sd.save_checkpoint(str(checkpoint), model, clip, vae)

    valid, error, outputs, node_errors = asyncio.run(execution.validate_prompt("example", prompt, None))
    assert valid, (error, node_errors)
    mock_server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *message: None)
    executor = execution.PromptExecutor(mock_server, cache_args={"ram": 0, "ram_inactive": 0})
    executor.execute(prompt, "example", {}, outputs)
    assert executor.success, executor.status_messages
    [image] = map(Image.open, comfy_directory.glob("output/anchorcomp*.png"))
    assert image.size == (64, 32) and np.ptp(image) > 0
