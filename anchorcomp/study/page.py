"""The page for raters. It is built from pixels and requests only, so it cannot reveal a model."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from anchorcomp.composition.types import Box, Layout
from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.legend import Colour, assign_class_colours
from anchorcomp.data.images import read_image
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.sampling.metadata import compute_pixel_digest
from anchorcomp.study import responses
from anchorcomp.study.key import Study, StudyImage, write_key
from anchorcomp.study.pairs import select_pairs
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import compute_digest
from anchorcomp.utils.pages import encode_image_uri, write_page

MIN_LONG_SIDE, MAX_LONG_SIDE = 640, 1280
_SECONDS_PER_PAIR = 25
_UNLABELLED_ENTRY = ("(anything)", (0, 0, 0))


def write_study(
    settings: Settings, *, pair_count: int | None, seed: int, suite: str = ""
) -> tuple[Study, Path]:
    """Select `pair_count` pairs from `suite`, and write the key and the page. Return the page's path too."""
    output_directory, suite = settings.output_directory, suite or create_protocol(settings).main_suite
    selected = select_pairs(settings, pair_count=pair_count, seed=seed, suite=suite)
    uris = {image: _read_image_uri(output_directory, image) for pair in selected for image in pair}
    # Sorting by content digest keeps the order in the page's source independent of the models.
    digests = {image: compute_digest(uri) for image, uri in uris.items()}
    pairs = sorted(
        (sorted(pair, key=digests.__getitem__) for pair in selected),
        key=lambda pair: compute_digest(*(digests[image] for image in pair)),
    )
    model_names = {image.model for image in uris}
    study = Study(suite, seed, [model.name for model in settings.models if model.name in model_names], pairs)
    height, width = read_image(output_directory / pairs[0][0].file).shape[:2]
    requests = _describe_requests(settings, [first for first, _ in pairs])
    content = {
        "format": responses.FORMAT,
        "version": responses.VERSION,
        "id": study.id,
        "aspectRatio": width / height,
        "pairs": [
            {**request, "images": [uris[image] for image in pair]}
            for request, pair in zip(requests, pairs, strict=True)
        ],
    }
    write_key(output_directory, study)
    path = output_directory / "study" / "send" / f"study-{study.id}.html"
    minutes = math.ceil(len(pairs) * _SECONDS_PER_PAIR / 60) + 1
    write_page(
        path,
        "anchorcomp.study",
        "study.html",
        study=content,
        minutes=minutes,
        max_name_length=responses.MAX_NAME_LENGTH,
    )
    return study, path


def _describe_requests(settings: Settings, images: list[StudyImage]) -> list[dict[str, Any]]:
    """Return the request of each of `images`. A layout includes the regions that an adapter dropped."""
    protocol = create_protocol(settings)
    layouts = {image.photo: protocol.annotations.read_layout(image.photo) for image in images if image.photo}
    classes = sorted({name for layout in layouts.values() for name in layout.classes})
    colours = {name: colour for colour, name in assign_class_colours(classes).items()}
    return [
        {
            "prompt": image.prompt,
            "horizon": image.target_y,
            "box": Box(*image.box).edges if image.box else None,
            "layout": _render_layout(layouts[image.photo], colours) if image.photo else None,
        }
        for image in images
    ]


def _render_layout(layout: Layout, colours: dict[str, Colour]) -> dict[str, Any]:
    entries = [(name, colours[name]) for name in layout.classes]
    rgb = np.array([colour for _, colour in (_UNLABELLED_ENTRY, *entries)], np.uint8)[layout.regions]
    legend = dict(entries if layout.regions.all() else [*entries, _UNLABELLED_ENTRY])
    return {"map": _encode_enlarged(rgb, Image.Resampling.NEAREST), "legend": list(legend.items())}


def _read_image_uri(output_directory: Path, image: StudyImage) -> str:
    path = output_directory / image.file
    require(path.is_file(), f"{path} is missing. Run `anchorcomp all` to generate it again.")
    rgb = read_image(path)
    require(
        compute_pixel_digest(rgb) == image.pixels,
        f"{path} is not the image that the report scored. Run `anchorcomp all`, and if that changes "
        "nothing, delete the image and run it again.",
    )
    return _encode_enlarged(rgb, Image.Resampling.BICUBIC)


def _encode_enlarged(rgb: np.ndarray, method: Image.Resampling) -> str:
    """Enlarge `rgb` before encoding it, because a browser would enlarge the JPEG artefacts too."""
    scale = math.ceil(MIN_LONG_SIDE / max(rgb.shape))
    enlarged = Image.fromarray(rgb).resize((scale * rgb.shape[1], scale * rgb.shape[0]), method)
    return encode_image_uri(np.asarray(enlarged), MAX_LONG_SIDE)
