"""Detection of variants that generated the same images, which indicates that an adapter was not applied."""

from dataclasses import dataclass

import pandas as pd

from anchorcomp.config.settings import ModelId
from anchorcomp.evaluation.suites import list_variant_pairs

_SAMPLE_COLUMNS = ["suite", "prompt", "seed", "target_y", "level"]
# The largest differences that rounding in another batch shape causes.
_TOLERANCES = {"contrast": 2e-4, "clipped": 2e-3, "horizon_y": 2e-3}


@dataclass(frozen=True)
class DuplicateVariantPair:
    first: ModelId
    second: ModelId
    common_count: int  # the number of samples that both models generated
    identical_count: int  # the number of those with identical pixels


def find_duplicate_variants(rows: pd.DataFrame) -> list[DuplicateVariantPair]:
    """Return the variant pairs in `rows` with an identical image, or with all scores within tolerance."""
    columns = [*_SAMPLE_COLUMNS, "pixels", *_TOLERANCES]  # a user's column could collide with a merge suffix
    groups = rows.groupby(["category", "variant"], sort=False)
    models = {ModelId(*names): group[columns] for names, group in groups}
    duplicates = []
    for first, second in list_variant_pairs(models):
        joined = models[first].merge(models[second], on=_SAMPLE_COLUMNS)
        identical_count = int((joined["pixels_x"] == joined["pixels_y"]).sum())
        within_tolerance = all(
            (joined[f"{column}_x"] - joined[f"{column}_y"]).abs().max() <= tolerance
            for column, tolerance in _TOLERANCES.items()
        )
        if identical_count or within_tolerance:
            duplicates.append(DuplicateVariantPair(first, second, len(joined), identical_count))
    return duplicates
