import csv

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from anchorcomp.composition.types import SKYLINE_COLUMNS, Anchor
from anchorcomp.data.anchor_table import Photo, read_photos, write_photos
from anchorcomp.utils.errors import UserError

SKYLINE = np.where(np.arange(SKYLINE_COLUMNS) % 5, np.linspace(0, 1, SKYLINE_COLUMNS), np.nan).astype(
    np.float32
)
ANCHOR = Anchor(0.25, 0.5, 0.125, 0.75)


def create_photo(text):
    return Photo(text, "ab12", 40, 30, text, text, "val", ANCHOR, SKYLINE)


@given(st.text(st.characters(codec="utf-8")))
@example("=1+1")
@example("'quoted',\r\n\"twice\"")
def test_any_text_round_trips_and_is_never_a_formula(tmp_path_factory, text):
    directory = tmp_path_factory.mktemp("out")
    with write_photos(directory, [create_photo(text)]).open(newline="", encoding="utf-8") as file:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)
    (photo,) = read_photos(directory)
    assert (photo.file, photo.caption, photo.category, photo.anchor) == (text, text, text, ANCHOR)
    np.testing.assert_allclose(photo.skyline, SKYLINE, atol=1e-4)


def test_a_missing_table_or_another_version_is_refused(tmp_path):
    with pytest.raises(UserError, match="anchorcomp extract"):
        read_photos(tmp_path)
    path = write_photos(tmp_path, [create_photo("a.jpg")])
    path.write_text(path.read_text().replace(",1\n", ",2\n"))
    with pytest.raises(UserError, match=r"line 2.*version is '2'"):
        read_photos(tmp_path)
