"""The bindings without ComfyUI: a mock host calls their callbacks around a diffusers denoiser."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from anchorcomp.comfy.denoisers import TransformerBinding, UNetBinding
from anchorcomp.comfy.sampling import WRAPPER_KEY, SamplerWrapper
from anchorcomp.compose.loading import build_composition, load_adapter
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.sampling.guidance import resolve_guidance
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.injection import intercept_calls
from tests.comfy.comparison import compute_relative_error, record_predictions, sample_noise

SEEDS, CFG, SIZE = [5, 6], 3.0, {"width": 64, "height": 32}


def run_patched_block(name, options, token_count, call, *args, **kwargs):
    """Run a transformer block, and apply the patches in `options` as ComfyUI does."""
    output, (stack, index) = call(*args, **kwargs), name.split(".")
    if stack == "layers":
        for patch in options["patches"]["double_block"]:
            output = patch({"img": output, "block_index": int(index)}).get("img", output)
        return output
    is_double = stack == "transformer_blocks"
    tokens = output[1] if is_double else output
    replacement = options["patches_replace"]["dit"].get(
        ("double_block" if is_double else "single_block", int(index))
    )
    if replacement:
        inputs = {"transformer_options": {"img_slice": [tokens.shape[1] - token_count, tokens.shape[1]]}}
        tokens = replacement(inputs, {"original_block": lambda inputs: {"img": tokens}})["img"]
    return (output[0], tokens) if is_double else tokens


class MockHost:
    """ComfyUI's model and sampler for the first step. Its latents are `patch_size` times finer than ours."""

    def __init__(self, base, timestep, patch_size):
        self.family, self.diffusion_model, self.patch_size = base.family, base.load_denoiser(), patch_size
        self.class_obj, self.timestep = self, timestep
        self.model_sampling = SimpleNamespace(timestep=lambda sigmas: timestep.expand(len(sigmas)))
        self.embeddings = base.encode_prompt(["ocean", ""])
        tokens = self.embeddings.list_tokens()
        self.conditions = [[{"uuid": index, "cross_attn": tokens[index][None]}] for index in range(2)]
        signal, sigma = map(float, base.family.create_schedule().get_coefficients(timestep))
        self.input_scale = signal or 1.0
        self.sigmas = torch.tensor([sigma / self.input_scale, 0])

    def __call__(self, latents, sigmas, concatenated, prompts, control, options):
        packed = torch.pixel_unshuffle(latents * self.input_scale, self.patch_size)
        with ExitStack() as stack:
            for site in self.family.list_sites(self.diffusion_model):
                if site.layout != "spatial":
                    interceptor = partial(run_patched_block, site.name, options, packed[0, 0].numel())
                    stack.enter_context(
                        intercept_calls(self.diffusion_model.get_submodule(site.name), interceptor)
                    )
            prediction = self.family.predict(
                self.diffusion_model, packed, self.timestep.expand(len(packed)), prompts
            )
        return latents - self.sigmas[0] * torch.pixel_shuffle(prediction, self.patch_size)

    def predict_conditions(self, model, conditions, latents, sigma, model_options):
        indices = [entry["uuid"] for (entry,) in conditions]
        options = model_options["transformer_options"] | {"uuids": indices}
        (wrap_model,) = options["wrappers"]["apply_model"][WRAPPER_KEY]
        batch = torch.cat([latents] * len(indices))
        prompts = self.embeddings.select([index for index in indices for _ in latents])
        return list(
            wrap_model(self, batch, sigma.expand(len(batch)), None, prompts, None, options).split(
                len(latents)
            )
        )

    def run_first_step(self, guider, sigmas, extra_args, callback, noise, latent, mask):
        latents, options = latent + noise / self.input_scale, extra_args["model_options"]
        sigma = self.sigmas[:1]
        outputs = self.predict_conditions(None, self.conditions, latents, sigma, options)
        arguments = {"model": None, "conds": self.conditions, "input": latents, "sigma": sigma}
        arguments |= {"conds_out": outputs, "cond_scale": CFG, "model_options": options}
        positive, negative = options["sampler_pre_cfg_function"][0](arguments)
        return (latents - negative - CFG * (positive - negative)) / sigma


@pytest.mark.parametrize(
    ("family", "patch_size", "anchor_guidance"),
    [("sd1", 1, None), ("sd1", 1, 1.5), ("flux2", 1, None), ("z-image", 2, 1.5)],
)
@torch.no_grad()
def test_first_step_matches_the_sampler(
    adapter_of, base_of, monkeypatch, family, patch_size, anchor_guidance
):
    adapter = load_adapter(adapter_of("residual", family))
    sampler, composition = (
        Sampler.load(str(base_of(family)), adapter),
        build_composition(adapter, 0.3, tilt=5),
    )
    base, sites = sampler.base, adapter.module.shapes.residual
    stored = adapter.config.variant.sampler
    settings = SamplerSettings(spacing="trailing", steps=1, prime=stored.prime, gain=stored.gain, joint=True)
    settings, grid = resolve_guidance(settings, CFG, anchor_guidance), base.compute_grid(**SIZE)
    scheduler = base.family.create_scheduler(settings, grid)
    predictions = record_predictions(monkeypatch, type(scheduler))
    sampler.generate_latents(
        ["ocean"] * 2, SEEDS, [composition] * 2, settings=settings, anchor_strength=0.7, **SIZE
    )

    host = MockHost(base, scheduler.timesteps[0], patch_size)
    binding = TransformerBinding(site_names=list(sites), patch_size=patch_size)
    if family == "sd1":
        binding = UNetBinding(
            attention_blocks={},
            residual_modules={name: name for name in sites},
            level_count=base.family.get_level_count(host.diffusion_model),
            default_attention=None,
        )
    wrapper = SamplerWrapper(
        adapter=adapter,
        compositions=[composition],
        anchor_strength=0.7,
        anchor_guidance=anchor_guidance,
        binding=binding,
        predict_conditions=host.predict_conditions,
    )
    noise = torch.pixel_shuffle(sample_noise(sampler, grid, SEEDS), patch_size)
    guider = SimpleNamespace(conds={"positive": host.conditions[0]})
    # Heun's method also predicts at a run's last sigma, unless that is 0.
    for sigmas in (host.sigmas, host.sigmas[0] * torch.tensor([2, 1])):
        extra_args = {"seed": SEEDS[0], "model_options": {"transformer_options": {}}}
        actual = wrapper.wrap_sampler(
            host.run_first_step, guider, sigmas, extra_args, None, noise, 0 * noise, None
        )
        assert compute_relative_error(torch.pixel_unshuffle(actual, patch_size), predictions[0]) < 1e-4
