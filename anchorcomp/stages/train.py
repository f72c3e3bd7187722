"""Trains the small base, and an adapter for each category and variant."""

__lazy_modules__ = [
    "anchorcomp.data.annotations.store",
    "anchorcomp.model.compilation",
    "anchorcomp.report.model_card",
    "anchorcomp.training.adapter",
    "anchorcomp.training.cache",
    "anchorcomp.training.small_base.pipeline",
]

import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from anchorcomp.conditions import get_condition
from anchorcomp.config.schema import prefix_errors
from anchorcomp.config.settings import MIXED, SMALL, ModelId, Settings
from anchorcomp.config.training import RUNTIME_KEYS
from anchorcomp.data.annotations.store import iter_experiment_photos, read_annotation_metadata
from anchorcomp.model.checkpoint import Checkpoint, compute_base_digest
from anchorcomp.model.compilation import share_compiled_kernels
from anchorcomp.model.families import list_families
from anchorcomp.report.model_card import write_model_card
from anchorcomp.stages import encode, export, segmenter
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.outputs import update_adapter_samplers
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.training.adapter import train_adapter
from anchorcomp.training.cache import EncodingCache
from anchorcomp.training.continuation import continue_finished_run, list_finished_step_counts
from anchorcomp.training.initialization import check_initial_adapter, compute_weights_digest
from anchorcomp.training.runs import MANIFEST_FILE, RECORD_FILE, TrainingRun
from anchorcomp.training.small_base.pipeline import train_small_base
from anchorcomp.utils.errors import UserError, require, suggest_name
from anchorcomp.utils.io import compute_digest, get_digest_fields

_ADAPTER_FILES = (
    "adapter.json",
    "adapter.safetensors",
    "validation.csv",
    "README.md",
    MANIFEST_FILE,
    RECORD_FILE,
)


@dataclass(frozen=True)
class Training:
    """The plan of the base and the adapters, and what later stages need to know about them."""

    steps: list[Step]
    prerequisites: dict[ModelId, tuple[Step, ...]]  # the steps that must be done before each model is sampled
    digests: dict[ModelId, str]  # of each model's base and adapter
    base_digest: str  # the base's digest
    base_steps: tuple[Step, ...]  # the step that trains the base, if any


def plan_training(settings: Settings, extraction: Extraction) -> Training:
    _check_categories(settings, extraction)
    extraction.require_captions()
    base_steps = (_plan_base(settings, extraction),) if settings.base == SMALL else ()
    base_digest = base_steps[0].digest if base_steps else compute_base_digest(settings.base)
    if settings.quantization:  # it changes every latent, gradient and image
        base_digest = compute_digest(base_digest, settings.quantization)
    segmenter_steps = segmenter.plan_segmenter(settings, extraction)  # it measures the validation images
    inputs, models = [extraction.digest, base_digest], settings.models
    trained_models = {
        model: settings.get_trained_model(model)
        for model in models
        if settings.variants[model.variant].is_trained
    }

    encoding_steps: dict[str, Step] = {}  # by the digest of their overrides
    adapter_steps: dict[ModelId, Step] = {}
    for model in dict.fromkeys(trained_models.values()):
        train = settings.resolved_variants[model.variant].train
        if train.init:
            check_initial_adapter(settings, model)
        overrides = encode.get_encoding_overrides(settings, train)
        if (key := compute_digest(overrides)) not in encoding_steps:
            encoding_steps[key] = encode.plan_encoding(
                settings, overrides, extraction, base_digest, base_steps
            )
        encoding_step = encoding_steps[key]
        args = {
            **asdict(model),
            "cache": [task.args["file"] for task in encoding_step.tasks],
            "inputs": inputs,
        }
        task = Task(
            "train", model.name, compute_digest(*inputs, *_get_adapter_settings(settings, model)), args
        )
        needs = (encoding_step, *encoding_step.needs, *segmenter_steps)
        adapter_steps[model] = Step(f"train {model.name}", (task,), needs, gpu=True)
    for model, trained_model in trained_models.items():
        if model != trained_model:
            adapter_steps[model] = export.plan_export(settings, model, adapter_steps[trained_model])
    return Training(
        steps=[*base_steps, *segmenter_steps, *encoding_steps.values(), *adapter_steps.values()],
        prerequisites=dict.fromkeys(models, base_steps)
        | {model: (*base_steps, step) for model, step in adapter_steps.items()},
        digests=dict.fromkeys(models, base_digest)
        | {model: step.digest for model, step in adapter_steps.items()},
        base_digest=base_digest,
        base_steps=base_steps,
    )


def get_model(task: Task) -> ModelId:
    """Return the model that the `train` task trains."""
    return ModelId(task.args["category"], task.args["variant"])


def has_horizons(settings: Settings, extraction: Extraction, model: ModelId) -> bool:
    """Return False if `model` needs photos with a horizon, and extraction found none in its category."""
    return (
        model.category not in extraction.without_horizon
        or not settings.variants[model.variant].recipe.even_share
    )


def check_tracker(settings: Settings) -> None:
    """Raise UserError if `train.tracker` is not installed, since accelerate would silently ignore it."""
    tracker = settings.train.tracker
    require(
        tracker == "none" or find_spec(tracker) is not None,
        f"train.tracker={tracker} is not installed. Run: pip install {tracker}",
    )


def check_base_compatibility(settings: Settings) -> None:
    """Raise UserError if the base cannot run a requested variant or image size."""
    if settings.base == SMALL:
        family = list_families()[settings.small_base.family]({}, {})
    else:
        try:
            checkpoint = Checkpoint.find(settings.base)
        except UserError:  # not downloaded yet; the download reports any other cause
            return
        family = checkpoint.family
        checkpoint.check_size(
            "generate.width x generate.height", settings.generate.width, settings.generate.height
        )
        for train in {settings.resolved_variants[model.variant].train for model in settings.models}:
            checkpoint.check_size("train.width x train.height", train.width, train.height)
    for name in dict.fromkeys(model.variant for model in settings.models):
        family.check_variant(settings.variants[name], f"variants.{name}")
        with prefix_errors(f"variants.{name}."):
            get_condition(settings.condition, settings.variants[name].adapter)
        require(
            not settings.quantization or settings.variants[name].adapter.branch != "decoupled",
            f"variants.{name}.adapter.branch=decoupled starts from the base's weights, which "
            f"quantization={settings.quantization} packs. Use variant=residual, or no quantization.",
        )
    require(
        (family.has_cross_attention and not settings.quantization) or not settings.refine.steps,
        f"refine.steps={settings.refine.steps} needs a UNet without quantization, and this base is "
        f"{family.title}. Set it to 0.",
    )


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def list_base_outputs(settings: Settings, task: Task) -> list[Path]:
    return [Path(settings.base_source)]


def run_base_training(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    photos_digest = _compute_photos_digest(settings, MIXED, reads_all_photos=settings.train.scale_steps)
    input_digest = compute_digest(photos_digest, *_get_base_settings(settings))
    run = TrainingRun.from_settings(
        settings, task.shard, task.digest, Path(settings.base_source), input_digest
    )
    return run.complete(lambda: train_small_base(settings, run, context.progress), context.progress)


def list_adapter_outputs(settings: Settings, task: Task) -> list[Path]:
    return [settings.get_adapter_directory(get_model(task)) / name for name in _ADAPTER_FILES]


def run_adapter_training(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    model = get_model(task)
    resolved = settings.resolved_variants[model.variant]
    train = resolved.train
    create_run = partial(
        _create_adapter_run,
        settings,
        task,
        _compute_photos_digest(settings, model.category, reads_all_photos=train.scale_steps),
    )
    run = create_run()
    require(  # the digest covers the weights of train.init
        not train.init
        or task.digest == compute_digest(*task.args["inputs"], *_get_adapter_settings(settings, model)),
        f"train.init={train.init} changed after this job was submitted. Run the command again.",
    )

    def train_model() -> None:
        if train.keep == "last" and (source := create_run(keep="best").find_last_weights()):
            if is_main_process():
                run.export_last_step(*source)
            return
        if train.resume and is_main_process():
            candidates = (
                create_run(steps=steps, resume=resume, keep=keep)
                for steps in list_finished_step_counts(settings.output_directory)
                if steps <= train.steps
                for resume, keep in product((True, False), ("best", "last"))
            )
            continue_finished_run(run, candidates, context.progress)
        cache = EncodingCache(settings.output_directory / file for file in task.args["cache"])
        with share_compiled_kernels(settings, task.stage, resolved.declared_name):
            train_adapter(
                run.settings, ModelId(model.category, resolved.declared_name), cache, run, context.progress
            )

    outputs = run.complete(train_model, context.progress, is_main_process=is_main_process())
    if outputs:
        update_adapter_samplers(settings, model.name)  # a reinstalled adapter has the sampler of its run
        write_model_card(run.install_directory)
    return outputs


def _create_adapter_run(settings: Settings, task: Task, photos_digest: str, **changes: Any) -> TrainingRun:
    """Return the run of `task`, or the one that it would have with the `train.` values `changes`."""
    model = get_model(task)
    adapter_settings = _get_adapter_settings(settings, model, **changes)
    base_digest = compute_base_digest(settings.base_source)
    return TrainingRun.from_settings(
        settings.select_variant(model.variant),
        model.name,
        compute_digest(*task.args.get("inputs", ()), *adapter_settings) if changes else task.digest,
        settings.get_adapter_directory(model),
        compute_digest(photos_digest, base_digest, settings.quantization, *adapter_settings),
    )


def _get_base_settings(settings: Settings) -> tuple[Any, ...]:
    """Return the settings that determine the small base."""
    train = settings.train
    return settings.small_base, train.width, train.height, train.zoom, train.balance


def _get_adapter_settings(settings: Settings, model: ModelId, **changes: Any) -> tuple[Any, ...]:
    """Return the settings that determine the adapter of `model`, with the `train.` values `changes`.

    They name the declared variant, so a sweep's model equals one that was trained alone with its values.
    """
    resolved = settings.resolved_variants[model.variant]
    train, variant = replace(resolved.train, **changes) if changes else resolved.train, resolved.variant
    hyperparameters = {
        key: value for key, value in get_digest_fields(train).items() if key not in RUNTIME_KEYS
    }
    hyperparameters["validation"] = (settings.generate.validation, settings.generate.validation_seeds)
    if train.init:
        hyperparameters["init"] = compute_weights_digest(Path(train.init))
    declared_model = ModelId(model.category, resolved.declared_name)
    return hyperparameters, declared_model, variant.adapter, variant.recipe, variant.request


def _compute_photos_digest(settings: Settings, category: str, *, reads_all_photos: bool) -> str:
    """Return a digest of what a model of `category` reads from the data set, ignoring names and order."""
    has_annotations = get_condition(settings.condition).needs_annotations
    # Annotated validation requests come from held-out photos, and scaled steps from all categories.
    reads_all_photos |= has_annotations
    rows = sorted(
        compute_digest(
            photo.sha,
            photo.width,
            photo.height,
            photo.caption,
            photo.category,
            photo.split,
            photo.anchor,
            photo.skyline.tolist(),
        )
        for photo in iter_experiment_photos(settings)
        if reads_all_photos or (photo.split == "train" and category in (MIXED, photo.category))
    )
    metadata = read_annotation_metadata(settings.output_directory) if has_annotations else {}
    return compute_digest(rows, metadata.get("sha"), metadata.get("classes"))


def _plan_base(settings: Settings, extraction: Extraction) -> Step:
    digest = compute_digest(extraction.digest, *_get_base_settings(settings))
    return Step("base", (Task("base", "base", digest),), (extraction.steps[-1],), gpu=True)


def _check_categories(settings: Settings, extraction: Extraction) -> None:
    available = {*extraction.present_categories, MIXED}
    for category in settings.category:
        require(
            category in available,
            f"category={category} has no photos in {settings.photo_directory} to train on. "
            f"{suggest_name(category, available)}"
            + """ Quote a name that has a comma: category='"a, b"'."""
            * any("," in name for name in available),
        )
    for model in settings.models:
        require(
            has_horizons(settings, extraction, model),
            f"No photo of category={model.category} has a horizon for {model.variant} to learn from. "
            "See the audit page, then add photos with sky.",
        )
