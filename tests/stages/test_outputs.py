"""The user's files and earlier results are kept, and damaged outputs are rebuilt."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from anchorcomp.config.loader import load_settings
from anchorcomp.stages import plan
from anchorcomp.stages.migration import infer_ledger_entries
from anchorcomp.stages.outputs import prepare_output_directory
from anchorcomp.steering.serialization import read_adapter
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import list_files

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/version-0.2.0"
ADAPTER = "adapters/desert-placed"


def copy_photos(destination):
    """Copy the stored experiment's scenes, which serve as photos in category directories."""
    ignored = shutil.ignore_patterns(".*", "*.csv")
    return shutil.copytree(STORED_DIRECTORY / "experiment/scenes", destination, ignore=ignored)


def copy_experiment(source, destination):
    """Copy with new modification times, like `cp -r`."""
    return shutil.copytree(source, destination, copy_function=shutil.copyfile)


def list_pending_tasks(*arguments, command="all"):
    settings = load_settings(arguments)
    tasks = [task for step in plan.plan_experiment(settings, command) for task in step.tasks]
    return [task for task in tasks if not task.is_done(settings.output_directory)]


def fail_training(*arguments):
    raise AssertionError("Training started")


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def arguments(tiny, tmp_path_factory):
    """All settings but `out=` of a small experiment on photos."""
    return [
        *(argument for argument in tiny if not argument.startswith("scenes.")),
        f"data={copy_photos(tmp_path_factory.mktemp('data') / 'photos')}",
        f"base={STORED_DIRECTORY / 'experiment/base'}",
        "category=desert",
        "train.steps=3",
        "generate.seeds=2",
    ]


@pytest.fixture(scope="module")
def finished_directory(arguments, run_stages, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "out"  # as deep as its copies, for equal relative paths
    return run_stages("all", *arguments, f"out={out}").output_directory


@pytest.fixture
def out(finished_directory, tmp_path):
    """A copy of the finished experiment."""
    return copy_experiment(finished_directory, tmp_path / "out")


@pytest.fixture
def stored_out(tmp_path):
    """A copy of the experiment that release 0.2.0 wrote."""
    return copy_experiment(STORED_DIRECTORY / "experiment", tmp_path / "stored")


@pytest.mark.parametrize(
    "name",
    [
        "anchors.csv",
        "settings.json",
        "report",
        "report/index.html",
        "logs/anchors/all.log",
        f"{ADAPTER}/README.md",
        "pictures/desert-placed/sweep/1000-0.3.png",
    ],
)
def test_collision_with_a_user_file_is_refused_before_any_task_runs(arguments, tmp_path, name):
    settings = load_settings([*arguments, f"out={tmp_path}"])
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user")
    tasks = [task for step in plan.plan_experiment(settings) for task in step.tasks]
    with pytest.raises(UserError, match=f"{name} was not written by anchorcomp"):
        plan.check_tasks(settings, tasks)
    assert list_files(tmp_path) == [path]


@pytest.mark.parametrize("link", ["none", "data", "output", "category"])
def test_overlap_of_data_and_output_is_refused(tmp_path, link):
    out = tmp_path / "out"
    photos = copy_photos(tmp_path / "photos" if link == "output" else out / "pictures")
    data = photos if link in ("none", "output") else tmp_path / "data"
    links = {"data": data, "output": out / "pictures", "category": data / "ocean"}
    if link in links:
        links[link].parent.mkdir(exist_ok=True)
        links[link].symlink_to(photos)
    with pytest.raises(UserError, match=r"overlaps .*out/pictures"):
        list_pending_tasks(f"data={data}", f"out={out}", command="extract")


def test_annotations_inside_the_output_directory_are_refused(tmp_path):
    masks = tmp_path / "annotations/masks"
    masks.mkdir(parents=True)
    Image.new("L", (8, 8)).save(masks / "000000.png")
    arguments = ["condition=layout", f"data={copy_photos(tmp_path / 'val')}", f"layout.annotations={masks}"]
    with pytest.raises(UserError, match=r"overlaps .*annotations"):
        list_pending_tasks(*arguments, f"out={tmp_path}", command="extract")


@pytest.mark.parametrize(("data", "output"), [("photos", "photos/runs/first"), ("project/photos", "project")])
def test_data_and_output_directories_may_be_nested(tmp_path, data, output):
    arguments = [f"data={copy_photos(tmp_path / data)}", f"out={tmp_path / output}"]
    assert [task.stage for task in list_pending_tasks(*arguments, command="extract")] == [
        "extract",
        "anchors",
    ]


def test_changed_settings_keep_earlier_results_and_user_files(arguments, out, run_stages):
    user_files = [
        out / name / "user.png" for name in ("report/figures", ADAPTER, "pictures/desert-placed/sweep")
    ]
    earlier = {
        path.relative_to(out): path.read_bytes()
        for name in ("pictures", "scores", "report")
        for path in list_files(out / name)
    }
    for path in user_files:
        path.write_text("user")
    earlier_rate = load_settings([*arguments, f"out={out}"]).train.learning_rate
    run_stages("all", *arguments, f"out={out}", "train.learning_rate=0.0123")

    assert [path.read_text() for path in user_files] == ["user"] * 3
    (snapshot,) = (out / "archive").iterdir()
    assert {name: (snapshot / name).read_bytes() for name in earlier} == earlier
    assert json.loads((snapshot / "settings.json").read_text())["train"]["learning_rate"] == earlier_rate
    (earlier_record,) = out.glob("training/*/result/run.json")
    for path, expected in [(earlier_record, earlier_rate), (out / ADAPTER / "run.json", 0.0123)]:
        settings = json.loads(path.read_text())["settings"]
        assert settings["train"]["learning_rate"] == expected
        assert settings["data"] == "photos"


def test_report_includes_finished_models_of_other_categories(arguments, out, run_stages):
    run_stages("all", *arguments, f"out={out}", "category=ocean")
    assert {row["category"] for row in read_rows(out / "report/results.csv")} == {"desert", "ocean"}
    assert not list_pending_tasks(*arguments, f"out={out}", "category=ocean")
    report_task = list_pending_tasks(*arguments, f"out={out}", "category=ocean", "train.steps=4")[-1]
    assert report_task.args["stale_models"] == ["desert-placed"]


def test_task_killed_before_its_stamp_runs_again(arguments, out, run_stages):
    for stage in ("anchors", "encode", "train", "generate"):
        shutil.rmtree(out / "stamps" / stage)
    run_stages("generate", *arguments, f"out={out}")
    assert not list_pending_tasks(*arguments, f"out={out}")
    assert not (out / "archive").exists()


def test_copied_experiment_is_done(arguments, out):
    assert not list_pending_tasks(*arguments, f"out={out}")


def test_change_that_keeps_the_file_size_is_detected(arguments, out):
    path = out / ADAPTER / "adapter.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    (task,) = list_pending_tasks(*arguments, f"out={out}")
    assert str(path) in task.find_damage(out)


@pytest.mark.parametrize(
    "pattern",
    [
        "anchors.csv",
        "extract/000-*.jsonl",
        "cache/*/00000.safetensors",
        f"{ADAPTER}/adapter.safetensors",
        f"{ADAPTER}/validation.csv",
        "pictures/*/sweep/1000-0.3.png",
        "scores/noise.json",
    ],
)
def test_truncated_output_is_rebuilt(arguments, out, run_stages, pattern):
    (path,) = out.glob(pattern)
    size = path.stat().st_size
    os.truncate(path, size // 2)
    run_stages("evaluate", *arguments, f"out={out}")
    assert path.stat().st_size == size
    assert not list_pending_tasks(*arguments, f"out={out}")


def test_deleted_validation_table_is_restored_without_training(arguments, out, run_stages, monkeypatch):
    path = out / ADAPTER / "validation.csv"
    expected = path.read_bytes()
    path.unlink()
    monkeypatch.setattr("anchorcomp.stages.train.train_adapter", fail_training)
    run_stages("train", *arguments, f"out={out}")
    assert path.read_bytes() == expected


def test_only_changes_to_the_training_photos_cause_retraining(
    arguments, out, run_stages, tmp_path, monkeypatch
):
    photos = copy_photos(tmp_path / "photos")
    (photos / "README.txt").write_text("Photos from 2026.")
    (photos / "desert/000002.png").rename(photos / "desert/renamed.png")
    (photos / "ocean/000003.png").unlink()
    monkeypatch.setattr("anchorcomp.stages.train.train_adapter", fail_training)
    arguments = [*arguments, f"data={photos}", f"out={out}"]
    run_stages("train", *arguments)
    assert not list_pending_tasks(*arguments, command="train")
    for path in list(photos.glob("desert/*.png")):
        path.with_suffix(".txt").write_text("dunes at noon")
    with pytest.raises(AssertionError, match="Training started"):
        run_stages("train", *arguments)


def test_damaged_adapter_without_a_backup_is_trained_again(arguments, out, run_stages):
    shutil.rmtree(out / "training")
    path = out / ADAPTER / "adapter.safetensors"
    expected = path.read_bytes()
    os.truncate(path, 100)
    run_stages("train", *arguments, f"out={out}")
    assert path.read_bytes() == expected
    pending_stages = {task.stage for task in list_pending_tasks(*arguments, f"out={out}")}
    assert pending_stages == {"generate", "evaluate", "report"}
    assert list(out.glob("archive/*/pictures/*/*/*.png")) and not list(out.glob("pictures/*/*/*.png"))


def test_damaged_base_without_a_backup_is_named_and_not_replaced(stored_out, run_stages):
    os.truncate(stored_out / "base/unet/diffusion_pytorch_model.safetensors", 100)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged.*no backup"):
        run_stages("train", f"out={stored_out}")


@pytest.mark.parametrize(
    ("name", "content"), [("stamps/report/report.json", ""), (f"{ADAPTER}/adapter.json", "{}")]
)
def test_emptied_json_file_is_rebuilt(arguments, out, run_stages, name, content):
    (out / name).write_text(content)
    run_stages("all", *arguments, f"out={out}")
    assert json.loads((out / name).read_text())["version"]


def test_adapter_of_another_design_keeps_its_sampler(arguments, out):
    expected = (out / ADAPTER / "adapter.json").read_bytes()
    changes = ["variants.placed.adapter.features=8", "variants.placed.sampler.steps=9"]
    prepare_output_directory(load_settings([*arguments, f"out={out}", *changes]))
    assert (out / ADAPTER / "adapter.json").read_bytes() == expected


def test_output_directory_that_was_moved_and_linked_is_still_replaced(arguments, out, run_stages, tmp_path):
    target = (out / "report/tables").rename(tmp_path / "tables")
    (out / "report/tables").symlink_to(target)
    (target / "control.csv").unlink()
    run_stages("all", *arguments, f"out={out}")
    assert (out / "report/tables").is_symlink() and (target / "control.csv").is_file()


def test_keep_last_exports_the_final_weights_without_training(arguments, out, run_stages, monkeypatch):
    (final_weights,) = out.glob("training/*/validation/0000003/weights.safetensors")
    monkeypatch.setattr("anchorcomp.stages.train.train_adapter", fail_training)
    run_stages("train", *arguments, f"out={out}", "train.keep=last")
    config, weights = read_adapter(out / ADAPTER)
    assert (config.keep, config.step) == ("last", 3)
    torch.testing.assert_close(weights, load_file(final_weights), atol=0, rtol=0)


def test_generate_and_report_run_without_the_photos(arguments, out, run_stages, request):
    photos = load_settings([*arguments, f"out={out}"]).photo_directory
    moved = photos.rename(photos.with_name("moved"))
    request.addfinalizer(lambda: moved.rename(photos))
    shutil.rmtree(out / "pictures")
    shutil.rmtree(out / "report")
    run_stages("report", *arguments, f"out={out}")
    rows = read_rows(out / "report/results.csv")
    assert rows
    assert all((out / row["file"]).is_file() for row in rows)


def test_sampler_change_reaches_the_adapter_without_training(arguments, out, run_stages):
    changed = [*arguments, f"out={out}", "variants.placed.sampler.steps=7"]
    run_stages("extract", *changed)
    assert json.loads((out / ADAPTER / "adapter.json").read_text())["variant"]["sampler"]["steps"] == 7
    assert {task.stage for task in list_pending_tasks(*changed)} == {"generate", "evaluate", "report"}


def test_plan_without_the_photos_has_the_same_digests(arguments, run_stages, tmp_path):
    photos = copy_photos(tmp_path / "photos")
    arguments = [*arguments, f"data={photos}", f"out={tmp_path / 'out'}"]
    expected = [task.digest for task in list_pending_tasks(*arguments) if task.stage != "extract"][1:]
    run_stages("extract", *arguments)
    photos.rename(tmp_path / "moved")
    assert [task.digest for task in list_pending_tasks(*arguments, command="report")] == expected
    with pytest.raises(UserError, match="does not exist"):
        run_stages("report", *arguments)  # encoding is still to be done
    with pytest.raises(UserError, match="does not exist"):
        list_pending_tasks(*arguments, "extract.detector=paper", command="report")


def test_layout_plan_without_the_photos_has_the_same_digests(arguments, run_stages, tmp_path):
    scenes = STORED_DIRECTORY / "layout/scenes"
    photos = shutil.copytree(scenes, tmp_path / "data/photos", ignore=shutil.ignore_patterns(".*"))
    masks = shutil.copytree(scenes / ".masks", tmp_path / "data/masks")
    arguments = [*arguments, "condition=layout", "category=mixed", f"out={tmp_path / 'out'}"]
    arguments += [f"data={photos}", f"layout.annotations={masks}"]
    run_stages("extract", *arguments)
    expected = list_pending_tasks(*arguments)
    shutil.rmtree(tmp_path / "data")
    assert list_pending_tasks(*arguments, command="report") == expected


@pytest.mark.parametrize("is_extracted", [False, True])
def test_too_few_usable_photos_are_refused_before_any_gpu_task(arguments, run_stages, tmp_path, is_extracted):
    arguments = [*arguments, f"out={tmp_path}", "variants.placed.recipe.min_confidence=1"]
    if is_extracted:
        run_stages("extract", *arguments)
    with pytest.raises(UserError, match=r"Only 0 of the \d+ training photos of category=desert"):
        run_stages("train", *arguments)
    assert not (tmp_path / "cache").exists()


def test_tracker_is_required_only_by_pending_training(arguments, out, run_stages, monkeypatch):
    monkeypatch.setattr("anchorcomp.stages.train.find_spec", lambda name: None)
    arguments = [*arguments, f"out={out}", "train.tracker=wandb"]
    run_stages("all", *arguments)
    with pytest.raises(UserError, match=r"train\.tracker=wandb is not installed"):
        run_stages("train", *arguments, "train.steps=4")


@pytest.mark.parametrize("name", ["experiment", "subject", "layout"])
def test_migration_records_exactly_the_files_of_release_0_2(tmp_path, name):
    out = copy_experiment(STORED_DIRECTORY / name, tmp_path / name)
    names = {path.relative_to(out).as_posix() for path in list_files(out)}
    for directory in {path.parent for path in list_files(out)}:
        (directory / "user.png").write_text("user")
    expected = {name for name in names if not (name.startswith("stamps/") or name.endswith(".gitkeep"))}
    assert infer_ledger_entries(out).keys() == expected


@pytest.mark.parametrize(
    "pattern",
    ["anchors.csv", "base/unet/*.safetensors", "adapters/mixed-placed/validation.csv", "scores/noise.npy"],
)
def test_version_1_stamp_detects_a_truncated_output(stored_out, pattern):
    (path,) = stored_out.glob(pattern)
    steps = plan.plan_experiment(load_settings([f"out={stored_out}"]), "evaluate")
    tasks = [task for step in steps for task in step.tasks]
    os.truncate(path, path.stat().st_size - 9)
    # Planning again after the damage would score every image with today's evaluator.
    damage = [task.find_damage(stored_out) for task in tasks if not task.is_done(stored_out)]
    assert damage == [f"{path} is damaged or was edited"]
