"""Merges the steps of a sweep's models, so that each stage submits them as one job array."""

from collections.abc import Sequence

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.stages.task import Step


def merge_sweep_steps(settings: Settings, steps: Sequence[Step]) -> list[Step]:
    """Return `steps` with one step a stage for all models of swept variants, named after the first."""
    resolved = settings.resolved_variants
    swept_names = {entry.declared_name for entry in resolved.values() if entry.swept_values}
    models = [model for model in settings.models if resolved[model.variant].declared_name in swept_names]
    if not models:
        return list(steps)
    model_names = {member.name for model in models for member in (model, settings.get_trained_model(model))}
    declared = {ModelId(model.category, resolved[model.variant].declared_name) for model in models}
    subject = declared.pop().name if len(declared) == 1 else "sweep"

    def get_merged_name(step: Step) -> str:
        return f"{step.stage} {subject}" if step.name.partition(" ")[2] in model_names else step.name

    groups: dict[str, list[Step]] = {}
    for step in steps:
        groups.setdefault(get_merged_name(step), []).append(step)
    merged: dict[str, Step] = {}
    for name, group in groups.items():
        need_names = dict.fromkeys(get_merged_name(need) for step in group for need in step.needs)
        tasks = tuple(task for step in group for task in step.tasks)
        merged[name] = Step(name, tasks, tuple(merged[need] for need in need_names), group[0].gpu)
    return list(merged.values())
