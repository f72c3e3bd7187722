"""Runs the render, extract and anchors stages together, as the job runner does."""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from anchorcomp.cli import measure
from anchorcomp.composition.types import compute_crop_horizon
from anchorcomp.config.loader import load_settings
from anchorcomp.data import manifest, measurement, summary, zero_shot
from anchorcomp.data.anchor_table import ANCHOR_COLUMNS, read_photos
from anchorcomp.data.synthetic.scenes import CATEGORIES, render_scene
from anchorcomp.detectors import registry
from anchorcomp.sampling.metadata import write_image
from anchorcomp.stages import extract
from anchorcomp.stages.plan import run_stage
from anchorcomp.stages.task import TaskContext
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.progress import Progress


class Experiment:
    def __init__(self, directory):
        self.data, self.out = directory / "my photos", directory / "out"
        self.measured, self.stages_run = [], []  # in the last run
        self.data.mkdir()

    def add_photos(self, *names, first_seed=0):
        for seed, name in enumerate(names, first_seed):
            (self.data / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(render_scene(CATEGORIES[seed % 4], seed, (64, 48)).image).save(self.data / name)

    def load_settings(self, *arguments):
        return load_settings(
            [f"data={self.data}", f"out={self.out}", "extract.clip_weights=none", *arguments]
        )

    def plan(self, *arguments):
        return extract.plan_extraction(self.load_settings(*arguments))

    def run(self, *arguments):
        settings = self.load_settings(*arguments)
        self.measured.clear()
        self.stages_run.clear()
        for task in (task for step in extract.plan_extraction(settings).steps for task in step.tasks):
            if not task.is_done(self.out):
                outputs = run_stage(settings, task, TaskContext(1, Progress(task.stage)))
                task.write_stamp(self.out, outputs, 0)
                self.stages_run.append(task.stage)
        return {photo.file: photo for photo in read_photos(self.out)}

    def edit_table(self, edits, *, deleted=(), spreadsheet=False):
        """Apply `edits` (cells by file and column) to anchors.csv and remove the rows `deleted`."""
        rows = list(csv.DictReader(self.read_text("anchors.csv").splitlines()))
        rows = [row | edits.get(row["file"], {}) for row in rows if row["file"] not in deleted]
        if spreadsheet:  # a German locale, another row order and a title row
            rows.reverse()
            for row in rows:
                row |= {column: f"{float(row[column]):g}".replace(".", ",") for column in ANCHOR_COLUMNS}
        encoding, delimiter = ("utf-8-sig", ";") if spreadsheet else ("utf-8", ",")
        with (self.out / "anchors.csv").open("w", encoding=encoding, newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            file.write("Photos\r\n" * spreadsheet)
            writer.writeheader()
            writer.writerows(rows)

    def read_text(self, name):
        return (self.out / name).read_text()


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    instance, measure_photo = Experiment(tmp_path), measurement.measure_photo
    monkeypatch.setattr(
        measurement,
        "measure_photo",
        lambda path, name: instance.measured.append(path.name) or measure_photo(path, name),
    )
    return instance


def generate_names(count, pattern="desert/{}.png", first=0):
    return [pattern.format(n) for n in range(first, first + count)]


def test_category_directories_give_the_table_that_planning_predicts(experiment):
    experiment.add_photos("Desert/a.png", "Desert/b.jpg", "forest/a.png")
    before = experiment.plan()
    assert not experiment.out.exists()
    photos = experiment.run()
    assert [(photo.file, photo.category, photo.caption, photo.width) for photo in photos.values()] == [
        ("Desert/a.png", "desert", "desert", 64),
        ("Desert/b.jpg", "desert", "desert", 64),
        ("forest/a.png", "forest", "forest", 64),
    ]
    assert experiment.read_text("anchors.csv").startswith(
        "file,horizon_y,horizon_conf,avg_saliency,fg_ratio,"
    )
    assert (before.photo_count, before.categories) == (3, {"desert": 2, "forest": 1})
    assert experiment.plan() == before
    experiment.run()
    assert experiment.stages_run == []


def test_broken_files_are_listed_with_reasons_and_the_others_are_kept(experiment, capsys):
    experiment.add_photos("good.jpg", "truncated.jpg", os.fsdecode(b"caf\xe9.jpg"))
    os.truncate(experiment.data / "truncated.jpg", 800)
    (experiment.data / "empty.png").touch()
    (experiment.data / "gone.jpg").symlink_to("nowhere")
    Image.new("RGB", (1, 1)).save(experiment.data / "dot.gif")
    assert list(experiment.run()) == ["good.jpg"]
    reasons = {
        row["file"]: row["reason"] for row in csv.DictReader(experiment.read_text("skipped.csv").splitlines())
    }
    expected = {
        "truncated.jpg": "truncated",
        "empty.png": "empty",
        "gone.jpg": "symbolic link",
        "dot.gif": "16",
        "caf?.jpg": "UTF-8",
    }
    log = capsys.readouterr().err
    for name, reason in expected.items():
        assert reason in reasons[name] and name in experiment.read_text("audit.html") and name in log


def test_a_directory_of_broken_files_fails_the_merge(experiment):
    (experiment.data / "a.jpg").touch()
    with pytest.raises(UserError, match=r"No photo could be read.*a\.jpg: it is empty"):
        experiment.run()


@pytest.mark.parametrize("initial_count", [20, 32])  # with 32, the shards double
def test_adding_ten_photos_measures_ten_and_moves_none_across_the_split(experiment, initial_count):
    experiment.add_photos(*generate_names(initial_count))
    before, digest = experiment.run("extract.shard_size=8"), experiment.plan().digest
    experiment.add_photos(*generate_names(10, first=100), first_seed=100)
    after = experiment.run("extract.shard_size=8")
    assert sorted(experiment.measured) == generate_names(10, "{}.png", 100)
    assert all(after[name].split == photo.split for name, photo in before.items())
    assert experiment.plan().digest != digest
    assert len(list((experiment.out / "extract").glob("*-of-*"))) == (4 if initial_count == 20 else 8)


def test_the_table_does_not_depend_on_the_shards(experiment):
    experiment.add_photos(*generate_names(5, "a/{}.png"), *generate_names(5, "b/{}.png"))
    (experiment.data / "captions.csv").write_text("file,caption\na/1.png,one\nb/3,three\n2.png,which\nx,none")
    experiment.run("extract.shard_size=1")
    sharded = experiment.read_text("anchors.csv"), experiment.read_text("audit.html")
    shutil.rmtree(experiment.out)
    experiment.run()
    assert (experiment.read_text("anchors.csv"), experiment.read_text("audit.html")) == sharded


def test_a_photo_replaced_with_the_same_name_size_and_date_is_the_only_one_redone(experiment):
    experiment.add_photos(*generate_names(12, "{}.bmp"))
    before, digest = experiment.run("extract.shard_size=3"), experiment.plan().digest
    status = (experiment.data / "5.bmp").stat()
    experiment.add_photos("5.bmp", first_seed=99)
    os.utime(experiment.data / "5.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    planned = experiment.plan().digest
    after = experiment.run("extract.shard_size=3")
    assert (experiment.measured, experiment.stages_run) == (["5.bmp"], ["extract", "anchors"])
    assert after["5.bmp"].anchor != before["5.bmp"].anchor
    assert digest != planned == experiment.plan().digest


def test_a_removed_photo_leaves_the_table(experiment):
    experiment.add_photos("a.png", "b.png")
    experiment.run()
    (experiment.data / "a.png").unlink()
    assert list(experiment.run()) == ["b.png"] and not experiment.measured


def test_only_another_detector_makes_extraction_measure_again(experiment):
    experiment.add_photos(*generate_names(4))
    experiment.run()
    experiment.run("train.width=256", "train.height=128")
    assert experiment.stages_run == []
    experiment.run("extract.folder_categories=false")
    assert experiment.stages_run and not experiment.measured
    experiment.run("extract.detector=paper")
    assert len(experiment.measured) == 4


def install_other_weights(monkeypatch, path):
    """Replace the weights file of `skyline`. The replacement detector puts every horizon at 0.111."""
    path.write_bytes(path.name.encode())
    monkeypatch.setitem(registry.PACKAGED_WEIGHTS, "skyline", path)
    registry.compute_detector_digest.cache_clear()
    measure_photo = measurement.measure_photo
    monkeypatch.setattr(
        measurement, "measure_photo", lambda *args: replace(measure_photo(*args), anchor=(0.111, 1, 0, 0))
    )


@pytest.mark.parametrize("source", ["photos", "scenes"])
def test_other_detector_weights_apply_to_added_photos_and_to_all_only_on_request(
    experiment, monkeypatch, request, tmp_path, capsys, source
):
    def list_horizons(*arguments):
        return [photo.anchor.horizon_y for photo in experiment.run(*arguments).values()]

    request.addfinalizer(registry.compute_detector_digest.cache_clear)
    three, four = (f"scenes.count={count * (source == 'scenes')}" for count in (3, 4))
    experiment.add_photos(*generate_names(3))
    horizons, digest = list_horizons(three), experiment.plan(three).digest
    install_other_weights(monkeypatch, tmp_path / "second.onnx")
    assert (list_horizons(three), experiment.stages_run) == (horizons, [])
    assert experiment.plan(three).digest == digest

    experiment.add_photos("desert/3.png", first_seed=3)
    assert sorted(list_horizons(four)) == sorted([*horizons, 0.111])
    for text in (capsys.readouterr().err, experiment.read_text("audit.html")):
        assert "3 photos keep the anchors" in text and "1 were measured" in text and "revision=1" in text

    digest, planned_digest = experiment.plan(four).digest, experiment.plan(four, "extract.revision=1").digest
    assert list_horizons(four, "extract.revision=1") == [0.111] * 4
    assert "keep the anchors" not in experiment.read_text("audit.html")
    install_other_weights(monkeypatch, tmp_path / "third.onnx")
    assert experiment.plan(four, "extract.revision=1").digest == planned_digest != digest


def test_a_new_revision_with_the_same_weights_keeps_the_digest_of_training(experiment):
    experiment.add_photos("desert/a.png")
    experiment.run()
    digest = experiment.plan().digest
    experiment.run("extract.revision=1")
    assert experiment.measured == ["a.png"] and experiment.plan("extract.revision=1").digest == digest


@pytest.mark.parametrize(("name", "text"), [("a.txt", "{}"), ("captions.csv", "file,caption\na.png,{}")])
def test_an_edited_caption_is_noticed_and_measures_nothing(experiment, name, text):
    experiment.add_photos("a.png")
    (experiment.data / name).write_text(text.format("dawn"))
    experiment.run()
    digest = experiment.plan().digest
    (experiment.data / name).write_text(text.format("dusk"))
    assert experiment.plan().digest != digest
    assert experiment.run()["a.png"].caption == "dusk" and not experiment.measured


def test_copying_the_directory_measures_nothing_and_keeps_the_digest_of_training(experiment):
    experiment.add_photos(*generate_names(4))
    (experiment.data / "desert/0.txt").write_text("dunes")
    (experiment.data / "captions.csv").write_text("file,caption\n1.png,sand")
    digest = experiment.plan().digest
    experiment.run()
    experiment.data = shutil.copytree(
        experiment.data, experiment.data.with_name("copy"), copy_function=shutil.copy
    )
    assert experiment.plan().digest == digest
    experiment.run()
    assert experiment.stages_run and not experiment.measured and experiment.plan().digest == digest


def test_a_change_that_planning_missed_on_timeout_is_found_by_extraction(experiment, monkeypatch, capsys):
    monkeypatch.setattr(manifest, "COMPARISON_TIMEOUT_SECONDS", -1)
    experiment.add_photos("a.bmp")
    experiment.run()
    digest = experiment.plan().digest
    experiment.add_photos("a.bmp", first_seed=1)
    experiment.run()
    assert experiment.plan().digest != digest
    assert "the same command again" in capsys.readouterr().err


def test_copies_are_in_the_same_split(experiment):
    for seed in range(30):
        image = Image.fromarray(render_scene(CATEGORIES[seed % 4], seed, (128, 96)).image)
        image.save(experiment.data / f"{seed}.png")
        shutil.copy(experiment.data / f"{seed}.png", experiment.data / f"{seed} copy.png")
        image.resize((96, 72)).save(experiment.data / f"{seed} small.jpg", quality=80)
    photos = experiment.run("extract.shard_size=30")
    splits = [{photos[f"{n}{end}"].split for end in (".png", " copy.png", " small.jpg")} for n in range(30)]
    assert all(len(split) == 1 for split in splits) and {"val"} in splits and {"train"} in splits


@pytest.mark.parametrize("max_joined", [0, 100])
def test_training_without_captions_needs_a_choice_and_the_unread_suffix_is_named(
    experiment, monkeypatch, max_joined
):
    monkeypatch.setattr(summary, "MAX_JOINED_PHOTOS", max_joined)
    experiment.add_photos("a.png", "b.png")
    for name in ("a.cap", "b.cap", "README.txt"):
        (experiment.data / name).write_text("dunes")
    with pytest.raises(UserError, match=r"None of the 2 photos.*2 \.cap.*extract\.captions=none"):
        experiment.plan().require_captions()
    (experiment.data / "metadata.csv").write_text("file_name,legende\na.png,dunes")
    with pytest.raises(UserError, match=r"metadata\.csv \(file_name, legende\) is no caption table"):
        experiment.plan().require_captions()
    experiment.plan("extract.captions=filenames").require_captions()
    experiment.plan("extract.captions=none").require_captions()
    experiment.plan("extract.require_captions=false").require_captions()
    (experiment.data / "captions.csv").write_text("file,caption\na.png,sand dunes")
    experiment.plan().require_captions()
    assert experiment.plan().categories["desert"] >= 1


def test_unread_formats_and_an_ignored_split_are_in_the_log_and_the_audit(experiment, capsys):
    experiment.add_photos(*generate_names(4, "test/{}.png"))
    for name in ("metadata.parquet", "a.DNG"):
        (experiment.data / name).touch()
    train_count = sum(photo.split == "train" for photo in experiment.run().values())
    for text in (capsys.readouterr().err, experiment.read_text("audit.html")):
        assert "1 .parquet" in text and "Export Parquet" in text and "Export camera RAW" in text
        assert f"{train_count} photos in directories like val or test are training photos" in text


def test_matched_and_unmatched_captions_are_counted(experiment, capsys):
    experiment.add_photos("a.png", "b.png", "c.png")
    (experiment.data / "captions.csv").write_text("file,caption\na.png,a dune\nlost.png,sea")
    experiment.run()
    log = capsys.readouterr().err
    assert (
        "1 photos matched, 2 unmatched; read captions.csv" in log
        and "Rows that match no photo, in captions.csv: 1" in log
    )
    assert "lost.png" in experiment.read_text("audit.html")


@pytest.mark.parametrize("max_joined", [0, 100])
def test_planning_refuses_invalid_input(experiment, monkeypatch, max_joined):
    monkeypatch.setattr(summary, "MAX_JOINED_PHOTOS", max_joined)
    with pytest.raises(UserError, match=r"does not exist.*Set data="):
        experiment.plan(f"data={experiment.data}/missing")
    (experiment.data / "a.CR2").touch()
    with pytest.raises(UserError, match=r"holds no photos.*1 \.cr2"):
        experiment.plan()
    experiment.add_photos("a.png")
    with pytest.raises(UserError, match="another out="):
        experiment.plan(f"out={experiment.data}")
    with pytest.raises(UserError, match=r"clip_weights=lost\.pt is not a file"):
        experiment.plan("extract.clip_weights=lost.pt")
    (experiment.data / "captions.csv").write_text('file,caption\na.png,x\nb.png,"open')
    with pytest.raises(UserError, match="line 3"):
        experiment.plan()


def test_planning_loads_no_heavy_library(experiment):
    experiment.add_photos("a.png")
    code = (
        "import sys; from anchorcomp.config.loader import load_settings;"
        "from anchorcomp.stages import extract;"
        "extract.plan_extraction(load_settings(sys.argv[1:])); print(*sys.modules)"
    )
    arguments = [sys.executable, "-c", code, f"data={experiment.data}", f"out={experiment.out}"]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "PIL", "pandas", "cv2", "torch"} & set(loaded)


def test_the_audit_page_is_self_contained_and_shows_text_as_text(experiment):
    experiment.add_photos("<i>x/<u>.png", "b/b.png")
    (experiment.data / "<i>x/<u>.txt").write_text("<script>alert(1)</script> {{ 7 * 7 }}")
    experiment.run()
    page = experiment.read_text("audit.html")
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}" in page
    assert not any(text in page for text in ("<script", "<u>", "<i>x", "http:", "https:"))
    assert page.count('<img src="data:image/jpeg') == 2


def test_without_clips_weights_one_keyword_decides_and_the_page_reports_it(experiment):
    experiment.add_photos("a.png")
    (experiment.data / "a.txt").write_text("a glacier")
    assert experiment.run("extract.clip_weights=nobody/not-cached")["a.png"].category == "arctic"
    assert "CLIP was not used" in experiment.read_text("audit.html")


def test_clip_classifies_only_the_ambiguous_photos_and_only_once(experiment, tmp_path, monkeypatch):
    import open_clip
    import torch
    from safetensors.torch import save_file

    vision = {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 16}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": {"width": 8, "heads": 1, "layers": 1}}
    (tmp_path / "toy-clip.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "toy-clip.json")
    torch.manual_seed(0)
    model = open_clip.create_model("toy-clip").eval()
    # Every image's features become those of one prompt, which fixes the expected category.
    with torch.no_grad():
        model.visual.ln_post.weight.zero_()
        model.visual.ln_post.bias.fill_(1)
        model.visual.proj[:] = model.encode_text(open_clip.tokenize("a landscape photograph of ocean"))
        model.logit_scale.fill_(10)
    weights = tmp_path / "clip.safetensors"
    save_file(model.state_dict(), weights)
    clip = ["extract.clip_model=toy-clip", f"extract.clip_weights={weights}"]

    experiment.add_photos("bare.png", "clear.png", "forest/sorted.png", "weak.png")
    (experiment.data / "clear.txt").write_text("sand dunes")
    (experiment.data / "weak.txt").write_text("a glacier")
    assert experiment.plan(*clip).categories["ocean"] == 2
    assert [photo.category for photo in experiment.run(*clip).values()] == [
        "ocean",
        "desert",
        "forest",
        "ocean",
    ]
    assert "From CLIP" in experiment.read_text("audit.html")

    with torch.no_grad():
        model.logit_scale.fill_(-10)  # no category reaches the threshold
    save_file(model.state_dict(), uncertain := tmp_path / "uncertain.safetensors")
    clip[1] = f"extract.clip_weights={uncertain}"
    assert [photo.category for photo in experiment.run(*clip).values()] == ["", "desert", "forest", "arctic"]
    assert not experiment.measured
    with pytest.raises(UserError, match="does not hold weights"):
        experiment.run(*clip, "extract.clip_model=misspelt")
    monkeypatch.delattr(zero_shot, "classify_photos")
    assert experiment.run(*clip, "extract.clip_threshold=0")["bare.png"].category


def test_scenes_are_rendered_with_ground_truth_and_extracted_like_photos(experiment):
    size = ["scenes.width=96", "scenes.height=64"]
    planned = experiment.plan("scenes.count=9", *size)
    photos = experiment.run("scenes.count=9", *size)
    assert planned.categories == {"mountain": 3, "forest": 2, "desert": 2, "ocean": 2}
    assert planned == experiment.plan("scenes.count=9", *size)
    rows = list(csv.DictReader(experiment.read_text("scenes/captions.csv").splitlines()))
    assert len(rows) == len(photos) == 9
    for seed, row in enumerate(rows):
        scene, photo = render_scene(row["category"], seed, (96, 64)), photos[row["file"]]
        assert (photo.caption, photo.category, photo.width) == (scene.caption, row["category"], 96)
        assert float(row["true_horizon_y"]) == pytest.approx(scene.horizon_y, abs=1e-4)
    assert len(experiment.run("scenes.count=4", *size)) == 4 and not experiment.measured


def test_rendering_never_replaces_a_directory_of_the_user(experiment):
    (experiment.out / "scenes").mkdir(parents=True)
    with pytest.raises(UserError, match="another out="):
        experiment.plan("scenes.count=4")


def test_outputs_under_the_data_directory_are_skipped_and_counted(experiment):
    experiment.add_photos("a.png", "b.png")
    experiment.run()
    digest = experiment.plan().digest
    options = {"detector": "skyline", "jobs": 1}
    measure.run_command(
        argparse.Namespace(paths=[experiment.data], overlay=experiment.data / "seen", **options)
    )
    assert list(experiment.run()) == ["a.png", "b.png"] and experiment.plan().digest == digest
    overlay = experiment.data / "single.jpg"
    measure.run_command(argparse.Namespace(paths=[experiment.data / "a.png"], overlay=overlay, **options))
    write_image(experiment.data / "generated.png", render_scene("ocean", 9, (64, 48)).image, {})
    assert list(experiment.run()) == ["a.png", "b.png"]
    assert 'an output of anchorcomp</td><td class="number">4<' in experiment.read_text("audit.html")


def test_a_broken_directory_link_is_named(experiment, capsys):
    experiment.add_photos("desert/a.png")
    experiment.run()
    (experiment.data / "ocean").symlink_to("unmounted")
    experiment.run()
    assert "skipped ocean: it is a symbolic link" in capsys.readouterr().err
    assert "<code>ocean</code>" in experiment.read_text("audit.html")


@pytest.mark.parametrize("spreadsheet", [False, True])
@pytest.mark.parametrize("has_baseline", [True, False], ids=["current", "0.2.0"])
def test_corrections_persist_and_change_the_digest_of_training(experiment, spreadsheet, has_baseline):
    names = generate_names(5)
    experiment.add_photos(*names)
    before, original_digest = experiment.run(), experiment.plan().digest
    if not has_baseline:
        (experiment.out / "extract/baseline.csv").unlink(missing_ok=True)
    experiment.edit_table({}, spreadsheet=spreadsheet)
    assert experiment.plan().digest == original_digest
    experiment.run()
    if not has_baseline:
        (experiment.out / "extract/baseline.csv").unlink(missing_ok=True)
    edits = {
        names[0]: {"horizon_y": "0.123"},
        names[1]: {"caption": "dunes; dusk"},
        names[2]: {"category": "Oasis"},
    }
    experiment.edit_table(edits, deleted=[names[3]], spreadsheet=spreadsheet)
    assert experiment.plan().digest != original_digest and experiment.plan().categories["oasis"] == 1

    experiment.add_photos("desert/new.png", first_seed=50)
    planned_digest = experiment.plan().digest
    experiment.run()
    assert experiment.plan().digest == planned_digest
    (experiment.data / names[0]).rename(experiment.data / "desert/renamed.png")
    photos = experiment.run()
    assert list(photos) == [names[1], names[2], names[4], "desert/new.png", "desert/renamed.png"]
    corrected = photos["desert/renamed.png"]
    assert (corrected.anchor.horizon_y, corrected.anchor.horizon_conf) == (0.123, 1)
    assert compute_crop_horizon(corrected.skyline, 0, 0, 1, 1) == pytest.approx(0.123)
    assert (photos[names[1]].caption, photos[names[2]].category) == ("dunes; dusk", "oasis")
    np.testing.assert_array_equal(photos[names[4]].skyline, before[names[4]].skyline)
    experiment.run()
    assert experiment.stages_run == []


def test_a_correction_alone_is_applied_in_one_run_and_can_be_undone(experiment):
    experiment.add_photos("a.png", "b.png", "c.png")
    shutil.copy(experiment.data / "a.png", experiment.data / "a copy.png")
    experiment.run()
    original_table, original_digest = experiment.read_text("anchors.csv"), experiment.plan().digest
    experiment.edit_table({"c.png": {"split": "exclude"}}, deleted=["a copy.png"])
    planned_digest = experiment.plan().digest
    assert list(experiment.run()) == ["a.png", "b.png"]
    assert experiment.plan().digest == planned_digest != original_digest
    (experiment.out / "anchors.csv").write_text(original_table)
    assert len(experiment.run()) == 4 and experiment.plan().digest == original_digest


@pytest.mark.parametrize("name", ["extract/edition.json", "extract/baseline.csv", ".anchorcomp-files.jsonl"])
def test_a_correction_survives_the_loss_of_a_bookkeeping_file(experiment, name):
    experiment.add_photos("a.png", "b.png")
    experiment.run()
    experiment.edit_table({"b.png": {"horizon_y": "0.123"}})
    path = experiment.out / name
    if name.endswith(".csv"):
        path.write_bytes(path.read_bytes()[:200])
    else:
        path.unlink(missing_ok=True)
    assert experiment.run()["b.png"].anchor.horizon_y == pytest.approx(0.123)


def test_a_truncated_table_is_rebuilt_and_excludes_nothing(experiment, capsys):
    experiment.add_photos(*generate_names(4, "désert/{}.png"))
    experiment.run()
    path, digest = experiment.out / "anchors.csv", experiment.plan().digest
    content = path.read_bytes()
    row_start = content.rindex(b"\n", 0, -1) + 1
    for size in (0, 20, row_start, row_start + 2, len(content) // 2, len(content) - 3):
        path.write_bytes(content[:size])
        assert experiment.plan().digest == digest
        experiment.run()
        assert path.read_bytes() == content and "anchors.csv is truncated" in capsys.readouterr().err


def test_an_invalid_correction_is_refused_with_its_line(experiment):
    experiment.add_photos("a.png", "b.png")
    experiment.run()
    experiment.edit_table({"b.png": {"horizon_y": "45"}})
    with pytest.raises(UserError, match=r"anchors\.csv: Line 3 has horizon_y='45'"):
        experiment.plan()


def test_a_truncated_shard_is_rebuilt(experiment):
    experiment.add_photos("a.png", "b.png")
    experiment.run()
    path = experiment.out / "extract/000-of-001.jsonl"
    os.truncate(path, path.stat().st_size - 50)
    assert list(experiment.run()) == ["a.png", "b.png"] and experiment.measured == ["b.png"]


def test_the_audit_and_the_log_count_usable_photos_and_long_captions(experiment, capsys):
    names = generate_names(3)
    experiment.add_photos(*names)
    (experiment.data / "desert/0.txt").write_text("dunes at noon, " * 20)
    experiment.run()
    confidences = dict(zip(names, ("0.11", "0.12", "0.6"), strict=True))
    experiment.edit_table({name: {"horizon_conf": confidences[name], "split": "train"} for name in names})
    experiment.run("variant=placed")
    page = experiment.read_text("audit.html")
    assert "recipe.min_confidence=0.6: desert 1 of 3" in capsys.readouterr().err
    assert "Usable at 0.6" in page and "At least 1 captions exceed 77 tokens" in page
    most_confident, least_confident = page.split("Least confident</h2>")
    assert "confidence 0.60" in most_confident and "confidence 0.11" not in most_confident
    assert "confidence 0.11" in least_confident


def test_the_audit_page_has_no_absolute_path(experiment, tmp_path):
    experiment.add_photos("a.png")
    table = tmp_path / "list.csv"
    table.write_text(f"file,caption\n{experiment.data}/a.png,dunes\n{experiment.data}/lost.png,sea")
    assert experiment.run(f"extract.captions={table}")["a.png"].caption == "dunes"
    page = experiment.read_text("audit.html")
    assert "lost.png" in page and tmp_path.name not in page


def test_the_annotations_page_has_no_absolute_path(experiment, tmp_path):
    experiment.run("condition=layout", "scenes.count=4", "scenes.objects=true")
    page = experiment.read_text("annotations.html")
    assert "<code>.masks</code>" in page and tmp_path.name not in page
