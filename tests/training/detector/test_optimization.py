import numpy as np
import pytest
from torch.nn.functional import interpolate

from anchorcomp.composition.types import SKYLINE_COLUMNS
from anchorcomp.detectors.skyline import ROWS
from anchorcomp.training.detector.datasets import EXAMPLE_SIZE, SkylineExamples
from anchorcomp.training.detector.optimization import _MixtureIndices, label_images


def test_labels_follow_the_teacher_and_differ_only_where_it_is_uncertain():
    def predict_from_brightness(pixels):
        return 12 * (interpolate(pixels, (ROWS, SKYLINE_COLUMNS))[:, 0] - 0.5)

    image = np.zeros((EXAMPLE_SIZE, EXAMPLE_SIZE, 3), np.uint8)
    image[: EXAMPLE_SIZE // 4] = 255
    image[EXAMPLE_SIZE // 4 : EXAMPLE_SIZE // 2, EXAMPLE_SIZE // 2 :] = 128
    skylines = label_images(predict_from_brightness, image[None], 192).skylines[0]
    np.testing.assert_allclose(skylines[:, 10], 0.25, atol=0.005)
    np.testing.assert_allclose(skylines[[0, -1], -10], [0.5, 0.25], atol=1 / ROWS)


def test_mixture_is_sampled_by_weight_rather_than_by_size():
    small, large = (SkylineExamples(np.zeros(count), np.zeros(count)) for count in (2, 18))
    dataset = _MixtureIndices([(small, 0.75), (large, 0.25)])
    indices = np.array([int(dataset[index]) for index in range(1000)])
    assert set(indices) == set(range(20))
    assert (indices < 2).mean() == pytest.approx(0.75, abs=0.05)
