"""Trains the refiner and its ablations, upscales test images with each method, and scores the results."""

__lazy_modules__ = [
    "numpy",
    "anchorcomp.evaluation.refiner_baselines",
    "anchorcomp.evaluation.scores",
    "anchorcomp.model.base",
    "anchorcomp.refine.upscaler",
    "anchorcomp.training.refiner",
]

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anchorcomp.config.refine import RefineSettings
from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.refiner import (
    BICUBIC,
    GENERATED,
    INPUT,
    SOURCE_SETS,
    get_set_directory,
    get_set_scores_path,
    list_set_files,
    read_case,
    score_set,
    write_cases,
    write_set,
)
from anchorcomp.evaluation.refiner_baselines import ImageToImage, upscale_bicubic
from anchorcomp.evaluation.scores import write_scores
from anchorcomp.evaluation.suites import get_scores_path
from anchorcomp.model.base import Base
from anchorcomp.refine.upscaler import Upscaler
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.stages.train import Training, is_main_process
from anchorcomp.training.refiner import train_refiner
from anchorcomp.training.runs import TrainingRun
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import compute_digest

METHOD = 1  # increment when the sets are measured differently; stored scores then become stale


def plan_training(settings: Settings, extraction: Extraction, training: Training) -> list[Step]:
    """Return one step for each of `settings.refine.refiners`, in that order, unless `refine.steps` is 0."""
    refine, train, generate = settings.refine, settings.train, settings.generate
    if not refine.steps:
        return []
    process_count = train.nodes * train.processes
    require(
        refine.batch % process_count == 0,
        f"refine.batch={refine.batch} does not split over {process_count} processes. "
        "Make it a multiple of train.nodes x train.processes.",
    )
    tile = refine.compute_tile_size(train.width, train.height)
    hyperparameters = replace(refine, tile=tile, ablations=[], strengths=[], pictures=RefineSettings.pictures)
    base_digest = training.base_digest
    inputs = compute_digest(
        extraction.digest, base_digest, hyperparameters, train.seed, generate.width, generate.height
    )
    tasks = (
        Task(
            "refine_train",
            name,
            compute_digest(inputs, ablation),
            {"ablation": ablation, "base": base_digest},
        )
        for name, ablation in refine.ablations_by_refiner.items()
    )
    needs = (extraction.steps[-1], *training.base_steps)
    return [Step(f"train {task.shard}", (task,), needs, gpu=True) for task in tasks]


def plan_upscaling(
    settings: Settings, extraction: Extraction, generation_step: Step, training_steps: list[Step]
) -> list[Step]:
    """Return a step that selects the inputs, then steps whose tasks each write the set named by `shard`."""
    if not training_steps:
        return []
    main_suite = create_protocol(settings).main_suite
    sources = [task for task in generation_step.tasks if task.args["suite"]["name"] == main_suite]
    input_digest = compute_digest(
        extraction.digest, [task.digest for task in sources], settings.refine.pictures
    )
    input_task = Task("refine_upscale", INPUT, input_digest, {"shards": [task.args for task in sources]})
    input_step = Step("upscale input", (input_task,), (generation_step, extraction.steps[-1]))

    def create_task(name: str, weights_digest: str | None, **args: float) -> Task:
        return Task("refine_upscale", name, compute_digest(input_digest, name, weights_digest, args), args)

    base_digest = training_steps[0].tasks[0].args["base"]
    guidance = settings.variants["baseline"].sampler.text_guidance
    baseline_tasks = [create_task(BICUBIC, None)] + [
        create_task(name, base_digest, strength=strength, guidance=guidance)
        for name, strength in settings.refine.strengths_by_baseline.items()
    ]
    return [
        input_step,
        Step("upscale baselines", tuple(baseline_tasks), (input_step, *training_steps[0].needs), gpu=True),
        *(
            Step(
                f"upscale {name}",
                (create_task(name, step.digest),),
                (input_step, step, *step.needs),
                gpu=True,
            )
            for name, step in zip(settings.refine.ablations_by_refiner, training_steps, strict=True)
        ),
    ]


def plan_scoring(settings: Settings, extraction: Extraction, upscaling_steps: list[Step]) -> list[Step]:
    if not upscaling_steps:
        return []
    set_digests = dict.fromkeys(SOURCE_SETS, upscaling_steps[0].digest)
    set_digests |= {task.shard: task.digest for step in upscaling_steps[1:] for task in step.tasks}
    evaluator = extraction.get_detector_digest(settings.evaluate.judge)
    tasks = tuple(
        Task("refine_score", name, compute_digest(METHOD, evaluator, digest))
        for name, digest in set_digests.items()
    )
    return [Step("evaluate refinement", tasks, tuple(upscaling_steps))]


def list_training_outputs(settings: Settings, task: Task) -> list[Path]:
    return [_get_refiner_directory(settings, task) / name for name in ("refiner.json", "refiner.safetensors")]


def run_training(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    run = TrainingRun.from_settings(settings, task.shard, task.digest, _get_refiner_directory(settings, task))
    return run.complete(
        lambda: train_refiner(settings, task.args["ablation"], run, context.progress),
        context.progress,
        is_main_process=is_main_process(),
    )


def is_input_selection(task: Task) -> bool:
    return task.shard == INPUT


def list_upscaling_outputs(settings: Settings, task: Task) -> list[Path]:
    names = SOURCE_SETS if is_input_selection(task) else [task.shard]
    return [get_set_directory(settings.output_directory, name) for name in names]


def run_upscaling(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    if is_input_selection(task):
        shards = list(map(create_protocol(settings).resolve_shard, task.args["shards"]))
        return write_cases(settings, shards, context.progress)
    upscale, files = (
        _load_upscaler(settings, task),
        list_set_files(get_set_directory(settings.output_directory, INPUT)),
    )
    cases = ((upscale(image, metadata), metadata) for image, metadata in map(read_case, files))
    return write_set(
        get_set_directory(settings.output_directory, task.shard), cases, len(files), context.progress
    )


def list_scoring_outputs(settings: Settings, task: Task) -> list[Path]:
    return [get_scores_path(settings.output_directory / "refined", task.shard)]


def run_scoring(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    scores = score_set(settings, task.shard, context.progress)
    return write_scores(get_set_scores_path(settings.output_directory, task.shard), task.digest, scores)


def _get_refiner_directory(settings: Settings, task: Task) -> Path:
    return settings.output_directory / "adapters" / task.shard


def _load_upscaler(settings: Settings, task: Task) -> Callable[[np.ndarray, dict[str, Any]], np.ndarray]:
    """Return the function of an image and its metadata that writes the set named by `task.shard`."""
    if task.shard == BICUBIC:
        return lambda image, metadata: upscale_bicubic(image)
    if task.shard in settings.refine.strengths_by_baseline:
        baseline = ImageToImage(settings.base_source, **task.args)
        return lambda image, metadata: baseline.upscale(image, metadata["prompt"], metadata["seed"])
    directory = _get_refiner_directory(settings, task)
    base = Base(settings.base_source, offload=settings.offload, quantization=settings.quantization)
    upscaler = Upscaler.load(base, directory, precision=settings.refine.precision)
    return lambda image, metadata: upscaler.upscale(
        image, metadata["prompt"], metadata["seed"], generated=metadata["source"] == GENERATED
    )
