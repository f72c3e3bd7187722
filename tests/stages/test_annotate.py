"""Extraction with layouts and subjects, from the user's files to what training reads."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image, ImageOps

from anchorcomp.composition.types import Box
from anchorcomp.config.loader import load_settings
from anchorcomp.data.anchor_table import read_photos
from anchorcomp.data.annotations import build, detections
from anchorcomp.data.annotations import planning as validation
from anchorcomp.data.annotations.store import Annotations, read_experiment_photos
from anchorcomp.data.images import read_trimmed_image
from anchorcomp.stages import extract
from anchorcomp.stages.plan import run_stage
from anchorcomp.stages.task import TaskContext
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.progress import Progress

LABELS = "0: unlabeled\n1: sky\n2: kite\n3: unused\n"


class Experiment:
    def __init__(self, directory):
        self.data, self.out, self.executed_stages = directory / "data", directory / "out", []
        self.data.mkdir()

    def save(self, name, content, **options):
        (path := self.data / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
        return path

    def add_photos(self, *names):
        """Photos with a red kite at the top left, and their class maps."""
        for name in names:
            self.save(f"images/{name}.png", render_photo(name))
            self.save(f"maps/{name}.png", create_kite_map())
        self.save("labels.txt", LABELS)

    def load_settings(self, *arguments):
        data = [] if "scenes.objects=true" in arguments else [f"data={self.data}"]
        return load_settings(
            [*data, f"out={self.out}", "extract.clip_weights=none", "condition=layout", *arguments]
        )

    def plan(self, *arguments):
        return extract.plan_extraction(self.load_settings(*arguments))

    def run(self, *arguments, cpus=1):
        settings, self.executed_stages = self.load_settings(*arguments), []
        for task in (task for step in extract.plan_extraction(settings).steps for task in step.tasks):
            if not task.is_done(self.out):
                task.write_stamp(
                    self.out, run_stage(settings, task, TaskContext(cpus, Progress(task.stage))), 0
                )
                self.executed_stages.append(task.stage)
        return {photo.file: photo for photo in read_experiment_photos(settings)}, Annotations(settings)

    def read_rows(self, name):
        with (self.out / "annotations" / name).open() as file:
            return list(csv.DictReader(file))


@pytest.fixture
def experiment(tmp_path):
    return Experiment(tmp_path)


def create_kite_map():
    class_ids = np.zeros((40, 80), np.uint8)
    class_ids[4:16, 8:32] = 1
    return class_ids


def render_photo(name):
    noise = np.random.default_rng(list(name.encode())).integers(0, 30, (40, 80, 3), np.uint8)
    return np.array([[90, 140, 220], [220, 40, 40]], np.uint8)[create_kite_map()] + noise


def get_class_mask(layout, name):
    return np.array([False, *(item == name for item in layout.classes)])[layout.regions]


def test_class_maps_in_the_photo_directory_are_found_and_are_not_photos(experiment, capsys):
    experiment.add_photos("a", "b", "unlabelled", "narrow", "odd", "cut")
    experiment.save("images/alone.png", render_photo("alone"))
    experiment.save("images/b.txt", "=a kite")
    experiment.save("maps/unlabelled.png", np.full((40, 80), 255, np.uint8))
    experiment.save("maps/narrow.png", create_kite_map()[:, :60])
    experiment.save("maps/odd.png", create_kite_map() * 9)
    experiment.save("maps/cut.png", "")
    photos, annotations = experiment.run()
    assert len(read_photos(experiment.out)) == 7
    assert {name: photo.caption for name, photo in photos.items()} == {
        "images/a.png": "sky, kite",
        "images/b.png": "=a kite",
    }
    assert annotations.classes == ["sky", "kite"]
    assert (annotations.read_layout(photos["images/a.png"]).regions == create_kite_map() + 1).all()
    assert [step["kept"] for step in annotations.metadata["filters"]] == [7, 6, 3, 2]
    reasons = {row["file"][7:-4]: row["reason"] for row in experiment.read_rows("left_out.csv")}
    assert "value 9" in reasons["odd"]
    assert reasons["cut"] == "cut.png cannot be read: it is empty"
    assert experiment.read_rows("photos.csv")[1]["caption"] == "'=a kite"
    output = capsys.readouterr().err
    assert "filter 2, is named by an annotation: 6 kept, 1 left out" in output
    assert "left out images/narrow.png: its mask is 60x40, and the photo 80x40" in output
    page = (experiment.out / "annotations.html").read_text()
    assert "60x40" in page and str(experiment.data) not in page


def test_photos_with_equal_stems_are_not_treated_as_masks(experiment):
    experiment.add_photos("1")
    experiment.save("maple/1.png", render_photo("maple"))
    experiment.save("grey/2.png", render_photo("grey")[..., 0])
    assert experiment.plan().photo_count == 3


def test_masks_and_boxes_align_with_the_decoded_photo(experiment):
    experiment.add_photos("plain")
    experiment.save("images/bars.png", ImageOps.expand(Image.fromarray(render_photo("bars")), (0, 12)))
    experiment.save("maps/bars.png", np.pad(create_kite_map(), ((12, 12), (0, 0))).repeat(2, 0).repeat(2, 1))
    exif = Image.Exif()
    exif[274] = 6
    for name, mask in (
        ("upright.png", create_kite_map()),
        ("stored.png", np.rot90(create_kite_map())),
        ("scan.tif", create_kite_map()),
    ):
        experiment.save(f"images/{name}", np.rot90(render_photo(name)), exif=exif)
        experiment.save(f"maps/{name[:-4]}.png", mask)
    photos, annotations = experiment.run()
    assert len(photos) == 5
    for name, photo in photos.items():
        red = read_trimmed_image(experiment.data / name)[..., 0] > 200
        layout = annotations.read_layout(photo).crop((0, 0, 1, 1), *red.shape[::-1])
        assert red.shape == (40, 80)
        assert (get_class_mask(layout, "kite") == red).all(), name
    table = experiment.save(
        "boxes.csv", "file,left,top,right,bottom\nbars,8,16,32,28\nstored.png,8,4,32,16\n"
    )
    photos, annotations = experiment.run("condition=subject", f"subject.table={table}")
    for name in ("images/bars.png", "images/stored.png"):
        assert astuple(annotations.get_subject(photos[name])) == pytest.approx((0.25, 0.25, 0.3, 0.3))


def test_binary_mask_directory_names_the_class(experiment):
    for name, mask in (("a", create_kite_map() * 255), ("b", create_kite_map())):
        experiment.save(f"images/{name}.jpg", render_photo(name))
        experiment.save(f"kite/{name}.png", mask)
    arguments = f"data={experiment.data / 'images'}", f"layout.annotations={experiment.data / 'kite'}"
    photos, annotations = experiment.run(*arguments, "extract.captions=none")
    assert annotations.classes == ["kite", "other"]
    for photo in photos.values():
        assert (get_class_mask(annotations.read_layout(photo), "kite") == create_kite_map()).all()
    assert [photo.caption for photo in photos.values()] == ["", ""]


def create_coco_json(images, **category_fields):
    entries = [
        {"image_id": image["id"], "category_id": 5, "segmentation": [[8, 4, 32, 4, 32, 16, 8, 16]]}
        for image in images
    ]
    images = [{"width": 80, "height": 40, **image} for image in images]
    return json.dumps(
        {
            "annotations": entries,
            "images": images,
            "categories": [{"id": 5, "name": "kite", **category_fields}],
        }
    )


def test_repeated_ids_and_names_refer_to_the_directory_of_their_file(experiment):
    for split in ("train", "valid"):
        experiment.save(f"{split}/1.png", render_photo(split))
        text = create_coco_json([{"id": 0, "file_name": "1.png"}], name=f"{split} kite")
        experiment.save(f"{split}/_annotations.coco.json", "\ufeff" + text)
    photos, annotations = experiment.run()
    assert [(photo.split, annotations.read_layout(photo).classes) for photo in photos.values()] == [
        ("train", ("train kite",)),
        ("val", ("valid kite",)),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.json", None, "does not exist"),
        ("a.json", '{"images": []}', "holds no layouts in a supported format"),
        ("a.json", create_coco_json([{"id": 1}])[:-9], "is truncated"),
        ("a.json", '{"annotations": [{"segments_info": [{"category_id": 1}]}]}', "needs its PNGs in"),
        ("classes/a.png", create_kite_map() * 100, r"not black and white\. Class maps need a labels\.txt"),
        ("empty/notes.md", "", "holds no annotations"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_planning_rejects_an_invalid_source(experiment, name, content, message):
    experiment.save("images/photo.jpg", render_photo("a"))
    if content is not None:
        experiment.save(name, content)
    with pytest.raises(UserError, match=message):
        experiment.plan(f"layout.annotations={experiment.data / name.split('/')[0]}")
    assert not experiment.out.exists()


def test_planning_rejects_photos_and_scenes_without_annotations(experiment):
    experiment.save("a.jpg", render_photo("a"))
    with pytest.raises(UserError, match="holds none"):
        experiment.plan()
    with pytest.raises(UserError, match=r"subject\.table=none\.csv is not a file"):
        experiment.plan("condition=subject", "subject.table=none.csv")
    with pytest.raises(UserError, match=r"scenes\.objects=true"):
        experiment.plan("scenes.count=2", "scenes.objects=false")
    experiment.save("notes.json", create_coco_json([{"id": 1, "file_name": "b.jpg"}]))
    with pytest.raises(UserError, match="holds only: coco"):
        experiment.plan("layout.source=lvis")
    with pytest.raises(UserError, match=r"No photo in .* is annotated in .*notes\.json.*such as b\.jpg"):
        experiment.plan()
    experiment.save("notes.json", create_coco_json([{"id": 1, "file_name": "a.jpg", "width": 7}]))
    with pytest.raises(UserError, match=r"No photo in .* has a usable annotation in .*notes\.json"):
        experiment.run()


def test_planning_rejects_an_unmatched_table_and_annotations_for_scenes(experiment):
    experiment.add_photos("a")
    table = experiment.save("boxes.csv", "file,x,y,width,height\na.png\ngone.png,.5,.5,.2,.2\n")
    with pytest.raises(UserError, match=r"is annotated in subject\.table=.*such as gone\.png"):
        experiment.plan("condition=subject", f"subject.table={table}")
    for key in ("subject.table", "layout.annotations"):
        with pytest.raises(UserError, match=f"{key} applies to photos.*data=DIR"):
            experiment.plan("condition=subject", "scenes.count=2", "scenes.objects=true", f"{key}={table}")
        experiment.plan("condition=subject", "scenes.count=2", "scenes.objects=true", f"{key}=")


def test_planning_rejects_annotations_of_another_coco_split(experiment, shared):
    root = shared / "data/coco"
    arguments = f"data={root}/val2017", f"layout.annotations={root}/annotations/instances_train2017.json"
    with pytest.raises(UserError, match=r"val2017 is annotated in .*instances_train2017\.json"):
        experiment.plan(*arguments)
    assert experiment.plan(arguments[0], arguments[1].replace("train2017", "val2017")).photo_count == 100


@pytest.mark.parametrize(("category_fields", "things_only"), [({}, True), ({"isthing": 0}, False)])
def test_file_without_stuff_has_only_things(experiment, category_fields, things_only):
    experiment.save("a.png", render_photo("a"))
    experiment.save("notes.json", create_coco_json([{"id": 1, "file_name": "a.png"}], **category_fields))
    assert experiment.run()[1].things_only is things_only


@pytest.mark.parametrize(("values", "things_only"), [((255, 1), True), ((0, 255), False)])
def test_mostly_unlabelled_class_maps_have_only_things(experiment, values, things_only):
    experiment.add_photos("a")
    experiment.save("maps/a.png", np.array(values, np.uint8)[create_kite_map()])
    assert experiment.run()[1].things_only is things_only


def test_shapes_that_enclose_no_pixel_are_counted(experiment, capsys):
    experiment.save("a.png", render_photo("a"))
    content = json.loads(create_coco_json([{"id": 1, "file_name": "a.png"}]))
    for segmentation in ([[50, 20, 70, 30]], [[5, 5, 5, 5, 5, 5]], []):
        content["annotations"].append({"image_id": 1, "category_id": 5, "segmentation": segmentation})
    experiment.save("notes.json", json.dumps(content))
    assert experiment.run()[1].metadata["dropped_shapes"] == {"count": 3, "examples": ["a.png"]}
    assert "3 shapes were dropped" in capsys.readouterr().err
    assert "3 shapes were dropped" in (experiment.out / "annotations.html").read_text()


def test_horizon_condition_has_no_annotations(experiment):
    experiment.add_photos("a")
    assert [step.name for step in experiment.plan("condition=horizon").steps] == ["extract", "anchors"]
    photos, annotations = experiment.run("condition=horizon")
    photo = photos["images/a.png"]
    assert (annotations.classes, annotations.read_layout(photo), annotations.get_subject(photo)) == (
        [],
        None,
        None,
    )


@pytest.mark.parametrize("is_hashed_while_planning", [True, False])
def test_digest_depends_on_content_and_not_on_modification_times(
    experiment, monkeypatch, is_hashed_while_planning
):
    if not is_hashed_while_planning:
        monkeypatch.setattr(validation, "MAX_HASHED_BYTES", 0)
    experiment.add_photos("a")
    before = experiment.plan().digest
    experiment.run()
    os.utime(experiment.data / "maps/a.png", (5, 5))
    experiment.run()
    assert experiment.executed_stages == ([] if is_hashed_while_planning else ["annotate"])
    assert experiment.plan().digest == before
    mask = experiment.save("maps/a.png", create_kite_map(), compress_level=0)
    experiment.run()
    before, size = experiment.plan().digest, mask.stat().st_size
    experiment.save("maps/a.png", create_kite_map()[::-1], compress_level=0)
    assert mask.stat().st_size == size
    assert (experiment.plan().digest != before) == is_hashed_while_planning
    experiment.run()
    assert experiment.plan().digest != before
    experiment.run()
    assert experiment.executed_stages == []


def test_store_is_independent_of_the_worker_count(experiment, monkeypatch):
    experiment.add_photos(*"abcdef")
    experiment.run()
    directory = experiment.out / "annotations"
    single_worker_files = {path.name: path.read_bytes() for path in directory.iterdir()}
    shutil.rmtree(directory)
    monkeypatch.setattr(build, "_PHOTOS_PER_WORKER", 2)
    monkeypatch.setattr(build, "_CHUNK_SIZE", 2)
    experiment.run(cpus=2)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == single_worker_files
    assert len(single_worker_files) == 4


def test_table_gives_each_photo_its_largest_box_and_keeps_photos_without_one(experiment, capsys):
    experiment.add_photos("a", "b", "c", "d")
    read_rows = (
        "a.png,.5,.5,.2,.2,kites\nA.PNG,.3,.3,.4,.4,\nb.png\nc.png,1.5,.5,.2,.2,\ngone.png,.5,.5,.2,.2,\n"
    )
    table = experiment.save("captions.csv", "file,x,y,width,height,caption\n" + read_rows)
    photos, annotations = experiment.run("condition=subject", f"subject.table={table}")
    assert [annotations.get_subject(photo) for photo in photos.values()] == [
        Box(0.3, 0.3, 0.4, 0.4),
        None,
        None,
        None,
    ]
    assert photos["images/a.png"].caption == "kites"
    output = capsys.readouterr().err
    assert "1 rows name no photo, such as gone.png" in output
    assert "1 boxes lie mostly outside" in output


def test_each_photo_is_detected_once_when_the_shard_count_changes(experiment, monkeypatch):
    detected_images = []

    def detect(images):
        detected_images.extend(images)
        return [Box(0.5, 0.5, 0.25, 0.25) if rgb.shape[1] == 80 else None for rgb in images]

    monkeypatch.setattr(detections, "load_subject_detector", lambda name: detect)
    experiment.save("images/narrow.png", render_photo("narrow")[:, :60])
    with pytest.raises(UserError, match="found no subject"):
        experiment.run("condition=subject", "extract.shard_size=2")
    experiment.add_photos(*"abcd")
    (user_file := experiment.out / "subjects" / "2026.json").write_text("{}")
    photos, annotations = experiment.run("condition=subject", "extract.shard_size=2")
    assert [annotations.get_subject(photo) for photo in photos.values()] == [
        Box(0.5, 0.5, 0.25, 0.25)
    ] * 4 + [None]
    assert len(detected_images) == 5
    assert len(list((experiment.out / "subjects").glob("*-of-*.json"))) == 4
    assert user_file.exists()


def test_scenes_store_their_subjects_and_layouts(experiment):
    photos, annotations = experiment.run("condition=subject", "scenes.count=8", "scenes.objects=true")
    assert len(photos) == 8
    assert any(map(annotations.get_subject, photos.values()))
    for photo in photos.values():
        read_rows, columns = np.nonzero(get_class_mask(annotations.read_layout(photo), "balloon"))
        box = annotations.get_subject(photo)
        assert bool(box) == bool(len(read_rows))
        if box:
            edges = np.array([columns.min(), read_rows.min(), columns.max() + 1, read_rows.max() + 1]) / 128
            assert box.edges == pytest.approx(edges, abs=0.02)


def test_planning_imports_no_torch(experiment):
    experiment.add_photos("a")
    code = (
        "import sys; from anchorcomp.config.loader import load_settings as load\n"
        "from anchorcomp.stages import extract\n"
        "for name in ('layout', 'subject'):\n"
        "    extract.plan_extraction(load([*sys.argv[1:], f'condition={name}']))\n"
        "assert 'torch' not in sys.modules"
    )
    arguments = f"data={experiment.data}", f"out={experiment.out}", "extract.clip_weights=none"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def test_coco_root_provides_each_source_kind(experiment, shared):
    data = f"data={shared / 'data/coco'}"
    photos, stuff = experiment.run(data)
    assert not [photo for photo in read_photos(experiment.out) if photo.file.endswith(".png")]
    assert sorted((name.split("/")[0], photo.split) for name, photo in photos.items()) == (
        [("train2017", "train")] * 100 + [("val2017", "val")] * 100
    )
    assert stuff.metadata["captions_from_classes"] == 100
    assert all(photo.caption for photo in photos.values())
    assert {"person", "sky-other"} <= set(stuff.classes)
    assert "other" not in stuff.classes and not stuff.things_only
    assert experiment.read_rows("photos.csv")[0]["image_id"] == "10005"
    from_json = stuff.read_layout(photos["val2017/000000018380.jpg"])

    photos, maps = experiment.run(data, "layout.source=maps")
    from_map = maps.read_layout(photos["stuff_maps/images/000000018380.jpg"])
    first, second = (np.array(["", *item.classes])[item.regions] for item in (from_json, from_map))
    assert len(photos) == 12
    assert (first == second).mean() > 0.9

    photos, panoptic = experiment.run(data, "layout.source=panoptic")
    assert panoptic.read_layout(photos["panoptic/input_images/000000142238.jpg"]).classes.count("person") > 5
    photos, lvis = experiment.run(data, "layout.source=lvis")
    assert [item.things_only for item in (maps, panoptic, lvis)] == [False, False, True]
    assert [name.split("/")[0] for name in photos] == ["val2017"] * 2
