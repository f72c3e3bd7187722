import json
from itertools import groupby

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from anchorcomp.data import tables
from anchorcomp.data.annotations import coco
from anchorcomp.data.annotations.regions import InvalidAnnotationError, SegmentMap, convert_to_layout
from anchorcomp.data.annotations.rle import MaskStack, decode_runs
from benchmarks import coco as benchmark

WIDTH, HEIGHT = 40, 24
CATEGORIES = {
    1: coco.Category("person", coco.THING),
    2: coco.Category("dog", coco.THING),
    3: coco.Category("grass", coco.STUFF),
}


def encode_rectangle(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    mask[top:bottom, left:right] = 1
    runs = [0] * int(mask[0, 0]) + [len(list(run)) for _, run in groupby(mask.ravel("F"))]
    return {
        "polygons": [[left, top, right, top, right, bottom, left, bottom]],
        "list": {"size": [HEIGHT, WIDTH], "counts": runs},
        "string": {"size": [HEIGHT, WIDTH], "counts": rle.encode(mask)["counts"].decode()},
    }


def build_layout(*entries):
    shapes = [shape for entry in entries for shape in coco.iter_shapes(entry, CATEGORIES)]
    return convert_to_layout(coco.rasterize_shapes(shapes, WIDTH, HEIGHT))


def create_entry(category, edges, crowd=0, encoding="polygons"):
    return {"category_id": category, "iscrowd": crowd, "segmentation": encode_rectangle(*edges)[encoding]}


@pytest.mark.parametrize("crowd", [0, 1])
@pytest.mark.parametrize("encoding", ["polygons", "list", "string"])
def test_every_encoding_gives_the_same_region_with_either_crowd_flag(encoding, crowd):
    expected = np.zeros((HEIGHT, WIDTH))
    expected[2:8, 0:14] = 1
    assert (build_layout(create_entry(1, (0, 2, 14, 8), crowd, encoding)).regions == expected).all()


@pytest.mark.parametrize("order", [1, -1])
def test_shapes_overlap_by_layer_and_then_by_area(order):
    entries = [
        create_entry(3, (0, 0, 40, 2)),
        create_entry(1, (0, 0, 6, 24), 1),
        create_entry(2, (3, 0, 30, 20)),
        create_entry(1, (10, 0, 20, 10)),
    ]
    layout = build_layout(*entries[::order])
    assert layout.classes == ("dog", "person", "person", "grass")
    assert layout.regions[0, [1, 4, 15, 25, 35]].tolist() == [3, 1, 2, 1, 4]


def test_stuff_is_split_into_blobs_and_things_are_not():
    two_polygons = encode_rectangle(0, 0, 5, 5)["polygons"] + encode_rectangle(10, 0, 15, 5)["polygons"]
    assert build_layout({"category_id": 3, "segmentation": two_polygons}).classes == ("grass", "grass")
    assert build_layout({"category_id": 2, "segmentation": two_polygons}).classes == ("dog",)


def test_small_blobs_form_one_region_and_a_large_map_is_downscaled():
    segment_ids = np.zeros((536, 1024), np.uint8)
    segment_ids[:100, :200] = 1
    for x in range(0, 1000, 40):
        segment_ids[400:408, x : x + 8] = 1
    layout = convert_to_layout(SegmentMap(segment_ids, {1: "snow"}))
    assert layout.regions.shape == (134, 256)
    assert layout.compute_areas().tolist() == [25 * 50, 25 * 4]
    assert (layout.regions[:25, :50] == 1).all()


def test_two_point_polygon_is_empty_and_bbox_replaces_a_missing_segmentation():
    assert build_layout({"category_id": 1, "segmentation": [[1, 1, 20, 20]]}).classes == ()
    assert build_layout(
        {"category_id": 1, "segmentation": [], "bbox": [2, 2, 10, 5]}
    ).compute_areas().tolist() == [50]


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"size": [WIDTH, HEIGHT], "counts": [960]}, r"size is \[40, 24\]"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "do not cover"),
        (
            {"size": [HEIGHT, WIDTH], "counts": encode_rectangle(0, 0, 40, 24)["string"]["counts"] * 2},
            "damaged",
        ),
        ({"size": [HEIGHT, WIDTH], "counts": "55"}, "do not cover"),
        ({"size": [HEIGHT, WIDTH], "counts": "5 é"}, "not compressed RLE"),
        ([[0, 0, 1e9, 0, 5, 5]], "far outside"),
        ([["a"] * 6], "damaged"),
    ],
)
def test_damaged_segmentation_is_named(segmentation, message):
    with pytest.raises(InvalidAnnotationError, match=message):
        build_layout({"category_id": 1, "segmentation": segmentation})


@pytest.mark.parametrize("name", ["instances", "stuff"])
def test_coco_shapes_match_the_pycocotools_loader(shared, name):
    path = shared / f"data/coco/annotations/{name}_val2017.json"
    reference, categories = COCO(path), coco.read_categories(path)
    crowded = [entry["image_id"] for entry in reference.anns.values() if entry["iscrowd"]]
    for image in reference.loadImgs(crowded[:4] + list(reference.imgToAnns)[:4]):
        entries = reference.imgToAnns[image["id"]]
        shapes = [shape for entry in entries for shape in coco.iter_shapes(entry, categories)]
        expected = np.any(
            [reference.annToMask(entry) for entry in entries if entry["category_id"] != 183], axis=0
        )
        segment_map = coco.rasterize_shapes(shapes, image["width"], image["height"])
        assert (
            (segment_map.sample_pixels(np.arange(image["height"]), np.arange(image["width"])) > 0) == expected
        ).all()
    assert {category.layer for category in categories.values()} == {
        coco.STUFF if name == "stuff" else coco.THING
    }


@pytest.mark.parametrize("mask_count", [0, 3, 300])
@pytest.mark.parametrize("sample_count", [7, 50])  # with 50, indices repeat
def test_sampled_masks_equal_the_same_pixels_of_pycocotools_masks(mask_count, sample_count):
    generator = np.random.default_rng(0)
    expected, strings = np.zeros((HEIGHT, WIDTH), int), []
    for mask_id, density in enumerate(np.resize([1, 0.5, 0.02, 0], mask_count), 1):
        mask = generator.random((HEIGHT, WIDTH)) < density
        expected[mask] = mask_id
        strings.append(rle.encode(np.asfortranarray(mask, np.uint8))["counts"])
    stack = MaskStack((HEIGHT, WIDTH), dict(enumerate(decode_runs(strings, WIDTH * HEIGHT), 1)))
    rows, columns = (np.sort(generator.integers(side, size=sample_count)) for side in (HEIGHT, WIDTH))
    np.testing.assert_array_equal(stack.sample_pixels(rows, columns), expected[rows][:, columns])


def test_the_benchmark_stores_a_layout_for_every_repeated_image(tmp_path):
    content = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": WIDTH, "height": HEIGHT}],
        "annotations": [{"image_id": 7, **create_entry(1, (0, 2, 14, 8))}],
        "categories": [{"id": 1, "name": "person"}],
    }
    for directory in ("annotations", "train2017"):
        (tmp_path / directory).mkdir()
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "train2017/a.jpg")
    for name in benchmark.FILES:
        (tmp_path / "annotations" / name).write_text(json.dumps(content))
    benchmark.write_dataset(tmp_path, scratch := tmp_path / "scratch", 3)
    benchmark.build_store(scratch)
    benchmark.decode_with_pycocotools(scratch)
    assert len((scratch / "store/photos.csv").read_text().splitlines()) == 1 + 3


def test_large_coco_captions_are_streamed_to_the_same_rows(tmp_path, monkeypatch):
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(3)]
    entries = [{"image_id": n % 3, "id": 90 + n, "caption": f"Café {n}"} for n in range(6)]
    (path := tmp_path / "captions.json").write_text(
        "\ufeff" + json.dumps({"images": images, "annotations": entries})
    )

    def read_rows():
        return [(row.file, row.caption, row.category, set(row.header)) for row in tables.read_rows(path)]

    expected_rows = read_rows()
    monkeypatch.setattr(tables, "_MAX_PROBED_JSON_BYTES", 10)
    monkeypatch.setattr(tables, "MAX_JSON_BYTES", 10)
    assert read_rows() == expected_rows
    assert expected_rows[4][:3] == ("1.jpg", "Café 4", "")
