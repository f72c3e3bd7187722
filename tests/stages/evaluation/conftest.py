"""An experiment whose samplers are fakes that render exact horizons, so scores are predictable."""

import zlib
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from anchorcomp.composition.tilt import compute_tilt_offsets
from anchorcomp.composition.types import SKYLINE_COLUMNS, Anchor, Composition
from anchorcomp.config.loader import load_settings
from anchorcomp.data.anchor_table import Photo, write_photos
from anchorcomp.detectors.registry import compute_detector_digest
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages import evaluate, generate, report
from anchorcomp.stages.outputs import create_ledger
from anchorcomp.stages.plan import run_stage
from anchorcomp.stages.task import Step, Task, TaskContext
from anchorcomp.utils.io import write_json, write_text
from anchorcomp.utils.progress import Progress

ARGUMENTS = """
    preset=demo scenes.count=0 variant=placed generate.width=128 generate.height=64 generate.seeds=4
    generate.targets=0.25,0.5,0.75 generate.batch=2 generate.shard_size=6 evaluate.noise_pictures=2
    generate.shape_seeds=0
"""
GROUND_COLOURS = {
    "mountain": (90, 85, 80),
    "desert": (190, 140, 80),
    "ocean": (20, 60, 90),
    "forest": (30, 80, 30),
}
STAGES = ("generate", "evaluate", "report")


def render_image(prompt, seed, horizon, width=128, height=64):
    rng = np.random.default_rng(seed)
    rows = (np.arange(height)[:, None, None] + 0.5) / height
    sky = np.array([110, 160, 230]) + rng.uniform(-15, 15) + 50 * rows * np.array([1, 1, 0.2])
    ground = GROUND_COLOURS.get(prompt.split(" ")[0], (70, 90, 40)) + rng.normal(0, 14, (height, width, 1))
    return np.where(rows < horizon, sky, ground).clip(0, 255).astype(np.uint8)


@dataclass
class FakeSampler:
    """`placed` follows its target, `concat` duplicates `baseline`, and other horizons are near 0.3.

    In a sweep, `placed` with train.seed=1 is 0.1 too low.
    """

    variant: str
    batches: list

    def create_composition(self, horizon_y):
        return Composition(Anchor(horizon_y, 0.9, 0.3, 0.15))

    def generate_images(self, prompts, seeds, compositions, *, width, height, settings):
        anchors = [composition.anchor for composition in compositions]
        self.batches.append(list(zip(seeds, anchors, strict=True)))
        seed_offset = zlib.crc32(self.variant.replace("concat", "baseline").encode())
        declared_name, _, swept_values = self.variant.partition("+")
        offset = 0.1 * ("seed=1" in swept_values)
        horizons = [
            anchor.horizon_y + offset
            if declared_name == "placed"
            else 0.27 + 0.02 * ((seed + seed_offset) % 4)
            for seed, anchor in zip(seeds, anchors, strict=True)
        ]
        if (
            declared_name == "placed"
        ):  # the line follows a tilt and a skyline, and the ground's grain does not
            horizons = [
                (
                    horizon
                    if entry.outline is None
                    else np.repeat(entry.outline, width // len(entry.outline))[:, None]
                )
                + compute_tilt_offsets(entry.tilt, width / height, width)[:, None]
                for horizon, entry in zip(horizons, compositions, strict=True)
            ]
        requested = zip(prompts, seeds, horizons, strict=True)
        return np.stack(
            [
                render_image(prompt, seed + seed_offset, horizon, width, height)
                for prompt, seed, horizon in requested
            ]
        )


@dataclass
class Experiment:
    out: object
    arguments: tuple
    weights: str = "first"
    batches: list = field(default_factory=list)  # of (seed, anchor), as the samplers received them

    @property
    def settings(self):
        return _load_cached_settings(
            *ARGUMENTS.split(), f"out={self.out}", f"data={self.out}/photos", *self.arguments
        )

    def plan(self):
        models = self.settings.models
        training = SimpleNamespace(
            base_digest=self.weights,
            base_steps=(),
            prerequisites=dict.fromkeys(models, ()),
            digests=dict.fromkeys(models, self.weights),
        )
        extraction = SimpleNamespace(
            steps=[Step("anchors", (Task("anchors", "anchors", ""),))], digest="photos", present_categories=()
        )
        extraction.get_detector_digest = compute_detector_digest
        images = generate.plan_generation(self.settings, training, extraction)
        scores = evaluate.plan_evaluation(self.settings, extraction, images)
        return images + scores + report.plan_report(self.settings, scores)

    def tasks(self, stage):
        return [task for step in self.plan() for task in step.tasks if task.stage == stage]

    def run(self, *stages):
        """Run the unfinished tasks of `stages`, as the job runner does."""
        create_ledger(self.out)
        self._write_inputs()
        for stage in stages or STAGES:
            for task in self.tasks(stage):
                if not task.is_done(self.out):
                    task.write_stamp(self.out, self.run_task(task), 1.0, self.settings)
        return self

    def run_task(self, task):
        def load_sampler(base, adapter):
            return FakeSampler(adapter.name.rpartition("-")[2] if adapter else "baseline", self.batches)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sampler, "load", load_sampler)
            patch.setattr(generate, "Base", lambda *_, **__: None)
            return run_stage(self.settings, task, TaskContext(1, Progress(task.shard)))

    def table(self, name):
        return pd.read_csv(self.out / "report/tables" / f"{name}.csv", index_col=0, keep_default_na=False)

    def _write_inputs(self):
        """Write the outputs of extraction and training."""
        (self.out / "photos").mkdir(parents=True, exist_ok=True)
        photos = []
        for number, category in enumerate([*GROUND_COLOURS] * 3):
            Image.fromarray(render_image(category, number, 0.5, 96, 96)).save(
                self.out / "photos" / f"{number}.png"
            )
            labels = (category, category, "val" if number < 4 else "train")
            anchor, skyline = Anchor(0.5, 1, 0.3, 0.1), np.full(SKYLINE_COLUMNS, 0.5)
            photos.append(Photo(f"{number}.png", f"{number:02d}", 96, 96, *labels, anchor, skyline))
        write_photos(self.out, photos)
        for model in self.settings.models:
            directory = self.settings.get_adapter_directory(model)
            card = {"base": "some/base", "base_digest": "", "variant": self.settings.variants[model.variant]}
            card |= {"width": 96, "height": 48, "photos": 8, "steps": 30, "keep": "best", "step": 20}
            write_json(directory / "adapter.json", card, version=1)
            write_text(
                directory / "validation.csv",
                "seed,step,target_y,horizon_y,horizon_conf\n1,10,0.333,0.5,0\n2,10,0.333,0.5,0\n"
                "1,20,0.333,0.3,1\n2,20,0.333,0.5,0\n1,30,0.333,0.2,1\n2,30,0.333,0.4,1\n",
            )


@cache
def _load_cached_settings(*arguments):
    return load_settings(arguments)


@pytest.fixture(scope="session")
def experiment(tmp_path_factory):
    """Creates an experiment in a new directory from `key=value` arguments."""
    return lambda *arguments: Experiment(tmp_path_factory.mktemp("experiment"), arguments)
