import argparse
import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from anchorcomp.cli import measure
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.utils.errors import UserError

SCENE = render_scene("ocean", 7, (192, 128))


def run_measure(*arguments):
    parser = argparse.ArgumentParser()
    measure.add_arguments(parser)
    return measure.run_command(parser.parse_args(arguments))


@pytest.fixture(autouse=True)
def create_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trip/day 2").mkdir(parents=True)
    for name in ("trip/sea.png", "trip/day 2/sea.png"):
        Image.fromarray(SCENE.image).save(name)
    Path("trip/empty.jpg").touch()


@pytest.mark.parametrize("detector", ["skyline", "paper"])
def test_a_directory_gives_csv_and_unreadable_files_go_to_standard_error(capsys, detector):
    assert run_measure("trip", "--detector", detector) == 0
    out, err = capsys.readouterr()
    header, *rows = csv.reader(out.splitlines())
    assert header == ["file", "horizon_y", "horizon_conf", "avg_saliency", "fg_ratio"]
    assert [row[0] for row in rows] == ["trip/day 2/sea.png", "trip/sea.png"]
    assert float(rows[0][1]) == pytest.approx(SCENE.horizon_y, abs=0.05) and float(rows[0][2]) > 0
    assert err == "Skipped trip/empty.jpg: it is empty.\n"


def test_it_fails_when_nothing_could_be_read():
    assert run_measure("trip/empty.jpg") == 1


def test_one_overlay_is_the_photo_marked_at_its_horizon():
    run_measure("trip/sea.png", "--overlay", "seen.png")
    rows = np.nonzero((np.array(Image.open("seen.png")) != SCENE.image).any(axis=2))[0]
    assert np.median(rows) / 128 == pytest.approx(SCENE.horizon_y, abs=0.05)


def test_overlays_of_equal_file_names_stay_distinct_and_are_not_measured_next_time():
    for _ in range(2):
        run_measure("trip", "--overlay", "trip/seen")
    names = sorted(path.as_posix() for path in Path("trip/seen").rglob("*.jpg"))
    assert names == ["trip/seen/day 2/sea.png.overlay.jpg", "trip/seen/sea.png.overlay.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "does not exist"),
        (["trip", "--detector", "hough"], "no detector"),
        (["trip", "--overlay", "one.png"], "name a directory"),
        (["trip/sea.png", "--overlay", "trip/sea.png"], "replace the photo"),
        (["trip/sea.png", "--overlay", "trip/day 2/sea.png"], "is not an overlay"),
    ],
)
def test_invalid_arguments_are_refused_before_any_output(capsys, arguments, message):
    with pytest.raises(UserError, match=message):
        run_measure(*arguments)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("name", ["seen.png", "seen.jpg", "seen.webp"])
def test_an_overlay_replaces_an_earlier_one_and_is_not_measured(capsys, name):
    for _ in range(2):
        assert run_measure("trip/sea.png", "--overlay", f"trip/{name}") == 0
    run_measure("trip")
    assert Path("trip", name).exists() and name not in capsys.readouterr().out


def test_an_overlay_directory_keeps_a_file_of_the_user_with_an_overlay_name():
    Path("seen").mkdir()
    Path("seen/sea.png.overlay.jpg").write_text("notes")
    with pytest.raises(UserError, match="is not an overlay"):
        run_measure("trip", "--overlay", "seen")
    assert Path("seen/sea.png.overlay.jpg").read_text() == "notes"
