"""The parts of the benchmark. Each measures its contestants and yields their rows of ratios.csv."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.speed import commands, lora, ours, overhead, peers, refiner
from benchmarks.speed.architectures import Architecture, describe_klein, describe_sd15
from benchmarks.speed.pipelines import CONTROLNET, STOCK
from benchmarks.speed.quality.comparison import compare_at_equal_quality
from benchmarks.speed.random_base import write_random_base
from benchmarks.speed.results import Measurement, Ratio, ResultStore
from benchmarks.speed.workload import IS_GPU, Workload, run_in_new_process

PASS_COST, IMAGE_COST = 0.01, 0.03  # the targets


@dataclass(frozen=True)
class Benchmark:
    config_directory: Path
    experiment_directory: Path | None
    budgets: Sequence[float]  # seconds of training
    tuning_budget: float
    workload: Workload
    store: ResultStore

    @cached_property
    def architectures(self) -> dict[str, Architecture]:
        sd15 = describe_sd15(self.config_directory, self.workload.train_size, self.workload.sample_size)
        return {"sd15": sd15, "klein": describe_klein(is_reduced=not IS_GPU)}

    def run_measurement(
        self, name: str, function: Callable[..., float | Measurement], *args: Any, needs_base: bool = False
    ) -> Measurement:
        """Return the stored measurement `name`, or the result and peak memory of `function` in a process."""
        workload = self.workload

        def measure_in_process() -> Measurement:
            if needs_base and not workload.base.exists():
                run_in_new_process(write_random_base, self.config_directory, workload.base)
            result, peak_gb = run_in_new_process(function, *args)
            return {**(result if isinstance(result, dict) else {"per_second": result}), "peak_gb": peak_gb}

        sizes = (workload.train_size, workload.sample_size, workload.repeat_count)
        inputs = (str(self.config_directory), *sizes, workload.compile_mode)
        return self.store.get_or_measure(name, inputs, measure_in_process)

    def measure_on_base(self, name: str, function: Callable[..., Any], *args: Any) -> Measurement:
        """As `measure`, for a `function` of the workload, whose random base is written when first needed."""
        return self.run_measurement(name, function, self.workload, *args, needs_base=True)


def compare_with_lora(benchmark: Benchmark) -> Iterator[Ratio]:
    workload = benchmark.workload
    for name, architecture in benchmark.architectures.items():
        values = benchmark.run_measurement(
            f"lora/{name}", lora.compare_training, architecture, workload.repeat_count, workload.compile_mode
        )
        work = f"train {architecture.title}"
        yield Ratio(work, "tuned peft LoRA", values["ratio"], 2 if IS_GPU else 1.6)
        for side, label in (("our", "our"), ("peer", "LoRA's")):
            achieved = values[f"{side}_tflop"] * values[f"{side}_images_per_second"]
            ratio = achieved / values["matrix_tflop_per_second"]
            yield Ratio(f"{work}, {label} operations a second", "matrix product", ratio)


def compare_overhead(benchmark: Benchmark) -> Iterator[Ratio]:
    for name, architecture in benchmark.architectures.items():
        values = benchmark.run_measurement(f"overhead/{name}", overhead.measure_overhead, architecture)
        title = architecture.title
        yield Ratio(f"pass, {title}", "no control", 1 / (1 + values["pass_cost"]), 1 / (1 + PASS_COST))
        if not architecture.family.uses_cfg:
            work = f"{overhead.STEP_COUNT}-step distilled image, {title}"
            yield Ratio(work, "no control", 1 / (1 + values["image_cost"]), 1 / (1 + IMAGE_COST), "lower")


def compare_with_authors(benchmark: Benchmark) -> Iterator[Ratio]:
    benchmark.measure_on_base("race/encode", ours.encode_photos)
    for work, functions, target in (
        ("train", (ours.train_adapter, peers.train_authors), 10),
        ("generate", (ours.generate_images, peers.generate_authors), 8),
    ):
        our_rate, peer_rate = (
            benchmark.measure_on_base(f"race/{function.__name__}", function)["per_second"]
            for function in functions
        )
        yield Ratio(work, "authors' recipe", our_rate / peer_rate, target if IS_GPU else None)


def compare_quality(benchmark: Benchmark) -> Iterator[Ratio]:
    assert benchmark.experiment_directory
    yield from compare_at_equal_quality(
        benchmark.experiment_directory, benchmark.store, benchmark.budgets, benchmark.tuning_budget
    )


def compare_pipelines(benchmark: Benchmark) -> Iterator[Ratio]:
    """Random weights have no quality, so each peer gets our steps and guidance."""
    sampler = benchmark.architectures["sd15"].settings.variants["placed"].sampler
    values = benchmark.measure_on_base(
        "pipelines/ours", ours.generate_images, benchmark.workload.compile_mode
    )
    for method in (CONTROLNET, STOCK):
        peer_values = benchmark.measure_on_base(f"pipelines/{method}", peers.generate_tuned, method, sampler)
        ratio = values["per_second"] / peer_values["per_second"]
        yield Ratio("generate SD 1.5 at equal steps", f"tuned {method} pipeline", ratio)


def compare_control_cost(benchmark: Benchmark) -> Iterator[Ratio]:
    costs = benchmark.measure_on_base("control/passes", ours.measure_control_costs)
    yield Ratio("UNet pass, horizon", CONTROLNET, costs["controlnet"] / costs["horizon"])
    yield Ratio("UNet pass, layout", "no control", 1 / costs["layout"], 1 / 1.1)


def compare_commands(benchmark: Benchmark) -> Iterator[Ratio]:
    values = benchmark.measure_on_base("draw/one-prompt", _measure_draw, 1, benchmark.workload.repeat_count)
    yield Ratio("--help", f"{commands.HELP_SECONDS} s", commands.HELP_SECONDS / values["help_seconds"], 1)
    yield Ratio("draw", "plain diffusers", 1 / values["cost"], 1 / commands.DRAW_COST)


def compare_prompt_file(benchmark: Benchmark) -> Iterator[Ratio]:
    count = commands.PROMPT_COUNT
    cost = benchmark.measure_on_base("draw/prompt-file", _measure_draw, count, 1)["cost"]
    peer = "plain diffusers, the same batches"
    yield Ratio(f"draw, {count} prompts", peer, 1 / cost, 1 / commands.PROMPTS_COST)


def compare_upscaling(benchmark: Benchmark) -> Iterator[Ratio]:
    _, our_rate, peer_rate = (
        benchmark.measure_on_base(f"refine/{function.__name__}", function)["per_second"]
        for function in (refiner.train, refiner.upscale, refiner.image_to_image)
    )
    yield Ratio("upscale 2x", "diffusers' image-to-image", our_rate / peer_rate, 2)


PARTS = {
    "overhead": compare_overhead,
    "lora": compare_with_lora,
    "race": compare_with_authors,
    "quality": compare_quality,
    "pipelines": compare_pipelines,
    "control": compare_control_cost,
    "draw": compare_commands,
    "prompts": compare_prompt_file,
    "refine": compare_upscaling,
}


def _measure_draw(workload: Workload, prompt_count: int, repeat_count: int) -> Measurement:
    adapter = ours.find_adapter(workload)
    cost = commands.measure_draw_cost(adapter, workload.sample_size, repeat_count, prompt_count)
    return {"cost": cost, "help_seconds": commands.measure_help_seconds(repeat_count)}
