"""Converts the node's inputs to compositions. ComfyUI's images are floats from 0 to 1, [B, H, W, C]."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from anchorcomp.compose.loading import build_composition
from anchorcomp.compose.reference import Reference
from anchorcomp.compose.resolution import ADAPTER_CONFIG_FILE
from anchorcomp.composition.types import Box, Composition, Layout
from anchorcomp.data.annotations.legend import Colour, assign_class_colours, read_legend
from anchorcomp.data.annotations.painted import parse_painted_layout
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import UserError, require


def list_adapters(roots: Iterable[Path]) -> dict[str, Path]:
    """Return the adapter files and directories at any depth under `roots`, by their relative paths."""
    adapters: dict[str, Path] = {}
    for root in roots:
        for directory, _, names in root.walk(follow_symlinks=True):
            is_adapter = ADAPTER_CONFIG_FILE in names and directory != root
            files = [directory / name for name in names if name.endswith(".safetensors")]
            for path in [directory] if is_adapter else files:
                adapters.setdefault(path.relative_to(root).as_posix(), path)
    return dict(sorted(adapters.items()))


def read_references(images: Tensor | None) -> list[Reference]:
    """Detect the skyline of each of `images`, without cropping."""
    photos = [np.array(image.convert("RGB")) for image in _convert_images(images)]
    references = [Reference.read(photo, photo.shape[1], photo.shape[0]) for photo in photos]
    for number, reference in enumerate(references, 1):
        require(
            reference.horizon is not None,
            f"No horizon was detected in reference image {number}. Use one with more sky, or disconnect it.",
        )
    return references


def read_subjects(images: Tensor | None) -> list[Box]:
    """Return the bounding box of the bright pixels in each of `images`."""
    boxes = []
    for number, image in enumerate(_convert_images(images), 1):
        edges = image.convert("L").point(lambda level: level > 127).getbbox()
        if edges is None:
            raise UserError(f"subject_image {number} is all dark. Paint the subject white on black.")
        boxes.append(Box.from_edges(*np.divide(edges, image.size * 2).tolist()))
    return boxes


def read_layouts(images: Tensor | None, legend: str, adapter: PretrainedAdapter) -> list[Layout]:
    """Parse each of `images` with the legend text `legend`, or with the default legend if it is blank."""
    adapter.check_parts(layout=images)
    layouts = []
    for number, image in enumerate(_convert_images(images), 1):
        colours = _parse_legend(legend, adapter.config.classes)
        try:
            layouts.append(parse_painted_layout(np.asarray(image.convert("RGBA")), colours))
        except UserError as error:
            raise UserError(f"layout image {number}: {error} Name your colours in `legend`.") from error
        require(bool(layouts[-1].classes), f"layout image {number} has no painted region.")
    return layouts


def build_compositions(
    adapter: PretrainedAdapter,
    horizon: float,
    subject: str,
    references: Sequence[Reference],
    subjects: Sequence[Box],
    layouts: Sequence[Layout],
    *,
    tilt: float = 0.0,
    skyline: str = "",
) -> list[Composition]:
    """Return a composition for each image of the batches. A batch of one image applies to all of them.

    `references` or `skyline`, unless they are empty, replace `horizon`, and `subjects` replace `subject`.
    """
    heights = skyline.strip() or None
    require(
        not (references and heights), "A reference supplies the skyline. Clear `skyline`, or disconnect it."
    )
    counts = sorted({len(batch) for batch in (references, subjects, layouts)} - {0, 1})
    require(len(counts) < 2, f"The image batches have {counts} images. Give each the same count, or one.")
    condition = adapter.module.condition
    require(
        bool(layouts) or not (adapter.parts and condition.uses_layout),
        f"{adapter.source} follows a layout. Connect one.",
    )
    uses_horizon = horizon and adapter.parts and condition.uses_horizon and not (references or heights)
    return [
        build_composition(
            adapter,
            horizon if uses_horizon else None,
            _select_item(subjects, index) or subject.strip() or None,
            _select_item(layouts, index),
            tilt=tilt,
            skyline=heights,
            like=_select_item(references, index),
        )
        for index in range(max(counts, default=1))
    ]


def _select_item[T](batch: Sequence[T], index: int) -> T | None:
    return batch[index % len(batch)] if batch else None


def _convert_images(images: Tensor | None) -> list[Image.Image]:
    if images is None:
        return []
    require(
        images.ndim == 4 and images.shape[3] in (1, 3, 4),
        f"An image batch must be [batch, height, width, channels], not {list(images.shape)}.",
    )
    levels = (images.float().clamp(0, 1) * 255).round().byte().squeeze(3).cpu().numpy()
    return [Image.fromarray(image) for image in levels]


def _parse_legend(legend: str, classes: list[str]) -> dict[Colour, str]:
    if not legend.strip():
        return assign_class_colours(classes)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "legend")
        path.write_text(legend, encoding="utf-8")
        try:
            return read_legend(path, classes)
        except UserError as error:
            raise UserError(str(error).replace(str(path), path.name)) from error
