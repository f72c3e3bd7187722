"""The composition keywords of one pipeline call, each with one value for the batch or one for each image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from anchorcomp.compose.loading import build_composition
from anchorcomp.compose.measurement import convert_to_rgb
from anchorcomp.compose.parsing import convert_array
from anchorcomp.compose.reference import Reference
from anchorcomp.composition.types import Composition
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import require

IMAGE_ARGUMENTS = ("image", "control_image", "mask_image", "control_mask")  # of stock pipelines

_NUMBER_TEXT = re.compile(r"\s*[-+]?[\d./]+%?\s*")


@dataclass(frozen=True)
class CallRequest:
    adapter: PretrainedAdapter
    image_keywords: list[dict[str, Any]]  # for `build_composition`, in the order of the batch

    @classmethod
    def from_keywords(
        cls, adapter: PretrainedAdapter, keywords: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> Self:
        """Distribute `keywords` over the images that the stock pipeline's `arguments` request."""
        prompts = arguments["prompt_embeds"] if arguments["prompt"] is None else arguments["prompt"]
        prompt_count = 1 if prompts is None or isinstance(prompts, str) else len(prompts)
        image_count = prompt_count * (arguments["num_images_per_prompt"] or 1)
        image_keywords: list[dict[str, Any]] = [{} for _ in range(image_count)]
        for name, value in keywords.items():
            values = _split_by_image(name, value)
            require(
                len(values) in (1, prompt_count, image_count),
                f"{name}= has {len(values)} values, and the call generates {image_count} image(s) for "
                f"{prompt_count} prompt(s). Give one value, or one for each prompt or image, or change "
                "num_images_per_prompt.",
            )
            for index, entry in enumerate(image_keywords):
                if (image_value := values[index * len(values) // image_count]) is not None:
                    entry[name] = image_value
        require(
            all(image_keywords) or not any(image_keywords),
            "Some images of this batch have no composition. Give each one, or generate them in another call.",
        )
        return cls(adapter, image_keywords)

    def build_compositions(self, aspect: float | None) -> list[Composition]:
        """Return each image's composition in a frame of the ratio `aspect`, which is None if unknown."""
        built: dict[tuple[Any, ...], Composition] = {}  # so that a file is read once
        compositions = []
        for keywords in self.image_keywords:
            key = tuple((name, id(value)) for name, value in keywords.items())
            if key not in built:
                parts: dict[str, Any] = keywords | {"like": _read_reference(keywords.get("like"), aspect)}
                built[key] = build_composition(self.adapter, **parts, aspect=aspect)
            compositions.append(built[key])
        return compositions


def find_image_size(arguments: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the width and height in a stock pipeline's `arguments`, or else those of its input image."""
    if arguments.get("width") and arguments.get("height"):
        return arguments["width"], arguments["height"]
    for name in IMAGE_ARGUMENTS:
        image = arguments.get(name)
        while isinstance(image, list) and image:
            image = image[0]
        if isinstance(image, Image.Image):
            return arguments.get("width") or image.width, arguments.get("height") or image.height
    return None


def _split_by_image(name: str, value: Any) -> Sequence[Any]:
    """Return the items of `value` if it holds one request for each image, and otherwise `[value]`."""
    if name == "like":
        return value if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4 else [value]
    value = convert_array(value)
    if not isinstance(value, list | tuple):
        return [value]
    if name in ("skyline", "subject"):
        is_single = all(map(_is_number, value))
    elif name == "layout":
        is_single = all(
            isinstance(item, list | tuple) and item and isinstance(item[0], str) for item in value
        )
    else:
        is_single = False
    return [value] if is_single else value


def _is_number(value: Any) -> bool:
    value = convert_array(value)
    return bool(_NUMBER_TEXT.fullmatch(value)) if isinstance(value, str) else isinstance(value, int | float)


def _read_reference(photo: Any, aspect: float | None) -> Reference | None:
    if photo is None or isinstance(photo, Reference):
        return photo
    rgb = convert_to_rgb(photo)
    return Reference.read(rgb, *(aspect.as_integer_ratio() if aspect else (rgb.shape[1], rgb.shape[0])))
