import numpy as np
from PIL import Image

from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.training.detector.datasets import EXAMPLE_SIZE, load_unlabelled_images


def test_resized_and_recompressed_duplicate_of_a_labelled_photo_is_excluded(tmp_path):
    labelled, other = (render_scene("mountain", seed, (EXAMPLE_SIZE, EXAMPLE_SIZE)).image for seed in (0, 1))
    Image.fromarray(labelled).resize((150, 150)).save(tmp_path / "copy.jpg", quality=60)
    Image.fromarray(other).save(tmp_path / "other.png")
    kept = load_unlabelled_images(sorted(tmp_path.iterdir()), labelled[None])
    np.testing.assert_array_equal(kept, other[None])
