import math
import shutil

import numpy as np
import pytest
from safetensors.torch import save_file

from anchorcomp.compose.loading import load_adapter
from anchorcomp.composition.types import Box, Composition, Layout
from anchorcomp.config.data import SCENE_SUBJECT
from anchorcomp.detectors.segmenter import Segmenter, SegmenterNetwork
from anchorcomp.detectors.segmenter_config import PIXELS, SEGMENTER_DIRECTORY, WEIGHTS_FILE, SegmenterConfig
from anchorcomp.studio.evaluator import load_evaluator
from anchorcomp.utils.errors import UserError

CLASSES = ["sea", SCENE_SUBJECT, "sky", "tree"]


@pytest.fixture
def load_in_experiment(adapter_of, tmp_path, monkeypatch):
    """Load an adapter beside a segmenter whose class indices are an image's red levels."""
    config, directory = SegmenterConfig(PIXELS, CLASSES, 8, 4), tmp_path / SEGMENTER_DIRECTORY
    config.write(directory)
    save_file(SegmenterNetwork(config).state_dict(), directory / WEIGHTS_FILE)
    monkeypatch.setattr(Segmenter, "__call__", lambda segmenter, rgb: rgb[..., 0].astype(int))
    return lambda kind: load_adapter(shutil.copytree(adapter_of(kind), tmp_path / "adapters" / kind))


def test_layout_is_measured_by_the_experiments_segmenter(load_in_experiment):
    image = np.zeros((4, 8, 3), np.uint8)
    image[:1] = CLASSES.index("sky")
    layout = Layout(np.array([[1], [2]], np.uint8), ("sky", "sea"))
    measurement = load_evaluator(load_in_experiment("layout"), "unused")(image, Composition(layout=layout))
    assert measurement.iou == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert [mask.sum() for mask in measurement.masks] == [8, 24]


def test_rendered_subject_is_measured_by_the_segmenter(load_in_experiment):
    evaluator, image = load_evaluator(load_in_experiment("subject"), "unused"), np.zeros((4, 8, 3), np.uint8)
    composition = Composition(subject=Box(0.55, 0.9, 0.2, 0.2))
    assert evaluator(image, composition).error == math.inf
    image[1:3, :4] = CLASSES.index(SCENE_SUBJECT)
    measurement = evaluator(image, composition)
    assert (measurement.subject, measurement.error) == (Box(0.25, 0.5, 0.5, 0.5), pytest.approx(0.5))
    assert evaluator(image, Composition()).error == 0


def test_without_a_segmenter_only_subjects_are_measured(adapter_of, monkeypatch):
    box = Box(0.5, 0.5, 0.2, 0.2)
    detectors = {"mine": lambda images: [box]}
    monkeypatch.setattr("anchorcomp.studio.evaluator.load_subject_detector", detectors.get)
    evaluator = load_evaluator(load_adapter(adapter_of("subject")), "mine")
    assert evaluator(np.zeros((4, 8, 3), np.uint8), Composition(subject=box)).subject == box
    assert load_evaluator(load_adapter(adapter_of()), "mine") is None
    with pytest.raises(UserError, match="No segmenter"):
        load_evaluator(load_adapter(adapter_of("layout")), "mine")
