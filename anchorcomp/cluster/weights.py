"""Downloads model weights before jobs are queued, because compute nodes are often offline."""

__lazy_modules__ = ["anchorcomp.data.zero_shot", "anchorcomp.detectors.subject"]

import sys
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.data.zero_shot import fetch_weights as fetch_zero_shot_weights
from anchorcomp.detectors.subject import fetch_subject_detector
from anchorcomp.evaluation.weights import check_weights, fetch_weights
from anchorcomp.model.checkpoint import fetch_base
from anchorcomp.stages import extract
from anchorcomp.stages.annotate import uses_detector
from anchorcomp.stages.external_adapters import list_external_adapters
from anchorcomp.utils.errors import UserError, require

BASE_MODEL_STAGES = {"encode", "train", "generate", "refine_train", "refine_upscale"}


def fetch_required_weights(settings: Settings, stages: Set[str]) -> None:
    """Download the missing weights without which any of `stages` would fail."""
    if settings.base != SMALL and stages & BASE_MODEL_STAGES:
        fetch_base(settings.base)
    if "generate" in stages:
        _fetch_external_bases(settings)
    if "annotate" in stages and uses_detector(settings):
        fetch_subject_detector(settings.subject.detector)
    evaluator_stages = {"evaluate", "refine_score"}
    if get_condition(settings.condition).needs_annotations:  # its validation and baselines load weights too
        evaluator_stages |= {"segmenter", "train", "generate"}
    if stages & evaluator_stages and check_weights(disable_optional_metrics(settings)):
        fetch_weights(disable_optional_metrics(settings))


def fetch_all_weights(settings: Settings) -> None:
    """Download every weight that `settings` can use, then raise one UserError for all that failed."""
    errors = []
    for fetch in (
        lambda: settings.base == SMALL or fetch_base(settings.base),
        lambda: _fetch_external_bases(settings),
        lambda: fetch_weights(settings),
    ):
        try:
            fetch()
        except UserError as error:
            errors.append(str(error))
    with suppress(UserError):  # the photos may not exist yet
        if extract.plan_extraction(settings).ambiguous:
            try:
                fetch_zero_shot_weights(settings.extract)
            except (OSError, UserError) as error:
                print(
                    f"Could not download {settings.extract.clip_weights} ({type(error).__name__}), so photos "
                    "whose directory and caption name no category will train only the mixed model."
                )
    require(not errors, "\n".join(errors))


def _fetch_external_bases(settings: Settings) -> None:
    for adapter in list_external_adapters(settings).values():
        fetch_base(adapter.base_source)


def list_missing_weights(settings: Settings) -> tuple[list[str], list[str]]:
    """Return messages for the missing evaluation weights: the required ones and the optional ones."""
    required = check_weights(disable_optional_metrics(settings))
    optional = [message for message in check_weights(settings) if message not in required]
    return required, [f"{message} Until then its column is n/a." for message in optional]


def warn_about_missing_weights(settings: Settings) -> None:
    """Name the report columns that will be empty, before training time is spent."""
    _, optional = list_missing_weights(settings)
    for message in optional:
        print(message, file=sys.stderr)


def disable_optional_metrics(settings: Settings) -> Settings:
    """Return `settings` without the papers' tables, whose metrics are "n/a" if their weights are missing."""
    generate = replace(settings.generate, table3_seeds=0, table4_seeds=0)
    return replace(settings, generate=generate, evaluate=replace(settings.evaluate, mask_paper=False))
