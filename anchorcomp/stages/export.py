"""Writes the adapter of each model that shares another's training run: a sampler sweep, or evaluate.steps."""

__lazy_modules__ = ["anchorcomp.report.model_card"]

from dataclasses import asdict
from pathlib import Path

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.config.sweep import STEP_KEY
from anchorcomp.report.model_card import write_model_card
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.training.export import EXPORTED_FILES, export_adapter
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import compute_digest


def plan_export(settings: Settings, model: ModelId, training_step: Step) -> Step:
    resolved = settings.resolved_variants[model.variant]
    train, step = resolved.train, resolved.swept_values.get(STEP_KEY)
    if step is not None:
        require(
            step == train.steps
            or (step < train.steps and (step % train.validate_every == 0 or train.resume)),
            f"evaluate.steps={step} is not a validated step of {resolved.weights_name}. Give multiples of "
            f"train.validate_every={train.validate_every} up to train.steps={train.steps}.",
        )
    task = Task("export", model.name, compute_digest(training_step.digest, step), asdict(model))
    return Step(f"export {model.name}", (task,), (training_step,))


def list_outputs(settings: Settings, task: Task) -> list[Path]:
    return [settings.get_adapter_directory(ModelId(**task.args)) / name for name in EXPORTED_FILES]


def run_export(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    model = ModelId(**task.args)
    resolved, directory = settings.resolved_variants[model.variant], settings.get_adapter_directory(model)
    export_adapter(
        settings.get_adapter_directory(settings.get_trained_model(model)),
        directory,
        step=resolved.swept_values.get(STEP_KEY),
        sampler=resolved.variant.sampler,
    )
    write_model_card(directory)
    return list_outputs(settings, task)
