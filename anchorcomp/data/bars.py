"""Detects letterbox and pillarbox bars. Unlike a night sky, a bar is uniform and ends in a straight edge."""

import functools

import numpy as np

_MAX_BLACK_LEVEL = 20  # video black is 16
_MIN_FRACTION, _MAX_FRACTION, _MAX_UNPAIRED_FRACTION = 0.015, 0.4, 0.2  # a bar's thickness, of the image
_RINGING_TOLERANCE = 8  # how much compression can brighten a row of a bar
_MIN_EDGE_CONTRAST = 10


def has_dark_edge(rgb: np.ndarray) -> bool:
    """Return True for every image with bars, at any resolution. A fast filter before `find_content_box`."""
    levels = (edge.max(axis=1) for edge in (rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]))
    return any(
        level.mean() <= _MAX_BLACK_LEVEL + _RINGING_TOLERANCE and np.median(level) <= _MAX_BLACK_LEVEL + 2
        for level in levels
    )


def find_content_box(rgb: np.ndarray) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom, in pixels, of the part of `rgb` inside any bars."""
    level: np.ndarray = functools.reduce(np.maximum, np.moveaxis(rgb, -1, 0))  # faster than max(axis=-1)
    left, right = _find_content_rows(level.T)
    top, bottom = _find_content_rows(level[:, left:right])
    if (left, right) == (0, level.shape[1]):  # bars above and below hide part of the side bars' edges
        left, right = _find_content_rows(level[top:bottom].T)
    return left, top, right, bottom


def _find_content_rows(level: np.ndarray) -> tuple[int, int]:
    """Return the start and stop of the rows between the top and bottom bars of `level` [H, W]."""
    height = len(level)
    (top, top_edge), (bottom, bottom_edge) = _measure_top_bar(level), _measure_top_bar(level[::-1])
    thinner = min(top, bottom)
    if thinner >= _MIN_FRACTION * height:
        # Where a bar merges into a dark part of the image, the opposite bar gives its thickness.
        if min(top_edge, bottom_edge) < 0.5:
            if (top_edge if top == thinner else bottom_edge) < 0.5:
                return 0, height
            top = bottom = thinner
        return (top, height - bottom) if max(top, bottom) <= _MAX_FRACTION * height else (0, height)
    top, bottom = (
        rows if edge >= 0.95 and _MIN_FRACTION * height <= rows <= _MAX_UNPAIRED_FRACTION * height else 0
        for rows, edge in ((top, top_edge), (bottom, bottom_edge))
    )
    return top, height - bottom


def _measure_top_bar(level: np.ndarray) -> tuple[int, float]:
    """Return the number of black rows at the top, and the fraction of the width where an edge ends them."""
    black = float(np.median(level[0]))
    if black > _MAX_BLACK_LEVEL:
        return 0, 0.0
    # Compression causes ringing near the content, so a black row may have a few brighter pixels.
    is_black = (level.mean(axis=1) <= black + _RINGING_TOLERANCE) & (
        (level > black + 40).mean(axis=1) <= 0.02
    )
    is_black[:-1] |= is_black[1:]
    rows = len(level) if is_black.all() else int(is_black.argmin())
    if rows + 3 >= len(level):
        return rows, 0.0
    if rows and level[rows].mean() < level[rows + 1].mean() / 2:  # chroma bleeds into a bar's last row
        rows += 1
    return rows, float((level[rows + 1] > level[max(rows - 2, 0)].mean() + _MIN_EDGE_CONTRAST).mean())
