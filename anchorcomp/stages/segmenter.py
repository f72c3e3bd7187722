"""Trains the segmenter that measures layouts and rendered subjects in generated images."""

__lazy_modules__ = [
    "anchorcomp.data.annotations.store",
    "anchorcomp.data.synthetic.scenes",
    "anchorcomp.training.segmenter",
]

from collections.abc import Sequence
from pathlib import Path

from anchorcomp.config.data import MAPS, MASKS
from anchorcomp.config.evaluation import SKY
from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.store import Annotations
from anchorcomp.data.synthetic.scenes import SCENE_CLASSES
from anchorcomp.detectors.segmenter_config import SEGMENTER_DIRECTORY, require_sky_classes
from anchorcomp.evaluation.baselines import CONTROLNET, check_palette, list_baselines, read_palette
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.training.runs import TrainingRun
from anchorcomp.training.segmenter import train_segmenter
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import compute_digest

METHOD = 1  # increment when the network or its training changes; stored segmenters then become stale


def plan_segmenter(settings: Settings, extraction: Extraction) -> tuple[Step, ...]:
    """Return the segmenter's step, or no step if the evaluation protocol needs no segmenter."""
    generate, evaluate = settings.generate, settings.evaluate
    if not create_protocol(settings).needs_segmenter:
        return ()
    _check_classes(settings, extraction)
    config = (evaluate.judge, evaluate.segmenter, evaluate.segmenter_steps, generate.width, generate.height)
    task = Task("segmenter", "segmenter", compute_digest(METHOD, extraction.digest, config))
    return (Step("segmenter", (task,), (extraction.steps[-1],), gpu=True),)


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    return [settings.output_directory / SEGMENTER_DIRECTORY]


def run_segmenter_training(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    training_run = TrainingRun.from_settings(
        settings, task.shard, task.digest, settings.output_directory / SEGMENTER_DIRECTORY
    )
    return training_run.complete(
        lambda: train_segmenter(settings, Annotations(settings), training_run, context.progress),
        context.progress,
    )


def _check_classes(settings: Settings, extraction: Extraction) -> None:
    """Raise UserError if the segmenter or the ControlNet palette does not fit the classes stored so far."""
    palette_file = settings.generate.controlnet_palette
    if settings.evaluate.segmenter == SKY:
        require(
            set(extraction.source_kinds) <= {MAPS, MASKS},
            "evaluate.segmenter=sky needs sky masks or class maps, and these annotations are "
            f"{' and '.join(sorted(extraction.source_kinds))}. Use evaluate.segmenter=learned.",
        )
        if classes := _get_classes(settings, extraction):
            require_sky_classes(classes)
    if palette_file and CONTROLNET in list_baselines(settings):
        check_palette(read_palette(palette_file), _get_classes(settings, extraction))


def _get_classes(settings: Settings, extraction: Extraction) -> Sequence[str]:
    return extraction.classes if extraction.classes or not settings.scenes.count else SCENE_CLASSES
