"""Evaluation protocols: the suites and measurements of a condition. Each module defines one `PROTOCOL`."""

from collections.abc import Collection
from importlib import import_module

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.protocols.base import EvaluationProtocol

__all__ = ["EvaluationProtocol", "create_protocol"]


def create_protocol(settings: Settings, photo_categories: Collection[str] = ()) -> EvaluationProtocol:
    """Return the protocol that the condition of `settings` names. Only suites need `photo_categories`."""
    module = import_module(f"{__name__}.{get_condition(settings.condition).protocol}")
    protocol: EvaluationProtocol = module.PROTOCOL(settings, photo_categories)
    return protocol
