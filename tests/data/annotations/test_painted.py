import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from anchorcomp.composition.types import Box
from anchorcomp.data.annotations.legend import read_legend
from anchorcomp.data.annotations.painted import (
    assign_class_colours,
    parse_painted_layout,
    rasterize_boxes,
    read_layout,
)
from anchorcomp.utils.errors import UserError

CLASSES = ["sky", "sea", "sand", "hot air balloon", "orange", "facade"]
BLUE, GREEN, RED = (0, 0, 254), (0, 254, 0), (255, 0, 0)
LEGEND = "#0000fe sky\n#00fe00 sea\n#ff0000 hot air balloon\n#007f7f sand\n"  # sand is sky blended with sea


def paint_mask(scale=1):
    image = Image.new("RGB", (200 * scale, 120 * scale), BLUE)
    draw = ImageDraw.Draw(image)
    draw.polygon([(x * scale, y * scale) for x, y in [(0, 70), (200, 85), (200, 120), (0, 120)]], GREEN)
    draw.ellipse([v * scale for v in (20, 10, 60, 50)], RED)
    draw.ellipse([v * scale for v in (140, 20, 165, 45)], RED)
    return image


def get_class_map(layout):
    return np.array(["", *layout.classes])[layout.regions]


@pytest.fixture
def read_mask(tmp_path):
    def save_and_read(image, name="mask.png", legend=LEGEND, **options):
        image.save(tmp_path / name, **options)
        if legend:
            (tmp_path / "mask.txt").write_text(legend)
        return read_layout(tmp_path / name, CLASSES)

    return save_and_read


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (paint_mask(4).resize((200, 120), Image.Resampling.LANCZOS), "mask.png"),
        (paint_mask().filter(ImageFilter.GaussianBlur(2)), "mask.png"),
        (paint_mask(), "mask.jpg"),
        (paint_mask().quantize(), "mask.png"),
        (paint_mask(), "mask.WEBP"),
    ],
    ids=["antialiased", "soft brush", "jpeg", "palette", "webp"],
)
def test_mask_is_robust_to_resampling_and_compression(read_mask, image, name):
    exact, layout = read_mask(paint_mask()), read_mask(image, name, quality=60)
    assert exact.classes == layout.classes == ("sky", "sea", "hot air balloon", "hot air balloon")
    assert (layout.regions == exact.regions).mean() > 0.985
    assert (exact.regions[30, 40], exact.regions[30, 150], exact.regions[110, 5]) == (3, 4, 2)


@pytest.mark.parametrize("canvas", [(255, 0, 0, 0), (255, 255, 255, 255), (0, 0, 0, 255)])
def test_background_is_unlabelled(read_mask, canvas):
    image = Image.new("RGBA", (40, 20), canvas)
    image.paste((*BLUE, 255), (0, 0, 10, 20))
    layout = read_mask(image)
    assert layout.classes == ("sky",)
    assert layout.compute_areas().tolist() == [200]


def test_white_can_be_a_class(read_mask):
    assert read_mask(Image.new("RGB", (8, 8), "white"), legend="white: sand").classes == ("sand",)
    with pytest.raises(UserError, match="no painted region"):
        read_mask(Image.new("RGB", (8, 8), "white"))


def test_unknown_colour_is_named_with_the_nearest(read_mask):
    image = paint_mask()
    image.paste((255, 128, 0), (80, 10, 95, 25))
    with pytest.raises(
        UserError, match=r"mask.png: The colour #ff8000 .* #ff0000, hot air balloon.*mask.txt"
    ):
        read_mask(image)


@pytest.mark.parametrize(("name", "scale"), [("mask.png", 1), ("mask.jpg", 1), ("mask.png", 5)])
def test_one_of_many_unknown_colours_is_named(read_mask, name, scale):
    image = Image.new("RGB", (200, 120), BLUE)
    for index in range(10):
        image.paste((250, 70 + 17 * index, 130), (20 * index, 66, 20 * index + 20, 120))
    with pytest.raises(UserError, match=r"The colour #f\w{5} is not in the legend"):
        read_mask(image.resize((200 * scale, 120 * scale), Image.Resampling.NEAREST), name)


@pytest.mark.parametrize(("scale", "radius"), [(1, 4), (5, 20)])
def test_very_soft_edge_is_not_an_unknown_colour(read_mask, scale, radius):
    layout = read_mask(
        paint_mask(scale).filter(ImageFilter.GaussianBlur(radius)), legend=LEGEND.partition("#007f")[0]
    )
    assert set(layout.classes) == {"sky", "sea", "hot air balloon"}


def test_unknown_class_is_named_with_the_nearest(read_mask, tmp_path):
    with pytest.raises(UserError, match=r"mask.txt.*'skye'. Did you mean sky\?"):
        read_mask(paint_mask(), legend="#0000fe skye")
    with pytest.raises(UserError, match=r"The nearest of the 201 is a wide blue sky\.$"):
        read_legend(tmp_path / "mask.txt", ["a wide blue sky", *map(str, range(200))])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "My legend\n\nsky: #00F\n# a comment\nHot_Air_Balloon = FF0000\r\n"),
        ("l.txt", "\ufeffblue sky\nhot-air balloon: red"),
        ("l.txt", "rgb(0, 0, 255) sky\n255 0 0\thot air balloon"),
        ("l.csv", 'class;r;g;b\nSky;0;0;255\n;;;\n"hot air balloon";255;0;0\n'),
        ("l.csv", 'colour,class\n"0,0,255",sky\n#ff0000ff,hot air balloon\n'),
        ("l.csv", "id,colour,class,note\n1,#0000ff,sky,checked\n2,#ff0000,hot air balloon,\n"),
        ("l.json", '{"#0000ff": "sky", "hot air balloon": [255, 0, 0]}'),
        ("l.json", '[{"name": "sky", "color": "#0000ff"}, {"name": "hot air balloon", "color": "red"}]'),
    ],
)
def test_every_legend_style_gives_the_same_mapping(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_legend(tmp_path / name, CLASSES) == {(0, 0, 255): "sky", RED: "hot air balloon"}


def test_class_name_may_look_like_a_colour(tmp_path):
    (tmp_path / "l.txt").write_text("orange red\nfacade #00ff00\n")
    assert read_legend(tmp_path / "l.txt", CLASSES) == {RED: "orange", (0, 255, 0): "facade"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("red sky\nsea #12\n", "'sea #12' has no colour"),
        ("sea #12\nred sky\n", "'sea #12' has no colour"),
        ("red sky\n#f00 sea", "both sky and sea"),
        ("sky 0 0 300", "above 255"),
        ("", "no line like"),
    ],
)
def test_invalid_legend_is_rejected(tmp_path, text, message):
    (tmp_path / "l.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_legend(tmp_path / "l.txt", CLASSES)


def test_default_colours_distinguish_all_lvis_classes(read_mask):
    classes = [f"class {n}" for n in range(1230)]
    legend = assign_class_colours(classes)
    assert list(legend.values()) == classes
    stripes = np.array([[*colour, 255] for colour in legend], np.uint8)[None, -200:]
    assert get_class_map(parse_painted_layout(stripes, legend))[0].tolist() == classes[-200:]
    third = list(assign_class_colours(CLASSES))[2]
    assert read_mask(Image.new("RGB", (9, 9), third), legend="").classes == ("sand",)


def test_smaller_box_covers_the_larger():
    layout = rasterize_boxes(
        [("sea", Box.from_edges(0, 0, 0.25, 0.5)), ("sky", Box.from_edges(-1, 0, 1, 0.75))]
    )
    assert layout.classes == ("sky", "sea")
    assert (layout.compute_areas() / layout.regions.size).tolist() == [0.625, 0.125]
    assert get_class_map(layout)[0, 0] == "sea"
    with pytest.raises(UserError, match="sky covers none"):
        rasterize_boxes([("sky", Box(3, 3, 1, 1))])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.csv", "class,x,y,width,height\nsky,0.5,0.25,1,0.5\n"),
        ("b.txt", "Boxes\nLabel;Left;Top;Right;Bottom\n\nSKY;0;0;1;0,5\n"),
        ("b.json", json.dumps([{"class": "sky", "left": 0, "top": 0, "width": "100%", "height": 0.5}])),
    ],
)
def test_every_box_file_style_gives_the_same_layout(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    painted = get_class_map(read_layout(tmp_path / name, CLASSES))
    assert (painted[:128] == "sky").all()
    assert (painted[128:] == "").all()


@pytest.mark.parametrize(
    ("row", "message"),
    [("sky,0,0,640,200", "look like pixels"), ("see,0,0,1,1", "Did you mean sea"), ("", "none")],
)
def test_invalid_boxes_are_rejected(tmp_path, row, message):
    (tmp_path / "b.csv").write_text(f"class,left,top,right,bottom\n{row}\n")
    with pytest.raises(UserError, match=message):
        read_layout(tmp_path / "b.csv", CLASSES)
