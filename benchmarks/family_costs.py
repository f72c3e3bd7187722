"""Counts the parameters, operations and memory of each real transformer with its preset's adapter.

    python -m benchmarks.family_costs [--run]

Counting uses the meta device and needs no weights. `--run` also runs FLUX.2 klein 4B with random weights: on
a GPU it trains and generates at the preset's sizes, and on a CPU it makes one small pass.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from torch.utils.flop_counter import FlopCounterMode

from anchorcomp.composition.types import Anchor, Composition, Grid
from anchorcomp.conditions import get_condition
from anchorcomp.config.loader import load_settings
from anchorcomp.config.settings import Settings
from anchorcomp.model.families import list_families
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from benchmarks.speed.architectures import KLEIN_4B
from benchmarks.speed.workload import DEVICE, META, measure_seconds

TOKEN_SIZE = 16  # pixels
TEXT_LENGTH = 512
# family -> transformer class, the options that differ from the class's defaults, pooled prompt width
TRANSFORMERS: dict[str, tuple[str, dict[str, Any], int]] = {
    "flux2": ("Flux2Transformer2DModel", KLEIN_4B, 0),
    "z-image": ("ZImageTransformer2DModel", {}, 0),
    "qwen-image": ("QwenImageTransformer2DModel", {}, 0),
    "flux1": ("FluxTransformer2DModel", {"guidance_embeds": True}, 768),
}


def create_model(family_name: str, device: torch.device) -> tuple[AdaptedDenoiser, Settings]:
    """Return the real transformer of `family_name` in bf16 with random weights, and its preset."""
    family: Any = list_families()[family_name]({}, {})
    with tempfile.TemporaryDirectory() as directory:
        settings = load_settings([f"preset={family.preset}", f"out={directory}"])
    class_name, options, _ = TRANSFORMERS[family_name]
    with META:
        denoiser = torch.nn.Module.to(getattr(diffusers, class_name)(**options), torch.bfloat16)
    if device != META:
        for parameter in denoiser.to_empty(device=device).parameters():
            parameter.detach().uniform_(-0.02, 0.02)
    condition = get_condition("horizon", settings.variants["placed"].adapter)
    adapter = Adapter(condition, AdapterShapes.from_denoiser(family, denoiser, condition.settings))
    return AdaptedDenoiser(family, denoiser, adapter, device), settings


def prepare_pass(model: AdaptedDenoiser, batch_size: int, grid: Grid) -> Callable[[], torch.Tensor]:
    """Return a function that computes the control and the prediction for random inputs."""
    family, device = model.family, model.denoiser.device
    encoded = model.adapter.condition.encode_composition(Composition(Anchor(0.333, 0.9, 0.3, 0.15)))
    inputs = {name: tensor[None].to(device) for name, tensor in encoded.items()}
    with device:
        tokens = torch.randn(batch_size, TEXT_LENGTH, family.get_text_width(model.denoiser))
        prompts = PromptEmbeddings.from_tokens(tokens, torch.randn(batch_size, TRANSFORMERS[family.name][2]))
        latents = torch.randn(batch_size, family.get_latent_channels(model.denoiser), *grid)
        timesteps, mask = torch.full([batch_size], 500.0), torch.ones(batch_size, dtype=torch.bool)
    return partial(model.forward, latents, timesteps, prompts, inputs, mask)


def get_grid(section: Any) -> Grid:
    return section.height // TOKEN_SIZE, section.width // TOKEN_SIZE


def count_costs(family_name: str) -> dict[str, float]:
    """Return the sizes of the transformer and adapter, and the cost of training on one image."""
    model, settings = create_model(family_name, META)
    weights = {weight.untyped_storage()._cdata for weight in model.parameters()}
    saved_bytes = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage())._cdata not in weights:
            saved_bytes[storage._cdata] = storage.nbytes()
        return tensor

    # Z-Image's transformer disables autocast, which raises on the meta device.
    with FlopCounterMode(display=False) as counter, patch("torch.amp.autocast", return_value=nullcontext()):
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            prediction = prepare_pass(model, 1, get_grid(settings.train))()
        forward_operations = counter.get_total_flops()
        prediction.sum().backward()
    return {
        "transformer GB": sum(weight.nbytes for weight in model.denoiser.parameters()) / 1e9,
        "adapter parameters": sum(weight.numel() for weight in model.adapter.parameters()),
        "forward TFLOP": forward_operations / 1e12,
        "training step TFLOP": counter.get_total_flops() / 1e12,
        "saved activations GB": sum(saved_bytes.values()) / 1e9,
    }


def run_klein() -> None:
    model, settings = create_model("flux2", DEVICE)
    if DEVICE.type != "cuda":
        with torch.no_grad():
            prediction = prepare_pass(model, 1, (4, 6))()
        print(f"96x64: shape {tuple(prediction.shape)}, finite {bool(prediction.isfinite().all())}")
        return
    predict = prepare_pass(model, settings.train.micro_batch, get_grid(settings.train))
    actions = {
        "training pass": lambda: predict().square().mean().backward(),
        "guided step": torch.no_grad()(prepare_pass(model, 2, get_grid(settings.generate))),
    }
    for name, action in actions.items():
        torch.cuda.reset_peak_memory_stats()
        print(
            f"{name}: {measure_seconds(action, 7):.3f} s, peak {torch.cuda.max_memory_allocated() / 1e9:.1f} "
            "GB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--run", action="store_true", help="also run FLUX.2 klein 4B")
    should_run = parser.parse_args().run
    for family_name in TRANSFORMERS:
        costs = ", ".join(f"{name} {value:,.6g}" for name, value in count_costs(family_name).items())
        print(f"{family_name}: {costs}", flush=True)
    if should_run:
        run_klein()


if __name__ == "__main__":
    main()
