import huggingface_hub
import numpy as np
import pytest

from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.detectors import dinov2
from anchorcomp.detectors.registry import load_detector
from anchorcomp.utils.errors import UserError


def test_missing_weights_name_the_model(monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_connection_error)
    with pytest.raises(UserError, match=r"facebook/dinov2-small.*could not be downloaded"):
        dinov2.load_backbone.__wrapped__()


def test_single_pass_matches_separate_detection_and_feature_calls(monkeypatch):
    try:
        evaluator = load_detector("dinov2")
    except UserError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(dinov2, "_BATCH_SIZE", 2)
    images = [render_scene("desert", seed, (64 * seed, 64)).image for seed in (1, 2, 3)]
    detections, features = evaluator.detect_with_features(images)
    assert features.shape == (3, dinov2.WIDTH)
    assert not np.allclose(features[0], features[2], atol=0.1)
    np.testing.assert_allclose(features[2:], dinov2.compute_image_features(images[2:]), atol=0.02)
    np.testing.assert_allclose(detections[2].skyline, evaluator(images[2]).skyline, atol=1e-3)
