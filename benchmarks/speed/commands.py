"""Whole commands, each in a new process: `--help`, and `draw` against the same pipeline in plain diffusers.

python -m benchmarks.speed.commands ADAPTER
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from anchorcomp.compose.resolution import find_base
from anchorcomp.model.checkpoint import Checkpoint
from anchorcomp.steering.serialization import read_adapter_config
from benchmarks.speed.workload import DEVICE, DTYPE, PROMPT, measure_interleaved, measure_seconds

HELP_SECONDS, DRAW_COST, PROMPTS_COST = 0.3, 1.1, 1.05  # the targets
PROMPT_COUNT, BATCH_SIZE = 100, 4  # of the comparison for `draw --prompts`
ANCHORCOMP = (sys.executable, "-m", "anchorcomp")
PLAIN = """
import itertools, diffusers, torch
pipe = diffusers.DiffusionPipeline.from_pretrained({base!r}, dtype={dtype}).to({device!r})
pipe.scheduler = diffusers.{scheduler}.from_pretrained({directory!r})
for batch in itertools.batched(enumerate({prompts!r}, 1), {batch_size}):
    generators = [torch.Generator().manual_seed(seed) for seed, _ in batch]
    images = pipe(prompt=[prompt for _, prompt in batch], generator=generators, **{options!r}).images
    for (seed, _), image in zip(batch, images):
        image.save({directory!r} + f"/plain-{{seed}}.png")
"""


def measure_help_seconds(repeat_count: int = 5) -> float:
    """Of the slower of `anchorcomp --help` and `anchorcomp draw --help`."""
    return max(
        measure_seconds(partial(_run_command, *ANCHORCOMP, *arguments, "--help"), repeat_count)
        for arguments in ([], ["draw"])
    )


def measure_draw_cost(
    adapter: Path, size: tuple[int, int] | None = None, repeat_count: int = 3, prompt_count: int = 1
) -> float:
    """The time of `draw` over that of the stock pipeline with the same sampling settings, size and batches.

    More than one prompt goes through `--prompts`. They all differ, so no cached embedding helps.
    """
    config = read_adapter_config(adapter)
    base, sampler = (
        Checkpoint.find(find_base(adapter, config.base, config.base_digest)),
        config.variant.sampler,
    )
    width, height = size or (config.width, config.height)
    prompts = [f"{PROMPT} {index}" for index in range(prompt_count)]
    with tempfile.TemporaryDirectory() as directory:
        scheduler = base.family.create_scheduler(sampler, (1, 1))
        scheduler.save_pretrained(directory)
        guidance = base.family.get_guidance_arguments(sampler.text_guidance)
        script = PLAIN.format(
            base=str(base.directory),
            dtype=DTYPE,
            device=DEVICE.type,
            scheduler=type(scheduler).__name__,
            directory=directory,
            prompts=prompts,
            batch_size=BATCH_SIZE,
            options={"width": width, "height": height, "num_inference_steps": sampler.steps, **guidance},
        )
        prompt_path = Path(directory, "prompts.txt")
        prompt_path.write_text("\n".join(prompts))
        inputs = (
            prompts if prompt_count == 1 else ["--prompts", str(prompt_path), f"--batch-size={BATCH_SIZE}"]
        )
        options = f"--horizon 0.333 --seed 1 --width {width} --height {height} --overwrite".split()
        commands = (
            (
                *ANCHORCOMP,
                "draw",
                *inputs,
                "--adapter",
                str(adapter),
                "--out",
                f"{directory}/image.png",
                *options,
            ),
            (sys.executable, "-c", script),
        )
        ours, plain = measure_interleaved([partial(_run_command, *entry) for entry in commands], repeat_count)
    return ours / plain


def _run_command(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    print(f"--help takes {measure_help_seconds():.2f} s (target {HELP_SECONDS} s)")
    for count, target in ((1, DRAW_COST), (PROMPT_COUNT, PROMPTS_COST)):
        cost = measure_draw_cost(Path(sys.argv[1]).resolve(), prompt_count=count)
        print(f"draw takes {cost - 1:+.1%} for {count} prompt(s) (target {target - 1:+.0%})")
