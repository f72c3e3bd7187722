"""Views: the resized central regions of a photo that are encoded. Training crops their latents."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from anchorcomp.composition.types import MIN_SIZE_MULTIPLE, Window
from anchorcomp.config.training import TrainSettings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.images import read_trimmed_image

MAX_VIEW_FRAMES = (2, 3)  # a view's maximum width and height, in training frames
MIN_ZOOM_FRACTION = 0.8  # a first view with this fraction of the zoomed height makes a second unnecessary


@dataclass(frozen=True, slots=True)
class View:
    """The centre of a photo, resized to `width` x `height` with its aspect ratio preserved."""

    width: int
    height: int
    width_fraction: float  # of the photo's width that it shows
    height_fraction: float

    def to_photo_window(self, left: float, top: float, right: float, bottom: float) -> Window:
        """Convert a window from fractions of the view to fractions of the photo."""
        return (
            0.5 + (left - 0.5) * self.width_fraction,
            0.5 + (top - 0.5) * self.height_fraction,
            0.5 + (right - 0.5) * self.width_fraction,
            0.5 + (bottom - 0.5) * self.height_fraction,
        )

    def to_view_y(self, photo_y: float) -> float:
        """Convert `photo_y` from a fraction of the photo's height to a fraction of the view's."""
        return 0.5 + (photo_y - 0.5) / self.height_fraction


def list_views(photo: Photo, train: TrainSettings, downscale: int) -> list[View]:
    """Return the view that just covers the frame, then a zoomed one if the first has little vertical margin.

    Their sides are multiples of `downscale`, the base's latent cell size.
    """
    multiple = max(MIN_SIZE_MULTIPLE, downscale)
    cover_scale = max(train.width / photo.width, train.height / photo.height)
    zoom_scale = train.zoom * train.height / photo.height
    views = []
    for scale in [cover_scale, zoom_scale] if cover_scale < MIN_ZOOM_FRACTION * zoom_scale else [cover_scale]:
        size = (photo.width * scale, photo.height * scale)
        width, height = (
            min(round(side) // multiple * multiple, max_frames * frame_side)
            for side, max_frames, frame_side in zip(
                size, MAX_VIEW_FRAMES, (train.width, train.height), strict=True
            )
        )
        views.append(View(width, height, min(width / size[0], 1), min(height / size[1], 1)))
    return views


def read_views(photo_directory: Path, photo: Photo, train: TrainSettings, downscale: int) -> list[np.ndarray]:
    """Return the pixels of each view of `list_views`: uint8 [height, width, 3]."""
    views = list_views(photo, train, downscale)
    largest = views[-1]
    short_side = round(min(largest.width / largest.width_fraction, largest.height / largest.height_fraction))
    source = Image.fromarray(read_trimmed_image(photo_directory / photo.file, short_side))
    images = []
    for view in views:
        left, top, right, bottom = view.to_photo_window(0, 0, 1, 1)
        box = (left * source.width, top * source.height, right * source.width, bottom * source.height)
        images.append(np.asarray(source.resize((view.width, view.height), Image.Resampling.LANCZOS, box)))
    return images
