import json

import numpy as np
import pytest
from PIL import Image

from anchorcomp.config.loader import load_settings
from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.detectors import dinov2
from anchorcomp.detectors.segmenter import Segmenter
from anchorcomp.detectors.segmenter_config import SegmenterConfig
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.report.conditions.layout import describe_iou
from anchorcomp.stages import extract, segmenter
from anchorcomp.stages.task import TaskContext
from anchorcomp.training import segmenter as segmenter_training
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.progress import Progress

IMAGE_SIZE = ("generate.width=64", "generate.height=32")


def train_segmenter(*arguments):
    settings = load_settings(arguments)
    (step,) = segmenter.plan_segmenter(settings, extract.plan_extraction(settings))
    segmenter.run_segmenter_training(settings, step.tasks[0], TaskContext(1, Progress("segmenter")))
    return settings


@pytest.fixture(scope="module")
def sky_arguments(run_stages, tmp_path_factory):
    """The arguments of an extracted experiment on square photos with masks of sky and other."""
    root = tmp_path_factory.mktemp("sky_arguments")
    for directory in ("photos", "masks"):
        (root / directory).mkdir()
    (root / "masks/labels.txt").write_text("0: unlabeled\n1: sky\n2: other\n")
    for seed in range(30):
        scene = render_scene("forest", seed, (64, 64))
        Image.fromarray(scene.image).save(root / f"photos/{seed}.png")
        Image.fromarray(scene.mask.clip(max=1)).save(root / f"masks/{seed}.png")
    arguments = ["preset=mini", "condition=layout", f"data={root}/photos", f"layout.annotations={root}/masks"]
    arguments += [f"out={root}/out", "extract.clip_weights=none", "train.tracker=none", *IMAGE_SIZE]
    run_stages("extract", *arguments)
    return arguments


@pytest.fixture
def backbone():
    try:
        dinov2.load_backbone()
    except UserError as error:
        pytest.skip(str(error))


def compute_sky_accuracy(settings):
    model, scenes = (
        Segmenter(settings.output_directory),
        [render_scene("forest", seed, (128, 64)) for seed in range(90, 96)],
    )
    sky = model.config.classes.index("sky")
    return np.mean([(model(scene.image) == sky) == (scene.mask[::2, ::2] == 0) for scene in scenes])


def test_segmenter_trains_on_training_photos_and_generalises(sky_arguments, monkeypatch):
    read, calls = segmenter_training.read_trimmed_image, set()
    monkeypatch.setattr(
        segmenter_training, "read_trimmed_image", lambda path, **k: calls.add(path.name) or read(path, **k)
    )
    settings = train_segmenter(*sky_arguments, "evaluate.judge=skyline", "evaluate.segmenter_steps=40")
    photos = read_experiment_photos(settings)
    assert calls == {photo.file for photo in photos if photo.split == "train"} and len(calls) < len(photos)
    assert compute_sky_accuracy(settings) > 0.9


def test_sky_classes_use_the_evaluators_sky_map_without_training(sky_arguments, backbone):
    settings = train_segmenter(*sky_arguments)
    assert SegmenterConfig.read(settings.output_directory).description == "the dinov2 evaluator's sky map"
    assert (
        not list(settings.output_directory.glob("segmenter/*.safetensors"))
        and compute_sky_accuracy(settings) > 0.9
    )


def test_learned_segmenter_uses_dinov2_features_with_that_evaluator(sky_arguments, backbone, monkeypatch):
    monkeypatch.setattr(segmenter_training, "_BATCH_SIZE", 2)
    settings = train_segmenter(*sky_arguments, "evaluate.segmenter=learned", "evaluate.segmenter_steps=1")
    calls, encode = [], dinov2.encode_pixels
    monkeypatch.setattr(dinov2, "encode_pixels", lambda pixels: calls.append(pixels.shape) or encode(pixels))
    assert Segmenter(settings.output_directory)(np.zeros((40, 80, 3), np.uint8)).shape == (32, 64)
    assert calls == [(1, 3, 224, 224)]
    assert (
        json.loads((settings.output_directory / "segmenter/segmenter.json").read_text())["kind"] == "dinov2"
    )


def write_coco_dataset(root):
    """Write photos of a red square on green, in an instances file. Return the experiment's arguments."""
    images, annotations = [], []
    for number in range(12):
        rgb = np.full((32, 64, 3), (40, 160, 40), np.uint8)
        rgb[8:24, 4 * number : 4 * number + 16] = (220, 30, 30)
        Image.fromarray(rgb).save(root / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 64, "height": 32})
        annotations.append({"image_id": number, "category_id": 1, "bbox": [4 * number, 8, 16, 16]})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "dog"}]}
    (root / "instances.json").write_text(json.dumps(content))
    arguments = ["preset=mini", "condition=layout", f"data={root}", f"out={root}/out"]
    return [*arguments, "extract.clip_weights=none", "train.tracker=none", *IMAGE_SIZE]


def test_things_only_dataset_learns_a_background_class(run_stages, tmp_path):
    arguments = write_coco_dataset(tmp_path)
    run_stages("extract", *arguments)
    settings = train_segmenter(*arguments, "evaluate.judge=skyline", "evaluate.segmenter_steps=40")
    photo = np.array(Image.open(tmp_path / "5.png"))
    images = [photo, np.full_like(photo, photo[16, 28])]
    same, all_dog = create_protocol(settings).measure_photos(["5.png"] * 2, images)
    assert same["iou"] > 0.7 and all_dog["iou"] < 0.3
    assert "count in the union" in describe_iou(SegmenterConfig.read(settings.output_directory))


def test_sky_segmenter_is_rejected_for_other_classes(tmp_path):
    scenes = ["preset=layout", "scenes.count=4", f"out={tmp_path}/scenes"]
    for arguments, message in (
        (scenes, "the two classes sky and other"),
        (write_coco_dataset(tmp_path), "are coco"),
    ):
        settings = load_settings([*arguments, "evaluate.judge=dinov2", "evaluate.segmenter=sky"])
        with pytest.raises(UserError, match=message):
            segmenter.plan_segmenter(settings, extract.plan_extraction(settings))


def test_palette_is_checked_after_classes_are_extracted(run_stages, tmp_path):
    arguments, palette = write_coco_dataset(tmp_path), tmp_path / "palette.yaml"
    palette.write_text('cat: "#ff0000"')
    baseline = ["base=some/base", "generate.controlnet=some/net", f"generate.controlnet_palette={palette}"]
    settings = load_settings([*arguments, *baseline])
    assert segmenter.plan_segmenter(settings, extract.plan_extraction(settings))
    run_stages("extract", *arguments)
    with pytest.raises(UserError, match="no colour for 1 of the 1 classes: dog"):
        segmenter.plan_segmenter(settings, extract.plan_extraction(settings))
