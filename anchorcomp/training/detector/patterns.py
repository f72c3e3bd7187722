"""Synthetic edge cases of horizon detection, each with an exact label."""

import cv2
import numpy as np

_SKY_COLOURS = np.array([[110, 160, 225], [190, 210, 235], [215, 215, 220], [245, 160, 90], [30, 40, 85]])


def render_two_tone(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a plain or graded sky over smooth ground, uint8 [size, size, 3], and its skyline, [size]."""
    y = (np.arange(size)[:, None] + 0.5) / size
    relief = rng.choice([0, 0.02, 0.06]) * _sample_smooth_noise(rng, size, int(rng.integers(2, 9)))[0, :, 0]
    skyline = (rng.uniform(0.08, 0.92) + relief).clip(0.03, 0.97)
    sky = _SKY_COLOURS[rng.integers(len(_SKY_COLOURS))] + rng.normal(0, 25, 3)
    ground = rng.uniform(0, 235, 3)
    while abs((ground - sky.clip(0, 255)) @ [0.3, 0.59, 0.11]) < 15:
        ground = rng.uniform(0, 235, 3)
    distance = (y - skyline)[..., None]
    sky_slope, ground_slope = rng.choice([0, 40, 90]) * (
        rng.normal(size=(2, 3)) / 2 + rng.normal(size=(2, 1))
    )
    coverage = (0.5 - distance * size).clip(0, 1)
    return _convert_to_uint8(
        coverage * (sky + distance * sky_slope) + (1 - coverage) * (ground + distance * ground_slope)
    ), skyline


def render_plain(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return an image of one colour, or a linear gradient between two."""
    start, end = rng.uniform(-20, 275, (2, 3)).clip(0, 255)
    gradient = _sample_gradient(rng, size)
    blend = rng.choice([0, 1]) * (gradient - gradient.min()) / np.ptp(gradient)
    return _convert_to_uint8(start + blend[..., None] * (end - start))


def render_texture(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return an image of noise at random scales, stripes, checks or bricks."""
    pattern_type = rng.integers(5)
    if pattern_type < 2:
        cell_counts = size // 2 ** rng.integers(0, 6, size=rng.integers(1, 4))
        octaves = [_sample_smooth_noise(rng, size, max(int(cells), 2)) for cells in cell_counts]
        field: np.ndarray = np.sum(octaves, axis=0) / np.sqrt(len(octaves))
        tinted = field if pattern_type else field[..., :1]
        return _convert_to_uint8(rng.uniform(60, 200, 3) + rng.uniform(15, 80) * tinted)
    row_phase, column_phase = (
        rng.uniform(4, 40) * _sample_gradient(rng, size),
        rng.uniform(4, 30) * np.arange(size) / size,
    )
    if pattern_type == 2:
        shade = (0.5 + rng.choice([0.5, 10]) * np.sin(2 * np.pi * row_phase)).clip(0, 1)
    elif pattern_type == 3:
        shade = (np.floor(2 * row_phase) + np.floor(2 * column_phase)) % 2
    else:
        shade = (row_phase % 1 < 0.15) | ((column_phase + np.floor(row_phase) / 2) % 1 < 0.08)
    start, end = rng.uniform(0, 255, (2, 3))
    grain = rng.choice([0, 8]) * _sample_smooth_noise(rng, size, size // 2)
    return _convert_to_uint8(start + shade[..., None] * (end - start) + grain)


def _sample_gradient(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return each pixel's distance along a random direction, which is vertical half of the time."""
    angle = rng.choice([0, rng.uniform(0, np.pi)])
    y, x = np.mgrid[:size, :size] / size
    return y * np.cos(angle) + x * np.sin(angle)


def _sample_smooth_noise(rng: np.random.Generator, size: int, cells: int) -> np.ndarray:
    noise = rng.standard_normal((cells, cells, 3), np.float32)
    return cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC)


def _convert_to_uint8(image: np.ndarray) -> np.ndarray:
    return image.clip(0, 255).astype(np.uint8)
