"""Rasterises the parts of a composition onto a grid. No function here has weights.

Each returns the weight of every region at every cell, [B, rows, columns, regions], summing to at most 1.
"""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from anchorcomp.composition.types import LAYOUT_SIZE, Grid

_MIN_SAMPLES_PER_SIDE = 4  # of a cell, to estimate the fraction of it that a layout's region covers


def rasterize_bands(skylines: Tensor, offsets: Tensor, grid: Grid, tilts: Tensor | None = None) -> Tensor:
    """Return one band for each of `offsets`, the increasing distances below `skylines`, [B, points].

    A cell interpolates between the two offsets around it, so its weights follow shifts smaller than a row.
    `tilts`, [B, 1] in degrees, shear the skylines about the frame's centre. Cells are square.
    """
    rows, columns = grid
    centres = (torch.arange(rows, device=skylines.device) + 0.5) / rows
    heights = interpolate(skylines[:, None], columns, mode="linear")
    if tilts is not None:
        positions = (torch.arange(columns, device=skylines.device) + 0.5 - columns / 2) / rows
        heights = heights + (tilts.deg2rad().tan() * positions)[:, None]
    distances = (centres[:, None] - heights)[..., None]  # [B, rows, columns, 1]
    steps = ((distances - offsets[:-1]) / offsets.diff()).clamp(0, 1)
    return -steps.diff(prepend=torch.ones_like(distances), append=torch.zeros_like(distances))


def rasterize_box(boxes: Tensor, division_count: int, grid: Grid) -> Tensor:
    """Split `boxes`, [B, 4] as centre and size, into `division_count` rows and columns of regions."""
    vertical = _compute_coverage(boxes[:, 1], boxes[:, 3], division_count, grid[0])
    horizontal = _compute_coverage(boxes[:, 0], boxes[:, 2], division_count, grid[1])
    return (vertical[:, :, None, :, None] * horizontal[:, None, :, None, :]).flatten(3)


def rasterize_layout(region_maps: Tensor, region_count: int, grid: Grid) -> Tensor:
    """Return the fraction of each cell covered by each index in `region_maps`, uint8 [B, H, W]."""
    rows, columns = grid
    samples = max(_MIN_SAMPLES_PER_SIDE, LAYOUT_SIZE // max(grid))
    resized = interpolate(region_maps[:, None], (rows * samples, columns * samples), mode="nearest-exact")
    indices = resized.view(-1, rows, samples, columns, samples).transpose(2, 3).flatten(3).long()
    weights = torch.zeros(len(region_maps), rows, columns, region_count, device=region_maps.device)
    return weights.scatter_add(3, indices, weights.new_full((), samples**-2).expand(indices.shape))


def _compute_coverage(centres: Tensor, lengths: Tensor, division_count: int, cell_count: int) -> Tensor:
    """Return the fraction of each cell that each division covers along one axis: [B, cells, divisions]."""
    fractions = torch.linspace(-0.5, 0.5, division_count + 1, device=centres.device)
    edges = (centres[:, None] + lengths[:, None] * fractions)[:, None] * cell_count
    return (edges - torch.arange(cell_count, device=centres.device)[:, None]).clamp(0, 1).diff()
