import os

import cv2
import numpy as np
import pytest
from PIL import Image

from anchorcomp.data import measurement
from anchorcomp.data.synthetic.scenes import render_scene


def test_anchors_do_not_depend_on_the_worker_count_and_each_worker_has_one_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "_MIN_PHOTOS_PER_WORKER", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    paths = [tmp_path / f"{seed}.png" for seed in range(8)]
    for seed, path in enumerate(paths):
        Image.fromarray(render_scene("forest", seed, (96, 64)).image).save(path)
    expected = [repr(result) for result in measurement.measure_photos(paths, "skyline", 1)]
    assert [repr(result) for result in measurement.measure_photos(paths, "skyline", 2)] == expected

    def get_thread_counts(path, detector):
        measurement._measure_on_one_thread(path, detector)
        return (
            os.getpid(),
            cv2.getNumThreads(),
            os.environ["OMP_NUM_THREADS"],
            os.environ["OPENBLAS_NUM_THREADS"],
        )

    monkeypatch.setattr(measurement, "_measure_on_one_thread", get_thread_counts)
    workers = set(measurement.measure_photos(paths, "skyline", 2))
    assert len(workers) <= 2 and {worker[1:] for worker in workers} == {(1, "1", "1")}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (None, (0.5, 0)),
        (np.empty((0, 4), np.int32), (0.5, 0)),
        (np.array([[0, 20, 50, 20]]), (0.2, 0.6)),
        (np.array([[[0, 20, 50, 20]]]), (0.2, 0.6)),
        (np.array([[0, 5, 50, 5], [0, 33, 45, 33]]), (0.33, 0.6)),
        (np.array([[[0, 5, 50, 5]], [[0, 33, 45, 33]]]), (0.33, 0.6)),
    ],
)
def test_no_line_one_or_many_are_measured_in_opencv_4_and_5_shapes(tmp_path, monkeypatch, lines, expected):
    monkeypatch.setattr(cv2, "HoughLinesP", lambda *args, **kwargs: lines)
    Image.new("RGB", (100, 100), "grey").save(tmp_path / "a.png")
    assert measurement.measure_photo(tmp_path / "a.png", "paper").anchor[:2] == pytest.approx(expected)


@pytest.mark.parametrize("detector", ["skyline", "paper"])
def test_black_bars_are_not_horizons(tmp_path, detector):
    Image.fromarray(np.pad(np.full((120, 240, 3), 150, np.uint8), ((30, 30), (0, 0), (0, 0)))).save(
        tmp_path / "a.png"
    )
    assert measurement.measure_photo(tmp_path / "a.png", detector).anchor[:2] == (0.5, 0)
