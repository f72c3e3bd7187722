import pytest

from anchorcomp.compose.orders import Order
from anchorcomp.compose.parsing import parse_aspect, parse_box, parse_horizon
from anchorcomp.composition.types import Box
from anchorcomp.utils.errors import UserError


@pytest.mark.parametrize(
    "value", ["upper-third", "Upper Third", "top_third", "1/3", " 33.33% ", "0,3333", 1 / 3]
)
def test_horizon_notations_are_parsed(value):
    assert parse_horizon(value) == pytest.approx(1 / 3, abs=1e-4)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("33", "between 0"),
        (float("nan"), "between 0"),
        ("", "not a number"),
        ("midle", "Did you mean middle"),
    ],
)
def test_invalid_horizon_is_rejected(value, message):
    with pytest.raises(UserError, match=message):
        parse_horizon(value)


@pytest.mark.parametrize("aspect", [2, 0.5])
def test_named_point_is_a_square_on_the_thirds(aspect):
    box = parse_box("Bottom left", aspect)
    assert (box.x, box.y) == pytest.approx((1 / 3, 2 / 3))
    assert box.width * aspect == pytest.approx(box.height)
    assert max(box.width, box.height) == 0.35


def test_box_is_a_centre_and_a_size_in_fractions():
    assert parse_box("0.3, 0.6 0.2;0.4", 2) == parse_box((0.3, 0.6, 0.2, 0.4), 2) == Box(0.3, 0.6, 0.2, 0.4)
    for invalid, message in (("120,80", "fractions"), ("0.3,0.6,0.2", "x,y,width,height"), (0.5, "x,y")):
        with pytest.raises(UserError, match=message):
            parse_box(invalid, 2)


def test_size_follows_from_width_height_or_aspect():
    def compute_size(**fields):
        return Order(prompt="", **fields).compute_size(200, 100)

    assert compute_size() == (200, 100)
    assert compute_size(width=90) == (90, 45)
    assert compute_size(height=90, aspect=parse_aspect("3:2")) == (135, 90)
    assert compute_size(aspect=parse_aspect("1x2")) == (100, 200)
    with pytest.raises(UserError, match="width=4472 must be from 16 to 4096"):
        compute_size(aspect=1000)
    with pytest.raises(UserError, match="like 3:2"):
        parse_aspect("3:0")
