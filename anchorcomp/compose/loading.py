"""Loads an adapter by name, and resolves a user's keywords or `Order` with that adapter's defaults."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from anchorcomp.compose.orders import Order
from anchorcomp.compose.parsing import (
    HorizonLike,
    LayoutLike,
    SkylineLike,
    SubjectLike,
    parse_box,
    parse_horizon,
    parse_layout,
    parse_skyline,
    parse_tilt,
)
from anchorcomp.compose.reference import Reference
from anchorcomp.compose.resolution import find_adapter, format_adapter_source, is_hub_source
from anchorcomp.composition.types import LAYOUT_SIZE, Anchor, Composition
from anchorcomp.model.stock_schedulers import parse_scheduler
from anchorcomp.sampling.guidance import resolve_guidance
from anchorcomp.sampling.metadata import GenerationRequest
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import require


def load_adapter(
    source: str | Path, *, revision: str | None = None, subfolder: str | None = None
) -> PretrainedAdapter:
    """Load `source`: an adapter's file, its directory, or a hub name. `revision` is a git reference."""
    source = format_adapter_source(source, revision, subfolder)
    path = find_adapter(source)
    return PretrainedAdapter.load(path, str(source if is_hub_source(source) else path))


def build_composition(
    adapter: PretrainedAdapter,
    horizon: HorizonLike | None = None,
    subject: SubjectLike | None = None,
    layout: LayoutLike | None = None,
    *,
    tilt: float | str | None = None,
    skyline: SkylineLike | None = None,
    like: Reference | None = None,
    legend: str | PathLike[str] | None = None,
    aspect: float | None = None,
) -> Composition:
    """Parse a request for `adapter`. `aspect`, width over height, shapes a subject given as a point.

    The horizon defaults to the median of `skyline`. If both are given, the skyline is shifted to it.
    """
    if like:
        require(
            horizon is None and skyline is None, "Give a reference photo, or a horizon or skyline, not both."
        )
        require(
            like.horizon is not None,
            "No horizon was detected in the reference photo. Choose one with more sky, or give a horizon.",
        )
        horizon = like.horizon
    adapter.check_parts(horizon=horizon, subject=subject, layout=layout)
    require(legend is None or layout is not None, "legend= names a layout's colours. Give the layout too.")
    degrees = 0.0 if tilt is None else parse_tilt(tilt)
    adapter.check_horizon_shape(has_tilt=bool(degrees), has_skyline=skyline is not None)
    horizon_y = None if horizon is None else parse_horizon(horizon)
    outline = None if skyline is None else parse_skyline(skyline)
    if outline is not None:
        median = float(np.median(outline))
        horizon_y = horizon_y or parse_horizon(median)
        outline += horizon_y - median
    require(horizon_y is not None or not degrees, f"tilt={tilt} needs a horizon or a skyline to rotate.")
    config = adapter.config
    aspect = aspect or config.width / config.height
    composition = Composition(
        None if horizon_y is None else Anchor(horizon_y, *config.variant.request),
        None if subject is None else parse_box(subject, aspect),
        None if layout is None else parse_layout(layout, config.classes, aspect, legend),
        outline,
        degrees,
    )
    adapter.check_composition(composition)
    return like.apply_skyline(composition) if like else composition


def resolve_order(order: Order, adapter: PretrainedAdapter) -> GenerationRequest:
    """Return the request of the first image of `order`. It needs no base, so errors precede loading one."""
    config = adapter.config
    width, height = order.compute_size(config.width, config.height)
    composition = build_composition(
        adapter,
        order.horizon,
        order.subject,
        order.layout,
        tilt=order.tilt,
        skyline=order.skyline,
        like=order.like,
        legend=order.legend,
        aspect=width / height,
    )
    require(
        composition.anchor is not None or not order.exact,
        "An exact crop needs a horizon. Give one, a skyline or a reference photo.",
    )
    if composition.layout:  # the record stores this map
        composition = replace(
            composition, layout=composition.layout.crop((0, 0, 1, 1), LAYOUT_SIZE, LAYOUT_SIZE)
        )
    sampler = resolve_guidance(config.variant.sampler, order.guidance, order.anchor_guidance)
    negative_prompt = sampler.negative_prompt if order.negative_prompt is None else order.negative_prompt
    return GenerationRequest(
        prompt=order.prompt,
        seed=order.seed,
        composition=composition,
        sampler=replace(sampler, steps=order.steps or sampler.steps, negative_prompt=negative_prompt),
        width=width,
        height=height,
        has_margin=order.exact,
        anchor_strength=order.anchor_strength,
        lora_strength=order.lora_strength,
        scheduler=parse_scheduler(order.scheduler) if order.scheduler else None,
        image=str(Path(order.image).expanduser().resolve()) if order.image else None,
        image_strength=order.image_strength if order.image else 1.0,
    )
