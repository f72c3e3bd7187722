"""The table of a sweep: a row for each combination of settings, with the training seeds pooled."""

from collections.abc import Iterable

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.config.sweep import SEED_KEY, STEP_KEY, format_value
from anchorcomp.evaluation.quality import Quality
from anchorcomp.evaluation.statistics import Estimate, compute_difference, pool_estimates, pool_values
from anchorcomp.report.conditions import Findings
from anchorcomp.report.labels import format_label
from anchorcomp.report.table import IMAGES, KID, MODEL, Cell, Column, Table

POOLED_INTERVALS = (
    "Values are means over the training seeds. Brackets: 95% bootstrap intervals that resample the training "
    "seeds and the images' seeds together."
)
TRAINING_SEEDS = Column("Training seeds")


def group_by_seed(settings: Settings, models: Iterable[ModelId]) -> dict[ModelId, list[ModelId]]:
    """Group `models` that differ only in `train.seed`, under their name without it."""
    groups: dict[ModelId, list[ModelId]] = {}
    for model in models:
        resolved = settings.resolved_variants.get(model.variant)
        groups.setdefault(ModelId(model.category, resolved.pooled_name) if resolved else model, []).append(
            model
        )
    return groups


def pool_scores(settings: Settings, findings: Findings) -> dict[ModelId, Estimate]:
    """Return the headline metric of each group of `group_by_seed`."""
    return {
        group: pool_estimates([findings.scores[model] for model in models])
        for group, models in group_by_seed(settings, findings.scores).items()
    }


def build_sweep_table(
    settings: Settings, findings: Findings, qualities: dict[ModelId, Quality], custom_metrics: tuple[str, ...]
) -> Table:
    """Return the table, which has no rows unless a setting is swept."""
    resolved = {model: settings.resolved_variants.get(model.variant) for model in findings.scores}
    swept_keys = dict.fromkeys(key for entry in resolved.values() if entry for key in entry.swept_values)
    keys = [key for key in swept_keys if key != SEED_KEY]
    scores = pool_scores(settings, findings)
    ranking = sorted(scores, key=lambda group: scores[group].value, reverse=not findings.is_error)
    rows: list[list[Cell]] = []
    for group, models in group_by_seed(settings, findings.scores).items() if swept_keys else ():
        entry, members = resolved[models[0]], [qualities[model] for model in models]
        best = next(other for other in ranking if other.category == group.category)
        values = [entry.get_value(key) if entry else None for key in keys]
        is_trained = entry is not None and entry.variant.is_trained
        rows.append([
            format_label(settings, ModelId(group.category, entry.declared_name if entry else group.variant)),
            *(
                format_value(value) if value is not None else "kept" * (is_trained and key == STEP_KEY)
                for key, value in zip(keys, values, strict=True)
            ),
            len(models) if is_trained else None,
            sum(member.count for member in members),
            scores[group],
            None if group == best else compute_difference(scores[group], scores[best]),
            pool_values([member.kid for member in members]),
            *(pool_values([member.custom[name] for member in members]) for name in custom_metrics),
        ])  # fmt: skip
    metric = Column(f"{findings.metric_name} {'↓' if findings.is_error else '↑'}")
    columns = [MODEL, *map(Column, keys), TRAINING_SEEDS, IMAGES, metric, Column("Minus the best"), KID]
    caption = f"{POOLED_INTERVALS} The difference from the category's best row is paired."
    return Table("sweep", "Swept settings", caption, [*columns, *map(Column, custom_metrics)], rows)
