"""Merges the scores of every finished, current model, and writes the report and the model cards."""

__lazy_modules__ = [
    "anchorcomp.evaluation.results",
    "anchorcomp.report.build",
    "anchorcomp.report.model_card",
]

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from anchorcomp.config import loader
from anchorcomp.config.schema import build_dataclass, prefix_errors
from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.config.sweep import is_derived_name
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.results import merge_scores
from anchorcomp.report.build import write_report
from anchorcomp.report.model_card import write_model_cards
from anchorcomp.stages import evaluate, generate, train
from anchorcomp.stages.extract import Extraction
from anchorcomp.stages.outputs import update_adapter_samplers
from anchorcomp.stages.task import Step, Task, TaskContext, find_damaged_outputs, get_settings_path
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import compute_digest, read_json

METHOD = 3  # increment when the report's content changes; stored reports then become stale


@dataclass(frozen=True)
class EarlierModels:
    """The models in `out=` that the current `category=` and `variant=` do not name."""

    finished: list[ModelId] = field(default_factory=list)  # scored with the current settings and photos
    steps: list[Step] = field(default_factory=list)  # their finished `evaluate` tasks
    stale: list[ModelId] = field(default_factory=list)


class _ModelSelection(Settings):
    """Settings whose models are listed explicitly, not as the product of `category` and `variant`."""

    _models: list[ModelId]

    @property
    def models(self) -> list[ModelId]:
        return getattr(self, "_models", None) or super().models  # `dataclasses.replace` drops the list


def find_earlier_models(settings: Settings, extraction: Extraction) -> EarlierModels:
    out, requested, resolved = settings.output_directory, set(settings.models), settings.resolved_variants
    names = {path.name for path in out.glob("pictures/*/")}
    candidates = [
        model
        for category in (MIXED, *extraction.present_categories)
        for variant, entry in resolved.items()
        if entry.is_model and (model := ModelId(category, variant)).name in names and model not in requested
    ]
    # The models of an earlier sweep, and those that the current sweep replaces.
    superseded = [
        model
        for name in sorted(names - {model.name for model in (*requested, *candidates)})
        if is_derived_name((model := ModelId(*name.partition("-")[::2])).variant)
        or (model.variant in resolved and not resolved[model.variant].is_model)
    ]
    trainable = [model for model in candidates if train.has_horizons(settings, extraction, model)]
    if not trainable:
        return EarlierModels(stale=candidates + superseded)
    selection = _add_models(settings, trainable)
    try:
        generation_steps = generate.plan_generation(
            selection, train.plan_training(selection, extraction), extraction
        )
    except UserError:  # such as prompts that no longer cover their category; it must not block this run
        return EarlierModels(stale=candidates + superseded)
    main_suite, steps = create_protocol(settings).main_suite, {}
    for images, scores in zip(
        generation_steps, evaluate.plan_evaluation(selection, extraction, generation_steps)[1:], strict=True
    ):
        model = ModelId(**images.tasks[0].args["model"])
        is_planned = (
            model in requested if model.variant in settings.variants else model.category in settings.category
        )
        if is_planned or not all(task.is_done(out) for step in images.needs for task in step.tasks):
            continue
        pairs = [
            (image.args["suite"]["name"], image, score)
            for image, score in zip(images.tasks, scores.tasks, strict=True)
        ]
        unfinished = {
            suite for suite, image, score in pairs if not (image.is_done(out) and score.is_done(out))
        }
        if main_suite not in unfinished:
            tasks = tuple(score for suite, _, score in pairs if suite not in unfinished)
            steps[model] = Step(scores.name, tasks, scores.needs)
    finished = [model for model in candidates if model in steps]
    categories = {model.category for model in finished}
    return EarlierModels(
        finished,
        [step for model, step in steps.items() if model.category in categories],
        [model for model in candidates if model not in steps] + superseded,
    )


def plan_report(
    settings: Settings,
    evaluation_steps: Sequence[Step],
    refinement_steps: Sequence[Step] = (),
    earlier: EarlierModels | None = None,
) -> list[Step]:
    """Return the report's step. It waits for `evaluation_steps` and `refinement_steps`, but not `earlier`."""
    earlier = earlier or EarlierModels()
    needs = (*evaluation_steps, *refinement_steps)
    tasks = [task for step in [*evaluation_steps, *earlier.steps] for task in step.tasks]
    image_tasks = [task for task in tasks if "shard" in task.args]
    timed_steps = {step.name: step for step in _iter_dependencies([*needs, *earlier.steps])}.values()
    args = {
        "digests": {task.shard: task.digest for task in tasks},
        "shards": [task.args["shard"] for task in image_tasks],
        "labels": {name: weights["label"] for name, weights in image_tasks[0].args["weights"].items()},
        "evaluator": image_tasks[0].args["evaluator"],
        "timed": [[task.stage, task.shard] for step in timed_steps for task in step.tasks],
        "earlier_models": [asdict(model) for model in earlier.finished],
        "stale_models": [model.name for model in earlier.stale],
    }
    digest = compute_digest(
        METHOD,
        args["digests"],
        [step.digest for step in refinement_steps],
        *filter(None, [settings.evaluate.labels]),
    )
    return [Step("report", (Task("report", "report", digest, args),), needs)]


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    return [settings.output_directory / "report" / name for name in ("index.html", "results.csv")]


def run_report(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    if earlier_models := task.args.get("earlier_models"):
        settings = _add_models(settings, [ModelId(**model) for model in earlier_models])
    for name in task.args.get("stale_models", []):
        context.progress.log(
            f"{name} is not reported: it is unfinished, or was made with other settings or photos."
        )
    protocol = create_protocol(settings)
    results = merge_scores(
        protocol, list(map(protocol.resolve_shard, task.args["shards"])), task.args["digests"]
    )
    seconds_by_stage: dict[str, float] = defaultdict(float)
    for stage, shard in task.args["timed"]:
        if stamp := Task(stage, shard, "").read_stamp(settings.output_directory):
            seconds_by_stage[stage] += stamp["seconds"]
    update_adapter_samplers(settings)  # training that was queued before a change stores the previous sampler
    outputs = write_report(
        protocol, results, task.args["labels"], seconds_by_stage, task.args.get("evaluator", "")
    )
    write_model_cards(settings)
    return outputs


def read_report_settings(directory: Path) -> Settings:
    """Return the settings that made the report in `directory`, which later commands may have changed."""
    stamp = Task("report", "report", "").read_stamp(directory)
    if stamp is None:
        raise UserError(f"{directory} has no finished report. Run `anchorcomp all out={directory}`.")
    results_path = directory / "report" / "results.csv"
    require(
        results_path not in find_damaged_outputs(directory, stamp),
        f"{results_path} is missing or was edited. Run `anchorcomp report` to write it again.",
    )
    path = get_settings_path(directory, stamp.get("settings", ""))
    if not path.exists():  # a 0.2 experiment that has not run since
        path = directory / loader.SETTINGS_FILE
    content = read_json(path, version=loader.VERSION)
    with prefix_errors(f"{path}: "):
        return build_dataclass(Settings, content)


def _add_models(settings: Settings, additional_models: Sequence[ModelId]) -> Settings:
    """Return `settings` with `additional_models` after the models that it names."""
    models = [*settings.models, *additional_models]
    values = {definition.name: getattr(settings, definition.name) for definition in fields(settings)}
    values["category"] = list(dict.fromkeys(model.category for model in models))
    declared_names = (settings.resolved_variants[model.variant].declared_name for model in models)
    values["variant"] = list(dict.fromkeys([*settings.variant, *declared_names]))
    selection = _ModelSelection(**values)
    object.__setattr__(selection, "_models", models)
    return selection


def _iter_dependencies(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield `steps` and all that they need, each after its dependencies."""
    for step in steps:
        yield from _iter_dependencies(step.needs)
        yield step
