import numpy as np

from anchorcomp.utils.rendering import HORIZON_COLOUR, SKYLINE_COLOUR, draw_skyline

GREY = np.full((200, 440, 3), 128, np.uint8)


def test_the_lines_lie_on_their_rows_and_the_skyline_stops_where_the_sky_does():
    drawn = draw_skyline(GREY, np.array([0.25] * 32 + [np.nan] * 32), 0.6)
    rows, columns = np.nonzero((drawn == SKYLINE_COLOUR).all(axis=2))
    assert abs(rows.mean() - 49.5) < 1 and 210 < columns.max() < 220
    assert abs(np.nonzero((drawn == HORIZON_COLOUR).all(axis=2))[0].mean() - 119.5) < 1
    assert (GREY == 128).all()


def test_nothing_is_drawn_without_sky():
    assert np.array_equal(draw_skyline(GREY, np.full(64, np.nan), None), GREY)
