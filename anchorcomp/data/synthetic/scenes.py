"""Synthetic landscapes with exact skylines, class maps and subject boxes."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import numpy as np

from anchorcomp.composition.types import Box
from anchorcomp.config.data import SCENE_CATEGORIES, SCENE_SUBJECT
from anchorcomp.data.synthetic.canvas import (
    Canvas,
    blend_colours,
    compute_smoothstep,
    paint_balloon,
    paint_house,
    parse_colour,
    sample_shoreline,
)

CATEGORIES = SCENE_CATEGORIES
SCENE_CLASSES = ("sky", *CATEGORIES, "house", SCENE_SUBJECT)


@dataclass(frozen=True, slots=True, eq=False)
class Scene:
    image: np.ndarray  # uint8 [H, W, 3]
    skyline: np.ndarray  # float32 [W]: the sky's lower edge in each column, from 0 at the top to 1
    caption: str
    mask: np.ndarray  # uint8 [H, W]: the index in CLASSES of what covers most of each pixel
    subject: Box | None

    @property
    def horizon_y(self) -> float:
        return float(np.median(self.skyline))


def render_scene(category: str, seed: int, size: tuple[int, int], *, objects: bool = False) -> Scene:
    """Render the scene of `category` and `seed` at `size`, (width, height)."""
    canvas = Canvas(size, np.random.default_rng([CATEGORIES.index(category), seed]))
    canvas.paint_sky()
    _PAINTERS[category](canvas)
    mask = np.where(canvas.y > canvas.skyline, SCENE_CLASSES.index(category), 0).astype(np.uint8)
    subject = _add_objects(canvas, category, mask) if objects else None
    image = (canvas.rgb.clip(0, 1) * 255 + 0.5).transpose(1, 2, 0).astype(np.uint8, order="C")
    return Scene(image, canvas.skyline.astype(np.float32), f"{category} at {canvas.time}", mask, subject)


def _add_objects(canvas: Canvas, category: str, mask: np.ndarray) -> Box | None:
    """Add a second terrain, a house and a balloon to `canvas` and `mask`. Return the balloon's box.

    The caption names none of them, so only a layout or a subject box can request them.
    """
    rng = canvas.rng
    if canvas.horizon < 0.65 and rng.uniform() < 0.8:
        terrain = str(rng.choice([name for name in CATEGORIES if name != category]))
        foreground = copy(canvas)
        foreground.rgb, foreground.skyline = canvas.rgb.copy(), np.ones_like(canvas.x)
        foreground.horizon = canvas.horizon + 0.15
        _PAINTERS[terrain](foreground)
        edge = np.maximum(sample_shoreline(canvas), np.maximum(foreground.skyline, canvas.skyline))
        canvas.fill_below(edge, foreground.rgb[:, -len(canvas.get_rows_below(edge)) :])
        mask[canvas.y > edge] = SCENE_CLASSES.index(terrain)
    if rng.uniform() < 0.5:
        mask[paint_house(canvas) > 0.5] = SCENE_CLASSES.index("house")
    if rng.uniform() < 0.25:
        return None
    coverage, box = paint_balloon(canvas)
    mask[coverage > 0.5] = SCENE_CLASSES.index(SCENE_SUBJECT)
    return box


def _list_layers(canvas: Canvas, gap: float) -> list[tuple[float, float]]:
    """Return (proximity in 0..1, row) of each terrain layer from the horizon down, about `gap` apart."""
    ground = 1 - canvas.horizon
    count = max(2, round(ground / gap) + 1)
    return [(i / (count - 1), canvas.horizon + ground * (i / (count - 0.4)) ** 1.15) for i in range(count)]


def _paint_mountain(canvas: Canvas) -> None:
    light, rng, x = canvas.light, canvas.rng, canvas.x
    rock = blend_colours(parse_colour("66708c"), parse_colour("8a7468"), rng.uniform())
    fog = blend_colours(light.haze, light.glow, 0.3)
    snow_depth = rng.uniform(0.04, 0.2)
    for proximity, row in _list_layers(canvas, 0.24):
        count = max(round(rng.uniform(2.5, 5) * canvas.span), 1) + 2
        peaks = ((np.arange(count) + rng.uniform(-0.9, -0.1, count)) / (count - 2) * canvas.span)[:, None]
        tops = rng.uniform(-0.13, 0.03, peaks.shape)
        slopes = rng.uniform(0.65, 1.0, peaks.shape) * (1 - 0.5 * proximity)
        outline = (tops + slopes * np.abs(x - peaks)).min(axis=0)
        edge = canvas.position_edge(outline + 0.011 * canvas.sample_noise(x * 12, octaves=3), row)
        y = canvas.get_rows_below(edge)
        depth = (y - edge).clip(0)
        # A noisy ridge line from each peak separates its lit face from its shaded one.
        rock_noise = canvas.sample_noise(x * 17, y * 12, octaves=2)
        warped_x = x + (0.1 * canvas.sample_noise(x * 3, y * 8) + 0.07 * rock_noise) * np.sqrt(depth)
        peak_index = np.searchsorted((peaks[1:, 0] + peaks[:-1, 0]) / 2, warped_x)
        facing = compute_smoothstep((warped_x - peaks[peak_index, 0]) * canvas.sun_side, -0.004, 0.004)
        surface = blend_colours(rock, parse_colour("1f3d3a"), proximity)
        if not proximity:
            snowline = canvas.horizon + snow_depth - 0.6 * depth + 0.05 * rock_noise
            surface = blend_colours(
                surface,
                parse_colour("f7f7fc"),
                compute_smoothstep(snowline - y, -0.01, 0.01) * compute_smoothstep(rock_noise, -0.9, -0.5),
            )
        sunlight = 0.12 + (0.8 - 0.35 * proximity) * facing + 0.13 * rock_noise
        colours = surface * blend_colours(light.shade, light.lit, sunlight.clip(0, 1))
        mist = 0.16 * (1 - proximity) + 0.72 * (1 - 0.8 * proximity) * compute_smoothstep(y - row, -0.03, 0.3)
        canvas.fill_below(edge, blend_colours(colours, fog, mist))


def _paint_forest(canvas: Canvas) -> None:
    light, rng, x = canvas.light, canvas.rng, canvas.x
    green = blend_colours(parse_colour("1f8558"), parse_colour("5c9e33"), rng.uniform())
    fog = blend_colours(blend_colours(light.haze, light.glow, 0.45), green, 0.3)
    thickness = rng.uniform(0.5, 0.8)
    for proximity, row in _list_layers(canvas, 0.17):
        size = 0.06 + 0.3 * proximity**1.5 * (1.15 - canvas.horizon)
        count = round(canvas.span / size * 2.8) + 2
        trunks = ((np.arange(count) + rng.uniform(-0.4, 0.4, count)) / (count - 1) * canvas.span)[:, None]
        offset = np.abs(x - trunks) / size
        crowns = size * (2.7 * offset + 0.05 * np.sin(offset * 110) - rng.uniform(0.35, 1.0, (count, 1)))
        tree_index = crowns.argmin(axis=0)
        hill = 0.05 * canvas.sample_noise(x * 1.8) + rng.uniform(-0.12, 0.12) * x / canvas.span
        edge = canvas.position_edge(hill + crowns.min(axis=0), row)
        y = canvas.get_rows_below(edge)
        depth = (y - edge).clip(0) / size
        x_offset = (x - trunks[tree_index, 0]) / size
        side = compute_smoothstep(x_offset * canvas.sun_side, -0.06, 0.08)
        branch_shading = np.sin((y / size - 0.6 * np.abs(x_offset)) * 42 + tree_index) * proximity
        sunlight = (0.25 + 0.6 * side + 0.2 * branch_shading) * (1 - compute_smoothstep(depth, 0.1, 0.9))
        leaves = (
            green * rng.uniform(0.8, 1.1, count).astype(np.float32)[tree_index] * (0.85 - 0.3 * proximity)
        )
        colours = leaves * blend_colours(
            0.75 * light.shade, blend_colours(light.lit, parse_colour("ffffff"), 0.3), sunlight.clip(0, 1)
        )
        fog_density = compute_smoothstep(y - row - hill + np.median(hill), 0, 0.17)
        canvas.fill_below(
            edge,
            blend_colours(
                colours, fog, (1 - proximity) * 0.22 + (1 - 0.9 * proximity) * thickness * fog_density
            ),
        )


def _paint_desert(canvas: Canvas) -> None:
    light, rng, x = canvas.light, canvas.rng, canvas.x
    sand = blend_colours(parse_colour("f7c274"), parse_colour("ed914a"), rng.uniform())
    lit, shade = (
        sand * blend_colours(light.lit, parse_colour("ffffff"), 0.2),
        blend_colours(sand * light.shade, parse_colour("8c4538"), 0.4),
    )
    for proximity, row in _list_layers(canvas, 0.16):
        length = rng.uniform(0.35, 0.6) + 0.8 * proximity
        phase = x / length + rng.uniform() + 0.2 * canvas.sample_noise(x / length)
        trough = np.abs(phase % 1 - 0.5) * 2  # 0 on a crest
        profile = 0.07 * length * (trough * (2 - trough) + compute_smoothstep(trough, 0, 1))
        edge = canvas.position_edge(profile + 0.02 * canvas.sample_noise(x * 2.2), row)
        y = canvas.get_rows_below(edge)
        depth = (y - edge).clip(0) / length
        # The leeward face of a dune is shaded, behind a sinusoidal line from the crest.
        crest_offset = 0.07 * np.sin(depth * rng.uniform(20, 32)) + 0.5 * depth
        shadow_phase = ((0.5 - phase) * canvas.sun_side + crest_offset) % 1
        shadow = compute_smoothstep(shadow_phase, 0, 1.5 / (canvas.height * length)) * (
            1 - compute_smoothstep(shadow_phase, 0.15, 0.75)
        )
        ripples = np.sin((y + 0.25 * x + 0.012 * canvas.sample_noise(x * 9, y * 9)) * 260 / (0.5 + proximity))
        dimmed = 0.9 * shadow + 0.25 * compute_smoothstep(depth, 0, 0.3) + 0.05 * proximity * ripples
        colours = blend_colours(lit, shade, dimmed.clip(0, 1)) * (0.86 + 0.14 * proximity)
        canvas.fill_below(edge, blend_colours(colours, light.haze, 0.35 * (1 - proximity) ** 2))


def _paint_ocean(canvas: Canvas) -> None:
    light, rng, x = canvas.light, canvas.rng, canvas.x
    edge = np.full(canvas.width, canvas.horizon, np.float32)
    y = canvas.get_rows_below(edge)
    depth = (y - canvas.horizon).clip(0)
    x_offset, log_depth = (x - canvas.span / 2) / (0.5 * depth + 0.22), np.log(depth + 0.07)
    swell = canvas.sample_noise(x_offset * 1.3, log_depth * rng.uniform(8, 13), octaves=2)
    ripples = canvas.sample_noise(x_offset * 7, log_depth * 34)
    daylight = blend_colours(light.shade, parse_colour("ffffff"), 0.8 if canvas.time == "noon" else 0.3)
    deep = blend_colours(parse_colour("0a4aa8"), parse_colour("0a75a3"), rng.uniform())
    colours = (
        blend_colours(
            deep, parse_colour("1fc4c4"), rng.uniform(0.1, 0.9) * compute_smoothstep(depth, 0.03, 0.6)
        )
        * daylight
    )
    colours = blend_colours(
        colours,
        light.sky,
        (0.2 + (0.17 * swell + 0.1 * ripples) * compute_smoothstep(depth, -0.08, 0.12)).clip(0, 1),
    )
    colours = colours * (1 + 0.18 * swell * compute_smoothstep(depth, 0, 0.3))
    foam = (
        compute_smoothstep(swell + 0.35 * ripples, 0.85, 1.25)
        * compute_smoothstep(depth, 0.08, 0.35)
        * rng.uniform(0.2, 1)
    )
    colours = blend_colours(colours, blend_colours(light.lit, light.cloud, 0.5), foam)
    reflection = np.exp(-(((x - canvas.sun_x) / (0.06 + 0.25 * depth)) ** 2)) * compute_smoothstep(
        depth, -0.01, 0.03
    )
    strength = 0.95 if canvas.time in ("dawn", "sunset") else 0.55
    colours = blend_colours(colours, light.cloud, 0.4 * strength * reflection)
    glitter = strength * compute_smoothstep(ripples + 1.1 * reflection, 0.8, 1.6) * reflection**0.3
    canvas.fill_below(edge, blend_colours(colours, blend_colours(light.glow, light.sun, 0.6), glitter))


_PAINTERS: dict[str, Callable[[Canvas], None]] = {
    "mountain": _paint_mountain,
    "forest": _paint_forest,
    "desert": _paint_desert,
    "ocean": _paint_ocean,
}
