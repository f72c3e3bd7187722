"""Trains and samples each contestant. Weights and measurements are stored under the contestant's name."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from anchorcomp.conditions.base import Inputs
from anchorcomp.config.settings import MIXED, ModelId
from anchorcomp.config.training import TrainSettings
from anchorcomp.evaluation.suites import EvaluationSample
from anchorcomp.model.base import convert_to_channels_last
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.training.adapter import create_optimization_config, train_adapter
from anchorcomp.training.datasets import DenoisingLoss
from anchorcomp.training.runs import TrainingRun
from anchorcomp.training.trainer import Trainer
from anchorcomp.utils.io import compute_digest, move_directory, remove_path
from benchmarks.speed import pipelines
from benchmarks.speed.pipelines import STOCK, PipelineOptions
from benchmarks.speed.quality.experiment import PLACED, Experiment, GenerateBatch
from benchmarks.speed.results import Measurement, ResultStore
from benchmarks.speed.workload import DTYPE, ProgressTimer, read_clock

_WEIGHTS_FILE = "network.safetensors"
CALIBRATION_STEP_COUNT = 8
TIMING_ROUND_COUNT, TIMING_STEP_COUNT = 5, 4
TUNING_IMAGE_COUNT, TEST_IMAGE_COUNT = 40, 88


class Contestant(ABC):
    """A method with its hyperparameters. Its trained weights are identified by their `step_count`."""

    def __init__(self, name: str, experiment: Experiment, store: ResultStore) -> None:
        self.name, self.experiment, self._store = name, experiment, store

    @abstractmethod
    def measure_preparation(self) -> float:
        """Return the seconds of labelling and encoding the photos."""

    @abstractmethod
    def load_generator(self, step_count: int) -> GenerateBatch:
        """Return the function that generates images with the weights of `step_count`."""

    def measure_step_seconds(self) -> float:
        timing = self._measure("calibration", partial(self._run_training, CALIBRATION_STEP_COUNT))
        return float(timing["step_seconds"])

    def measure_relative_costs(self, reference: "Contestant") -> Measurement:
        """Return the time of a `step` and of the `setup`, in steps of `reference`.

        Short runs of the two alternate, because the speed of a shared machine drifts between long ones.
        """

        def measure_costs() -> Measurement:
            rounds = [
                [entry._run_training(TIMING_STEP_COUNT) for entry in dict.fromkeys((self, reference))]
                for _ in range(TIMING_ROUND_COUNT)
            ]
            return {
                key: median(runs[0][f"{key}_seconds"] / runs[-1]["step_seconds"] for runs in rounds)
                for key in ("step", "setup")
            }

        return self._measure("relative-costs", measure_costs)

    def measure_training(self, step_count: int) -> Measurement:
        """Train and keep the weights of `step_count`, with a complete learning-rate schedule."""
        train = partial(self._run_training, step_count, self._get_weights_directory(step_count))
        return self._measure(f"{self._get_run_name(step_count)}/training", train, step_count)

    def measure_quality(self, step_count: int, *, is_tuning: bool = False) -> Measurement:
        """Score the weights of `step_count` on the tuning seeds, or on those of the report."""
        count = TUNING_IMAGE_COUNT if is_tuning else TEST_IMAGE_COUNT

        def score_images() -> Measurement:
            samples = self.experiment.list_samples(count, is_tuning=is_tuning)
            return self.experiment.score_images(self.load_generator(step_count), samples)

        suffix = "tuning" if is_tuning else "test"
        name = f"{self._get_run_name(step_count)}/{self._get_sampling_name()}-{suffix}"
        return self._measure(name, score_images, count, self.measure_training(step_count))

    @abstractmethod
    def _train(self, train: TrainSettings, timer: ProgressTimer, directory: Path | None) -> None:
        """Train, and save the weights in `directory` unless it is None."""

    def _get_run_name(self, step_count: int) -> str:
        return f"steps={step_count}"

    @abstractmethod
    def _get_sampling_name(self) -> str: ...

    def _get_weights_directory(self, step_count: int) -> Path:
        return self._store.directory / self.name / self._get_run_name(step_count) / "weights"

    def _measure(self, name: str, measure: Callable[[], Measurement], *inputs: Any) -> Measurement:
        return self._store.get_or_measure(
            f"{self.name}/{name}", [self.experiment.settings.out, *inputs], measure
        )

    def _run_training(self, step_count: int, directory: Path | None = None) -> Measurement:
        """Train and time it, without our final validation, which the peers do not have."""
        train = self.experiment.settings.train
        train = replace(
            train,
            steps=step_count,
            warmup=min(train.warmup, step_count // 4),
            validate_every=step_count,
            checkpoint_every=step_count,
            keep="last",
        )
        if directory:
            remove_path(directory)
            directory.parent.mkdir(parents=True, exist_ok=True)
        timer, start = ProgressTimer(), read_clock()
        self._train(train, timer, directory)
        step_seconds = timer.compute_median_interval()
        return {
            "seconds": timer.timestamps[-1] - start,
            "step_seconds": step_seconds,
            "setup_seconds": max(timer.timestamps[0] - start - step_seconds, 0),
        }


class AdapterContestant(Contestant):
    """The variant `name` with the experiment's settings, through the product's training and sampling."""

    def measure_preparation(self) -> float:
        preparation = self.measure_stages()
        return float(preparation["extract_seconds"] + preparation["encode_seconds"])

    def measure_stages(self) -> Measurement:
        return self._measure("preparation", partial(self.experiment.measure_preparation, self.name))

    def load_generator(self, step_count: int) -> GenerateBatch:
        sampler = Sampler.load(self.experiment.settings.base_source, self._get_weights_directory(step_count))
        generate = self.experiment.settings.generate

        def generate_batch(samples: Sequence[EvaluationSample]) -> list[np.ndarray]:
            images = sampler.generate_images(
                [sample.prompt for sample in samples],
                [sample.seed for sample in samples],
                [sampler.create_composition(sample.target_y) for sample in samples],
                width=generate.width,
                height=generate.height,
                settings=self.experiment.settings.variants[self.name].sampler,
            )
            return list(images)

        return generate_batch

    def _get_sampling_name(self) -> str:
        return compute_digest(self.experiment.settings.variants[self.name].sampler)

    def _train(self, train: TrainSettings, timer: ProgressTimer, directory: Path | None) -> None:
        experiment = self.experiment
        with tempfile.TemporaryDirectory(dir=self._store.directory) as scratch_directory:
            settings = replace(
                experiment.settings,
                out=scratch_directory,
                base=experiment.settings.base_source,
                train=train,
                generate=replace(experiment.settings.generate, validation_seeds=1),
                model_overrides={},
            )
            run = TrainingRun(Path(scratch_directory), Path(scratch_directory, "adapter"), settings)
            model = ModelId(MIXED, self.name)
            train_adapter(settings, model, experiment.cache, run, timer, photos=experiment.photos)
            if directory:
                run.install(timer)
                move_directory(run.install_directory, directory)


class PeerContestant(Contestant):
    """A ControlNet or T2I-Adapter with the crops, loss and loop of `placed`, or the stock pipeline."""

    def __init__(
        self,
        name: str,
        experiment: Experiment,
        store: ResultStore,
        options: PipelineOptions,
        learning_rate: float = 1e-3,
    ) -> None:
        super().__init__(name, experiment, store)
        self.options, self.learning_rate = options, learning_rate

    def replace_options(self, **changes: Any) -> "PeerContestant":
        """Return the contestant with the same weights and other sampling options."""
        options = replace(self.options, **changes)
        return PeerContestant(self.name, self.experiment, self._store, options, self.learning_rate)

    def measure_preparation(self) -> float:
        """A peer needs our labels, and our latents of only those photos that it samples."""
        stages = AdapterContestant(PLACED, self.experiment, self._store).measure_stages()
        fraction = len(self.experiment.sampled_photos) / len(self.experiment.photos)
        return float(stages["extract_seconds"] + fraction * stages["encode_seconds"])

    def measure_training(self, step_count: int) -> Measurement:
        return {} if self.name == STOCK else super().measure_training(step_count)

    def load_generator(self, step_count: int) -> GenerateBatch:
        weights_path = self._get_weights_directory(step_count) / _WEIGHTS_FILE
        pipeline = pipelines.load_tuned_pipeline(self.experiment.base.directory, self.name, weights_path)

        def generate_batch(samples: Sequence[EvaluationSample]) -> list[np.ndarray]:
            prompts, seeds = [sample.prompt for sample in samples], [sample.seed for sample in samples]
            masks = self.experiment.create_requested_masks(samples)
            return pipelines.generate_images(pipeline, self.options, prompts, seeds, masks)

        return generate_batch

    def _get_run_name(self, step_count: int) -> str:
        return "base" if self.name == STOCK else f"steps={step_count}-rate={self.learning_rate:g}"

    def _get_sampling_name(self) -> str:
        return self.options.name

    def _train(self, train: TrainSettings, timer: ProgressTimer, directory: Path | None) -> None:
        experiment, base = self.experiment, self.experiment.base
        unet = base.load_denoiser(DTYPE)
        torch.manual_seed(train.seed)
        network = pipelines.create_control_network(self.name, unet, base.downscale)
        convert_to_channels_last(unet)

        def predict_with_control(
            latents: Tensor, timesteps: Tensor, prompts: PromptEmbeddings, inputs: Inputs, *_: Tensor
        ) -> Tensor:
            return pipelines.predict_with_control(unet, network, latents, timesteps, prompts, inputs["mask"])

        schedule = base.family.create_schedule().to(base.device)
        Trainer(timer).fit(
            network,
            DenoisingLoss(predict_with_control, schedule, experiment.variant.recipe.noise_weight),
            torch.optim.AdamW(network.parameters(), weight_decay=train.weight_decay, fused=True),
            experiment.create_dataset(experiment.encode_sky_mask),
            create_optimization_config(replace(train, learning_rate=self.learning_rate), MIXED, 1),
        )
        if directory:
            directory.mkdir()
            weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
            save_file(weights, directory / _WEIGHTS_FILE)
