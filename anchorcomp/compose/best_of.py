"""Best-of-N and exact crops for an attached pipeline, which runs once for each round of seeds."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from anchorcomp.compose.call_request import IMAGE_ARGUMENTS, CallRequest, find_image_size
from anchorcomp.compose.framing import Frame
from anchorcomp.compose.orders import MAX_IMAGE_COUNT, SPARE_SEED_COUNT, GenerationResult, rank_results
from anchorcomp.compose.pipeline_roll import RunPipeline
from anchorcomp.composition.types import MIN_SIZE_MULTIPLE, Composition
from anchorcomp.model.checkpoint import Checkpoint, compute_base_digest
from anchorcomp.model.families import ModelFamily
from anchorcomp.model.stock_schedulers import describe_scheduler
from anchorcomp.sampling.guidance import resolve_guidance
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata
from anchorcomp.sampling.pipeline_guidance import SteeringOptions, read_unused_seeds
from anchorcomp.utils.errors import UserError, require

# The stock arguments, besides those for guidance, that an image's record holds or that change no pixel.
_RECORDED_ARGUMENTS = {
    "prompt", "negative_prompt", "width", "height", "num_inference_steps", "num_images_per_prompt",
    "generator",
}  # fmt: skip
_MAX_DRAWN_SEED = 2**31


@dataclass(frozen=True)
class BestOfCall:
    """One call of `pipeline` with the stock `arguments`. `run_pipeline` generates one steered batch."""

    pipeline: Any
    family: ModelFamily
    arguments: Mapping[str, Any]
    request: CallRequest
    options: SteeringOptions
    run_pipeline: RunPipeline

    def generate_output(self, round_count: int, *, exact: bool) -> Any:
        """Return the stock output with each image's best candidate.

        Its `results` are those candidates, and its `candidates` rank all of each image's.
        """
        self._check_arguments(round_count)
        frame, first_seeds = self._create_frame() if exact else None, self._select_seeds()
        outputs, rounds = [], []
        for index in range(round_count + exact * SPARE_SEED_COUNT):
            output, results = self._run_round(
                [seed + index * len(first_seeds) for seed in first_seeds], frame
            )
            outputs.append(output)
            rounds.append(results)
            candidates = [rank_results(column) for column in zip(*rounds, strict=True)]
            if len(rounds) >= round_count and (not exact or all(ranked[0].is_exact for ranked in candidates)):
                break
        results = [ranked[0] for ranked in candidates]
        if output.get("nsfw_content_detected") is not None:
            output.nsfw_content_detected = [
                next(
                    entry.nsfw_content_detected[index]
                    for entry, batch in zip(outputs, rounds, strict=True)
                    if batch[index] is result
                )
                for index, result in enumerate(results)
            ]
        output.images = [Image.fromarray(result.picture) for result in results]
        output.results, output.candidates = results, candidates
        return output

    def _check_arguments(self, round_count: int) -> None:
        require(
            isinstance(round_count, int) and 1 <= round_count <= MAX_IMAGE_COUNT,
            f"best_of={round_count} must be an integer from 1 to {MAX_IMAGE_COUNT}.",
        )
        for name, expected in (("output_type", "pil"), ("return_dict", True), ("latents", None)):
            value = self.arguments.get(name)
            require(
                value is None if expected is None else value == expected,
                f"best_of= and exact= choose seeds and measure images, so they need {name}={expected!r}.",
            )
        require(
            all(keywords.keys() & {"horizon", "skyline", "like"} for keywords in self.request.image_keywords),
            "best_of= and exact= compare images with a requested horizon. Give horizon=, skyline= or like=.",
        )

    def _create_frame(self) -> Frame:
        size = find_image_size(self.arguments)
        if size is None:
            raise UserError("exact=True needs width= and height=, or input images that are PIL images.")
        downscale = self.family.get_downscale(self.pipeline.vae.config)
        return Frame(*size, has_margin=True, size_multiple=math.lcm(MIN_SIZE_MULTIPLE, downscale))

    def _select_seeds(self) -> list[int]:
        """Return each image's first seed: that of an unused generator, or one that is drawn from it."""
        generator, image_count = self.arguments["generator"], len(self.request.image_keywords)
        generators = generator if isinstance(generator, list) else [generator]
        require(
            len(generators) in (1, image_count),
            f"generator= has {len(generators)} generators for {image_count} images. Give 1 or {image_count}.",
        )
        unused_seeds = read_unused_seeds(generators)
        drawn_seeds = [  # drawing also makes the next call with this generator differ
            int(
                torch.randint(
                    _MAX_DRAWN_SEED, (), generator=source, device=source.device if source else "cpu"
                )
            )
            for source in generators
        ]
        seeds = [unused_seeds.get(index, seed) for index, seed in enumerate(drawn_seeds)]
        return seeds if len(seeds) == image_count else [seeds[0] + index for index in range(image_count)]

    def _run_round(self, seeds: Sequence[int], frame: Frame | None) -> tuple[Any, list[GenerationResult]]:
        compositions: list[Composition] = []

        def build_compositions(aspect: float) -> list[Composition]:
            compositions[:] = self.request.build_compositions(frame.width / frame.height if frame else aspect)
            return [frame.expand_composition(entry) for entry in compositions] if frame else compositions

        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        arguments = {**self.arguments, "generator": generators if len(seeds) > 1 else generators[0]}
        output = self.run_pipeline(
            _expand_arguments(arguments, frame) if frame else arguments, build_compositions
        )
        width, height = output.images[0].size
        frame = frame or Frame(width, height, size_multiple=1)
        require(
            (width, height) == (frame.rendered_width, frame.rendered_height),
            f"exact=True requested {frame.rendered_width}x{frame.rendered_height} pixels, and this pipeline "
            f"chose {width}x{height}. Use best_of= instead.",
        )
        return output, [
            GenerationResult.from_frame(
                np.array(image.convert("RGB")),
                frame,
                self._create_metadata(index, seeds[index], compositions, frame),
                exact=frame.has_margin,
            )
            for index, image in enumerate(output.images)
        ]

    def _create_metadata(
        self, index: int, seed: int, compositions: Sequence[Composition], frame: Frame
    ) -> ImageMetadata:
        arguments, family, options = self.arguments, self.family, self.options

        def get_text(name: str) -> str:
            text = arguments.get(name) or ""
            return (
                text if isinstance(text, str) else text[index * len(text) // len(self.request.image_keywords)]
            )

        scale = family.get_cfg_scale(self.pipeline, arguments)
        sampler = resolve_guidance(
            options.settings,
            scale if family.uses_cfg else arguments.get("guidance_scale"),
            options.anchor_guidance,
        )
        request = GenerationRequest(
            prompt=get_text("prompt"),
            seed=seed,
            composition=compositions[index],
            sampler=replace(
                sampler, steps=arguments["num_inference_steps"], negative_prompt=get_text("negative_prompt")
            ),
            width=frame.width,
            height=frame.height,
            has_margin=frame.has_margin,
            anchor_strength=options.anchor_strength,
            lora_strength=options.lora_strength,
            scheduler=describe_scheduler(self.pipeline.scheduler),
        )
        base = Checkpoint.from_pipeline(self.pipeline).source
        return ImageMetadata(
            request=request,
            base=base,
            base_digest=compute_base_digest(base) if base else None,
            adapter=self.request.adapter.source,
            # A smaller tilt than the batch's largest has a larger level frame than it would have alone.
            is_reproducible=self._is_reproducible()
            and all(abs(entry.tilt) <= abs(compositions[index].tilt) for entry in compositions),
        )

    def _is_reproducible(self) -> bool:
        """Return whether a record holds every input of the call, so that `draw --again` can repeat it."""
        family, parameters = (
            self.family,
            inspect.signature(type(self.pipeline).__bases__[1].__call__).parameters,
        )
        recorded = _RECORDED_ARGUMENTS | family.get_guidance_arguments(2).keys()
        return (
            type(self.pipeline).__name__ == family.pipeline_classes[0]
            and self.options.interval == (0, 1)
            and not getattr(getattr(self.pipeline, family.denoiser_name), "peft_config", None)
            and all(
                name in recorded
                or name.startswith("callback")
                or value is parameters[name].default
                or (isinstance(value, str | int | float) and value == parameters[name].default)
                for name, value in self.arguments.items()
            )
        )


def _expand_arguments(arguments: Mapping[str, Any], frame: Frame) -> dict[str, Any]:
    """Return `arguments` with the size and the input images of the rendered frame."""

    def expand_image(name: str, image: Any) -> Any:
        if isinstance(image, list):
            return [expand_image(name, entry) for entry in image]
        require(isinstance(image, Image.Image), f"exact=True pads {name}=, which must be a PIL image.")
        resized = image.convert("RGB").resize((frame.width, frame.height), Image.Resampling.LANCZOS)
        return Image.fromarray(frame.expand_image(np.array(resized)))

    size = {"width": frame.rendered_width, "height": frame.rendered_height}
    return {
        name: expand_image(name, value)
        if name in IMAGE_ARGUMENTS and value is not None
        else size.get(name, value)
        for name, value in arguments.items()
    }
