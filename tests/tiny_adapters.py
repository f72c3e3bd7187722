"""Adapters with random weights for the tiny bases, in which every part has an effect."""

from dataclasses import replace

import torch

from anchorcomp.conditions import get_condition
from anchorcomp.config.variants import AdapterSettings, SamplerSettings, Variant
from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import compute_base_digest
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.serialization import AdapterConfig, write_adapter

BANDS = {"places": [-0.2, -0.04, 0.04, 0.2], "outline": True, "blocks": ["up"], "frequencies": 2}
RESIDUAL = {"branch": "residual", "lora_rank": 0, "sites": [0.0, 0.6, 1.0], "features": 8}
PLACED_SAMPLER = SamplerSettings(
    solver="sde-dpm++",
    spacing="trailing",
    steps=3,
    text_guidance=2,
    anchor_guidance=2,
    prime=1.5,
    tone_share=0.3,
)
PAPER_SAMPLER = SamplerSettings(steps=2, text_guidance=3)
KINDS = {  # name -> condition, adapter settings, sampler settings
    "placed": ("horizon", BANDS, PLACED_SAMPLER),
    "paper": ("horizon", {}, PAPER_SAMPLER),
    "concat": ("horizon", {"branch": "concat"}, PAPER_SAMPLER),
    "lora": ("horizon", {"branch": "none"}, PAPER_SAMPLER),
    "subject": ("subject", BANDS, PLACED_SAMPLER),
    "layout": ("layout", {"rank": 0, "regions": True}, PLACED_SAMPLER),
    "residual": ("horizon", BANDS | RESIDUAL, replace(PLACED_SAMPLER, gain=1.5)),
    "residual-subject": ("subject", BANDS | RESIDUAL, PLACED_SAMPLER),
    "residual-layout": ("layout", {"regions": True} | RESIDUAL, PLACED_SAMPLER),
}


def write_random_adapter(directory, kind, base_directory):
    """Write the adapter `kind` into `directory`, which must be two levels below the base's parent."""
    (condition_name, options, sampler), base = KINDS[kind], Base(str(base_directory))
    if not base.family.has_cross_attention:
        sampler = replace(sampler, solver="native")
    settings = AdapterSettings(**{"lora_rank": 4, "lora_alpha": 8} | options)
    classes = ["sky", "sea", "tree"] if condition_name == "layout" else []
    shapes = AdapterShapes.from_denoiser(base.family, base.load_denoiser(), settings)
    torch.manual_seed(1)
    weights = Adapter(get_condition(condition_name, settings, classes), shapes).get_weights()
    for name, weight in weights.items():
        if "lora_B" in name or name.endswith(("residual.up", "residual.noise_gate")):
            weight.normal_(std=0.1)
        elif name == "latent_prior.means":
            weight.normal_()
        elif name == "skyline_prior.level":
            weight.copy_(torch.tensor([-2.5, 0.3]))
    config = AdapterConfig(
        base="../../base",
        base_digest=compute_base_digest(base.source),
        variant=Variant(adapter=settings, sampler=sampler),
        width=64,
        height=32,
        photos=10,
        steps=5,
        keep="best",
        step=5,
        family=base.family.name,
        condition=condition_name,
        classes=classes,
    )
    write_adapter(directory, config, weights)
