"""Scores each shard of images, and the two controls: uniform noise and held-out photos."""

__lazy_modules__ = [
    "anchorcomp.data.annotations.store",
    "anchorcomp.detectors.subject",
    "anchorcomp.evaluation.scores",
    "anchorcomp.evaluation.scoring",
]

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from anchorcomp.config.settings import Settings
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.detectors.subject import compute_subject_detector_digest
from anchorcomp.evaluation.metrics.custom import compute_metric_digests
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.scores import write_scores
from anchorcomp.evaluation.scoring import Scorer, score_photos
from anchorcomp.evaluation.suites import NOISE, PHOTOS, Suite, get_scores_path
from anchorcomp.evaluation.weights import FID, MetricWeights, find_paper_weights
from anchorcomp.stages import segmenter
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.utils.io import compute_digest

METHOD = 1  # increment when a metric's code measures differently; stored scores then become stale


def plan_evaluation(
    settings: Settings,
    extraction: Extraction,
    generation_steps: list[Step],
    other_categories: Collection[str] = (),
) -> list[Step]:
    """Return the step of the controls, then one step for each of `generation_steps`.

    The held-out photos also cover `other_categories`, those of finished models that the report includes.
    """
    generate, evaluate = settings.generate, settings.evaluate
    weights = find_paper_weights(settings)
    protocol = create_protocol(settings, extraction.present_categories)
    segmenter_steps = segmenter.plan_segmenter(settings, extraction)
    annotation_digests = [
        extraction.digest,
        compute_subject_detector_digest(protocol.detector) if protocol.detector else "",
        *(step.digest for step in segmenter_steps),
    ]
    evaluator = (
        METHOD,
        extraction.get_detector_digest(evaluate.judge),
        generate.width,
        generate.height,
        *annotation_digests * protocol.needs_annotations,
    )
    method_digest = compute_digest(
        evaluator,
        extraction.get_detector_digest(settings.extract.detector),
        [entry.identity for entry in weights.values()],
        *compute_metric_digests(settings),
    )

    def create_task(name: str, inputs: Any, **args: Any) -> Task:
        return Task(
            "evaluate",
            name,
            compute_digest(method_digest, inputs),
            {"weights": _serialize_weights(weights), "evaluator": evaluator[1], **args},
        )

    categories = sorted({*settings.category, *other_categories})
    classes = sorted({*protocol.prompts.categories, *categories})
    inception = {FID: weights[FID]} if FID in weights else {}
    photos_digest = compute_digest(
        evaluator,
        extraction.digest,
        (evaluate.reference_photos, evaluate.classifier_photos),
        categories,
        classes,
        *(entry.identity for entry in inception.values()),
    )
    photos_args = {"classes": classes, "weights": _serialize_weights(inception), "categories": categories}
    noise = protocol.create_noise_suite()
    controls = (
        Task("evaluate", PHOTOS, photos_digest, photos_args),
        create_task(NOISE, noise, noise=asdict(noise)),
    )
    return [Step("evaluate controls", controls, (extraction.steps[-1], *segmenter_steps))] + [
        Step(
            step.name.replace("generate", "evaluate", 1),
            tuple(create_task(task.shard, task.digest, shard=task.args) for task in step.tasks),
            (step, *segmenter_steps),
        )
        for step in generation_steps
    ]


def is_photo_control(task: Task) -> bool:
    return task.shard == PHOTOS


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    path = get_scores_path(settings.output_directory, task.shard)
    return [path, path.with_suffix(".npy")]


def run_evaluation(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    if "categories" in task.args:
        settings = replace(settings, category=task.args["categories"])
    protocol = create_protocol(settings)
    weights = {name: MetricWeights(**entry) for name, entry in task.args["weights"].items()}
    scorer = Scorer(protocol, weights, context.progress)
    if is_photo_control(task):
        photos = read_experiment_photos(settings)
        scores = score_photos(protocol, scorer, photos, task.args["classes"], context.progress)
    elif task.shard == NOISE:
        scores = scorer.score_noise(protocol.resolve_suite(Suite.from_json(task.args["noise"])))
    else:
        scores = scorer.score_shard(protocol.resolve_shard(task.args["shard"]))
    return write_scores(get_scores_path(settings.output_directory, task.shard), task.digest, scores)


def _serialize_weights(weights: dict[str, MetricWeights]) -> dict[str, Any]:
    return {name: asdict(entry) for name, entry in weights.items()}
