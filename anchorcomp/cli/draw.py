"""`anchorcomp draw` generates images with a requested composition. See docs/drawing.md."""

__lazy_modules__ = [
    "anchorcomp.compose.artist",
    "anchorcomp.compose.batch",
    "anchorcomp.compose.framing",
    "anchorcomp.compose.loading",
    "anchorcomp.compose.orders",
    "anchorcomp.compose.outputs",
    "anchorcomp.compose.prompt_file",
    "anchorcomp.compose.reference",
    "anchorcomp.compose.replay",
    "anchorcomp.compose.weights",
    "anchorcomp.model.loras",
    "anchorcomp.sampling.metadata",
    "anchorcomp.steering.pretrained",
]

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from anchorcomp.cli.draw_options import add_draw_options
from anchorcomp.compose.artist import Artist, check_schedulers, report_overall_progress
from anchorcomp.compose.batch import (
    DIGEST_KEY,
    check_existing_files,
    group_batches,
    list_pending_images,
    plan_rows,
    select_random_seed,
)
from anchorcomp.compose.framing import EXACT_TOLERANCE
from anchorcomp.compose.loading import load_adapter, resolve_order
from anchorcomp.compose.orders import GenerationResult, Order, create_sweep, rank_results
from anchorcomp.compose.outputs import OutputWriter, check_output_paths, get_sibling_path
from anchorcomp.compose.prompt_file import PromptRow, read_prompt_file
from anchorcomp.compose.reference import read_reference
from anchorcomp.compose.replay import RecordedImage
from anchorcomp.compose.resolution import format_adapter_source
from anchorcomp.compose.weights import WeightSources
from anchorcomp.data.cells import replace_surrogates
from anchorcomp.model.loras import Lora, parse_lora
from anchorcomp.sampling.metadata import GenerationRequest
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import require
from anchorcomp.utils.imports import accelerate_imports
from anchorcomp.utils.progress import Progress

# The options that are fields of `Order`.
_ORDER_FIELDS = (
    "prompt", "seed", "horizon", "tilt", "skyline", "subject", "layout", "legend", "width", "height",
    "aspect", "count", "exact", "anchor_strength", "lora_strength", "negative_prompt", "steps", "guidance",
    "anchor_guidance", "scheduler", "image", "image_strength",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_draw_options(parser)


def run_command(args: argparse.Namespace) -> int:
    """Return the exit status: 1 if --exact found no crop for an image, which is saved nevertheless."""
    is_batch = bool(args.prompts) or args.images_per_prompt is not None
    args.out = args.out or Path("images" if is_batch else "picture.png")
    require(
        is_batch or args.out.suffix.lower() == ".png",
        f"--out {args.out} must end in .png, which stores the record.",
    )
    require(
        args.batch_size is None or (is_batch and args.batch_size > 0),
        f"--batch-size {args.batch_size} must be at least 1, and needs --prompts or --count.",
    )
    require(
        bool(args.adapter) or not (args.revision or args.subfolder),
        "--revision and --subfolder need --adapter.",
    )
    args.adapter = args.adapter and format_adapter_source(args.adapter, args.revision, args.subfolder)
    for option in ("layout", "legend", "like", "image"):
        path = getattr(args, option)
        require(path is None or path.is_file(), f"--{option} {path} is not a file.")
    loras = [parse_lora(text) for text in args.lora or ()]
    fields = {name: getattr(args, name) for name in _ORDER_FIELDS if getattr(args, name) is not None}
    if args.again:
        require(
            not (fields.keys() - {"image"} or args.like or args.sweep or is_batch),
            "--again takes the prompt and every setting from the image. It accepts only --out, --overwrite, "
            "--upscale, --device, --dtype and the paths --adapter, --base, --lora, --image and --refiner.",
        )
        _replay_image(args, loras)
        return 0
    _check_options(args, is_batch=is_batch)
    weights = WeightSources.from_arguments(
        args.adapter, args.base, loras, args.refiner, upscale=bool(args.upscale)
    )
    fields |= {"refiner": weights.refiner, "prompt": replace_surrogates(args.prompt or "")}
    if is_batch:
        return _generate_batches(args, fields, weights)
    return _generate_images(args, {"seed": select_random_seed(), **fields}, weights)


def _check_options(args: argparse.Namespace, *, is_batch: bool) -> None:
    require(args.upscale or not args.refiner, "--refiner needs --upscale 2.")
    require(
        args.image_strength is None or bool(args.image or args.prompts), "--image-strength needs --image."
    )
    require(
        args.prompt is not None or args.sweep in (None, "horizon") or is_batch,
        f'There is no prompt, and "{args.sweep}" is the value of --sweep. Put the prompt before --sweep.',
    )
    require(
        (args.prompt is None) != (args.prompts is None),
        'Give a prompt or --prompts FILE, but not both: anchorcomp draw "a mountain lake" --adapter DIR.',
    )
    require(
        bool(args.adapter),
        "Give --adapter a file, a directory such as runs/demo/adapters/mixed-placed, or a hub name.",
    )
    require(
        bool(args.sweep) + (args.count is not None) + is_batch <= 1,
        "Give only one of --sweep, which fixes the seed, --best-of, and --prompts or --count.",
    )


def _generate_batches(args: argparse.Namespace, fields: dict[str, Any], weights: "WeightSources") -> int:
    rows, ignored_columns = read_prompt_file(args.prompts) if args.prompts else ([PromptRow("", {})], [])
    if ignored_columns:
        _print_notice(f"Ignoring these columns of {args.prompts}: {', '.join(ignored_columns)}.")
    count = 1 if args.images_per_prompt is None else args.images_per_prompt
    planned = plan_rows(rows, fields | {"like": args.like}, weights.config, count, args.out)
    check_existing_files(planned, overwrite=args.overwrite)

    _import_libraries()
    adapter = load_adapter(args.adapter)
    pending, finished_count = list_pending_images(
        planned, adapter, weights.compute_digest(), overwrite=args.overwrite
    )
    if finished_count:
        _print_notice(f"Skipping {finished_count} finished image(s); {len(pending)} remain.")
    if not pending:
        return 0
    requests = [image.request for image in pending]
    _warn_if_unsteered(requests, adapter)
    artist = _load_artist(args, adapter, weights.base, weights.loras, requests)
    writer = OutputWriter(args.overwrite, _print_result)
    batches, progress = group_batches(pending, args.batch_size), partial(_report_progress, Progress("draw"))
    inexact_count = 0
    for index, batch in enumerate(batches):
        on_step = partial(report_overall_progress, progress, index, len(batches))
        results = artist.generate_batch(
            [image.request for image in batch], on_step, refiner=weights.refiner, exact=bool(args.exact)
        )
        for image, result in zip(batch, results, strict=True):
            writer.write_result(image.path, result, {DIGEST_KEY: image.digest})
            inexact_count += bool(args.exact) and not result.is_exact
    return _report_inexact_images(inexact_count, len(pending))


def _generate_images(args: argparse.Namespace, fields: dict[str, Any], weights: "WeightSources") -> int:
    labels, orders = _create_orders(args, fields, weights)
    image_paths, sheet_path = _list_output_paths(args, len(orders) * orders[0].count)
    preview_path = args.like and get_sibling_path(args.out, "like", ".jpg")
    check_output_paths(filter(None, (sheet_path, *image_paths, preview_path)), overwrite=args.overwrite)

    _import_libraries()
    adapter, writer = load_adapter(args.adapter), OutputWriter(args.overwrite, _print_result)
    requests = _resolve_orders(args, orders, adapter)
    if orders[0].like:
        writer.write_preview(preview_path, args.like, orders[0].like)
    artist = _load_artist(args, adapter, weights.base, weights.loras, requests)
    progress = partial(_report_progress, Progress("draw"))
    results: list[GenerationResult] = []
    try:
        for index, order in enumerate(orders):
            on_step = partial(report_overall_progress, progress, index, len(orders))
            candidates: list[GenerationResult] = []
            try:
                for candidate in artist.generate_candidates(order, on_step):
                    candidates.append(candidate)
            finally:  # save the finished images after Ctrl-C or an error too
                for result in rank_results(candidates)[: order.count]:
                    writer.write_result(image_paths[len(results)], result)
                    results.append(result)
        if sheet_path:
            writer.write_sheet(sheet_path, results, labels or [path.name for path in image_paths])
    finally:
        writer.report_stale_files(args.out)
    return _report_exactness(orders[0], results) if args.exact else 0


def _create_orders(
    args: argparse.Namespace, fields: dict[str, Any], weights: "WeightSources"
) -> "tuple[list[str], list[Order]]":
    """Return a sweep's labels, if any, and the orders. Check the input files without importing torch."""
    sweep = create_sweep(fields, args.sweep, has_reference=bool(args.like)) if args.sweep else []
    orders = [order for _, order in sweep] or [Order(**fields)]
    size = orders[0].compute_size(weights.config.width, weights.config.height)
    reference = args.like and read_reference(args.like, *size)
    return [label for label, _ in sweep], [replace(order, like=reference) for order in orders]


def _list_output_paths(args: argparse.Namespace, image_count: int) -> tuple[list[Path], Path | None]:
    """Return the paths of the images, and that of the contact sheet if there is one."""
    numbered_paths = [get_sibling_path(args.out, index + 1) for index in range(image_count)]
    if args.sweep:
        return numbered_paths, args.out
    return [args.out, *numbered_paths[1:]], get_sibling_path(args.out, "sheet") if image_count > 1 else None


def _resolve_orders(
    args: argparse.Namespace, orders: "Sequence[Order]", adapter: "PretrainedAdapter"
) -> "list[GenerationRequest]":
    """Raise UserError if `adapter` cannot follow `orders`, and warn of what they leave to the model."""
    requests = [resolve_order(order, adapter) for order in orders]
    is_requested = adapter.check_composition(requests[0].composition)
    is_strength_sweep = (args.sweep or "").lower().startswith("strength")
    require(is_requested or not is_strength_sweep, "--sweep strength needs a composition to vary.")
    _warn_if_unsteered(requests, adapter)
    if is_requested and args.count and not requests[0].composition.anchor:
        _print_notice("No horizon was requested, so the images are sorted by seed.")
    return requests


def _warn_if_unsteered(requests: "Sequence[GenerationRequest]", adapter: "PretrainedAdapter") -> None:
    if not all(adapter.check_composition(request.composition) for request in requests):
        options = " or ".join(f"--{part}" for part in adapter.parts)
        cause = f"Without {options}," if options else "A LoRA alone carries no control, so"
        _print_notice(f"{cause} the composition is left to the model.")


def _replay_image(args: argparse.Namespace, loras: "Sequence[Lora]") -> None:
    check_output_paths([args.out], overwrite=args.overwrite)
    original = RecordedImage.read(args.again).replace_initial_image(args.image)
    original.check_upscaling(args.refiner, upscale=bool(args.upscale))
    adapter_source, loras = args.adapter or original.find_adapter(), loras or original.find_loras()
    args.precision = args.precision or original.metadata.precision

    _import_libraries()
    adapter, base = original.load_weights(adapter_source, args.base, is_recorded_adapter=not args.adapter)
    requests, needs_refiner = original.list_requests(adapter), args.upscale or original.metadata.refiner
    refiner = str(original.find_refiner(args.refiner, adapter.directory)) if needs_refiner else None
    artist = _load_artist(args, adapter, base, loras, requests)
    progress = partial(_report_progress, Progress("draw"))
    results = [
        artist.generate_image(
            request, partial(report_overall_progress, progress, index, len(requests)), refiner=refiner
        )
        for index, request in enumerate(requests)
    ]
    writer = OutputWriter(args.overwrite, _print_result)
    if original.labels:
        image = writer.write_sheet(args.out, results, original.labels)
    else:
        image = writer.write_result(args.out, results[0])
    for line in original.describe_differences(image, artist.base_digest):
        _print_result(line)


def _load_artist(
    args: argparse.Namespace,
    adapter: "PretrainedAdapter",
    base: str,
    loras: "Sequence[Lora]",
    requests: "Sequence[GenerationRequest]",
) -> "Artist":
    check_schedulers(base, requests)
    _print_notice(f"Loading the model {base}...")
    artist = Artist(adapter, base, precision=args.precision or "auto", device=args.device, loras=loras)
    if warning := artist.describe_base_mismatch():
        _print_notice(warning)
    _print_notice(f"Generating on {artist.sampler.base.device}...")
    return artist


def _import_libraries() -> None:
    _print_notice("Importing torch and diffusers...")
    _import_without_gc()


@cache
def _import_without_gc() -> None:
    """Exclude the libraries' objects from garbage collection, which takes longer than a small image."""
    with accelerate_imports():
        import_module("anchorcomp.compose.artist")
        gc.freeze()
        atexit.register(gc.unfreeze)  # triton's bindings report frozen objects as leaks at exit


def _report_exactness(order: "Order", results: "Sequence[GenerationResult]") -> int:
    """Print which `results` are inexact or use a spare seed. Return the exit status."""
    inexact_count = sum(not result.is_exact for result in results)
    if not inexact_count and max(result.request.seed for result in results) >= order.seed + order.count:
        _print_notice(f"Not every seed from {order.seed} has an exact crop, so a later seed replaces it.")
    return _report_inexact_images(inexact_count, len(results))


def _report_inexact_images(inexact_count: int, image_count: int) -> int:
    if inexact_count:
        _print_notice(
            f"Not exact: in {inexact_count} of {image_count} images no crop measures within "
            f"{EXACT_TOLERANCE} of the requested horizon. The nearest were saved. "
            "Try another --seed, or a prompt with open sky."
        )
    return int(inexact_count > 0)


def _report_progress(progress: Progress, step: int, step_count: int) -> None:
    if step < step_count:  # the line that names the file reports the last step
        progress("steps", step, step_count)


def _print_result(text: str) -> None:
    print(replace_surrogates(text), flush=True)


def _print_notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
