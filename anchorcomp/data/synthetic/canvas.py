"""The canvas of a synthetic scene, with its lighting, noise, sky and objects.

A colour is float32 [3, 1, 1], RGB in 0..1.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from anchorcomp.composition.types import Box


def parse_colour(code: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(code), np.uint8).astype(np.float32).reshape(3, 1, 1) / 255


def blend_colours(below: np.ndarray, above: np.ndarray, weight: np.ndarray | float) -> np.ndarray:
    """Interpolate between two colours or [3, H, W] images by `weight`, a number or a map."""
    return below + (above - below) * np.asarray(weight, np.float32)


def compute_smoothstep(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return 0 where `values` is below `low`, 1 above `high`, and a cubic transition in between."""
    t = ((values - low) / (high - low)).clip(0, 1)
    return t * t * (3 - 2 * t)


@dataclass(frozen=True, eq=False)
class Lighting:
    zenith: np.ndarray
    sky: np.ndarray
    glow: np.ndarray  # the sky at the horizon
    haze: np.ndarray  # what distant land fades to
    sun: np.ndarray
    lit: np.ndarray  # the light on a surface that faces the sun
    shade: np.ndarray  # and on one that does not
    cloud: np.ndarray
    cloud_shade: np.ndarray


# Each time of day has two palettes, in the field order of `Lighting`. A scene interpolates between them.
_PALETTES = {
    "dawn": (
        "5f86c4 d9b3cf ffe0b8 8f8cbb fff6dc ffe0cc 6f76ab ffe6d9 b49cc4",
        "4f9bb8 b5d6d4 ffe9b3 7a9fb0 fffbe6 ffefcf 5f829e fff3dc 9fb1c4",
    ),
    "noon": (
        "1757c2 519be8 c4e4fa 6c9bcb ffffff fffdf2 6c86b3 ffffff b4c8e3",
        "2b86cf 7cc4ec e3f4f7 74a9c2 fffff2 fff8e0 7392ad ffffff c0d2e0",
    ),
    "sunset": (
        "3b3a86 e0627a ffc457 9c4f6e fff3c2 ffac70 553d70 ffb587 8c4a7d",
        "35598f f0955c ffdb7d a8604f fffad4 ffbf73 5e4659 ffd391 a85f63",
    ),
    "dusk": (
        "141a4d 5a4aa0 f5a08f 40397a fff2e3 a892c4 34376b d98fab 3d3878",
        "0b2147 2a68a3 b5d4c7 274a78 f5faff 85a3cc 263d66 94aed1 24436f",
    ),
}
TIMES = tuple(_PALETTES)


class Canvas:
    """An image that is painted from back to front. Lengths are in image heights, from the top left."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        self.width, self.height = size
        self.rng = rng
        self.span = self.width / self.height
        self.x = (np.arange(self.width, dtype=np.float32) + 0.5) / self.height  # [W]
        self.y = (np.arange(self.height, dtype=np.float32)[:, None] + 0.5) / self.height  # [H, 1]
        self.time = TIMES[rng.integers(len(TIMES))]
        first, second = (
            np.stack([parse_colour(code) for code in palette.split()]) for palette in _PALETTES[self.time]
        )
        self.light = Lighting(*blend_colours(first, second, rng.uniform()))
        self.horizon = rng.uniform(0.15, 0.85)
        self.sun_x = rng.uniform(0.12, 0.88) * self.span
        self.sun_side = 1 if self.sun_x > self.span / 2 else -1
        self.rgb = np.zeros((3, self.height, self.width), np.float32)
        self.skyline = np.ones(self.width, np.float32)  # the highest land in each column
        self._lattice = rng.uniform(-1, 1, (64, 64)).astype(np.float32)

    def sample_noise(self, u: np.ndarray, v: np.ndarray | float = 0.0, octaves: int = 1) -> np.ndarray:
        """Return new smooth noise in about -1..1 at `u`, `v`, with features one unit apart."""
        shape = np.broadcast_shapes(np.shape(u), np.shape(v))
        u, v = (np.atleast_2d(np.broadcast_to(axis, shape)).astype(np.float32) for axis in (u, v))
        total = np.zeros(u.shape, np.float32)
        for octave in range(octaves):
            du, dv = self.rng.uniform(0, 64, 2).tolist()
            coordinates = (u * 2**octave + du, v * 2**octave + dv)
            total += (
                cv2.remap(self._lattice, *coordinates, cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
                / 2**octave
            )
        return total.reshape(shape)

    def _align_to_horizon(self, edge: np.ndarray) -> np.ndarray:
        """Return `edge` with its median on the horizon, flattened if it would leave the frame."""
        relief = edge - np.median(edge)
        relief_scale = min(
            1.0,
            (self.horizon - 0.04) / max(-relief.min(), 1e-6),
            (0.97 - self.horizon) / max(relief.max(), 1e-6),
        )
        return (self.horizon + relief * relief_scale).astype(np.float32)

    def position_edge(self, edge: np.ndarray, row: float) -> np.ndarray:
        """Return `edge` moved to `row`. The farthest layer defines the skyline; nearer ones stay below it."""
        if row == self.horizon:
            return self._align_to_horizon(edge)
        return np.maximum(edge - np.median(edge) + row, self.skyline + 0.01).astype(np.float32)

    def get_rows_below(self, edge: np.ndarray) -> np.ndarray:
        """Return the rows of `y` that terrain below `edge` can cover."""
        return self.y[int(np.clip(edge.min() * self.height, 0, self.height - 1)) :]

    def fill_below(self, edge: np.ndarray, colours: np.ndarray) -> None:
        """Cover everything below `edge`, [W], with `colours`: one colour, or an image of those rows."""
        y = self.get_rows_below(edge)
        coverage = ((y - edge) * self.height + 0.5).clip(0, 1)
        self.rgb[:, -len(y) :] = blend_colours(self.rgb[:, -len(y) :], colours, coverage)
        self.skyline = np.minimum(self.skyline, edge)

    def paint_sky(self) -> None:
        light, rng, y = self.light, self.rng, self.y
        altitude = ((self.horizon - y) / max(self.horizon, 0.4)).clip(0, 1)
        sky = blend_colours(
            blend_colours(light.glow, light.sky, compute_smoothstep(altitude, -0.12, 0.5)),
            light.zenith,
            compute_smoothstep(altitude, 0.25, 1.1),
        )
        is_sun_low = self.time in ("dawn", "sunset")
        elevation = rng.uniform(0.05, 0.2) if is_sun_low else rng.uniform(0.5, 0.85) * self.horizon
        distance = np.hypot(self.x - self.sun_x, y - max(self.horizon - elevation, 0.05))
        if self.time == "dusk":
            sky = blend_colours(
                sky,
                light.sun,
                self._sample_stars() * compute_smoothstep(altitude, 0.3, 0.9)
                + 0.25 * np.exp(-distance / 0.06),
            )
        else:
            sky = blend_colours(sky, light.glow, (0.75 if is_sun_low else 0.3) * np.exp(-distance / 0.25))
            sky = blend_colours(sky, light.sun, 0.9 * np.exp(-distance / 0.07))
        radius = rng.uniform(0.028, 0.045) if is_sun_low else rng.uniform(0.018, 0.028)
        if rng.uniform() < (0.85 if is_sun_low else 0.5):
            sky = blend_colours(sky, light.sun, ((radius - distance) * self.height + 0.5).clip(0, 1))
        self.rgb = self._add_clouds(sky, distance)

    def _sample_stars(self) -> np.ndarray:
        stars = np.zeros((self.height, self.width), np.float32)
        count = round(60 * self.span)
        rows, columns = (self.rng.random((2, count)) * [[self.height], [self.width]]).astype(int)
        stars[rows, columns] = 0.8 * self.rng.random(count) ** 3
        return stars

    def _add_clouds(self, sky: np.ndarray, sun_distance: np.ndarray) -> np.ndarray:
        """Return `sky` with a cloud layer in perspective, which fades towards the horizon."""
        above = (self.horizon - self.y).clip(0)
        perspective = 1 / (above + 0.3)
        stretch = self.rng.uniform(0.7, 1.8)
        density = self.sample_noise(
            (self.x - self.span / 2) * perspective * stretch, perspective * 3.5, octaves=5
        )
        threshold = self.rng.uniform(-0.1, 0.9)
        coverage = compute_smoothstep(density, threshold, threshold + 0.7) * compute_smoothstep(
            above, 0.02, 0.16
        )
        tint = blend_colours(
            self.light.cloud,
            self.light.cloud_shade,
            compute_smoothstep(density, threshold + 0.35, threshold + 1.3),
        )
        return blend_colours(
            sky, blend_colours(tint, self.light.sun, 0.8 * np.exp(-sun_distance / 0.12)), 0.9 * coverage
        )


_BALLOON_COLOURS = ("e8262b", "f21f8f", "ff5a1f")
_WALL_COLOURS = ("fff3d9", "f5f5f0", "ffe9a8")


def sample_shoreline(canvas: Canvas) -> np.ndarray:
    """Return a wavy, slanted edge below the horizon, [W]. It may leave the frame at the bottom."""
    rng, ground = canvas.rng, 1 - canvas.horizon
    slant = rng.uniform(-0.35, 0.35) * (canvas.x - canvas.span / 2)
    edge = (
        canvas.horizon + ground * rng.uniform(0.35, 0.6) + slant + 0.07 * canvas.sample_noise(canvas.x * 2.5)
    )
    return np.maximum(edge, canvas.horizon + 0.1)


def paint_house(canvas: Canvas) -> np.ndarray:
    """Paint a house and return its coverage of each pixel, [H, W]."""
    rng = canvas.rng
    size = rng.uniform(0.32, 0.48)
    half_width = rng.uniform(0.5, 0.75)  # relative to its height
    bottom = rng.uniform(min(max(canvas.horizon + 0.12, size + 0.05), 0.97), 0.99)
    u = (canvas.x - rng.uniform(0.15, 0.85) * canvas.span) / size
    v = (canvas.y - bottom) / size + 1  # 0 at the top, 1 at the bottom
    walls = _compute_coverage(canvas, size, 0.9 * half_width - np.abs(u), v - 0.4, 1 - v)
    roof = _compute_coverage(canvas, size, v, 0.42 - v, half_width - np.abs(u) - 0.9 * (0.42 - v))
    windows = _compute_coverage(
        canvas, size, 0.11 - np.abs(np.abs(u) - 0.45 * half_width), 0.11 - np.abs(v - 0.68)
    )
    colours = blend_colours(parse_colour(rng.choice(_WALL_COLOURS)), parse_colour("3a4254"), windows)
    colours = blend_colours(
        colours, blend_colours(parse_colour("40302e"), parse_colour("6b3a2a"), rng.uniform()), roof
    )
    return _composite_object(canvas, colours, np.maximum(walls, roof))


def paint_balloon(canvas: Canvas) -> tuple[np.ndarray, Box]:
    """Paint a balloon at a random position and return its coverage of each pixel, and its box."""
    rng = canvas.rng
    size = min(rng.uniform(0.28, 0.52), canvas.span)
    x = 0.4 * size + rng.uniform() * (canvas.span - 0.8 * size)
    y = rng.uniform(size / 2, 1 - size / 2)
    u, v = (canvas.x - x) / size, (canvas.y - y) / size + 0.5  # v: 0 at the crown, 1 under the basket
    dome = _compute_coverage(canvas, size, 0.4 - np.hypot(u, v - 0.4))
    cone = _compute_coverage(
        canvas, size, v - 0.6, 1 - v, 0.8 * (np.maximum(0.87 * (1 - v), 0.11) - np.abs(u))
    )
    stripes = compute_smoothstep(np.cos(7 * u / np.sqrt((0.2 - (v - 0.42) ** 2).clip(0.02))), 0, 0.8)
    colours = blend_colours(parse_colour(rng.choice(_BALLOON_COLOURS)), parse_colour("ffd21f"), stripes) * (
        0.92 + 0.2 * u * canvas.sun_side
    )
    colours = blend_colours(colours, parse_colour("a8321f"), compute_smoothstep(v, 0.84, 0.88))
    return _composite_object(canvas, colours, np.maximum(dome, cone)), Box(
        x / canvas.span, y, 0.8 * size / canvas.span, size
    )


def _compute_coverage(canvas: Canvas, size: float, *distances: np.ndarray) -> np.ndarray:
    """Return the coverage of the shape in which all `distances`, in units of `size`, are positive."""
    nearest = np.min(np.broadcast_arrays(*distances), axis=0)
    return (nearest * size * canvas.height + 0.5).clip(0, 1)


def _composite_object(canvas: Canvas, colours: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    canvas.rgb = blend_colours(
        canvas.rgb, colours * blend_colours(canvas.light.lit, parse_colour("ffffff"), 0.6), coverage
    )
    return coverage
