"""The node inside the real ComfyUI, on its copies of the tiny transformers."""

from functools import cache

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from anchorcomp.compose.loading import build_composition, load_adapter
from anchorcomp.model.families import ModelFamily
from anchorcomp.sampling.guidance import resolve_guidance
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.errors import UserError
from tests.comfy.comparison import compute_relative_error, record_predictions, sample_noise

pytestmark = pytest.mark.full_size

FAMILIES = ("flux2", "z-image", "qwen-image", "flux1")
# With an odd side, ComfyUI and diffusers centre the positions of Qwen-Image differently, adapter or not.
GRID, SEEDS, PROMPTS = (4, 6), [5, 6], ["desert ocean", ""]
FLUX = {"hidden_size": 32, "num_heads": 2, "depth": 2, "depth_single_blocks": 2}
# The tiny sizes, and what ComfyUI's model_detection.py sets for the real ones.
CONFIGS = {
    "flux1": ("Flux", FLUX | {
        "in_channels": 4, "out_channels": 4, "patch_size": 2, "context_in_dim": 16, "axes_dim": [4, 6, 6],
        "mlp_ratio": 4.0, "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": [],
    }),
    "flux2": ("Flux2", FLUX | {
        "in_channels": 16, "out_channels": 16, "patch_size": 1, "context_in_dim": 48, "axes_dim": [4] * 4,
        "mlp_ratio": 3.0, "theta": 2000, "qkv_bias": False, "guidance_embed": False, "txt_ids_dims": [3],
        "vec_in_dim": None, "global_modulation": True, "mlp_silu_act": True, "ops_bias": False,
        "default_ref_method": "index", "ref_index_scale": 10.0,
    }),
    "qwen-image": ("QwenImage", {
        "in_channels": 16, "out_channels": 4, "num_layers": 2, "attention_head_dim": 16,
        "num_attention_heads": 2, "joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6),
    }),
    "z-image": ("ZImage", {
        "in_channels": 4, "dim": 32, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2,
        "cap_feat_dim": 16, "axes_dims": [4, 6, 6], "rope_theta": 256.0, "qk_norm": True, "multiple_of": 1,
        "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "time_scale": 1000.0,
        "pad_tokens_multiple": 32,
    }),
}  # fmt: skip
# The FLUX.2 tensors that ComfyUI's `flux_to_diffusers` does not name.
FLUX2_KEYS = {
    "time_guidance_embed.timestep_embedder.linear_1.weight": "time_in.in_layer.weight",
    "time_guidance_embed.timestep_embedder.linear_2.weight": "time_in.out_layer.weight",
    **{
        f"{name}.linear.weight": f"{name}.lin.weight"
        for name in (
            "double_stream_modulation_img",
            "double_stream_modulation_txt",
            "single_stream_modulation",
        )
    },
}


def create_model(comfy, family, weights):
    """Return ComfyUI's model with `weights`, which have diffusers' names."""
    class_name, config = CONFIGS[family]
    keys = {}
    if family == "flux1":
        config = config | {"vec_in_dim": weights["time_text_embed.text_embedder.linear_1.weight"].shape[1]}
    if family.startswith("flux"):
        keys = comfy.utils.flux_to_diffusers(config) | FLUX2_KEYS
    base_model = getattr(comfy.supported_models, class_name)(config | {"dtype": torch.float32}).get_model({})
    base_model.latent_format = comfy.latent_formats.LatentFormat()  # the real ones have 16 channels
    transformer = base_model.diffusion_model
    if family == "z-image":
        keys = comfy.utils.z_image_to_diffusers(config)
        # ComfyUI's sizes for this layer assume a width of 1024 or more.
        transformer.t_embedder = type(transformer.t_embedder)(1024, output_size=32, operations=torch.nn)
    targets = transformer.state_dict()
    for target in targets.values():
        target.fill_(torch.nan)
    for name, weight in weights.items():
        key = keys.get(name, name)
        key, window, *transforms = (key, None) if isinstance(key, str) else key
        target = targets[key].narrow(*window) if window else targets[key]
        target.copy_(transforms[0](weight) if transforms else weight)
    return comfy.model_patcher.ModelPatcher(base_model, torch.device("cpu"), torch.device("cpu"))


def convert_latents(family, latents):
    """Convert our latents to ComfyUI's layout."""
    if family == "flux2":
        return latents
    unpacked = torch.pixel_shuffle(latents, 2)
    return unpacked[:, :, None] if family == "qwen-image" else unpacked


@pytest.fixture(scope="module")
def load_family(comfy, comfy_directory, base_of, adapter_of):
    """Return our sampler and ComfyUI's model for a family. The node lists its adapter under that name."""

    @cache
    def load_once(family):
        (comfy_directory / "models/anchorcomp" / family).symlink_to(adapter_of("residual", family))
        sampler = Sampler.load(str(base_of(family)), adapter_of("residual", family))
        return sampler, create_model(comfy, family, sampler.model.denoiser.state_dict())

    return load_once


@pytest.fixture(scope="module")
def predict_velocity(comfy, load_family):
    """The guided prediction at each step of ComfyUI's Euler sampler, in its layout."""

    @torch.inference_mode()
    def run_sampler(family, model, cfg=1.0, noise=None, **extra):
        sampler, predictions = load_family(family)[0], []
        noise = convert_latents(family, sample_noise(sampler, GRID, SEEDS)) if noise is None else noise
        sigmas = sampler.base.family.create_scheduler(sampler.variant.sampler, GRID).sigmas
        embeddings = sampler.base.encode_prompt(PROMPTS)
        conds = [
            [
                [
                    tokens[None],
                    extra | ({"pooled_output": pooled[None], "guidance": 2.0} if len(pooled) else {}),
                ]
            ]
            for tokens, pooled in zip(embeddings.list_tokens(), embeddings.pooled, strict=True)
        ]
        comfy.sample.sample_custom(
            *(model, noise, cfg, comfy.samplers.sampler_object("euler"), sigmas, *conds, noise * 0),
            callback=lambda step, clean, noisy, steps: predictions.append((noisy - clean) / sigmas[step]),
            seed=SEEDS[0],
        )
        return torch.stack(predictions)

    return run_sampler


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"tilt": -6, "skyline": "0.6,0.3,0.55", "anchor_guidance": 1.5}])
def test_guided_velocity_matches_the_sampler(
    family, options, load_family, apply_node, predict_velocity, adapter_of, monkeypatch
):
    sampler, model = load_family(family)
    # ComfyUI leaves Qwen-Image's rescaling to its CFGNorm node.
    monkeypatch.setattr(type(sampler.base.family), "rescale_guidance", ModelFamily.rescale_guidance)
    predictions = record_predictions(monkeypatch, FlowMatchEulerDiscreteScheduler)
    shape = {key: options[key] for key in ("tilt", "skyline")} if options else {"horizon": 0.3}
    composition = build_composition(load_adapter(adapter_of("residual", family)), **shape)
    settings = resolve_guidance(sampler.variant.sampler, 2.0, options.get("anchor_guidance"))
    size = {"width": 16 * GRID[1], "height": 16 * GRID[0]}
    sampler.generate_latents([PROMPTS[0]] * 2, SEEDS, [composition] * 2, settings=settings, **size)
    expected = torch.stack([convert_latents(family, prediction) for prediction in predictions])
    cfg = 2.0 if sampler.base.family.uses_cfg else 1.0
    actual = predict_velocity(family, apply_node(model, adapter=family, **options), cfg)
    assert compute_relative_error(actual, expected) < 1e-4
    assert compute_relative_error(predict_velocity(family, model, cfg), expected) > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_target_is_steered_beside_a_reference_image(
    family, load_family, apply_node, predict_velocity
):
    """Compare the tokens that enter the output layer. Only the last block is steered."""
    sampler, model = load_family(family)
    transformer, outputs = model.model.diffusion_model, []
    patched = apply_node(model, adapter=family)
    [wrapper] = patched.get_wrappers("sampler_sample", "anchorcomp")
    wrapper.__self__.binding.site_names[:] = [sampler.base.family.list_sites(sampler.model.denoiser)[-1].name]
    reference = convert_latents(family, sample_noise(sampler, (2, 2), [1]))
    layer = transformer.norm_out if family == "qwen-image" else transformer.final_layer
    with layer.register_forward_pre_hook(lambda module, args: outputs.append(args[0].clone())):
        for candidate in (model, patched):
            predict_velocity(family, candidate, reference_latents=[reference])
    is_changed = (outputs[0] != outputs[len(outputs) // 2]).any(2)[0]
    # Z-Image pads each part to 32 tokens, and has two captions and the reference before the target.
    start = 3 * 32 if family == "z-image" else 0
    assert is_changed.nonzero().flatten().tolist() == list(range(start, start + GRID[0] * GRID[1]))
    assert len(is_changed) >= start + GRID[0] * GRID[1] + 4


def test_odd_latent_at_strength_0_equals_the_base(load_family, apply_node, predict_velocity):
    model, noise = load_family("flux1")[1], torch.randn(1, 4, 5, 7)
    actual = predict_velocity("flux1", apply_node(model, adapter="flux1", strength=0), noise=noise)
    assert compute_relative_error(actual, predict_velocity("flux1", model, noise=noise)) < 1e-6


def test_another_nodes_block_patch_still_applies(load_family, apply_node, predict_velocity):
    patched, calls = apply_node(load_family("flux1")[1], adapter="flux1"), []
    expected = predict_velocity("flux1", patched)

    def record_block(inputs, extra):
        calls.append(inputs)
        return extra["original_block"](inputs)

    patched.set_model_patch_replace(record_block, "dit", "double_block", 0)
    assert torch.equal(predict_velocity("flux1", patched), expected) and calls


def test_unfit_models_and_latents_are_rejected(load_family, apply_node, predict_velocity, monkeypatch):
    model = load_family("qwen-image")[1]
    with pytest.raises(UserError, match="2 frames or layers"):
        predict_velocity(
            "qwen-image", apply_node(model, adapter="qwen-image"), noise=torch.randn(1, 4, 2, 4, 4)
        )
    load_family("flux2")
    with pytest.raises(UserError, match=r"is for FLUX\.2 klein.*this base is Qwen-Image"):
        apply_node(model, adapter="flux2")
    monkeypatch.setattr(model.model.diffusion_model.txt_in, "out_features", 64)
    with pytest.raises(UserError, match="does not fit this model"):
        apply_node(model, adapter="qwen-image")
