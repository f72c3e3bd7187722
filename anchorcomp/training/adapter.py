"""Trains the adapter of one category and variant, on a base of any family."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.config.training import TrainSettings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.store import Annotations, read_experiment_photos
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import compute_base_digest
from anchorcomp.model.compilation import compile_denoiser
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from anchorcomp.steering.serialization import AdapterConfig, read_adapter, write_adapter
from anchorcomp.training.cache import EncodingCache, format_prompt
from anchorcomp.training.datasets import (
    DenoisingDataset,
    DenoisingLoss,
    select_horizon_photos,
    select_usable_photos,
)
from anchorcomp.training.runs import TrainingRun
from anchorcomp.training.trainer import OptimizationConfig, Trainer
from anchorcomp.training.validation import Validator
from anchorcomp.utils.device import select_dtype, translate_oom_error
from anchorcomp.utils.errors import require
from anchorcomp.utils.hub import to_portable_path
from anchorcomp.utils.progress import Progress

MAX_SKYLINE_PRIOR_CROPS = 4000
MAX_LATENT_PRIOR_CROPS = 500
MAX_PRIOR_CROPS_PER_PHOTO = 4


@translate_oom_error("training", "Lower train.micro_batch, or set train.gradient_checkpointing=true.")
def train_adapter(
    settings: Settings,
    model_id: ModelId,
    cache: EncodingCache,
    run: TrainingRun,
    progress: Progress,
    *,
    base: Base | None = None,
    photos: Sequence[Photo] = (),
) -> None:
    """Train the adapter of `model_id` and write it as the result of `run`. Every process calls this.

    `base` and `photos` default to those of `settings`.
    """
    train, variant, category = settings.train, settings.variants[model_id.variant], model_id.category
    all_photos = photos or [photo for photo in read_experiment_photos(settings) if photo.split == "train"]
    category_photos = [photo for photo in all_photos if category in (MIXED, photo.category)]
    require(bool(category_photos), f"category={category} has no training photos. See audit.html.")
    photos = select_usable_photos(category_photos, variant.recipe)
    horizon_photos = select_horizon_photos(photos, variant.recipe)
    variant = replace(variant, request=variant.request or compute_default_request(horizon_photos or photos))
    counts = Counter(photo.category for photo in all_photos if photo.category)
    config = create_optimization_config(train, category, max(counts.values(), default=0) / len(all_photos))
    config = replace(config, learning_rate=config.learning_rate * variant.recipe.learning_rate_scale)

    trainer = Trainer.from_run(run, train, progress, use_deepspeed=train.deepspeed)
    trainer.log_message(
        f"Training on {len(photos)} of {len(category_photos)} photos. {len(horizon_photos)} have a horizon "
        f"with recipe.min_confidence={variant.recipe.min_confidence:g}."
    )
    offload = select_training_offload(settings)
    base = base or Base(
        settings.base_source, trainer.device, offload=offload, quantization=settings.quantization
    )
    base.family.check_variant(variant, f"variants.{model_id.variant}")
    denoiser = base.load_denoiser(select_dtype(trainer.device, train.precision))
    if train.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
    compile_denoiser(denoiser, settings.compile, config.steps * config.batch_size)
    annotations = Annotations(settings)
    classes = annotations.classes if get_condition(settings.condition).uses_layout else []
    condition = get_condition(settings.condition, variant.adapter, classes)
    torch.manual_seed(train.seed)
    adapter = Adapter(condition, AdapterShapes.from_denoiser(base.family, denoiser, variant.adapter))
    model = AdaptedDenoiser(base.family, denoiser, adapter, trainer.device)
    adapter.initialize_from_base(denoiser, base.encode_prompt)
    if train.init:
        load_initial_weights(adapter, Path(train.init), classes)
    base.release_encoders()
    dataset = DenoisingDataset(
        photos,
        cache.read_latent,
        lambda photo: cache.read_prompt(format_prompt(photo.caption, train) if photo else ""),
        train,
        variant.recipe,
        downscale=base.downscale,
        seed=train.seed,
        encode_composition=condition.encode_composition if adapter.is_conditioned else None,
        annotations=annotations,
    )
    fit_priors(adapter, dataset, MAX_PRIOR_CROPS_PER_PHOTO * len(photos))

    keep = train.keep if adapter.is_conditioned else "last"
    samples = create_protocol(settings, counts).list_validation_samples(category)
    validator = Validator(
        run.directory / "validation", settings, samples, Sampler(base, model, variant), keep
    )
    step_count = trainer.fit(
        adapter,
        DenoisingLoss(model, model.schedule, variant.recipe.noise_weight, variant.recipe.preserve_ground),
        torch.optim.AdamW(adapter.parameters(), weight_decay=train.weight_decay, fused=not train.deepspeed),
        dataset,
        config,
        validate=validator.validate_step,
        validation_interval=train.validate_every,
        hyperparameters={
            "family": base.family.name,
            "condition": condition.name,
            "category": category,
            "variant": model_id.variant,
            "branch": variant.adapter.branch,
            "photos": len(photos),
            "width": train.width,
            "height": train.height,
            "weight_decay": train.weight_decay,
            "dtype": str(model.compute_dtype),
        },
    )

    if trainer.is_main_process:
        adapter_config = AdapterConfig(
            base=to_portable_path(base.source, run.install_directory),
            base_digest=base.source and compute_base_digest(base.source),
            variant=variant,
            width=train.width,
            height=train.height,
            photos=len(photos),
            steps=step_count,
            keep=keep,
            step=validator.select_step(),
            family=base.family.name,
            condition=condition.name,
            classes=classes,
        )
        with run.write_result() as directory:
            write_adapter(directory, adapter_config, validator.read_weights(adapter_config.step))
            validator.write_table(directory / "validation.csv")
    trainer.wait_for_processes()


def select_training_offload(settings: Settings) -> str:
    """Return at most "model", because the backward pass needs the denoiser's weights on the device."""
    return "none" if settings.offload == "none" else "model"


def load_initial_weights(adapter: Adapter, directory: Path, classes: Sequence[str]) -> None:
    """Load the weights of `train.init`. The priors are fitted again afterwards."""
    config, weights = read_adapter(directory)
    require(
        config.classes == list(classes),
        f"train.init={directory} was trained on other classes than this experiment has. Remove train.init.",
    )
    adapter.load_weights(weights, f"train.init={directory} does not fit this base; it is for {config.base}.")


def fit_priors(adapter: Adapter, dataset: DenoisingDataset, max_crop_count: int) -> None:
    """Fit the closed-form priors of `adapter`, each on at most `max_crop_count` crops of `dataset`."""
    if adapter.skyline_prior is not None:
        adapter.fit_skyline_prior(*dataset.sample_compositions(min(MAX_SKYLINE_PRIOR_CROPS, max_crop_count)))
    if adapter.latent_prior is not None:
        examples = (dataset[index] for index in range(min(MAX_LATENT_PRIOR_CROPS, max_crop_count)))
        adapter.fit_latent_prior((example.inputs, example.latent) for example in examples)


def create_optimization_config(
    train: TrainSettings, category: str, largest_category_fraction: float
) -> OptimizationConfig:
    """Return the schedule of `category`.

    With `train.scale_steps`, as in the paper's Table 4, each single category's step count is proportional to
    the largest category's fraction of the photos.
    """
    steps, warmup_steps = train.steps, train.warmup
    if train.scale_steps and category != MIXED:
        steps = max(int(train.category_steps * largest_category_fraction), 1)
        warmup_steps = min(warmup_steps, steps // 2)
    return OptimizationConfig(
        steps=steps,
        batch_size=train.batch,
        learning_rate=train.learning_rate,
        warmup_steps=warmup_steps,
        max_micro_batch_size=train.micro_batch,
        clip_norm=train.clip_norm,
        seed=train.seed,
    )


def compute_default_request(photos: Sequence[Photo]) -> list[float]:
    """Return the upper quartile of horizon confidence, and the median saliency and foreground ratio."""
    anchors = [photo.anchor for photo in photos]
    values = (
        np.quantile([anchor.horizon_conf for anchor in anchors], 0.75),
        np.median([anchor.avg_saliency for anchor in anchors]),
        np.median([anchor.fg_ratio for anchor in anchors]),
    )
    return [round(float(value), 4) for value in values]
