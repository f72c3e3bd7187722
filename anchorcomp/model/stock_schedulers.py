"""Lets the sampler run any diffusers scheduler, from the first step or from a later one."""

__lazy_modules__ = ["diffusers", "torch"]

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.families.base import Config, Grid, ModelFamily
from anchorcomp.utils.errors import UserError, require, require_choice

_CLASS_KEY = "_class_name"
_CLASS_NAME = re.compile(r"[A-Z]\w+Scheduler")
_DPM, _SDE, _KARRAS = (
    "DPMSolverMultistepScheduler",
    {"algorithm_type": "sde-dpmsolver++"},
    {"use_karras_sigmas": True},
)
SCHEDULERS: dict[str, tuple[str, Config]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {}),
    "dpm++": (_DPM, {}),
    "dpm++-karras": (_DPM, _KARRAS),
    "sde-dpm++": (_DPM, _SDE),
    "sde-dpm++-karras": (_DPM, _SDE | _KARRAS),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}


def parse_scheduler(name: str) -> dict[str, Any]:
    """Return the config for a key of `SCHEDULERS` or the name of a diffusers class."""
    if _CLASS_NAME.fullmatch(name):
        return {_CLASS_KEY: name}
    key = re.sub(r"[\s_]+", "-", name.strip().lower())
    require_choice("scheduler", key, SCHEDULERS)
    return {_CLASS_KEY: SCHEDULERS[key][0], **SCHEDULERS[key][1]}


def describe_scheduler(scheduler: Any) -> dict[str, Any]:
    """Return the JSON config from which `create_stock_scheduler` builds an equal scheduler."""
    accepted = inspect.signature(type(scheduler)).parameters
    config = json.loads(scheduler.to_json_string())
    return {key: value for key, value in config.items() if key == _CLASS_KEY or key in accepted}


def create_stock_scheduler(family: ModelFamily, config: Config, settings: SamplerSettings, grid: Grid) -> Any:
    """Return the scheduler of `config`, with its timesteps set. `family` supplies the missing options."""
    name = str(config.get(_CLASS_KEY))
    require(
        bool(_CLASS_NAME.fullmatch(name)) and hasattr(diffusers, name),
        f"scheduler={name} is not a diffusers scheduler. Choose from: {', '.join(SCHEDULERS)}.",
    )
    try:
        return family.create_stock_scheduler(getattr(diffusers, name), config, settings, grid)
    except (ImportError, NotImplementedError, TypeError, ValueError) as error:
        raise UserError(f"scheduler={name} cannot sample this base: {error}") from error


class SchedulerRun:
    """Runs `scheduler` after `skipped_step_count` steps, on latents in the scale of the denoiser's input.

    Euler's method and its relatives keep their samples in another scale.
    """

    def __init__(self, scheduler: Any, skipped_step_count: int = 0) -> None:
        self._scheduler, self._finished_count = scheduler, 0
        begin_index = skipped_step_count * scheduler.order
        self.timesteps = scheduler.timesteps[begin_index:]
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(begin_index)
        self.noise_scale = float(getattr(scheduler, "init_noise_sigma", 1)) * self._compute_input_scale()

    def step(
        self, prediction: torch.Tensor, timestep: torch.Tensor, latents: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor]:
        accepted: Mapping[str, Any] = inspect.signature(self._scheduler.step).parameters
        options = {name: value for name, value in options.items() if name in accepted}
        sample = self._scheduler.step(prediction, timestep, latents / self._compute_input_scale(), **options)[
            0
        ]
        self._finished_count += 1
        return (sample * self._compute_input_scale(),)

    def _compute_input_scale(self) -> float:
        if self._finished_count == len(self.timesteps) or not hasattr(self._scheduler, "scale_model_input"):
            return 1.0
        return float(self._scheduler.scale_model_input(torch.ones(1), self.timesteps[self._finished_count]))
