"""The time that the default adapter adds to a denoiser pass and to a whole image.

A difference of 1% between two runs is below timing noise, so one run is timed and split into its parts.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.injection import ResidualInterceptor
from benchmarks.speed.architectures import Architecture
from benchmarks.speed.peers import COMPOSITION
from benchmarks.speed.results import Measurement
from benchmarks.speed.workload import DEVICE, IS_GPU, PROMPT, measure_seconds, read_clock

STEP_COUNT = 4


def measure_overhead(architecture: Architecture) -> Measurement:
    """Return our costs as fractions of the bare denoiser's time.

    `image_cost` is an upper bound: everything in the sampler but the bare denoiser counts as ours, and the
    text encoder and the VAE, which a plain pipeline needs too, are left out.
    """
    model = architecture.create_model(architecture.create_denoiser(DEVICE)).eval()
    variant, prompts = (
        architecture.settings.variants["placed"],
        architecture.create_prompts(model.denoiser, 2, DEVICE),
    )
    base: Any = SimpleNamespace(
        family=architecture.family,
        device=DEVICE,
        compute_grid=lambda width, height: (height, width),
        encode_prompt=lambda _: prompts,
    )
    sampler, (rows, columns) = Sampler(base, model, variant), architecture.sample_grid
    seconds = {"denoiser": 0.0, "residual": 0.0}

    def accumulate_seconds(key: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*args: Any, **kwargs: Any) -> Any:
            start = read_clock()
            result = function(*args, **kwargs)
            seconds[key] += read_clock() - start
            return result

        return call_function

    def generate_latents(step_count: int, **size: Any) -> None:
        settings = replace(variant.sampler, steps=step_count)
        sampler.generate_latents([PROMPT], [0], [COMPOSITION], settings=settings, **size)

    generate_latents(1, width=columns if IS_GPU else 1, height=rows if IS_GPU else 1)
    with (
        patch.object(model.denoiser, "forward", accumulate_seconds("denoiser", model.denoiser.forward)),
        patch.object(
            ResidualInterceptor,
            "add_residual",
            accumulate_seconds("residual", ResidualInterceptor.add_residual),
        ),
    ):
        total_seconds = measure_seconds(lambda: generate_latents(STEP_COUNT, width=columns, height=rows))
    assert seconds["residual"], "The default adapter has no residual branch to time"
    bare_seconds = seconds["denoiser"] - seconds["residual"]
    return {
        "pass_cost": seconds["residual"] / bare_seconds,
        "image_cost": total_seconds / bare_seconds - 1,
        "image_seconds": total_seconds,
    }
