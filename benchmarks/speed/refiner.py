"""Doubling an image of the sampling size. Each function returns work done a second.

`run_in_new_process` gives each one's peak memory.
"""

import numpy as np

from anchorcomp.config.loader import load_settings
from anchorcomp.config.refine import REFINER
from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.refiner_baselines import ImageToImage
from anchorcomp.model.base import Base
from anchorcomp.refine.upscaler import Upscaler
from anchorcomp.stages import plan
from anchorcomp.stages.task import TaskContext
from benchmarks.speed.workload import (
    IS_GPU,
    PROMPT,
    TRAIN_BATCH_SIZE,
    ProgressTimer,
    Workload,
    measure_seconds,
)


def train(workload: Workload) -> float:
    """Tiles."""
    settings = _load_settings(workload)
    for step in plan.plan_experiment(settings, "train"):
        for task in step.tasks:
            timer = ProgressTimer()
            task.write_stamp(
                settings.output_directory, plan.run_stage(settings, task, TaskContext(1, timer)), 0
            )
    return TRAIN_BATCH_SIZE / timer.compute_median_interval()


def upscale(workload: Workload) -> float:
    settings = _load_settings(workload)
    directory = settings.output_directory / "adapters" / REFINER
    if not directory.exists():  # a resumed run has the measurement of `train`, and not its weights
        train(workload)
    return _measure_rate(workload, Upscaler.load(Base(settings.base_source), directory))


def image_to_image(workload: Workload) -> float:
    """diffusers' own pipeline at the doubled size, as the report's baseline runs it."""
    settings = _load_settings(workload)
    guidance = settings.variants["baseline"].sampler.text_guidance
    return _measure_rate(workload, ImageToImage(settings.base_source, settings.refine.strengths[0], guidance))


def _measure_rate(workload: Workload, method: Upscaler | ImageToImage) -> float:
    rgb = np.random.default_rng(0).integers(0, 256, (*workload.sample_size[::-1], 3), np.uint8)
    if IS_GPU:
        method.upscale(rgb, PROMPT, 0)
    return 1 / measure_seconds(lambda: method.upscale(rgb, PROMPT, 0))


def _load_settings(workload: Workload) -> Settings:
    (width, height), (sample_width, sample_height) = workload.train_size, workload.sample_size
    arguments = f"""
        variant=baseline scenes.count=3 scenes.width={2 * sample_width} scenes.height={2 * sample_height}
        train.width={width} train.height={height} generate.width={sample_width}
        generate.height={sample_height} refine.steps={workload.repeat_count + 1}
        refine.batch={TRAIN_BATCH_SIZE} train.micro_batch={workload.sample_batch_size}
    """
    return load_settings(
        [f"base={workload.base}", f"out={workload.scratch_directory / 'refiner'}", *arguments.split()]
    )
