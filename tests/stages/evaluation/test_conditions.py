"""Layouts and subjects on rendered scenes, with real training at toy size and fake samplers."""

import argparse
import base64
import io
import json
import shutil
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from anchorcomp.cli import requests
from anchorcomp.composition.class_maps import compute_class_map
from anchorcomp.composition.types import Anchor, Box, Composition
from anchorcomp.config.loader import load_settings
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.data.synthetic.scenes import SCENE_CLASSES
from anchorcomp.detectors.segmenter import Segmenter
from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.protocols import subject as subject_protocol
from anchorcomp.report.conditions.subject import list_detector_warnings
from anchorcomp.report.provenance import read_histories
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages import plan, segmenter
from anchorcomp.stages.task import TaskContext
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.progress import Progress

PALETTE = np.array(
    [(120, 170, 235), (90, 85, 80), (30, 80, 30), (190, 140, 80), (20, 60, 90), (250, 250, 0), (250, 0, 0)],
    np.uint8,
)
SCENES = "scenes.count=48 scenes.width=64 scenes.height=32 evaluate.segmenter_steps=2 variant=placed,baseline"


@dataclass
class FakeSampler:
    """Renders one colour per class. Unless `is_steered`, every image is sky over forest."""

    is_steered: bool

    def create_composition(self, horizon_y=None, layout=None):
        return Composition(horizon_y and Anchor(horizon_y, 0.9, 0.3, 0.15), layout=layout)

    def generate_images(self, prompts, seeds, compositions, *, width, height, settings):
        rows, columns = (np.mgrid[:height, :width] + 0.5) / [[[height]], [[width]]]
        images = []
        for requested in compositions if self.is_steered else [Composition()] * len(seeds):
            classes = 2 * (rows > (requested.anchor.horizon_y if requested.anchor else 0.5))
            if requested.layout:
                classes = compute_class_map(requested.layout, SCENE_CLASSES)
            if box := requested.subject:
                classes[(abs(columns - box.x) < box.width / 2) & (abs(rows - box.y) < box.height / 2)] = 6
            images.append(PALETTE[classes])
        return np.stack(images)


def segment_by_colour(segmenter, rgb):
    indices = np.abs(rgb[:, :, None].astype(int) - PALETTE).sum(axis=3).argmin(axis=2)
    return np.array([segmenter.config.classes.index(name) for name in SCENE_CLASSES])[indices]


@pytest.fixture(scope="module")
def run_experiment(tiny, run_stages, tmp_path_factory):
    """Runs real training and validation, then generates with `FakeSampler`."""

    def run(condition, *overrides):
        arguments = [
            *tiny,
            *SCENES.split(),
            f"condition={condition}",
            f"out={tmp_path_factory.mktemp(condition)}",
        ]
        arguments += ["train.steps=3", "small_base.steps=2", "small_base.vae_steps=2", *overrides]
        run_stages("train", *arguments)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sampler, "load", lambda _, adapter: FakeSampler(adapter is not None))
            patch.setattr(Segmenter, "__call__", segment_by_colour)
            return run_stages("report", *arguments), arguments

    return run


@pytest.fixture(scope="module")
def layouts(run_experiment):
    return run_experiment("layout", "generate.seeds=9", "variants.placed.adapter.max_regions=2")


@pytest.fixture(scope="module")
def subjects(run_experiment):
    return run_experiment("subject", "generate.seeds=6")


def read_table(settings, name):
    return pd.read_csv(settings.output_directory / f"report/tables/{name}.csv", index_col=0)


def read_results(settings):
    return pd.read_csv(settings.output_directory / "report/results.csv")


def test_variants_get_equal_held_out_layouts_and_captions(layouts):
    settings, _ = layouts
    held_out = {
        photo.file: photo.caption for photo in read_experiment_photos(settings) if photo.split == "val"
    }
    placed, baseline = (rows for _, rows in read_results(settings).groupby("variant", sort=False))
    assert len(placed) == 9 and placed["seed"].is_unique
    assert dict(zip(placed["photo"], placed["prompt"], strict=True)) == held_out
    assert placed[["photo", "seed"]].to_numpy().tolist() == baseline[["photo", "seed"]].to_numpy().tolist()


def test_validation_scores_training_layouts_by_iou(layouts):
    settings, _ = layouts
    rows = pd.read_csv(settings.output_directory / "adapters/mixed-placed/validation.csv")
    assert set(rows["photo"]) <= {
        photo.file for photo in read_experiment_photos(settings) if photo.split == "train"
    }
    assert rows["iou"].between(0, 1).all() and len(rows) == 1


def test_exact_sampler_has_iou_1_and_controls_do_not(layouts):
    settings, _ = layouts
    scores, rows = read_table(settings, "layout"), read_results(settings)
    assert scores.loc["mixed-placed", ["Mean IoU", "Dataset mIoU"]].tolist() == [1, 1]
    assert scores.loc["mixed-placed", "Shuffled layouts"] < 0.5
    assert scores.loc[["mixed-baseline", "noise (control)"], "Mean IoU"].max() < 0.4
    assert scores.loc["mixed-baseline", "Mean IoU"] == pytest.approx(rows["iou"][9:].mean(), abs=1e-5)
    assert scores.loc["mixed photos (held out)", "Pictures"] == rows["photo"].nunique()
    assert read_table(settings, "classes").loc["sky", "mixed-placed"] == 1
    assert read_table(settings, "differences").loc["mixed-placed", "Mean IoU low"] > 0
    page = (settings.output_directory / "report/index.html").read_text()
    assert "<b>1.000</b>Mean IoU ↑ of <strong>mixed-placed" in page and "trained for 2 steps" in page


def test_dropped_regions_are_counted(layouts):
    settings, _ = layouts
    placed = read_results(settings)[:9]
    assert placed["regions_dropped"].tolist() == (placed["regions"] - 2).clip(lower=0).tolist()
    dropped = read_table(settings, "layout")["Regions dropped"]
    assert dropped["mixed-placed"] == placed["regions_dropped"].sum() > 0
    assert np.isnan(dropped["mixed-baseline"])


def test_image_metadata_has_its_layout(layouts):
    settings, _ = layouts
    row = read_results(settings).iloc[0]
    metadata = read_metadata(settings.output_directory / row["file"])
    regions = np.array(Image.open(io.BytesIO(base64.b64decode(metadata["layout"]["regions"]))))
    requested = np.array([-1, *map(SCENE_CLASSES.index, metadata["layout"]["classes"])])[regions]
    assert metadata["photo"] == row["photo"]
    assert (
        requested == np.array(Image.open(settings.photo_directory / ".masks" / row["photo"]))
    ).mean() > 0.99


def test_requests_command_exports_the_evaluated_layouts(layouts, capsys):
    settings, arguments = layouts
    requests.run_command(argparse.Namespace(settings=arguments))
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    columns = ["photo", "prompt", "seed"]
    assert table[columns].equals(read_results(settings)[:9][columns])
    row = table.iloc[0]
    layout = create_protocol(settings).annotations.read_layout(row["photo"])
    assert np.array_equal(Image.open(settings.output_directory / row["layout"]), layout.regions)
    assert tuple(json.loads(row["classes"])) == layout.classes


def test_segmenter_change_invalidates_only_scores_and_report(layouts):
    settings, arguments = layouts
    steps = plan.plan_experiment(load_settings([*arguments, "evaluate.segmenter_steps=3"]))
    stale = {
        task.stage for step in steps for task in step.tasks if not task.is_done(settings.output_directory)
    }
    assert stale == {"segmenter", "evaluate", "report"}


def test_baseline_images_depend_on_annotations(tmp_path):
    arguments = ["preset=layout", "base=some/base", "variant=baseline", f"out={tmp_path}"]
    first, second = (
        plan.plan_experiment(load_settings([*arguments, f"scenes.seed={n}"]), "generate")[-1] for n in (0, 1)
    )
    assert first.digest != second.digest and [step.stage for step in first.needs] == ["annotate"]


def test_anchor_paper_tables_are_rejected_for_layouts(tmp_path):
    with pytest.raises(UserError, match=r"generate.table3_seeds=0"):
        plan.plan_experiment(load_settings(["preset=layout", "generate.table3_seeds=4", f"out={tmp_path}"]))


def test_scores_of_another_layout_are_rejected(layouts, tmp_path):
    settings, _ = layouts
    out = shutil.copytree(
        settings.output_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("report")
    )
    file = out / "scores/mixed-placed-layout-000000.json"
    stored = json.loads(file.read_text())
    stored["rows"][0]["photo"] = "another.png"
    file.write_text(json.dumps(stored))
    copied_settings = replace(settings, out=str(out))
    (task,) = plan.plan_experiment(settings)[-1].tasks
    with pytest.raises(UserError, match="1 stale"):
        plan.run_stage(copied_settings, task, TaskContext(1, Progress("report")))


def test_exact_sampler_has_no_centre_error_and_baseline_misses(subjects):
    scores = read_table(subjects[0], "subject")
    placed = scores.loc["mixed-placed"]
    assert max(placed["Centre error"], placed["Size error"]) < 0.02 and placed["No subject"] == 0
    assert placed["Shuffled centres"] > 0.3
    assert scores.loc["mixed-baseline", ["Centre error", "No subject"]].tolist() == [0.5, 1]
    assert "No subject was found" in scores.loc["mixed-baseline", "Notes"]
    assert "mixed photos (held out)" in scores.index
    assert (
        "</b>Centre error ↓ of <strong>mixed-placed"
        in (subjects[0].output_directory / "report/index.html").read_text()
    )


def test_sweep_is_compared_with_and_without_a_subject(subjects):
    settings, _ = subjects
    rows = read_results(settings).query("variant == 'placed'")
    without_subject, requested = (rows[rows["suite"] == name] for name in ("sweep", "subject"))
    sample_columns = ["prompt", "seed", "target_y"]
    assert (
        without_subject[sample_columns].to_numpy().tolist() == requested[sample_columns].to_numpy().tolist()
    )
    assert without_subject[["target_subject_x", "subject_x", "centre_error"]].isna().all().all()
    difference = read_table(settings, "subject-horizon").loc["mixed-placed", "Difference"]
    assert difference == pytest.approx(requested["error"].mean() - without_subject["error"].mean(), abs=1e-5)
    first = requested.iloc[0]
    assert (
        read_metadata(settings.output_directory / first["file"])["subject"]["x"] == first["target_subject_x"]
    )


def test_validation_requests_subjects(subjects):
    rows = pd.read_csv(subjects[0].output_directory / "adapters/mixed-placed/validation.csv")
    assert rows["target_subject_x"].notna().all() and "subject_x" in rows


def test_real_photos_use_the_subject_detector_and_no_segmenter(subjects, monkeypatch):

    settings = replace(subjects[0], scenes=replace(subjects[0].scenes, count=0))
    detectors = {settings.subject.detector: lambda _: [Box(0.2, 0.4, 0.1, 0.3), None]}
    monkeypatch.setattr(subject_protocol, "load_subject_detector", detectors.get)
    assert [row["subject_y"] for row in create_protocol(settings).measure_images(None, (), [None, None])] == [
        0.4,
        None,
    ]
    assert segmenter.plan_segmenter(settings, None) == ()


def test_subject_table_excludes_the_detector_from_validation_and_reports_misses(
    subjects, run_stages, tmp_path, monkeypatch
):

    scenes, arguments = subjects
    arguments = [
        *arguments,
        f"out={tmp_path}",
        f"base={scenes.base_source}",
        f"data={scenes.photo_directory}",
    ]
    arguments += ["scenes.count=0", "extract.clip_weights=none", "variant=placed", "generate.seeds=2"]
    arguments += [f"subject.table={scenes.photo_directory / '.subjects.csv'}"]
    monkeypatch.setattr(subject_protocol, "load_subject_detector", None)
    run_stages("train", *arguments)
    monkeypatch.setattr(
        subject_protocol, "load_subject_detector", lambda _: lambda batch: [None] * len(batch)
    )
    monkeypatch.setattr(Sampler, "load", lambda *_: FakeSampler(True))
    settings = run_stages("report", *arguments)
    rows = pd.read_csv(tmp_path / "adapters/mixed-placed/validation.csv")
    (history,) = read_histories(create_protocol(settings)).values()
    assert history.validation["error"].tolist() == pytest.approx([horizon.compute_errors(rows).mean()])
    count = int(read_table(settings, "subject").loc["mixed photos (held out)", "Pictures"])
    for file in ("index.html", "tables/subject.md"):
        assert f"misses the subject of {count} of the {count} " in (tmp_path / "report" / file).read_text()


@pytest.mark.parametrize(("centres", "warned"), [([0.5, 0.55, 0.45, None], False), ([0.5, 0.9], True)])
def test_report_warns_if_the_detector_misses_too_many_subjects(centres, warned):
    target_box = {
        f"target_subject_{k}": v for k, v in {"x": 0.5, "y": 0.5, "width": 0.2, "height": 0.2}.items()
    }
    photos = pd.DataFrame(
        [{**target_box, "subject_x": x, "subject_y": x, "reference_for": ["a"]} for x in centres]
    )
    assert bool(list_detector_warnings("detr", SimpleNamespace(photos=photos))) is warned
    assert not list_detector_warnings("detr", SimpleNamespace(photos=photos[:0]))
