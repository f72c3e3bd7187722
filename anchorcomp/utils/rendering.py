"""Renders detections onto images, and images onto contact sheets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

SKYLINE_COLOUR, HORIZON_COLOUR = (255, 40, 130), (255, 235, 60)
HORIZON_LEGEND = "Black arrow: requested horizon. Orange ticks: measured horizon. Cross: none detected."
BOX_LEGEND = "White box: requested subject. Orange box: measured subject."

_OUTLINE_COLOUR, _TEXT_COLOUR, _MEASURED_COLOUR = (20, 20, 20), "#1d2430", "#ff7a00"
_SUBPIXEL_BITS = 4
_DASH_COUNT = 24
_FONT_SIZE, _LINE_HEIGHT, _GUTTER, _ROW_GAP = 16, 22, 12, 6

type Edges = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the image


def draw_skyline(rgb: np.ndarray, skyline: np.ndarray, horizon_y: float | None) -> np.ndarray:
    """Return a copy of `rgb` with `skyline` as a solid line, broken at NaN, and `horizon_y` dashed."""
    height, width = rgb.shape[:2]
    image, thickness = rgb.copy(), max(1, round(max(width, height) / 220))
    points = np.stack([(np.arange(len(skyline)) + 0.5) / len(skyline), skyline], axis=1)
    segments = [part[~np.isnan(part[:, 1])] for part in np.split(points, np.flatnonzero(np.isnan(skyline)))]
    dash_starts = () if horizon_y is None else range(_DASH_COUNT)
    dashes = [[((start + offset) / _DASH_COUNT, horizon_y) for offset in (0, 0.55)] for start in dash_starts]
    for lines, colour in ((segments, SKYLINE_COLOUR), (dashes, HORIZON_COLOUR)):
        scaled = [(np.array(line) * (width, height) - 0.5) * 2**_SUBPIXEL_BITS for line in lines if len(line)]
        curves = [line.round().astype(np.int32) for line in scaled]
        for line_colour, line_width in ((_OUTLINE_COLOUR, thickness + 2), (colour, thickness)):
            cv2.polylines(image, curves, False, line_colour, line_width, cv2.LINE_AA, _SUBPIXEL_BITS)
    return image


@dataclass(frozen=True, eq=False)
class Panel:
    """One image of a contact sheet. The measured horizon is marked only if one was requested."""

    image: np.ndarray  # uint8 [H, W, 3]
    captions: Sequence[str] = ()  # lines under the image
    requested_horizon: float | None = None
    measured_horizon: float | None = None
    requested_box: Edges | None = None
    measured_box: Edges | None = None


def render_contact_sheet(
    rows: Sequence[Sequence[Panel | None]],
    panel_width: int,
    *,
    row_labels: Sequence[str] = (),
    column_labels: Sequence[str] = (),
    title: str = "",
    footer: str = "",
    legend: Mapping[str, Sequence[int]] | None = None,
) -> np.ndarray:
    """Return a uint8 RGB grid of `rows`, with each image resized to `panel_width`. None leaves a gap.

    `legend` maps names to the RGB colours that are listed under the grid.
    """
    font, panels = ImageFont.load_default(_FONT_SIZE), [panel for row in rows for panel in row if panel]
    panel_height = max(round(panel_width * panels[0].image.shape[0] / panels[0].image.shape[1]), 1)
    left = round(max(map(font.getlength, row_labels), default=0)) + _ROW_GAP + _GUTTER
    top = _LINE_HEIGHT * (bool(title) + bool(column_labels)) or _ROW_GAP
    column_pitch = panel_width + _GUTTER
    row_pitch = panel_height + _ROW_GAP + _LINE_HEIGHT * max(len(panel.captions) for panel in panels)
    width = max(left + max(map(len, rows)) * column_pitch, round(font.getlength(footer)) + 2 * _GUTTER)
    bottom = top + len(rows) * row_pitch
    sheet = Image.new("RGB", (width, bottom + _LINE_HEIGHT * (1 + len(legend or ()))), "white")
    canvas = ImageDraw.Draw(sheet)

    def draw_text(x: float, y: float, text: str, max_width: float) -> float:
        """Draw one line whose top is at `y`, shortened to `max_width`. Return its width."""
        text = " ".join(text.split())[:300]
        while len(text) > 3 and font.getlength(text) > max_width:
            text = text[:-4] + "..."
        canvas.text((x, y + _LINE_HEIGHT / 2), text, _TEXT_COLOUR, font, "lm")
        return font.getlength(text)

    draw_text(left, 0, title, width - left)
    for index, label in enumerate(column_labels):
        draw_text(left + index * column_pitch, top - _LINE_HEIGHT, label, panel_width)
    for index, label in enumerate(row_labels):
        draw_text(2, top + index * row_pitch + (panel_height - _LINE_HEIGHT) / 2, label, left)
    for row_index, row in enumerate(rows):
        for column_index, panel in enumerate(row):
            if panel:
                x, y = left + column_index * column_pitch, top + row_index * row_pitch
                image = Image.fromarray(panel.image)
                sheet.paste(image.resize((panel_width, panel_height), Image.Resampling.LANCZOS), (x, y))
                _draw_marks(canvas, panel, x, y, panel_width, panel_height)
                for index, caption in enumerate(panel.captions):
                    draw_text(x, y + panel_height + 2 + index * _LINE_HEIGHT, caption, panel_width)
    cursor = 2.0
    for name, colour in (legend or {}).items():
        if cursor > 2 and cursor + _LINE_HEIGHT + font.getlength(name) > width:
            cursor, bottom = 2, bottom + _LINE_HEIGHT
        canvas.rectangle([cursor, bottom + 3, cursor + 15, bottom + 18], tuple(colour), _TEXT_COLOUR)
        cursor += _LINE_HEIGHT + draw_text(cursor + _LINE_HEIGHT, bottom, name, width) + _GUTTER
    bottom += _LINE_HEIGHT * bool(legend)
    draw_text(_GUTTER, bottom, footer, width)
    return np.array(sheet)[: bottom + _LINE_HEIGHT * bool(footer)]


def _draw_marks(canvas: ImageDraw.ImageDraw, panel: Panel, x: int, y: int, width: int, height: int) -> None:
    for edges, colour in ((panel.measured_box, _MEASURED_COLOUR), (panel.requested_box, "white")):
        if edges:
            canvas.rectangle((np.multiply(edges, (width, height) * 2) + (x, y) * 2).tolist(), outline=colour)
    if panel.requested_horizon is None:
        return
    requested_y = y + panel.requested_horizon * height
    canvas.polygon([(x - 8, requested_y - 4), (x - 1, requested_y), (x - 8, requested_y + 4)], _TEXT_COLOUR)
    if panel.measured_horizon is None:
        canvas.line([(x + 4, y + 4), (x + 12, y + 12)], _MEASURED_COLOUR, 2)
        canvas.line([(x + 4, y + 12), (x + 12, y + 4)], _MEASURED_COLOUR, 2)
        return
    measured_y = round(y + panel.measured_horizon * height)
    for start in (x, x + width - 12):
        canvas.rectangle([start, measured_y - 2, start + 11, measured_y + 1], _MEASURED_COLOUR, _TEXT_COLOUR)
