"""The data, requests and scoring that all contestants share. The experiment's directory is only read."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from anchorcomp.composition.types import Anchor, Composition
from anchorcomp.conditions import get_condition
from anchorcomp.conditions.base import Inputs
from anchorcomp.config.loader import load_settings
from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.evaluation.metrics.horizon import compute_errors, compute_mean_error, get_detection_mask
from anchorcomp.evaluation.metrics.quality import NearestMeanClassifier, compute_kid
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.scores import read_scores
from anchorcomp.evaluation.scoring import detect_horizons
from anchorcomp.evaluation.suites import PHOTOS, EvaluationSample, get_scores_path
from anchorcomp.model.base import Base
from anchorcomp.stages import plan
from anchorcomp.stages.task import TaskContext
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.training.adapter import fit_priors
from anchorcomp.training.cache import EncodingCache, format_prompt
from anchorcomp.training.datasets import DenoisingDataset, select_usable_photos
from anchorcomp.utils.errors import require
from benchmarks.speed.results import Measurement
from benchmarks.speed.workload import ProgressTimer, read_clock

PLACED = "placed"
FIRST_TUNING_SEED = 9000
PREPARATION_PHOTO_COUNT = 160
_OUTLINE_CROP_COUNT = 1000

type GenerateBatch = Callable[[Sequence[EvaluationSample]], Sequence[np.ndarray]]


class Experiment:
    """An experiment in which `placed` has been trained on a Stable Diffusion 1.x base."""

    def __init__(self, directory: Path) -> None:
        require(
            (directory / "settings.json").is_file() and (directory / "cache").is_dir(),
            f"--experiment {directory} has no settings.json or no cache. Give the out= directory of a "
            "finished `anchorcomp all preset=mini`.",
        )
        self.settings = load_settings([f"out={directory}"])
        self.base = Base(self.settings.base_source)
        require(
            self.base.family.name == "sd1" and self.settings.condition == "horizon",
            f"--experiment {directory} has a {self.base.family.title} base and condition="
            f"{self.settings.condition}. The peers need Stable Diffusion 1.x and condition=horizon.",
        )
        self.variant = self.settings.variants[PLACED]
        self.photos = [photo for photo in read_experiment_photos(self.settings) if photo.split == "train"]
        self.cache = EncodingCache(directory.glob("cache/*/[0-9]*.safetensors"))

    @cached_property
    def sampled_photos(self) -> list[Photo]:
        """The photos from which `placed`, and so each peer, takes its crops."""
        return select_usable_photos(self.photos, self.variant.recipe)

    def create_dataset(self, encode_composition: Callable[[Composition], Inputs]) -> DenoisingDataset:
        """Return the crops, noise and timesteps of `placed`, with the inputs of `encode_composition`."""
        train = self.settings.train
        return DenoisingDataset(
            self.sampled_photos,
            self.cache.read_latent,
            lambda photo: self.cache.read_prompt(format_prompt(photo.caption, train) if photo else ""),
            train,
            self.variant.recipe,
            downscale=self.base.downscale,
            seed=train.seed,
            encode_composition=encode_composition,
        )

    def encode_sky_mask(self, composition: Composition) -> Inputs:
        """Return a peer's input for a training crop."""
        outline, train = torch.tensor(composition.outline)[None], self.settings.train
        return {"mask": render_sky_masks(outline, train.width, train.height)[0]}

    def create_requested_masks(self, samples: Sequence[EvaluationSample]) -> Tensor:
        """Return the sky masks of the outlines that our skyline prior requests for `samples`."""
        tokens = self.base.encode_prompt([sample.prompt for sample in samples]).compute_mean_tokens()
        compositions = [Composition(Anchor(sample.target_y or 0, 1, 0, 0)) for sample in samples]
        inputs = self._prior_adapter.encode_batch(compositions, tokens, [sample.seed for sample in samples])
        generate = self.settings.generate
        return render_sky_masks(inputs["outline"].cpu(), generate.width, generate.height)

    def list_samples(self, count: int, *, is_tuning: bool) -> list[EvaluationSample]:
        """Return `count` samples of the report's sweep, spread evenly over its seeds and targets."""
        protocol = create_protocol(self.settings, {photo.category for photo in self.photos})
        suite = protocol.list_suites(ModelId(MIXED, PLACED))[0]
        if is_tuning:
            suite = replace(suite, first_seed=FIRST_TUNING_SEED, seeds=count)
        level_count = len(suite.levels)
        return sorted(
            suite.list_samples(),
            key=lambda sample: 2 * (suite.levels.index(sample.target_y) - sample.series) % level_count,
        )[:count]

    def score_images(self, generate: GenerateBatch, samples: Sequence[EvaluationSample]) -> Measurement:
        """Generate `samples`, and return their horizon error and, with the dinov2 evaluator, their KID."""
        images = [
            image for batch in batched(samples, self.settings.generate.batch) for image in generate(batch)
        ]
        detections, features = detect_horizons(self.settings.evaluate.judge, images)
        rows = pd.DataFrame(
            asdict(sample) | asdict(detection.anchor)
            for sample, detection in zip(samples, detections, strict=True)
        )
        errors, is_detected, mean = compute_errors(rows), get_detection_mask(rows), compute_mean_error(rows)
        scores = {
            "error": mean.value,
            "error_interval": mean.interval,
            "median_error": float(errors.median()),
            "misses": int((~is_detected).sum()),
            "errors": errors.round(4).tolist(),
        }
        return scores | self._score_features(rows, features) if features.size else scores

    def measure_preparation(self, variant_name: str) -> Measurement:
        """Run extraction and encoding for `variant_name` on a sample, and scale their times to all photos."""
        photos = sorted(read_experiment_photos(self.settings), key=lambda photo: photo.sha)
        sample = photos[:PREPARATION_PHOTO_COUNT]
        seconds, timer = {"extract": 0.0, "encode": 0.0}, ProgressTimer()
        with tempfile.TemporaryDirectory() as directory:
            settings = self._copy_sample(sample, Path(directory), variant_name)
            encoded_count = 0
            for step in plan.plan_experiment(settings, "train"):
                for task in (task for task in step.tasks if task.stage != "train"):
                    start = read_clock()
                    outputs = plan.run_stage(settings, task, TaskContext(1, timer))
                    seconds["encode" if task.stage == "encode" else "extract"] += read_clock() - start
                    task.write_stamp(settings.output_directory, outputs, 0)
                    encoded_count += timer.total * (task.stage == "encode")
        return {
            "extract_seconds": seconds["extract"] * len(photos) / len(sample),
            "encode_seconds": seconds["encode"] * len(self.photos) / encoded_count,
        }

    def _copy_sample(self, photos: Sequence[Photo], directory: Path, variant_name: str) -> Settings:
        """Copy `photos` with their captions into `directory`, and return settings that use them."""
        for photo in photos:
            path = directory / "photos" / photo.file
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.settings.photo_directory / photo.file, path)
            path.with_suffix(".txt").write_text(photo.caption, encoding="utf-8")
        return replace(
            self.settings,
            data=str(directory / "photos"),
            out=str(directory / "experiment"),
            base=self.settings.base_source,
            scenes=replace(self.settings.scenes, count=0),
            cache="",
            category=[MIXED],
            variant=[variant_name],
            model_overrides={},
        )

    def _score_features(self, rows: pd.DataFrame, features: np.ndarray) -> Measurement:
        photos = read_scores(get_scores_path(self.settings.output_directory, PHOTOS))
        is_reference = np.array([bool(row["reference_for"]) for row in photos.rows])
        kid = compute_kid(features, rows["series"], photos.features[is_reference])
        scores = {"kid": kid.value, "kid_interval": kid.interval}
        if labels := [row["category"] for row in photos.rows if not row["reference_for"]]:
            categories = NearestMeanClassifier(photos.features[~is_reference], labels)(features)
            scores["category_accuracy"] = float((categories == rows["prompt_category"]).mean())
        return scores

    @cached_property
    def _prior_adapter(self) -> Adapter:
        """An untrained adapter whose skyline prior is fitted."""
        condition = get_condition("horizon", replace(self.variant.adapter, latent_prior=False))
        shapes = AdapterShapes.from_denoiser(self.base.family, self.base.load_denoiser(), condition.settings)
        adapter = Adapter(condition, shapes).to(self.base.device)
        crop_count = min(_OUTLINE_CROP_COUNT, len(self.sampled_photos))
        fit_priors(adapter, self.create_dataset(condition.encode_composition), crop_count)
        return adapter


def render_sky_masks(outlines: Tensor, width: int, height: int) -> Tensor:
    """Return the fraction of each pixel above `outlines`, [B, points], as [B, 1, height, width]."""
    edges = torch.nn.functional.interpolate(outlines[:, None].float(), width, mode="linear")
    return (edges[:, :, None] * height - torch.arange(height)[:, None]).clamp(0, 1)
