"""Our side: the stages' own code with the default settings. Each function returns work done a second."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from diffusers import ControlNetModel

from anchorcomp.composition.types import Composition, Layout
from anchorcomp.conditions import get_condition
from anchorcomp.config.loader import load_settings
from anchorcomp.config.settings import Settings
from anchorcomp.model.base import Base
from anchorcomp.model.compilation import compile_denoiser
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages import plan
from anchorcomp.stages.task import TaskContext
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from benchmarks.speed.workload import (
    DEVICE,
    DTYPE,
    IS_GPU,
    PROMPT,
    TRAIN_BATCH_SIZE,
    ProgressTimer,
    Workload,
    measure_interleaved,
    measure_seconds,
)

PHOTO_COUNT = 3
REGION_COUNT = 30


def encode_photos(workload: Workload) -> float:
    """Photos of the paper's shape, each with both its views."""
    return 1 / _measure_stage(workload, "encode")


def train_adapter(workload: Workload) -> float:
    return TRAIN_BATCH_SIZE / _measure_stage(workload, "train")


def generate_images(workload: Workload, compile_mode: str = "none") -> float:
    sampler, count = _load_sampler(workload), workload.sample_batch_size
    compile_denoiser(sampler.model.denoiser, compile_mode)
    width, height = workload.sample_size
    compositions = [sampler.create_composition(0.333)] * count

    def generate() -> None:
        sampler.generate_images([PROMPT] * count, range(count), compositions, width=width, height=height)

    if IS_GPU or compile_mode != "none":
        generate()
    return count / measure_seconds(generate)


@torch.no_grad()
def measure_control_costs(workload: Workload) -> dict[str, float]:
    """A UNet pass with our horizon adapter, our layout adapter and a ControlNet, over a plain one."""
    sampler = _load_sampler(workload)
    text = sampler.base.encode_prompt([PROMPT] * 2)
    tokens, plain = text.tokens.to(DTYPE), sampler.base.load_denoiser(DTYPE)
    controlnet = ControlNetModel.from_unet(plain).to(DEVICE, DTYPE).eval()
    width, height = workload.sample_size
    latents = torch.randn(2, 4, height // 8, width // 8, device=DEVICE, dtype=DTYPE)
    hint = torch.rand(2, 3, height, width, device=DEVICE, dtype=DTYPE)

    def prepare_pass(model: AdaptedDenoiser, composition: Composition) -> Callable[[], object]:
        inputs = model.adapter.encode_batch([composition] * 2, text.compute_mean_tokens(), [0, 1])
        model.set_control(inputs, torch.ones(2, dtype=torch.bool, device=DEVICE), (height // 8, width // 8))
        return partial(model.predict, latents, torch.full([2], 500, device=DEVICE), text)

    def run_controlnet() -> None:
        down, mid = controlnet(latents, 500, tokens, hint, return_dict=False)
        plain(latents, 500, tokens, down_block_additional_residuals=down, mid_block_additional_residual=mid)

    grid = np.arange(1, REGION_COUNT + 1, dtype=np.uint8).reshape(5, -1)
    layout = Layout(grid, tuple(f"class {number}" for number in range(REGION_COUNT)))
    passes = (
        lambda: plain(latents, 500, tokens),
        prepare_pass(sampler.model, sampler.create_composition(0.333)),
        prepare_pass(
            _create_layout_model(workload, sampler.base, layout.classes), Composition(layout=layout)
        ),
        run_controlnet,
    )
    plain_seconds, *others = measure_interleaved([*passes], 2 * workload.repeat_count + 1)
    names = ("horizon", "layout", "controlnet")
    return {name: duration / plain_seconds for name, duration in zip(names, others, strict=True)}


def _create_layout_model(workload: Workload, base: Base, classes: Sequence[str]) -> AdaptedDenoiser:
    """Untrained, which costs the same."""
    settings = load_settings(["condition=layout", f"out={workload.scratch_directory / 'layout'}"])
    condition = get_condition("layout", settings.variants["placed"].adapter, classes)
    denoiser = base.load_denoiser(DTYPE)
    adapter = Adapter(condition, AdapterShapes.from_denoiser(base.family, denoiser, condition.settings))
    return AdaptedDenoiser(base.family, denoiser, adapter, DEVICE).eval()


def _load_settings(workload: Workload) -> Settings:
    width, height = workload.train_size
    arguments = f"""
        scenes.count={PHOTO_COUNT} scenes.width=1949 scenes.height=1024 train.width={width}
        train.height={height} train.steps={workload.repeat_count + 1} train.batch={TRAIN_BATCH_SIZE}
        generate.prompts=scenes generate.width=64 generate.height=64 generate.targets=0.5
        generate.validation_seeds=1
    """
    return load_settings(
        [f"base={workload.base}", f"out={workload.scratch_directory / 'experiment'}", *arguments.split()]
    )


def _measure_stage(workload: Workload, stage: str) -> float:
    """Does the stages up to `stage`, and returns the time between two of its reports of progress."""
    settings = _load_settings(workload)
    for step in plan.plan_experiment(settings, "train"):
        for task in (task for task in step.tasks if not task.is_done(settings.output_directory)):
            timer = ProgressTimer()
            task.write_stamp(
                settings.output_directory, plan.run_stage(settings, task, TaskContext(1, timer)), 0
            )
            if task.stage == stage:
                return timer.compute_median_interval()
    raise ValueError(f"The stage {stage} has no unfinished task")


@torch.enable_grad()
def find_adapter(workload: Workload) -> Path:
    """Return the directory of the default adapter, after training it if `train_adapter` has not."""
    settings = _load_settings(workload)
    directory = settings.get_adapter_directory(settings.models[0])
    if not directory.exists():
        train_adapter(workload)
    return directory


def _load_sampler(workload: Workload) -> Sampler:
    return Sampler.load(str(workload.base), find_adapter(workload))
