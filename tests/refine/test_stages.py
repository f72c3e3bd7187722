import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from anchorcomp.config.loader import load_settings
from anchorcomp.data.anchor_table import read_photos
from anchorcomp.data.images import read_image
from anchorcomp.evaluation.refiner import get_set_directory, get_set_scores_path, halve_image, list_set_files
from anchorcomp.evaluation.scores import Scores, write_scores
from anchorcomp.evaluation.statistics import Missing
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.refine.model import read_refiner
from anchorcomp.report.refinement import build_refinement_items
from anchorcomp.stages.plan import plan_experiment
from anchorcomp.training.refiner import TileDataset
from anchorcomp.utils.errors import UserError


@pytest.fixture
def output_copy(refined, tmp_path):
    return shutil.copytree(refined.output_directory, tmp_path / "out")


def list_pending_steps(settings, *arguments):
    steps = plan_experiment(load_settings([f"out={settings.out}", *arguments]))
    return {
        step.name for step in steps if not all(task.is_done(settings.output_directory) for task in step.tasks)
    }


def read_weights(out, name="refiner"):
    return read_refiner(out / "adapters" / name)[1]


def read_set_images(settings, name):
    return [read_image(path) for path in list_set_files(get_set_directory(settings.output_directory, name))]


def test_setting_invalidates_only_the_steps_that_depend_on_it(refined):
    downstream = {"evaluate refinement", "report"}
    refiner_steps = {
        f"{verb} {name}" for verb in ("train", "upscale") for name in refined.refine.ablations_by_refiner
    }
    assert list_pending_steps(refined) == set()
    assert (
        list_pending_steps(refined, "refine.steps=0")
        == list_pending_steps(refined, "refine.ablations=mse")
        == {"report"}
    )
    assert list_pending_steps(refined, "refine.texture=1") == refiner_steps | downstream
    assert list_pending_steps(refined, "refine.strengths=0.5") == {"upscale baselines", *downstream}
    assert not list_pending_steps(refined, "refine.pictures=2") & {"train refiner", "generate mixed-placed"}
    assert "evaluate refinement" in [need.name for need in plan_experiment(refined)[-1].needs]


def test_disabled_refiner_adds_no_step_and_enabled_refiner_needs_no_adapter(refined):
    off = load_settings([f"out={refined.out}", "refine.steps=0"])
    assert (
        not [step for step in plan_experiment(off) if "refine" in step.stage]
        and build_refinement_items(off) == []
    )
    alone = load_settings([f"out={refined.out}", "variant=baseline"])
    assert {step.stage for step in plan_experiment(alone, "train")} == {
        "render",
        "extract",
        "anchors",
        "base",
        "refine_train",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("refine.tile=40", "multiple of 16"),
        ("refine.ablations=noanchor", "Did you mean no-anchor"),
        ("refine.strengths=30", "refine.strengths=30"),
        ("refine.pictures=5000", "refine.pictures=5000"),
        ("refine.batch=3 train.processes=2", "refine.batch=3 does not split"),
        ("refine.tile=256", "contains a tile of 256x256"),
    ],
)
def test_invalid_settings_are_named(output_copy, run_stages, arguments, message):
    with pytest.raises(UserError, match=message):
        run_stages("train", f"out={output_copy}", *arguments.split())


def test_every_component_trains_and_each_ablation_differs(refined):
    complete = read_weights(refined.output_directory)
    assert all(weight.any() for name, weight in complete.items() if "lora_B" in name or "head.last" in name)
    assert not [name for name in complete if name.startswith("vae.")]
    assert not [
        name for name in read_weights(refined.output_directory, "refiner-no-base") if name.startswith("unet.")
    ]
    for name in list(refined.refine.ablations_by_refiner)[1:]:
        assert not torch.equal(
            read_weights(refined.output_directory, name)["head.last.weight"], complete["head.last.weight"]
        )


def test_target_is_the_photos_pixels_under_the_input_and_never_enlarged(refined):
    photo = read_photos(refined.output_directory)[0]
    larger = replace(refined, generate=replace(refined.generate, width=512, height=256))
    example = TileDataset([photo], larger, 32, lambda _: PromptEmbeddings.from_tokens(torch.zeros(1, 1, 1)))[
        5
    ]
    height, width, top, left = example.inputs.crop[:4].int().tolist()
    rgb = read_image(refined.photo_directory / photo.file)
    assert (height, width) == rgb.shape[:2]
    for tile, complete, scale in ((example.target, rgb, 1), (example.inputs.pixels, halve_image(rgb), 2)):
        part = complete[top // scale :, left // scale :][: 32 // scale, : 32 // scale]
        np.testing.assert_allclose((tile.movedim(0, -1) + 1) * 127.5, part, atol=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a run on a CPU")
def test_two_processes_match_one_process(refined, output_copy):
    for directory in (output_copy / "adapters/refiner", *output_copy.glob("training/refiner-*")):
        shutil.rmtree(directory)
    script = Path(__file__).parents[2] / "launch/train.py"
    command = [
        sys.executable,
        script,
        "--local",
        f"out={output_copy}",
        "train.processes=2",
        "train.micro_batch=1",
    ]
    result = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert (output_copy / "logs/refine_train/refiner.log").read_text().count("4/4 steps") == 1
    two, one = (read_weights(out)["head.last.weight"] for out in (output_copy, refined.output_directory))
    assert (two - one).norm() < 0.02 * one.norm()


def test_report_lists_every_method_on_photos_outside_the_reference_set(refined):
    methods = ["bicubic", "image-to-image-0.3", *refined.refine.ablations_by_refiner]
    photos, generated, _ = build_refinement_items(refined)
    assert [row[0] for row in photos.rows] == [*methods, "original"]
    assert [row[0] for row in generated.rows] == methods
    assert all(isinstance(row[4], Missing) for row in generated.rows)  # the skyline evaluator has no features
    assert {rgb.shape for name in methods for rgb in read_set_images(refined, name)} == {(64, 128, 3)}
    originals, reference = (
        {rgb.tobytes() for rgb in read_set_images(refined, n)} for n in ("original", "reference")
    )
    assert originals and reference and not originals & reference
    assert len(originals | reference) <= sum(
        photo.split == "val" for photo in read_photos(refined.output_directory)
    )
    assert "Before and after doubling" in (refined.output_directory / "report/index.html").read_text()


def test_photos_smaller_than_the_upscaled_size_are_not_scored(output_copy, run_stages):
    arguments = [
        f"out={output_copy}",
        "generate.width=72",
        "refine.ablations=[]",
        "refine.strengths=[]",
        "refine.steps=1",
    ]
    generated, _ = build_refinement_items(run_stages("evaluate", *arguments))
    assert generated.reasons[-1] == "It needs four or more held-out photos of at least 144x64."


def test_table_counts_lost_horizons_separately_and_measures_against_the_reference(output_copy):
    def write_set_scores(name, source, horizons, centre):
        rows = [
            {"file": "generated-0000.png", "source": source, "series": n, "horizon_y": y or 0.5}
            | {"horizon_conf": float(bool(y))}
            for n, y in enumerate(horizons)
        ]
        write_scores(
            get_set_scores_path(output_copy, name), "", Scores(rows, np.full((len(rows), 2), centre))
        )

    write_set_scores("input", "generated", [0.2, 0.4, 0.9, None, None], 5.0)
    write_set_scores("bicubic", "generated", [0.21, 0.37, None, 0.1, 0.1], 1.0)
    for name in ("refiner", "image-to-image-0.3"):
        write_set_scores(name, "generated", [0.2, 0.4, 0.9, None, None], 0.0)
    write_set_scores("reference", "photos", [0.5] * 3, 0.0)
    table, _ = build_refinement_items(load_settings([f"out={output_copy}", "refine.ablations=[]"]))
    cell_texts = [[cell.text for cell in row] for row in table.format_rows()]
    assert cell_texts[0] == ["bicubic", "0.0200", "1", "2", "7.00", "7.00"]  # (1 + 1) ** 3 + 1 - 2
    assert cell_texts[2] == ["refiner", "0.0000", "0", "0", "0.00", ""]
