"""The stage registry and the task graph of an experiment. Planning writes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from anchorcomp.config.settings import Settings
from anchorcomp.stages import (
    anchors,
    annotate,
    encode,
    evaluate,
    export,
    extract,
    generate,
    refine,
    render,
    report,
    segmenter,
    train,
)
from anchorcomp.stages.outputs import check_collisions, create_ledger
from anchorcomp.stages.sweep import merge_sweep_steps
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.training.shared_cache import check_shared_cache


@dataclass(frozen=True)
class Stage:
    command: str  # the command that runs it
    run_task: Callable[[Settings, Task, TaskContext], list[Path]]  # returns the paths that it wrote
    list_outputs: Callable[[Settings, Task], list[Path]]  # the paths that are certain before it runs
    reads_photos: Callable[[Task], bool] = lambda task: False


STAGES = {
    "render": Stage("extract", render.run_rendering, render.list_outputs),
    "extract": Stage("extract", extract.run_extraction, extract.list_outputs, lambda task: True),
    "anchors": Stage("extract", anchors.run_merge, anchors.list_outputs, lambda task: True),
    "annotate": Stage("extract", annotate.run_annotation, annotate.list_outputs, lambda task: True),
    "base": Stage("train", train.run_base_training, train.list_base_outputs, lambda task: True),
    "encode": Stage("train", encode.run_encoding, encode.list_outputs, lambda task: True),
    "segmenter": Stage("train", segmenter.run_segmenter_training, segmenter.list_outputs, lambda task: True),
    "train": Stage("train", train.run_adapter_training, train.list_adapter_outputs),
    "export": Stage("train", export.run_export, export.list_outputs),
    "refine_train": Stage("train", refine.run_training, refine.list_training_outputs, lambda task: True),
    "generate": Stage("generate", generate.run_generation, generate.list_outputs),
    "refine_upscale": Stage(
        "generate", refine.run_upscaling, refine.list_upscaling_outputs, refine.is_input_selection
    ),
    "evaluate": Stage("evaluate", evaluate.run_evaluation, evaluate.list_outputs, evaluate.is_photo_control),
    "refine_score": Stage("evaluate", refine.run_scoring, refine.list_scoring_outputs),
    "report": Stage("report", report.run_report, report.list_outputs),
}
# The stages that each command runs. Those of earlier commands must be done or submitted already.
COMMANDS = {
    stage.command: tuple(name for name, other in STAGES.items() if other.command == stage.command)
    for stage in STAGES.values()
}


def plan_experiment(settings: Settings, command: str = "all") -> list[Step]:
    """Return every step up to the end of `command`, each after the steps that it needs."""
    return merge_sweep_steps(settings, _plan_steps(settings, command))


def _plan_steps(settings: Settings, command: str) -> list[Step]:
    extraction = _plan_extraction(settings, requires_photos=command in ("extract", "train", "all"))
    steps = list(extraction.steps)
    if command == "extract":
        return steps
    training = train.plan_training(settings, extraction)
    refiner_steps = refine.plan_training(settings, extraction, training)
    steps += training.steps + refiner_steps
    _request_usable_photo_check(settings, steps)
    if command == "train":
        return steps
    generation_steps = generate.plan_generation(settings, training, extraction)
    upscaling_steps = refine.plan_upscaling(settings, extraction, generation_steps[0], refiner_steps)
    steps += generation_steps + upscaling_steps
    if command == "generate":
        return steps
    # Scores of earlier detector weights stay current only while all are, so no table mixes two evaluators.
    for candidate in (extraction, replace(extraction, pinned_detector="")):
        earlier = report.find_earlier_models(settings, candidate)
        categories = {model.category for model in earlier.finished}
        evaluation_steps = evaluate.plan_evaluation(settings, candidate, generation_steps, categories)
        refinement_steps = refine.plan_scoring(settings, candidate, upscaling_steps)
        tasks = (task for step in evaluation_steps + refinement_steps for task in step.tasks)
        if not candidate.has_earlier_detector or all(
            task.is_done(settings.output_directory) for task in tasks
        ):
            break
    steps += evaluation_steps + refinement_steps
    if command == "evaluate":
        return steps
    return steps + report.plan_report(settings, evaluation_steps, refinement_steps, earlier)


def check_tasks(settings: Settings, tasks: Sequence[Task]) -> None:
    """Raise UserError if one of `tasks`, which are about to start, is certain to fail. Writes nothing."""
    out, stages = settings.output_directory, {task.stage for task in tasks}
    if not settings.scenes.count and any(STAGES[task.stage].reads_photos(task) for task in tasks):
        extract.check_photo_directory(settings)
    check_collisions(
        out, tasks, [path for task in tasks for path in STAGES[task.stage].list_outputs(settings, task)]
    )
    if any(STAGES[stage].command == "train" for stage in stages):
        train.check_tracker(settings)
    if "encode" in stages and settings.cache:
        check_shared_cache(Path(settings.cache))
    if stages & {"encode", "train", "generate"}:
        train.check_base_compatibility(settings)
    if "anchors" not in stages and Task("anchors", "all", "").read_stamp(out):
        anchors.check_usable_photos(
            settings, [train.get_model(task) for task in tasks if task.stage == "train"]
        )


def run_stage(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    """Run `task` in this process, and return the files and directories that it wrote."""
    create_ledger(settings.output_directory)
    return STAGES[task.stage].run_task(settings, task, context)


def _plan_extraction(settings: Settings, *, requires_photos: bool) -> extract.Extraction:
    try:
        return extract.plan_extraction(settings)
    except extract.MissingPhotosError:
        if not requires_photos and (finished := extract.read_finished_extraction(settings)):
            return finished
        raise


def _request_usable_photo_check(settings: Settings, steps: Sequence[Step]) -> None:
    """Give the merge task the models that are still to be trained, whose usable photos it then counts."""
    tasks = [task for step in steps for task in step.tasks]
    merge_task = next(task for task in tasks if task.stage == "anchors")
    merge_task.args["untrained_models"] = [
        asdict(train.get_model(task))
        for task in tasks
        if task.stage == "train"
        and (task.read_stamp(settings.output_directory) or {}).get("digest") != task.digest
    ]
